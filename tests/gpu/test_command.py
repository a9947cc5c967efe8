"""The command on the GPU, against a plain PyTorch loop and TRL on the CPU."""

import json

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from outgrow.cli import main
from outgrow.llm.forecast import speeds
from outgrow.memory import GIB
from tests.cli import test_recovery as recovery
from tests.cli.runs import PLAIN, assert_same_run, finetune, plain_loss, plain_run, weights, write_rows
from tests.gpu.small import cramped
from tests.llm.tasks import test_preference as preference
from tests.support import emulator, tiny

ON_GPU = PLAIN.replace("cpu", "cuda") + " --export-dtype fp32"
RATES = emulator.Rates(memory_bytes_per_second=500e9, launch_seconds=0)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.getbasetemp() / "speeds"


@pytest.fixture(autouse=True)
def quick_probes(_any_gpu, cache, monkeypatch):
    """The machine is measured once. The emulated GPU is measured by its own clock."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    monkeypatch.setattr(speeds, "_TRIES_AFRESH", 1)
    if not emulator.is_installed():
        return

    def best_seconds(device, *runs, on_host=speeds._best_seconds):
        if device.type == "cpu":
            return on_host(device, *runs)
        with emulator.clock(RATES, arithmetic=False) as clock:
            start = clock.read()
            for run in runs:
                run()
            return (clock.read() - start).seconds

    monkeypatch.setattr(speeds, "_best_seconds", best_seconds)


@pytest.fixture(params=["resident", "offloaded"])
def flags(request):
    if request.param == "resident":
        yield ON_GPU
        return
    with cramped() as options:
        yield f"{ON_GPU} --device-memory {options['device_memory']}B"


@pytest.fixture
def rows(tmp_path):
    tiny.save(tmp_path / "model")
    return write_rows(tmp_path / "data.jsonl", range(6, 18))


def assert_follows(steps, history):
    assert_close([(step["loss"], step["grad_norm"]) for step in steps], history, rtol=1e-4, atol=0)
    assert all(step["peak_device_bytes"] for step in steps)


def test_a_gpu_is_measured_and_planned_for(capsys):
    assert main(["doctor", "--json"]) == 0
    health = json.loads(capsys.readouterr().out)
    gpu = health["gpus"][0]
    assert gpu["matmul_flops"] > health["matmul_flops"]["fp32"]
    assert gpu["memory_bytes_per_second"] > gpu["link_bytes_per_second"] > 1e8
    if emulator.is_installed():
        measured = gpu["matmul_flops"], gpu["link_bytes_per_second"]
        assert measured == pytest.approx((RATES.flops, RATES.bus_bytes_per_second))
    assert main(["plan", "1B", "--device-memory", "2GiB", "--seq-len", "256", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["device"] == "cuda" and GIB < plan["peak_device_memory_bytes"] <= 2 * GIB


def test_full_tuning_is_a_plain_loop(tmp_path, rows, flags):
    steps = finetune(tmp_path, f"{flags} --batch-size 4 --micro-batch-size 2")
    model, history = plain_run(tmp_path / "model", rows, 4)
    assert_follows(steps, history)
    assert bool(steps[-1]["peak_host_bytes"]) == ("--device-memory" in flags)
    got = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_close(got.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)


def test_lora_is_pefts_and_the_result_evaluates_and_generates(tmp_path, rows, flags, capsys):
    def adapt(model):
        torch.manual_seed(5)
        return peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))

    steps = finetune(tmp_path, f"{flags} --batch-size 4 --lora 4 --seed 5 --eval {tmp_path}/data.jsonl")
    model, history = plain_run(tmp_path / "model", rows, 4, adapt)
    assert_follows(steps, history)
    assert_close(weights(tmp_path / "out"), peft.get_peft_model_state_dict(model), rtol=1e-3, atol=5e-5)
    assert steps[-1]["eval_loss"] == pytest.approx(plain_loss(model, rows).item(), rel=1e-4)
    replies = []
    for device in ("cuda", "cpu"):
        capsys.readouterr()
        options = f"--device {device} --precision fp32 --max-new-tokens 6"
        assert main(["generate", str(tmp_path / "out"), "tide", *options.split()]) == 0
        replies.append(capsys.readouterr().out)
    assert replies[0] == replies[1] and replies[0].strip()


def test_dpo_is_trls(tmp_path, flags):
    tiny.save(tmp_path / "model")
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in preference.ROWS))
    finetune(tmp_path, f"{flags} --weight-decay 0 --batch-size 3 --micro-batch-size 2 --beta 0.3")
    preference.assert_follows(tmp_path / "out", preference.trl_run(tmp_path)[1])


def test_a_resumed_run_in_bf16_is_the_unbroken_one(tmp_path, rows, flags):
    tiny.save(tmp_path / "model", attention_dropout=0.2)
    flags += " --precision bf16 --state-bits 8 --batch-size 3 --save-every 2 --resume"
    finetune(tmp_path, f"{flags} --steps 4", "unbroken")
    for steps in (2, 4):
        finetune(tmp_path, f"{flags} --steps {steps}")
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")


def test_a_step_that_the_allocator_refuses_is_tried_again_with_less_cached(tmp_path, rows, flags):
    assert recovery.command(tmp_path, flags, out="unbroken")[0] == 0
    status, printed, uncached = recovery.command(tmp_path, flags, ("backward", torch.OutOfMemoryError("no room")))
    assert (status, uncached) == (0, 1) and "tries with less cached" in printed
    # The host takes over some updates from the GPU, and rounds them otherwise.
    assert_close(weights(tmp_path / "out"), weights(tmp_path / "unbroken"), rtol=1e-5, atol=1e-7)
