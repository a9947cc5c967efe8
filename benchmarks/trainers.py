"""Training processes that take one step at a time, in turns, on the same rows: plain PyTorch and our command.

Between its steps a process is stopped, so that nothing of it runs while another is timed.
"""

import argparse
import atexit
import collections
import json
import math
import os
import random
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

LR, WEIGHT_DECAY, MAX_GRAD_NORM = 1e-4, 0.01, 1.0
IGNORED = -100
# Every tensor comes from glibc's heap, which never shrinks, so that its pages are reused.
TUNED_ALLOCATOR = {"GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 40}"}
# By the file in which the time is spent.
_PARTS = {
    "kernels/matmul": "matrix products",
    "kernels/int8": "matrix products",
    "kernels/attention": "attention",
    "kernels/layers": "norms, gates, rotary, softmax",
    "outgrow/kernels": "optimizer",
    "outgrow/memory": "store",
    "threading": "store",
    "activations/spill": "store",
    "activations/remat": "store",
    "": "other operators and Python",
}


def token_stream(model):
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)("\n".join(topics.values()), verbose=False).input_ids


def even_rows(tokens, count, width):
    starts = (row * width % (len(tokens) - width) for row in range(count))
    return [{"input_ids": tokens[at : at + width]} for at in starts]


def prefixed_rows(tokens, count, width, shared):
    """Rows that all begin with the same prompt, which is not learnt."""
    tails = [row["input_ids"] for row in even_rows(tokens[shared:], count, width - shared)]
    return [{"input_ids": tokens[:shared] + tail, "labels": [IGNORED] * shared + tail} for tail in tails]


def uneven_rows(tokens, count, shortest, longest):
    """Rows whose lengths are spread evenly on a log scale, as those of chats roughly are."""
    draw = random.Random(0)
    lengths = (round(math.exp(draw.uniform(math.log(shortest), math.log(longest)))) for _ in range(count))
    rows = even_rows(tokens, count, longest)
    return [{"input_ids": row["input_ids"][:length]} for row, length in zip(rows, lengths, strict=True)]


def save_rows(rows, path):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_rows(model, count, width, path):
    save_rows(even_rows(token_stream(model), count, width), path)


def release_python(release):
    """`release` if that is a Python executable. Else it is a git revision, which is built once under build/."""
    if Path(release).is_file():
        return release
    root = Path(__file__).parent.parent
    folder = root / "build" / f"release-{release}"
    python = folder / "bin" / "python"
    if not (folder / "bin" / "outgrow").exists():
        venv.create(folder, clear=True, symlinks=True)
        # It shares the other packages. An editable install of ours does not show through a path that is added so.
        packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        (packages / "shared.pth").write_text("\n".join(path for path in sys.path if path.endswith("-packages")))
        with tempfile.TemporaryDirectory() as source:
            archive = subprocess.run(["git", "archive", release], cwd=root, stdout=subprocess.PIPE, check=True)
            subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
            subprocess.run(
                [python, "-m", "pip", "install", "-q", "--no-deps", "--ignore-installed", source], check=True
            )
    return python


class Trainer:
    """`flags` are the command's. Without them this is plain PyTorch, and `variant` holds flags of this script.

    `python` is another installation's executable, to run its release of the command.
    """

    def __init__(self, model, rows, batch_size, *, flags=None, variant=(), environment=None, warmup=1, python=None):
        self._out = tempfile.TemporaryDirectory(dir=rows.parent)
        arguments = [model, rows, batch_size, *variant]
        if flags is not None:
            arguments += ["--command", "--out", self._out.name, "--device", "cpu", "--no-shuffle", "--lr", LR, *flags]
            arguments += ["--schedule", "constant", "--warmup", 0, "--weight-decay", WEIGHT_DECAY]
            arguments += ["--max-grad-norm", MAX_GRAD_NORM, "--batch-size", batch_size]
        command = [str(python or sys.executable), "-m", "benchmarks.trainers", *map(str, arguments)]
        self._process = subprocess.Popen(command, env=os.environ | (environment or {}), stdout=subprocess.PIPE)
        self.steps = []
        for _ in range(warmup):
            self.step()

    def step(self):
        """Its loss, gradient norm and seconds, and the peak memory and the CPU time so far."""
        self._process.send_signal(signal.SIGCONT)
        line = next((line for line in self._process.stdout if line.startswith(b"{")), None)
        if line is None:
            sys.exit(f"{' '.join(self._process.args)} ended early.")
        os.waitpid(self._process.pid, os.WUNTRACED)
        self.steps.append(json.loads(line))
        return self.steps[-1]

    def finish(self):
        """After the command's last step: lets it export and exit, and returns the kernel's record of its peak."""
        self._process.send_signal(signal.SIGCONT)
        printed = self._process.stdout.read()
        if self._process.wait():
            sys.exit(f"{' '.join(self._process.args)} failed.")
        return int(printed.split()[-1])

    def close(self):
        self._process.kill()
        self._process.wait()
        self._out.cleanup()


