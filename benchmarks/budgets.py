"""`outgrow plan` against `outgrow finetune`: three models at two budgets each, in fp32 and bf16, at 2,048 tokens
a step.

Each result is added to a JSON file, so that models can be run one at a time, and the table and the plot show all of
that file. The first two steps, which learn the order of use, are not timed. The 1.7B model needs 35 GB of disk.
"""

import argparse
import contextlib
import itertools
import json
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.cgroup import Unavailable, memory_cgroup
from benchmarks.common import Target, hardware, report, table
from benchmarks.matmul import best_peer_gflops
from benchmarks.trainers import write_rows
from outgrow.memory import GIB, MIB, parse_size

MODELS = {
    "135M": ("HuggingFaceTB/SmolLM2-135M", ("1GiB", "8GiB")),
    "360M": ("HuggingFaceTB/SmolLM2-360M", ("1GiB", "4GiB")),
    "1.7B": ("HuggingFaceTB/SmolLM2-1.7B-Instruct", ("1.5GiB", "8GiB")),
}
HEADLINE = ("1.7B", "1.5GiB")  # runs in a memory cgroup, and has a target for its speed
UNTIMED_STEPS = 2
# The command, followed by a reading of the kernel's record of the peak, which then covers the export too.
COMMAND = """
import atexit, sys, outgrow.cli, outgrow.system
atexit.register(lambda: print(outgrow.system.peak_resident_bytes()))
sys.exit(outgrow.cli.main())
"""


