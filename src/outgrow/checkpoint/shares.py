"""Any tensor, as the boxes of it that this rank keeps. Reading or writing one needs no other rank."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from outgrow import comm
from outgrow.errors import InputError
from outgrow.formats.manifest import cut
from outgrow.kernels.masters import read_weights, write_weights
from outgrow.layout import Box
from outgrow.memory import Access
from outgrow.optim.sharding import sharding_of
from outgrow.parallel.joined import Joined
from outgrow.parallel.shared import Replicated, Sharded
from outgrow.params import Handle, Slabs, whole_source
from outgrow.params.widened import Widened

_MASTER_NUMEL = 1 << 18


class Part(NamedTuple):
    """`read` gives the box's values. `replace` gives a tensor of its shape, all of which is to be written.

    `plain` is the tensor that both give, if there is one that stays where it is.
    """

    box: Box
    read: Callable[[], Tensor]
    replace: Callable[[], AbstractContextManager[Tensor]]
    plain: Tensor | None = None


@dataclass(frozen=True)
class Share:
    """Where it is `common`, ranks with the same boxes have the same values. Otherwise the first rank's count."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: Sequence[Part]
    common: bool


def share_of(tensor: Tensor, master: Tensor | None = None) -> Share:
    """At the highest precision that is kept. `master` is what an optimizer keeps for an ordinary 16-bit tensor."""
    shape, sharding = tuple(tensor.shape), sharding_of(tensor)
    with torch.no_grad():
        local = sharding.read(tensor) if sharding.ranks else tensor
    box = Box.whole(shape)
    if sharding.ranks:
        box = _box_at(sharding.coordinates(), shape)
        if comm.rank() not in sharding.ranks:
            return Share(shape, tensor.dtype if master is None else torch.float32, [], common=True)
    if (source := whole_source(local)) is not None and (found := _of_slabs(source, box.start)) is not None:
        return Share(shape, *found, common=True)
    local = local.fetched() if isinstance(local, Handle) else local.detach()
    if master is None:
        parts = [Part(box, lambda: local, lambda: contextlib.nullcontext(local), local)] if box.numel else []
        return Share(shape, tensor.dtype, parts, common=bool(sharding.ranks))
    rest = sharding.read(master)
    parts = [_with_master(at, local[at.slices(box)], rest[at.slices(box)]) for at in cut(box, _MASTER_NUMEL)]
    return Share(shape, torch.float32, parts, common=bool(sharding.ranks))


def _box_at(coordinates: Sequence[Tensor], shape: tuple[int, ...]) -> Box:
    if any(len(indices) and indices[-1] - indices[0] + 1 != len(indices) for indices in coordinates):
        raise InputError(
            f"A checkpoint cannot hold a tensor of shape {shape} whose shards interleave. Redistribute it."
        )
    return Box(tuple(int(at[0]) if len(at) else 0 for at in coordinates), tuple(map(len, coordinates)))


def _of_slabs(source: Slabs, origin: tuple[int, ...]) -> tuple[torch.dtype, list[Part]] | None:
    """None for a kind that only all ranks together can read."""
    if isinstance(source, Widened):
        return _of_slabs(source.narrow, origin)
    if isinstance(source, Joined):
        return _of_slabs(source._piece, source._layout.box(source.geometry.shape, comm.rank()).start)
    held, boxes = source.owned.exact, source.geometry.boxes
    if held.collective:
        return None
    if isinstance(source, Sharded | Replicated) and source.split is not None:
        boxes = tuple(map(source.split.box, range(len(boxes))))
    parts = [
        Part(
            Box(tuple(map(operator.add, origin, box.start)), box.shape),
            functools.partial(_read_slab, held, index),
            functools.partial(_replace_slab, held, index),
        )
        for index, box in enumerate(boxes)
        if held.geometry.boxes[index].numel
    ]
    return held.dtype, parts


def _read_slab(slabs: Slabs, index: int) -> Tensor:
    return slabs.geometry.shaped(index, slabs.read(index))


@contextlib.contextmanager
def _replace_slab(slabs: Slabs, index: int) -> Iterator[Tensor]:
    with slabs.edit(index, Access.REPLACE) as flat:
        yield slabs.geometry.shaped(index, flat)


def _with_master(box: Box, weight: Tensor, rest: Tensor) -> Part:
    @contextlib.contextmanager
    def replace() -> Iterator[Tensor]:
        yield (values := torch.empty(box.shape, dtype=torch.float32, device=weight.device))
        write_weights(values, weight, rest)

    return Part(box, lambda: read_weights(weight, rest, follow_edits=True), replace)
