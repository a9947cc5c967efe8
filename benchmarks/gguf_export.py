"""GGUF files: their quality in llama.cpp on a real model, and the peak memory of writing Llama 8B's shape.

    python -m benchmarks.gguf_export [--only quality|memory] [--chunks 16] [--layers 32]

Quality is the perplexity of Python's language reference, on the second half of each chunk of 512 tokens. Memory is the
kernel's peak for a process that merges an adapter of rank 16 into random weights, with a tokenizer of 128,256 tokens.
All 32 layers take 25 GB of disk.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import transformers

import outgrow as og
from benchmarks.common import Target, report, table
from outgrow import cli
from outgrow.formats.export import export_model
from outgrow.formats.tensors import LazyTensor
from outgrow.llm.models.pretrained import load_tokenizer
from scripts.install_llama_cpp import program
from tests.support import llama_cpp

CONTEXT = 512
LLAMA_8B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
LLAMA_8B |= {"num_key_value_heads": 8, "max_position_embeddings": 8192}
EXPORT = (
    "import sys; from outgrow import cli, system\n"
    "status = cli.main(sys.argv[1:]); print(system.peak_resident_bytes()); sys.exit(status)"
)


def quality(name, chunks, folder):
    text = "\n".join(topics.values())[: 8 * CONTEXT * max(chunks, 2)].strip()
    (folder / "text").write_text(text, encoding="utf-8")
    ids = load_tokenizer(name).encode(text)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    losses = []
    with torch.no_grad():
        for row in torch.tensor(ids[: chunks * CONTEXT]).view(chunks, 1, CONTEXT):
            labels = row.masked_fill(torch.arange(CONTEXT) <= CONTEXT // 2, -100)
            losses.append(model(input_ids=row, labels=labels).loss)
    found = {"transformers, fp32": torch.stack(losses).mean().exp().item()}
    for quant in ("f16", "q8_0", "q4_0"):
        file = folder / f"{quant}.gguf"
        assert cli.main(["export", name, str(file), "--quant", quant]) == 0
        assert llama_cpp.tokenize(file, text) == ids
        command = [program("llama-perplexity"), "--model", file, "--file", folder / "text", "--no-escape"]
        command += ["--ctx-size", str(CONTEXT), "--chunks", str(chunks), "--no-warmup"]
        said = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True).stdout
        found[quant] = float(re.search(rb"Final estimate: PPL = ([\d.]+)", said)[1])
    print(table(("Weights", "Perplexity"), [(kind, f"{value:.3f}") for kind, value in found.items()]))
    ratio = found["q8_0"] / found["transformers, fp32"]
    return Target("Perplexity in q8_0", "transformers in fp32", ratio, 1.01, at_most=True)


def noise(tensor):
    return LazyTensor(tuple(tensor.shape), torch.bfloat16, lambda box, out: out.copy_(torch.rand(box.shape) / 20))


def memory(layers, tokenizer, folder):
    config = transformers.LlamaConfig(**LLAMA_8B, num_hidden_layers=layers, name_or_path=str(folder / "model"))
    with og.empty():
        model = transformers.LlamaForCausalLM(config)
    for step in ("model", "adapter"):
        if step == "adapter":
            model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
        state = model.state_dict(keep_vars=True)
        # An export refuses empty tensors. These take no memory either, and `noise` gives their values.
        model.load_state_dict({key: torch.zeros(()).expand(t.shape) for key, t in state.items()}, assign=True)
        export_model(model, folder / step, None, noise)
    load_tokenizer(tokenizer).save_pretrained(folder / "model")
    command = [sys.executable, "-c", EXPORT, "export", folder / "adapter", folder / "model.gguf"]
    peak_bytes = int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()[-1])
    print(
        f"{(folder / 'model.gguf').stat().st_size / 2**20:,.0f} MiB written, at a peak of {peak_bytes / 2**20:.0f} MiB"
    )
    return Target(f"Peak memory, {layers} layers of Llama 8B", "1 GiB", peak_bytes / 2**30, 1, at_most=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("quality", "memory"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM3-3B", help="It has Llama 3's vocabulary.")
    flags = parser.parse_args()
    if llama_cpp.MISSING and flags.only != "memory":
        return f"The measure of quality {llama_cpp.MISSING}"
    targets = []
    Path("build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="build") as name:
        if flags.only != "memory":
            targets.append(quality(flags.model, flags.chunks, Path(name)))
        if flags.only != "quality":
            targets.append(memory(flags.layers, flags.tokenizer, Path(name).absolute()))
    return report(targets)


if __name__ == "__main__":
    sys.exit(main())
