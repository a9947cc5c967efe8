"""Reproduces the manual's figures, one benchmark after another. Run nothing else meanwhile."""

import argparse
import subprocess
import sys
from pathlib import Path

import torch

SPEEDS = Path("build/speed.jsonl")
# By name, the scripts and their arguments.
BENCHMARKS = {
    "speed": [
        f"speed --record {SPEEDS}",
        f"speed --record {SPEEDS} --model HuggingFaceTB/SmolLM2-360M --jobs full lora --passes 2 --apart --rounds 1",
        f"plots {SPEEDS} build/speed.png",
    ],
    "state_bits": ["state_bits", "state_bits --of masters"],
    "int8": ["int8", "int8 --model HuggingFaceTB/SmolLM2-1.7B --steps 6 --batch-size 1 --held-out-rows 8"],
    "sharded": ["sharded --warmup 1 --rounds 3"],
    "conformance": ["conformance --samples 8"],
    "checkpoints": ["checkpoints --layers 12 --repeats 3"],
    "budgets": ["budgets --steps 3"],
    "streaming": ["streaming", "streaming --parts traffic --traffic-model HuggingFaceTB/SmolLM2-1.7B-Instruct"],
    "chat_task": [
        "chat_task",
        "chat_task --only base lora --model ibm-granite/granite-3.1-1b-a400m-instruct",
        "chat_task --only base lora --model HuggingFaceTB/SmolLM3-3B --nf4 --memory 4GiB --rows 64 --tests 25",
    ],
    **{name: [name] for name in ("finetune", "overhead", "matmul", "optimizers", "upcast", "flat")},
    **{name: [name] for name in ("redistribute", "dispatch", "faults", "families", "fits")},
    **{name: [name] for name in ("data_size", "long_sequences", "frozen", "dpo")},
    **{name: [name] for name in ("large_plans", "gguf_export", "gpu_counts", "offload", "walkthrough")},
    **({"gpu": ["gpu"]} if torch.cuda.is_available() else {}),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}; all by default")
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {unknown.pop()}")
    SPEEDS.parent.mkdir(exist_ok=True)
    missed = []
    for command in (f"benchmarks.{command}" for name in names for command in BENCHMARKS[name]):
        print(f"\n$ python -m {command}", flush=True)
        if subprocess.run([sys.executable, "-m", *command.split()]).returncode:
            missed.append(command)
    return "Failed, or missed a target:\n" + "\n".join(missed) if missed else 0


if __name__ == "__main__":
    sys.exit(main())
