"""The answer of `outgrow plan`: the plan that a job would follow, and what that takes."""

import math
from dataclasses import dataclass, replace

from outgrow import devices
from outgrow.llm.forecast import needs
from outgrow.llm.forecast.choice import JobPlan, choose, job_plan
from outgrow.llm.forecast.costs import StepTime
from outgrow.llm.forecast.specs import ClusterSpec, JobSpec
from outgrow.llm.forecast.wear import Wear, count_saves
from outgrow.llm.models.trainable import prepare_options
from outgrow.llm.options import JobOptions
from outgrow.memory import format_size
from outgrow.planning.inputs import imagine
from outgrow.planning.options import Options
from outgrow.planning.planner import storing_all
from outgrow.planning.plans import Machine, Plan


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """What a job takes of one machine, and of one GPU. If a budget is too small: with the least that works."""

    job: JobPlan
    cluster: ClusterSpec
    time: StepTime
    output: needs.Output
    refusal: Exception | None
    lacks_disk: bool
    min_memory_bytes: int
    min_device_memory_bytes: int
    peak_memory_bytes: int
    spill_bytes: int
    checkpoints_bytes: int
    written_bytes: int  # in a step, with the share of the checkpoints that `--save-every` asks for
    run_written_bytes: int
    wear: Wear
    tokens_per_second: float
    run_seconds: float | None
    steps: int | None
    is_described: bool  # whether the machine is another than this one
    notes: list[str]

    @property
    def disk_bytes(self) -> int:
        return self.spill_bytes + self.output.export_bytes + self.checkpoints_bytes


def estimate_job(options: JobOptions, spec: JobSpec, cluster: ClusterSpec) -> Estimate:
    """Plans the job as `outgrow finetune` would on `cluster`, and adds up what it takes."""
    trainable, file_dtypes, file_codecs = spec.model(options)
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
        settings = Options.parse(prepare_options(options) | settled)
        return imagine(trainable.model, trainable.optimizer, settings, machine, file_dtypes, file_codecs)

    plan = plan_within(memory.machine_bytes, cluster.device_memory_bytes)
    work = spec.workload(options, plan)
    frugal = job_plan(options, storing_all(plan), work, options.micro_batch_size or 1, options.activations)
    needed = max(frugal.size.host.least_bytes, spec.process_peak_bytes)
    least = memory.quote(needed)
    least_device = needs.least_device_bytes(frugal)
    refusal: Exception | None = needs.budget_refusal(frugal, memory, needed, least)
    if refusal is not None:
        device_bytes = max(cluster.device_memory_bytes or 0, least_device) or None
        plan = plan_within(max(least, memory.machine_bytes), device_bytes)
    output = needs.output_of(options, trainable.model, plan, needs.export_dtype(options, spec.source_dtype))
    wear = needs.wear_of(options, memory, output, spec.sequences)
    job = choose(options, plan, work, lambda: cluster.speeds, wear)

    time = job.step_time(cluster.speeds)
    steps = wear.steps
    spill_bytes = memory.local_ranks * job.size.spill_bytes
    peak_bytes = memory.for_all(job.size.host.peak_bytes)
    asked_saves = count_saves(options, steps)
    saves = count_saves(options, steps, time)
    run_written_bytes = wear.run_bytes(job.size, time)

    def disk_refusal(saves: float) -> Exception | None:
        written = output.export_bytes + output.checkpoints_bytes(options, saves)
        return needs.disk_refusal([(cluster.disk, spill_bytes), (options.out, written)], cluster.disk_space_bytes)

    notes = [*wear.remarks(run_written_bytes), *cluster.notes]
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
        lacks_disk=disk_refusal(asked_saves) is not None,
        min_memory_bytes=least,
        min_device_memory_bytes=least_device,
        peak_memory_bytes=peak_bytes,
        spill_bytes=spill_bytes,
        checkpoints_bytes=output.checkpoints_bytes(options, saves),
        written_bytes=int(memory.local_ranks * time.disk.written + saved_bytes),
        run_written_bytes=run_written_bytes,
        wear=wear,
        tokens_per_second=options.batch_size * work.lengths.per_row * work.lengths.mean / time.seconds,
        run_seconds=_run_seconds(job, time, steps, spec.sequences),
        steps=steps,
        is_described=cluster.is_described or lacks_memory,
        notes=notes,
    )


def _run_seconds(job: JobPlan, time: StepTime, steps: int | None, sequences: int | None) -> float | None:
    if steps is None:
        return None
    # DPO first passes over its pairs once, for their reference.
    reference_steps = min(steps, (sequences or math.inf) / job.options.batch_size) * (job.work.lengths.per_row > 1)
    return steps * time.seconds + reference_steps * time.forward_seconds
