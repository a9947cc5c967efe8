"""How many tokens packing spares a step, judged by some of the first steps' rows."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from outgrow.integrations.causal_loss import CausalLoss
from outgrow.integrations.packing import TENSOR_PARALLEL
from outgrow.llm.data.batches import BatchOrder, packed_length
from outgrow.llm.data.tokenising import shared_length
from outgrow.llm.options import JobOptions

_MOST_ROWS = 256
_MOST_TOKENS = 1 << 18


@dataclass(frozen=True, kw_only=True)
class Sharing:
    """What rows have in common, in tokens. The defaults are those of rows that share nothing."""

    obstacle: str | None = None
    """Why the rows of a step are padded instead of packed, if they are."""
    within_row: float = 0
    """What the sequences of a pair share, on average."""
    between_rows: float = 0
    """What a row spares a micro-batch, on average, unless it is the first there."""
    by_all: int = 0
    """The prefix of every sequence."""

    def describe(self, computed_share: float) -> str:
        if self.obstacle:
            return f"padded, with no prefix shared, since {self.obstacle}"
        spared = 1 - computed_share
        return f"packed; shared prefixes spare {spared:.0%} of the tokens" if spared >= 0.01 else "packed"


def measure_sharing(
    options: JobOptions, loss: CausalLoss, count: int, row_at: Callable[[int], Sequence[Sequence[int]]], *, trains: bool
) -> Sharing:
    """For data of `count` rows, whose sequences `row_at` gives. `trains` is the model's mode in a step."""
    if obstacle := TENSOR_PARALLEL if options.tp > 1 else loss.obstacle_to_packing(training=trains):
        return Sharing(obstacle=obstacle)
    order = BatchOrder(count=count, batch_size=options.batch_size, seed=options.seed if options.shuffle else None)
    steps = list(_sample(order, row_at))
    rows = [row for step in steps for row in step]
    if not rows:
        return Sharing()
    apart = sum(map(packed_length, rows))
    together = sum(packed_length(list(itertools.chain(*step))) for step in steps)
    sequences = list(itertools.chain(*rows))
    return Sharing(
        within_row=fmean(sum(map(len, row)) for row in rows) - apart / len(rows),
        between_rows=(apart - together) / max(len(rows) - len(steps), 1),
        by_all=shared_length(min(sequences), max(sequences)) if len(rows) > 1 else 0,  # type: ignore[type-var]
    )


def _sample(
    order: BatchOrder, row_at: Callable[[int], Sequence[Sequence[int]]]
) -> Iterator[list[Sequence[Sequence[int]]]]:
    """The rows of steps that are spread over the first epoch. Of a large step, only the first."""
    steps = min(order.steps_per_epoch, max(1, _MOST_ROWS // order.batch_size))
    for index in range(steps):
        step = index * order.steps_per_epoch // steps
        rows: list[Sequence[Sequence[int]]] = []
        tokens = 0
        for number in order.batch_after(step * order.batch_size)[:_MOST_ROWS]:
            rows.append(row_at(number))
            tokens += sum(map(len, rows[-1]))
            if len(rows) > 1 and tokens > _MOST_TOKENS // steps:
                break
        yield rows
