"""What outgrow costs where it has nothing to save: on a tiny model's step, and before the command's first step."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import outgrow as og
from benchmarks.common import Samples, Target, interleave, report, table
from benchmarks.trainers import write_rows

STEPS = 200


def small_model_steps(prepared):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    inputs, labels, backward = torch.randn(64, 128), torch.randint(10, (64,)), torch.Tensor.backward
    if prepared:
        model, optimizer = og.prepare(model, optimizer)
        backward = optimizer.backward

    def run():
        for _ in range(STEPS):
            backward(nn.functional.cross_entropy(model(inputs), labels))
            optimizer.step()
            optimizer.zero_grad()

    return run


def seconds_to_first_step(model, rows):
    """From starting the process until its first step begins, by that step's own account of its length."""
    with tempfile.TemporaryDirectory(dir=rows.parent) as out:
        command = [sys.executable, "-m", "outgrow", "finetune", model, rows, "--out", out, "--memory", "1GiB"]
        metrics, began = Path(out, "metrics.jsonl"), time.perf_counter()
        with subprocess.Popen([*command, "--batch-size", "1"], stdout=subprocess.DEVNULL) as process:
            while not (metrics.exists() and "\n" in metrics.read_text()):
                if process.poll() is not None:
                    sys.exit("The command ended before its first step.")
                time.sleep(0.05)
            elapsed = time.perf_counter() - began
            process.kill()
        return elapsed - json.loads(metrics.read_text().splitlines()[0])["seconds"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--starts", type=int, default=3)
    args = parser.parse_args()
    seconds = interleave({"plain": small_model_steps(False), "prepared": small_model_steps(True)}, repeats=15)
    print(table(("MLP", "Milliseconds a step"), [(name, each * (1e3 / STEPS)) for name, each in seconds.items()]))
    targets = [Target("a prepared MLP's step", "plain", seconds["prepared"] / seconds["plain"], 1.1, at_most=True)]
    if args.starts:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            write_rows(args.model, 64, 256, rows := Path(folder, "rows.jsonl"))
            starts = Samples(tuple(seconds_to_first_step(args.model, rows) for _ in range(args.starts)))
        targets.append(Target("start to first step", "one second", starts, 15, at_most=True))
    return report(targets)


if __name__ == "__main__":
    sys.exit(main())
