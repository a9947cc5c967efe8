"""Runs the planner's transfers on this rank's piece of a tensor. Plain tensors in and out, no autograd."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from outgrow import comm, system
from outgrow.comm.streams import combine
from outgrow.errors import InputError
from outgrow.layout import Box, Layout, Transfer, plan_redistribution

# Where a box lies in a piece: the `narrow` arguments for each dim that it does not fill.
Cut = tuple[tuple[int, int, int], ...]


@dataclass(frozen=True, slots=True)
class _Step:
    """This rank's part of one collective. `sends` and `receives` hold an entry for each of the `ranks`."""

    ranks: tuple[int, ...]
    sends: tuple[tuple[Cut, ...], ...]
    # Each box that arrives, with the positions in `ranks` of its terms.
    receives: tuple[tuple[Cut, tuple[int, ...]], ...]
    # Whether every box is a sum over all the ranks in order, which needs no room for the terms.
    is_reduce_scatter: bool


@dataclass(frozen=True, slots=True)
class _Program:
    """This rank's part of a redistribution."""

    old_shape: tuple[int, ...]
    new_shape: tuple[int, ...]
    # Set where the new piece is a part of the old one.
    view: Cut | None
    zeros: tuple[Cut, ...]
    copies: tuple[tuple[Cut, Cut], ...]
    fetch: _Step | None
    share: _Step | None
    tag: str


def exchange(local: Tensor, shape: Sequence[int], source: Layout, target: Layout) -> Tensor:
    """This rank's piece under `target`, given its piece under `source`. It may be `local` itself or a view of it.

    Every rank of both meshes makes the call. A rank outside a mesh gives or gets an empty tensor.
    """
    program = _compile(tuple(shape), source, target, comm.rank())
    if local.shape != program.old_shape:
        if local.numel() or 0 not in program.old_shape:
            raise InputError(
                f"rank {comm.rank()} holds a piece of shape {tuple(local.shape)}, but {source} gives it "
                f"{program.old_shape} of a tensor of shape {tuple(shape)}."
            )
        local = local.new_empty(program.old_shape)
    if program.view is not None and program.fetch is None:
        return _cut(local, program.view)
    if local.requires_grad:
        local = local.detach()
    if program.view is None:
        result = local.new_empty(program.new_shape)
        if result.is_cpu:
            system.prefer_huge_pages(result.data_ptr(), result.nbytes)
        for cut in program.zeros:
            _cut(result, cut).zero_()
        for new, old in program.copies:
            _cut(result, new).copy_(_cut(local, old))
    else:
        result = _cut(local, program.view)
    for step, origin in ((program.fetch, local), (program.share, result)):
        if step is not None:
            _run(step, origin, result, f"{local.dtype} {program.tag}")
    return result


def scatter(tensor: Tensor | None, layout: Layout, src: int) -> tuple[Tensor, tuple[int, ...]]:
    """This rank's piece of the tensor that rank `src` holds, and the whole shape. Other ranks may pass `None`."""
    me, mesh = comm.rank(), layout.mesh
    if type(src) is not int or not 0 <= src < comm.world_size():
        raise InputError(f"distribute(): got src={src!r}. Pass a rank from 0 to {comm.world_size() - 1}.")
    ranks = tuple(sorted({*mesh.ranks, src}))
    if me not in ranks:
        if tensor is None:
            raise InputError(f"distribute(): rank {me} is outside {mesh}, so it needs a tensor to learn the shape.")
        return tensor.new_empty(layout.box(tensor.shape, me).shape), tuple(tensor.shape)
    facts = None if tensor is None else (tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), tensor.is_cpu)
    facts = comm.communicator(ranks).gather_objects(facts, tag=f"distribute from rank {src}")[ranks.index(src)]
    if facts is None:
        raise InputError(f"distribute(): src={src}, but that rank passed no tensor.")
    shape, dtype, on_cpu = facts
    if tensor is None or me != src:
        tensor = torch.empty(0, dtype=getattr(torch, dtype), device="cpu" if on_cpu else comm.device())
    return exchange(tensor, shape, Layout(comm.Mesh({"src": 1}, [src])), layout), tuple(shape)


