"""Kills the command at random moments, fills its disks, and checks that `--resume` loses nothing.

python -m benchmarks.faults [--kills 200] [--seed 0] [--rows 0 1 2 3] [--no-full-disks]
"""

import argparse
import contextlib
import ctypes
import errno
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks import forks

FLAGS = "--batch-size 4 --micro-batch-size 2 --lr 1e-2 --eval 0.1 --eval-every 5 --save-every 2"
FLAGS += " --precision fp32 --device cpu --resume"
# Rank counts, ZeRO stages and whether the model spills.
SET_UPS = [(1, 0, False), (2, 3, True), (1, 0, True), (2, 1, False)]
SAME_METRICS = ("step", "loss", "grad_norm", "lr", "tokens", "eval_loss", "initial_eval_loss")
NO_MOUNT = 77

_MAKE_INPUTS = """
import json, random, sys, torch, transformers
torch.manual_seed(0)
sizes = {"vocab_size": 260, "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 32}
config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
transformers.GPT2LMHeadModel(config).save_pretrained(sys.argv[1] + "/model")  # with dropout of 0.1 throughout
draw = random.Random(0)
with open(sys.argv[1] + "/data.jsonl", "w") as data:
    for _ in range(33):
        print(json.dumps({"input_ids": draw.choices(range(260), k=draw.randint(4, 24))}), file=data)
"""
# No budget that holds PyTorch makes so small a model spill, and the command has no flag for that.
_SPILL = "import functools, outgrow; outgrow.plan = functools.partial(outgrow.plan, host_cache=192 << 10)\n"


def make_inputs(folder):
    status, _, errors = forks.run(["-c", _MAKE_INPUTS, folder])
    assert status == 0, errors


def command(folder, out, disk, flags=""):
    words = ["-m", "outgrow", "finetune", folder / "model", folder / "data.jsonl", "--out", out, "--disk", disk]
    return [*map(str, words), *f"{FLAGS} {flags}".split()]


def outcome(out):
    """What must be equal, bit for bit, however often the run was broken."""
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return (out / "model.safetensors").read_bytes(), [[line.get(name) for name in SAME_METRICS] for line in lines]


def kill_repeatedly(folder, set_up, kills, draw, steps=24):
    """Runs the job to its end as often as it takes to kill it that many times. Returns counts of what happened."""
    ranks, zero, spills = set_up
    out, disk, counts = folder / "out", folder / "spill", Counter()
    words = command(folder, out, disk, f"--steps {steps} --nproc {ranks} --zero {zero}")
    segments = _segments()
    with forks.Process(words, _SPILL * spills) as job:
        began = time.monotonic()
        job.wait_for("step 1/")
        start_seconds = time.monotonic() - began
        assert job.wait() == 0, job.stderr
    unbroken, saved, cycle_seconds = outcome(out), 0, _cycle_seconds(out, 0)
    assert ('"peak_disk_bytes": 0' not in (out / "metrics.jsonl").read_text()) == spills
    shutil.rmtree(out)
    while counts["kills"] < kills or out.exists():
        with forks.Process(words, _SPILL * spills) as job:
            if counts["kills"] < kills:
                if draw.random() < 0.1:
                    time.sleep(draw.uniform(0, start_seconds))
                else:
                    # The job's own pace, since the machine's load may change. Two steps and a save are one cycle.
                    job.wait_for("\nstep ")
                    time.sleep(draw.uniform(0, 2) * _cycle_seconds(out, cycle_seconds))
                _kill(job, ranks, draw)
            status, output = job.wait(), job.stdout
            assert status in (0, 1, -signal.SIGKILL) and "Traceback" not in job.stderr, job.stderr
            assert status != 1 or "SIGKILL" in job.stderr, job.stderr
            counts["stray processes"] += _named(job.strays())
        counts["stray files"] += _named([*disk.glob("*"), *_segments() - segments])
        # A checkpoint that was announced must be the one, or older than the one, that the next run starts from.
        started = re.search(r"Resuming after step (\d+)|starts at its first step", output)
        counts["losses"] += "damaged" in output or bool(started and int(started[1] or 0) < saved)
        saved = max([saved, *map(int, re.findall(r"Saved \S+step-(\d+)", output))])
        if status:
            counts.update(["kills", _moment(out, output, steps)])
        else:
            counts["runs"] += 1
            counts["losses"] += outcome(out) != unbroken
            counts["stray files"] += _named([path for path in out.rglob(".*") if path.name != ".lock"])
            shutil.rmtree(out)
            saved = 0
    return counts


def _cycle_seconds(out, otherwise):
    steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().split("\n")[:-1][-4:]]
    return 2 * sum(step["seconds"] + step["save_seconds"] for step in steps) / len(steps) if steps else otherwise


def _segments():
    return {path for path in Path("/dev/shm").glob("*") if path.is_file()}


def _named(strays):
    for stray in strays:
        print(f"Left behind: {stray}")
    return len(strays)


