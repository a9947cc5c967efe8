"""Chooses how a step is run. Pure: the job and the machine arrive as data.

A way to run it has a size of micro-batch, a route on which the micro-batches take turns, and a number of blocks that
are recomputed. The store keeps what the other blocks save, and spills what it must. Of the ways that fit, the choice
is the fastest that keeps to `--disk-writes`, or else the one that writes least.
"""

import bisect
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from outgrow.llm.forecast.costs import Footprint, Passes, StepTime, fitting_turns, footprint, step_time
from outgrow.llm.forecast.speeds import Speeds
from outgrow.llm.forecast.wear import Wear
from outgrow.llm.forecast.workload import Workload
from outgrow.llm.options import JobOptions
from outgrow.planning.options import Activations
from outgrow.planning.planner import storing_all
from outgrow.planning.plans import Plan, Turns

# From here on matrix products are at full speed, so a larger micro-batch pays only by the transfers that it saves.
_FULL_SPEED_TOKENS = 8192
_MOST_TOKENS = 65_536
# Forecasts this close are a tie, which goes to the way that writes least to disk.
_TIE = 1.03
# Writes this close are a tie too, which goes to the faster way.
_WRITES_TIE = 1.01
_ROOM_TO_KEEP = 2
_MOSTLY_CACHED = 0.5


@dataclass(frozen=True, kw_only=True)
class JobPlan:
    """One rank's part of a fine-tune: the `plan` for `og.prepare`, how a step is run, and what that takes."""

    options: JobOptions
    plan: Plan
    work: Workload
    passes: Passes
    size: Footprint
    remarks: Sequence[str] = ()  # for the user, as the run starts

    @property
    def activations(self) -> str:
        """What becomes of them. Under "auto" the store keeps them for as long as it can."""
        if self.passes.activations == "auto":
            return "spill" if self.size.evicts else "keep"
        return self.passes.activations

    @property
    def recomputed_blocks(self) -> int:
        return self.passes.recomputed_blocks(self.work)

    def step_time(self, speeds: Speeds) -> StepTime:
        return step_time(self.plan, self.work, self.passes, self.size, speeds)


def job_plan(options: JobOptions, plan: Plan, work: Workload, rows: int, activations: Activations) -> JobPlan:
    """The job in the plain order, with micro-batches of `rows`, or of a rank's share of the step if that is less."""
    passes = _passes(options, plan, work, rows, activations)
    job = job_with(options, plan, work, passes)
    if plan.in_memory and not job.size.fits:
        # The planner does not know the activations, and they need the room that it gave to parameters for good.
        return job_with(options, storing_all(plan), work, passes)
    return job


def job_with(options: JobOptions, plan: Plan, work: Workload, passes: Passes) -> JobPlan:
    """The job that runs its steps as `passes` says."""
    if passes.activations == "keep" or not plan.totals.stored:
        work = work.whole()
    activations = passes.activations
    if activations == "auto" and passes.turns.input_bytes:
        activations = "spill"  # In turns, the library's "auto" would recompute.
    prepared = replace(
        plan,
        activations=activations,
        options=replace(plan.options, activations=activations),
        turns=passes.turns,
        kept_blocks=work.blocks[len(work.blocks) - passes.kept_blocks :],
    )
    return JobPlan(options=options, plan=prepared, work=work, passes=passes, size=footprint(plan, work, passes))


def _passes(options: JobOptions, plan: Plan, work: Workload, rows: int, activations: Activations) -> Passes:
    share = math.ceil(options.batch_size / plan.dp_size)
    rows = min(rows, share)
    sequences = rows
    if not options.micro_batch_size:  # More rows then go into a micro-batch when they are shorter, or share a prefix.
        rows = min(rows, work.lengths.room_for(share))
        sequences = work.lengths.rows_in(rows)
    count = math.ceil(share / sequences)
    return Passes(rows=rows, count=count, step_rows=share, activations=activations)


def choose(
    options: JobOptions,
    plan: Plan,
    work: Workload,
    speeds: Callable[[], Speeds],
    wear: Wear,
    *,
    rows: int | None = None,
    turns: Turns | None = None,
) -> JobPlan:
    """The best way that fits. If none fits, the one that needs least.

    A resumed run passes its `rows` and `turns`, on which its rounding depends, and keeps them if they fit.
    `speeds` is called only where there is something to weigh.
    """
    search = _Search(options, plan, work, speeds, wear)
    sizes = [options.micro_batch_size] if options.micro_batch_size else _equal_sizes(options, plan, work)
    job = None
    if rows and options.micro_batch_size in (None, rows):
        job = search.best([rows], turns) or search.best([rows], None)
    return job or search.best(sizes, None) or job_plan(options, plan, work, sizes[0], options.activations)


