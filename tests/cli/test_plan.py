"""`outgrow plan` and `outgrow doctor`."""

import json
import shutil
import subprocess
import sys

import psutil
import pytest
import torch

from outgrow import system
from outgrow.cli import main
from outgrow.kernels import choices, matmul
from outgrow.kernels.choices import Choice
from outgrow.llm.forecast import speeds
from outgrow.memory import GIB, MIB
from tests.cli.runs import metrics, write_rows
from tests.support import tiny

LARGE = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "head_dim": 128}
JOB = "large --precision fp32 --seq-len 128 --batch-size 16 --steps 5"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Only the tiny model has weights."""
    folder = tmp_path_factory.mktemp("inputs")
    tiny.save(folder / "model")
    tiny.config(num_hidden_layers=3, dtype="bfloat16", **LARGE).save_pretrained(folder / "large")
    write_rows(folder / "data.jsonl", [10, 20, 30] * 4)
    return folder


@pytest.fixture
def known_machine(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(inputs)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(speeds, "matmul_flops", lambda *_: 150e9)
    monkeypatch.setattr(speeds, "memory_rate", lambda _: 20e9)
    monkeypatch.setattr(speeds, "disk_rates", lambda folder: folder.mkdir(parents=True, exist_ok=True) or (2e8, 1e8))
    monkeypatch.setattr(system.CpuLoad, "has_crowded", lambda *_: False)
    monkeypatch.setattr(speeds, "backend", lambda: "torch")
    sizes = {"resident": 400 * MIB, "peak_resident": 400 * MIB, "available": 20 * GIB, "container_limit": None}
    for name, nbytes in sizes.items():
        monkeypatch.setattr(system, f"{name}_bytes", lambda nbytes=nbytes: nbytes)
    usage = shutil.disk_usage(tmp_path)._replace(free=20 * GIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


@pytest.fixture
def plan(known_machine, capsys):
    def run(flags):
        capsys.readouterr()
        assert main(["plan", *flags.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_a_job_that_spills_and_the_flag_that_helps_most(plan):
    found = plan(f"{JOB} --memory 1GiB")
    parameters = found["parameters"]
    assert found["fits"] and not found["estimate"] and found["bottleneck"] == "disk"
    assert found["min_memory_bytes"] < found["peak_memory_bytes"] <= GIB and found["peak_device_memory_bytes"] == 0
    assert found["spill_bytes"] > 16 * parameters and found["disk_write_bytes_per_step"] > 12 * parameters
    assert found["disk_bytes"] - found["spill_bytes"] == pytest.approx(2 * parameters, rel=0.01)
    best = found["advice"][0]
    assert best["flag"].startswith("--memory") and best["tokens_per_second"] > 1.5 * found["tokens_per_second"]
    assert plan(f"{JOB} {best['flag']}")["tokens_per_second"] == best["tokens_per_second"]
    assert {"--state-bits 8", "--lora 16"} <= {each["flag"] for each in found["advice"] if each["changes_result"]}


def test_a_job_that_does_not_fit_is_an_answer(plan):
    found = plan(f"{JOB} --memory 100MiB")
    assert not found["fits"] and "--memory 100MiB is too small" in found["refusal"]
    assert 100 * MIB < found["peak_memory_bytes"] <= found["min_memory_bytes"] and found["tokens_per_second"] > 0
    assert [each["flag"].split()[0] for each in found["advice"]] == ["--memory"]
    assert plan(f"{JOB} --memory {found['min_memory_bytes']}")["fits"]


def test_a_job_that_no_flag_can_make_fit_is_told_what_is_missing(plan, monkeypatch):
    monkeypatch.setattr(system, "available_bytes", lambda: 10 * MIB)
    found = plan("model --disk-space 1KiB")
    words = found["advice"][0]["flag"].split()
    assert not found["fits"] and words[::2] == ["--memory", "--disk-space"]
    assert plan(f"model {' '.join(words)}")["fits"]


def test_wear_is_counted_over_the_run_and_advice_names_what_writes_less(plan):
    job = "large --precision bf16 --seq-len 128 --batch-size 16 --memory 1GiB --save-every 0 --disk-writes 1TB"
    found = plan(job)
    assert found["disk_write_limit_bytes"] == 1e12
    assert any("No plan keeps to --disk-writes 1TB" in note for note in found["notes"])
    assert found["disk_write_bytes"] == pytest.approx(1000 * found["disk_write_bytes_per_step"], rel=0.01)
    writes = {each["flag"]: each["disk_write_bytes_per_step"] / found["parameters"] for each in found["advice"]}
    assert writes["--lora 16"] < writes["--state-bits 8"] < found["disk_write_bytes_per_step"] / found["parameters"]
    assert writes["--master-bits 16"] < 13 and "--lora 16 --quantize nf4" in writes


def test_pairs_count_twice(plan):
    single, paired = (plan(f"model --seq-len 32 --task {task}") for task in ("sft", "dpo"))
    assert paired["tokens_per_second"] * paired["seconds_per_step"] == pytest.approx(2 * 8 * 32)
    assert paired["seconds_per_step"] > single["seconds_per_step"]


def test_checkpoints_count_against_the_disk(plan, tmp_path):
    found = plan(f"{JOB} --save-every 1 --disk-space 6GiB")
    assert found["disk_bytes"] / found["parameters"] == pytest.approx(3 * 12 + 2, rel=0.01)
    assert not found["fits"] and "disk" in found["refusal"]
    assert "--keep-checkpoints 1" in [each["flag"] for each in found["advice"]]
    for name in ("step-000001", "step-000002", "step-000003.damaged"):
        (tmp_path / "checkpoints" / name).mkdir(parents=True)
    resumed = plan(f"{JOB} --save-every 1 --resume --out {tmp_path}")
    assert resumed["disk_bytes"] / found["parameters"] == pytest.approx(12 + 2, rel=0.01)


def test_lora_keeps_the_base_in_16_bits_and_writes_nothing(plan):
    found = plan(f"{JOB} --lora 8 --memory 4GiB --micro-batch-size 1 --save-every 0")
    assert found["trained_parameters"] < found["parameters"] / 100 and found["disk_write_bytes_per_step"] == 0
    assert 2 < (found["peak_memory_bytes"] - 500 * MIB) / found["parameters"] < 3 and found["disk_bytes"] < 10 * MIB


def test_frozen_weights_take_no_disk_and_fewer_bits_when_quantised(plan):
    job = f"{JOB} --lora 8 --memory 4GiB --micro-batch-size 1"
    plain, quantised = plan(job), plan(f"{job} --quantize nf4")
    assert plain["disk_bytes"] / plain["trained_parameters"] == pytest.approx(4 + 12, rel=0.25)
    saved = (plain["peak_memory_bytes"] - quantised["peak_memory_bytes"]) / plain["parameters"]
    assert saved == pytest.approx(2 - 4.5 / 8, rel=0.1)
    assert plan(f"{JOB} --lora 8 --memory 700MiB --disk-writes 0")["spill_bytes"] < plain["parameters"]


def test_adapters_are_planned_beside_weights_that_are_at_hand(plan):
    assert plan("model --lora 2")["fits"]


def test_data_gives_lengths_and_steps(plan):
    found = plan("model data.jsonl --batch-size 4 --epochs 2 --nproc 2 --tp 2")
    assert (found["seq_len"], found["steps"], found["ranks"]) == (30, 6, 2)
    assert found["tokens_per_second"] * found["seconds_per_step"] == pytest.approx(4 * 20)


def test_several_data_sources_all_count(plan, tmp_path):
    write_rows(tmp_path / "more.jsonl", [50] * 4)
    found = plan(f"model data.jsonl {tmp_path}/more.jsonl --batch-size 4")
    assert (found["seq_len"], found["steps"]) == (50, 4)


def test_described_hardware_and_a_plain_size_are_an_estimate(known_machine, capsys):
    described = "--ranks 64 --device-memory 1GiB --memory 256GiB --tflops 300 --batch-size 64 --lora 1"
    assert main(["plan", "100M", *described.split()]) == 0
    text = capsys.readouterr().out
    assert text.startswith("Estimate") and "It fits" in text and "bf16 on cuda" in text and "64 data-parallel" in text
    assert "100M: 100," in text and "GPU memory" in text and "Pass --network-speed" in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("9T", "from 10M to 2T"),
        ("model absent.jsonl", "no data file"),
        ("model --memory lots", "is not a size"),
        ("model --ranks 0", "--ranks is 0"),
        ("model --ranks 3 --nproc 2", "does not fill"),
        ("model --tflops nan", "--tflops is nan"),
        ("model --disk-speed 0", "--disk-speed is 0"),
        ("model --device cuda", "Describe one with --device-memory"),
        ("model --device cpu --device-memory 1g", "bounds a GPU"),
    ],
)
def test_refusals(known_machine, capsys, flags, message):
    assert main(["plan", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_weights_that_the_model_has_no_place_for_are_refused_as_finetune_would(known_machine, capsys, tmp_path):
    tiny.save(tmp_path / "model")
    tiny.config(num_hidden_layers=1).save_pretrained(tmp_path / "model")
    assert main(["plan", str(tmp_path / "model")]) == 2
    assert "layers.1" in capsys.readouterr().err


def test_doctor_reports_and_advises(known_machine, capsys, monkeypatch):
    monkeypatch.setattr(system, "container_limit_bytes", lambda: 2 * GIB)
    monkeypatch.setenv("OUTGROW_SHM", "off")
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    for expected in ("fp32 150", "container of 2GiB", "writes 0.10 GB/s", "is slow", "without shared memory"):
        assert expected in text
    monkeypatch.setattr(speeds, "disk_rates", lambda _: (2e9, 1e9))
    assert main(["doctor", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["disk_write_bytes_per_second"] == 1e9 and not any("is slow," in line for line in found["advice"])


def test_doctor_mends_a_stale_verdict_unless_the_machine_is_busy(known_machine, capsys, monkeypatch):
    verdicts = iter(["torch", "native", "native"])
    choice = Choice("a race", ("torch", "native"), "native", lambda: next(verdicts))
    others = Choice("no race", ("torch",), "torch")
    monkeypatch.setattr(choices, "made", {})
    monkeypatch.setattr(matmul, "backend_choice", lambda dtype: choice if dtype == torch.float32 else others)
    assert choice.get() == "torch"
    for busy, kept in ((True, "torch"), (False, "native")):
        monkeypatch.setattr(system.CpuLoad, "has_crowded", lambda *_, busy=busy: busy)
        assert main(["doctor"]) == 0
        assert ("too busy" in capsys.readouterr().out) == busy and choice.get() == kept


def test_a_budget_above_the_machines_ram_gets_a_remark(plan):
    ram = psutil.virtual_memory().total
    remarked = [any("of RAM" in note for note in plan(f"model --memory {size}")["notes"]) for size in (ram, ram + GIB)]
    assert remarked == [False, True]


@pytest.mark.skipif(not system.LINUX, reason="the sizes of processes are Linux's")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_least_budget_of_a_plan_runs_with_its_micro_batch_and_peak(inputs, precision):
    def outgrow(command, *flags):
        job = [*f"model data.jsonl --out {precision} --precision {precision} --device cpu --steps 2".split(), *flags]
        done = subprocess.run([sys.executable, "-m", "outgrow", command, *job], cwd=inputs, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done

    found = json.loads(outgrow("plan", "--json", "--memory", "1MiB").stdout)
    said = outgrow("finetune", "--memory", str(found["min_memory_bytes"])).stdout
    assert f"micro-batches of {found['micro_batch_size']} x 30 tokens".encode() in said
    assert metrics(inputs / precision)[-1]["peak_memory_bytes"] == pytest.approx(found["peak_memory_bytes"], rel=0.15)
