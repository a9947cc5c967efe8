"""Every call that only Linux has, each beside its portable fallback. Tests clear `LINUX` to force the fallbacks."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import io
import mmap
import os
import platform
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

import psutil

LINUX = sys.platform == "linux"
_RAM_FILE_SYSTEMS = frozenset({"tmpfs", "ramfs", "devtmpfs"})
_HUGE_PAGE_BYTES = 2 << 20
_MOST_DIRTY_BYTES = 32 << 20
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_M_MMAP_THRESHOLD = -3
_MADV_PAGEOUT, _MADV_POPULATE_WRITE = 21, 23


@functools.cache
def _statm(pid: int) -> int:
    return os.open("/proc/self/statm", os.O_RDONLY)


def resident_bytes() -> int:
    """This process's resident memory now."""
    if LINUX:
        return int(os.pread(_statm(os.getpid()), 128, 0).split()[1]) * mmap.PAGESIZE
    return int(psutil.Process().memory_info().rss)


def peak_resident_bytes() -> int:
    """The most that this process has had resident."""
    if LINUX:
        # getrusage would be cheaper, but it carries the parent's peak over an exec.
        status = Path("/proc/self/status").read_bytes()
        if b"VmHWM:" in status:
            return int(status.partition(b"VmHWM:")[2].split()[0]) * 1024
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _limited_groups(proc: Path, root: Path) -> dict[Path, int]:
    """This process's control group and its ancestors, as far as they limit memory."""
    limits: dict[Path, int] = {}
    for line in proc.read_text().splitlines() if LINUX and proc.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        base = root / "memory" if controllers else root
        relative = Path(group.lstrip("/"))
        for folder in (base / each for each in (relative, *relative.parents)):
            for name in ("memory.limit_in_bytes",) if controllers else ("memory.max", "memory.high"):
                with contextlib.suppress(OSError, ValueError):  # ValueError: "max"
                    if (limit := int((folder / name).read_text())) < limits.get(folder, 1 << 60):
                        limits[folder] = limit
    return limits


def container_limit_bytes(proc: Path = _OWN_GROUPS, root: Path = _GROUPS) -> int | None:
    """The tightest memory limit on this process's control group and its ancestors, if there is one."""
    return min(_limited_groups(proc, root).values(), default=None)


def container_ceiling_bytes(proc: Path = _OWN_GROUPS, root: Path = _GROUPS) -> int | None:
    """The resident size that its container now leaves this process: the limit, less what others cannot give back."""
    ceilings = []
    for folder, limit in _limited_groups(proc, root).items():
        taken = 0
        with contextlib.suppress(OSError, ValueError, KeyError):
            prefix, name = ("", "current") if (folder / "memory.current").exists() else ("total_", "usage_in_bytes")
            counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            cache = sum(int(counts[f"{prefix}{state}_file"]) for state in ("active", "inactive"))
            resident, mapped = map(int, os.pread(_statm(os.getpid()), 128, 0).split()[1:3])
            taken = int((folder / f"memory.{name}").read_text()) - cache - int(counts.get("slab_reclaimable", 0))
            taken -= (resident - mapped) * mmap.PAGESIZE
        ceilings.append(limit - max(taken, 0))
    return min(ceilings, default=None)


def available_bytes() -> int:
    """How much more memory this process could take without swapping or passing its container's limit."""
    free, ceiling = int(psutil.virtual_memory().available), container_ceiling_bytes()
    return free if ceiling is None else max(0, min(free, ceiling - resident_bytes()))


def trim_heap() -> None:
    """Hands the C allocator's free pages back to the system. Other allocators do so by themselves."""
    if LINUX and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def keep_heap_small() -> None:
    """Has large tensors mapped one by one: slow, but in its heap glibc seldom reuses their holes."""
    if LINUX and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 256 << 10)


def map_pages(nbytes: int, spare: mmap.mmap | None = None) -> mmap.mmap:
    """Private, page-aligned memory that returns to the system as soon as it is dropped. It may take over `spare`."""
    if sys.platform == "win32":
        return mmap.mmap(-1, nbytes)
    pages = None
    if LINUX and spare is not None:
        with contextlib.suppress(BufferError):  # a thread has not yet let go of it
            spare.resize(nbytes)
            pages = spare
    pages = pages or mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    if LINUX:
        with contextlib.suppress(OSError):  # a kernel without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE if nbytes >= _HUGE_PAGE_BYTES else mmap.MADV_NOHUGEPAGE)
        # Cheaper than a fault for each page, from Linux 5.14. `pages.madvise` would keep other threads from running.
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        _libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), _MADV_POPULATE_WRITE)
    return pages


