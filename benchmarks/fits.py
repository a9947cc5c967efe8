"""Whether a job that `outgrow plan` accepts finishes within its budget: `python -m benchmarks.fits [START:STOP:STEP]`.

Seeded cases cover families, lengths, precisions and ways of training. Each runs for two steps at the least budget
that the plan names, and at three larger ones. The peak is the kernel's record. The slice picks cases. Linux only.
"""

import atexit
import ctypes
import json
import mmap
import os
import random
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks import forks

MIB = 1 << 20
VOCAB = 4096
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 8192,
    "pad_token_id": None,
}
# Each family's config, and the longest sequence that it is tried with.
FAMILIES = {
    "llama": (SIZES, 4096),
    "mistral": (SIZES | {"sliding_window": 256}, 4096),
    "qwen3_moe": (SIZES | {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 128}, 1024),
    "gpt2": ({"vocab_size": VOCAB, "n_embd": 256, "n_layer": 2, "n_head": 4, "n_positions": 1024}, 1024),
    "gemma2": (SIZES | {"sliding_window": 256}, 2048),
    "phi": (SIZES, 2048),
    "gpt_oss": (SIZES | {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 256}, 1024),
    "lfm2": (SIZES | {"full_attn_idxs": [1]}, 2048),
    "qwen3": (SIZES | {"vocab_size": 32_768}, 1024),
}
WAYS = ("", "--lora 8", "--activations recompute", "--state-bits 8", "--activations keep")
CASES = 27
# What a case's jobs get beyond the least, in MiB, is drawn from these ranges.
EXTRAS = ((0, 0), (1, 60), (60, 200), (200, 600))
PRELUDE = "from benchmarks.fits import become_like_a_new_process as become; become()"


def become_like_a_new_process():
    """A fork starts without the pages of libraries that its parent has read, so it reads them too."""
    with open(f"/proc/{os.getppid()}/pagemap", "rb", buffering=0) as pagemap:
        maps = Path("/proc/self/maps").read_text()
        for start, end in re.findall(r"^(\w+)-(\w+) r..p \w+ \S+ [1-9]", maps, re.MULTILINE):
            first, last = (int(address, 16) // mmap.PAGESIZE for address in (start, end))
            entries = np.frombuffer(os.pread(pagemap.fileno(), 8 * (last - first), 8 * first), np.uint64)
            for page in np.flatnonzero(entries >> np.uint64(63)).tolist():
                ctypes.string_at((first + page) * mmap.PAGESIZE, 1)
    atexit.register(lambda: print(Path("/proc/self/status").read_text(), file=sys.stderr, flush=True))


def outgrow(*words):
    """The status, the output, the last error and the peak."""
    status, output, errors = forks.run(["-m", "outgrow", *words], PRELUDE)
    peak = re.search(r"VmHWM:\s*(\d+)", errors)
    return status, output, errors.partition("Name:\t")[0][-300:], int(peak[1]) << 10 if peak else 0


def run_case(index, folder):
    """Yields, for each of the case's jobs, whether it finished within its budget."""
    draw = random.Random(index)
    family = list(FAMILIES)[index % len(FAMILIES)]
    sizes, longest = FAMILIES[family]
    length = longest // (1, 4, 16)[index // len(FAMILIES) % 3]
    precision = ("fp32", "bf16")[index % 2]
    way = WAYS[index % len(WAYS)]
    rows = min(8, longest // length)
    torch.manual_seed(index)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
    model.to(torch.bfloat16).save_pretrained(folder / "model")
    lengths = [length, *(draw.randint(length // 2, length) for _ in range(2 * rows - 1))]
    lines = (json.dumps({"input_ids": draw.choices(range(3, VOCAB), k=count)}) for count in lengths)
    (folder / "rows.jsonl").write_text("\n".join(lines))

    flags = f"--seq-len {length} --batch-size {rows} --precision {precision} {way}"
    job = [folder / "model", folder / "rows.jsonl", *flags.split(), "--out", folder / "out"]
    status, output, error, _ = outgrow("plan", *job, "--json")
    assert status == 0, error
    least = json.loads(output)["min_memory_bytes"]
    for low, high in EXTRAS:
        budget = least + draw.randint(low, high) * MIB
        status, _, error, peak = outgrow("finetune", *job, "--memory", budget)
        shutil.rmtree(folder / "out", ignore_errors=True)
        verdict = f"DEAD: {error}" if status else "OVER" if peak > budget else "ok"
        print(f"{index} {family} {flags}: peak {peak // MIB} of {budget // MIB} MiB, {verdict}", flush=True)
        yield verdict == "ok"


def main(cases=":"):
    transformers.utils.logging.disable_progress_bar()
    transformers.utils.logging.set_verbosity_error()
    results = []
    for index in range(CASES)[slice(*(int(part) if part else None for part in cases.split(":")))]:
        with tempfile.TemporaryDirectory() as folder:
            results += run_case(index, Path(folder))
    print(f"{sum(results)} of {len(results)} jobs finished within their budgets.")
    assert all(results)


if __name__ == "__main__":
    main(*sys.argv[1:])
