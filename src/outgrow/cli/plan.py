"""`outgrow plan`: an estimate as text or as JSON."""

import dataclasses
import importlib
import json
from typing import Any

from outgrow import system
from outgrow.cli.text import print_rows, printable
from outgrow.llm.forecast.advice import Advice, advise
from outgrow.llm.forecast.estimate import Estimate, estimate_job
from outgrow.llm.forecast.hardware import Hardware
from outgrow.llm.forecast.specs import ClusterSpec, JobSpec, with_config
from outgrow.llm.forecast.speeds import SpeedMeter
from outgrow.llm.forecast.wear import USUAL_STEPS
from outgrow.llm.options import JobOptions
from outgrow.memory import format_size

_FATES = {"keep": "kept", "spill": "moved out as need be", "recompute": "computed again"}
_DAY_SECONDS = 86_400


def print_plan(options: JobOptions, hardware: Hardware, *, as_json: bool) -> None:
    options.check_paths(writes=False)
    importlib.import_module("outgrow.llm.run.finetune")  # A job's process holds this code too.
    notes: list[str] = []
    meter = SpeedMeter()
    with with_config(options, notes) as configured:
        spec = JobSpec(configured, notes)
        available_bytes = system.available_bytes()

        def estimate_with(flags: JobOptions) -> Estimate:
            return estimate_job(flags, spec, ClusterSpec(flags, hardware, spec.process_bytes, available_bytes, meter))

        estimate = estimate_with(configured)
        advice = advise(estimate, estimate_with)
    notes += estimate.notes
    is_described = estimate.is_described or configured is not options
    if as_json:
        remarks = {"estimate": is_described, "advice": list(map(dataclasses.asdict, advice)), "notes": notes}
        print(json.dumps(_figures(estimate) | remarks, indent=2))
        return
    verdict = "It fits." if estimate.refusal is None else f"It does not fit. {estimate.refusal}"
    print(printable(f"Estimate, not measured: {verdict}" if is_described else verdict), end="\n\n")
    print_rows([*_rows(options.model, estimate), *_advice_rows(estimate, advice), *(("Note", note) for note in notes)])


def _figures(estimate: Estimate) -> dict[str, Any]:
    job = estimate.job
    cluster = estimate.cluster
    return {
        "fits": estimate.refusal is None,
        "refusal": estimate.refusal and str(estimate.refusal),
        "parameters": estimate.output.parameters,
        "trained_parameters": estimate.output.trained_parameters,
        "device": str(cluster.device),
        "precision": cluster.precision,
        "ranks": cluster.ranks,
        "zero": job.plan.zero,
        "micro_batch_size": job.passes.rows,
        "micro_batches": job.passes.count,
        "waves": job.passes.waves(job.work),
        "packed": job.work.lengths.sharing.obstacle is None,
        "computed_token_share": job.passes.computed_share(job.work),
        "seq_len": job.work.lengths.longest,
        "activations": job.activations,
        "blocks": len(job.work.blocks),
        "recomputed_blocks": job.recomputed_blocks,
        "memory_bytes": cluster.memory.machine_bytes,
        "min_memory_bytes": estimate.min_memory_bytes,
        "peak_memory_bytes": estimate.peak_memory_bytes,
        "min_device_memory_bytes": estimate.min_device_memory_bytes,
        "peak_device_memory_bytes": job.size.device.peak_bytes if job.size.device else 0,
        "disk_bytes": estimate.disk_bytes,
        "spill_bytes": estimate.spill_bytes,
        "disk_read_bytes_per_step": int(cluster.memory.local_ranks * estimate.time.disk.read),
        "disk_write_bytes_per_step": estimate.written_bytes,
        "disk_write_bytes": estimate.run_written_bytes,
        "disk_write_limit_bytes": estimate.wear.limit_bytes,
        "tokens_per_second": estimate.tokens_per_second,
        "seconds_per_step": estimate.time.seconds,
        "waiting_seconds_per_step": estimate.time.waits,
        "steps": estimate.steps,
        "bottleneck": estimate.time.bottleneck,
    }


