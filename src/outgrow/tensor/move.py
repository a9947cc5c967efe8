"""Taking a piece from one spec to another, irregular cuts included."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from outgrow import _torch, comm, devices
from outgrow.layout import Grid, Layout
from outgrow.tensor.cuts import Axes, Cut, Runs, axes_of, overlap, regular, runs
from outgrow.tensor.exchange import exchange
from outgrow.tensor.spec import Spec

Hop = Callable[[Tensor], Tensor]


def communicator(mesh: Grid, axes: Axes) -> comm.Communicator:
    assert isinstance(mesh, comm.Mesh)
    return mesh.communicator(axes)


def members(mesh: Grid, axes: Axes) -> tuple[int, ...]:
    """This rank's peers on `axes`, itself included. Every such group has the same geometry."""
    return mesh.along(axes, comm.rank() if comm.rank() in mesh else mesh.ranks[0])


def same_random_numbers(
    mesh: Grid, axes: Axes, device: torch.device, generator: torch.Generator | None
) -> contextlib.AbstractContextManager[None]:
    """Keeps the replicas along `axes` equal through a random operator, even if they were seeded differently."""
    if mesh.size(axes) == 1:
        return contextlib.nullcontext()
    return comm.Group(members(mesh, axes)).same_random_numbers([generator or devices.interface_for(device).generator()])


def held(cut: Cut, mesh: Grid, axes: Axes) -> list[Runs]:
    return [runs(cut, mesh, rank) for rank in members(mesh, axes)]


class Regroup:
    """Moves positions along one dim between the ranks on `axes`: member i holds `have[i]` and gets `want[i]`."""

    def __init__(self, mesh: Grid, axes: Axes, dim: int, have: Sequence[Runs], want: Sequence[Runs]) -> None:
        self.mesh, self.axes, self.dim = mesh, axes, dim
        group = members(mesh, axes)
        self.me = group.index(comm.rank()) if comm.rank() in group else 0
        self.sends = [overlap(have[self.me], wanted)[0] for wanted in want]
        self.receives = [overlap(had, want[self.me])[1] for had in have]
        self.size = sum(length for _, length in want[self.me])
        self.travels = any(overlap(a, b)[0] for i, a in enumerate(have) for j, b in enumerate(want) if i != j)

    def __call__(self, local: Tensor) -> Tensor:
        if comm.rank() not in self.mesh:
            return local
        parts = [self._take(local, part) for part in self.sends]
        if self.travels:
            own = parts[self.me]
            received = [self._blank(local, sum(n for _, n in part)) for part in self.receives]
            parts[self.me] = received[self.me] = self._blank(local, 0)
            sent = [
                part if type(part) is Tensor else self._blank(part, part.shape[self.dim]).copy_(part) for part in parts
            ]
            communicator(self.mesh, self.axes).all_to_all(sent, received, tag=f"regroup dim {self.dim}")
            parts = [own if i == self.me else part for i, part in enumerate(received)]
        result = self._blank(local, self.size)
        for part, places in zip(parts, self.receives, strict=True):
            if len(places) == 1:
                result.narrow(self.dim, *places[0]).copy_(part)
            elif places:
                result.index_copy_(self.dim, positions(places, local.device), part)
        return result

    def _blank(self, like: Tensor, size: int) -> Tensor:
        shape = (*like.shape[: self.dim], size, *like.shape[self.dim + 1 :])
        return torch.empty(shape, dtype=like.dtype, device=like.device)

    def _take(self, local: Tensor, places: Runs) -> Tensor:
        if len(places) > 1:
            return local.index_select(self.dim, positions(places, local.device))
        return local.narrow(self.dim, *(places[0] if places else (0, 0)))


def positions(places: Runs, device: torch.device) -> Tensor:
    starts, lengths = torch.tensor(places, dtype=torch.long, device=device).reshape(-1, 2).unbind(1)
    shifts = (starts - lengths.cumsum(0) + lengths).repeat_interleave(lengths)
    return shifts + torch.arange(len(shifts), device=device)


def move(local: Tensor, source: Spec, target: Spec) -> Tensor:
    """This rank's piece under `target`. It may share memory with `local`."""
    if source is target or not (hops := _route(source, target)):
        return local
    if type(local) is not Tensor and (source.axes or source.partial or source.mesh != target.mesh):
        # The piece is a subclass that keeps its data elsewhere, and collectives need memory.
        local = torch.empty(local.shape, dtype=local.dtype, device=local.device).copy_(local)
    for hop in hops:
        local = hop(local)
    return local


def move_to_new(local: Tensor, source: Spec, target: Spec) -> Tensor:
    """Like `move`, but into memory of its own, ordered as `target`'s strides say."""
    piece = move(local, source, target)
    if type(local) is Tensor and not _torch.is_alias_of(piece, local):
        in_order = piece.permute(target.dim_order).is_contiguous() if target.present else True
        if in_order:
            return piece
    return target.new_piece(piece.device).copy_(piece)


@functools.lru_cache(maxsize=4096)
def _route(source: Spec, target: Spec) -> tuple[Hop, ...]:
    same_mesh = source.mesh == target.mesh
    if same_mesh and (source.cuts, source.partial) == (target.cuts, target.partial):
        return ()
    for dim, (old, new) in enumerate(zip(source.cuts, target.cuts, strict=True)):
        if max(len(old), len(new)) < 2 or (same_mesh and (old == new or not old or not new)):
            continue
        # The two cuts have no factors in common, so no boxes describe both: regroup the dim first.
        if same_mesh and set(axes_of(old)) == set(axes_of(new)):
            return (_regroup(source, dim, new), *_route(source.recut(dim, new), target))
        if len(old) > 1:
            plain = regular(source.shape[dim], axes_of(old))
            return (_regroup(source, dim, plain), *_route(source.recut(dim, plain), target))
        middle = target.recut(dim, regular(source.shape[dim], axes_of(new)))
        return (*_route(source, middle), _regroup(middle, dim, new))
    if source.is_regular and target.is_regular:
        return (functools.partial(exchange, shape=source.shape, source=source.layout, target=target.layout),)
    return (_exchange_factors(source, target),)


def _regroup(spec: Spec, dim: int, cut: Cut) -> Regroup:
    axes = axes_of(spec.cuts[dim])
    return Regroup(spec.mesh, axes, dim, held(spec.cuts[dim], spec.mesh, axes), held(cut, spec.mesh, axes))


def _exchange_factors(source: Spec, target: Spec) -> Hop:
    """An exchange of the tensor that has a dim for each factor, where irregular cuts are ordinary layouts."""
    shape: list[int] = []
    shards: tuple[dict[int, Axes], ...] = ({}, {})
    for size, *cuts in zip(source.shape, source.cuts, target.cuts, strict=True):
        for shard, cut in zip(shards, cuts, strict=True):
            shard.update({len(shape) + i: axes for i, (_, axes) in enumerate(cut)})
        shape += [n for n, _ in max(cuts, key=len)] or [size]
    old, new = Layout(source.mesh, shards[0], source.partial), Layout(target.mesh, shards[1], target.partial)
    local_shape, result_shape = old.box(shape, comm.rank()).shape, target.local_shape
    assert math.prod(local_shape) == math.prod(source.local_shape)
    return lambda local: exchange(local.reshape(local_shape), tuple(shape), old, new).reshape(result_shape)
