"""Resident memory under a budget is flat over 200 steps, and does not grow with the number of layers.

Each case trains a small Llama, read from a file, in a fresh process with a tracer open. Figures are the kernel's own.
The cache is small and fixed and the budget generous, so that a leak shows as growth and is not made up by the cache.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

import outgrow as og
from benchmarks.common import Target, report, table
from outgrow import system
from outgrow.memory import MIB, format_size

VOCABULARY, TOKENS, SETTLING_STEPS = 1024, (2, 64), 20


def config(layers: int, width: int) -> transformers.LlamaConfig:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4}
    return transformers.LlamaConfig(num_hidden_layers=layers, vocab_size=VOCABULARY, use_cache=False, **sizes)


def train(folder: Path, steps: int, host_cache: int) -> tuple[list[int], int, int]:
    """Resident bytes after each step, their peak, and the bytes of the training state."""
    with og.MemoryTracer():
        with og.empty():
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_pretrained(folder))
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        model, optimizer = og.prepare(model, optimizer, memory="1GiB", host_cache=host_cache, weights=folder)
        resident = []
        for _ in range(steps):
            tokens = torch.randint(VOCABULARY, TOKENS)
            optimizer.backward(model(input_ids=tokens, labels=tokens).loss)
            optimizer.step()
            optimizer.zero_grad()
            resident.append(system.resident_bytes())
    return resident, system.peak_resident_bytes(), sum(placement.nbytes for placement in optimizer.plan.placements)


def fresh(layers: int, width: int, steps: int, host_cache: int) -> tuple[list[int], int, int]:
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaForCausalLM(config(layers, width)).save_pretrained(folder)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(train, Path(folder), steps, host_cache).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--layers", type=int, nargs=2, default=(4, 32))
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    resident, _, state = fresh(3, 128, options.steps, 4 * MIB)
    early, late = (statistics.median(resident[at:][:SETTLING_STEPS]) for at in (SETTLING_STEPS, -SETTLING_STEPS))
    print(f"{format_size(state)} of state: {early / MIB:.1f} MiB after steps 21 to 40, {late / MIB:.1f} in the last 20")
    peaks = {layers: fresh(layers, 384, 3, 32 * MIB)[1:] for layers in options.layers}
    rows = [(layers, format_size(state), format_size(peak)) for layers, (peak, state) in peaks.items()]
    print(table(("Layers", "Training state", "Peak resident"), rows))
    few, many = options.layers
    return report(
        [
            Target(f"Resident at step {options.steps}", "at step 30", late / early, 1.01, at_most=True),
            Target(f"Peak with {many} layers", f"with {few}", peaks[many][0] / peaks[few][0], 1.05, at_most=True),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
