"""Whole training steps of the command, against its last release and against transformers or peft.

A step has 8 rows, and the peers use fused AdamW and clipping. The processes take turns step by step, and each ratio
pairs the steps of one round. The bound is the time that a step's products with weights take at the best rate of any
library here. A short run: --peers tuned --rounds 2
"""

import argparse
import collections
import json
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks import matmul, trainers
from benchmarks.common import Samples, Target, report, table
from benchmarks.trainers import TUNED_ALLOCATOR, Trainer, largest_error
from outgrow.devices.cpu import Cpu
from outgrow.memory import GIB

ROWS, WIDTH, RANK = 8, 256, 16
LAST_RELEASE = "dc59fe8"
# Each peer's name in the tables, its flags and its environment.
PEERS = {
    "plain": ("plain PyTorch", [], {}),
    "tuned": ("with a tuned allocator", [], TUNED_ALLOCATOR),
    "compile": ("with torch.compile", ["--compile"], {}),
}


@dataclass(frozen=True)
class Task:
    """What is trained on which rows. Its jobs share their peers, which always have all the memory that they want."""

    title: str
    make_rows: partial
    lora: int | None = None
    is_uneven: bool = False


@dataclass(frozen=True)
class Job:
    """`musts` are ratios over the release, without and with bf16 instructions. `over_peers` are by peer, else 1."""

    task: Task
    musts: tuple[float, float]
    over_peers: dict[str, float]
    budget: bool = False
    int8: bool = False

    def name(self, args, who="outgrow"):
        return who + f" in {args.memory}" * self.budget + " with int8" * (self.int8 and who == "outgrow")


EVEN = partial(trainers.even_rows, width=WIDTH)
FULL = Task("all weights", EVEN)
LORA = Task(f"LoRA {RANK}", EVEN, lora=RANK)
PREFIX = Task("a shared prefix of 192 in 256", partial(trainers.prefixed_rows, width=WIDTH, shared=192))
CHATS = Task("rows of 30 to 1,000 tokens", partial(trainers.uneven_rows, shortest=30, longest=1000), is_uneven=True)
JOBS = {
    "full": Job(FULL, (1, 1.15), {"plain": 1.25, "tuned": 1.1}),
    "budget": Job(FULL, (1.1, 1.2), {"plain": 0.9, "tuned": 0, "compile": 0}, budget=True),
    "lora": Job(LORA, (1.15, 1.5), {}),
    "int8": Job(LORA, (1.6, 2), {}, int8=True),
    "prefix": Job(PREFIX, (2.3, 2.3), {}),
    "chats": Job(CHATS, (1.1, 1.2), {}),
}


def peer_groups(args, task):
    """The peers that run at the same time. All at once would need more than 24 GiB for the 135M."""
    if args.apart or task.is_uneven:
        return [[peer] for peer in args.peers] or [[]]
    groups = ([peer for peer in args.peers if (peer == "compile") == compiled] for compiled in (False, True))
    return [group for group in groups if group] or [[]]


def write_rows(args, task, path):
    """Uneven rows repeat for each group of peers, so that a round's steps are always on the same rows."""
    rows = task.make_rows(trainers.token_stream(args.model), ROWS * (2 + len(PEERS) * args.rounds))
    if task.is_uneven:
        rows = rows[:ROWS] + rows[ROWS : ROWS * (1 + args.rounds)] * len(PEERS)
    trainers.save_rows(rows, path)
    return [len(row["input_ids"]) for row in rows]


def measure(args, task, jobs, precision, rows):
    """Each process, and for each the positions of its timed steps, by the group of peers that they took turns with."""
    longest = 1024 if task.is_uneven else WIDTH
    flags = ["--precision", precision, "--steps", 1000, "--seq-len", longest, "--seed", 0, "--save-every", 0]
    flags += ["--micro-batch-size", ROWS // args.passes] * (args.passes > 1)
    lora = ["--lora", task.lora] * bool(task.lora)
    # Eight padded rows of 1,000 tokens take a peer over 16 GiB. One at a time, they need no padding either.
    peer_passes = ROWS if task.is_uneven else args.passes
    commands = {}
    for job in jobs:
        own = [*flags, *lora, *["--memory", args.memory] * job.budget]
        warmup = 1 + job.budget  # the second step learns the order of use
        newer = ["--disk-writes", args.disk_writes, *["--quantize", "int8"] * job.int8]
        commands[job.name(args)] = {"flags": own + newer, "warmup": warmup}
        if args.release:
            commands[job.name(args, "last release")] = {"flags": own, "warmup": warmup, "python": args.release}
    start = partial(Trainer, args.model, rows, ROWS)
    runs = {}
    turns = collections.defaultdict(dict)
    with ExitStack() as stack:
        for name, settings in commands.items():
            runs[name] = stack.enter_context(closing(start(variant=["--profile"], **settings)))
        for number, group in enumerate(peer_groups(args, task)):
            with ExitStack() as peers:
                for name, variant, environment in map(PEERS.get, group):
                    variant = [*variant, *lora, "--passes", peer_passes, *["--autocast"] * (precision == "bf16")]
                    runs[name] = peers.enter_context(closing(start(variant=variant, environment=environment)))
                # Only our own jobs go on after the first group.
                names = [job.name(args) for job in jobs] if number else list(commands)
                names += [PEERS[peer][0] for peer in group]
                for name in names:
                    turns[name][number] = range(len(runs[name].steps), len(runs[name].steps) + args.rounds)
                for _ in range(args.rounds):
                    for name in names:
                        runs[name].step()
    return runs, turns


def bound_tokens_per_second(args, task, precision):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(args.model))
    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    flops = (4 if task.lora else 6) * sum(layer.weight.numel() for layer in layers)
    adapted = [layer for layer in layers if task.lora and layer is not model.get_output_embeddings()]
    flops += 6 * sum(task.lora * sum(layer.weight.shape) for layer in adapted)
    products = (matmul.products if precision == "fp32" else matmul.bf16_products)(2048, 2048, 2048)
    rates = matmul.rates({name: {0: calls[0]} for name, calls in products.items()}, {0: 2 * 2048**3}, repeats=3)
    return max(rate[0].median for rate in rates.values()) * 1e9 / flops


