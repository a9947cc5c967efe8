"""Returns a run to its last finished step after an error, so that it can try again or at least save.

Until its update, a step changes only gradients, random generators and buffers, and those are put back. Updates that
the step before had deferred belong to that one, whenever they run. An update that breaks off cannot be undone: the
state is then *torn*, and is neither used nor saved.

A rank that fails leaves the others waiting in some collective. It answers them with a call of its own, which makes
theirs raise, until all have arrived here. That needs every collective to span all ranks, so it cannot be done on a
mesh that is both data-parallel and tensor-parallel.
"""

import traceback
from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

import torch

import outgrow as og
from outgrow.checkpoint.randomness import random_state, set_random_state
from outgrow.comm.world import world
from outgrow.engine import engine_of
from outgrow.errors import BudgetError
from outgrow.llm.data.files import Notify
from outgrow.llm.run.job import PreparedJob

T = TypeVar("T")
# On a GPU the ceiling also binds PyTorch's allocator, which may be the first to meet it.
_AT_THE_CEILING = (BudgetError, torch.OutOfMemoryError)


class Recovery:
    """Runs each piece of a job's work. Every rank has one, and makes the same calls."""

    def __init__(self, job: PreparedJob, notify: Notify) -> None:
        engine = engine_of(job.model)
        assert engine is not None
        self._job = job
        self._notify = notify
        self._store = engine.store
        self._buffer_names = dict(job.model.named_buffers()).keys() & job.model.state_dict(keep_vars=True).keys()
        self._retry_next = False
        self._retrying = False
        self.is_whole = True
        """Whether the model and the optimizer are, on every rank, those of the last finished step."""

    def run(self, work: Callable[[], T]) -> T:
        """The result of `work`, which gets a second try with nothing cached if it meets the memory ceiling."""
        job = self._job
        random = random_state()
        buffers = {name: job.model.get_buffer(name).clone() for name in self._buffer_names}
        finished_steps = job.optimizer.finished_steps
        while True:
            self._retrying, self._retry_next = self._retry_next, False
            try:
                with self._store.without_cache() if self._retrying else nullcontext():
                    return work()
            except Exception as error:
                self.is_whole = False
                traceback.clear_frames(error.__traceback__)  # They hold the failed pass's activations.
                if not self._meet(error):
                    raise
                job.optimizer.abandon_step()
                set_random_state(random)
                for name, values in buffers.items():
                    job.model.get_buffer(name).copy_(values)
                is_whole = not job.optimizer.torn and job.optimizer.finished_steps == finished_steps
                self.is_whole = all(job.group.gather(is_whole))
                self.judge(error)

    def judge(self, error: Exception | None) -> None:
        """Raises the ranks' errors as one, unless they only met the ceiling: the next work then gets no cache."""
        group = self._job.group
        is_own = error is not None and (group.all_know(error) or not isinstance(error, og.RankError))
        kinds = group.gather(isinstance(error, _AT_THE_CEILING) if is_own else None)
        if any(kinds) and False not in kinds and self.is_whole and not self._retrying:
            self._notify("The run met its memory ceiling, and tries with less cached.")
            self._retry_next = True
            return
        with group.together():
            if error is not None and is_own:
                raise error
        if error is not None:  # No rank failed by itself: they really did call different collectives.
            raise error

    def _meet(self, error: Exception) -> bool:
        """Waits until every rank has left the failed work. False if they cannot meet."""
        group, mesh = self._job.group, self._job.mesh
        if group.size == 1 or group.all_know(error):
            return True
        if min(mesh.size("dp"), mesh.size("tp")) > 1:
            return False
        while world().transports.failure is None:
            try:
                group.gather(None, tag="giving up a step")
            except og.RankError:
                continue
            return True
        return False
