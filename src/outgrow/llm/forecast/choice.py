"""Chooses the micro-batch and the fate of activations. Pure: the job and the machine arrive as data."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from outgrow.llm.forecast.costs import Footprint, Passes, StepTime, footprint, step_time
from outgrow.llm.forecast.speeds import Speeds
from outgrow.llm.forecast.workload import Workload
from outgrow.llm.options import JobOptions
from outgrow.planning.options import Activations
from outgrow.planning.planner import make_plan
from outgrow.planning.plans import Plan

# From here on matrix products are at full speed, so a larger micro-batch pays only by the transfers that it saves.
_FULL_SPEED_TOKENS = 8192
_MOST_TOKENS = 65_536
# Forecasts this close are a tie, which goes to the way that writes least to disk. Recomputing must gain more.
_TIE = 1.03
_WORTH_RECOMPUTING = 1.1
_ROOM_TO_KEEP = 2


@dataclass(frozen=True, kw_only=True)
class JobPlan:
    """One rank's part of a fine-tune: the `plan` for `og.prepare`, how a step is run, and what that takes."""

    options: JobOptions
    plan: Plan
    work: Workload
    passes: Passes
    size: Footprint

    @property
    def activations(self) -> str:
        """What becomes of them. Under "auto" the store keeps them for as long as it can."""
        if self.passes.activations == "auto":
            return "spill" if self.size.evicts else "keep"
        return self.passes.activations

    def step_time(self, speeds: Speeds) -> StepTime:
        return step_time(self.plan, self.work, self.passes, self.size, speeds)


def job_plan(options: JobOptions, plan: Plan, work: Workload, rows: int, activations: Activations) -> JobPlan:
    """The job with micro-batches of `rows`, or of a rank's share of the step if that is less."""
    share = math.ceil(options.batch_size / plan.dp_size)
    rows = min(rows, share)
    # Unless the user has set the micro-batch, more sequences go into it when they are shorter.
    sequences = rows if options.micro_batch_size else int(rows * work.lengths.longest / work.lengths.mean)
    count = math.ceil(share / sequences)
    passes = Passes(rows=rows, count=count, tokens=share * work.lengths.mean, activations=activations)
    size = footprint(plan, work, passes)
    if plan.in_memory and not size.fits:
        # The planner does not know the activations, and they need the room that it gave to parameters for good.
        plan = make_plan(plan.inventory, plan.options, plan.machine, store_all=True)
        size = footprint(plan, work, passes)
    plan = replace(plan, activations=activations, options=replace(plan.options, activations=activations))
    return JobPlan(options=options, plan=plan, work=work, passes=passes, size=size)


def choose(
    options: JobOptions, plan: Plan, work: Workload, speeds: Callable[[], Speeds], rows: int | None = None
) -> JobPlan:
    """The fastest way that fits, with micro-batches of `rows` if those fit. If none fits, the one that needs least.

    `speeds` is called only where there is something to weigh.
    """
    ways: tuple[Activations, ...] = ("auto", "recompute") if options.activations == "auto" else (options.activations,)
    rounds = [[options.micro_batch_size]] if options.micro_batch_size else [_equal_sizes(options, plan, work)]
    if rows and not options.micro_batch_size:
        rounds.insert(0, [rows])
    for sizes in rounds:
        # From stage 2 on, every pass is a round of transfers.
        ample = [size for size in sizes if plan.zero >= 2 or size * work.lengths.longest <= _FULL_SPEED_TOKENS]
        plain = job_plan(options, plan, work, max(ample, default=sizes[0]), ways[0])
        if plain.size.fits and not plain.size.evicts:
            return _kept_if_safe(plain)
        jobs = [job_plan(options, plan, work, size, way) for way in ways for size in sizes]
        if fitting := [job for job in jobs if job.size.fits]:
            return fitting[0] if len(fitting) == 1 else _fastest(fitting, speeds())
    return jobs[0]


def _equal_sizes(options: JobOptions, plan: Plan, work: Workload) -> list[int]:
    """For each number of micro-batches, the fewest rows that make do with it. The smallest comes first."""
    share = math.ceil(options.batch_size / plan.dp_size)
    most_rows = max(1, min(share, _MOST_TOKENS // work.lengths.longest))
    counts = {math.ceil(share / rows) for rows in range(1, most_rows + 1)}
    return sorted({math.ceil(share / count) for count in counts})


def _kept_if_safe(job: JobPlan) -> JobPlan:
    """Activations that bypass the store cost no copy, but nothing can make room for more of them than were planned."""
    spare_bytes = (job.size.device or job.size.host).cache_bytes - job.size.held.model
    if job.passes.activations == "auto" and job.work.traced and spare_bytes > _ROOM_TO_KEEP * job.size.saved_bytes:
        kept = job_plan(job.options, job.plan, job.work, job.passes.rows, "keep")
        return kept if kept.size.fits else job
    return job


def _fastest(jobs: list[JobPlan], speeds: Speeds) -> JobPlan:
    forecasts = []
    for job in jobs:
        time = job.step_time(speeds)
        handicap = _WORTH_RECOMPUTING if job.passes.activations == "recompute" else 1
        forecasts.append((time.disk.written, handicap * time.seconds, job))
    shortest = min(seconds for _, seconds, _ in forecasts)
    tied = [forecast for forecast in forecasts if forecast[1] <= _TIE * shortest]
    return min(tied, key=lambda forecast: forecast[:2])[2]