def print_profiles(runs, timed):
    parts = {name: collections.Counter() for name, run in runs.items() if "parts" in run.steps[0]}
    for name, seconds in parts.items():
        for at in timed[name]:
            seconds.update({part: value / len(timed[name]) for part, value in runs[name].steps[at]["parts"].items()})
    order = [part for part, _ in sum(parts.values(), collections.Counter()).most_common()]
    print(table(("Seconds a step", *parts), [(part, *(f"{p[part]:.2f}" for p in parts.values())) for part in order]))
    return parts


def run_task(args, task, jobs, precision, rows):
    """Prints the task's figures, and yields its targets."""
    lengths = write_rows(args, task, rows)
    runs, turns = measure(args, task, jobs, precision, rows)
    timed = {name: [at for positions in groups.values() for at in positions] for name, groups in turns.items()}

    def speeds(name, positions):
        steps = runs[name].steps
        return Samples(tuple(sum(lengths[ROWS * at : ROWS * (at + 1)]) / steps[at]["seconds"] for at in positions))

    def ratio(name, other):
        group, positions = next(iter(turns[other].items()))
        return speeds(name, turns[name][group]) / speeds(other, positions)

    def system_share(name):
        """Of the CPU time of steady steps. In memory, it is spent on mapping pages."""
        before, after = runs[name].steps[timed[name][0] - 1], runs[name].steps[-1]
        return (system := after["system"] - before["system"]) / (system + after["user"] - before["user"])

    title = f"{args.title}, {precision}, {task.title}"
    rates = {name: speeds(name, timed[name]) for name in runs}
    peaks = {name: run.steps[-1]["peak_bytes"] / GIB for name, run in runs.items()}
    bound = bound_tokens_per_second(args, task, precision)
    header = ("Run", "Tokens/s", "Of the bound", "Peak GiB", "System time")
    lines = [
        (name, f"{rate:.0f}", f"{rate.median / bound:.0%}", f"{peaks[name]:.2f}", f"{system_share(name):.1%}")
        for name, rate in rates.items()
    ]
    print(f"\n{title}\n{table(header, lines)}")
    parts = print_profiles(runs, timed)
    sys.stdout.flush()
    if args.record:
        figures = {name: {"speeds": rates[name].values, "peak_gib": peaks[name]} for name in runs}
        with args.record.open("a") as file:
            print(json.dumps({"title": title, "runs": figures, "parts": parts}), file=file)

    has_bf16 = precision == Cpu().fastest_precision() == "bf16"
    for job in jobs:
        name = job.name(args)
        case = f"{task.title}, {precision}: {name}"
        if args.release:
            yield Target(case, "last release", ratio(name, job.name(args, "last release")), job.musts[has_bf16])
        for peer in args.peers:
            if goal := job.over_peers.get(peer, 1):
                yield Target(case, PEERS[peer][0], ratio(name, PEERS[peer][0]), goal)
        if args.peers or args.release:
            oracle = PEERS[args.peers[0]][0] if args.peers else job.name(args, "last release")
            tolerance = 2e-2 if job.int8 or precision != "fp32" else 1e-4
            error = largest_error(runs[name], runs[oracle], "loss")
            yield Target(f"{case}, error of the loss", oracle, error, tolerance, at_most=True)


def cut_model(name, layers, folder):
    """A copy of the model with only its first layers."""
    transformers.logging.set_verbosity_error()
    transformers.AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=layers).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--layers", type=int, help="only the model's first layers, so that the loss weighs more")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--release", default=LAST_RELEASE, help="a git revision, a Python that has it, or '' for none")
    parser.add_argument("--memory", default="1GiB", help="of the job 'budget'")
    parser.add_argument("--disk-writes", default="100TB", help="for 1,000 steps; the release writes without a limit")
    parser.add_argument("--precisions", nargs="+", help="by default the fastest here")
    parser.add_argument("--rounds", type=int, default=3, help="timed steps beside each peer")
    parser.add_argument("--passes", type=int, default=1, help="micro-batches in a step, for all alike")
    parser.add_argument("--apart", action="store_true", help="one peer at a time, where they do not all fit in memory")
    parser.add_argument("--record", type=Path, help="a file to append the figures to, for benchmarks.plots")
    args = parser.parse_args()
    args.release = args.release and trainers.release_python(args.release)
    args.title = args.model.rpartition("/")[2] + f" cut to {args.layers} layers" * bool(args.layers)
    by_task = collections.defaultdict(list)
    for job in map(JOBS.get, args.jobs):
        by_task[job.task].append(job)
    targets = []
    with tempfile.TemporaryDirectory(dir=".") as folder:
        if args.layers:
            args.model = str(cut_model(args.model, args.layers, Path(folder, "model")))
        for precision in args.precisions or [Cpu().fastest_precision()]:
            for task, jobs in by_task.items():
                targets += run_task(args, task, jobs, precision, Path(folder, "rows.jsonl"))
    return report(targets)


if __name__ == "__main__":
    sys.exit(main())
