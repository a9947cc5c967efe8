"""Tensors that are to get saved values, and the order in which that reads the checkpoint's pieces."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from outgrow import system
from outgrow.checkpoint.shares import Part, Share
from outgrow.formats import Reader
from outgrow.formats.manifest import Piece, Saved
from outgrow.formats.pieces import Copy
from outgrow.formats.reading import Checkpoint, plain_copies
from outgrow.optim.sharding import sharding_of


class Fill(NamedTuple):
    """`source` is a saved tensor of the same shape, or something that computes the values."""

    target: Share
    source: Saved | Reader


def pieces_for(fills: Sequence[Fill]) -> Iterator[Piece]:
    for target, source in fills:
        if isinstance(source, Saved):
            for part in target.parts:
                yield from source.meeting(part.box)


def fill_in_turn(checkpoint: Checkpoint, fills: Sequence[Fill]) -> list[Copy]:
    """Where all are ordinary tensors that take their pieces as they are, it leaves those copies to the caller."""
    copies, others = list[Copy](), list[Fill]()
    for target, source in fills:
        found = None
        match target.parts:
            case [Part(box=box, plain=Tensor() as plain)] if isinstance(source, Saved):
                found = plain_copies(source, box, plain)
        copies += found or []
        others += [] if found or not target.parts else [Fill(target, source)]
    if not others:
        return copies
    checkpoint.pieces.copy(copies)  # first, since the store takes untouched pages for free ones
    checkpoint.pieces.expect(pieces_for(others))
    for target, source in others:
        read = functools.partial(checkpoint.read, source) if isinstance(source, Saved) else source
        for part in target.parts:
            with part.replace() as out:
                read(part.box, out)
    return []


def blank_like(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Distributed alike. Its pages are first touched as it is filled, while the disk is busy anyway."""
    sharding = sharding_of(tensor)
    local = torch.empty_like(sharding.read(tensor), dtype=dtype)
    if local.is_cpu:
        system.prefer_huge_pages(local.data_ptr(), local.nbytes)
    return sharding.wrap(local, tensor.shape)


def some(items: Sequence[str]) -> str:
    return ", ".join(f"{item:.200}" for item in items[:4]) + (f" and {len(items) - 4} more" if len(items) > 4 else "")
