"""Speeds are measured once, whatever becomes of the cache, and never kept from a busy machine."""

import errno
import json

import pytest
import torch

from outgrow import system
from outgrow.llm.forecast import speeds
from outgrow.llm.forecast.speeds import CPU, SpeedMeter


@pytest.fixture(autouse=True)
def rates(tmp_path, monkeypatch):
    """What the next measurements of memory will find, on a machine that is idle."""
    found = [1e9, 2e9, 3e9]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(speeds, "backend", lambda: "torch")
    monkeypatch.setattr(speeds, "memory_rate", lambda device: found.pop(0))
    monkeypatch.setattr(speeds, "_TRIES_AFRESH", 1)
    monkeypatch.setattr(system.CpuLoad, "has_crowded", lambda *_: False)
    return found


def cache_files():
    return list(system.cache_folder().rglob("*.json"))


def test_a_figure_is_measured_once_for_each_number_of_threads_and_version(monkeypatch):
    def measure(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        return SpeedMeter().memory(CPU)

    assert [measure(threads) for threads in (1, 2, 1, 2)] == [1e9, 2e9, 1e9, 2e9]
    monkeypatch.setattr(torch, "__version__", "99")
    assert measure(1) == 3e9


def test_measuring_afresh_outlasts_a_slow_spell(monkeypatch, rates):
    rates[:] = [1e9, 5e9, 2e9]
    monkeypatch.setattr(speeds, "_TRIES_AFRESH", 3)
    assert SpeedMeter(afresh=True).memory(CPU) == 5e9


def test_measuring_afresh_replaces_the_figure():
    assert [SpeedMeter(afresh=afresh).memory(CPU) for afresh in (False, True, False)] == [1e9, 2e9, 2e9]


@pytest.mark.parametrize(
    "damage",
    [
        *(lambda text, new=new: new for new in ("", "[]", "\x00\xff", "[" * 100_000)),
        *(lambda text, new=new: text.replace("1000000000.0", new) for new in ("NaN", "0.0", '"1"', "1e9, 1e9")),
        lambda text: json.dumps(dict.fromkeys(json.loads(text), 7)),
        lambda text: text.replace('"value"', '"rates"'),
    ],
)
def test_a_damaged_cache_is_measured_again_and_mended(damage):
    SpeedMeter().memory(CPU)
    (file,) = cache_files()
    file.write_text(damage(file.read_text()), "latin-1")
    assert [SpeedMeter().memory(CPU) for _ in range(2)] == [2e9, 2e9]


def test_a_cache_that_cannot_be_written_only_costs_measurements(tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    meter = SpeedMeter()
    assert [meter.memory(CPU), meter.memory(CPU), SpeedMeter().memory(CPU)] == [1e9, 1e9, 2e9]


def test_figures_from_a_busy_machine_are_marked_and_never_kept(monkeypatch, rates):
    def measure(*, busy, afresh=False):
        monkeypatch.setattr(system.CpuLoad, "has_crowded", lambda *_: busy)
        meter = SpeedMeter(afresh=afresh)
        return meter.memory(CPU), meter.busy

    rates[:] = [2e9, 1e9, 5e9, 3e9]
    assert [measure(busy=True), measure(busy=True)] == [(2e9, True), (1e9, True)]
    assert measure(busy=False) == (5e9, False)
    assert measure(busy=True, afresh=True) == (3e9, True)
    assert measure(busy=True) == (5e9, False)


def test_measuring_a_disk_leaves_no_file_and_no_trace_in_the_random_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(speeds, "_MOST_DISK_BYTES", 32 << 20)
    state = torch.get_rng_state()
    assert min(SpeedMeter().disk(tmp_path / "spill")) > 1e5
    assert torch.get_rng_state().equal(state) and not list((tmp_path / "spill").iterdir())


def test_a_full_disk_gets_a_usual_speed_that_is_not_remembered(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(system.ScratchFile, "reserve", refuse)
    monkeypatch.setattr(speeds, "matmul_flops", lambda *_: 1e11)
    assert SpeedMeter().disk(tmp_path) is None and SpeedMeter().speeds(CPU, "fp32", tmp_path, 2).disk_write == 250e6
    assert not any(json.loads(file.read_text())["name"].startswith("disk") for file in cache_files())
