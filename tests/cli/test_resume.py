"""Stopping and resuming, against the run that was never broken."""

import gc
import json
import re
import shutil
import signal
from pathlib import Path
from unittest import mock

import filelock
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from outgrow.cli import main
from outgrow.errors import DiskError
from outgrow.llm.run import checkpoints, folder, loop
from tests.cli.first_release import RUNS
from tests.cli.runs import arguments, assert_same_run, finetune, kept, metrics, numbers, weights, write_rows
from tests.support import tiny

LENGTHS = [30, 4, 17, 9, 2, 25, 25, 12, 7, 30, 3, 8]
FLAGS = "--precision fp32 --device cpu --lr 1e-2 --batch-size 4 --epochs 2 --eval 0.2"  # 3 steps an epoch


def samples(out):
    return re.findall('<dd dir="auto">(.*?)</dd>', (out / "report.html").read_text())


def status(place, flags):
    result = main(arguments(place, flags))
    gc.collect()
    return result


def stop(place, flags, call, number=signal.SIGINT, during="train", times=1):
    """Signals this process at the start of that call of a step or an evaluation."""
    real, calls = getattr(loop, during), iter(range(1, 100))

    def signalling(*args, **options):
        for _ in range(times if next(calls) == call else 0):
            signal.raise_signal(number)
        return real(*args, **options)

    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    try:
        with mock.patch.object(loop, during, signalling), mock.patch("outgrow.llm.stopping._ECHO_SECONDS", -1):
            assert status(place, flags) == 1
    finally:
        signal.signal(signal.SIGHUP, inherited)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A model with dropout, its unbroken run, and one that was stopped after step 4 and holds step 2 as well."""
    place = tmp_path_factory.mktemp("resume")
    tiny.model("gpt2", n_layer=1, resid_pdrop=0.3, attn_pdrop=0.3).save_pretrained(place / "model")
    write_rows(place / "data.jsonl", LENGTHS)
    finetune(place, FLAGS, "unbroken")
    stop(place, f"{FLAGS} --save-every 2", 4)
    (place / "out").rename(place / "stopped")
    return place


@pytest.fixture
def place(prepared):
    shutil.rmtree(prepared / "out", ignore_errors=True)
    write_rows(prepared / "data.jsonl", LENGTHS)
    return prepared


@pytest.fixture
def stopped(place):
    return shutil.copytree(place / "stopped", place / "out")


def test_a_run_that_is_stopped_again_and_again_equals_the_unbroken_one(place, capsys):
    flags, out = f"{FLAGS} --resume", place / "out"
    stop(place, flags, 1)
    assert "holds no checkpoint yet" in capsys.readouterr().out and kept(out) == ["step-000001"]
    stop(place, flags, 1, signal.SIGTERM, during="evaluate", times=2)
    output = capsys.readouterr()
    assert "Pass --resume to go on after step 3." in output.out and output.err == "outgrow: Interrupted.\n"
    assert "eval_loss" not in metrics(out)[2] and ">stopped<" in (out / "report.html").read_text()
    stop(place, flags, 3, signal.SIGHUP)
    assert kept(out) == ["step-000003", "step-000006"] and not list(out.glob("*.safetensors"))
    finetune(place, flags)
    assert "Changed" not in capsys.readouterr().out
    assert_same_run(out, place / "unbroken")
    assert samples(out) == samples(place / "unbroken")


@pytest.mark.parametrize("more", ["--tensorboard", "--lora 2 --merge"])
def test_the_samples_are_what_plain_transformers_generates(tmp_path, more):
    tiny.model(num_hidden_layers=1).save_pretrained(tmp_path / "model")
    write_rows(tmp_path / "data.jsonl", [12])
    finetune(tmp_path, f"--precision fp32 --device cpu --lr 0.1 --steps 5 {more}")
    assert any(tmp_path.glob("out/tensorboard/*tfevents*")) == ("--tensorboard" in more)
    prompt, _, *replies = ([int(word) for word in text.split()] for text in samples(tmp_path / "out"))
    models = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("model", "out"))
    want = [model.generate(torch.tensor([prompt]), max_new_tokens=6 + 8)[0, len(prompt) :].tolist() for model in models]
    assert replies == want and want[0] != want[1]


@pytest.mark.parametrize("more", ["--lora 2 --lora-alpha 8", "--precision fp16 --state-bits 8"])
def test_adapters_and_fewer_bits_resume_exactly(place, more):
    flags = f"{FLAGS} {more}".replace("--epochs 2", "--steps 3")
    shutil.rmtree(place / "other", ignore_errors=True)
    finetune(place, flags, "other")
    stop(place, flags, 2)
    finetune(place, f"{flags} --resume")
    assert_same_run(place / "out", place / "other")
    if "--lora" in more:
        assert status(place, f"{flags} --resume --steps 4 --merge") == 2


def test_a_second_ctrl_c_ends_at_once(place):
    stop(place, FLAGS, 2, times=2)
    assert len(metrics(place / "out")) == 1 and not (place / "out" / "checkpoints").exists()


@pytest.mark.parametrize("victim", [min, max], ids=["the smallest file", "the largest"])
def test_a_damaged_checkpoint_is_passed_over_and_the_metrics_are_cut_back(place, stopped, capsys, victim):
    file = victim((stopped / "checkpoints" / "step-000004").iterdir(), key=lambda path: path.stat().st_size)
    file.write_bytes(file.read_bytes()[:-9])
    with (stopped / "metrics.jsonl").open("a") as lines:
        lines.write('{"step": 5, "lo')
    finetune(place, f"{FLAGS} --save-every 2 --resume")
    output = capsys.readouterr().out
    assert f"Passing over the damaged checkpoint {file.parent}" in output and "Resuming after step 2," in output
    assert kept(stopped) == ["step-000004", "step-000004.damaged", "step-000006"]
    assert_same_run(stopped, place / "unbroken")


def test_an_empty_folder_is_passed_over_and_a_failed_export_leaves_a_checkpoint(place, stopped, capsys):
    (stopped / "checkpoints" / "step-000005").mkdir()
    with mock.patch("outgrow.llm.run.job.export_tuned", side_effect=DiskError("No space left.")):
        assert status(place, f"{FLAGS} --save-every 0 --resume") == 1
    output = capsys.readouterr().out
    assert "step-000005 holds none of its files" in output and "Pass --resume to go on after step 6." in output
    finetune(place, f"{FLAGS} --resume")
    assert_same_run(stopped, place / "unbroken")


def test_what_the_first_release_saved_of_a_run_is_read_for_ever():
    times = [f"{part}_seconds" for part in ("data", "forward", "backward", "optimizer", "disk", "save", "eval")]
    peaks = [f"peak_{tier}_bytes" for tier in ("memory", "host", "device", "disk")]
    step = {"step": 4, "loss": 2.0, "grad_norm": 1.0, "lr": 0.1, "tokens": 9, "input_tokens": 12, "seconds": 1.0}
    step |= dict.fromkeys([*times, *peaks], 0) | {"eval_loss": None, "initial_eval_loss": None}
    saved = {"step": step, "epoch": 1, "offset": 4, "precision": "bf16", "rows": 2}
    saved["identity"] = {"settings": {"--lr": "0.1"}, "parameters": "0123abcd"}
    read = checkpoints._progress({"outgrow.run": saved}, None)
    assert (read.step.step, read.epoch, read.offset, read.precision, read.rows) == (4, 1, 4, "bf16", 2)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_that_the_first_release_left_midway_ends_as_it_would_have(tmp_path, capsys, name):
    old = shutil.copytree(Path(__file__).with_name("first-release"), tmp_path / "old")
    got = numbers(finetune(old, f"{RUNS[name]} --resume", name))
    output = capsys.readouterr().out
    assert "Resuming after step 2," in output
    assert set(re.findall(r"Changed since the checkpoint: (.+?) was", output)) == {"MODEL", "DATA"}  # they have moved
    want = numbers(map(json.loads, (old / f"{name}-unbroken.jsonl").read_text().splitlines()))
    assert_close(got, want, rtol=1e-4, atol=0)
    assert_close(weights(old / name), load_file(old / f"{name}-unbroken.safetensors"), rtol=0, atol=1e-4)


def test_with_no_whole_checkpoint_nothing_is_touched(place, stopped, capsys):
    for file in stopped.glob("checkpoints/*/*.json"):
        file.unlink()
    assert status(place, f"{FLAGS} --resume") == 2 and "Every checkpoint in" in capsys.readouterr().err
    assert len(metrics(stopped)) == 4 and kept(stopped) == ["step-000002", "step-000004"]


def test_changes_are_named_and_take_effect_where_the_data_was_left(place, stopped, capsys):
    finetune(place, f"{FLAGS} --resume --batch-size 2 --lr 1e-3 --weight-decay 900 --schedule constant")
    output, steps, unbroken = capsys.readouterr().out, metrics(stopped), metrics(place / "unbroken")
    for change in ("--batch-size was 4 and is 2", "--lr was 0.01 and is 0.001", "--save-every was 2 and is not set"):
        assert f"Changed since the checkpoint: {change}." in output
    assert [step["lr"] for step in steps[4:]] == [1e-3] * 3
    assert (
        steps[4]["tokens"] + steps[5]["tokens"] == unbroken[4]["tokens"] and steps[6]["tokens"] == unbroken[5]["tokens"]
    )
    assert weights(stopped)["transformer.wpe.weight"].abs().max() < 0.01  # each step leaves a tenth


def test_changed_data_is_named_and_the_chosen_precision_and_micro_batch_stay(place, capsys):
    stop(place, FLAGS.replace("fp32", "fp16") + " --micro-batch-size 1", 1)
    write_rows(place / "data.jsonl", LENGTHS[:5])
    capsys.readouterr()
    finetune(place, FLAGS.replace("fp32", "auto") + " --resume")
    output = capsys.readouterr().out
    assert "the training data was 10 sequences with checksum" in output
    assert " in fp16 " in output and "micro-batches of 1 x" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [("", "Pass --resume"), ("--resume --lora 2", "holds another run: --lora was not set and is 2")],
)
def test_another_run_is_refused_the_folder(place, stopped, capsys, flags, message):
    before = {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()}
    assert status(place, f"{FLAGS} {flags}") == 2 and message in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()}


def test_so_is_another_model_and_a_folder_in_use(place, stopped, capsys, monkeypatch):
    tiny.model().save_pretrained(place / "llama")
    assert main(["finetune", f"{place}/llama", *arguments(place, f"{FLAGS} --resume")[2:]]) == 2
    assert "has other parameters" in capsys.readouterr().err
    monkeypatch.setattr(folder, "_LOCK_PATIENCE_SECONDS", 0)
    with filelock.FileLock(stopped / ".lock"):
        assert status(place, f"{FLAGS} --resume") == 2 and "still going" in capsys.readouterr().err


def test_an_adapter_goes_on_with_a_copy_of_its_base_and_with_no_other(place, capsys, tmp_path):
    flags = f"{FLAGS} --lora 2 --merge --resume"
    stop(place, flags, 1)
    for name in ("copy", "other"):
        shutil.copytree(place / "model", tmp_path / name)
    changed = {name: 2 * tensor for name, tensor in weights(place / "model").items()}
    save_file(changed, tmp_path / "other" / "model.safetensors")
    assert main(["finetune", f"{tmp_path}/other", *arguments(place, flags)[2:]]) == 2
    assert "has other parameters" in capsys.readouterr().err
    gc.collect()
    assert main(["finetune", f"{tmp_path}/copy", *arguments(place, flags)[2:]]) == 0
    assert "Resuming after step 1" in capsys.readouterr().out


def test_a_finished_run_is_only_ever_made_longer(place, stopped, capsys):
    finetune(place, f"{FLAGS} --resume")
    exported = (stopped / "model.safetensors").stat().st_mtime_ns
    assert status(place, f"{FLAGS} --resume --keep-checkpoints 3") == 0
    assert "has finished already" in capsys.readouterr().out
    assert status(place, f"{FLAGS} --resume --seed 1") == 2 and "--seed was 0 and is 1" in capsys.readouterr().err
    assert (stopped / "model.safetensors").stat().st_mtime_ns == exported
    assert [step["step"] for step in finetune(place, f"{FLAGS} --resume --epochs 2.5")] == [*range(1, 9)]


def test_with_no_flag_the_clock_saves_and_a_failure_to_does_not_end_the_run(place, capsys, monkeypatch):
    assert not (place / "unbroken" / "checkpoints").exists()
    monkeypatch.setattr(checkpoints, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "_MOST_SHARE_OF_TIME", float("inf"))
    real = checkpoints.og.save

    def save(path, *args, **options):
        if path.name == "step-000005":
            raise DiskError("No space left.")
        real(path, *args, **options)

    monkeypatch.setattr("outgrow.save", save)
    finetune(place, f"{FLAGS} --keep-checkpoints 3")
    assert "No checkpoint was saved after step 5, and the run goes on. No space left." in capsys.readouterr().out
    assert kept(place / "out") == ["step-000003", "step-000004", "step-000006"]
    assert_same_run(place / "out", place / "unbroken")
