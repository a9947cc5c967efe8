"""Named axes over the ranks of the running job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

import torch.distributed as dist

from outgrow.comm.collectives import Communicator, communicator
from outgrow.comm.world import world
from outgrow.errors import InputError
from outgrow.layout.grid import Axes, Grid, count_ranks


class Mesh(Grid):
    """Named axes over `ranks` (default: all), row-major: `Mesh({"dp": 2, "tp": 2})`.

    Building one involves no other rank. Meshes are equal when their axes and ranks are.
    """

    def __init__(self, sizes: Mapping[str, int], ranks: Sequence[int] | None = None) -> None:
        count = world().size
        if ranks is None and count_ranks(sizes) != count:
            raise InputError(
                f"Mesh(): {dict(sizes)} covers {count_ranks(sizes)} ranks, but the world has {count}. "
                "Change the sizes, or pass `ranks` for a mesh over some of them."
            )
        super().__init__(sizes, ranks)
        if max(self.ranks) >= count:
            raise InputError(f"Mesh(): got ranks={list(self.ranks)}, but the world has ranks 0 to {count - 1}.")

    def rank(self, axis: Axes | None = None) -> int:
        """This rank's position along one axis, several, or the whole mesh."""
        return self._line(axis).index(world().rank)

    def group(self, axis: Axes | None = None) -> dist.ProcessGroup:
        """The `torch.distributed` group along `axis` through this rank. Its members make the first call together."""
        return world().process_group(self._line(axis))

    def communicator(self, axes: Axes | None = None) -> Communicator:
        """The collectives along `axes` through this rank."""
        return communicator(self._line(axes))

    def __getitem__(self, axes: Axes) -> Mesh:
        """The sub-mesh along `axes` through this rank."""
        return Mesh({axis: self.size(axis) for axis in self.named(axes)}, self._line(axes))

    @cached_property
    def _lines(self) -> dict[tuple[Axes | None, int], tuple[int, ...]]:
        return {}

    def _line(self, axes: Axes | None) -> tuple[int, ...]:
        key = (tuple(axes) if isinstance(axes, list) else axes, world().rank)
        if key not in self._lines:
            self._lines[key] = self.along(*key)
        return self._lines[key]
