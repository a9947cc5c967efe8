"""The main job: `outgrow finetune` on SmolLM2-135M in 1 GiB, against plain PyTorch with all the memory it wants.

Each run is a process of its own, on the same rows. The first two steps, which learn the order of use, are not timed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

from benchmarks.common import Samples, Target, report, table
from outgrow import system
from outgrow.memory import GIB, parse_size

LR, WEIGHT_DECAY, MAX_GRAD_NORM, UNTIMED_STEPS = 1e-4, 0.01, 1.0, 2
# The command, followed by a reading of the kernel's record of the peak, which then covers the export too.
COMMAND = """
import atexit, outgrow.cli, outgrow.system
atexit.register(lambda: print(outgrow.system.peak_resident_bytes()))
outgrow.cli.main()
"""


def write_rows(args, path):
    tokens = transformers.AutoTokenizer.from_pretrained(args.model)("\n".join(topics.values()), verbose=False).input_ids
    starts = range(0, args.steps * args.batch_size * args.seq_len, args.seq_len)
    path.write_text("".join(json.dumps({"input_ids": tokens[at : at + args.seq_len]}) + "\n" for at in starts))


def train_plain(args):
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    groups = [
        {"params": [p for p in model.parameters() if (p.dim() > 1) == decays], "weight_decay": WEIGHT_DECAY * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=LR, fused=True)
    rows = torch.tensor([json.loads(line)["input_ids"] for line in args.plain.read_text().splitlines()])
    for batch in rows.split(args.batch_size):
        began = time.perf_counter()
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        print(json.dumps({"loss": loss.item(), "grad_norm": norm.item(), "seconds": time.perf_counter() - began}))
    print(system.peak_resident_bytes())


def run(args, rows, precision, memory):
    """The steps and the peak memory of one process: plain PyTorch's if `precision` is None."""
    shape = ["--batch-size", args.batch_size, "--seq-len", args.seq_len]
    with tempfile.TemporaryDirectory(dir=rows.parent) as out:
        command = ["-m", "benchmarks.finetune", "--model", args.model, "--plain", rows, *shape]
        if precision is not None:
            command = ["-c", COMMAND, "finetune", args.model, rows, "--out", out, "--steps", args.steps, *shape]
            command += ["--precision", precision, "--memory", memory, "--device", "cpu", "--no-shuffle", "--lr", LR]
            command += ["--schedule", "constant", "--warmup", 0, "--weight-decay", WEIGHT_DECAY]
            command += ["--max-grad-norm", MAX_GRAD_NORM]
        done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        *lines, peak = done.stdout.splitlines()
        lines = lines if precision is None else Path(out, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines], int(peak)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--memory", default="1GiB")
    parser.add_argument("--precisions", nargs="*", default=["bf16", "fp16"], help="to compare with our fp32")
    for name, default in (("batch-size", 4), ("seq-len", 256), ("steps", 5), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--plain", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.plain:
        return train_plain(args)

    runs = {precision: [] for precision in (None, "fp32", *args.precisions)}
    with tempfile.TemporaryDirectory(dir=".") as folder:
        write_rows(args, rows := Path(folder, "rows.jsonl"))
        for _ in range(args.rounds):
            for precision, results in runs.items():
                results.append(run(args, rows, precision, args.memory))

    def speed(precision):
        seconds = (statistics.fmean(s["seconds"] for s in steps[UNTIMED_STEPS:]) for steps, _ in runs[precision])
        return Samples(tuple(args.batch_size * args.seq_len / each for each in seconds))

    def worst_error(name):
        pairs = (zip(ours, runs[None][0][0], strict=True) for ours, _ in runs["fp32"])
        return max(abs(got[name] / want[name] - 1) for steps in pairs for got, want in steps)

    peaks = {precision: max(peak for _, peak in results) for precision, results in runs.items()}
    names = {precision: f"outgrow, {precision}" if precision else "plain PyTorch, fp32" for precision in runs}
    print(table(("Run", "Tokens/s", "Peak GiB"), [(names[p], speed(p), f"{peaks[p] / GIB:.3f}") for p in runs]))
    budget_used = max(peak for precision, peak in peaks.items() if precision) / parse_size(args.memory)
    return report(
        [
            Target("fp32 tokens/s", "plain PyTorch", speed("fp32") / speed(None), 0.7),
            Target("peak memory", f"--memory {args.memory}", budget_used, 1, at_most=True),
            Target("loss, largest relative error", "plain PyTorch", worst_error("loss"), 1e-3, at_most=True),
            Target("gradient norm, the same", "plain PyTorch", worst_error("grad_norm"), 1e-3, at_most=True),
            *(Target(f"{p} tokens/s", "our fp32", speed(p) / speed("fp32"), 0.8) for p in args.precisions),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
