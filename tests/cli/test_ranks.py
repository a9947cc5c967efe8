"""The command on several ranks, against plain PyTorch in one process."""

import contextlib
import errno
import gc
import io
import os
import signal
import subprocess
import sys
from unittest import mock

import psutil
import pytest
import transformers
from torch.testing import assert_close

import outgrow as og
from outgrow import system
from outgrow.cli import main
from outgrow.errors import InputError
from outgrow.finetune import run as training
from outgrow.finetune.options import Options
from tests.cli.runs import PLAIN, arguments, finetune, metrics, plain_loss, plain_run, write_rows
from tests.comm.hosts import NEAR, on_two_hosts
from tests.finetune import tiny
from tests.ranks import run

# In batches of 5, the last has one row: fewer than there are ranks.
LENGTHS = [30, 4, 17, 9, 2, 25, 25, 12, 7, 30, 3]
FLAGS = f"{PLAIN} --batch-size 5"


def inputs(folder, family="llama"):
    tiny.save(folder / "model", family, **({} if family == "gpt2" else {"num_key_value_heads": 2}))
    return write_rows(folder / "data.jsonl", LENGTHS)


def assert_trained_as_in_plain_pytorch(folder, rows):
    got, (model, want) = metrics(folder / "out"), plain_run(folder / "model", rows, 5)
    assert_close([(step["loss"], step["grad_norm"]) for step in got], want, rtol=1e-4, atol=0)
    assert [(step["tokens"], step["input_tokens"]) for step in got] == [(32, 62), (51, 99), (2, 3)]
    before, after = (transformers.AutoModelForCausalLM.from_pretrained(folder / name) for name in ("model", "out"))
    held_out = [got[0]["initial_eval_loss"], got[-1]["eval_loss"], plain_loss(after, rows).item()]
    assert_close(held_out, [plain_loss(each, rows).item() for each in (before, model, model)], rtol=1e-4, atol=0)


def _command(words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(words)
    gc.collect()
    return status, output.getvalue()


def on_ranks(count, folder, flags):
    """What the first rank printed. The others must be silent."""
    (status, output), *others = run(count, _command, arguments(folder, flags))
    assert status == 0 and others == [(0, "")] * (count - 1)
    return output


@pytest.mark.parametrize(
    ("count", "family", "flags", "described"),
    [
        (2, "llama", "", "2 data-parallel at ZeRO stage 1"),
        (2, "gpt2", "--zero 0 --micro-batch-size 1", "2 data-parallel at ZeRO stage 0"),
        (2, "gemma2", "--zero 2 --micro-batch-size 8", "2 data-parallel at ZeRO stage 2"),
        (2, "qwen3_moe", "--zero 3", "2 data-parallel at ZeRO stage 3"),
        (3, "llama", "--zero 1", "3 data-parallel at ZeRO stage 1"),
        (3, "llama", "--zero 3 --micro-batch-size 1", "3 data-parallel at ZeRO stage 3"),
        (2, "llama", "--tp 2", "2 tensor-parallel"),
        (2, "gemma2", "--tp 2 --micro-batch-size 2", "2 tensor-parallel"),
        (4, "qwen2", "--tp 2 --zero 3", "2 data-parallel at ZeRO stage 3 x 2 tensor-parallel"),
    ],
)
def test_ranks_train_as_one_process(tmp_path, count, family, flags, described):
    rows = inputs(tmp_path, family)
    output = on_ranks(count, tmp_path, f"{FLAGS} --eval {tmp_path}/data.jsonl {flags}")
    assert f"{count} ranks, {described};" in output
    assert_trained_as_in_plain_pytorch(tmp_path, rows)


def test_shuffled_epochs_and_a_routers_loss_follow_one_process(tmp_path):
    inputs(tmp_path, "mixtral")
    flags = "--precision fp32 --device cpu --lr 1e-2 --batch-size 4 --micro-batch-size 2 --epochs 2 --seed 3 --eval 0.2"
    on_ranks(2, tmp_path, f"{flags} --zero 3")
    names = ("loss", "grad_norm", "lr", "tokens", "eval_loss")
    runs = metrics(tmp_path / "out"), finetune(tmp_path, flags, "alone")
    assert_close(*([[step.get(name, 0) for name in names] for step in steps] for steps in runs), rtol=1e-4, atol=0)


def _failure(folder, everywhere, on_last=(), broken=None):
    """Whether this rank's error was a refusal, and its text."""
    last = og.rank() == og.world_size() - 1
    given = {"data": "data.jsonl", "out": "out", "model": "model", "device": "cpu", "precision": "fp32"}
    given |= everywhere | dict(on_last if last else ())
    paths = {"data": folder / given["data"], "out": folder / given["out"], "model": str(folder / given["model"])}
    full = mock.patch(broken, side_effect=OSError(errno.ENOSPC, "No space left")) if broken else None
    with full or contextlib.nullcontext(), pytest.raises(og.OutgrowError) as caught:
        training.finetune(Options(**given | paths), lambda event: None)
    result = isinstance(caught.value, InputError), str(caught.value)
    del caught
    gc.collect()
    return result


@pytest.mark.parametrize(
    ("everywhere", "on_last", "start"),
    [
        ({"memory": "64MiB"}, {}, "--memory 64MiB is too small: this job needs at least"),
        ({"tp": 3}, {}, "--tp 3 does not divide the number of ranks, 2"),
        ({"tp": 2, "model": "gpt2"}, {}, "--tp needs the model's own plan"),
        ({"out": "model"}, {}, "rank 0: "),
        ({}, {"data": "absent.jsonl"}, "rank 1: There is no data file"),
        ({}, {"data": "other.jsonl"}, "The ranks differ in the training data: 11 sequences with checksum"),
        ({}, {"seed": 1}, "The ranks differ in --seed: 0 on rank 0, 1 on rank 1"),
    ],
)
def test_every_rank_gives_the_same_refusal(tmp_path, everywhere, on_last, start):
    inputs(tmp_path)
    tiny.save(tmp_path / "gpt2", "gpt2")
    write_rows(tmp_path / "other.jsonl", LENGTHS[::-1])
    (refused, message), other = run(2, _failure, tmp_path, everywhere, on_last)
    assert refused and message.startswith(start) and other == (refused, message)
    assert not (tmp_path / "out").exists()


def test_a_loss_that_is_not_finite_names_its_rank(tmp_path):
    model = tiny.model("qwen2")
    model.model.embed_tokens.weight.data[7] = float("nan")
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "data.jsonl").write_text('{"input_ids": [1, 2, 3]}\n{"input_ids": [7, 2]}\n')
    (refused, message), other = run(2, _failure, tmp_path, {})
    assert not refused and message.startswith("rank 1: The loss is nan at step 1") and other == (refused, message)


