"""How much of the time a 6 GiB GPU computes while it trains Llama 8B from RAM. Simulated, on the emulated GPU's clock.

The GPU makes 50 TFLOP/s in products, its bus moves 12 GB/s each way, a launch takes 10 µs, and the host updates 1.5
billion values a second. Only the time in products counts as computing.

To run in seconds, widths and tokens are divided by 32 and all 32 layers stay. Every size in bytes, the card's and those
that outgrow has built in, and the rates of the bus and the host are divided by 32 ** 2, and the rate of products by
32 ** 3. So each time, and each ratio of bytes, is that of the full size.
"""

import argparse
import contextlib
import importlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from unittest import mock

import peft
import torch
import transformers

import outgrow as og
from benchmarks.common import Target, report, table
from outgrow.memory import GIB
from tests.support import emulator

SHRINK = 32
CARD_BYTES = 6 * GIB
SEQUENCE = 2048
LORA_RANK = 32
WARM_UP_STEPS = 2  # the first measures the memory, and the second is the first with updates
RATES = emulator.Rates(
    flops=50e12 / SHRINK**3,
    bus_bytes_per_second=12e9 / SHRINK**2,
    launch_seconds=10e-6,
    host_values_per_second=1.5e9 / SHRINK**2,
)
# The modules whose constants bear on a GPU's memory, and the power of SHRINK that divides each kind.
SIZED_MODULES = (
    *("memory.budget", "planning.planner", "engine.forward", "step.fused", "optim.fused", "fused.loss"),
    *("activations.spill", "activations.tiles", "kernels.codecs"),
)
POWERS = {"_BYTES": 2, "_NUMEL": 2, "_TOKENS": 1, "_COLUMNS": 1}


@dataclass(frozen=True)
class Case:
    tokens: int  # in a step, at the full size
    lora: bool
    quantize: str | None = None
    goal: float | None = None


CASES = {
    "lora": Case(8192, lora=True, goal=0.9),
    "full": Case(32768, lora=False, goal=0.8),
    "lora-nf4": Case(8192, lora=True, quantize="nf4"),
}


@contextlib.contextmanager
def shrunk_constants() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in (importlib.import_module(f"outgrow.{name}") for name in SIZED_MODULES):
            for name, value in list(vars(module).items()):
                power = POWERS.get(name[name.rfind("_") :])
                if power and type(value) is int and name != "_ALIGNMENT_BYTES":
                    stack.enter_context(mock.patch.object(module, name, max(1, value // SHRINK**power)))
        stack.enter_context(mock.patch("outgrow.memory.pool.PAGE_BYTES", 4096 // SHRINK**2))
        yield


def llama(layers: int, lora: bool) -> torch.nn.Module:
    config = transformers.LlamaConfig(
        hidden_size=4096 // SHRINK,
        intermediate_size=14336 // SHRINK,
        vocab_size=128256 // SHRINK,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=1,
        use_cache=False,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    if lora:
        peft.inject_adapter_in_model(peft.LoraConfig(r=LORA_RANK // SHRINK, target_modules="all-linear"), model)
    return model


@dataclass(frozen=True)
class Step:
    """What one step took. Bytes are those of the full size."""

    seconds: float
    busy: float
    uploaded_bytes: int
    downloaded_bytes: int
    statistics_calls: int


def measure(case: Case, layers: int = 32, rows: int = 1) -> Step:
    """One step after the warm-up, in micro-batches of `rows` sequences."""
    limit = CARD_BYTES // SHRINK**2
    model = llama(layers, case.lora)  # first, since what peft imports would take the emulated GPU for a real one
    with emulator.card(limit, rounding=1) as gpu, emulator.clock(RATES, arithmetic=False) as clock, shrunk_constants():
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)
        options = {"precision": "bf16", "activations": "recompute", "max_grad_norm": 1.0, "quantize": case.quantize}
        model, optimizer = og.prepare(model, optimizer, device="cuda", device_memory=limit, **options)

        def loss_of(tokens: torch.Tensor) -> torch.Tensor:
            hidden = model.model(input_ids=tokens).last_hidden_state
            return og.linear_cross_entropy(hidden[:, :-1], model.lm_head.weight, tokens[:, 1:])

        for _ in range(WARM_UP_STEPS + 1):
            start = clock.read()
            before = gpu.uploaded_bytes, gpu.downloaded_bytes, gpu.statistics_calls
            sequences = torch.randint(model.config.vocab_size, (case.tokens // SEQUENCE, SEQUENCE // SHRINK))
            optimizer.accumulate(loss_of, sequences.split(rows))
            optimizer.step()
            optimizer.zero_grad()
        took = clock.read() - start
        step = Step(
            seconds=took.seconds,
            busy=took.busy,
            uploaded_bytes=(gpu.uploaded_bytes - before[0]) * SHRINK**2,
            downloaded_bytes=(gpu.downloaded_bytes - before[1]) * SHRINK**2,
            statistics_calls=gpu.statistics_calls - before[2],
        )
    return step


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--rows", type=int, default=1, help=f"sequences of {SEQUENCE} tokens in a micro-batch")
    options = parser.parse_args()
    if not emulator.is_possible():
        print("The emulated GPU needs Linux, and a PyTorch that was built without CUDA.")
        return 0
    steps = {name: measure(CASES[name], options.layers, options.rows) for name in CASES if name in options.cases}
    header = ("Simulated", "Tokens", "Seconds", "GPU computes", "GB up", "GB down", "Reads of the allocator")
    rows = [
        (
            name,
            CASES[name].tokens,
            f"{step.seconds:.2f}",
            f"{step.busy:.1%}",
            f"{step.uploaded_bytes / 1e9:.1f}",
            f"{step.downloaded_bytes / 1e9:.1f}",
            step.statistics_calls,
        )
        for name, step in steps.items()
    ]
    print(table(header, rows))
    goals = {name: goal for name in steps if (goal := CASES[name].goal)}
    return report([Target(f"{name}, simulated", "the step's time", steps[name].busy, goals[name]) for name in goals])


if __name__ == "__main__":
    sys.exit(main())