def _cut(tensor: Tensor, cut: Cut) -> Tensor:
    for dim, start, length in cut:
        tensor = tensor.narrow(dim, start, length)
    return tensor


def _run(step: _Step, origin: Tensor, result: Tensor, tag: str) -> None:
    group = comm.communicator(step.ranks)
    views = {cuts: [_cut(origin, cut) for cut in cuts] for cuts in dict.fromkeys(step.sends)}
    sends = [views[cuts] for cuts in step.sends]
    if step.is_reduce_scatter:
        group.reduce_scatter(sends, [_cut(result, cut) for cut, _ in step.receives], tag=tag)
        return
    receives: list[list[Tensor]] = [[] for _ in step.ranks]
    sums = []
    for cut, positions in step.receives:
        view = _cut(result, cut)
        terms = [view] if len(positions) == 1 else [view.new_empty(view.shape) for _ in positions]
        for position, term in zip(positions, terms, strict=True):
            receives[position].append(term)
        if len(terms) > 1:
            sums.append((view, terms))
    group.all_to_all(sends, receives, tag=tag)
    for view, terms in sums:
        combine(terms, "sum", view)


@functools.lru_cache(maxsize=4096)
def _compile(shape: tuple[int, ...], source: Layout, target: Layout, me: int) -> _Program:
    plan = plan_redistribution(shape, source, target)
    old, new = source.box(shape, me), target.box(shape, me)
    mine = [transfer for transfer in plan.fetch if transfer.destination == me]
    kept = [transfer.box for transfer in mine if transfer.sources == (me,)]
    unmoved = kept == [new] or (not new.numel and old.shape == new.shape)
    return _Program(
        old_shape=old.shape,
        new_shape=new.shape,
        view=(_locate(new, old) if new.numel else ()) if unmoved else None,
        zeros=tuple(_locate(transfer.box, new) for transfer in mine if not transfer.sources),
        copies=tuple((_locate(box, new), _locate(box, old)) for box in kept),
        fetch=_compile_step(plan.fetch, old, new, me),
        share=_compile_step(plan.share, new, new, me),
        tag=f"{shape} from {source.resolved(len(shape))} to {target.resolved(len(shape))}",
    )


def _locate(box: Box, piece: Box) -> Cut:
    edges = enumerate(zip(box.start, box.shape, piece.start, piece.shape, strict=True))
    return tuple((dim, start - origin, length) for dim, (start, length, origin, full) in edges if length != full)


def _compile_step(transfers: Sequence[Transfer], old: Box, new: Box, me: int) -> _Step | None:
    """One collective over the ranks that traffic connects with this one, directly or not; others are left in peace."""
    travelling = [t for t in transfers if t.sources not in ((), (t.destination,))]
    members, count = {me}, 0
    while count != len(members):
        count = len(members)
        for t in travelling:
            if t.destination in members or not members.isdisjoint(t.sources):
                members.update(t.sources, (t.destination,))
    if count == 1:
        return None
    ours = [t for t in travelling if t.destination in members]
    is_reduce_scatter = len({t.sources for t in ours}) == 1 and len(ours[0].sources) == count
    ranks = ours[0].sources if is_reduce_scatter else tuple(sorted(members))
    given = [t for t in ours if me in t.sources]
    return _Step(
        ranks=ranks,
        sends=tuple(tuple(_locate(t.box, old) for t in given if t.destination == rank) for rank in ranks),
        receives=tuple((_locate(t.box, new), tuple(map(ranks.index, t.sources))) for t in ours if t.destination == me),
        is_reduce_scatter=is_reduce_scatter,
    )