def largest_error(ours, peer, name):
    return max(abs(got[name] / want[name] - 1) for got, want in zip(ours.steps, peer.steps, strict=False))


def _report_and_stop(**figures):
    from outgrow import system

    times = os.times()
    figures |= {"peak_bytes": system.peak_resident_bytes(), "user": times.user, "system": times.system}
    print(json.dumps(figures), file=sys.__stdout__, flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)


def _plain(args):
    import torch
    from transformers import AutoModelForCausalLM

    def padded(rows, filler):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=filler)

    # A frozen base needs no fp32 copy, which autocast would round at every use.
    dtype = torch.bfloat16 if args.lora and args.autocast else torch.float32
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).train()
    if args.lora:
        import peft

        torch.manual_seed(0)
        config = peft.LoraConfig(r=args.lora, lora_alpha=2 * args.lora, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if (p.dim() > 1) == decays], "weight_decay": WEIGHT_DECAY * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=LR, fused=True)
    rows = [json.loads(line) for line in args.rows.read_text().splitlines()]
    is_uneven = len({len(row["input_ids"]) for row in rows}) > 1
    call = torch.compile(model, dynamic=is_uneven) if args.compile else model
    size = math.ceil(args.batch_size / args.passes)
    for first in range(0, len(rows), args.batch_size):
        began = time.perf_counter()
        batch = rows[first : first + args.batch_size]
        parts = [batch[at : at + size] for at in range(0, len(batch), size)]
        labels = [padded([row.get("labels", row["input_ids"]) for row in part], IGNORED) for part in parts]
        targets = sum((each[:, 1:] != IGNORED).sum() for each in labels)
        total = 0.0
        for part, part_labels in zip(parts, labels, strict=True):
            # The padding comes last, where causal attention hides it without a mask.
            inputs = padded([row["input_ids"] for row in part], 0)
            with torch.autocast("cpu", torch.bfloat16, enabled=args.autocast):
                loss = call(input_ids=inputs, labels=part_labels, use_cache=False, num_items_in_batch=targets).loss
            loss.backward()
            total += loss.item()
        norm = torch.nn.utils.clip_grad_norm_(trained, MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        _report_and_stop(loss=total, grad_norm=norm.item(), seconds=time.perf_counter() - began)


class _Profile:
    """Python runs a signal's handler when a native call returns, so the time since the last one belongs to that."""

    def __init__(self):
        self.seconds, self.last = collections.Counter(), time.perf_counter()
        signal.signal(signal.SIGALRM, self._sample)
        signal.setitimer(signal.ITIMER_REAL, 0.002)

    def _sample(self, number, frame):
        while "kernels/launch" in (file := frame.f_code.co_filename):
            frame = frame.f_back
        now = time.perf_counter()
        self.seconds[next(part for name, part in _PARTS.items() if name in file)] += now - self.last
        self.last = now
        signal.setitimer(signal.ITIMER_REAL, 0.002)


class _Counts:
    """The spill files' traffic, and the work of the matrix products with stored weights."""

    def __init__(self, idle_steps):
        from benchmarks.products import Products
        from outgrow.memory.ledger import traffic

        self._products = Products(idle_steps)
        self._traffic = traffic
        self._before = self._totals()

    def _totals(self):
        return {
            "read_bytes": self._traffic.read_bytes,
            "written_bytes": self._traffic.written_bytes,
            "flops": self._products.flops,
        }

    def take(self):
        """At the end of a step: the counts since the last."""
        self._products.end_step()
        before = self._before
        self._before = self._totals()
        return {name: total - before[name] for name, total in self._before.items()}


def _command(args, flags):
    from outgrow import cli, system
    from outgrow.cli import progress

    profile = _Profile() if args.profile else None
    counts = _Counts(args.idle_steps) if args.count else None

    def watch(display, event):
        if hasattr(event, "grad_norm"):  # a step's metrics, in any release
            signal.setitimer(signal.ITIMER_REAL, 0)
            parts = dict(profile.seconds) if profile else {}
            figures = {name: getattr(event, name) for name in ("loss", "grad_norm", "seconds", "disk_seconds")}
            _report_and_stop(**figures, **(counts.take() if counts else {}), parts=parts)
            if profile:
                profile.__init__()

    progress.Display.__call__ = watch
    sys.argv = ["outgrow", "finetune", args.model, str(args.rows), *flags]
    atexit.register(lambda: print(system.peak_resident_bytes(), file=sys.__stdout__))
    cli.main()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("rows", type=Path)
    parser.add_argument("batch_size", type=int)
    parser.add_argument("--passes", type=int, default=1)
    parser.add_argument("--lora", type=int)
    parser.add_argument("--idle-steps", type=int, default=0, help="with --count; see products.py")
    for flag in ("--autocast", "--compile", "--profile", "--count"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    _plain(args) if args.command is None else _command(args, args.command)
