"""How much memory this process has, and how much memory and how many cores it may have."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import sys
from pathlib import Path

import psutil

from outgrow import system

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


@functools.cache
def _statm(pid: int) -> int:
    return os.open("/proc/self/statm", os.O_RDONLY)


def resident_bytes() -> int:
    """This process's resident memory now."""
    if system.LINUX:
        return int(os.pread(_statm(os.getpid()), 128, 0).split()[1]) * mmap.PAGESIZE
    return int(psutil.Process().memory_info().rss)


def peak_resident_bytes() -> int:
    """The most that this process has had resident."""
    if system.LINUX:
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
    for line in proc.read_text().splitlines() if system.LINUX and proc.exists() else ():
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


def usable_cores(quota: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """The physical cores that this process may keep busy."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if system.LINUX:
        cores = min(cores, len(os.sched_getaffinity(0)))
        with contextlib.suppress(OSError, ValueError):  # ValueError: "max"
            allowed, period = map(int, quota.read_text().split())
            cores = min(cores, -(-allowed // period))
    return cores
