"""`outgrow plan`: an outlook as text or as JSON."""

import dataclasses
import functools
import json
from typing import Any

from outgrow.cli.text import print_rows, printable
from outgrow.llm.forecast.advice import Advice, advise
from outgrow.llm.forecast.hardware import Hardware
from outgrow.llm.forecast.outlook import Outlook, look_ahead
from outgrow.llm.forecast.site import Sites
from outgrow.llm.forecast.subject import Subject, with_config
from outgrow.llm.options import Options
from outgrow.memory import format_size

_FATES = {"keep": "kept", "spill": "moved out as need be", "recompute": "computed again"}
_MOST_ADVICE = 3
_DAY_SECONDS = 86_400


def print_plan(options: Options, hardware: Hardware, *, as_json: bool) -> None:
    options.check_paths(writes=False)
    notes: list[str] = []
    with with_config(options, notes) as configured:
        looking = functools.partial(look_ahead, subject=Subject(configured, notes), sites=Sites(hardware))
        outlook = looking(configured)
        advice = advise(outlook, looking)
    notes += outlook.notes
    estimate = outlook.site.estimate or configured is not options
    if as_json:
        advised = [dataclasses.asdict(each) for each in advice]
        print(json.dumps(_figures(outlook) | {"estimate": estimate, "advice": advised, "notes": notes}, indent=2))
        return
    verdict = "It fits." if outlook.refusal is None else f"It does not fit. {outlook.refusal}"
    print(printable(f"{'Estimate, not measured: ' * estimate}{verdict}"), end="\n\n")
    print_rows([*_rows(options.model, outlook), *_advice_rows(outlook, advice), *(("Note", note) for note in notes)])


def _figures(outlook: Outlook) -> dict[str, Any]:
    job, site = outlook.job, outlook.site
    return {
        "fits": outlook.refusal is None,
        "refusal": outlook.refusal,
        "parameters": outlook.parameters,
        "trained_parameters": outlook.trained_parameters,
        "device": str(site.device),
        "precision": site.precision,
        "ranks": site.ranks,
        "zero": job.model.zero,
        "micro_batch_size": job.passes.rows,
        "micro_batches": job.passes.count,
        "seq_len": job.work.lengths.longest,
        "activations": job.activations,
        "memory_bytes": site.memory.machine_bytes,
        "min_memory_bytes": outlook.min_memory_bytes,
        "peak_memory_bytes": outlook.peak_memory_bytes,
        "min_device_memory_bytes": outlook.min_device_memory_bytes,
        "peak_device_memory_bytes": job.size.device.peak_bytes if job.size.device else 0,
        "disk_bytes": outlook.disk_bytes,
        "spill_bytes": outlook.spill_bytes,
        "disk_read_bytes_per_step": int(site.memory.local_ranks * outlook.pace.disk.read),
        "disk_write_bytes_per_step": outlook.written_bytes,
        "tokens_per_second": outlook.tokens_per_second,
        "seconds_per_step": outlook.pace.seconds,
        "waiting_seconds_per_step": outlook.pace.waits,
        "steps": outlook.steps,
        "bottleneck": outlook.pace.bottleneck,
    }


def _rows(model: str, outlook: Outlook) -> list[tuple[str, str]]:
    job, site, pace, held = outlook.job, outlook.site, outlook.pace, outlook.job.size.held
    trained = "all" if outlook.trained_parameters == outlook.parameters else f"{outlook.trained_parameters:,}"
    rows = [
        ("Model", f"{model}: {outlook.parameters:,} parameters, {trained} trained, {site.precision} on {site.device}")
    ]
    if site.ranks > 1:
        ways = [f"{job.model.dp_size} data-parallel at ZeRO stage {job.model.zero}"] * (job.model.dp_size > 1)
        ways += [f"{job.options.tp} tensor-parallel"] * (job.options.tp > 1)
        rows.append(("Ranks", f"{' x '.join(ways)}; {site.memory.local_ranks} on a machine"))
    each = " on each rank" * (site.ranks > 1)
    batches = f"{job.passes.count:,} micro-batch{'es' * (job.passes.count > 1)}"
    kinds = {"weights": held.weights, "gradients": held.gradients, "optimizer state": held.state}
    rows += [
        ("Step", f"{batches} of {job.passes.rows} x {job.work.lengths.longest} tokens{each}"),
        ("Holds", ", ".join(f"{kind} {format_size(nbytes)}" for kind, nbytes in kinds.items()) + each),
        ("Activations", _FATES[job.activations] + f", {format_size(job.size.saved_bytes)} saved"),
        ("Memory", _tier(outlook.peak_memory_bytes, site.memory.machine_bytes, outlook.min_memory_bytes)),
    ]
    if job.size.device is not None:
        limit = site.device_memory_bytes or 0
        rows.append(("GPU memory", _tier(job.size.device.peak_bytes, limit, outlook.min_device_memory_bytes)))
    parts = {"spilled": outlook.spill_bytes, "checkpoints": outlook.checkpoints_bytes, "export": outlook.export_bytes}
    used = ", ".join(f"{part} {format_size(nbytes)}" for part, nbytes in parts.items() if nbytes)
    rows.append(("Disk", f"{format_size(outlook.disk_bytes)}: {used}"))
    if outlook.written_bytes:
        daily = outlook.written_bytes * _DAY_SECONDS / pace.seconds / 1e12
        rows.append(
            ("Disk writes", f"{format_size(outlook.written_bytes)} a step, {daily:.3g} TB a day; this wears an SSD")
        )
    whole = f", {_duration(outlook.steps * pace.seconds)} for {outlook.steps:,} steps" if outlook.steps else ""
    waits = [f"{kind} {share:.0%}" for kind, seconds in pace.waits.items() if (share := seconds / pace.seconds) >= 0.01]
    return [
        *rows,
        ("Speed", f"{_rate(outlook.tokens_per_second)}, {_duration(pace.seconds)} a step{whole}"),
        ("Bottleneck", pace.bottleneck + f"; time spent waiting: {', '.join(waits)}" * bool(waits)),
    ]


def _advice_rows(outlook: Outlook, advice: list[Advice]) -> list[tuple[str, str]]:
    def described(each: Advice) -> str:
        gain = "fits" if outlook.refusal else f"{each.tokens_per_second / outlook.tokens_per_second:.2f}x"
        return f"{each.flag}: {gain}, {_rate(each.tokens_per_second)}{' (changes the result)' * each.changes_result}"

    lines = [described(each) for each in advice[:_MOST_ADVICE]] or ["no single flag would help"]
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
