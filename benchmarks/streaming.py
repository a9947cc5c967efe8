"""What a step of `outgrow finetune` moves to and from the disk, and how much of that it waits for.

`traffic` compares 16 micro-batches with one, on rows so short that weights dwarf activations. `wear` trains all weights
of the 1.7B model, which needs 35 GB of disk. Its bound is the best rate of any other library's matrix product, and its
work is the products with weights that the run really makes, recomputed ones included. The first two steps, which learn
the order of use, do not count, and make no products.
"""

import argparse
import sys
import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from benchmarks.budgets import forecast_targets, outgrow
from benchmarks.common import Target, report, table
from benchmarks.matmul import best_peer_gflops
from benchmarks.trainers import Trainer, write_rows
from outgrow.memory import GIB, parse_size

UNTIMED_STEPS = 2
MICRO_BATCHES = 16
SHORT_ROW = 16
RUN_STEPS = 1000  # the plan is that of a real run, which has to mind the wear
FP32 = ["--precision", "fp32"]
SMALLEST = ["--precision", "bf16", "--master-bits", 16, "--state-bits", 8]


@dataclass(frozen=True)
class Step:
    """The mean of a run's steps. Bytes are those of the spill file."""

    seconds: float
    disk_seconds: float
    read_bytes: float
    written_bytes: float
    flops: float
    peak_bytes: int
    plan: dict


def measure(args, model, batch_size, seq_len, flags, *, idle=False):
    """The run is ended after its counted steps. If it is `idle`, those make no products either."""
    steps = UNTIMED_STEPS + args.rounds
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        write_rows(model, steps * batch_size, seq_len, rows := Path(folder, "rows.jsonl"))
        flags = [*flags, "--steps", RUN_STEPS, "--seq-len", seq_len, "--save-every", 0, "--disk", folder]
        plan = outgrow("plan", model, rows, *flags, "--batch-size", batch_size, "--device", "cpu", "--json")
        variant = ["--count", "--idle-steps", steps if idle else UNTIMED_STEPS]
        with closing(Trainer(model, rows, batch_size, flags=flags, variant=variant, warmup=steps)) as trainer:
            counted = trainer.steps[UNTIMED_STEPS:]
    print(flags, plan, *trainer.steps, sep="\n", file=sys.stderr, flush=True)
    names = ("seconds", "disk_seconds", "read_bytes", "written_bytes", "flops")
    means = {name: sum(step[name] for step in counted) / len(counted) for name in names}
    return Step(**means, peak_bytes=counted[-1]["peak_bytes"], plan=plan)


def traffic(args):
    rows = []
    targets = []
    for case, flags in (("all weights", []), ("LoRA", ["--lora", 8])):
        flags = [*flags, *FP32, "--memory", args.traffic_memory, "--micro-batch-size", 1]
        steps = [measure(args, args.traffic_model, count, SHORT_ROW, flags, idle=True) for count in (1, MICRO_BATCHES)]
        one, many = (step.read_bytes + step.written_bytes for step in steps)
        if not one:
            sys.exit(f"Nothing spills with {case} in {args.traffic_memory}. Pass a smaller --traffic-memory.")
        rows.append((case, f"{one / GIB:.2f}", f"{many / GIB:.2f}"))
        targets.append(Target(f"{case}: traffic of {MICRO_BATCHES} micro-batches", "one", many / one, 1.25, True))
    print(table(("GiB read and written a step", "1 micro-batch", f"{MICRO_BATCHES}"), rows), end="\n\n", flush=True)
    return targets


def wear(args):
    tight, roomy = args.budgets
    smallest = f"{tight}, 16-bit masters, 8-bit state"
    runs = {tight: (tight, FP32), roomy: (roomy, FP32), smallest: (tight, SMALLEST)}
    timed = (tight, roomy)
    bound = best_peer_gflops() * 1e9
    tokens = args.batch_size * args.seq_len
    steps = {}
    for case, (budget, flags) in runs.items():
        flags = [*flags, "--memory", budget]
        steps[case] = measure(args, args.model, args.batch_size, args.seq_len, flags, idle=case not in timed)
    bound = max(bound, best_peer_gflops() * 1e9)
    written = {case: step.written_bytes / step.plan["parameters"] for case, step in steps.items()}
    speed = {case: tokens / steps[case].seconds for case in timed}
    share = {case: steps[case].flops / steps[case].seconds / bound for case in timed}
    waiting = {case: steps[case].disk_seconds / steps[case].seconds for case in timed}
    rows = []
    targets = []
    for case, step in steps.items():
        timings = [f"{speed[case]:.1f}", f"{share[case]:.0%}", f"{waiting[case]:.1%}"] if case in timed else [""] * 3
        rows.append((case, f"{written[case]:.1f}", f"{step.peak_bytes / GIB:.2f}", *timings))
        targets.append(Target(f"{case}: peak", "--memory", step.peak_bytes / parse_size(runs[case][0]), 1, True))
        targets += forecast_targets(case, step.plan, step.peak_bytes, step.written_bytes, speed.get(case))
    print(table(("Run", "Bytes written a parameter", "Peak GiB", "Tokens/s", "Of the bound", "Disk wait"), rows))
    return [
        Target(f"{tight}: bytes written", "parameters", written[tight], 18, at_most=True),
        Target(f"{smallest}: bytes written", "parameters", written[smallest], 8, at_most=True),
        Target(f"{tight}: matrix products a second", f"the bound, {bound / 1e9:.0f} GFLOP/s", share[tight], 0.75),
        Target(f"{tight}: waiting for the disk", "the step", waiting[tight], 0.03, at_most=True),
        Target(f"{roomy}: tokens/s", tight, speed[roomy] / speed[tight], 1.02),
        Target(f"{roomy}: bytes written", tight, written[roomy] / max(written[tight], 1e-9), 0.98, at_most=True),
        *targets,
    ]


def main():
    parts = {"traffic": traffic, "wear": wear}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--traffic-model", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--traffic-memory", default="1GiB")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--budgets", nargs=2, default=["1.5GiB", "8GiB"])
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    for name, default in (("batch-size", 8), ("seq-len", 1024), ("rounds", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    return report([target for name in args.parts for target in parts[name](args)])


if __name__ == "__main__":
    sys.exit(main())
