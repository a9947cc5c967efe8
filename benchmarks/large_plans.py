"""What `outgrow plan` says of LoRA in bf16 on large models: `python -m benchmarks.large_plans [NAME...]`.

It needs only their configs, which have the published shapes. No figure here rests on a timing.
"""

import argparse
import json
import subprocess
import sys
import tempfile

import transformers

from benchmarks.common import table
from outgrow.memory import GIB

MODELS = {
    "llama-8b": {
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "num_hidden_layers": 24,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
    },
}
MOST_WRITTEN_GIB = 5
LEAST_MEMORY_GIB = {2048: 2, 32_768: 4}  # by the length of a sequence
# The command without its advice, for which it would plan a dozen more jobs.
COMMAND = """
import sys, outgrow.cli, outgrow.cli.plan
outgrow.cli.plan.advise = lambda *_: []
sys.exit(outgrow.cli.main())
"""


def plan(folder, flags):
    job = [folder, *f"--lora 16 --precision bf16 --device cpu --disk-space 1TiB --json {flags}".split()]
    return json.loads(subprocess.check_output([sys.executable, "-c", COMMAND, "plan", *job]))


def figures_of(name):
    """Yields what each figure is, its bytes, and the GiB that it should stay under."""
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.AutoConfig.for_model(**MODELS[name], max_position_embeddings=131_072, dtype="bfloat16")
        config.save_pretrained(folder)
        for length, most in LEAST_MEMORY_GIB.items():
            found = plan(folder, f"--seq-len {length} --batch-size 8 --memory 8GiB")
            print(f"Planned {name} at {length:,} tokens.", file=sys.stderr)
            yield f"the least memory at {length:,} tokens", found["min_memory_bytes"], most
            if length == 2048:
                yield "written a step of 8 x 2,048 in 8 GiB", found["disk_write_bytes_per_step"], MOST_WRITTEN_GIB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODELS)}; all by default")
    names = parser.parse_args().names or list(MODELS)
    if unknown := set(names) - MODELS.keys():
        parser.error(f"there is no model {unknown.pop()}")
    rows = [
        (name, what, f"{nbytes / GIB:.2f}", str(most), "yes" if nbytes <= most * GIB else "NO")
        for name in names
        for what, nbytes, most in figures_of(name)
    ]
    print(table(("Model", "Figure", "GiB", "At most", "Met"), rows))
    return int(any(row[-1] == "NO" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