def outgrow(*arguments):
    done = subprocess.run([sys.executable, "-m", "outgrow", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def train(command, metrics):
    """The steps, the bytes that the process had written by the end of each, and its peak."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process, written = psutil.Popen(command, stdout=output, stderr=errors), []
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError, psutil.Error):
                    ended = metrics.read_bytes().count(b"\n")
                    written += [process.io_counters().write_bytes] * (ended - len(written))
                time.sleep(0.05)
        finally:
            if process.poll() is None:
                process.kill()
        output.seek(0), errors.seek(0)
        if process.wait():
            sys.exit(f"The run ended with status {process.wait()}:\n{errors.read()}")
        peak = int(output.read().split()[-1])
    return [json.loads(line) for line in metrics.read_text().splitlines()], written, peak


def measure(args, name, budget, precision, peer_gflops):
    model = MODELS[name][0] if name in MODELS else name
    with tempfile.TemporaryDirectory(dir=args.folder) as folder, contextlib.ExitStack() as stack:
        rows, out = Path(folder, "rows.jsonl"), Path(folder, "out")
        write_rows(model, args.steps * args.batch_size, args.seq_len, rows)
        job = [model, rows, "--out", out, "--memory", budget, "--precision", precision, "--device", "cpu"]
        job += ["--batch-size", args.batch_size, "--seq-len", args.seq_len, "--steps", args.steps, "--save-every", 0]
        plan = outgrow("plan", *job, "--json")
        command, group = [sys.executable, "-c", COMMAND, "finetune", *map(str, job)], None
        if args.cgroup or (name, budget) == HEADLINE:
            try:
                group = stack.enter_context(memory_cgroup(parse_size(budget)))
            except Unavailable as error:
                print(f"{name} in {budget} runs without a cgroup: {error}", file=sys.stderr)
        began = time.perf_counter()
        steps, written, peak = train(group.command(command) if group else command, out / "metrics.jsonl")
        timed = steps[UNTIMED_STEPS:]
        seconds = statistics.fmean(step["seconds"] for step in timed)
        return {
            "model": name,
            "budget": budget,
            "precision": precision,
            "hardware": hardware(),
            "plan": plan,
            "steps": steps,
            "peak_bytes": peak,
            "tokens_per_second": args.batch_size * args.seq_len / seconds,
            "bound_tokens_per_second": peer_gflops * 1e9 / (6 * plan["parameters"]),
            "disk_wait_share": statistics.fmean(step["disk_seconds"] for step in timed) / seconds,
            "written_bytes_per_step": (written[-1] - written[UNTIMED_STEPS - 1]) / len(timed) if written[2:] else None,
            "whole_seconds": time.perf_counter() - began,
            "cgroup": group and {"peak_bytes": group.peak_bytes, "kills": group.kills},
        }


def summary(results):
    def pair(planned, measured, spec):
        return f"{planned:{spec}} / " + ("?" if measured is None else f"{measured:{spec}}")

    header = (
        "Model",
        "Budget",
        "Precision",
        "Micro-batch",
        "Peak GiB",
        "Tokens/s",
        "GiB written a step",
        "Of the bound",
        "Disk wait",
    )
    rows = [
        (
            r["model"],
            r["budget"] + ", cgroup" * bool(r["cgroup"]),
            r["precision"],
            f"{plan['micro_batch_size']} x {plan['seq_len']}",
            pair(plan["peak_memory_bytes"] / GIB, r["peak_bytes"] / GIB, ".2f"),
            pair(plan["tokens_per_second"], r["tokens_per_second"], ".1f"),
            pair(plan["disk_write_bytes_per_step"] / GIB, (n := r["written_bytes_per_step"]) and n / GIB, ".1f"),
            f"{r['tokens_per_second'] / r['bound_tokens_per_second']:.0%}",
            f"{r['disk_wait_share']:.0%}",
        )
        for r in results
        for plan in [r["plan"]]
    ]
    return f"Pairs are planned / measured.\n{table(header, rows)}"


def forecast_targets(case, plan, peak_bytes, written_bytes, speed):
    """How far the plan is from a run. `speed` may be None, and a step that writes under 1 MiB writes nothing."""
    pairs = [
        ("peak", plan["peak_memory_bytes"], peak_bytes, 0.1),
        ("writes", max(plan["disk_write_bytes_per_step"], MIB), max(written_bytes, MIB), 0.15),
        ("tokens/s", plan["tokens_per_second"], speed, 0.25),
    ]
    for name, planned, measured, tolerance in pairs:
        if measured is not None:
            yield Target(f"{case}: planned {name}, error", "measured", abs(planned / measured - 1), tolerance, True)


def targets(result):
    case = f"{result['model']} in {result['budget']}, {result['precision']}"
    peak, speed = result["peak_bytes"], result["tokens_per_second"]
    yield Target(f"{case}: peak", "the budget", peak / parse_size(result["budget"]), 1, at_most=True)
    yield from forecast_targets(case, result["plan"], peak, result["written_bytes_per_step"] or 0, speed)
    if (result["model"], result["budget"]) == HEADLINE:
        yield Target(f"{case}: tokens/s", "the matmul bound", speed / result["bound_tokens_per_second"], 0.6)
        yield Target(f"{case}: runs that survived a cgroup", "none", float(bool(result["cgroup"])), 1)


def plot(results, path):
    from matplotlib.figure import Figure

    def title(result):
        return f"{result['model']}, {result['precision']}"

    names = list(dict.fromkeys(map(title, results)))
    figure = Figure(figsize=(3 * len(names) + 0.5, 3), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        own = [result for result in results if title(result) == name]
        budgets = [parse_size(result["budget"]) / GIB for result in own]
        bound = statistics.fmean(result["bound_tokens_per_second"] for result in own)
        axes.axhline(bound, color="grey", linewidth=1, label="bound of the best other matmul")
        axes.plot(budgets, [result["plan"]["tokens_per_second"] for result in own], "o--", mfc="none", label="planned")
        axes.plot(budgets, [result["tokens_per_second"] for result in own], "o-", label="measured")
        axes.set(title=name, xlabel="Budget, GiB", xticks=budgets, xlim=(0, 1.1 * max(budgets)))
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    figure.axes[0].set_ylabel("Tokens/s")
    figure.axes[0].legend(loc="lower right", frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=list(MODELS), help="none to report only; also ids and folders")
    parser.add_argument("--budgets", nargs="+", help="in place of each model's two")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "bf16"])
    for name, default in (("steps", 4), ("batch-size", 4), ("seq-len", 512)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--cgroup", action="store_true", help="run every job in a memory cgroup of its budget")
    parser.add_argument("--folder", type=Path, default=Path(), help="for the runs' output")
    parser.add_argument("--results", type=Path, default=Path("build/budgets.json"))
    parser.add_argument("--plot", type=Path, default=Path("build/budgets.png"))
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Unwinding ends the run and removes its files.
    if args.steps <= UNTIMED_STEPS:
        parser.error(f"--steps must be over {UNTIMED_STEPS}")
    if not args.budgets and (unknown := set(args.models) - MODELS.keys()):
        parser.error(f"{unknown.pop()} needs --budgets")

    earlier = json.loads(args.results.read_text()) if args.results.exists() else []
    results = {(result["model"], result["budget"], result["precision"]): result for result in earlier}
    for name in args.models:
        outgrow("doctor", "--json")  # The plan gets speeds of this hour, as the bound does.
        peer_gflops = best_peer_gflops()
        for precision, budget in itertools.product(args.precisions, args.budgets or MODELS[name][1]):
            results[name, budget, precision] = measure(args, name, budget, precision, peer_gflops)
            args.results.parent.mkdir(parents=True, exist_ok=True)
            args.results.write_text(json.dumps(list(results.values()), indent=1))
    if not results:
        parser.error(f"{args.results} holds no results")
    ordered = sorted(results.values(), key=lambda result: (result["plan"]["parameters"], parse_size(result["budget"])))
    print(summary(ordered))
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    plot(ordered, args.plot)
    return report([target for result in ordered for target in targets(result)])


if __name__ == "__main__":
    sys.exit(main())
