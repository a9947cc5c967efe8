"""Buffers that are reused, because a fresh page costs a fault and a zeroing."""

from __future__ import annotations

import bisect
import functools
import mmap
import weakref
from collections.abc import Callable
from operator import attrgetter

import torch

from outgrow import _torch, system

PAGE_BYTES = max(mmap.PAGESIZE, 4096)
_size = attrgetter("nbytes")
Allocate = Callable[[int], torch.Tensor]


def whole_pages(nbytes: int) -> int:
    return max(1, -(-nbytes // PAGE_BYTES)) * PAGE_BYTES


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors refer to `storage`."""
    return int(_torch.storage_use_count(storage._cdata)) - 1


class Buffer:
    """Page-aligned memory. It is in use for as long as any tensor from `view`, or any view of one, is alive."""

    def __init__(self, nbytes: int, allocate: Allocate | None = None, pages: mmap.mmap | None = None) -> None:
        self.nbytes = nbytes
        self._unpin: Callable[[], object] | None = None
        with torch.inference_mode(False):
            if allocate is None:
                self._mapping = system.map_pages(nbytes, pages)
                self.pages = memoryview(self._mapping)
                self._bytes = torch.frombuffer(self.pages, dtype=torch.uint8)
            else:
                self._bytes = allocate(nbytes)
        self._storage = self._bytes.untyped_storage()

    def view(self, dtype: torch.dtype, numel: int) -> torch.Tensor:
        # Through `.data`, so that a write to one view does not bump the version counter of the next.
        return self._bytes.data.view(dtype)[:numel]

    def pin(self, pin: Callable[[torch.Tensor], Callable[[], None]]) -> None:
        """Has `pin` lock the pages, once. They are unlocked before they are unmapped or moved."""
        if self._unpin is None:
            # The finalizer holds the mapping, which would otherwise go first when a cycle is collected.
            finalizer = weakref.finalize(self, lambda unpin, _: unpin(), pin(self._bytes), self._mapping)
            finalizer.atexit = False
            self._unpin = finalizer

    def dissolve(self) -> mmap.mmap | None:
        """Ends this buffer, and gives its pages for another to take over."""
        if self._unpin is not None:
            self._unpin()
        mapping = getattr(self, "_mapping", None)
        vars(self).clear()
        return mapping

    @property
    def in_use(self) -> bool:
        return storage_users(self._storage) > 1


class Pool:
    """Hands out buffers and keeps the returned ones. `nbytes` counts all that it has mapped."""

    def __init__(self, device: torch.device, allocate: Allocate | None = None) -> None:
        if allocate is None and device.type != "cpu":
            allocate = functools.partial(torch.empty, dtype=torch.uint8, device=device)
        self._allocate = allocate
        self.nbytes = 0
        self.peak_bytes = 0
        self._idle: list[Buffer] = []
        self._lent: list[Buffer] = []  # returned while a tensor still referred to them

    def take(self, nbytes: int, limit_bytes: int) -> Buffer:
        """A buffer of at least `nbytes`. Idle ones are dropped before the pool grows past `limit_bytes`."""
        nbytes = whole_pages(nbytes)
        self._recall()
        at = bisect.bisect_left(self._idle, nbytes, key=_size)
        if at < len(self._idle) and self._idle[at].nbytes <= nbytes + nbytes // 8:
            return self._idle.pop(at)
        # Counted first, or the budget's sampler would take the new pages for memory outside the store.
        self.nbytes += nbytes
        try:
            pages = None
            if self._idle and self.nbytes > limit_bytes:
                donor = self._idle.pop(min(at, len(self._idle) - 1))
                self.nbytes -= donor.nbytes
                pages = donor.dissolve()
            self.trim(limit_bytes)
            buffer = Buffer(nbytes, self._allocate, pages)
        except BaseException:
            self.nbytes -= nbytes
            raise
        self.peak_bytes = max(self.peak_bytes, self.nbytes)
        return buffer

    def give(self, buffer: Buffer) -> None:
        """Takes a buffer back. It is only handed out again once no tensor refers to it."""
        if buffer.in_use:
            self._lent.append(buffer)
        else:
            bisect.insort_left(self._idle, buffer, key=_size)

    def lent_bytes(self) -> int:
        """Of the buffers that were given back while a tensor still refers to them."""
        return sum(buffer.nbytes for buffer in self._lent if buffer.in_use)

    def trim(self, limit_bytes: int) -> None:
        """Drops idle buffers until the pool is within `limit_bytes` or has none left."""
        if self.nbytes > limit_bytes:
            self._recall()
        while self.nbytes > limit_bytes and self._idle:
            at = bisect.bisect_left(self._idle, self.nbytes - limit_bytes, key=_size)
            self.nbytes -= self._idle.pop(min(at, len(self._idle) - 1)).nbytes

    def _recall(self) -> None:
        """Takes back the lent buffers that are no longer in use."""
        lent = self._lent
        self._lent = []
        for buffer in lent:
            self.give(buffer)
