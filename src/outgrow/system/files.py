"""Folders, and large files that stay out of the page cache."""

from __future__ import annotations

import contextlib
import errno
import io
import mmap
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import psutil

from outgrow.system import platforms
from outgrow.system.pages import map_pages
from outgrow.system.usage import container_limit_bytes

T = TypeVar("T")
_RAM_FILE_SYSTEMS = frozenset({"tmpfs", "ramfs", "devtmpfs"})
_MOST_DIRTY_BYTES = 32 << 20
_LARGEST_TRANSFER_BYTES = 1 << 30  # macOS refuses one of 2 GiB
_F_NOCACHE = 48  # of macOS's <sys/fcntl.h>
_RETRY_SECONDS = (0.001, 0.01, 0.1, 0.4, 1.5)


def cache_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    return Path(cache, "outgrow").absolute()


def can_create(folder: Path) -> bool:
    """Whether the folder exists or could be made, and files could be written in it."""
    existing = _nearest_existing(folder)
    return existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)


def free_disk_bytes(folder: Path) -> int:
    return shutil.disk_usage(_nearest_existing(folder)).free


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))


def is_ram_backed(path: Path) -> bool:
    """Whether files under `path` live in memory."""
    path = path.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    # Of two mounts on one point, the later hides the earlier.
    return bool(mounts) and max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype in _RAM_FILE_SYSTEMS


def retry_while_open(call: Callable[..., T], *paths: Any) -> T:
    """`call(*paths)`, which renames or opens a file.

    Windows refuses that while another process has the file open, as a reader or a virus scanner does for a moment.
    """
    for seconds in _RETRY_SECONDS if platforms.WINDOWS else ():
        try:
            return call(*paths)
        except PermissionError:
            time.sleep(seconds)
    return call(*paths)


class LargeFile:
    """An open file that is kept out of the page cache. Any thread may read or write.

    `direct` says whether transfers bypass the cache; they must then be aligned to whole pages.
    """

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._seeking = threading.Lock()
        # Some builds of Python for macOS lack preadv.
        self._must_seek = not (platforms.LINUX or platforms.MACOS) or not hasattr(os, "preadv")
        self.direct = False
        self._flushes = False
        self._dirty_bytes = 0

    def set_direct(self, direct: bool) -> bool:
        """Asks for transfers that bypass the cache, or not. Returns whether they now do."""
        if platforms.LINUX:
            import fcntl

            with contextlib.suppress(OSError):
                flags = fcntl.fcntl(self._file, fcntl.F_GETFL) & ~(os.O_DIRECT | os.O_NONBLOCK)
                fcntl.fcntl(self._file, fcntl.F_SETFL, flags | os.O_DIRECT * direct)
                self.direct = direct
        elif platforms.MACOS:
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.fcntl(self._file, _F_NOCACHE, int(direct))
                self.direct = direct
        return self.direct

    def reserve(self, offset: int, nbytes: int) -> None:
        """Claims space ahead of the writes, which lets them run side by side. Elsewhere they claim it themselves."""
        if platforms.LINUX:
            try:
                os.posix_fallocate(self._file.fileno(), offset, nbytes)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                    raise

    def read(self, into: memoryview, offset: int) -> int:
        into = into[:_LARGEST_TRANSFER_BYTES]
        if self._must_seek:
            with self._seeking:
                self._file.seek(offset)
                return self._file.readinto(into) or 0
        count = os.preadv(self._file.fileno(), [into], offset)
        self._leave_cache(offset, count)
        return count

    def write(self, data: memoryview, offset: int) -> int:
        data = data[:_LARGEST_TRANSFER_BYTES]
        if self._must_seek:
            with self._seeking:
                self._file.seek(offset)
                return self._file.write(data) or 0
        count = os.pwrite(self._file.fileno(), data, offset)
        self._leave_cache(offset, count)
        self._dirty_bytes += count
        if platforms.LINUX and self._flushes and not self.direct and self._dirty_bytes >= _MOST_DIRTY_BYTES:
            # A container's limit counts dirty pages, and the kernel may kill us before it has written them.
            self._dirty_bytes = 0
            os.fdatasync(self._file.fileno())
            self._leave_cache(0, 0)
        return count

    def _leave_cache(self, offset: int, nbytes: int) -> None:
        # Starts the write-back and drops what is clean, so that buffered spills do not crowd out other programs.
        if platforms.LINUX and not self.direct:
            os.posix_fadvise(self._file.fileno(), offset, nbytes, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        self._file.close()


class ScratchFile(LargeFile):
    """A file with no name, which the system deletes however the process ends."""

    def __init__(self, folder: Path) -> None:
        super().__init__(tempfile.TemporaryFile(dir=folder, prefix="outgrow-", buffering=0))  # noqa: SIM115
        self._flushes = not self._try_direct() and container_limit_bytes() is not None

    def _try_direct(self) -> bool:
        try:
            if self.set_direct(True):  # some file systems accept the flag and refuse the transfer
                self.write(map_pages(mmap.PAGESIZE), 0)
        except OSError:
            self.set_direct(False)
        return self.direct
