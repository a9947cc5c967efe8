"""Speeds are measured once, whatever becomes of the cache."""

import errno
import itertools
import json
import time

import pytest
import torch

from outgrow import system
from outgrow.llm.forecast import probes, speeds
from outgrow.llm.forecast.speeds import Gauge, cache_file

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def rates(tmp_path, monkeypatch):
    """What the next measurements of memory will find, on a machine that is idle."""
    found = [1e9, 2e9, 3e9]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(speeds, "backend", lambda: "torch")
    monkeypatch.setattr(probes, "memory_rate", lambda device: found.pop(0))
    monkeypatch.setattr(speeds, "_TRIES_AFRESH", 1)
    monkeypatch.setattr(speeds, "_others_seconds", lambda: 0.0)
    return found


def test_a_figure_is_measured_once_for_each_number_of_threads_and_version(monkeypatch):
    threads = torch.get_num_threads()
    assert [Gauge(count).memory(CPU) for count in (1, 2, 1, 2)] == [1e9, 2e9, 1e9, 2e9]
    assert torch.get_num_threads() == threads
    monkeypatch.setattr(torch, "__version__", "99")
    assert Gauge(1).memory(CPU) == 3e9


def test_measuring_afresh_outlasts_a_slow_spell(monkeypatch):
    rates = iter([1e9, 5e9, 2e9])
    monkeypatch.setattr(probes, "memory_rate", lambda device: next(rates))
    monkeypatch.setattr(speeds, "_TRIES_AFRESH", 3)
    assert Gauge(1, afresh=True).memory(CPU) == 5e9


def test_measuring_afresh_replaces_the_figure():
    assert [Gauge(1, afresh=afresh).memory(CPU) for afresh in (False, True, False)] == [1e9, 2e9, 2e9]


@pytest.mark.parametrize(
    "damage",
    [
        *(lambda text, new=new: new for new in ("", "[]", "\x00\xff", "[" * 100_000)),
        *(lambda text, new=new: text.replace("1000000000.0", new) for new in ("NaN", "0.0", '"1"', "1e9, 1e9")),
        lambda text: json.dumps(dict.fromkeys(json.loads(text), 7)),
        lambda text: text.replace('"at"', '"when"'),
    ],
)
def test_a_damaged_cache_is_measured_again_and_mended(damage):
    Gauge(1).memory(CPU)
    cache_file().write_text(damage(cache_file().read_text()), "latin-1")
    assert [Gauge(1).memory(CPU) for _ in range(2)] == [2e9, 2e9]


def test_a_cache_that_cannot_be_written_only_costs_measurements(tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    gauge = Gauge(1)
    assert [gauge.memory(CPU), gauge.memory(CPU), Gauge(1).memory(CPU)] == [1e9, 1e9, 2e9]


def test_figures_from_a_busy_machine_are_marked_and_soon_replaced(monkeypatch, rates):
    def measure(*, busy, later=0, afresh=False):
        others, now = itertools.count(step=1000 * busy), time.time() + later
        with monkeypatch.context() as patch:
            patch.setattr(speeds, "_others_seconds", lambda: next(others))
            patch.setattr(time, "time", lambda: now)
            gauge = Gauge(1, afresh=afresh)
            return gauge.memory(CPU), gauge.busy

    rates[:] = [2e9, 1e9, 5e9, 3e9]
    assert measure(busy=True) == measure(busy=False) == (2e9, True)
    assert measure(busy=True, later=1000) == (2e9, True)
    assert measure(busy=False, later=2000) == (5e9, False)
    assert measure(busy=True, afresh=True) == (3e9, True)
    assert measure(busy=True, later=1e6) == (5e9, False)


def test_measuring_a_disk_leaves_no_file_and_no_trace_in_the_random_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(probes, "_MOST_DISK_BYTES", 32 << 20)
    state = torch.get_rng_state()
    assert min(Gauge(1).disk(tmp_path / "spill")) > 1e5
    assert torch.get_rng_state().equal(state) and not list((tmp_path / "spill").iterdir())


def test_a_full_disk_gets_a_usual_speed_that_is_not_remembered(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(system.ScratchFile, "reserve", refuse)
    monkeypatch.setattr(probes, "matmul_flops", lambda *_: 1e11)
    assert Gauge(1).disk(tmp_path) is None and Gauge(1).speeds(CPU, "fp32", tmp_path, 2).disk_write == 250e6
    assert not any(key.startswith("disk") for key in json.loads(cache_file().read_text()))
