"""Tests outgrow on this machine's GPU, compares its speed with PyTorch's, and writes a report to send to the project.

It takes at most ten minutes and no network. The models are Llamas of random weights. Each trainer computes in bf16 with
fp32 AdamW, in a process of its own, on the same tokens. A run that fails or does not fit is reported, and the others go
on. `--emulate` runs the same code on the emulated GPU, shrunk as in benchmarks/offload.py; its times are simulated.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn

import outgrow as og
from benchmarks.common import Samples, Target, hardware, table, targets_table
from outgrow import system
from outgrow.memory import GIB, format_size

ROOT = Path(__file__).parent.parent
ALL_SECONDS = 590
TEST_SECONDS = 200
DEVICE_MEMORY = 6 * GIB
SEQUENCE = 2048
MICRO_BATCH = 2  # sequences
LORA_RANK = 32
WARM_UP_STEPS = 2  # the first measures the memory, and the second is the first with updates
MOST_STEPS = 20
SHOWN_LINES = 60
Step = Callable[[Sequence[Tensor]], float]


@dataclass(frozen=True)
class Shape:
    width: int
    inner: int
    layers: int
    heads: int
    shared_heads: int
    vocabulary: int


@dataclass(frozen=True)
class Case:
    """`trainers` are outgrow's and then the baseline's."""

    title: str
    shape: Shape
    sequences: int
    trainers: tuple[str, str]
    goal: float
    ram_bytes: int
    seconds: int
    """For each trainer. It takes no further step that would pass this, once it has timed one."""
    lora: bool = False
    baseline_device_bytes: int = 0
    """On a smaller GPU the baseline would offload too, and the comparison would mean nothing."""


CASES = {
    "fits": Case(
        "0.2B in memory", Shape(1024, 2816, 12, 16, 4, 32000), 1, ("outgrow", "plain PyTorch"), 1, 4 * GIB, 15
    ),
    "full": Case(
        "Full tuning of 1B",
        Shape(2048, 8192, 16, 32, 8, 32000),
        2,
        ("outgrow in 6 GiB", "FSDP2 with CPU offload"),
        1.5,
        28 * GIB,
        30,
    ),
    "lora": Case(
        "LoRA on 8B",
        Shape(4096, 14336, 32, 32, 8, 128256),
        16,
        ("outgrow in 6 GiB", "outgrow with no limit"),
        0.8,
        22 * GIB,
        60,
        lora=True,
        baseline_device_bytes=22 * GIB,
    ),
}


def llama(shape: Shape, lora_rank: int) -> nn.Module:
    """Each matrix is cut from one pool of random numbers, since drawing billions takes minutes."""
    import peft
    import transformers

    config = transformers.LlamaConfig(
        hidden_size=shape.width,
        intermediate_size=shape.inner,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.shared_heads,
        vocab_size=shape.vocabulary,
        use_cache=False,
    )
    with og.empty():
        model = transformers.LlamaForCausalLM(config)
    torch.manual_seed(0)
    pool = (torch.randn(1_000_003) / shape.width**0.5).to(torch.bfloat16 if lora_rank else torch.float32)
    for module in model.modules():
        if hasattr(module, "weight"):
            size = module.weight.shape
            values = pool.new_ones(size)
            for part in values.view(-1).split(len(pool) // 2) if len(size) > 1 else ():
                start = int(torch.randint(len(pool) // 2, ()))
                part.copy_(pool[start : start + len(part)])
            module.weight = nn.Parameter(values)
    if lora_rank:
        peft.inject_adapter_in_model(peft.LoraConfig(r=lora_rank, target_modules="all-linear"), model)
    return model


def adamw(model: nn.Module, **options: bool) -> torch.optim.AdamW:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, **options)


def outgrow_step(model: nn.Module, **options: object) -> Step:
    model, optimizer = og.prepare(model, adamw(model), device="cuda", precision="bf16", **options)

    def loss_of(tokens: Tensor) -> Tensor:
        hidden = model.model(input_ids=tokens).last_hidden_state
        return og.linear_cross_entropy(hidden[:, :-1], model.lm_head.weight, tokens[:, 1:])

    def step(batches: Sequence[Tensor]) -> float:
        if len(batches) == 1:  # as in PyTorch's loop, the loss is read only after the update is queued
            loss = loss_of(batches[0])
            optimizer.backward(loss)
            losses = [loss.detach()]
        else:
            losses = optimizer.accumulate(loss_of, batches, [1] * len(batches))
        optimizer.step()
        optimizer.zero_grad()
        return float(sum(losses)) / len(batches)

    return step


def pytorch_step(model: nn.Module, autocast: bool) -> Step:
    """For a step of one micro-batch."""
    optimizer = adamw(model, fused=True)

    def step(batches: Sequence[Tensor]) -> float:
        (tokens,) = batches
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def fsdp2_step(model: nn.Module) -> Step:
    """It recomputes each layer, as outgrow does, and gets all the GPU memory that it wants."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    backend = "nccl" if torch.distributed.is_nccl_available() else "cuda:gloo,cpu:gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    mesh = init_device_mesh("cuda", (1,))
    precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=CPUOffloadPolicy())
    return pytorch_step(model, autocast=False)


