"""How much memory this process has, and how much it may have."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import sys
from pathlib import Path

import psutil

from outgrow.system import cgroups, platforms

_RUSAGE_INFO_V4 = 4


class _MacUsage(ctypes.Structure):
    """`struct rusage_info_v4` of macOS's <sys/resource.h>."""

    _fields_ = (
        ("uuid", ctypes.c_uint8 * 16),
        ("earlier_counters", ctypes.c_uint64 * 7),
        ("phys_footprint", ctypes.c_uint64),
        ("middle_counters", ctypes.c_uint64 * 20),
        ("lifetime_max_phys_footprint", ctypes.c_uint64),
        ("later_counters", ctypes.c_uint64 * 6),
    )


def _mac_usage(pid: int) -> _MacUsage:
    usage = _MacUsage()
    if platforms.libc().proc_pid_rusage(pid, _RUSAGE_INFO_V4, ctypes.byref(usage)):
        raise OSError(ctypes.get_errno(), f"macOS does not tell how much memory process {pid} has")
    return usage


@functools.cache
def _statm(pid: int) -> int:
    return os.open("/proc/self/statm", os.O_RDONLY)


def resident_bytes(pid: int | None = None) -> int:
    """The resident memory of a process now, by default of this one.

    On macOS it is the *physical footprint*, which Activity Monitor shows. Unlike the resident set, that still counts
    the pages that the system has compressed, as it does first when memory runs short.
    """
    if platforms.MACOS:
        return int(_mac_usage(pid or os.getpid()).phys_footprint)
    if platforms.LINUX and pid is None:
        return int(os.pread(_statm(os.getpid()), 128, 0).split()[1]) * mmap.PAGESIZE
    return int(psutil.Process(pid).memory_info().rss)


def peak_resident_bytes() -> int:
    """The most that this process has had resident."""
    if platforms.MACOS:
        return int(_mac_usage(os.getpid()).lifetime_max_phys_footprint)
    if platforms.LINUX:
        # getrusage would be cheaper, but it carries the parent's peak over an exec.
        status = Path("/proc/self/status").read_bytes()
        if b"VmHWM:" in status:
            return int(status.partition(b"VmHWM:")[2].split()[0]) * 1024
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def container_limit_bytes(proc: Path = cgroups.OWN_GROUPS, root: Path = cgroups.ROOT) -> int | None:
    """The tightest memory limit on this process's control group and its ancestors, if there is one."""
    return min(cgroups.memory_limits(proc, root).values(), default=None)


def container_ceiling_bytes(proc: Path = cgroups.OWN_GROUPS, root: Path = cgroups.ROOT) -> int | None:
    """The resident size that its container now leaves this process: the limit, less what others cannot give back."""
    ceilings = []
    for folder, limit in cgroups.memory_limits(proc, root).items():
        others_bytes = 0
        with contextlib.suppress(OSError, ValueError, KeyError):
            resident, mapped = map(int, os.pread(_statm(os.getpid()), 128, 0).split()[1:3])
            others_bytes = cgroups.held_bytes(folder) - (resident - mapped) * mmap.PAGESIZE
        ceilings.append(limit - max(others_bytes, 0))
    return min(ceilings, default=None)


def available_bytes() -> int:
    """How much more memory this process could take without swapping or passing its container's limit."""
    free = int(psutil.virtual_memory().available)
    ceiling = container_ceiling_bytes()
    return free if ceiling is None else max(0, min(free, ceiling - resident_bytes()))
