"""The choices between kernels: by instruction set, by a race on an idle machine, or as a checkpoint says."""

import gc
import json
import os
import subprocess
import sys

import pytest
import torch

from outgrow import _torch, devices, system
from outgrow.devices import upcast
from outgrow.errors import InputError
from outgrow.kernels import choices, library, matmul, timing
from tests.kernels.paths import needs_core

BF16, DTYPES = torch.bfloat16, (torch.float32, torch.bfloat16, torch.float16)
HAS_CROWDED = system.CpuLoad.has_crowded


def as_a_new_process():
    choices.made.clear()
    matmul._backend_choice.cache_clear()
    upcast.speed_choice.cache_clear()


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    """An idle one, whose instruction set settles nothing. Tests may edit its capabilities."""
    gc.collect()  # an earlier test's model would make choices of its own as it dies
    capabilities = {"avx512_bf16": True}
    monkeypatch.setattr(timing, "cpu_capabilities", lambda: capabilities)
    monkeypatch.setattr(system.CpuLoad, "has_crowded", lambda *_: False)
    monkeypatch.setattr(matmul, "multiplies_pairs", lambda: False)
    monkeypatch.setattr(matmul, "_RACE_SECONDS", 0)
    monkeypatch.setattr(upcast, "_RACE_SECONDS", 0)
    monkeypatch.setattr(choices, "made", {})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("OUTGROW_MATMUL", raising=False)
    monkeypatch.delenv("OUTGROW_ISA", raising=False)
    as_a_new_process()
    yield capabilities
    as_a_new_process()


def kept(tmp_path):
    return [json.loads(path.read_text())["value"] for path in tmp_path.rglob("*.json")]


def fastest_precision():
    return devices.interface_for(torch.device("cpu")).fastest_precision()


def races_give(monkeypatch, *verdicts):
    left = list(verdicts)
    monkeypatch.setattr(matmul, "_race", lambda dtype: "native")
    monkeypatch.setattr(upcast, "_race", lambda dtype: left.pop(0))