TRAINERS: dict[str, Callable[[nn.Module, int], Step]] = {
    "outgrow": lambda model, _: outgrow_step(model),
    "plain PyTorch": lambda model, _: pytorch_step(model.cuda(), autocast=True),
    "outgrow in 6 GiB": lambda model, limit: outgrow_step(model, activations="recompute", device_memory=limit),
    "outgrow with no limit": lambda model, _: outgrow_step(model, activations="recompute"),
    "FSDP2 with CPU offload": lambda model, _: fsdp2_step(model),
}


@contextlib.contextmanager
def machine(emulate: bool) -> Iterator[tuple[int, Callable[[], float]]]:
    """By how much widths and tokens shrink, and the clock."""
    if not emulate:
        yield 1, time.perf_counter
        return
    from benchmarks import offload
    from tests.support import emulator

    card = emulator.card(80 * GIB // offload.SHRINK**2, rounding=1)
    with card, emulator.clock(offload.RATES), offload.shrunk_constants():
        yield offload.SHRINK, emulator.now


def shrunk(shape: Shape, by: int) -> Shape:
    heads = {"heads": 4, "shared_heads": 1} if by > 1 else {}
    return replace(shape, width=shape.width // by, inner=shape.inner // by, vocabulary=shape.vocabulary // by, **heads)


def train(case: Case, trainer: str, emulate: bool) -> dict[str, object]:
    """A step's updates on the host may run within the next, so each timed step holds exactly one step's worth."""
    deadline = time.monotonic() + case.seconds
    with machine(emulate) as (shrink, clock):
        shape = shrunk(case.shape, shrink)
        step = TRAINERS[trainer](llama(shape, LORA_RANK // shrink * case.lora), DEVICE_MEMORY // shrink**2)
        generator = torch.Generator().manual_seed(1)
        seconds, losses = [], []
        for count in range(1, WARM_UP_STEPS + (1 if emulate else MOST_STEPS) + 1):
            tokens = torch.randint(shape.vocabulary, (case.sequences, SEQUENCE // shrink), generator=generator)
            start = clock()
            losses.append(step(tokens.cuda().split(MICRO_BATCH)))
            torch.cuda.current_stream().synchronize()
            seconds.append(clock() - start)
            if count > WARM_UP_STEPS and time.monotonic() + seconds[-1] > deadline:
                break
        return {
            "speeds": [case.sequences * SEQUENCE / each for each in seconds[WARM_UP_STEPS:]],
            "loss": losses[WARM_UP_STEPS],
            "device_bytes": torch.cuda.max_memory_reserved() * shrink**2,
            "ram_bytes": system.peak_resident_bytes(),
        }


def run_python(arguments: Sequence[str], seconds: float) -> tuple[bool, str]:
    """Whether it succeeded in time, and the end of its output."""
    environment = {"PYTORCH_ALLOC_CONF": "expandable_segments:True", "HF_HUB_OFFLINE": "1"} | os.environ
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen([sys.executable, "-m", *arguments], cwd=ROOT, env=environment, **pipes) as process:
        try:
            output = process.communicate(timeout=max(seconds, 0))[0]
        except subprocess.TimeoutExpired:
            for each in (*psutil.Process(process.pid).children(recursive=True), process):
                each.kill()
            output = process.communicate()[0] + "\nStopped: out of time."
    return process.returncode == 0, "\n".join(output.strip().splitlines()[-SHOWN_LINES:])


class Report:
    """Markdown that is printed, and on disk after each section, whatever happens to the next."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")
        self.path = path
        self.is_complete = True

    def add(self, *paragraphs: str) -> None:
        text = "".join(f"{each}\n\n" for each in paragraphs).replace(str(Path.home()), "~")
        print(text, end="", flush=True)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(text)

    def add_failure(self, *paragraphs: str) -> None:
        self.is_complete = False
        self.add(*paragraphs)


def describe_machine(emulate: bool) -> str:
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("outgrow", "transformers", "peft"))
    gpu = "emulated. **Every time below is simulated**, and sizes on the GPU are scaled back up"
    if not emulate:
        card = torch.cuda.get_device_properties(0)
        gpu = f"{torch.cuda.device_count()} x {card.name}, {format_size(card.total_memory)}"
        gpu += f", capability {card.major}.{card.minor}, runtime {torch.version.cuda or torch.version.hip}"
    return (
        f"- GPU: {gpu}\n- Host: {hardware()}\n- {platform.platform()}, Python {platform.python_version()}, {versions}"
    )


def compare(name: str, emulate: bool, deadline: float, report: Report) -> list[Target]:
    case = CASES[name]
    report.add(f"## {case.title}, {case.sequences * SEQUENCE:,} tokens a step")
    if not emulate and system.available_bytes() < case.ram_bytes:
        report.add_failure(f"Not run: it needs {format_size(case.ram_bytes)} of free RAM.")
        return []
    trainers = case.trainers
    if not emulate and torch.cuda.get_device_properties(0).total_memory < case.baseline_device_bytes:
        report.add_failure(f"No baseline: it needs a GPU of {format_size(case.baseline_device_bytes)}.")
        trainers = trainers[:1]
    results = {}
    for trainer in trainers:
        arguments = ["benchmarks.gpu", "--train", name, trainer, *["--emulate"] * emulate]
        succeeded, output = run_python(arguments, deadline - time.monotonic())
        if succeeded:
            results[trainer] = json.loads(next(line for line in output.splitlines() if line.startswith('{"speeds"')))
        else:
            report.add_failure(f"{trainer} failed:", f"```text\n{output}\n```")
    speeds = {trainer: Samples(tuple(result["speeds"])) for trainer, result in results.items()}
    rows = [
        (
            trainer,
            f"{speeds[trainer]:.0f}",
            len(result["speeds"]),
            f"{result['loss']:.4f}",
            format_size(result["device_bytes"]),
            format_size(result["ram_bytes"]),
        )
        for trainer, result in results.items()
    ]
    report.add(table(("Trainer", "Tokens/s", "Timed steps", "Third loss", "Peak on the GPU", "Peak RAM"), rows))
    ours, theirs = case.trainers
    targets = []
    if ours in results and ours.endswith("6 GiB"):
        fullness = results[ours]["device_bytes"] / DEVICE_MEMORY
        targets.append(Target(f"{case.title}: peak on the GPU", "6 GiB", fullness, 1, at_most=True))
    if len(results) == 2:
        drift = abs(results[ours]["loss"] / results[theirs]["loss"] - 1)
        targets.append(Target(f"{case.title}: difference in loss", theirs, drift, 0.01, at_most=True))
        targets.append(
            Target(f"{case.title}: tokens/s", theirs, speeds[ours].median / speeds[theirs].median, case.goal)
        )
    return targets


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["tests", *CASES], default=["tests", *CASES])
    parser.add_argument("--report", type=Path, default=Path("build/gpu-report.md"))
    parser.add_argument("--seconds", type=float, default=ALL_SECONDS, help="after which whatever still runs is stopped")
    parser.add_argument("--emulate", action="store_true")
    parser.add_argument("--train", nargs=2, help=argparse.SUPPRESS)  # a case and a trainer
    options = parser.parse_args()
    if options.train:
        print(json.dumps(train(CASES[options.train[0]], options.train[1], options.emulate)))
        return 0
    if not options.emulate and not torch.cuda.is_available():
        print("Skipped: PyTorch finds no CUDA GPU. To check this script without one, pass --emulate.")
        return 0
    deadline = time.monotonic() + options.seconds
    report = Report(options.report)
    report.add("# outgrow on a GPU", describe_machine(options.emulate))
    if "tests" in options.parts:
        pytest = ["pytest", "tests/gpu", "-q", "--tb=line", "--disable-warnings"]
        passed, output = run_python(pytest, options.seconds * TEST_SECONDS / ALL_SECONDS)
        (report.add if passed else report.add_failure)("## Tests", f"```text\n{output}\n```")
    cases = [name for name in CASES if name in options.parts]
    targets = [target for name in cases for target in compare(name, options.emulate, deadline, report)]
    report.add("## Targets", targets_table(targets))
    print(f"The report is in {report.path}. Please send it to the project, whatever it says.")
    return int(not (report.is_complete and all(target.met for target in targets)))


if __name__ == "__main__":
    sys.exit(main())
