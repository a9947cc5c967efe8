"""The answer of `outgrow plan`: the plan that a job would follow, what that takes, and which flag would help."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from outgrow import devices
from outgrow.errors import InputError
from outgrow.llm.forecast import needs
from outgrow.llm.forecast.choice import JobPlan, choose, job_plan
from outgrow.llm.forecast.costs import StepTime
from outgrow.llm.forecast.specs import ClusterSpec, JobSpec
from outgrow.llm.options import CHECKPOINT_SECONDS, JobOptions, flag
from outgrow.memory import format_size
from outgrow.planning.inputs import imagine
from outgrow.planning.options import Options
from outgrow.planning.planner import make_plan
from outgrow.planning.plans import Machine, Plan

_WORTH_SAYING = 1.05
_LORA_RANK = 16
# With these, the job computes something else, beyond rounding.
_CHANGE_THE_RESULT = frozenset({"batch_size", "lora", "precision", "reading", "state_bits"})


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """What a job takes of one machine, and of one GPU. If a budget is too small: with the least that works."""

    job: JobPlan
    cluster: ClusterSpec
    time: StepTime
    output: needs.Output
    refusal: Exception | None
    min_memory_bytes: int
    min_device_memory_bytes: int
    peak_memory_bytes: int
    spill_bytes: int
    checkpoints_bytes: int
    written_bytes: int  # in a step, with the share of the checkpoints that `--save-every` asks for
    tokens_per_second: float
    steps: int | None
    is_described: bool  # whether the machine is another than this one
    notes: list[str]

    @property
    def disk_bytes(self) -> int:
        return self.spill_bytes + self.output.export_bytes + self.checkpoints_bytes


def estimate_job(options: JobOptions, spec: JobSpec, cluster: ClusterSpec) -> Estimate:
    """Plans the job as `outgrow finetune` would on `cluster`, and adds up what it takes."""
    trainable, file_dtypes = spec.model(options)
    memory = cluster.memory

    def plan_within(machine_bytes: int, device_bytes: int | None) -> Plan:
        rank_bytes = replace(memory, machine_bytes=machine_bytes).rank_bytes
        settled = {"precision": cluster.precision, "memory": rank_bytes, "device_memory": device_bytes}
        machine = Machine(
            device=cluster.device,
            gpu=devices.is_gpu(cluster.device),
            process_bytes=cluster.process_bytes,
            available_bytes=device_bytes or rank_bytes,
            disk=cluster.disk,
            disk_free_bytes=1 << 62,  # The job's disks are judged below, with all that it writes.
            dp_size=cluster.ranks // options.tp,
            tp_size=options.tp,
        )
        settings = Options.parse(needs.prepare_options(options) | settled)
        return imagine(trainable.model, trainable.optimizer, settings, machine, file_dtypes)

    plan = plan_within(memory.machine_bytes, cluster.device_memory_bytes)
    work = spec.workload(options, plan)
    stored = make_plan(plan.inventory, plan.options, plan.machine, store_all=True) if plan.in_memory else plan
    frugal = job_plan(options, stored, work, options.micro_batch_size or 1, options.activations)
    needed = max(frugal.size.host.least_bytes, spec.process_peak_bytes)
    least = memory.quote(needed)
    least_device = needs.least_device_bytes(frugal)
    refusal: Exception | None = needs.budget_refusal(frugal, memory, needed, least)
    if refusal is not None:
        device_bytes = max(cluster.device_memory_bytes or 0, least_device) or None
        plan = plan_within(max(least, memory.machine_bytes), device_bytes)
    job = choose(options, plan, work, lambda: cluster.speeds)

    time = job.step_time(cluster.speeds)
    steps = needs.count_steps(options, spec.sequences)
    output = needs.output_of(options, trainable.model, job.plan, needs.export_dtype(options, spec.source_dtype))
    spill_bytes = memory.local_ranks * job.size.spill_bytes
    peak_bytes = memory.for_all(job.size.host.peak_bytes)
    asked_saves = needs.asked_saves(options, steps)
    saves = _timed_saves(steps, time) if options.save_every is None else asked_saves

    def disk_refusal(saves: float) -> Exception | None:
        written = output.export_bytes + output.checkpoints_bytes(options, saves)
        return needs.disk_refusal([(cluster.disk, spill_bytes), (options.out, written)], cluster.disk_space_bytes)

    notes = list(cluster.notes)
    refusal = refusal or disk_refusal(asked_saves)
    if refusal is None and disk_refusal(saves):
        notes.append("The disk lacks room for the checkpoints that a long run saves. --save-every 0 turns them off.")
    if lacks_memory := peak_bytes > cluster.safe_memory_bytes / needs.SAFE_SHARE:
        notes.append(f"This machine has only about {format_size(cluster.safe_memory_bytes)} to spare for that budget.")
    if not work.traced:
        notes.append("This model's code cannot run without its weights, so its activations are a rough guess.")
    saved_bytes = output.checkpoint_bytes / options.save_every if options.save_every else 0
    return Estimate(
        job=job,
        cluster=cluster,
        time=time,
        output=output,
        refusal=refusal,
        min_memory_bytes=least,
        min_device_memory_bytes=least_device,
        peak_memory_bytes=peak_bytes,
        spill_bytes=spill_bytes,
        checkpoints_bytes=output.checkpoints_bytes(options, saves),
        written_bytes=int(memory.local_ranks * time.disk.written + saved_bytes),
        tokens_per_second=options.batch_size * work.lengths.mean / time.seconds,
        steps=steps,
        is_described=cluster.is_described or lacks_memory,
        notes=notes,
    )


def _timed_saves(steps: int | None, time: StepTime) -> float:
    """A run saves by the clock, and one that has saved does so at its end too."""
    if steps is None:
        return math.inf
    intervals = steps * time.seconds / CHECKPOINT_SECONDS
    return math.ceil(intervals) if intervals >= 1 else 0


@dataclass(frozen=True, kw_only=True)
class Advice:
    flag: str
    tokens_per_second: float
    changes_result: bool


def advise(estimate: Estimate, estimate_with: Callable[[JobOptions], Estimate]) -> list[Advice]:
    """What makes the job fit, or else faster. Flags that leave the result alone come first, and then the fastest."""
    rate_now = 0 if estimate.refusal else estimate.tokens_per_second
    best: dict[str, Advice] = {}
    for name, value in _variants(estimate):
        try:
            other = estimate_with(replace(estimate.job.options, **{name: value}))
        except InputError:  # The flag does not go with the others, or with this model.
            continue
        # A larger value of one flag must be worth it over the smaller.
        rate_to_beat = best[name].tokens_per_second if name in best else rate_now
        if other.refusal is None and other.tokens_per_second >= _WORTH_SAYING * rate_to_beat:
            text = f"no {flag(name)}" if value is None else f"{flag(name)} {value}"
            if name == "reading":
                text = f"--seq-len {value.seq_len}"
            changes = name in _CHANGE_THE_RESULT
            best[name] = Advice(flag=text, tokens_per_second=other.tokens_per_second, changes_result=changes)
    return sorted(best.values(), key=lambda advice: (advice.changes_result, -advice.tokens_per_second))


def _variants(estimate: Estimate) -> Iterator[tuple[str, Any]]:
    """The changes that are worth a try: a field of the options, and its new value."""
    cluster = estimate.cluster
    options = estimate.job.options

    def larger(name: str, now: int, least: int, most: float) -> list[tuple[str, str]]:
        if not (estimate.refusal or estimate.job.size.evicts):
            return []
        sizes = {min(factor * max(now, least), most) for factor in (1, 2, 4)}
        return [(name, format_size(size)) for size in sorted(sizes) if size > now]

    if options.memory is not None or estimate.is_described:
        yield from larger("memory", cluster.memory.machine_bytes, estimate.min_memory_bytes, cluster.safe_memory_bytes)
    if options.device_memory is not None and cluster.device_memory_bytes is not None:
        # A GPU that the user has described is the one that they have.
        least = estimate.min_device_memory_bytes
        most = least if estimate.is_described else devices.interface_for(cluster.device).free_bytes()
        yield from larger("device_memory", cluster.device_memory_bytes, least, most)
    if options.micro_batch_size is not None:
        yield "micro_batch_size", None
    yield from ((name, "auto") for name in ("activations", "zero") if getattr(options, name) != "auto")
    if options.tp > 1:
        yield "tp", 1
    usual_ranks = len(devices.gpus()) if devices.is_gpu(cluster.device) else 1
    if not estimate.is_described and cluster.ranks != usual_ranks:
        yield "nproc", usual_ranks
    if options.save_every and estimate.refusal:
        yield from (("keep_checkpoints", 1), ("save_every", 0))
    # A described rate of matrix products is that of one precision.
    if not estimate.is_described or cluster.precision == "fp32":
        yield "precision", "bf16" if cluster.precision == "fp32" else "fp32"
    if options.state_bits == 32:
        yield "state_bits", 8
    if estimate.refusal is None:
        yield from (("batch_size", options.batch_size * factor) for factor in (2, 4))
    elif (half := estimate.job.work.lengths.longest // 2) > 1:
        yield "reading", replace(options.reading, seq_len=half)
    if options.lora is None:
        yield "lora", _LORA_RANK
