"""The steps that take a range of positions, or one position, along a dim that may be split."""

import bisect
import functools

import torch
from torch import Tensor

from outgrow import comm
from outgrow.layout import Grid
from outgrow.tensor.cuts import Axes, axes_of, regular
from outgrow.tensor.move import Regroup, held, members
from outgrow.tensor.spec import Spec
from outgrow.tensor.state import CopyStep, Step, ViewStep, moved


class Selection:
    """The `chosen` positions of a dim that is chunked over `axes`, chunked anew or, with `everywhere`, replicated."""

    def __init__(self, mesh: Grid, dim: int, size: int, axes: Axes, chosen: range, everywhere: bool = False) -> None:
        self.mesh, self.dim, self.axes, self.everywhere = mesh, dim, axes, everywhere
        self.have = []
        self.mine = range(0)
        for rank in members(mesh, axes):
            start, length = mesh.chunk(size, axes, rank)
            first, stop = bisect.bisect_left(chosen, start), bisect.bisect_left(chosen, start + length)
            self.have.append([(first, stop - first)] if first < stop else [])
            if rank == comm.rank() and first < stop:
                self.mine = range(chosen[first] - start, chosen[stop - 1] - start + 1, chosen.step)
        self.want = held(((len(chosen), () if everywhere else axes),), mesh, axes)
        self.forth = Regroup(mesh, axes, dim, self.have, self.want)

    def own(self, piece: Tensor) -> Tensor:
        """A view of the chosen positions that lie in this rank's piece."""
        view: Tensor = torch.ops.aten.slice(piece, self.dim, self.mine.start, self.mine.stop, self.mine.step)
        return view

    def take(self, piece: Tensor) -> Tensor:
        return self.forth(self.own(piece))

    def put(self, piece: Tensor, value: Tensor) -> None:
        if not self.everywhere:
            self.own(piece).copy_(self._back(value))
        elif self.mine:
            self.own(piece).copy_(value)

    @functools.cached_property
    def _back(self) -> Regroup:
        return Regroup(self.mesh, self.axes, self.dim, self.want, self.have)


def _regular(source: Spec, dim: int) -> tuple[list[Step], Axes]:
    axes = axes_of(source.cuts[dim])
    target = source.recut(dim, regular(source.shape[dim], axes))
    return ([] if target is source else [moved(source, target)]), axes


def slice_steps(source: Spec, like: Tensor, dim: int, chosen: range) -> list[Step]:
    if len(chosen) == source.shape[dim]:
        return [ViewStep(Spec.of(like, source.mesh, source.cuts, source.partial), torch.ops.aten.alias.default)]
    steps, axes = _regular(source, dim)
    target = Spec.of(like, source.mesh, source.cuts, source.partial).recut(dim, regular(len(chosen), axes))
    if not axes:
        return [ViewStep(target, lambda x: torch.ops.aten.slice.Tensor(x, dim, chosen.start, chosen.stop, chosen.step))]
    selection = Selection(source.mesh, dim, source.shape[dim], axes, chosen)
    in_place = selection.have == selection.want
    return [*steps, ViewStep(target, selection.own) if in_place else CopyStep(target, selection.take, selection.put)]


def select_steps(source: Spec, like: Tensor, dim: int, index: int) -> list[Step]:
    steps, axes = _regular(source, dim)
    target = Spec.of(like, source.mesh, source.cuts[:dim] + source.cuts[dim + 1 :], source.partial)
    if source.mesh.size(axes) == 1:
        return [*steps, ViewStep(target, lambda x: x.select(dim, index))]
    selection = Selection(source.mesh, dim, source.shape[dim], axes, range(index, index + 1), everywhere=True)
    step = CopyStep(
        target, lambda x: selection.take(x).squeeze(dim), lambda x, row: selection.put(x, row.unsqueeze(dim))
    )
    return [*steps, step]
