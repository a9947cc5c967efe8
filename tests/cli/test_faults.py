"""A seeded handful of what `python -m benchmarks.faults` does."""

import random
import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks import faults
from tests.comm.worlds import HAS_SHARED_MEMORY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and mounts a disk")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    faults.make_inputs(folder := tmp_path_factory.mktemp("faults"))
    return folder


@pytest.fixture
def own_segments(monkeypatch):
    """Other tests keep semaphores in /dev/shm meanwhile."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if HAS_SHARED_MEMORY else None) as name:
        monkeypatch.setenv("OUTGROW_SHM", name)
        monkeypatch.setattr(faults, "_segments", lambda: set(Path(name).iterdir()))
        yield


@pytest.mark.parametrize("set_up", faults.SET_UPS[:2], ids=["one rank", "two that spill"])
def test_kills_lose_nothing_and_leave_nothing(folder, set_up, own_segments):
    counts = faults.kill_repeatedly(folder, set_up, 3, random.Random(0), steps=6)
    assert counts["runs"] >= 1 and counts["losses"] == counts["stray processes"] == counts["stray files"] == 0, counts


@pytest.mark.parametrize("during", ["spill", "save", "export"])
def test_a_full_disk_gets_one_line_and_loses_nothing(folder, during):
    if (message := faults.full_disk(folder, during)) is None:
        pytest.skip("this user may not mount a file system")
    assert message.startswith("outgrow: ") and "bytes" in message and "=" not in message