def test_a_failed_export_is_no_refusal_on_any_rank(tmp_path):
    inputs(tmp_path)
    (refused, message), other = run(2, _failure, tmp_path, {"steps": 1}, {}, "outgrow.checkpoint.export._write")
    assert not refused and message.startswith("rank 0: ") and "No space left" in message and other == (refused, message)


@contextlib.contextmanager
def endless_job(folder, launcher_words, flags):
    """Yields the launcher, its ranks and the output up to the second step."""
    inputs(folder)
    words = ["-m", "outgrow", *arguments(folder, f"{FLAGS} --steps 1000000 {flags}")]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *launcher_words, *words], start_new_session=True, **pipes) as launcher:
        lines, ranks = [], []
        try:
            while not lines or not lines[-1].startswith("step 2/"):
                lines.append(launcher.stdout.readline())
                assert lines[-1], launcher.stderr.read()
            ranks += sorted(psutil.Process(launcher.pid).children(), key=lambda rank: rank.environ()["RANK"])
            yield launcher, ranks, lines
        finally:
            for process in (launcher, *ranks):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the launcher's memory map")
@pytest.mark.parametrize(
    ("event", "line"),
    [
        (lambda launcher, ranks: os.killpg(launcher.pid, signal.SIGINT), "outgrow: Interrupted."),
        (lambda launcher, ranks: ranks[0].kill(), "outgrow: rank 0 was killed by SIGKILL."),
    ],
    ids=["Ctrl-C", "a rank is killed"],
)
def test_a_job_that_is_stopped_says_one_line_and_leaves_no_process(tmp_path, event, line):
    with endless_job(tmp_path, [], "--nproc 2") as (launcher, ranks, lines):
        assert not any("libtorch" in part.path for part in psutil.Process(launcher.pid).memory_maps())
        event(launcher, ranks)
        errors = launcher.communicate(timeout=30)[1]
        assert [rank.is_running() for rank in ranks] == [False, False]
    threads = os.environ.get("OMP_NUM_THREADS", max(system.usable_cores() // 2, 1))
    assert len(set(lines)) == len(lines) and f"threads on each: {threads}." in "".join(lines)
    assert launcher.returncode == 1 and errors.startswith(line) and errors.count("\n") == 1, errors


def test_ranks_end_when_torchrun_is_killed(tmp_path):
    torchrun = "-m torch.distributed.run --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    with endless_job(tmp_path, torchrun.split(), "") as (launcher, (rank,), _):
        launcher.kill()
        launcher.communicate(timeout=30)  # returns when the rank, which shares the pipes, is gone too
        assert not psutil.wait_procs([rank], timeout=1)[1] or rank.status() == psutil.STATUS_ZOMBIE


def test_two_hosts_under_torchrun(tmp_path):
    """Two ranks share memory on one host, and reach the third over the network."""
    rows = inputs(tmp_path)
    shell = f"""
        torchrun="-m torch.distributed.run --nnodes 2 --master-addr {NEAR} --master-port 29500"
        python=$1; shift
        ip netns exec far "$python" $torchrun --node-rank 1 --nproc-per-node 1 -m outgrow "$@" --out far &
        "$python" $torchrun --node-rank 0 --nproc-per-node 2 -m outgrow "$@" || {{ kill $!; exit 1; }}
        wait $!
    """
    words = arguments(tmp_path, f"{FLAGS} --eval {tmp_path}/data.jsonl --zero 3 --timeout 120")
    command = on_two_hosts(shell, sys.executable, *words)
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "3 ranks, 3 data-parallel at ZeRO stage 3; 2 on this machine" in done.stdout
    assert done.stdout.count("step 1/3") == 1 and not (tmp_path / "far").exists()
    assert_trained_as_in_plain_pytorch(tmp_path, rows)
