"""The disk tier: one nameless file, read and written in the background."""

from __future__ import annotations

import bisect
import contextlib
import os
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from outgrow import system
from outgrow.errors import DiskError, InputError, OutgrowError
from outgrow.memory.block import Home
from outgrow.memory.ledger import Ledger, traffic
from outgrow.memory.pool import Buffer
from outgrow.memory.sizes import GIB, MIB, format_size

_THREADS = 2  # each way; two transfers in flight keep an SSD busy between requests
_DOUBLING_BYTES = 64 * MIB
_LARGEST_STEP_BYTES = GIB


def spill_folder(chosen: str | os.PathLike[str] | None) -> Path:
    """Where to spill: `chosen`, or the first of the user's cache, /var/tmp and the working folder that is on a disk."""
    if chosen is not None:
        folder = Path(chosen).expanduser().absolute()
        if not system.can_create(folder):
            raise InputError(f"disk={str(chosen)!r} is not a folder that can be written to. Name another.")
        return folder
    candidates = [system.cache_folder() / "spill", Path("/var/tmp").absolute(), Path.cwd()]
    for folder in candidates:
        if system.can_create(folder) and not system.is_ram_backed(folder):
            return folder
    raise InputError(
        f"None of {', '.join(map(str, candidates))} is a writable folder on a real disk. Name one with disk=."
    )


def wait_for(transfer: Future[None]) -> BaseException | None:
    """Waits for a transfer, and returns its error."""
    if transfer.done():
        return transfer.exception()
    start = time.perf_counter()
    try:
        return transfer.exception()
    finally:
        traffic.waited_seconds += time.perf_counter() - start


class Extents:
    """The free ranges of a growing file: first fit, with neighbouring holes merged."""

    def __init__(self) -> None:
        self.end = 0  # the first byte past everything taken
        self._holes: list[tuple[int, int]] = []  # (offset, nbytes), in order

    def take(self, nbytes: int) -> int:
        for at, (offset, size) in enumerate(self._holes):
            if size >= nbytes:
                self._holes[at : at + 1] = [(offset + nbytes, size - nbytes)] if size > nbytes else []
                return offset
        self.end += nbytes
        return self.end - nbytes

    def give(self, offset: int, nbytes: int) -> None:
        at = bisect.bisect_left(self._holes, (offset, 0))
        if at < len(self._holes) and self._holes[at][0] == offset + nbytes:
            nbytes += self._holes.pop(at)[1]
        if at and sum(self._holes[at - 1]) == offset:
            at -= 1
            offset, before = self._holes.pop(at)
            nbytes += before
        if offset + nbytes == self.end:
            self.end = offset
        else:
            self._holes.insert(at, (offset, nbytes))


class Disk:
    """Opens its file at the first write, so a job that never spills never touches the folder."""

    def __init__(self, folder: Path, ledger: Ledger) -> None:
        self.folder = folder
        self.planned_bytes = 0  # of weights, gradients and state, most of which do not exist at the first write
        self.read_bytes = 0
        self.written_bytes = 0
        self._ledger = ledger
        self._most_activation_bytes = 0
        self._is_closed = False
        self._extents = Extents()
        self._reserved_bytes = 0
        self._file: system.ScratchFile | None = None
        self._pid = os.getpid()
        # Reads have their own threads so that they never queue behind writes.
        self._readers = ThreadPoolExecutor(_THREADS, "outgrow-read")
        self._writers = ThreadPoolExecutor(_THREADS, "outgrow-write")

    def allocate(self, nbytes: int) -> int:
        self._most_activation_bytes = max(self._most_activation_bytes, self._ledger.total(None, "activations"))
        offset = self._extents.take(nbytes)
        try:
            if self._extents.end > self._reserved_bytes:
                self._reserve(self._extents.end - self._reserved_bytes)
        except OSError as error:
            failure = self._failure("write", nbytes, error.strerror)
            self._extents.give(offset, nbytes)
            raise failure from error
        return offset

    def _reserve(self, nbytes: int) -> None:
        """In large steps, because ext4 makes each wait for all direct transfers in flight; on a full disk, exactly."""
        file = self._open()
        step = min(max(self._reserved_bytes // 4, min(self._reserved_bytes, _DOUBLING_BYTES)), _LARGEST_STEP_BYTES)
        if nbytes < step <= system.free_disk_bytes(self.folder) // 16:
            with contextlib.suppress(OSError):  # a quota, which the free space does not show
                file.reserve(self._reserved_bytes, step)
                self._reserved_bytes += step
                return
        file.reserve(self._reserved_bytes, nbytes)
        self._reserved_bytes += nbytes

    def free(self, offset: int, nbytes: int) -> None:
        self._extents.give(offset, nbytes)

    def read(self, into: memoryview, offset: int) -> Future[None]:
        self.read_bytes += len(into)
        traffic.read_bytes += len(into)
        return self._readers.submit(self._transfer, "read", self._open().read, into, offset)

    def read_home(self, home: Home, into: Buffer, dtype: torch.dtype, numel: int) -> Future[None]:
        self._check_usable()
        self.read_bytes += numel * dtype.itemsize
        traffic.read_bytes += numel * dtype.itemsize
        # The view is made and dropped inside the task, or the buffer would seem to be in use after it.
        return self._readers.submit(lambda: home(into.view(dtype, numel)))

    def write(self, data: memoryview, offset: int) -> Future[None]:
        self.written_bytes += len(data)
        traffic.written_bytes += len(data)
        return self._writers.submit(self._transfer, "write", self._open().write, data, offset)

    def close(self) -> None:
        self._is_closed = True
        self._readers.shutdown()
        self._writers.shutdown()
        if self._file is not None:
            self._file.close()

    def _check_usable(self) -> None:
        if self._is_closed:
            raise OutgrowError("This tensor was on disk when its model was released. Use the model's own parameters.")
        if os.getpid() != self._pid:
            raise OutgrowError("A model that spills to disk cannot be used in a forked process. Prepare it there.")

    def _open(self) -> system.ScratchFile:
        self._check_usable()
        if self._file is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._file = system.ScratchFile(self.folder)
            weakref.finalize(self, self._file.close)
        return self._file

    def _transfer(self, verb: str, move: Callable[[memoryview, int], int], data: memoryview, offset: int) -> None:
        done = 0
        while done < len(data):
            try:
                count = move(data[done:], offset + done)
            except OSError as error:
                raise self._failure(verb, len(data), error.strerror) from error
            if not count:
                raise self._failure(verb, len(data), f"the file ended after {done} bytes")
            done += count

    def _failure(self, verb: str, nbytes: int, cause: str | None) -> DiskError:
        # A block keeps its place in the file once it has been evicted, so in time every block may have one.
        lasting_bytes = self._ledger.total() - self._ledger.total(None, "activations")
        needed = max(self._extents.end, max(self.planned_bytes, lasting_bytes) + self._most_activation_bytes)
        return DiskError(
            f"Could not {verb} {nbytes} bytes in the spill folder {self.folder}: {cause}. In all, the job needs at "
            f"least {needed} bytes ({format_size(needed)}) there. Free some space, name another folder with disk=, or "
            "raise memory=."
        )
