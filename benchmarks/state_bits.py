"""Held-out loss after fine-tuning in fewer bits: python -m benchmarks.state_bits

`--of state` compares 8-bit moments with 32-bit ones, in fp32. `--of masters` compares 16-bit masters, alone and with
8-bit moments, with 32-bit ones, in bf16.
"""

import argparse
import random
import sys
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import outgrow as og
from benchmarks.common import Target, report, table

HELD_OUT_ROWS = 32
# Each run's bits of state, and its options for og.prepare, if it is prepared. The first is the baseline.
RUNS = {
    "state": {"32-bit state": (32, None), "8-bit state": (8, None)},
    "masters": {
        "32-bit masters": (32, {"precision": "bf16"}),
        "16-bit masters": (32, {"precision": "bf16", "master_bits": 16}),
        "16-bit masters, 8-bit state": (8, {"precision": "bf16", "master_bits": 16}),
    },
}


def rows_of_text(model_name: str, seq_len: int) -> tuple[Tensor, Tensor]:
    """Shuffled training and held-out rows of Python's language reference. Topics repeat each other; rows do not."""
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    ids = AutoTokenizer.from_pretrained(model_name)("\n\n".join(paragraphs), verbose=False).input_ids
    rows = [ids[start : start + seq_len] for start in range(0, len(ids) - seq_len + 1, seq_len)]
    random.Random(0).shuffle(rows)
    return torch.tensor(rows[HELD_OUT_ROWS:]), torch.tensor(rows[:HELD_OUT_ROWS])


@torch.no_grad()
def held_out_loss(model: torch.nn.Module, rows: Tensor) -> float:
    return sum(model(batch, labels=batch).loss.item() * len(batch) for batch in rows.split(4)) / len(rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--of", choices=RUNS, default="state")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args()
    train, held_out = rows_of_text(args.model, args.seq_len)

    losses, state_mib = {}, {}
    for name, (bits, options) in RUNS[args.of].items():
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        if not losses:
            print(f"held-out loss before training: {held_out_loss(model, held_out):.4f}", flush=True)
        optimizer = og.optim.AdamW(model.parameters(), lr=args.lr, max_grad_norm=1.0, state_bits=bits)
        if options is not None:
            model, optimizer = og.prepare(model, optimizer, **options)
        for step in range(args.steps):
            batch = train[step % len(train)][None]
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        losses[name] = held_out_loss(model, held_out)
        state_mib[name] = sum(t.nbytes for state in optimizer.state.values() for t in state.values()) / 2**20
        print(f"{name} done: {losses[name]:.4f}", flush=True)

    rows = [(name, f"{losses[name]:.4f}", f"{state_mib[name]:.0f}") for name in losses]
    print(table(("Run", "Held-out loss", "State, MiB"), rows))
    baseline, *others = losses
    case = f"{args.steps} steps of {args.seq_len} tokens: held-out loss"
    return report([Target(f"{name}, {case}", baseline, losses[name] / losses[baseline], 1.01, True) for name in others])


if __name__ == "__main__":
    sys.exit(main())
