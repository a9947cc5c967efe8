"""How much memory this process has, and how much it may have."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import sys
from pathlib import Path

import psutil

from outgrow.system import cgroups, platforms


@functools.cache
def _statm(pid: int) -> int:
    return os.open("/proc/self/statm", os.O_RDONLY)


def resident_bytes() -> int:
    """This process's resident memory now."""
    if platforms.LINUX:
        return int(os.pread(_statm(os.getpid()), 128, 0).split()[1]) * mmap.PAGESIZE
    return int(psutil.Process().memory_info().rss)


def peak_resident_bytes() -> int:
    """The most that this process has had resident."""
    if platforms.LINUX:
        # getrusage would be cheaper, but it carries the parent's peak over an exec.
        status = Path("/proc/self/status").read_bytes()
        if b"VmHWM:" in status:
            return int(status.partition(b"VmHWM:")[2].split()[0]) * 1024
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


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
