"""Large files, read and written past the page cache, and what makes a write survive a power cut."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import stat
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from outgrow import system
from outgrow.memory.pool import whole_pages

if sys.platform != "win32":
    import fcntl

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
    """Any thread may read or write whole pages, at an offset of whole pages, to or from `aligned_bytes`."""

    def __init__(self, file: io.FileIO) -> None:
        super().__init__(file)
        self.set_direct(True)
        self._flushes = True

    def read_all(self, into: memoryview, offset: int, needed_bytes: int) -> bool:
        """Whether the file had the first `needed_bytes` of `into`."""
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
