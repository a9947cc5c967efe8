"""Training processes that take one step at a time, in turns, on the same rows: plain PyTorch and our command.

Between its steps a process is stopped, so that nothing of it runs while another is timed.
"""

import argparse
import atexit
import collections
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LR, WEIGHT_DECAY, MAX_GRAD_NORM = 1e-4, 0.01, 1.0
# Every tensor comes from glibc's heap, which never shrinks, so that its pages are reused.
TUNED_ALLOCATOR = {"GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 40}"}
# By the file in which the time is spent.
_PARTS = {
    "kernels/matmul": "matrix products",
    "kernels/attention": "attention",
    "kernels/layers": "norms, gates, rotary, softmax",
    "outgrow/kernels": "optimizer",
    "outgrow/memory": "store",
    "threading": "store",
    "activations/spill": "store",
    "activations/remat": "store",
    "": "other operators and Python",
}


def write_rows(model, count, width, path):
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(model)("\n".join(topics.values()), verbose=False).input_ids
    starts = (row * width % (len(tokens) - width) for row in range(count))
    path.write_text("".join(json.dumps({"input_ids": tokens[at : at + width]}) + "\n" for at in starts))


class Trainer:
    """`flags` are the command's. Without them this is plain PyTorch, and `variant` holds flags of this script."""

    def __init__(self, model, rows, batch_size, *, flags=None, variant=(), environment=None, warmup=1):
        self._out = tempfile.TemporaryDirectory(dir=rows.parent)
        arguments = [model, rows, batch_size, *variant]
        if flags is not None:
            arguments += ["--command", "--out", self._out.name, "--device", "cpu", "--no-shuffle", "--lr", LR, *flags]
            arguments += ["--schedule", "constant", "--warmup", 0, "--weight-decay", WEIGHT_DECAY]
            arguments += ["--max-grad-norm", MAX_GRAD_NORM, "--batch-size", batch_size]
        command = [sys.executable, "-m", "benchmarks.trainers", *map(str, arguments)]
        self._process = subprocess.Popen(command, env=os.environ | (environment or {}), stdout=subprocess.PIPE)
        self.steps = []
        for _ in range(warmup):
            self.step()

    def step(self):
        """Its loss, gradient norm and seconds, and the peak memory so far."""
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

    print(json.dumps(figures | {"peak_bytes": system.peak_resident_bytes()}), file=sys.__stdout__, flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)


def _plain(args):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    groups = [
        {"params": [p for p in model.parameters() if (p.dim() > 1) == decays], "weight_decay": WEIGHT_DECAY * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=LR, fused=True)
    call = torch.compile(model) if args.compile else model
    rows = torch.tensor([json.loads(line)["input_ids"] for line in args.rows.read_text().splitlines()])
    for batch in rows.split(args.batch_size):
        began, total, parts = time.perf_counter(), 0.0, batch.chunk(args.passes)
        for part in parts:
            with torch.autocast("cpu", torch.bfloat16, enabled=args.autocast):
                loss = call(input_ids=part, labels=part, use_cache=False).loss / len(parts)
            loss.backward()
            total += loss.item()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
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

    def __init__(self):
        from outgrow.memory.ledger import traffic
        from outgrow.params.layers import add_product

        def counted(out, a, b, *args, **kwargs):
            self._flops += 2 * out.numel() * a.shape[-1]
            add_product(out, a, b, *args, **kwargs)

        for name, module in list(sys.modules.items()):
            if name.startswith("outgrow.") and vars(module).get("add_product") is add_product:
                module.add_product = counted
        self._traffic = traffic
        self._flops = 0
        self._before = self._totals()

    def _totals(self):
        return {
            "read_bytes": self._traffic.read_bytes,
            "written_bytes": self._traffic.written_bytes,
            "flops": self._flops,
        }

    def take(self):
        """The counts since the last call."""
        before = self._before
        self._before = self._totals()
        return {name: total - before[name] for name, total in self._before.items()}


def _command(args, flags):
    from outgrow import cli, system
    from outgrow.cli import progress
    from outgrow.llm.events import StepMetrics

    profile = _Profile() if args.profile else None
    counts = functools.cache(_Counts)  # from the end of the first step, when all is imported

    def watch(display, event):
        if isinstance(event, StepMetrics):
            signal.setitimer(signal.ITIMER_REAL, 0)
            parts = dict(profile.seconds) if profile else {}
            figures = {name: getattr(event, name) for name in ("loss", "grad_norm", "seconds", "disk_seconds")}
            _report_and_stop(**figures, **(counts().take() if args.count else {}), parts=parts)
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
    for flag in ("--autocast", "--compile", "--profile", "--count"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    _plain(args) if args.command is None else _command(args, args.command)
