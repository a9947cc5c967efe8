"""The answer of `outgrow plan`: the plan that a job would follow, and what that means for a machine."""

import math
from dataclasses import dataclass, replace

from outgrow.llm.forecast import needs
from outgrow.llm.forecast.choice import JobPlan, choose, planned
from outgrow.llm.forecast.pace import Pace
from outgrow.llm.forecast.site import Site, Sites
from outgrow.llm.forecast.subject import Subject
from outgrow.llm.forecast.workload import Lengths, read_workload
from outgrow.llm.options import Options
from outgrow.llm.run.checkpoints import INTERVAL_SECONDS
from outgrow.memory import format_size
from outgrow.planning import options as training
from outgrow.planning.inputs import imagine
from outgrow.planning.plans import Machine


@dataclass(frozen=True, kw_only=True)
class Outlook:
    """Bytes are for one machine, and those of a GPU for one rank.

    Where a budget is too small, the figures are those of the least that works.
    """

    job: JobPlan
    site: Site
    pace: Pace
    parameters: int
    trained_parameters: int
    refusal: str | None
    min_memory_bytes: int
    min_device_memory_bytes: int
    export_bytes: int
    checkpoints_bytes: int
    written_bytes: int
    """In a step, with the share of the checkpoints that `--save-every` asks for."""
    steps: int | None
    notes: tuple[str, ...]

    @property
    def peak_memory_bytes(self) -> int:
        return self.site.memory.for_all(self.job.size.host.peak_bytes)

    @property
    def spill_bytes(self) -> int:
        return self.site.memory.local_ranks * self.job.size.spill_bytes

    @property
    def disk_bytes(self) -> int:
        return self.spill_bytes + self.export_bytes + self.checkpoints_bytes

    @property
    def tokens_per_second(self) -> float:
        return self.job.options.batch_size * self.job.work.lengths.mean / self.pace.seconds


def look_ahead(options: Options, subject: Subject, sites: Sites) -> Outlook:
    built = subject.built(options)
    site = sites.site(options, built.process_bytes)
    trainee, memory, limit = built.trainee, site.memory, options.reading.seq_len or math.inf
    lengths = Lengths(longest=int(min(subject.lengths.longest, limit)), mean=min(subject.lengths.mean, limit))

    def plan(rank_bytes: int, device_bytes: int | None) -> JobPlan:
        zero = options.zero if options.zero == "auto" else int(options.zero)
        settings = training.Options(
            precision=site.precision,
            activations=options.activations,
            zero=zero,
            tensor_parallel="auto" if options.tp > 1 else None,
            memory=rank_bytes,
            device_memory=device_bytes,
        )
        machine = Machine(
            device=site.device,
            gpu=site.device.type != "cpu",
            process_bytes=site.process_bytes,
            available_bytes=device_bytes or rank_bytes,
            disk=site.disk,
            disk_free_bytes=1 << 62,  # The job's disks are judged below, with all that it writes.
            dp_size=site.ranks // options.tp,
            tp_size=options.tp,
        )
        model = imagine(trainee.model, trainee.optimizer, settings, machine, built.file_dtypes)
        work = read_workload(trainee.model, model, lengths, tp_size=options.tp, chunked=trainee.loss.chunked)
        return choose(options, model, work, lambda: site.speeds)

    job = plan(memory.rank_bytes, site.device_memory_bytes)
    frugal = planned(options, job.model, job.work, options.micro_batch_size or 1, options.activations)
    needed = max(frugal.size.host.least_bytes, built.process_peak_bytes)
    least, least_device = memory.quote(needed), needs.least_device_bytes(frugal)
    refusal: Exception | None = needs.device_refusal(frugal)
    if needed > memory.rank_bytes:
        refusal = needs.memory_refusal(frugal, memory, least)
    if refusal is not None:
        enough = replace(memory, machine_bytes=max(least, memory.machine_bytes))
        job = plan(
            enough.rank_bytes, None if site.device.type == "cpu" else max(site.device_memory_bytes or 0, least_device)
        )

    pace, steps = job.pace(site.speeds), needs.count_steps(options, subject.sequences)
    output = needs.output_of(options, trainee.model, job.model, needs.export_dtype(options, built.source_dtype))
    asked, notes = needs.asked_saves(options, steps), list(site.notes)
    saves = _timed_saves(steps, pace) if options.save_every is None else asked

    def disk_refusal(saves: float) -> Exception | None:
        written = output.export_bytes + output.checkpoints_bytes(options, saves)
        spilled = memory.local_ranks * job.size.spill_bytes
        return needs.disk_refusal([(site.disk, spilled), (options.out, written)], site.disk_space_bytes)

    refusal = refusal or disk_refusal(asked)
    if refusal is None and disk_refusal(saves):
        notes.append("The disk lacks room for the checkpoints that a long run saves. --save-every 0 turns them off.")
    if memory.for_all(job.size.host.peak_bytes) > site.free_memory_bytes / needs.SAFE_SHARE:
        notes.append(f"This machine has only about {format_size(site.free_memory_bytes)} to spare for that budget.")
        site = replace(site, estimate=True)
    saved = output.checkpoint_bytes / options.save_every if options.save_every else 0
    return Outlook(
        job=job,
        site=site,
        pace=pace,
        parameters=sum(p.numel() for p in trainee.model.parameters()),
        trained_parameters=sum(p.numel() for p in trainee.model.parameters() if p.requires_grad),
        refusal=None if refusal is None else str(refusal),
        min_memory_bytes=least,
        min_device_memory_bytes=least_device,
        export_bytes=output.export_bytes,
        checkpoints_bytes=output.checkpoints_bytes(options, saves),
        written_bytes=int(memory.local_ranks * pace.disk.written + saved),
        steps=steps,
        notes=tuple(notes),
    )


def _timed_saves(steps: int | None, pace: Pace) -> float:
    """A run saves by the clock, and one that has saved does so at its end too."""
    if steps is None:
        return math.inf
    intervals = steps * pace.seconds / INTERVAL_SECONDS
    return math.ceil(intervals) if intervals >= 1 else 0