def file_mappings() -> list[range]:
    """The addresses at which files are mapped, as far as that can be known."""
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines() if LINUX else []
    fields = (line.split() for line in lines)
    return [range(*(int(edge, 16) for edge in each[0].split("-"))) for each in fields if each[4] != "0"]


def page_out(address: int, nbytes: int) -> None:
    """Drops pages of a mapped file from resident memory. They come back when they are next read."""
    if LINUX:
        start = address - address % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + nbytes - start), _MADV_PAGEOUT)


def is_ram_backed(path: Path) -> bool:
    """Whether files under `path` live in memory."""
    path = path.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    # Of two mounts on one point, the later hides the earlier.
    return bool(mounts) and max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype in _RAM_FILE_SYSTEMS


class LargeFile:
    """An open file that is kept out of the page cache. Any thread may read or write.

    `direct` says whether transfers bypass the cache; they must then be aligned to whole pages.
    """

    def __init__(self, file: io.FileIO) -> None:
        self._file, self._seeking = file, threading.Lock()
        self.direct = self._flushes = False
        self._dirty_bytes = 0

    def set_direct(self, direct: bool) -> bool:
        """Returns whether it now is."""
        if LINUX:
            import fcntl

            with contextlib.suppress(OSError):
                flags = fcntl.fcntl(self._file, fcntl.F_GETFL) & ~(os.O_DIRECT | os.O_NONBLOCK)
                fcntl.fcntl(self._file, fcntl.F_SETFL, flags | os.O_DIRECT * direct)
                self.direct = direct
        return self.direct

    def reserve(self, offset: int, nbytes: int) -> None:
        """Claims space ahead of the writes, which lets them run side by side. Elsewhere they claim it themselves."""
        if LINUX:
            try:
                os.posix_fallocate(self._file.fileno(), offset, nbytes)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                    raise

    def read(self, into: memoryview, offset: int) -> int:
        if not LINUX:
            with self._seeking:
                self._file.seek(offset)
                return self._file.readinto(into) or 0
        count = os.preadv(self._file.fileno(), [into], offset)
        self._leave_cache(offset, count)
        return count

    def write(self, data: memoryview, offset: int) -> int:
        if not LINUX:
            with self._seeking:
                self._file.seek(offset)
                return self._file.write(data) or 0
        count = os.pwrite(self._file.fileno(), data, offset)
        self._leave_cache(offset, count)
        self._dirty_bytes += count
        if self._flushes and not self.direct and self._dirty_bytes >= _MOST_DIRTY_BYTES:
            # A container's limit counts dirty pages, and the kernel may kill us before it has written them.
            self._dirty_bytes = 0
            os.fdatasync(self._file.fileno())
            self._leave_cache(0, 0)
        return count

    def _leave_cache(self, offset: int, nbytes: int) -> None:
        # Starts the write-back and drops what is clean, so that buffered spills do not crowd out other programs.
        if LINUX and not self.direct:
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
                self.write(memoryview(map_pages(mmap.PAGESIZE)), 0)
        except OSError:
            self.set_direct(False)
        return self.direct


def usable_cores(quota: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """The physical cores that this process may keep busy."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if LINUX:
        cores = min(cores, len(os.sched_getaffinity(0)))
        with contextlib.suppress(OSError, ValueError):  # ValueError: "max"
            allowed, period = map(int, quota.read_text().split())
            cores = min(cores, -(-allowed // period))
    return cores


def host_identity() -> str:
    """Equal for the processes of one host. Each network namespace counts as a host."""
    identity = platform.node()
    if LINUX:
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
        if not LINUX:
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


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """Makes the first touch of freshly allocated memory cheaper: one fault for 2 MiB instead of 512."""
    start = -(-address // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES
    end = (address + nbytes) // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES
    if LINUX and start < end:
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_HUGEPAGE)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
