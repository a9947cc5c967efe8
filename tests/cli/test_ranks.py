"""The command on several ranks, against plain PyTorch in one process."""

import contextlib
import errno
import gc
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import transformers
from torch.testing import assert_close

import outgrow as og
from benchmarks import forks
from outgrow import system
from outgrow.errors import InputError
from outgrow.formats import verify
from outgrow.llm.options import JobOptions
from outgrow.llm.run import finetune as training
from outgrow.llm.stopping import StopRequest
from tests.cli.runs import PLAIN, arguments, finetune, metrics, plain_loss, plain_run, write_rows
from tests.comm.hosts import NEAR, on_two_hosts
from tests.ranks import run
from tests.support import tiny

# In batches of 5, the last has one row: fewer than there are ranks.
LENGTHS = [30, 4, 17, 9, 2, 25, 25, 12, 7, 30, 3]
FLAGS = f"{PLAIN} --batch-size 5"
TORCHRUN = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
TORCHRUN += " --local-addr=127.0.0.1"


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


def command(folder, flags, out="out"):
    return ["-m", "outgrow", *arguments(folder, flags, out)]


def on_ranks(count, folder, flags, out="out"):
    """What was printed. Only the first rank may speak."""
    status, output, errors = forks.run(command(folder, f"{flags} --nproc {count}", out))
    assert status == 0 and not errors, errors
    assert len(set(output.splitlines())) == len(output.splitlines())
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
        training.finetune(JobOptions(**given | paths), lambda event: None)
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


def _folder_outlasts_a_refusal(folder):
    def slowly(path, rmdir=Path.rmdir):
        time.sleep(0.3)
        rmdir(path)

    with mock.patch.object(Path, "rmdir", slowly):
        _failure(folder, {"data": "other.jsonl"})
    return (folder / "out").exists()


def test_no_rank_leaves_a_refused_run_before_all_have_cleaned_up(tmp_path):
    inputs(tmp_path)
    (tmp_path / "other.jsonl").write_text("{")
    assert run(2, _folder_outlasts_a_refusal, tmp_path) == [False, False]


def test_a_launchers_signal_does_not_cut_the_clean_up_short(tmp_path, monkeypatch):
    def interrupted(path, rmdir=Path.rmdir):
        signal.raise_signal(signal.SIGTERM)
        rmdir(path)

    inputs(tmp_path)
    (tmp_path / "other.jsonl").write_text("{")
    monkeypatch.setattr(Path, "rmdir", interrupted)
    with StopRequest(sys.exit).listening([signal.SIGTERM]):
        refused, _ = _failure(tmp_path, {"data": "other.jsonl", "out": "new/out"})
    assert refused and not (tmp_path / "new").exists()


def test_a_loss_that_is_not_finite_names_its_rank(tmp_path):
    model = tiny.model("qwen2")
    model.model.embed_tokens.weight.data[7] = float("nan")
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "data.jsonl").write_text('{"input_ids": [1, 2, 3]}\n{"input_ids": [7, 2]}\n')
    (refused, message), other = run(2, _failure, tmp_path, {})
    assert not refused and message.startswith("rank 1: The loss is nan at step 1") and other == (refused, message)


def test_a_failed_export_is_no_refusal_on_any_rank(tmp_path):
    inputs(tmp_path)
    (refused, message), other = run(2, _failure, tmp_path, {"steps": 1}, {}, "outgrow.formats.export._dense")
    assert not refused and message.startswith("rank 0: ") and "No space left" in message and other == (refused, message)


def test_four_ranks_resume_on_one_two_and_three(tmp_path):
    rows = inputs(tmp_path)
    flags = f"{FLAGS} --eval {tmp_path}/data.jsonl --save-every 1 --keep-checkpoints 3 --resume"
    on_ranks(4, tmp_path, f"{flags} --steps 1 --zero 3", "four")
    for count, zero in ((1, 0), (2, 3), (3, 1)):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        shutil.copytree(tmp_path / "four", tmp_path / "out")
        output = on_ranks(count, tmp_path, f"{flags} --zero {zero}")
        assert "Resuming after step 1," in output and f"the number of ranks was 4 and is {count}." in output
        assert_trained_as_in_plain_pytorch(tmp_path, rows)


def test_adapters_resume_on_other_ranks(tmp_path):
    inputs(tmp_path)
    flags = f"{FLAGS} --lora 2 --save-every 1 --resume"
    on_ranks(2, tmp_path, f"{flags} --steps 1 --zero 3")
    runs = finetune(tmp_path, flags), finetune(tmp_path, flags, "alone")
    assert_close(*([(step["loss"], step["grad_norm"]) for step in steps] for steps in runs), rtol=1e-4, atol=0)


@contextlib.contextmanager
def endless_job(folder, launcher, prelude=""):
    """Yields the launcher and its two ranks, after the second step."""
    inputs(folder)
    words = command(folder, f"{FLAGS} --steps 1000000")
    words = [*TORCHRUN.split(), *words] if launcher == "torchrun" else [*words, "--nproc", "2"]
    with forks.Process(words, prelude) as job:
        assert job.wait_for("step 2/"), job.stderr
        yield job, job.children()


