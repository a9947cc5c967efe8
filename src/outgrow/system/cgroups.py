"""The limits of this process's container: those of its control groups (v1 or v2) and of their ancestors."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from outgrow.system import platforms

OWN_GROUPS = Path("/proc/self/cgroup")
ROOT = Path("/sys/fs/cgroup")
_UNLIMITED_BYTES = 1 << 60  # v1 has no word for it


def memory_limits(proc: Path, root: Path) -> dict[Path, int]:
    """The groups that limit memory, with their limits in bytes."""
    limits: dict[Path, int] = {}
    for folder in _folders("memory", proc, root):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # ValueError: "max"
                limit = int((folder / name).read_text())
                if limit < limits.get(folder, _UNLIMITED_BYTES):
                    limits[folder] = limit
    return limits


def held_bytes(folder: Path) -> int:
    """The memory of a group that the kernel cannot take back: all but the page cache and reclaimable slabs."""
    counts = _counts(folder / "memory.stat")
    if (folder / "memory.current").exists():
        cache = counts["active_file"] + counts["inactive_file"] + counts.get("slab_reclaimable", 0)
        return int((folder / "memory.current").read_text()) - cache
    cache = counts["total_active_file"] + counts["total_inactive_file"]
    return int((folder / "memory.usage_in_bytes").read_text()) - cache


def cpu_quotas(proc: Path, root: Path) -> dict[Path, float]:
    """The groups that limit CPU time, with their quotas in cores."""
    quotas = {}
    for folder in _folders("cpu", proc, root):
        with contextlib.suppress(OSError, ValueError):  # ValueError: "max"
            if (folder / "cpu.max").exists():
                allowed, period = map(int, (folder / "cpu.max").read_text().split())
            else:
                allowed = int((folder / "cpu.cfs_quota_us").read_text())
                period = int((folder / "cpu.cfs_period_us").read_text())
            if allowed > 0:  # v1 has -1 for none
                quotas[folder] = allowed / period
    return quotas


def cpu_seconds(folder: Path) -> float:
    """The CPU time that a group's processes have had. 0 where it is not counted."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        return _counts(folder / "cpu.stat")["usage_usec"] / 1e6
    with contextlib.suppress(OSError, ValueError):
        return int((folder / "cpuacct.usage").read_text()) / 1e9
    return 0.0


def _folders(controller: str, proc: Path, root: Path) -> Iterator[Path]:
    """This process's group for `controller`, and its ancestors. A container may mount its own group as the root."""
    if not platforms.LINUX or not proc.exists():
        return
    for line in proc.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # v1 mounts each hierarchy under its controllers' names, such as "cpu,cpuacct". v2 lists none.
        base = root / controllers
        if not base.exists():
            base = root / controller
        relative = Path(group.lstrip("/"))
        for each in (relative, *relative.parents):
            yield base / each


def _counts(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count in map(str.split, path.read_text().splitlines())}
