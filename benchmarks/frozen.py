"""LoRA on large frozen bases: bytes written and read, the share of the matmul bound, and QLoRA beside peft.

All but `qlora` write random weights in the published shape of Llama 3 8B (16 GB), or of gpt-oss-20b in MXFP4
(14 GB). `qlora` tunes a real model. Each run is a process of its own, and its first step is not timed. Linux only.

To run it small: --layers 1 --vocab 2048 --tokens 128 --seq-len 64 --model HuggingFaceTB/SmolLM2-135M
"""

import argparse
import atexit
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import psutil
import torch
import transformers
from safetensors.torch import save_file

from benchmarks.common import Target, interleave, report, table
from benchmarks.trainers import LR, MAX_GRAD_NORM, write_rows
from outgrow import system
from outgrow.kernels.matmul import addmm_
from outgrow.memory import GIB, parse_size

RANK = 16
# Drawing billions of values takes minutes, so this many are repeated. The number is prime, so that no two rows agree.
POOL = 1_000_003
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
GPT_OSS_20B = {"num_hidden_layers": 24, "num_local_experts": 32, "vocab_size": 201088}


@dataclass(frozen=True)
class Run:
    """`steps` and `end` are what the process printed: running totals, apart from a step's loss and seconds.

    `steps` begin with the last one that is not timed.
    """

    name: str
    tokens: int
    steps: list[dict]
    end: dict
    is_timed: bool = True

    @property
    def speed(self):
        return self.tokens / statistics.median(step["seconds"] for step in self.steps[1:])

    def per_step(self, total):
        return (self.steps[-1][total] - self.steps[0][total]) / (len(self.steps) - 1)

    @property
    def flops(self):
        """Of the products with stored weights, recomputed ones included."""
        return self.per_step("operations") * self.speed / self.tokens


