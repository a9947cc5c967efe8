"""Large files, read and written past the page cache, and what makes a write survive a power cut."""

import contextlib
import ctypes
import errno
import io
import itertools
import os
import stat
import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from outgrow import system
from outgrow.formats.safetensors import bytes_of
from outgrow.memory.pool import whole_pages

if sys.platform != "win32":
    import fcntl

CHUNK_BYTES = 4 << 20
SPOOL_BYTES = 4 * CHUNK_BYTES
_THREADS = 3
# A link could lead out of the folder, and opening a named pipe would wait for a writer.
_GUARDS = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


def aligned_bytes(nbytes: int) -> Tensor:
    """Whole pages of memory, which return to the system when the tensor dies."""
    with torch.inference_mode(False):
        return torch.frombuffer(system.map_pages(whole_pages(nbytes)), dtype=torch.uint8)


def open_regular(path: Path, mode: str = "r") -> io.FileIO:
    if path.is_symlink():
        raise OSError(errno.ELOOP, "it is a link, which could lead out of the folder")
    file = io.FileIO(os.fspath(path), mode, opener=lambda name, flags: os.open(name, flags | _GUARDS, 0o666))
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise OSError(errno.EINVAL, "it is not a regular file")
    return file


class PagedFile(system.LargeFile):
    """A file that any thread may read or write in whole, aligned pages, to or from `aligned_bytes`."""

    def __init__(self, file: io.FileIO) -> None:
        super().__init__(file)
        self.set_direct(True)
        self._flushes = True

    def read_all(self, into: memoryview, offset: int, needed_bytes: int) -> bool:
        """Reads, and returns whether the file had the first `needed_bytes` of `into`."""
        done = 0
        while done < needed_bytes and (count := self._move(self.read, into[done:], offset + done)):
            done += count
        return done >= needed_bytes

    def write_all(self, data: memoryview, offset: int) -> None:
        done = 0
        while done < len(data):
            done += self._move(self.write, data[done:], offset + done)

    def seal(self, nbytes: int) -> None:
        """Cuts off the last page's padding, and returns once the file is on the disk."""
        self._file.truncate(nbytes)
        _flush(self._file.fileno())
        self._leave_cache(0, 0)

    def _move(self, move: Callable[[memoryview, int], int], data: memoryview, offset: int) -> int:
        direct = self.direct
        try:
            return move(data, offset)
        except OSError as error:
            if not direct or error.errno != errno.EINVAL:
                raise
        self.set_direct(False)  # some file systems accept the flag and refuse the transfer
        return move(data, offset)


class Spool:
    """Writes new files: the caller copies bytes into at most `room_bytes` of buffers, and threads write those."""

    def __init__(self, room_bytes: int = SPOOL_BYTES, allocate: Callable[[int], Tensor] = aligned_bytes) -> None:
        self._room_bytes = room_bytes
        self._allocate = allocate
        self._threads = ThreadPoolExecutor(_THREADS, "outgrow-save")
        self._moving: deque[tuple[Future[None], Tensor]] = deque()
        self._held_bytes = 0
        self._files: list[tuple[PagedFile, int]] = []

    def write(self, path: Path, nbytes: int, header: bytes, tensors: Iterator[Tensor]) -> None:
        """Takes a copy of the header and of the contiguous CPU tensors, which add up to `nbytes`."""
        file = PagedFile(open_regular(path, "x"))
        self._files.append((file, nbytes))
        file.reserve(0, whole_pages(nbytes))
        offset = filled = 0
        buffer = None
        for item in itertools.chain([torch.frombuffer(bytearray(header), dtype=torch.uint8)], tensors):
            if offset + filled + item.nbytes > nbytes:
                raise RuntimeError(f"{path.name} got more than its {nbytes:,} bytes.")
            done = 0
            while done < item.nbytes:
                size = min(CHUNK_BYTES, nbytes - offset)
                if buffer is None:
                    buffer = self._buffer(whole_pages(size))
                count = min(item.nbytes - done, size - filled)
                ctypes.memmove(buffer.data_ptr() + filled, item.data_ptr() + done, count)
                done += count
                filled += count
                if filled == size:
                    pages = bytes_of(buffer)[: whole_pages(size)]
                    self._moving.append((self._threads.submit(file.write_all, pages, offset), buffer))
                    buffer = None
                    offset += size
                    filled = 0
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


def sync(path: Path) -> None:
    """Returns once a file's bytes, or a folder's list of names, are on the disk."""
    is_folder = path.is_dir()
    if is_folder and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
    try:
        _flush(descriptor)
    except OSError as error:
        if not is_folder or error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network mounts
            raise
    finally:
        os.close(descriptor)


def _flush(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # its fsync stops at the drive's cache
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def make_folder(folder: Path) -> None:
    """Makes the folder and its parents, so that they survive a power cut."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync(path.parent)


def has_appeared(path: Path) -> bool:
    """Whether a path exists that another machine may just have made."""
    if os.path.exists(path):
        return True
    for folder in reversed(path.absolute().parents):  # NFS remembers a missing name until its folder is opened
        with contextlib.suppress(OSError):
            os.scandir(folder).close()
    return os.path.exists(path)


def unlock(descriptor: int) -> None:
    """Releases a lock. Closing does not, where a child that was forked meanwhile shares it."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)


def lock(descriptor: int, *, wait: bool = False) -> bool | None:
    """Takes a lock that lasts until the descriptor is closed or the process dies. None where there are no locks."""
    if sys.platform == "win32":
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True
