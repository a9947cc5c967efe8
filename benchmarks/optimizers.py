"""The optimizer step against PyTorch's fused AdamW and DeepSpeed's CPU Adam: python -m benchmarks.optimizers"""

import argparse
import sys
from collections.abc import Callable

import torch
from torch import Tensor

import outgrow as og
from benchmarks.common import Samples, Target, interleave, report, table

Step = Callable[[], object]
TENSORS = 16
# AdamW reads the weight, the gradient and two moments, and writes all but the gradient.
ADAMW_BYTES = 7 * 4


def parameters(count: int, numel: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    values = torch.randn(2, numel).to(dtype)
    params = [torch.nn.Parameter(values[0].clone()) for _ in range(count)]
    for param in params:
        param.grad = values[1].clone()
    return params


def through_masters(params: list[Tensor], build: Callable[[list[Tensor]], torch.optim.Optimizer]) -> Step:
    """Mixed precision from stock parts: cast into reused buffers, clip, update, cast back."""
    masters = parameters(len(params), params[0].numel())
    optimizer = build(masters)

    @torch.no_grad()
    def step() -> None:
        torch._foreach_copy_([master.grad for master in masters], [param.grad for param in params])
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.step()
        torch._foreach_copy_(params, masters)

    return step


def in_turns(params: list[Tensor], step: Step) -> Step:
    """The step when the set of parameters with a gradient keeps changing, as it does with routed experts."""
    grad, params[0].grad = params[0].grad, None

    def turn() -> None:
        params[0].grad, params[1].grad = (grad, None) if params[0].grad is None else (None, grad)
        step()

    return turn


def peers() -> dict[str, Callable[[list[Tensor]], torch.optim.Optimizer]]:
    found = {"fused AdamW": lambda params: torch.optim.AdamW(params, fused=True)}
    try:
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        DeepSpeedCPUAdam(parameters(1, 1))  # compiles it
        found["DeepSpeed"] = lambda params: DeepSpeedCPUAdam(params, weight_decay=1e-2)
    except Exception as error:
        print(f"DeepSpeed is left out: {type(error).__name__}: {error}")
    return found


def streams(numel: int) -> dict[str, tuple[Step, int]]:
    """Plain passes over arrays as large as the optimizer's, with the bytes that each reads and writes."""
    a, b, c, d = (torch.ones(numel) for _ in range(4))
    return {
        "scale in place": (lambda: (a.neg_(), b.neg_(), c.neg_(), d.neg_()), 32 * numel),
        "add in place": (lambda: (a.add_(b), c.add_(d)), 24 * numel),
        "multiply-add in place": (lambda: a.addcmul_(b, c, value=0), 16 * numel),
        "copy": (lambda: (a.copy_(b), c.copy_(d)), 16 * numel),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--values", type=int, default=64 * 2**20)
    parser.add_argument("--repeats", type=int, default=33)
    args = parser.parse_args()
    numel, builders = args.values // TENSORS, peers()
    rows: list[tuple[str, str, str]] = []

    def measure(case: str, steps: dict[str, Step], repeats: int) -> dict[str, Samples]:
        seconds = interleave(steps, repeats, warmup=2)
        rows.extend((case, name, f"{samples * 1e3:.1f}") for name, samples in seconds.items())
        return seconds

    passes = streams(args.values)
    fp32 = measure(
        "fp32",
        {
            "outgrow": og.optim.AdamW(parameters(TENSORS, numel)).step,
            "outgrow, 8-bit state": og.optim.AdamW(parameters(TENSORS, numel), state_bits=8).step,
            **{name: build(parameters(TENSORS, numel)).step for name, build in builders.items()},
            **{name: step for name, (step, _) in passes.items()},
        },
        args.repeats,
    )
    seconds_per_byte = {name: fp32[name] * (1 / nbytes) for name, (_, nbytes) in passes.items()}
    fastest = min(seconds_per_byte, key=lambda name: seconds_per_byte[name].median)
    share = seconds_per_byte[fastest] * (ADAMW_BYTES * args.values) / fp32["outgrow"]
    del passes

    def bf16() -> list[Tensor]:
        return parameters(TENSORS, numel, torch.bfloat16)

    clipped = measure(
        "bf16, clipped",
        {
            "outgrow": og.optim.AdamW(bf16(), max_grad_norm=1.0).step,
            "outgrow, 8-bit state": og.optim.AdamW(bf16(), max_grad_norm=1.0, state_bits=8).step,
            **{name: through_masters(bf16(), build) for name, build in builders.items()},
        },
        args.repeats,
    )
    tensors = {name: parameters(2000, 1000) for name in ("outgrow", *builders)}
    steps = {name: build(tensors[name]).step for name, build in {"outgrow": og.optim.AdamW, **builders}.items()}
    small = measure("2,000 tensors of 1,000", steps, 3 * args.repeats)
    turns = {name: in_turns(tensors[name], steps[name]) for name in steps}
    changing = measure("the same, a changing set", turns, args.repeats)

    print(f"{args.values:,} values in {TENSORS} tensors, {args.repeats} rounds")
    print(table(("Case", "Step", "ms: median (quartiles)"), rows))
    print("Streaming, GB/s:", ", ".join(f"{name} {1e-9 / s.median:.1f}" for name, s in seconds_per_byte.items()))
    return report(
        [
            Target("fp32 AdamW", "fused AdamW", fp32["fused AdamW"] / fp32["outgrow"], 0.95),
            Target("fp32 AdamW, bytes per second", f"the fastest stream ({fastest})", share, 0.9),
            Target("bf16, clipped", "cast, clip, fused AdamW, cast", clipped["fused AdamW"] / clipped["outgrow"], 1.8),
            Target("2,000 tensors of 1,000", "fused AdamW", small["fused AdamW"] / small["outgrow"], 2),
            Target("the same, a changing set", "fused AdamW", changing["fused AdamW"] / changing["outgrow"], 1),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
