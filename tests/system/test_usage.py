"""What the system says of memory and cores."""

import gc

import pytest
import torch

from outgrow import system
from outgrow.memory import GIB, MIB, trim_heap
from outgrow.system import cores

needs_cgroups = pytest.mark.skipif(not system.LINUX, reason="control groups are Linux's")


@pytest.mark.parametrize("linux", [system.LINUX, False])
def test_resident_memory_follows_pages(monkeypatch, linux):
    gc.collect()
    trim_heap()  # or what earlier tests have left might go back between two readings
    monkeypatch.setattr(system.platforms, "LINUX", linux)
    before = system.resident_bytes()
    pages = torch.frombuffer(system.map_pages(64 * MIB), dtype=torch.uint8).fill_(1)
    during = system.resident_bytes()
    del pages
    system.trim_heap()
    assert during - before >= 60 * MIB and during - system.resident_bytes() >= 60 * MIB
    assert system.peak_resident_bytes() >= during - MIB and system.available_bytes() > 0


@needs_cgroups
@pytest.mark.parametrize(
    ("line", "base", "name", "unlimited"),
    [("0::/a/b", "", "memory.max", "max"), ("4:memory:/a/b", "memory", "memory.limit_in_bytes", str(2**63 - 4096))],
)
def test_a_limit_on_a_parent_group_counts(tmp_path, line, base, name, unlimited):
    (tmp_path / base / "a/b").mkdir(parents=True)
    (tmp_path / base / "a/b" / name).write_text(unlimited)
    (proc := tmp_path / "cgroup").write_text(f"3:cpu:/\n{line}\n")
    assert system.container_limit_bytes(proc, tmp_path) is None
    (tmp_path / base / "a" / name).write_text(f"{GIB}\n")
    assert system.container_limit_bytes(proc, tmp_path) == GIB


def set_quota(folder, microseconds):
    folder.mkdir(parents=True, exist_ok=True)
    if "cpu" in folder.parts or "cpu,cpuacct" in folder.parts:
        (folder / "cpu.cfs_quota_us").write_text(f"{microseconds or -1}\n")
        (folder / "cpu.cfs_period_us").write_text("100000\n")
    else:
        (folder / "cpu.max").write_text(f"{microseconds or 'max'} 100000\n")


@needs_cgroups
@pytest.mark.parametrize(
    ("line", "base"), [("0::/a/b", ""), ("3:cpu:/a/b", "cpu"), ("3:cpu,cpuacct:/a/b", "cpu,cpuacct")]
)
def test_the_tightest_cpu_quota_of_any_ancestor_counts(tmp_path, monkeypatch, line, base):
    monkeypatch.setattr(cores, "_allowed_cores", lambda: 64)
    (proc := tmp_path / "cgroup").write_text(f"5:cpuset:/\n{line}\n")
    for group, microseconds, usable in [("a/b", None, 64), ("", 800_000, 8), ("a", 250_000, 3), ("a/b", 400_000, 3)]:
        set_quota(tmp_path / base / group, microseconds)
        assert system.usable_cores(proc, tmp_path) == usable


@needs_cgroups
def test_others_in_the_group_crowd_a_quota_on_an_idle_host(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "_allowed_cores", lambda: 1 << 20)
    (proc := tmp_path / "cgroup").write_text("0::/\n")
    set_quota(tmp_path, 200_000)
    (tmp_path / "cpu.stat").write_text("usage_usec 0\n")
    load = system.CpuLoad(proc, tmp_path)
    assert not load.has_crowded(2)
    (tmp_path / "cpu.stat").write_text(f"usage_usec {10**9}\n")
    assert load.has_crowded(2)
