"""The main job: `outgrow finetune` on SmolLM2-135M in 1 GiB, against plain PyTorch with all the memory it wants.

The first two steps, which learn the order of use, are not timed.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.common import Samples, Target, report, table
from benchmarks.trainers import Trainer, largest_error, write_rows
from outgrow.memory import GIB, parse_size

UNTIMED_STEPS = 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--memory", default="1GiB")
    parser.add_argument("--precisions", nargs="*", default=["bf16", "fp16"], help="to compare with our fp32")
    for name, default in (("batch-size", 4), ("seq-len", 256), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()

    steps = UNTIMED_STEPS + args.rounds
    with tempfile.TemporaryDirectory(dir=".") as folder, ExitStack() as stack:
        write_rows(args.model, steps * args.batch_size, args.seq_len, rows := Path(folder, "rows.jsonl"))
        flags = ["--memory", args.memory, "--steps", steps, "--seq-len", args.seq_len]
        runs = {}
        for precision in (None, "fp32", *args.precisions):
            own = precision and [*flags, "--precision", precision]
            trainer = Trainer(args.model, rows, args.batch_size, flags=own, warmup=UNTIMED_STEPS)
            runs[precision] = stack.enter_context(closing(trainer))
        for _ in range(args.rounds):
            for trainer in runs.values():
                trainer.step()
        peaks = {p: trainer.finish() if p else trainer.steps[-1]["peak_bytes"] for p, trainer in runs.items()}

    def speed(precision):
        timed = runs[precision].steps[UNTIMED_STEPS:]
        return Samples(tuple(args.batch_size * args.seq_len / step["seconds"] for step in timed))

    names = {precision: f"outgrow, {precision}" if precision else "plain PyTorch, fp32" for precision in runs}
    print(table(("Run", "Tokens/s", "Peak GiB"), [(names[p], speed(p), f"{peaks[p] / GIB:.3f}") for p in runs]))
    budget_used = max(peak for precision, peak in peaks.items() if precision) / parse_size(args.memory)
    errors = {name: largest_error(runs["fp32"], runs[None], name) for name in ("loss", "grad_norm")}
    return report(
        [
            Target("fp32 tokens/s", "plain PyTorch", speed("fp32") / speed(None), 0.7),
            Target("peak memory", f"--memory {args.memory}", budget_used, 1, at_most=True),
            *(Target(f"{name}, largest error", "plain PyTorch", e, 1e-3, at_most=True) for name, e in errors.items()),
            *(Target(f"{p} tokens/s", "our fp32", speed(p) / speed("fp32"), 0.8) for p in args.precisions),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
