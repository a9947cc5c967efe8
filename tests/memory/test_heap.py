"""The arena under PyTorch's allocator, as the kernel measures it, in a process where no other model lives."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import platform
import random
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import outgrow as og
from outgrow import system
from outgrow.devices import arena as heap
from outgrow.devices import tensor_arena
from outgrow.errors import InputError
from outgrow.kernels.library import library
from outgrow.memory import KIB, MIB, Store, trim_heap

pytestmark = pytest.mark.skipif(
    not system.LINUX or platform.machine() != "x86_64" or library() is None,
    reason="the arena is only known to install on x86-64 Linux, with the native core",
)


_uses = contextlib.ExitStack()  # of the running job


def open_arena():
    return _uses.enter_context(tensor_arena())


def live_bytes():
    return heap._install_hooks(library()).live_bytes()


def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _alone(job, *args):
    gc.collect()
    trim_heap()
    with _uses:
        return job(*args)


@pytest.fixture(scope="module")
def run():
    with _worker() as pool:
        pool.submit(_warm_up).result()
        yield lambda job, *args: pool.submit(_alone, job, *args).result()


def _warm_up():
    filled(4 * MIB)
    gc.freeze()


def filled(nbytes, value=1):
    return torch.full((nbytes,), value, dtype=torch.uint8)


def holds(tensor, value):
    return bool((tensor.numpy() == value).all())


def faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def in_arena(make):
    before = live_bytes()
    kept = make()  # noqa: F841
    return live_bytes() > before


def _reuse():
    open_arena()
    filled(80 * MIB)
    before = faults()
    for _ in range(5):
        parts = [filled(10 * MIB) for _ in range(8)]
        del parts
        filled(80 * MIB)
    assert faults() - before < 40  # one round on fresh huge pages takes 80
    assert in_arena(lambda: filled(16 * KIB)) and not in_arena(lambda: filled(15 * KIB))


def _stay_near_the_peak():
    open_arena()
    before = system.resident_bytes()
    low, high = filled(40 * MIB), filled(MIB)
    del low  # leaves a hole that is too small for the next
    larger = filled(44 * MIB)
    assert system.resident_bytes() - before < 56 * MIB and holds(high, 1) and holds(larger, 1)


def _trim_between_live_tensors():
    open_arena()
    before = system.resident_bytes()
    kept = [filled(128 * KIB, i % 251) for i in range(512)][::16]
    assert system.resident_bytes() - before > 60 * MIB
    trim_heap()
    assert system.resident_bytes() - before < 8 * MIB
    assert all(holds(tensor, 16 * i % 251) for i, tensor in enumerate(kept))
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        address = kept[5].data_ptr()
        assert "nh" in _mapping_flags(address)  # or khugepaged would fill the holes again
        del kept
        trim_heap()
        assert "hg" in _mapping_flags(address)


def _mapping_flags(address):
    inside = False
    for first, *rest in map(str.split, Path("/proc/self/smaps").read_text().splitlines()):
        if not first.endswith(":"):
            begin, end = (int(number, 16) for number in first.split("-"))
            inside = begin <= address < end
        elif inside and first == "VmFlags:":
            return rest
    raise AssertionError("not mapped")


def _return_unused_pages_unasked():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(heap, "_AGE_SECONDS", 0.1)
        patch.setattr(system, "available_bytes", lambda: 128 * MIB)
        open_arena()
        before = system.resident_bytes()
        kept = filled(MIB)
        filled(100 * MIB)
        assert system.resident_bytes() - before < 38 * MIB
        deadline = time.monotonic() + 30
        while system.resident_bytes() - before > 6 * MIB:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        assert holds(kept, 1)


def _keep_pages_through_a_long_step():
    clock = itertools.count()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(heap, "_AGE_SECONDS", 0.01)
        patch.setattr(heap, "_BUSY_PERIODS", 10**6)
        patch.setattr(time, "process_time", clock.__next__)  # as if it computed all the time
        open_arena()
        before = system.resident_bytes()
        filled(40 * MIB)
        time.sleep(0.2)
        assert system.resident_bytes() - before > 30 * MIB
        patch.setattr(heap, "_BUSY_PERIODS", 3)
        deadline = time.monotonic() + 30
        while system.resident_bytes() - before > 6 * MIB:
            assert time.monotonic() < deadline
            time.sleep(0.02)


def _outlive_the_last_user():
    before, earlier = system.resident_bytes(), filled(MIB)
    with tensor_arena():
        open_arena()
    del earlier
    assert in_arena(lambda: filled(MIB))
    kept = filled(40 * MIB, 7)
    filled(40 * MIB)
    _uses.close()
    assert not in_arena(lambda: filled(MIB)) and system.resident_bytes() - before < 46 * MIB and holds(kept, 7)
    del kept
    assert system.resident_bytes() - before < 6 * MIB
    for thread in threading.enumerate():
        if thread.name == "outgrow-heap":
            thread.join(30)
            assert not thread.is_alive()


def _keep_pytorchs_behaviour():
    open_arena()
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        torch.empty(1 << 60, dtype=torch.uint8)
    with torch.profiler.profile(profile_memory=True) as profile:
        assert in_arena(lambda: torch.empty(3 * MIB, dtype=torch.uint8))
    assert 3 * MIB in [event.cpu_memory_usage for event in profile.events()]
    tensor = filled(KIB, 3).resize_(MIB).resize_(5 * MIB).share_memory_()
    assert holds(tensor[:KIB], 3) and live_bytes() == 0


def _churn(seed, turns):
    generator, kept = random.Random(seed), {}
    for _ in range(turns):
        value = generator.randrange(8)
        assert value not in kept or holds(kept[value], seed + value)
        kept[value] = torch.empty(generator.randrange(12 * KIB, 400 * KIB), dtype=torch.uint8)
        kept[value].numpy()[:] = seed + value
        if not value:
            trim_heap()


def _share_among_threads_and_forks():
    open_arena()
    inherited = filled(MIB, 9)
    with ThreadPoolExecutor(3) as pool:
        churning = [pool.submit(_churn, 10 * seed, 400) for seed in range(3)]
        for _ in range(3):
            if (child := os.fork()) == 0:
                try:
                    signal.alarm(30)
                    assert holds(inherited, 9) and not in_arena(lambda: torch.empty(MIB))
                    inherited.numpy()[:] = 0
                    del inherited
                    _uses.close()
                    open_arena()
                    assert in_arena(lambda: torch.empty(MIB))
                    _churn(100, 20)
                    os._exit(0)
                finally:
                    os._exit(1)
            assert os.waitpid(child, 0)[1] == 0
        for each in churning:
            each.result()
    assert holds(inherited, 9) and live_bytes() == MIB


def _leave_the_store_its_room():
    store = _uses.enter_context(contextlib.closing(Store()))
    store.limit_host(system.resident_bytes() + 200 * MIB)
    budget = store.budget
    room = budget.store_bytes
    filled(120 * MIB)
    assert budget.spare_bytes() < 100 * MIB and budget.can_spare(150 * MIB) and not budget.can_spare(190 * MIB)
    filled(120 * MIB)
    budget.measure()
    assert budget.store_bytes > room - 4 * MIB
    _kept = filled(120 * MIB)
    budget.measure()
    assert budget.store_bytes < room - 110 * MIB


@pytest.mark.parametrize(
    "job",
    [
        _reuse,
        _stay_near_the_peak,
        _trim_between_live_tensors,
        _return_unused_pages_unasked,
        _keep_pages_through_a_long_step,
        _outlive_the_last_user,
        _keep_pytorchs_behaviour,
        _share_among_threads_and_forks,
        _leave_the_store_its_room,
    ],
)
def test_the_arena(run, job):
    run(job)


def _play(turns):
    arena, kept = open_arena(), {}
    for value, (place, nbytes, action) in enumerate(turns):
        kept.pop(place, None)
        if action == "make":
            kept[place] = value, filled(nbytes, value)
            assert kept[place][1].data_ptr() % 64 == 0
        elif action != "drop":
            getattr(arena, action)(*([nbytes] if action == "release" else []))
    assert all(holds(tensor, value) for value, tensor in kept.values())
    lowest = min((tensor.data_ptr() for _, tensor in kept.values()), default=1 << 63)
    kept.clear()
    assert arena.live_bytes() == 0
    assert torch.empty(1 << 28, dtype=torch.uint8).data_ptr() <= lowest  # the holes have merged


_SIZES = st.integers(16 * KIB, 5 * MIB) | st.sampled_from([16 * KIB, MIB, 2 * MIB, 4 * MIB])
_ACTIONS = st.sampled_from(["make", "make", "make", "drop", "release", "age", "trim"])


@given(turns=st.lists(st.tuples(st.integers(0, 7), _SIZES, _ACTIONS), min_size=10, max_size=40))
def test_no_order_of_calls_harms_a_live_tensor(run, turns):
    run(_play, turns)


def test_the_switch_and_the_fallback(monkeypatch):
    calls = []
    monkeypatch.setattr(system, "small_heap", lambda: contextlib.nullcontext(calls.append(None)))
    for count, (name, value) in enumerate([("HEAP", "arena"), ("HEAP", "system"), ("ISA", "torch")]):
        monkeypatch.delenv("OUTGROW_HEAP", raising=False)
        monkeypatch.setenv(f"OUTGROW_{name}", value)
        with contextlib.closing(Store()) as store:
            store.limit_host(1 << 40)
        assert len(calls) == count
    monkeypatch.setenv("OUTGROW_HEAP", "off")
    with pytest.raises(InputError, match=r"OUTGROW_HEAP='off'.*'system'"), tensor_arena():
        pass


_LIFE = """
import os, threading, torch
from outgrow.devices import arena

