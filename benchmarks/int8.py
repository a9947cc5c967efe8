"""Held-out loss after LoRA with quantize="int8", against the same run without it: python -m benchmarks.int8

Both runs start from the same adapter, and read the same rows of Python's language reference.
"""

import argparse
import sys
import time

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import outgrow as og
from benchmarks.common import Target, report, table
from benchmarks.state_bits import rows_of_text
from outgrow.integrations.causal_loss import CausalLoss


def run(args, train, held_out, quantize):
    """The held-out loss before and after, the first step's gradient, and the CPU's seconds for a step."""
    torch.manual_seed(0)
    with og.empty():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model), dtype=torch.float32)
    loss_of = CausalLoss(model)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    adapter = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name, parameter in adapter.items():
        values = torch.randn(parameter.shape) * (3 * parameter.shape[1]) ** -0.5 * ("lora_A" in name)
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(values))
    optimizer = og.optim.AdamW(adapter.values(), lr=args.lr)
    _, optimizer = og.prepare(model, optimizer, weights=args.model, quantize=quantize, max_grad_norm=1.0)

    @torch.no_grad()
    def held_out_loss():
        return sum(loss_of(rows.tolist(), rows.tolist()).item() * len(rows) for rows in held_out.split(4)) / len(
            held_out
        )

    before = held_out_loss()
    gradient = None
    began = time.process_time()
    for rows in train.split(args.batch_size):
        optimizer.backward(loss_of(rows.tolist(), rows.tolist()))
        if gradient is None:
            gradient = torch.cat([parameter.grad.clone().flatten() for parameter in adapter.values()]).double()
        optimizer.step()
        optimizer.zero_grad()
    seconds = (time.process_time() - began) / args.steps
    return before, held_out_loss(), gradient, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--held-out-rows", type=int, default=32, help="32 at most")
    parser.add_argument("--lr", type=float, default=5e-4)
    args = parser.parse_args()
    train, held_out = rows_of_text(args.model, args.seq_len)
    if args.steps * args.batch_size > len(train):
        parser.error(f"the text has only {len(train)} rows to train on")
    rows = train[: args.steps * args.batch_size], held_out[: args.held_out_rows]

    runs = {"unquantised": run(args, *rows, None), "int8": run(args, *rows, "int8")}
    lines = [(name, f"{before:.4f}", f"{after:.4f}", f"{cpu:.2f}") for name, (before, after, _, cpu) in runs.items()]
    print(f"{args.model}\n{table(('Run', 'Held-out loss before', 'After', 'CPU seconds a step'), lines)}")
    (_, want, want_gradient, _), (_, got, gradient, _) = runs.values()
    print(f"Cosine of the first gradients: {torch.cosine_similarity(gradient, want_gradient, dim=0):.4f}")
    return report([Target("held-out loss with int8", "unquantised", got / want, 1.01, at_most=True)])


if __name__ == "__main__":
    sys.exit(main())
