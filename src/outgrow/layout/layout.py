"""Which box of a tensor each rank of a mesh holds."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from outgrow.errors import InputError
from outgrow.layout.box import Box
from outgrow.layout.grid import Axes, Frozen, Grid, is_integer


class Layout(Frozen):
    """How a tensor lies on a mesh.

    `shard` maps a tensor dim to an axis or a tuple of axes, outermost first; each axis splits what the one before
    left, in `torch.chunk` sizes. Ranks along an axis in `partial` hold terms of a sum. Other axes replicate.
    """

    mesh: Grid
    shard: Mapping[int, tuple[str, ...]]
    partial: tuple[str, ...]

    def __init__(self, mesh: Grid, shard: Mapping[int, Axes] = MappingProxyType({}), partial: Axes = ()) -> None:
        if not isinstance(mesh, Grid):
            raise InputError(f"Layout(): got {mesh!r} as the mesh. Pass an og.Mesh.")
        if not isinstance(shard, Mapping) or not all(is_integer(d) and a is not None for d, a in shard.items()):
            raise InputError(f"Layout(): got shard={shard!r}. Pass a dict from tensor dims to axes, like {{0: 'dp'}}.")
        splits = {int(dim): axes for dim in sorted(shard) if (axes := mesh.named(shard[dim], "Layout"))}
        summed = mesh.named(partial or (), "Layout")
        mesh.named([*summed, *(axis for axes in splits.values() for axis in axes)], "Layout")
        summed = tuple(axis for axis in mesh.axes if axis in summed)
        self._fill((mesh, tuple(splits.items()), summed), mesh=mesh, shard=MappingProxyType(splits), partial=summed)

    def resolved(self, ndim: int) -> Layout:
        """This layout for a tensor of `ndim` dims, with negative dims made positive."""
        if all(0 <= dim < ndim for dim in self.shard):
            return self
        for dim in self.shard:
            if not -ndim <= dim < ndim:
                raise InputError(f"{self} splits dim {dim}, but the tensor has {ndim} dims. Split a dim that it has.")
            if dim < 0 and dim + ndim in self.shard:
                raise InputError(
                    f"{self} names dim {dim + ndim} of a {ndim}-d tensor twice. Give it one tuple of axes instead."
                )
        return Layout(self.mesh, {dim % ndim: axes for dim, axes in self.shard.items()}, self.partial)

    def box(self, shape: Sequence[int], rank: int) -> Box:
        """The part of a tensor of `shape` that `rank` holds.

        A rank outside the mesh holds nothing: every size is 0, and a 0-d tensor gets one dim to say so.
        """
        shard = self.resolved(len(shape)).shard
        if rank not in self.mesh:
            return Box.whole((0,) * max(len(shape), 1))
        box = Box.whole(shape)
        for dim, axes in shard.items():
            box = box.narrow(dim, *self.mesh.chunk(shape[dim], axes, rank))
        return box

    def cuts_between_blocks(self, shape: Sequence[int], block_numel: int) -> bool:
        """Whether every rank holds whole rows, beginning at a multiple of `block_numel` elements of the whole."""
        if any(dim != 0 and self.mesh.size(axes) > 1 for dim, axes in self.resolved(len(shape)).shard.items()):
            return False
        row_numel = math.prod(shape[1:])
        boxes = (self.box(shape, rank) for rank in self.mesh.ranks)
        return all(box.start[0] * row_numel % block_numel == 0 for box in boxes if box.shape and box.numel)

    def term(self, rank: int) -> tuple[int, ...]:
        """Which term of the pending sum `rank` holds; `()` where there is none."""
        coordinate = self.mesh.coordinate(rank)
        return tuple(coordinate[self.mesh.axes.index(axis)] for axis in self.partial)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.mesh, dict(self.shard), self.partial)

    def __repr__(self) -> str:
        parts = [repr(self.mesh)]
        if self.shard:
            parts.append(f"shard={ {dim: axes[0] if len(axes) == 1 else axes for dim, axes in self.shard.items()} }")
        if self.partial:
            parts.append(f"partial={self.partial}")
        return f"Layout({', '.join(parts)})"