def aligned():  # glibc puts a header before what it maps
    return torch.empty(1 << 24).data_ptr() % 4096 == 0

assert not aligned() and threading.active_count() == 1
if os.fork() == 0:  # as with a PyTorch whose tensors do not pass through the hooks
    arena._make_and_drop_a_tensor = lambda: torch.empty(1)
    with arena.tensor_arena() as opened:
        os._exit(opened is not None or aligned())
assert os.wait()[1] == 0
(never_ended := arena.tensor_arena()).__enter__()
kept = torch.ones(1 << 20)
assert aligned()
"""


def test_nothing_changes_on_import_or_a_failed_check_and_exit_is_clean():
    done = subprocess.run([sys.executable, "-c", _LIFE], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def _train(model, optimizer):
    lengths, losses = random.Random(0), []
    for step in range(12):
        x = torch.randn(lengths.randrange(500, 12_000), 64, generator=torch.Generator().manual_seed(step))
        (loss := (model(x) - 1).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def _model():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64)) for _ in range(12)))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def _budgeted_job(folder):
    model, optimizer = _model()
    memory = system.resident_bytes() + 120 * MIB
    model, optimizer = og.prepare(model, optimizer, memory=memory, disk=folder)
    losses = _train(model, optimizer)
    return losses, system.peak_resident_bytes(), memory, in_arena(lambda: filled(MIB))


def test_a_budget_holds_over_inputs_of_many_lengths(tmp_path):
    with _worker() as pool:
        job = pool.submit(_budgeted_job, tmp_path)
        want = _train(*_model())
        losses, peak, memory, reusing = job.result()
    assert reusing and peak <= memory  # the longest input saves 100 MiB
    assert losses == pytest.approx(want, rel=1e-4)
