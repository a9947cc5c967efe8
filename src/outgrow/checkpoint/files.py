"""Large files, read and written past the page cache, and what makes a write survive a power cut."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import stat
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from outgrow import system
from outgrow.memory.pool import whole_pages

if sys.platform != "win32":
    import fcntl

_DIRTY_BYTES = 16 << 20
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


class PagedFile:
    """Any thread may read or write whole pages, at an offset of whole pages, to or from `aligned_bytes`."""

    def __init__(self, file: io.FileIO) -> None:
        self._file, self._seeking = file, threading.Lock()
        self._direct = False
        if system.LINUX:
            with contextlib.suppress(OSError):
                self._set_direct(True)

    def _set_direct(self, direct: bool) -> None:
        flags = fcntl.fcntl(self._file, fcntl.F_GETFL) & ~(os.O_DIRECT | os.O_NONBLOCK)
        fcntl.fcntl(self._file, fcntl.F_SETFL, flags | os.O_DIRECT * direct)
        self._direct = direct

    def reserve(self, nbytes: int) -> None:
        """A full disk then refuses at once, and writes can run side by side."""
        if system.LINUX:
            try:
                os.posix_fallocate(self._file.fileno(), 0, whole_pages(nbytes))
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                    raise

    def read(self, into: memoryview, offset: int, needed_bytes: int) -> bool:
        """Whether the file had the first `needed_bytes` of `into`."""
        done = 0
        while done < needed_bytes and (count := self._move(self._read, into[done:], offset + done)):
            done += count
        self._leave_cache(offset, done)
        return done >= needed_bytes

    def write(self, data: memoryview, offset: int) -> None:
        done = 0
        while done < len(data):
            done += self._move(self._write, data[done:], offset + done)
        if not self._direct and offset // _DIRTY_BYTES != (offset + done) // _DIRTY_BYTES:
            os.fsync(self._file.fileno())  # only clean pages can be dropped
            self._leave_cache(0, 0)

    def seal(self, nbytes: int) -> None:
        """Cuts off the last page's padding, and returns once the file is on the disk."""
        self._file.truncate(nbytes)
        _flush(self._file.fileno())
        self._leave_cache(0, 0)

    def close(self) -> None:
        self._file.close()

    def _move(self, move: Callable[[memoryview, int], int], data: memoryview, offset: int) -> int:
        direct = self._direct
        try:
            return move(data, offset)
        except OSError as error:
            if not direct or error.errno != errno.EINVAL:
                raise
        self._set_direct(False)  # some file systems accept the flag and refuse the transfer
        return move(data, offset)

    def _read(self, into: memoryview, offset: int) -> int:
        if system.LINUX:
            return os.preadv(self._file.fileno(), [into], offset)
        with self._seeking:
            self._file.seek(offset)
            return self._file.readinto(into) or 0

    def _write(self, data: memoryview, offset: int) -> int:
        if system.LINUX:
            return os.pwrite(self._file.fileno(), data, offset)
        with self._seeking:
            self._file.seek(offset)
            return self._file.write(data) or 0

    def _leave_cache(self, offset: int, nbytes: int) -> None:
        if system.LINUX and not self._direct:
            os.posix_fadvise(self._file.fileno(), offset, nbytes, os.POSIX_FADV_DONTNEED)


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
    """With its parents, each of them durable."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync(path.parent)


def has_appeared(path: Path) -> bool:
    """For what another machine has just made. NFS remembers that a name was missing until its folder is opened."""
    for folder in () if os.path.exists(path) else reversed(path.absolute().parents):
        with contextlib.suppress(OSError):
            os.scandir(folder).close()
    return os.path.exists(path)


def unlock(descriptor: int) -> None:
    """Closing is not enough where a child has been forked meanwhile, since that shares the lock."""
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