def write_model(config, folder):
    """Random weights in bf16, one tensor to a file, with gpt-oss's experts in MXFP4. Returns their bytes."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.dtype = torch.bfloat16
    config.architectures = [type(model).__name__]
    if config.model_type == "gpt_oss":
        config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(folder)
    torch.manual_seed(0)
    pool = torch.empty(POOL, dtype=torch.bfloat16).normal_(std=0.02)
    index = {}
    for number, (name, parameter) in enumerate(model.named_parameters()):
        if parameter.dim() == 3:
            experts, inputs, outputs = parameter.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.full(blocks.shape[:-1], 120, dtype=torch.uint8)
            tensors = {f"{name}_blocks": blocks, f"{name}_scales": scales}
        else:
            values = pool.repeat(math.ceil(parameter.numel() / POOL))[: parameter.numel()].view(parameter.shape)
            tensors = {name: values.fill_(1) if "norm" in name else values}
        save_file(tensors, folder / f"{number}.safetensors")
        index |= dict.fromkeys(tensors, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def random_rows(args, vocab, tokens, path):
    rows = torch.randint(3, vocab, (args.steps * tokens // args.seq_len, args.seq_len))
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows.tolist()))
    return path


def matmul_bound():
    """The most FLOP/s that this machine gives a large product, from PyTorch in bf16 or from our kernel in fp32."""
    a, b, out = (torch.randn(2048, 2048) for _ in range(3))
    narrow = a.bfloat16()
    seconds = interleave({"bf16": lambda: narrow @ narrow.T, "fp32": lambda: addmm_(out, a, b.T, 1, 0)}, repeats=3)
    return 2 * len(a) ** 3 / min(min(samples.values) for samples in seconds.values())


def run_process(name, tokens, *words, untimed=1):
    command = [sys.executable, "-m", "benchmarks.frozen", *map(str, words)]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(name, printed, sep="\n", file=sys.stderr, flush=True)
    *steps, end = (json.loads(line) for line in printed.splitlines() if line.startswith("{"))
    return Run(name, tokens, steps[max(untimed, 1) - 1 :], end)


def finetune(name, args, model, rows, tokens, flags, *, is_timed=True):
    with tempfile.TemporaryDirectory(dir=rows.parent) as out:
        words = [model, rows, "--out", out, "--disk", rows.parent, "--device", "cpu", "--precision", args.precision]
        words += ["--lora", RANK, "--seed", 0, "--lr", LR, "--schedule", "constant", "--warmup", 0, "--no-shuffle"]
        words += ["--weight-decay", 0, "--max-grad-norm", MAX_GRAD_NORM, "--steps", args.steps]
        words += ["--seq-len", args.seq_len, "--batch-size", tokens // args.seq_len, *flags]
        if not is_timed:
            return replace(run_process(name, tokens, "--idle-steps", args.steps, "--command", *words), is_timed=False)
        return run_process(name, tokens, "--idle-steps", args.idle_steps, "--command", *words, untimed=args.idle_steps)


def shaped(args, family, sizes):
    changes = {"num_hidden_layers": args.layers, "vocab_size": args.vocab}
    sizes = sizes | {name: value for name, value in changes.items() if value}
    return transformers.AutoConfig.for_model(family, **sizes, pad_token_id=None, bos_token_id=1, eos_token_id=2)


def write_llama(args, folder):
    """The bytes of its weights, and a file of rows for it."""
    config = shaped(args, "llama", LLAMA_8B)
    weight_bytes = write_model(config, folder / "model")
    return weight_bytes, random_rows(args, config.vocab_size, args.tokens, folder / "rows.jsonl")


def llama_writes(args, folder):
    _, rows = write_llama(args, folder)
    tokens = max(args.seq_len, args.tokens // 4)
    flags = ["--memory", "2GiB", "--disk-writes", "8GiB"]
    run = finetune(f"Llama 8B, {tokens:,} tokens", args, folder / "model", rows, tokens, flags)
    print(f"{run.name}: {run.flops / matmul_bound():.0%} of the matmul bound")
    return [run], [
        Target(f"{run.name}: bytes written", "8 GiB", run.end["written"] / (8 * GIB), 1, at_most=True),
        Target(f"{run.name}: peak", "2 GiB", run.end["peak"] / (2 * GIB), 1, at_most=True),
    ]


def llama(args, folder):
    _, rows = write_llama(args, folder)
    run = partial(finetune, args=args, model=folder / "model", rows=rows, tokens=args.tokens)
    limit = ["--disk-writes", args.disk_writes]
    bound = matmul_bound()
    long = run("Llama 8B", flags=[*limit, "--memory", "2GiB"])
    bound = max(bound, matmul_bound())
    nf4 = run("Llama 8B in NF4", flags=[*limit, "--memory", args.nf4_memory, "--quantize", "nf4"])
    return [long, nf4], [
        Target(f"{long.name}: FLOP/s", f"the bound, {bound / 1e9:.0f} GFLOP/s", long.flops / bound, 0.75),
        Target(f"{long.name}: peak", "2 GiB", long.end["peak"] / (2 * GIB), 1, at_most=True),
        Target(f"{nf4.name}: tokens/s", "16 bits", nf4.speed / long.speed, 0.9),
        Target(f"{nf4.name}: peak", args.nf4_memory, nf4.end["peak"] / parse_size(args.nf4_memory), 1, at_most=True),
    ]


def llama_reads(args, folder):
    weight_bytes, rows = write_llama(args, folder)
    flags = ["--disk-writes", args.disk_writes, "--memory", args.nf4_memory, "--quantize", "nf4"]
    run = finetune(
        "Llama 8B in NF4, without products", args, folder / "model", rows, args.tokens, flags, is_timed=False
    )
    return [run], [
        Target(f"{run.name}: read a step", "the files", run.per_step("read") / weight_bytes, 0.001, at_most=True),
        Target(f"{run.name}: peak", args.nf4_memory, run.end["peak"] / parse_size(args.nf4_memory), 1, at_most=True),
    ]


def gpt_oss(args, folder):
    config = shaped(args, "gpt_oss", GPT_OSS_20B)
    write_model(config, folder / "model")
    rows = random_rows(args, config.vocab_size, args.tokens, folder / "rows.jsonl")
    run = finetune("gpt-oss-20b in MXFP4", args, folder / "model", rows, args.tokens, ["--memory", "3GiB"])
    return [run], [
        Target(f"{run.name}: FLOP/s on active weights", "matmul bound", run.flops / matmul_bound(), 0.5),
        Target(f"{run.name}: peak", "3 GiB", run.end["peak"] / (3 * GIB), 1, at_most=True),
    ]


def qlora(args, folder):
    tokens = max(args.seq_len, args.tokens // 4)
    count = tokens // args.seq_len
    write_rows(args.model, args.steps * count, args.seq_len, rows := folder / "rows.jsonl")
    peer = run_process("peft with bitsandbytes", tokens, "--peer", args.model, rows, count, args.precision)
    memory = max(peer.end["peak"] // 2, parse_size(args.least_memory))
    ours = finetune("outgrow, QLoRA", args, args.model, rows, tokens, ["--quantize", "nf4", "--memory", memory])
    error = max(abs(got["loss"] / want["loss"] - 1) for got, want in zip(ours.steps, peer.steps, strict=True))
    return [peer, ours], [
        Target("QLoRA: tokens/s", peer.name, ours.speed / peer.speed, 2),
        Target("QLoRA: peak", peer.name, ours.end["peak"] / peer.end["peak"], 0.5, at_most=True),
        Target(
            "QLoRA: loss, largest error", peer.name, error, 1e-3 if args.precision == "fp32" else 1e-2, at_most=True
        ),
    ]


def _print_totals(**figures):
    io = psutil.Process().io_counters()
    totals = {"read": io.read_bytes, "written": io.write_bytes, "peak": system.peak_resident_bytes()}
    print(json.dumps(figures | totals), file=sys.__stdout__, flush=True)


def _command(words, idle_steps):
    from benchmarks.products import Products
    from outgrow import cli
    from outgrow.cli import progress
    from outgrow.llm.events import StepMetrics

    products = Products(idle_steps)

    def watch(display, event):
        if isinstance(event, StepMetrics):
            products.end_step()
            _print_totals(loss=event.loss, seconds=event.seconds, operations=products.flops)

    progress.Display.__call__ = watch
    sys.argv = ["outgrow", "finetune", *words]
    cli.main()


def _peer(name, rows, batch_size, precision):
    import peft

    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    options = {"quantization_config": settings, "dtype": dtype, "device_map": "cpu"}
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    torch.manual_seed(0)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    ).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LR, weight_decay=0, fused=True)
    ids = torch.tensor([json.loads(line)["input_ids"] for line in Path(rows).read_text().splitlines()])
    for batch in ids.split(int(batch_size)):
        began = time.perf_counter()
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        _print_totals(loss=loss.item(), seconds=time.perf_counter() - began)


def main():
    cases = {
        "llama-writes": llama_writes,
        "llama": llama,
        "llama-reads": llama_reads,
        "gpt-oss": gpt_oss,
        "qlora": qlora,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--layers", type=int, help="instead of the published number")
    parser.add_argument("--vocab", type=int, help="instead of the published size")
    parser.add_argument("--tokens", type=int, default=4096, help="a step; QLoRA and the count of writes take a quarter")
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--idle-steps", type=int, default=0, help="untimed steps without products; not for QLoRA")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--disk-writes", default="8GiB", help="for `llama` and `llama-reads`")
    parser.add_argument("--nf4-memory", default="8GiB", help="likewise")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="for QLoRA")
    parser.add_argument("--least-memory", default="1GiB", help="our budget for QLoRA, if half the peer's peak is less")
    parser.add_argument("--command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.add_argument("--peer", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.command or args.peer:
        atexit.register(_print_totals)
        return _command(args.command, args.idle_steps) if args.command else _peer(*args.peer)

    runs = []
    targets = []
    for case in args.cases:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            some_runs, some_targets = cases[case](args, Path(folder).absolute())
        runs += some_runs
        targets += some_targets
    rows = []
    for run in runs:
        sizes = (run.end["peak"], run.end["written"], run.per_step("read"))
        rows.append((run.name, f"{run.speed:.1f}" * run.is_timed, *(f"{nbytes / GIB:.3f}" for nbytes in sizes)))
    print(table(("Run", "Tokens/s", "Peak GiB", "GiB written", "GiB read a step"), rows))
    return report(targets)


if __name__ == "__main__":
    sys.exit(main())
