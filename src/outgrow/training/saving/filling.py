"""Tensors that are to get saved values, and the order in which that reads the checkpoint's pieces."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from outgrow.checkpoint import Reader
from outgrow.checkpoint.manifest import Piece, Saved
from outgrow.checkpoint.reading import Checkpoint
from outgrow.training.saving.shares import Share


class Fill(NamedTuple):
    """`source` is a saved tensor of the same shape, or something that computes the values."""

    target: Share
    source: Saved | Reader


def pieces_for(fills: Sequence[Fill]) -> Iterator[Piece]:
    for target, source in fills:
        if isinstance(source, Saved):
            for part in target.parts:
                yield from source.meeting(part.box)


def fill(checkpoint: Checkpoint, fills: Sequence[Fill]) -> None:
    checkpoint.expect(pieces_for(fills))
    for target, source in fills:
        read = functools.partial(checkpoint.read, source) if isinstance(source, Saved) else source
        for part in target.parts:
            with part.replace() as out:
                read(part.box, out)


def some(items: Sequence[str]) -> str:
    return ", ".join(f"{item:.200}" for item in items[:4]) + (f" and {len(items) - 4} more" if len(items) > 4 else "")
