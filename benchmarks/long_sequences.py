"""The memory that LoRA in bf16 needs on a long sequence, measured on layers of published shapes.

    python -m benchmarks.long_sequences [MODEL ...] [--tokens N] [--memory SIZE] [--layers N] [--narrow N]

Each model has a few layers of random weights and a small vocabulary, since neither count moves the peak. It trains for
a step with recomputed blocks, in a fresh process and under the budget. The peak is the kernel's own figure. At full
width and 32k tokens a layer is about 100 TFLOP: `--narrow 8` divides all widths by 8, to try the script.
"""

import argparse
import math
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

import outgrow as og
from benchmarks.common import Target, report, table
from outgrow import system
from outgrow.integrations.attention import use_tiled_attention
from outgrow.integrations.causal_loss import CausalLoss
from outgrow.llm.models.lora import with_new_adapter
from outgrow.llm.options import JobOptions
from outgrow.memory import format_size, parse_size

VOCABULARY = 2048
# For each: its family, the sizes that `--narrow` divides, and the others.
MODELS = {
    "llama-8b": (
        "llama",
        {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8},
        {"head_dim": 128},
    ),
    "qwen3-30b-a3b": (
        "qwen3_moe",
        {"hidden_size": 2048, "moe_intermediate_size": 768, "num_attention_heads": 32, "num_key_value_heads": 4},
        {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8},
    ),
    "gpt-oss-20b": (
        "gpt_oss",
        {"hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8},
        {"head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128},
    ),
}


def save(folder: str, name: str, layers: int, narrow: int) -> None:
    family, widths, others = MODELS[name]
    sizes = {key: max(1, size // narrow) for key, size in widths.items()} | others
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=layers, vocab_size=VOCABULARY, **sizes)
    transformers.logging.disable_progress_bar()
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def train(folder: str, tokens: int, memory: int) -> tuple[int, int, int]:
    """The peak of resident bytes, and the bytes read from the disk and written to it."""
    with og.empty():
        body = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    use_tiled_attention(body)
    model = with_new_adapter(body, JobOptions(model=folder, data=None, out=Path(folder), lora=16), math.inf)
    loss = CausalLoss(body)
    optimizer = og.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    options = {"memory": memory, "precision": "bf16", "activations": "recompute", "weights": folder}
    model, optimizer = og.prepare(model.train(), optimizer, **options)
    rows = torch.randint(VOCABULARY, (1, tokens)).tolist()
    with og.MemoryTracer() as tracer:
        optimizer.backward(loss(rows, rows))
        optimizer.step()
    return system.peak_resident_bytes(), tracer.disk_read_bytes, tracer.disk_written_bytes


def in_a_fresh_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}; all by default")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--memory", type=parse_size, default="4GiB")
    parser.add_argument("--layers", type=int, default=2, help="gpt-oss has two kinds")
    parser.add_argument("--narrow", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.models) - MODELS.keys():
        parser.error(f"there is no model {unknown.pop()}")
    results = {}
    for name in options.models or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            save(folder, name, options.layers, options.narrow)
            results[name] = in_a_fresh_process(train, folder, options.tokens, options.memory)
    rows = [(name, *map(format_size, figures)) for name, figures in results.items()]
    print(table(("Model", "Peak resident", "Read", "Written"), rows))
    peaks = {f"{name}, {options.tokens:,} tokens": figures[0] for name, figures in results.items()}
    return report([Target(case, "the budget", peak / options.memory, 1, at_most=True) for case, peak in peaks.items()])


if __name__ == "__main__":
    sys.exit(main())
