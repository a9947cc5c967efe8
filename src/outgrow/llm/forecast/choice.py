"""Chooses the micro-batch and the fate of activations. Pure: the job and the machine arrive as data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from outgrow.llm.forecast.footprint import Footprint, Passes, footprint
from outgrow.llm.forecast.pace import Pace, pace
from outgrow.llm.forecast.speeds import Speeds
from outgrow.llm.forecast.workload import Workload
from outgrow.llm.options import Options
from outgrow.planning.options import Activations
from outgrow.planning.plans import Plan

# From here on matrix products are at full speed, so a larger micro-batch pays only by the transfers that it saves.
_FULL_SPEED_TOKENS, _MOST_TOKENS = 8192, 65_536
# Forecasts this close are a tie, which goes to the way that writes least to disk. Recomputing must gain more.
_TIE = 1.03
_WORTH_RECOMPUTING = 1.1
_ROOM_TO_KEEP = 2


@dataclass(frozen=True, kw_only=True)
class JobPlan:
    """One rank's part of a fine-tune: what lives where, how a step is run, and what that takes."""

    options: Options
    model: Plan
    work: Workload
    passes: Passes

    @property
    def plan(self) -> Plan:
        return self.model

    @cached_property
    def size(self) -> Footprint:
        return footprint(self.model, self.work, self.passes)

    @property
    def activations(self) -> str:
        """What becomes of them. Under "auto" the store keeps them for as long as it can."""
        if self.passes.activations == "auto":
            return "spill" if self.size.evicts else "keep"
        return self.passes.activations

    def pace(self, speeds: Speeds) -> Pace:
        return pace(self.model, self.work, self.passes, self.size, speeds, self.options.tp)


def planned(options: Options, model: Plan, work: Workload, rows: int, activations: Activations) -> JobPlan:
    """With micro-batches of `rows`, or of a rank's share of the step if that is less."""
    share, lengths = _share(options, model), work.lengths
    rows = min(rows, share)
    # Unless the user has set the micro-batch, more sequences go into it when they are shorter.
    each = rows if options.micro_batch_size else int(rows * lengths.longest / lengths.mean)
    passes = Passes(rows=rows, count=-(-share // each), tokens=share * lengths.mean, activations=activations)
    return JobPlan(options=options, model=model, work=work, passes=passes)


def choose(
    options: Options, model: Plan, work: Workload, speeds: Callable[[], Speeds], rows: int | None = None
) -> JobPlan:
    """The fastest way that fits, with micro-batches of `rows` if those fit. If none fits, the one that needs least.

    `speeds` is called only where there is something to weigh.
    """
    ways: tuple[Activations, ...] = ("auto", "recompute") if options.activations == "auto" else (options.activations,)
    sizes = [options.micro_batch_size] if options.micro_batch_size else _equal_sizes(_share(options, model), work)
    wished, longest = [rows] if rows and not options.micro_batch_size else [], work.lengths.longest
    for candidates in (wished, sizes):
        plans = [planned(options, model, work, size, way) for way in ways for size in candidates]
        if fitting := [plan for plan in plans if plan.size.fits]:
            # From stage 2 on, every pass is a round of transfers.
            ample = [size for size in candidates if model.zero >= 2 or size * longest <= _FULL_SPEED_TOKENS]
            plain = plans[max(len(ample), 1) - 1]
            if plain.size.fits and not plain.size.evicts:
                return _kept_if_safe(plain)
            return fitting[0] if len(fitting) == 1 else _fastest(fitting, speeds())
    return plans[0]


def _kept_if_safe(plan: JobPlan) -> JobPlan:
    """Activations that bypass the store cost no copy, but nothing can make room for more of them than were planned."""
    size = plan.size
    spare = (size.device or size.host).cache_bytes - size.held.model
    if plan.passes.activations == "auto" and plan.work.familiar and spare > _ROOM_TO_KEEP * size.saved_bytes:
        return replace(plan, passes=replace(plan.passes, activations="keep"))
    return plan


def _fastest(plans: list[JobPlan], speeds: Speeds) -> JobPlan:
    paces = [plan.pace(speeds) for plan in plans]
    seconds = [
        own.seconds * (_WORTH_RECOMPUTING if plan.passes.activations == "recompute" else 1)
        for plan, own in zip(plans, paces, strict=True)
    ]
    tied = (index for index, own in enumerate(seconds) if own <= _TIE * min(seconds))
    return plans[min(tied, key=lambda index: (paces[index].disk.written, seconds[index]))]


def _share(options: Options, model: Plan) -> int:
    return -(-options.batch_size // model.dp_size)


def _equal_sizes(share: int, work: Workload) -> list[int]:
    """For each number of micro-batches, the fewest rows that make do with it. The smallest comes first."""
    most = max(1, min(share, _MOST_TOKENS // work.lengths.longest))
    return sorted({-(-share // -(-share // rows)) for rows in range(1, most + 1)})
