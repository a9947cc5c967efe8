"""Named axes over a list of ranks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Self

from outgrow.errors import InputError
from outgrow.layout.box import chunk

Axes = str | Sequence[str]


class Frozen:
    """An immutable value that can key caches: equal to another with the same `_key`. Constructors call `_fill`."""

    _key: tuple[object, ...]
    _hash: int

    def _fill(self, key: tuple[object, ...], **attributes: object) -> None:
        vars(self).update(attributes, _key=key, _hash=hash(key))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Frozen) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable. Build a new one instead of setting {name!r}.")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable, so {name!r} cannot be deleted.")

    def __deepcopy__(self, memo: object) -> Self:
        return self


def is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def count_ranks(sizes: Mapping[str, int]) -> int:
    """How many ranks a mesh with these axes covers."""
    if not isinstance(sizes, Mapping) or not sizes:
        raise InputError(f"Mesh(): got {sizes!r}. Pass a dict from axis names to sizes, such as {{'dp': 2, 'tp': 2}}.")
    for axis, size in sizes.items():
        if not isinstance(axis, str) or not is_integer(size) or size < 1:
            raise InputError(f"Mesh(): got {axis!r}: {size!r}. Give each axis a name and a whole size of 1 or more.")
    return math.prod(sizes.values())


class Grid(Frozen):
    """The geometry of a mesh: `ranks` arranged row-major over named axes. It needs no process group."""

    axes: tuple[str, ...]
    shape: tuple[int, ...]
    ranks: tuple[int, ...]
    _coordinates: dict[int, tuple[int, ...]]

    def __init__(self, sizes: Mapping[str, int], ranks: Sequence[int] | None = None) -> None:
        count = count_ranks(sizes)
        ranks = range(count) if ranks is None else ranks
        if not hasattr(ranks, "__len__") or not all(is_integer(rank) and rank >= 0 for rank in ranks):
            raise InputError(f"Mesh(): got ranks={ranks!r}. Pass a flat list of whole numbers, 0 or more.")
        if len(ranks) != count or len(set(ranks)) != count:
            raise InputError(f"Mesh(): {dict(sizes)} needs {count} different ranks, but got {list(ranks)}.")
        axes = tuple(sizes)
        shape = tuple(map(int, sizes.values()))
        members = tuple(map(int, ranks))
        coordinates = dict(zip(members, itertools.product(*map(range, shape)), strict=True))
        self._fill((axes, shape, members), axes=axes, shape=shape, ranks=members, _coordinates=coordinates)

    def named(self, axes: Axes | None, call: str = "Mesh") -> tuple[str, ...]:
        """One axis, several or (`None`) all of them, as a checked tuple."""
        if axes is None:
            return self.axes
        names: tuple[Any, ...] = tuple(axes) if isinstance(axes, (tuple, list)) else (axes,)
        for axis in names:
            if axis not in self.axes:
                raise InputError(f"{call}(): the mesh has no axis {axis!r}. Pass one of {self.axes}.")
        if len(set(names)) != len(names):
            raise InputError(f"{call}(): {names} names an axis twice. Use each axis once.")
        return names

    def size(self, axis: Axes | None = None) -> int:
        """The number of ranks along one axis, several, or the whole mesh."""
        return math.prod(self.shape[self.axes.index(name)] for name in self.named(axis, "Mesh.size"))

    def coordinate(self, rank: int) -> tuple[int, ...]:
        """Where `rank` sits on each axis."""
        if rank not in self._coordinates:
            raise InputError(f"rank {rank} is not part of {self}. Use a mesh only on its own ranks, {self.ranks}.")
        return self._coordinates[rank]

    def along(self, axes: Axes | None, rank: int) -> tuple[int, ...]:
        """The ranks that differ from `rank` only on `axes`, row-major in the order given."""
        coordinate = self.coordinate(rank)
        places = [self.ranks.index(rank)]
        for axis in self.named(axes):
            i = self.axes.index(axis)
            stride = math.prod(self.shape[i + 1 :])
            places = [place + (k - coordinate[i]) * stride for place in places for k in range(self.shape[i])]
        return tuple(self.ranks[place] for place in places)

    def chunk(self, length: int, axes: Sequence[str], rank: int) -> tuple[int, int]:
        """The start and length of `rank`'s part of `length`. Each of `axes` chunks what the one before left."""
        coordinate = self.coordinate(rank)
        start = 0
        for i in map(self.axes.index, axes):
            offset, length = chunk(length, self.shape[i], coordinate[i])
            start += offset
        return start, length

    def __contains__(self, rank: object) -> bool:
        return rank in self._coordinates

    def __getstate__(self) -> tuple[dict[str, int], tuple[int, ...]]:
        # The cached hash is of strings, so it holds only in this process.
        return dict(zip(self.axes, self.shape, strict=True)), self.ranks

    def __setstate__(self, state: tuple[dict[str, int], tuple[int, ...]]) -> None:
        # Not a subclass's constructor: a launcher can be handed a mesh whose ranks it does not have.
        Grid.__init__(self, *state)

    def __repr__(self) -> str:
        ranks = "" if self.ranks == tuple(range(len(self.ranks))) else f", ranks={list(self.ranks)}"
        return f"Mesh({dict(zip(self.axes, self.shape, strict=True))}{ranks})"
