"""Any tensor, as the boxes of it that this rank holds. Reading or writing one needs no other rank.

A save reads those boxes where they are, without a copy. A load pairs each tensor with its source in a `Fill`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from outgrow import comm, system
from outgrow.engine.convert import scaled_partition
from outgrow.errors import InputError
from outgrow.formats.checkpoint_reader import Checkpoint, CheckpointTensor, PieceCopy, plain_copies
from outgrow.formats.manifest import PieceRecord
from outgrow.formats.tensors import SCRATCH_BYTES, TensorSource, cut, read_box
from outgrow.kernels.masters import read_weights, write_weights
from outgrow.layout import Box
from outgrow.memory import Access
from outgrow.optim.sharding import sharding_of
from outgrow.parallel import Sharded, owned_slabs
from outgrow.params import BlockCodec, Encoded, Handle, Slabs, held_here, scratch, whole_source

_MASTER_NUMEL = 1 << 18


class HeldBox(NamedTuple):
    """A box that this rank holds. `read` gives its values, and `replace` a tensor that is to be written in full.

    `plain` is the tensor that both give, if there is one that stays where it is.
    """

    box: Box
    read: Callable[[], Tensor]
    replace: Callable[[], AbstractContextManager[Tensor]]
    plain: Tensor | None = None


@dataclass(frozen=True)
class Share:
    """A tensor and this rank's boxes of it. If `common`, ranks with a box agree on it; else the first rank's count."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: Sequence[HeldBox]
    common: bool


def share_of(tensor: Tensor, master: Tensor | None = None) -> Share:
    """The share at the highest precision kept. `master` is what an optimizer keeps for an ordinary 16-bit tensor."""
    shape = tuple(tensor.shape)
    dtype = tensor.dtype if master is None else torch.float32
    sharding = sharding_of(tensor)
    if sharding.ranks and comm.rank() not in sharding.ranks:
        return Share(shape, dtype, [], common=True)
    if (box := sharding.box) is None:
        raise InputError(f"A checkpoint cannot hold a tensor of shape {shape} in interleaved shards. Redistribute it.")
    local = sharding.read(tensor) if sharding.ranks else tensor
    source = whole_source(local)
    if isinstance(source, Encoded) and isinstance(source.codec, BlockCodec):
        return Share(shape, source.dtype, _decoded_parts(source, box), common=True)
    if source is not None:
        slabs, boxes = owned_slabs(source)
        if not slabs.collective:
            parts = [_slab(slabs, i, at.inside(box)) for i, at in enumerate(boxes) if slabs.geometry.boxes[i].numel]
            return Share(shape, slabs.dtype, parts, common=True)
    local = local.fetched() if isinstance(local, Handle) else local.detach()
    if master is None:
        parts = [HeldBox(box, lambda: local, lambda: contextlib.nullcontext(local), local)] if box.numel else []
    else:
        rest = sharding.read(master)
        parts = [_with_master(at, local[at.slices(box)], rest[at.slices(box)]) for at in cut(box, _MASTER_NUMEL)]
    return Share(shape, dtype, parts, common=bool(sharding.ranks))


def _slab(slabs: Slabs, index: int, box: Box) -> HeldBox:
    @contextlib.contextmanager
    def replace() -> Iterator[Tensor]:
        with slabs.edit(index, Access.REPLACE) as flat:
            yield slabs.geometry.shaped(index, flat)

    return HeldBox(box, lambda: slabs.geometry.shaped(index, slabs.read(index)), replace)


def _decoded_parts(weight: Encoded, piece: Box) -> list[HeldBox]:
    """The values of the rows that this rank keeps encoded. `piece` is where `weight` lies in the whole tensor."""
    held = held_here(weight.stored)
    boxes = weight.geometry.boxes
    if isinstance(weight.stored, Sharded):
        boxes = scaled_partition(weight.stored.partition, weight.geometry).boxes

    def read(index: int) -> Tensor:
        values = scratch(weight.store, boxes[index].numel, weight.dtype, (weight.key, "held", index))
        weight.codec.decode(held.read(index), values)
        return values.as_strided(boxes[index].shape, weight.geometry.stride)

    def refuse() -> AbstractContextManager[Tensor]:
        raise RuntimeError("A quantised weight has to be decoded for good before it is filled.")

    kept = (index for index, stored in enumerate(held.geometry.boxes) if stored.numel)
    return [HeldBox(boxes[index].inside(piece), functools.partial(read, index), refuse) for index in kept]


def holds(tensor: Tensor, source: TensorSource) -> bool:
    """Whether filling this rank's boxes of the tensor from `source` would change nothing."""
    if tuple(tensor.shape) != source.shape:
        return False
    for part in share_of(tensor).parts:
        values = part.read()
        for box in cut(part.box, SCRATCH_BYTES // 4):
            if not read_box(source, box, tensor.dtype).equal(values[box.slices(part.box)].to("cpu", tensor.dtype)):
                return False
    return True


def _with_master(box: Box, weight: Tensor, rest: Tensor) -> HeldBox:
    @contextlib.contextmanager
    def replace() -> Iterator[Tensor]:
        yield (values := torch.empty(box.shape, dtype=torch.float32, device=weight.device))
        write_weights(values, weight, rest)

    return HeldBox(box, lambda: read_weights(weight, rest, follow_edits=True), replace)


class Fill(NamedTuple):
    """A tensor that is to get the values of a source of its shape."""

    target: Share
    source: TensorSource


def pieces_for(fills: Sequence[Fill]) -> Iterator[PieceRecord]:
    """The checkpoint's pieces in the order in which `fill_in_turn` reads them."""
    for target, source in fills:
        if isinstance(source, CheckpointTensor):
            for part in target.parts:
                yield from source.record.meeting(part.box)


def fill_in_turn(checkpoint: Checkpoint, fills: Sequence[Fill]) -> list[PieceCopy]:
    """Fills the targets. If all take whole pieces byte for byte, it returns those copies for the caller to make."""
    copies: list[PieceCopy] = []
    others: list[Fill] = []
    for fill in fills:
        parts = fill.target.parts
        plain = None
        if isinstance(fill.source, CheckpointTensor) and len(parts) == 1 and parts[0].plain is not None:
            plain = plain_copies(fill.source.record, parts[0].box, parts[0].plain)
        if plain:
            copies += plain
        elif parts:
            others.append(fill)
    if not others:
        return copies
    checkpoint.pieces.copy(copies)  # first, since the store takes untouched pages for free ones
    checkpoint.pieces.expect(pieces_for(others))
    for target, source in others:
        for part in target.parts:
            with part.replace() as out:
                source.read(part.box, out)
    return []


def blank_like(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """An empty tensor, distributed alike. Its pages are first touched as it is filled, while the disk is busy."""
    sharding = sharding_of(tensor)
    local = torch.empty_like(sharding.read(tensor), dtype=dtype)
    if local.is_cpu:
        system.prefer_huge_pages(local.data_ptr(), local.nbytes)
    return sharding.wrap(local, tensor.shape)
