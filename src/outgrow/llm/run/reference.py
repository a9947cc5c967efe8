"""The pass before training, in which a task such as DPO notes what the untrained model makes of each row.

It stands in for a second, frozen model. It covers only the rows that the run will take, in the batches of the first
epoch, so a run that is made longer later adds the very numbers that it would have had from the start.
"""

import functools
import math
import time
from collections.abc import Iterator

import torch

from outgrow.llm.data.batches import BatchOrder
from outgrow.llm.data.files import Notify
from outgrow.llm.run.checkpoints import Position, Progress, Reference
from outgrow.llm.run.folder import Identity
from outgrow.llm.run.job import PreparedJob
from outgrow.llm.run.recovery import Recovery
from outgrow.llm.run.steps import compute_reference

_QUIET_SECONDS = 15


def reference_for(job: PreparedJob, identity: Identity, saved: Progress | None, notify: Notify) -> Reference:
    """The saved reference, with any rows added that it lacks. Call this before a checkpoint is loaded."""
    reference = {}
    for part in ("training", "held_out"):
        if saved and saved.reference and identity.has_data_of(saved.identity, part):
            reference[part] = saved.reference[part]
        else:
            reference[part] = torch.full((len(getattr(job.corpus, part)), job.task.reference_size), math.nan)
    if not job.task.reference_size:
        return reference

    recovery = Recovery(job, notify)
    spoke = -math.inf
    done = 0
    total = sum(len(numbers) for _, numbers in _missing(job, saved, reference))
    for part, numbers in _missing(job, saved, reference):
        if time.monotonic() > spoke + _QUIET_SECONDS:
            notify(f"Scoring the rows with the model as it is before training: {done:,} of {total:,}.")
            spoke = time.monotonic()
        work = functools.partial(compute_reference, job, getattr(job.corpus, part), numbers)
        reference[part][numbers] = recovery.run(work)
        done += len(numbers)
    return reference


def _missing(job: PreparedJob, saved: Progress | None, reference: Reference) -> Iterator[tuple[str, list[int]]]:
    """Batches of the rows that the run will need and that have no reference yet, each with its part of the data."""
    position = Position.of(job, saved)
    size = job.options.batch_size
    # If the newest checkpoint proves damaged, the run starts earlier, and takes those steps at today's batch size.
    needed = max(position.taken, position.done * size) + (position.steps - position.done) * size
    held_out = BatchOrder(count=len(job.corpus.held_out), batch_size=size, seed=None)
    for part, order, rows in (("training", position.order, needed), ("held_out", held_out, held_out.count)):
        is_missing = reference[part].isnan().any(dim=1).numpy()
        for taken in range(0, min(rows, order.count) if is_missing.any() else 0, size):
            if numbers := [number for number in order.batch_after(taken) if is_missing[number]]:
                yield part, numbers
