"""Counts the operators and the host's waits in a bf16 step of a small Qwen 2 that fits on the GPU.

The baseline is autocast with `clip_grad_norm_` and fused AdamW. Both run on the emulated GPU, so the counts are
simulated, and the same on every machine. Views are free, and a `_foreach` or fused call is one operator.
"""

import argparse
import contextlib
import sys
from collections import Counter
from typing import NamedTuple

import peft
import torch

import outgrow as og
from benchmarks.common import table
from outgrow.integrations.causal_loss import CausalLoss
from tests.support import emulator, tiny

MOST_OPERATORS = 1.1  # times the baseline's
MOST_EXTRA_WAITS = 2
MAX_GRAD_NORM = 0.1  # low enough that every step clips
CASES = {
    "The model's own loss": {},
    "Chunked loss, as in `outgrow finetune`": {"chunked": True},
    "Chunked loss, in a roomy `device_memory`": {"chunked": True, "device_memory": "4GiB"},
    "Chunked loss, LoRA": {"chunked": True, "lora": True},
}


class Counts(NamedTuple):
    """`operators`, by name, and `waits`, by place, are those of the last step."""

    operators: Counter
    waits: Counter
    losses: list[float]


def qwen(layers, lora):
    model = tiny.model("qwen2", num_hidden_layers=layers, tie_word_embeddings=True)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear")) if lora else model


def count(model, around_forward, finish_step):
    ids = torch.randint(tiny.VOCAB, (2, 32), generator=torch.Generator().manual_seed(0)).cuda()
    losses = []
    for _ in range(3):
        with emulator.census() as census:
            with around_forward():
                loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            finish_step(loss)
            losses.append(loss.item())
    return Counts(census.operators, census.waits, losses)


def count_plain(layers, lora=False):
    model = qwen(layers, lora).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)

    def finish_step(loss):
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()

    return count(model, lambda: torch.autocast("cuda", torch.bfloat16), finish_step)


def count_outgrow(layers, lora=False, chunked=False, **options):
    model = qwen(layers, lora)
    around_forward = contextlib.nullcontext
    if chunked:
        around_forward = CausalLoss(model.get_base_model() if lora else model).without_logits
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    _, optimizer = og.prepare(model, optimizer, device="cuda", precision="bf16", max_grad_norm=MAX_GRAD_NORM, **options)

    def finish_step(loss):
        optimizer.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

    counts = count(model, around_forward, finish_step)
    og.release(model)
    return counts


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_counts", description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--verbose", action="store_true", help="list the operators by name, and the waits by line")
    arguments = parser.parse_args()
    emulator.install()
    baselines = {lora: count_plain(arguments.layers, lora) for lora in (False, True)}
    rows = []
    for name, options in CASES.items():
        plain = baselines[options.get("lora", False)]
        ours = count_outgrow(arguments.layers, **options)
        if arguments.verbose:
            print(f"{name}\n  outgrow: {ours}\n  PyTorch: {plain}")
        operators = ours.operators.total(), plain.operators.total()
        waits = ours.waits.total(), plain.waits.total()
        met = operators[0] <= MOST_OPERATORS * operators[1] and waits[0] <= waits[1] + MOST_EXTRA_WAITS
        rows.append((name, *operators, f"{operators[0] / operators[1]:.2f}", *waits, "yes" if met else "NO"))
    print(f"Simulated. Targets: {MOST_OPERATORS}x PyTorch's operators, and {MOST_EXTRA_WAITS} more waits.")
    print(table(("Case", "Operators", "PyTorch's", "Ratio", "Waits", "PyTorch's", "Met"), rows))
    return int(any(row[-1] == "NO" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
