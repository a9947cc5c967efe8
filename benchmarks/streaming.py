"""What a step of `outgrow finetune` moves to and from the disk, and how much of that it waits for.

`traffic` compares 16 micro-batches with one, on rows so short that weights dwarf activations. `wear` trains all weights
of the 1.7B model, which needs 35 GB of disk. Its bound is the best rate of any other library's matrix product, and its
work is the products with weights that the run really makes, recomputed ones included. The first two steps, which learn
the order of use, do not count.
"""

import argparse
import sys
import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common import Target, report, table
from benchmarks.matmul import best_peer_gflops
from benchmarks.trainers import Trainer, write_rows
from outgrow.memory import GIB, parse_size

UNTIMED_STEPS = 2
MICRO_BATCHES = 16
SHORT_ROW = 16
FP32 = ["--precision", "fp32"]
SMALLEST = ["--master-bits", 16, "--state-bits", 8]


@dataclass(frozen=True)
class Step:
    """The mean of a run's steps. Bytes are those of the spill file."""

    seconds: float
    disk_seconds: float
    read_bytes: float
    written_bytes: float
    flops: float
    peak_bytes: int


def measure(args, model, batch_size, seq_len, flags):
    """The run is ended before its export."""
    steps = UNTIMED_STEPS + args.rounds
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        write_rows(model, steps * batch_size, seq_len, rows := Path(folder, "rows.jsonl"))
        flags = [*flags, "--steps", steps, "--seq-len", seq_len, "--save-every", 0, "--disk", folder]
        with closing(Trainer(model, rows, batch_size, flags=flags, variant=["--count"], warmup=steps)) as trainer:
            counted = trainer.steps[UNTIMED_STEPS:]
    names = ("seconds", "disk_seconds", "read_bytes", "written_bytes", "flops")
    means = {name: sum(step[name] for step in counted) / len(counted) for name in names}
    return Step(**means, peak_bytes=counted[-1]["peak_bytes"])


def traffic(args):
    rows = []
    targets = []
    for case, flags in (("all weights", []), ("LoRA", ["--lora", 8])):
        flags = [*flags, *FP32, "--memory", args.traffic_memory, "--micro-batch-size", 1]
        steps = [measure(args, args.traffic_model, count, SHORT_ROW, flags) for count in (1, MICRO_BATCHES)]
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
    parameters = count_parameters(args.model)
    bound = best_peer_gflops() * 1e9
    steps = {}
    for case, (budget, flags) in runs.items():
        steps[case] = measure(args, args.model, args.batch_size, args.seq_len, [*flags, "--memory", budget])
        print(case, steps[case], file=sys.stderr, flush=True)
    written = {case: step.written_bytes / parameters for case, step in steps.items()}
    share = {case: step.flops / step.seconds / bound for case, step in steps.items()}
    waiting = {case: step.disk_seconds / step.seconds for case, step in steps.items()}
    rows = [
        (
            case,
            f"{args.batch_size * args.seq_len / step.seconds:.1f}",
            f"{written[case]:.1f}",
            f"{share[case]:.0%}",
            f"{waiting[case]:.1%}",
            f"{step.peak_bytes / GIB:.2f}",
        )
        for case, step in steps.items()
    ]
    print(table(("Run", "Tokens/s", "Bytes written a parameter", "Of the fp32 bound", "Disk wait", "Peak GiB"), rows))
    budget_used = max(steps[case].peak_bytes / parse_size(budget) for case, (budget, _) in runs.items())
    return [
        Target(f"{tight}: bytes written", "parameters", written[tight], 18, at_most=True),
        Target(f"{smallest}: bytes written", "parameters", written[smallest], 8, at_most=True),
        Target(f"{tight}: matrix products a second", "the matmul bound", share[tight], 0.75),
        Target(f"{tight}: waiting for the disk", "the step", waiting[tight], 0.03, at_most=True),
        Target(f"{roomy}: tokens/s", tight, steps[tight].seconds / steps[roomy].seconds, 1.02),
        Target(f"{roomy}: bytes written", tight, written[roomy] / max(written[tight], 1e-9), 0.98, at_most=True),
        Target("peak memory, the highest", "--memory", budget_used, 1, at_most=True),
    ]


def count_parameters(model):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).num_parameters()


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