def _equal_sizes(options: JobOptions, plan: Plan, work: Workload) -> list[int]:
    """For each number of micro-batches, the fewest rows that make do with it. The smallest comes first."""
    share = math.ceil(options.batch_size / plan.dp_size)
    most_rows = max(1, min(share, _MOST_TOKENS // work.lengths.row_tokens))
    counts = {math.ceil(share / rows) for rows in range(1, most_rows + 1)}
    return sorted({math.ceil(share / count) for count in counts})


class _Forecast(NamedTuple):
    run_bytes: int
    seconds: float
    job: JobPlan


class _Search:
    """The ways to run one job, and their forecasts."""

    def __init__(
        self, options: JobOptions, plan: Plan, work: Workload, speeds: Callable[[], Speeds], wear: Wear
    ) -> None:
        self._options = options
        self._plan = plan
        self._stored = storing_all(plan)
        self._work = work
        self._speeds = speeds
        self._wear = wear

    def best(self, sizes: Sequence[int], turns: Turns | None) -> JobPlan | None:
        """Of the ways with micro-batches of one of `sizes`, and with `turns` if those are given. None if none fits."""
        if (roomy := self._roomy(sizes, turns)) is not None:
            return roomy
        fitting = [job for size in sizes for job in self._ways(size, turns) if job.size.fits]
        if len(fitting) < 2:
            return next(iter(fitting), None)
        forecasts = [forecast for job in fitting for forecast in self._mixes(job)]
        allowed = [forecast for forecast in forecasts if forecast.run_bytes <= self._wear.aim_bytes]
        if allowed:
            shortest = min(forecast.seconds for forecast in allowed)
            forecasts = [forecast for forecast in allowed if forecast.seconds <= _TIE * shortest]
        fewest_bytes = min(forecast.run_bytes for forecast in forecasts)
        thrifty = [forecast for forecast in forecasts if forecast.run_bytes <= _WRITES_TIE * fewest_bytes]
        return min(thrifty, key=lambda forecast: forecast.seconds).job

    def _roomy(self, sizes: Sequence[int], turns: Turns | None) -> JobPlan | None:
        """The plain order with a large micro-batch, if nothing then has to leave the tier that computes."""
        options = self._options
        plan = self._plan
        # From stage 2 on, every pass is a round of transfers.
        ample = [size for size in sizes if plan.zero >= 2 or size * self._work.lengths.row_tokens <= _FULL_SPEED_TOKENS]
        job = job_plan(options, plan, self._work, max(ample, default=sizes[0]), options.activations)
        takes_turns = turns.input_bytes > 0 if turns else plan.zero == 3 and job.passes.count > 1
        if takes_turns or not job.size.fits or job.size.evicts:
            return None
        # Activations that bypass the store cost no copy, but nothing can make room for more of them than were planned.
        if options.activations == "auto" and job.work.traced:
            kept = job_plan(options, job.plan, self._work, job.passes.rows, "keep")
            spare_bytes = job.size.fastest.cache_bytes - job.size.held.model
            if kept.size.fits and spare_bytes > _ROOM_TO_KEEP * kept.size.saved_bytes:
                return kept
        return job

    def _ways(self, rows: int, turns: Turns | None) -> Iterator[JobPlan]:
        """With no block recomputed and with all, on each route. Of two that tie, the earlier is the better."""
        options = self._options
        fates: list[Activations] = [options.activations]
        if options.activations == "auto" and self._work.blocks:
            fates.append("recompute")
        for fate in fates:
            passes = _passes(options, self._plan, self._work, rows, fate)
            if self._plan.in_memory and turns in (None, Turns()):
                whole = job_with(options, self._plan, self._work, passes)
                if not whole.size.evicts:
                    yield whole
            if turns is not None:
                yield job_with(options, self._stored, self._work, replace(passes, turns=turns))
                continue
            plain = job_with(options, self._stored, self._work, passes)
            routes = fitting_turns(self._stored, plain.work, passes, plain.size)
            in_turns = [job_with(options, self._stored, self._work, replace(passes, turns=route)) for route in routes]
            yield from in_turns
            # One micro-batch at a time saves less at once. That is worth a pass for each only if most stays cached.
            is_cached = plain.size.fastest.cache_bytes > _MOSTLY_CACHED * plain.size.held.model
            if is_cached or not any(job.size.fits for job in in_turns):
                yield plain

    def _mixes(self, job: JobPlan) -> Iterator[_Forecast]:
        """The job itself. If it recomputes by choice, also with as many blocks kept as RAM, or the wear, allows."""
        yield (plain := self._forecast(job))
        if job.passes.activations == self._options.activations:
            return
        plan = self._plan if job.plan.in_memory else self._stored

        def keeping(blocks: int) -> _Forecast:
            return self._forecast(job_with(self._options, plan, self._work, replace(job.passes, kept_blocks=blocks)))

        def is_beyond(most_bytes: int, blocks: int) -> bool:
            forecast = keeping(blocks)
            return forecast.run_bytes > most_bytes or (plan.in_memory and forecast.job.size.evicts)

        counts = range(1, len(self._work.blocks) + 1)
        for most_bytes in (plain.run_bytes, self._wear.aim_bytes):
            kept = bisect.bisect(counts, False, key=functools.partial(is_beyond, most_bytes))
            if 0 < kept < len(counts):  # Keeping all is a way of its own.
                yield keeping(kept)

    def _forecast(self, job: JobPlan) -> _Forecast:
        time = job.step_time(self._speeds())
        return _Forecast(self._wear.run_bytes(job.size, time), time.seconds, job)