def test_the_timer_keeps_each_runs_best(monkeypatch):
    now, durations = [0], iter([9, 9, 1, 7, 3, 2])
    monkeypatch.setattr(timing, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    assert timing.best_seconds([lambda: now.append(now.pop() + next(durations))] * 2, 30) == [1, 2]


@pytest.mark.parametrize(
    ("speedup", "slow", "fastest"), [(0.1, True, "fp32"), (1.0, False, "fp32"), (4.0, False, "bf16")]
)
def test_the_precision_follows_the_first_measurement(speedup, slow, fastest, monkeypatch):
    readings = [[speedup] * 3 + [1] * 3]
    monkeypatch.setattr(timing, "best_seconds", lambda *_: readings.pop())
    for _ in range(2):
        assert (upcast.is_slow(BF16), fastest_precision()) == (slow, fastest)
        as_a_new_process()


def test_only_hardware_is_measured(monkeypatch, tmp_path):
    monkeypatch.setattr(matmul, "takes", lambda *_: False)  # in case a model is still alive, with its fp32 product
    assert [upcast.speed_against_fp32(BF16)] == kept(tmp_path)
    monkeypatch.setattr(upcast, "_race", pytest.fail)
    assert upcast.is_slow(torch.float16)


@pytest.mark.parametrize(("more", "fastest"), [("sse4a", "bf16"), ("amx_bf16", "bf16"), (None, "fp32")])
def test_the_instruction_set_decides_where_it_can(machine, monkeypatch, more, fastest):
    machine.update({more: True} if more else {"avx512_bf16": False})
    monkeypatch.setattr(_torch, "init_amx", lambda: True)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(upcast, "_race", pytest.fail)
    assert fastest_precision() == fastest


def test_what_is_measured_on_busy_cores_is_not_kept(monkeypatch, tmp_path):
    """The probe lasts until its rivals have had the CPU time, however long that takes."""
    monkeypatch.setattr(system.CpuLoad, "has_crowded", HAS_CROWDED)
    monkeypatch.setattr(torch, "get_num_threads", os.cpu_count)
    spin = [sys.executable, "-S", "-c", "import time\nwhile time.process_time() < 0.2: pass"]

    def probe():
        for rival in [subprocess.Popen(spin) for _ in range(system.usable_cores())]:
            rival.wait()
        return 1.0

    assert timing.measure("speed", probe, lambda value: value is not None).busy and not kept(tmp_path)


def test_a_busy_minute_decides_nothing_for_later_runs(monkeypatch):
    races_give(monkeypatch, "even", "faster")
    with monkeypatch.context() as patch:
        patch.setattr(system.CpuLoad, "has_crowded", lambda *_: True)
        assert upcast.speed_against_fp32(BF16) == upcast.speed_choice(BF16).likely != "even"
    assert fastest_precision() == "fp32"  # a process does not change its mind
    as_a_new_process()
    assert fastest_precision() == "bf16"


def test_measuring_again_mends_a_verdict_unless_the_machine_is_busy(monkeypatch):
    races_give(monkeypatch, "slower", "faster", "even")
    assert fastest_precision() == "fp32"
    assert devices.remeasure_choices() and fastest_precision() == "bf16"
    monkeypatch.setattr(system.CpuLoad, "has_crowded", lambda *_: True)
    assert not devices.remeasure_choices()
    as_a_new_process()
    assert fastest_precision() == "bf16"


def test_saved_choices_switch_the_kernels_that_are_installed(machine, monkeypatch):
    def is_upcast():
        return "overrides.py" in torch._C._dispatch_dump_table("aten::convolution")

    races_give(monkeypatch, "slower", "faster")
    saved = json.loads(json.dumps(devices.get_choices(BF16)))
    devices.remeasure_choices()
    with devices.upcast_kernels(BF16):
        for ignored in (None, [], saved | {"machine": "another"}, dict.fromkeys(saved, 7)):
            devices.set_choices(ignored)
            assert not is_upcast()
        devices.set_choices(saved)
        assert is_upcast() and devices.get_choices().items() >= saved.items()


def test_the_first_writer_wins_and_a_damaged_entry_is_replaced(tmp_path):
    def measure(probe):
        return timing.measure("topic", probe, lambda value: value in ("a", "b")).value

    def overtaken():
        assert measure(lambda: "a") == "a"
        return "b"

    assert measure(overtaken) == "a"
    for damage in (b"\xff", b"[]", b'{"value": 3}', b"[" * 9000):
        next(tmp_path.rglob("*.json")).write_bytes(damage)
        assert measure(lambda: "b") == "b" and kept(tmp_path) == ["b"]


@needs_core
class TestBackend:
    @pytest.fixture(autouse=True)
    def small_products_count(self, monkeypatch):
        monkeypatch.setattr(matmul, "_LEAST_MULTIPLICATIONS", 0)
        monkeypatch.setattr(matmul.sys, "platform", "linux")

    def test_it_is_measured_once_and_leaves_random_numbers_alone(self, monkeypatch, tmp_path):
        state = torch.get_rng_state()
        first = matmul.backend()
        assert torch.get_rng_state().equal(state)
        assert kept(tmp_path) == [first]
        as_a_new_process()
        monkeypatch.setattr(matmul, "_race", pytest.fail)
        assert matmul.backend() == first

    @pytest.mark.parametrize(
        ("ours", "busy", "verdict"),
        [(2, False, "torch"), (1.05, False, "native"), (9, True, "native")],
        ids=["slower", "about as fast", "kept waiting"],
    )
    def test_pytorch_needs_a_clear_lead(self, monkeypatch, ours, busy, verdict):
        calls = []
        monkeypatch.setattr(system.CpuLoad, "has_crowded", lambda *_: busy)
        monkeypatch.setattr(
            timing, "best_seconds", lambda runs, _: [ours if run.func is matmul._multiply else 1 for run in runs]
        )
        assert matmul.backend() == verdict
        monkeypatch.setattr(matmul, "_multiply", lambda *_: calls.append("native"))
        matmul.addmm_(torch.zeros(9, 9), torch.ones(9, 9), torch.ones(9, 9))
        assert calls == ["native"] * (verdict == "native")

    def test_bf16_has_a_verdict_of_its_own_where_the_cpu_multiplies_it(self, monkeypatch):
        monkeypatch.setattr(matmul, "_race", {torch.float32: "torch", BF16: "native"}.get)
        assert [matmul.backend(dtype) for dtype in DTYPES] == ["torch"] * 3
        monkeypatch.setattr(matmul, "multiplies_pairs", lambda: True)
        assert [matmul.backend(dtype) for dtype in DTYPES] == ["torch", "native", "torch"]

    def test_without_a_cache_all_agree_unmeasured(self, monkeypatch, tmp_path):
        (tmp_path / "outgrow").touch()
        monkeypatch.setattr(matmul, "_race", pytest.fail)
        assert matmul.backend() == ("torch" if library.isa() == "scalar" else "native")

    def test_the_environment_overrides_it(self, monkeypatch):
        monkeypatch.setattr(matmul, "_race", pytest.fail)
        for name in ("torch", "native"):
            monkeypatch.setenv("OUTGROW_MATMUL", name)
            assert matmul.backend() == name
        monkeypatch.setenv("OUTGROW_MATMUL", "mkl")
        with pytest.raises(InputError, match=r"OUTGROW_MATMUL='mkl'.*native, torch"):
            matmul.backend()
