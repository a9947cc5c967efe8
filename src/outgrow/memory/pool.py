"""Buffers that are reused, because a fresh page costs a fault and a zeroing.

On Linux the host's buffers are cut from larger runs of huge pages, and dissolve into those again. Any other buffer is
reused whole, as is one that a GPU has pinned: the GPU would have to be waited for to unpin it.
"""

from __future__ import annotations

import bisect
import functools
import mmap
import weakref
from collections.abc import Callable
from operator import attrgetter

import torch

from outgrow import _torch, system
from outgrow.memory.free_runs import FreeRuns

PAGE_BYTES = max(mmap.PAGESIZE, 4096)
_SMALLEST_ON_HUGE_BYTES = 256 << 10
_LARGEST_RUN_BYTES = 64 << 20
_size = attrgetter("nbytes")
Allocate = Callable[[int], torch.Tensor]


def whole_pages(nbytes: int) -> int:
    return max(1, -(-nbytes // PAGE_BYTES)) * PAGE_BYTES


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors refer to `storage`."""
    return int(_torch.storage_use_count(storage._cdata)) - 1


class Buffer:
    """Page-aligned memory. It is in use for as long as any tensor from `view`, or any view of one, is alive."""

    def __init__(self, memory: system.Pages | torch.Tensor) -> None:
        """`memory` is a run of the host's pages, or a tensor of a device's bytes."""
        self.nbytes = memory.nbytes
        self.run = None
        self._unpin: Callable[[], object] | None = None
        if isinstance(memory, system.Pages):
            self.run = memory
            self.pages = memory.view()
            with torch.inference_mode(False):
                memory = torch.frombuffer(self.pages, dtype=torch.uint8)
        self._bytes = memory
        self._storage = memory.untyped_storage()

    def view(self, dtype: torch.dtype, numel: int) -> torch.Tensor:
        # Through `.data`, so that a write to one view does not bump the version counter of the next.
        return self._bytes.data.view(dtype)[:numel]

    def pin(self, pin: Callable[[torch.Tensor], Callable[[], None]]) -> None:
        """Has `pin` lock the pages, once. They are unlocked before they are unmapped."""
        if self._unpin is None:
            # The finalizer holds the mapping, which would otherwise go first when a cycle is collected.
            finalizer = weakref.finalize(self, lambda unpin, _: unpin(), pin(self._bytes), self.run)
            finalizer.atexit = False
            self._unpin = finalizer

    def release(self) -> None:
        """Gives an idle buffer's pages back to the system."""
        if self._unpin is not None:
            self._unpin()
        if self.run is not None:
            self.run.release()

    @property
    def is_pinned(self) -> bool:
        return self._unpin is not None

    @property
    def in_use(self) -> bool:
        return storage_users(self._storage) > 1


class Pool:
    """Hands out buffers and keeps the returned ones. `nbytes` counts all that it has mapped."""

    def __init__(self, device: torch.device, allocate: Allocate | None = None) -> None:
        if allocate is None and device.type != "cpu":
            allocate = functools.partial(torch.empty, dtype=torch.uint8, device=device)
        self._allocate = allocate
        self._cuts_runs = allocate is None and system.LINUX
        self.nbytes = 0
        self.peak_bytes = 0
        self._free = FreeRuns()
        self._idle: list[Buffer] = []
        self._lent: list[Buffer] = []  # returned while a tensor still referred to them

    def take(self, nbytes: int, limit_bytes: int) -> Buffer:
        """A buffer of at least `nbytes`. Idle memory is dropped before the pool grows past `limit_bytes`."""
        nbytes = whole_pages(nbytes)
        self._recall()
        at = bisect.bisect_left(self._idle, nbytes, key=_size)
        if at < len(self._idle) and self._idle[at].nbytes <= nbytes + nbytes // 8:
            return self._idle.pop(at)
        if run := self._free.take(nbytes):
            return Buffer(run)
        memory = self._grow(self._growth(nbytes, limit_bytes), limit_bytes)
        if isinstance(memory, system.Pages) and memory.nbytes > nbytes:
            self._free.add(memory._replace(start=memory.start + nbytes, nbytes=memory.nbytes - nbytes))
            memory = memory._replace(nbytes=nbytes)
        return Buffer(memory)

    def _growth(self, nbytes: int, limit_bytes: int) -> int:
        """Whole huge pages where the limit allows. With room to spare, more: a longer run leaves fewer scraps."""
        if not self._cuts_runs or nbytes < _SMALLEST_ON_HUGE_BYTES:
            return nbytes
        spare_bytes = limit_bytes - self.nbytes - system.HUGE_PAGE_BYTES
        wanted = max(nbytes, min(self.nbytes // 8, _LARGEST_RUN_BYTES, spare_bytes))
        wanted += -wanted % system.HUGE_PAGE_BYTES
        return wanted if self.nbytes - self._free.nbytes + wanted <= limit_bytes else nbytes

    def _grow(self, nbytes: int, limit_bytes: int) -> system.Pages | torch.Tensor:
        # Counted first, or the budget's sampler would take the new pages for memory outside the store.
        self.nbytes += nbytes
        try:
            self.trim(limit_bytes)
            with torch.inference_mode(False):
                memory = system.Pages.map(nbytes) if self._allocate is None else self._allocate(nbytes)
        except BaseException:
            self.nbytes -= nbytes
            raise
        self.peak_bytes = max(self.peak_bytes, self.nbytes)
        return memory

    def give(self, buffer: Buffer) -> None:
        """Takes a buffer back. It is only handed out again once no tensor refers to it."""
        if buffer.in_use:
            self._lent.append(buffer)
        elif self._cuts_runs and buffer.run is not None and not buffer.is_pinned:
            self._free.add(buffer.run)
        else:
            bisect.insort_left(self._idle, buffer, key=_size)

    def lent_bytes(self) -> int:
        """Of the buffers that were given back while a tensor still refers to them."""
        return sum(buffer.nbytes for buffer in self._lent if buffer.in_use)

    def trim(self, limit_bytes: int) -> None:
        """Drops idle memory until the pool is within `limit_bytes` or has none left."""
        if self.nbytes > limit_bytes:
            self._recall()
        while self.nbytes > limit_bytes and self._free.nbytes:
            scrap = self._free.take_scrap(whole_pages(self.nbytes - limit_bytes))
            scrap.release()
            self.nbytes -= scrap.nbytes
        while self.nbytes > limit_bytes and self._idle:
            at = bisect.bisect_left(self._idle, self.nbytes - limit_bytes, key=_size)
            self.nbytes -= self._drop(min(at, len(self._idle) - 1))

    def _drop(self, at: int) -> int:
        buffer = self._idle.pop(at)
        buffer.release()
        return buffer.nbytes

    def _recall(self) -> None:
        """Takes back the lent buffers that are no longer in use."""
        lent = self._lent
        self._lent = []
        for buffer in lent:
            self.give(buffer)