def _kill(job, ranks, draw):
    """Every process at once, the launcher alone, or one rank."""
    victim, rank = draw.choice(["all", "launcher", "rank"]), draw.randrange(ranks)
    children = job.children()
    with contextlib.suppress(ProcessLookupError):
        if job.status is not None:
            return
        if victim == "all" and os.getsid(job.pid) == job.pid:
            os.killpg(job.pid, signal.SIGKILL)
        else:
            os.kill(children[rank].pid if victim == "rank" and len(children) == ranks > 1 else job.pid, signal.SIGKILL)


def _moment(out, output, steps):
    if not re.search(r"^(step \d|Resuming)", output, re.M):
        return "starting"
    if any(out.glob("checkpoints/.*")):
        return "saving"
    return "ending" if (out / f"checkpoints/step-{steps:06d}").exists() else "training"


def full_disk(folder, during):
    """The error that the command gives, once a resumed run has ended as the unbroken one. None if nobody may mount."""
    program = f"from benchmarks import faults; faults._full_disk({str(folder)!r}, {during!r})"
    status, output, errors = forks.run(["-c", program], _SPILL)
    assert status in (0, NO_MOUNT), errors
    return output.strip() if status == 0 else None


def _full_disk(folder, during):
    import outgrow as og
    from outgrow.formats import verify
    from outgrow.llm.run import job

    small, place = Path(folder, "small"), Path(tempfile.mkdtemp(dir=folder))
    small.mkdir(exist_ok=True)
    if not _mount_small_disk(small):
        sys.exit(NO_MOUNT)
    out, disk = (place / "out", small) if during == "spill" else (small / "out", place)

    def run(out, steps):
        words = command(Path(folder), out, disk, f"--steps {steps} --schedule constant --warmup 0 --eval-every 2")
        return subprocess.run([sys.executable, *words], capture_output=True, text=True)

    assert run(place / "unbroken", 4).returncode == 0 and run(out, 2).returncode == 0
    # The disk fills after every check of its free space, so that a write itself fails.
    owner, name = {"spill": (og, "prepare"), "save": (og, "save"), "export": (job, "export_tuned")}[during]
    call, usage = getattr(owner, name), shutil.disk_usage

    def filling(*args, **options):
        roomy = usage(small)
        shutil.disk_usage = lambda _: roomy
        with open(small / "ballast", "wb") as ballast:
            os.posix_fallocate(ballast.fileno(), 0, roomy.free - 16384)
        return call(*args, **options)

    setattr(owner, name, filling)
    failed = run(out, 4)
    setattr(owner, name, call)
    errors = [line for line in failed.stderr.splitlines() if "warning" not in line]
    assert failed.returncode == 1 and len(errors) == 1, failed.stderr
    assert str(small) in errors[0] and os.strerror(errno.ENOSPC) in errors[0], errors
    verify(out / f"checkpoints/step-{4 if during == 'export' else 2:06d}")
    assert not list(small.rglob(".outgrow-*"))
    (small / "ballast").unlink()
    assert run(out, 4).returncode == 0 and outcome(out) == outcome(place / "unbroken")
    print(errors[0].replace(str(small), "DISK"))


def _mount_small_disk(folder):
    """In a namespace of this process's own, which takes the mount with it and needs no privilege."""
    user, group, new_user, new_mounts = os.getuid(), os.getgid(), 0x10000000, 0x20000
    libc = ctypes.CDLL(None)
    if sys.platform != "linux" or libc.unshare(new_user | new_mounts):
        return False
    try:
        for name, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
    except OSError:
        return False
    return libc.mount(b"tmpfs", os.fsencode(folder), b"tmpfs", ctypes.c_ulong(0), b"size=64m") == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--full-disks", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--rows", type=int, nargs="+", choices=range(len(SET_UPS)), default=range(len(SET_UPS)))
    options = parser.parse_args()
    _mount_small_disk("/dev/shm")  # so that other programs' segments do not count, where it is allowed
    columns = ["kills", "starting", "training", "saving", "ending", "runs", "losses", "stray processes", "stray files"]
    rows, faults = [], 0
    with tempfile.TemporaryDirectory() as name:
        make_inputs(folder := Path(name))
        for index in options.rows:
            set_up, draw = SET_UPS[index], random.Random(f"{options.seed} {index}")
            counts = kill_repeatedly(folder, set_up, len(range(index, options.kills, len(SET_UPS))), draw)
            rows.append([*set_up, *(counts[column] for column in columns)])
            faults += sum(counts[column] for column in columns[-3:])
        from benchmarks.common import hardware, table

        print(hardware())
        print(table(["Ranks", "ZeRO", "Spills", *map(str.capitalize, columns)], rows))
        for during in ("spill", "save", "export") if options.full_disks else ():
            print(
                f"Full disk during {during}: {full_disk(folder, during) or 'skipped, since this user may not mount.'}"
            )
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
