import errno
import os
import subprocess
import sys
import threading

import psutil
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from outgrow import system
from outgrow.errors import DiskError, OutgrowError
from outgrow.layout import Box
from outgrow.memory import GIB, Access, Residency, Store, StoreBlock, spill_folder
from outgrow.memory.pool import PAGE_BYTES
from outgrow.params import scratch

NUMEL = PAGE_BYTES // 4


@pytest.fixture(params=["direct", "buffered", "portable"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "buffered":
        monkeypatch.setattr(system.ScratchFile, "_try_direct", lambda self: False)
    if request.param == "portable":
        monkeypatch.setattr(system.platforms, "LINUX", False)
    return tmp_path / "spill"


def filled(store, count, numel=NUMEL):
    blocks = [StoreBlock(Box((0,), (numel,)), torch.float32, "weights", key) for key in range(count)]
    for value, block in enumerate(blocks):
        store.fetch(block, Access.REPLACE).fill_(value)
    return blocks


ACTIONS = st.lists(
    st.tuples(st.sampled_from(["read", "update", "replace", "release", "hold", "begin"]), st.integers(0, 7)),
    max_size=120,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(ACTIONS, st.integers(0, 24))
def test_any_order_of_use_keeps_the_values_and_the_count(folder, actions, cache_pages):
    store, live, held = Store(folder, cache_bytes=cache_pages * PAGE_BYTES), {}, []
    for turn, (action, key) in enumerate(actions * 2):
        if key not in live:
            block = StoreBlock(Box((0,), (key * 700,)), torch.float32, "state", key, fill=key)
            live[key] = block, torch.full((block.numel,), float(key))
        block, want = live[key]
        if action == "begin":
            store.begin(key % 2)
        elif action == "release":
            store.release([live.pop(key)[0]])
        elif action == "replace":
            store.fetch(block, Access.REPLACE).copy_(want.fill_(turn))
        elif action == "update":
            assert store.fetch(block, Access.UPDATE).add_(1).equal(want.add_(1))
        else:
            assert store.fetch(block).equal(want)
            held = [*held[-1:], (store.fetch(block)[1:], want[1:])] if action == "hold" else held
        assert all(view.equal(values) for view, values in held)
    written = sum(block.nbytes for block, _ in live.values() if block.residency is not Residency.BLANK)
    held.clear()
    store.settle()
    assert store.usage("host") + store.usage("disk") == written
    assert store.usage("host") <= cache_pages * PAGE_BYTES


def test_a_store_with_room_never_touches_the_disk(tmp_path):
    store = Store(tmp_path / "spill", cache_bytes=8 * PAGE_BYTES)
    assert {block.tier for block in filled(store, 8)} == {"host"}
    assert not (tmp_path / "spill").exists()


def test_a_known_order_is_prefetched_and_beats_least_recently_used(tmp_path):
    store = Store(tmp_path, cache_bytes=30 * PAGE_BYTES)
    blocks = filled(store, 40)
    store.cache_bytes = 0
    store.settle()
    store.cache_bytes = 30 * PAGE_BYTES
    for _ in range(4):
        store.begin("step")
        read_before, written_before, late = store.disk.read_bytes, store.disk.written_bytes, 0
        for block in blocks:
            late += block.residency is Residency.SPILLED
            store.fetch(block)
    # Going round 40 blocks with room for 30, least-recently-used eviction reads all 40, each when it is needed.
    assert late == 0 and store.disk.read_bytes - read_before <= 30 * PAGE_BYTES
    assert store.disk.written_bytes == written_before and store.pool.nbytes <= 30 * PAGE_BYTES


def test_gradients_that_are_added_to_again_and_again_outlast_weights(tmp_path):
    store = Store(tmp_path, cache_bytes=36 * PAGE_BYTES)
    weights = filled(store, 20)
    gradients = [StoreBlock(Box((0,), (NUMEL,)), torch.float32, "gradients", ("sum", key)) for key in range(20)]
    for _ in range(3):
        store.begin("step")
        written_before = store.disk.written_bytes
        for _ in range(8):
            for weight, gradient in zip(weights, gradients, strict=True):
                store.fetch(gradient, Access.UPDATE).add_(store.fetch(weight))
    assert store.disk.written_bytes - written_before <= 20 * PAGE_BYTES
    assert [store.fetch(gradient)[0] for gradient in gradients] == [24 * key for key in range(20)]


def test_a_gradient_is_not_written_between_its_last_use_and_its_release(tmp_path):
    def gradients(name):
        return [StoreBlock(Box((0,), (NUMEL,)), torch.float32, "gradients", (name, key)) for key in range(16)]

    store = Store(tmp_path, cache_bytes=60 * PAGE_BYTES)
    weights = filled(store, 60)
    for _ in range(4):
        store.begin("step")
        written_before = store.disk.written_bytes
        for weight in weights * 10:
            store.fetch(weight)
        sums = gradients("sum")
        copies = gradients("copy")
        for block in sums:
            store.fetch(block, Access.REPLACE).fill_(1)
        for block, copy in zip(sums, copies, strict=True):
            store.fetch(copy, Access.REPLACE).copy_(store.fetch(block))
        store.release(sums + copies)
    assert store.disk.read_bytes and store.disk.written_bytes == written_before


def test_blocks_that_all_fit_again_stop_moving(tmp_path):
    store = Store(tmp_path, cache_bytes=0)
    blocks = filled(store, 40)
    store.cache_bytes = 41 * PAGE_BYTES
    for _ in range(3):
        store.begin("step")
        moved_before = store.disk.read_bytes + store.disk.written_bytes
        for block in blocks:
            store.fetch(block, Access.UPDATE).add_(1)
    assert store.disk.read_bytes + store.disk.written_bytes == moved_before > 0


def test_two_jobs_share_a_folder_and_nothing_shows_in_it(folder):
    stores = [Store(folder, cache_bytes=0) for _ in range(2)]
    first, second = filled(stores[0], 3), filled(stores[1], 3)
    stores[1].fetch(second[0], Access.UPDATE).add_(7)
    for store in stores:
        store.settle()
    assert (stores[0].fetch(first[0])[0], stores[1].fetch(second[0])[0]) == (0, 7)
    assert os.listdir(folder) == []


@pytest.mark.parametrize("linux", [True, False])
def test_a_killed_job_leaves_nothing(tmp_path, linux):
    script = (
        "import sys, pathlib; from outgrow import system; system.platforms.LINUX &= sys.argv[2] == 'True';"
        "file = system.ScratchFile(pathlib.Path(sys.argv[1]));"
        "print(file.write(memoryview(system.map_pages(1 << 16)), 0), flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script, tmp_path, str(linux)], stdin=-1, stdout=-1) as job:
        assert int(job.stdout.readline()) == 1 << 16
        job.kill()
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("call", ["reserve", "write"])
def test_a_full_disk_names_the_folder_and_loses_nothing(folder, monkeypatch, call):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store = Store(folder, cache_bytes=2 * PAGE_BYTES)
    blocks = filled(store, 2)
    store.cache_bytes = 0
    with monkeypatch.context() as patch, pytest.raises(DiskError, match=r"No space left.*at least \d+ bytes") as raised:
        patch.setattr(system.ScratchFile, call, full)
        store.settle()
    assert str(folder) in str(raised.value)
    for _ in range(2):  # the other write's failure may still be on its way
        try:
            store.settle()
        except DiskError:
            continue
    assert [store.fetch(block)[-1].item() for block in blocks] == [0, 1]


def test_a_full_disk_names_what_the_job_needs_in_all(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(system.ScratchFile, "reserve", full)
    store = Store(tmp_path)
    filled(store, 5)
    store.fetch(StoreBlock(Box((0,), (2 * NUMEL,)), torch.float32, "activations", "saved"))
    store.cache_bytes = 0
    with pytest.raises(DiskError, match=f"at least {7 * PAGE_BYTES} bytes"):
        store.settle()
    store.spill_to(tmp_path, GIB)  # with gradients and state that are yet to come
    with pytest.raises(DiskError, match=f"at least {GIB + 2 * PAGE_BYTES} bytes"):
        store.settle()


def test_closing_ends_threads_file_and_budget(tmp_path):
    threads = set(threading.enumerate())
    store = Store(tmp_path, cache_bytes=2 * PAGE_BYTES)
    store.limit_host(1 << 40)
    store.budget.expect("call", (1,))
    blocks = filled(store, 6)
    for _ in range(2):
        store.close()
    for thread in set(threading.enumerate()) - threads:
        thread.join(30)
        assert not thread.is_alive()
    assert store.disk._file._file.closed and not store.budgets and store.usage(None) == 0
    with pytest.raises(OutgrowError, match="released"):
        store.fetch(next(block for block in blocks if block.residency is Residency.SPILLED))


def test_a_short_read_is_never_used(folder):
    store = Store(folder, cache_bytes=0)
    blocks = filled(store, 2, numel=2 * NUMEL)
    store.settle()
    store.disk._file._file.truncate(3 * PAGE_BYTES)
    for _ in range(2):
        with pytest.raises(DiskError, match=f"read {2 * PAGE_BYTES} bytes.*ended after {PAGE_BYTES} bytes"):
            store.fetch(blocks[1])
    assert not store.fetch(blocks[0]).any()


def test_the_default_folder_is_never_in_ram(tmp_path, monkeypatch):
    mounts = psutil.disk_partitions(all=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for kind, chosen in (("ext4", True), ("tmpfs", False)):
        mount = mounts[0]._replace(mountpoint=str(tmp_path.resolve()), fstype=kind)
        monkeypatch.setattr(psutil, "disk_partitions", lambda all, mount=mount: [*mounts, mount])
        assert spill_folder(None).is_relative_to(tmp_path) == chosen


def test_scratch_that_is_in_use_leaves_less_for_the_cache(tmp_path):
    store = Store(tmp_path)
    store.limit_host(system.resident_bytes() + GIB)
    held = scratch(store, GIB // 16, torch.float32, "key")
    store.settle()
    assert store.capacity_bytes == store.budget.store_bytes - held.nbytes
    del held
    assert store.capacity_bytes == store.budget.store_bytes
    store.close()
