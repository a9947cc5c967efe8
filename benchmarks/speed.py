"""A whole training step of the command against transformers with fused AdamW and clipping, 2,048 tokens a step.

The processes take turns step by step, and each ratio pairs the steps of one round.
"""

import argparse
import collections
import json
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.common import Samples, Target, report, table
from benchmarks.trainers import TUNED_ALLOCATOR, Trainer, largest_error, write_rows
from outgrow.devices.cpu import Cpu
from outgrow.memory import GIB

ROWS, WIDTH = 8, 256
PLAIN, TUNED, COMPILED = "plain PyTorch", "with a tuned allocator", "with torch.compile"
PEERS = {PLAIN: ([], {}), TUNED: ([], TUNED_ALLOCATOR), COMPILED: (["--compile"], {})}
IN_MEMORY = "outgrow"


def measure(args, precision, rows):
    """Each process's steps, and for each peer the positions of our steps that took turns with its."""
    # All at once would need more than 24 GiB for the 135M.
    groups = [[name] for name in PEERS] if args.apart else [[PLAIN, TUNED], [COMPILED]]
    flags = ["--precision", precision, "--steps", 1000, "--seq-len", WIDTH]
    flags += ["--micro-batch-size", ROWS // args.passes] * (args.passes > 1)
    budgets = {IN_MEMORY: []} | {f"outgrow in {size}": ["--memory", size] for size in args.budgets}
    runs, turns = {}, {}
    with ExitStack() as ours:
        for name, budget in budgets.items():
            trainer = Trainer(args.model, rows, ROWS, flags=flags + budget, variant=["--profile"], warmup=2)
            runs[name] = ours.enter_context(closing(trainer))
        for group in groups:
            with ExitStack() as peers:
                for name in group:
                    variant = [*PEERS[name][0], "--passes", args.passes, *["--autocast"] * (precision == "bf16")]
                    trainer = Trainer(args.model, rows, ROWS, variant=variant, environment=PEERS[name][1])
                    runs[name] = peers.enter_context(closing(trainer))
                    turns[name] = slice(first := len(runs[IN_MEMORY].steps), first + args.rounds)
                for _ in range(args.rounds):
                    for name in (*(budgets if PLAIN in group else [IN_MEMORY]), *group):
                        runs[name].step()
    return runs, turns


def speeds(steps):
    return Samples(tuple(ROWS * WIDTH / step["seconds"] for step in steps))


def summarise(args, precision, runs, turns):
    timed = {name: run.steps[1 if name in PEERS else 2 :] for name, run in runs.items()}
    peaks = {name: steps[-1]["peak_bytes"] / GIB for name, steps in timed.items()}
    print(f"\n{args.model}, {precision}")
    print(table(("Run", "Tokens/s", "Peak GiB"), [(name, speeds(timed[name]), f"{peaks[name]:.2f}") for name in runs]))
    parts = {name: collections.Counter() for name in runs if name not in PEERS}
    for name, seconds in parts.items():
        for step in timed[name]:
            seconds.update({part: value / len(timed[name]) for part, value in step["parts"].items()})
    order = [part for part, _ in sum(parts.values(), collections.Counter()).most_common()]
    print(table(("Seconds a step", *parts), [(part, *(f"{p[part]:.2f}" for p in parts.values())) for part in order]))
    if args.record:
        figures = {name: {"speeds": speeds(timed[name]).values, "peak_gib": peaks[name]} for name in runs}
        with args.record.open("a") as file:
            print(json.dumps({"model": args.model, "precision": precision, "runs": figures, "parts": parts}), file=file)

    def against(name, peer, goal):
        ratio = speeds(runs[name].steps[turns[peer]]) / speeds(timed[peer])
        return Target(f"{name}, {precision}", peer, ratio, goal)

    yield from (against(IN_MEMORY, peer, goal) for peer, goal in ((PLAIN, 1.25), (TUNED, 1.1), (COMPILED, 1)))
    for name in parts:
        if name != IN_MEMORY:
            yield against(name, PLAIN, 0.9)
        error, tolerance = largest_error(runs[name], runs[PLAIN], "loss"), 1e-4 if precision == "fp32" else 2e-2
        yield Target(f"{name}, {precision}: error of the loss", PLAIN, error, tolerance, at_most=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--budgets", nargs="*", default=["1GiB"])
    parser.add_argument("--precisions", nargs="+", help="by default fp32, and bf16 where that is faster")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--passes", type=int, default=1, help="micro-batches in a step, for all alike")
    parser.add_argument("--apart", action="store_true", help="one peer at a time, where they do not all fit in memory")
    parser.add_argument("--record", type=Path, help="a file to append the figures to, for benchmarks.plots")
    args = parser.parse_args()
    targets = []
    with tempfile.TemporaryDirectory(dir=".") as folder:
        write_rows(args.model, ROWS * (2 + len(PEERS) * args.rounds), WIDTH, rows := Path(folder, "rows.jsonl"))
        for precision in args.precisions or dict.fromkeys(("fp32", Cpu().fastest_precision())):
            targets += summarise(args, precision, *measure(args, precision, rows))
    return report(targets)


if __name__ == "__main__":
    sys.exit(main())
