"""Memory that the processes of one host share."""

from __future__ import annotations

import contextlib
import errno
import io
import mmap
import os
import platform
from collections.abc import Sequence
from pathlib import Path

from outgrow.system import platforms


def host_identity() -> str:
    """Equal for the processes of one host. Each network namespace counts as a host."""
    identity = platform.node()
    if platforms.LINUX:
        with contextlib.suppress(OSError):
            identity = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    return identity


class Segment:
    """Memory that one process writes and others of the same user read. Elsewhere than on Linux there is none.

    It never has a name: readers open it through the owner's descriptor, and it goes with the last of them.
    """

    def __init__(self, file: io.FileIO, nbytes: int, access: int) -> None:
        self._file = file
        self.pages = mmap.mmap(file.fileno(), nbytes, access=access)
        status = os.fstat(file.fileno())
        self.address = [os.getpid(), file.fileno(), status.st_dev, status.st_ino]

    @classmethod
    def create(cls, folder: Path, nbytes: int) -> Segment:
        if not platforms.LINUX:
            raise OSError(errno.ENOSYS, "shared segments need Linux")
        import fcntl

        file = io.FileIO(os.open(folder, os.O_TMPFILE | os.O_EXCL | os.O_RDWR, 0o600), "r+")
        try:
            # A full mount refuses here; a mere truncate would kill the process at its first write instead.
            os.posix_fallocate(file.fileno(), 0, nbytes)
            # The kernel drops this lock however the owner ends, and forked children do not inherit it.
            fcntl.lockf(file, fcntl.LOCK_EX)
            return cls(file, nbytes, mmap.ACCESS_WRITE)
        except OSError:
            file.close()
            raise

    @classmethod
    def open(cls, address: Sequence[int], nbytes: int) -> Segment:
        path = cls.locate(address)
        if path is None or path.stat().st_size != nbytes:
            raise OSError(errno.ENOENT, "the segment is out of reach")
        return cls(io.FileIO(path), nbytes, mmap.ACCESS_READ)

    @staticmethod
    def locate(address: Sequence[int]) -> Path | None:
        """None if the owner is gone, or out of sight, as in another PID namespace."""
        pid, descriptor, *identity = address
        path = Path(f"/proc/{pid}/fd/{descriptor}")
        with contextlib.suppress(OSError):
            status = path.stat()
            if [status.st_dev, status.st_ino] == identity and status.st_uid == os.geteuid():
                return path
        return None

    def owner_lives(self) -> bool:
        import fcntl

        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return True
        return False
