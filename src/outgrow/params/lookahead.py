"""Runs deferred updates ahead of their weights' use, at the pace of the forward pass.

An update moves about ten times the bytes of its weight. Left to the weight's first use, all of a block's updates fall
into the first micro-batch's turn at it, which waits for the disk, while the disk idles through the other turns. So the
turns at one block share the updates of the next between them, a slab at a time between their matrix products. No
update is added or changed, and the updated weights take less of the cache than the block's gradients will in backward.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from outgrow.params.slabs import Slabs, Stored


class UpdateLookahead:
    """For `turns` turns at the weights `current`. `following` are those that come next, in the order of their use."""

    def __init__(self, current: Sequence[Slabs], following: Iterable[Slabs], turns: int) -> None:
        self._current = current
        self._numel = sum(weight.geometry.numel for weight in current)
        self._waiting = deque(_deferred_slabs(following, self._numel))
        self._count = len(self._waiting)
        self._turns = turns
        self._turns_done = 0
        self._read_numel = 0  # in the turn under way

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Around one micro-batch's turn. By its end, its share of the updates has run."""
        self._read_numel = 0
        try:
            for weight in self._current if self._waiting else ():
                weight.on_compute = self._note_read
            yield
        finally:
            for weight in self._current:
                weight.on_compute = None
        self._turns_done += 1
        self._run_up_to(self._turns_done)

    def _note_read(self, numel: int) -> None:
        # A turn that works in tiles of tokens reads its weights several times.
        self._run_up_to(self._turns_done + min(self._read_numel / max(self._numel, 1), 1))
        self._read_numel += numel

    def _run_up_to(self, turns_done: float) -> None:
        while self._waiting and self._count - len(self._waiting) < self._count * turns_done / self._turns:
            weight, index = self._waiting.popleft()
            if index in weight.deferred:
                if weight.store.accelerator is None:  # beside a GPU, the trace tells the host's uses apart
                    # The store must not take this early use for the weight's own turn, and skip ahead in its trace.
                    weight.blocks[index].partner = weight.blocks[index].key
                weight.finish_update(index)


def _deferred_slabs(weights: Iterable[Slabs], numel: int) -> Iterator[tuple[Stored, int]]:
    """The slabs that await an update, among the first `numel` elements of `weights`."""
    for weight in weights:
        if numel <= 0:
            return
        if isinstance(owned := weight.owned, Stored):
            indices = weight.geometry.covering(0, numel)
            yield from ((owned, index) for index in indices if index in owned.deferred)
        numel -= weight.geometry.numel
