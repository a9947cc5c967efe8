"""Bytes on their way to new files: the caller copies them into buffers, and threads write those."""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from outgrow.formats.files import PagedFile, aligned_bytes, open_regular
from outgrow.formats.safetensors import bytes_of
from outgrow.memory.pool import whole_pages

CHUNK_BYTES = 4 << 20
SPOOL_BYTES = 4 * CHUNK_BYTES
_THREADS = 3


class Spool:
    """Holds at most `room_bytes`, in buffers from `allocate`. The caller waits for the disk only when they are full."""

    def __init__(self, room_bytes: int = SPOOL_BYTES, allocate: Callable[[int], Tensor] = aligned_bytes) -> None:
        self._room_bytes, self._allocate = room_bytes, allocate
        self._threads = ThreadPoolExecutor(_THREADS, "outgrow-save")
        self._moving: deque[tuple[Future[None], Tensor]] = deque()
        self._held_bytes = 0
        self._files: list[tuple[PagedFile, int]] = []

    def write(self, path: Path, nbytes: int, contents: Iterator[Tensor | bytes]) -> None:
        """Takes a copy of `contents`, which are contiguous CPU tensors or bytes, and add up to `nbytes`."""
        file = PagedFile(open_regular(path, "x"))
        self._files.append((file, nbytes))
        file.reserve(0, whole_pages(nbytes))
        offset = filled = 0
        buffer = None
        for item in contents:
            if isinstance(item, bytes):
                item = torch.frombuffer(bytearray(item), dtype=torch.uint8) if item else torch.empty(0, device="cpu")
            if offset + filled + item.nbytes > nbytes:
                raise RuntimeError(f"{path.name} got more than its {nbytes:,} bytes.")
            done = 0
            while done < item.nbytes:
                size = min(CHUNK_BYTES, nbytes - offset)
                buffer = self._buffer(whole_pages(size)) if buffer is None else buffer
                count = min(item.nbytes - done, size - filled)
                ctypes.memmove(buffer.data_ptr() + filled, item.data_ptr() + done, count)
                done, filled = done + count, filled + count
                if filled == size:
                    pages = bytes_of(buffer)[: whole_pages(size)]
                    self._moving.append((self._threads.submit(file.write_all, pages, offset), buffer))
                    buffer, offset, filled = None, offset + size, 0
        if offset != nbytes:
            raise RuntimeError(f"{path.name} got {offset + filled:,} of its {nbytes:,} bytes.")

    def _buffer(self, nbytes: int) -> Tensor:
        while self._moving and (self._moving[0][0].done() or self._held_bytes + nbytes > self._room_bytes):
            if (buffer := self._oldest()).nbytes >= nbytes:
                return buffer
            self._held_bytes -= buffer.nbytes
        buffer = self._allocate(nbytes)
        self._held_bytes += buffer.nbytes
        return buffer

    def _oldest(self) -> Tensor:
        # It stays in the queue, and so alive, for as long as a thread may be reading it.
        self._moving[0][0].result()
        return self._moving.popleft()[1]

    def finish(self) -> None:
        """Returns once all files are on the disk, giving memory back on the way. Any thread may call it."""
        while self._moving:
            self._oldest()
        for file, nbytes in self._files:
            file.seal(nbytes)
        self.close()

    def close(self) -> None:
        """Drops whatever is not yet written."""
        self._threads.shutdown(cancel_futures=True)
        self._moving.clear()
        while self._files:
            self._files.pop()[0].close()