@pytest.mark.parametrize(
    ("launcher", "event"),
    [
        ("--nproc", lambda job, ranks: os.killpg(job.pid, signal.SIGINT)),
        ("--nproc", lambda job, ranks: os.killpg(job.pid, signal.SIGTERM)),
        ("--nproc", lambda job, ranks: ranks[1].terminate()),
        ("torchrun", lambda job, ranks: os.killpg(job.pid, signal.SIGINT)),
    ],
    ids=["Ctrl-C", "SIGTERM to all", "SIGTERM to one rank", "Ctrl-C under torchrun"],
)
def test_a_job_that_is_asked_to_stop_saves_its_last_step(tmp_path, launcher, event):
    with endless_job(tmp_path, launcher) as (job, ranks):
        event(job, ranks)
        assert job.wait(60) == 1 and not job.strays()
        last = metrics(tmp_path / "out")[-1]["step"]
        assert job.stdout.endswith(f"Pass --resume to go on after step {last}.\n")
        assert job.stderr.count("outgrow: ") == job.stderr.count("outgrow: Interrupted.\n") == 1
    verify(tmp_path / "out" / "checkpoints" / f"step-{last:06d}")


AS_ON_WINDOWS = """
import subprocess
from outgrow import system
for module in (system, system.platforms):
    module.LINUX, module.WINDOWS = False, True
subprocess.Popen.terminate = subprocess.Popen.kill
"""


def test_ranks_that_no_signal_can_reach_save_their_last_step_too(tmp_path):
    with endless_job(tmp_path, "--nproc", AS_ON_WINDOWS) as (job, _):
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait(60) == 1 and job.stderr.endswith("outgrow: Interrupted.\n") and not job.strays()
    verify(tmp_path / "out" / "checkpoints" / f"step-{metrics(tmp_path / 'out')[-1]['step']:06d}")


SLOW_TO_STOP = """
import time
from outgrow.llm.run.loop import Loop
def close(self, step, close=Loop._close):
    try:
        close(self, step)
    except KeyboardInterrupt:
        time.sleep(0.5 * (self._group.index == 0))
        raise
Loop._close = close
"""


def test_a_rank_that_is_slower_to_stop_says_nothing_to_the_launchers_signal(tmp_path):
    with endless_job(tmp_path, "--nproc", SLOW_TO_STOP) as (job, ranks):
        ranks[1].terminate()
        assert job.wait(60) == 1 and "Ctrl-C again" not in job.stdout


def test_a_second_ctrl_c_does_not_wait_for_the_checkpoint(tmp_path):
    slow_save = "import outgrow, time; outgrow.save = lambda *_, **__: time.sleep(600)"
    with endless_job(tmp_path, "--nproc", slow_save) as (job, _):
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait_for("Ctrl-C again")
        time.sleep(0.1)  # One that came sooner would be taken for an echo of the first.
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait(60) == 1 and job.stderr == "outgrow: Interrupted.\n" and not job.strays()


def test_a_signal_that_reaches_a_rank_as_it_exits_adds_no_traceback(tmp_path):
    (tmp_path / "data.jsonl").touch()
    prelude = (
        "import signal, subprocess; from outgrow.comm import world; subprocess.Popen.terminate = lambda _: None; "
        "world.leave = lambda _: signal.raise_signal(signal.SIGTERM)"  # which an exit handler calls
    )
    status, _, errors = forks.run(command(tmp_path, "--nproc 2"), prelude)
    assert status == 2 and errors.startswith("outgrow: There is no model folder") and errors.count("\n") == 1


def test_a_reader_that_goes_away_does_not_end_the_run(tmp_path):
    inputs(tmp_path)
    prelude = "import os; reader, writer = os.pipe(); os.dup2(writer, 1); os.close(reader)"
    assert forks.run(command(tmp_path, FLAGS), prelude) == (0, "", "")
    assert len(metrics(tmp_path / "out")) == 3 and (tmp_path / "out" / "model.safetensors").exists()


def test_a_rank_that_is_killed_is_named_in_one_line(tmp_path):
    with endless_job(tmp_path, "--nproc") as (job, ranks):
        ranks[0].kill()
        assert job.wait(60) == 1 and not job.strays()
        assert job.stderr.startswith("outgrow: rank 0 was killed by SIGKILL.") and job.stderr.count("\n") == 1


def test_ranks_end_when_torchrun_is_killed(tmp_path):
    with endless_job(tmp_path, "torchrun") as (job, ranks):
        os.kill(job.pid, signal.SIGKILL)
        assert len(ranks) == 2 and not job.strays()


def test_the_launcher_imports_no_pytorch_and_shares_out_the_cores(tmp_path):
    """Its ranks are a program that says what it was given, and ends."""
    inputs(tmp_path)
    program = (
        "import sys; from outgrow.cli import main; from outgrow.comm import launch; "
        "launch._BOOT = 'import os; os.write(1, os.environb[b\"OMP_NUM_THREADS\"] + bytes([10]))'; "
        "main(sys.argv[1:]); print('torch' in sys.modules)"
    )
    words = [sys.executable, "-c", program, *arguments(tmp_path, "--nproc 2")]
    *threads, imported = subprocess.run(words, capture_output=True, text=True, timeout=60).stdout.split()
    assert set(threads) == {os.environ.get("OMP_NUM_THREADS", str(max(system.usable_cores() // 2, 1)))}
    assert imported == "False"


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
    assert "these machines do not share it. This run saves none." in done.stdout
    assert done.stdout.count("step 1/3") == 1 and not (tmp_path / "far").exists()
    assert_trained_as_in_plain_pytorch(tmp_path, rows)