def _rows(model: str, estimate: Estimate) -> list[tuple[str, str]]:
    job = estimate.job
    cluster = estimate.cluster
    time = estimate.time
    held = job.size.held
    output = estimate.output
    trained = "all" if output.trained_parameters == output.parameters else f"{output.trained_parameters:,}"
    where = f"{cluster.precision} on {cluster.device}"
    rows = [("Model", f"{model}: {output.parameters:,} parameters, {trained} trained, {where}")]
    if cluster.ranks > 1:
        ways = [f"{job.plan.dp_size} data-parallel at ZeRO stage {job.plan.zero}"] * (job.plan.dp_size > 1)
        ways += [f"{job.options.tp} tensor-parallel"] * (job.options.tp > 1)
        rows.append(("Ranks", f"{' x '.join(ways)}; {cluster.memory.local_ranks} on a machine"))
    each = " on each rank" * (cluster.ranks > 1)
    batches = f"{job.passes.count:,} micro-batch{'es' * (job.passes.count > 1)}"
    kinds = {"weights": held.weights, "gradients": held.gradients, "optimizer state": held.state}
    pairs = " x 2" * (job.work.lengths.per_row > 1)
    waves = job.passes.waves(job.work)
    turns = f", taking turns in {waves:,} wave{'s' * (waves > 1)}" * (waves < job.passes.count)
    fate = _FATES[job.activations]
    if 0 < job.recomputed_blocks < len(job.work.blocks):
        rest = _FATES["spill" if job.size.evicts else "keep"]
        fate += f" in {job.recomputed_blocks} of {len(job.work.blocks)} blocks, else {rest}"
    rows += [
        ("Step", f"{batches} of {job.passes.rows}{pairs} x {job.work.lengths.longest} tokens{each}{turns}"),
        ("Rows", job.work.lengths.sharing.describe(job.passes.computed_share(job.work))),
        ("Holds", ", ".join(f"{kind} {format_size(nbytes)}" for kind, nbytes in kinds.items()) + each),
        ("Activations", f"{fate}, {format_size(job.size.saved_bytes)} saved"),
        ("Memory", _tier(estimate.peak_memory_bytes, cluster.memory.machine_bytes, estimate.min_memory_bytes)),
    ]
    if job.size.device is not None:
        limit = cluster.device_memory_bytes or 0
        rows.append(("GPU memory", _tier(job.size.device.peak_bytes, limit, estimate.min_device_memory_bytes)))
    parts = {"spilled": estimate.spill_bytes, "checkpoints": estimate.checkpoints_bytes, "export": output.export_bytes}
    used = ", ".join(f"{part} {format_size(nbytes)}" for part, nbytes in parts.items() if nbytes)
    rows.append(("Disk", f"{format_size(estimate.disk_bytes)}: {used}"))
    if estimate.written_bytes:
        daily = estimate.written_bytes * _DAY_SECONDS / time.seconds / 1e12
        run = f"{format_size(estimate.run_written_bytes)} in {estimate.steps or USUAL_STEPS:,} steps"
        rows.append(("Disk writes", f"{format_size(estimate.written_bytes)} a step, {run}, {daily:.3g} TB a day"))
    whole = f", {_duration(estimate.run_seconds)} for {estimate.steps:,} steps" if estimate.run_seconds else ""
    waits = [f"{kind} {share:.0%}" for kind, seconds in time.waits.items() if (share := seconds / time.seconds) >= 0.01]
    return [
        *rows,
        ("Speed", f"{_rate(estimate.tokens_per_second)}, {_duration(time.seconds)} a step{whole}"),
        ("Bottleneck", time.bottleneck + f"; time spent waiting: {', '.join(waits)}" * bool(waits)),
    ]


def _advice_rows(estimate: Estimate, advice: list[Advice]) -> list[tuple[str, str]]:
    def described(each: Advice) -> str:
        gain = "fits" if estimate.refusal else f"{each.tokens_per_second / estimate.tokens_per_second:.2f}x"
        figures = f"{gain}, {_rate(each.tokens_per_second)}"
        if each.disk_write_bytes_per_step != estimate.written_bytes:
            figures += f", writes {format_size(each.disk_write_bytes_per_step)} a step"
        return f"{each.flag}: {figures}{' (changes the result)' * each.changes_result}"

    lines = [described(each) for each in advice] or ["no single flag would help"]
    return [("Try", line) for line in lines]


def _tier(peak: int, limit: int, least: int) -> str:
    if peak > limit:
        return f"{format_size(limit)} given; the other figures are for {format_size(least)}, the least that works"
    return f"peak {format_size(peak)} of {format_size(limit)}; the least that works is {format_size(least)}"


def _rate(tokens: float) -> str:
    return f"{float(f'{tokens:.3g}'):,.12g} tokens/s"


def _duration(seconds: float) -> str:
    for unit, name in ((_DAY_SECONDS, "days"), (3600, "hours"), (60, "minutes")):
        if seconds >= 2 * unit:
            return f"{seconds / unit:,.1f} {name}"
    return f"{seconds:.3g} s"
