"""`optimizer.accumulate`: the gradients of several micro-batches, for which a model that spills is streamed once.

The micro-batches go through the model in *waves*, as many in each as memory has room for while they wait between
blocks. Within a wave they take turns (`activations/turns.py`), and one backward pass serves all. A *hazard* is a reason
why turns would give other numbers (`activations/hazards.py`). A model with one, or a model that fits, runs them in the
*plain order*: forward and backward for one micro-batch after another.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor, nn

from outgrow import _torch
from outgrow.activations.hazards import ModelSnapshot, standing_hazard
from outgrow.activations.streams import RandomStreams
from outgrow.activations.turns import BlockRoute, Wave, node_numbers
from outgrow.errors import InputError, OutgrowError
from outgrow.memory import Store
from outgrow.parallel import ParallelState
from outgrow.params import new_key
from outgrow.planning.plans import Plan
from outgrow.planning.turns import SAVED_PER_BLOCK, TurnLimits, rows_bytes, turn_bytes, turn_limits, wave_input_bytes

Backward = Callable[[Tensor, float | None], None]
# A hazard can be a cache that is filled once, so turns get another try before the plain order stays.
_MOST_FAILED_CALLS = 2


class Accumulator:
    """Runs `accumulate` for one prepared optimizer, and remembers whether turns have worked."""

    def __init__(self, store: Store, plan: Plan, parallel: ParallelState | None) -> None:
        self.store = store
        self.plan = plan
        self.key = new_key()
        self.failed_calls = 0
        self.has_taken_turns = False
        self._parallel = parallel
        self._warned = False
        # Where forward makes collectives, the ranks must form the same waves.
        self.in_step = parallel is not None and (parallel.tp.size > 1 or plan.zero == 3)

    def accumulate(
        self,
        model: nn.Module,
        backward: Backward,
        loss_fn: Callable[[Any], Tensor],
        batches: Iterable[Any],
        weights: Iterable[float | Tensor] | None,
    ) -> list[float]:
        batches = list(batches)
        checked: Sequence[float | None] = [None] * len(batches) if weights is None else _checked(weights, len(batches))
        call = _AccumulateCall(self, model, backward, loss_fn, batches, checked)
        return [float(loss) for loss in call.run()]

    def gather(self, value: Any) -> list[Any]:
        """The values of the ranks that must keep in step, or this one's alone."""
        if self._parallel is None or not self.in_step:
            return [value]
        return self._parallel.group.gather(value, tag="optimizer.accumulate()")

    def warn(self, hazard: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"optimizer.accumulate() runs the batches one after another, and streams the model for each: {hazard}.",
                stacklevel=6,
            )


def _checked(weights: Iterable[float | Tensor], count: int) -> list[float]:
    values = [float(weight) for weight in weights]
    if len(values) != count:
        raise InputError(f"optimizer.accumulate(): got {count} batches and {len(values)} weights. Pass one for each.")
    for weight in values:
        if not 0 <= weight < math.inf:
            raise InputError(f"optimizer.accumulate(): got the weight {weight}. Pass finite numbers, 0 or more.")
    return values


class _AccumulateCall:
    """One call of `accumulate`. `losses` grows as its micro-batches are done."""

    def __init__(
        self,
        owner: Accumulator,
        model: nn.Module,
        backward: Backward,
        loss_fn: Callable[[Any], Tensor],
        batches: Sequence[Any],
        weights: Sequence[float | None],
    ) -> None:
        self._owner = owner
        self._model = model
        self._backward = backward
        self._loss_fn = loss_fn
        self._batches = batches
        self._weights = weights
        self._losses: list[Tensor] = []
        self._dropped_nodes = range(0)  # the autograd nodes of a wave that was given up

    def run(self) -> list[Tensor]:
        """Runs every micro-batch, in waves where it can. Returns their losses."""
        limits, alone = self._agree()
        if len(self._batches) < 2:  # one batch draws what it would in the plain order
            for number in range(len(self._batches)):
                self._finish([self._loss_of(number)])
            return self._losses
        self._streams = RandomStreams(self._model, self._owner.store.device)
        plan = self._owner.plan
        route = None
        if limits is not None:
            route = BlockRoute(self._model, limits.cache_bytes, turn_bytes(self._model, plan), plan.kept_blocks)
        while (first := len(self._losses)) < len(self._batches):
            end = next((number for number in alone if number >= first), len(self._batches))
            if route is None or limits is None or end - first < 2:
                self._run_alone(first)
            elif (hazard := self._run_wave(route, limits, range(first, end))) is not None:
                route = None
                self._owner.failed_calls += 1
                if self._owner.failed_calls == _MOST_FAILED_CALLS:
                    self._owner.warn(hazard)
        self._streams.finish()
        return self._losses

    def _agree(self) -> tuple[TurnLimits | None, list[int]]:
        """The limits of a wave, or None for the plain order; and the batches that go alone, for having no weight."""
        owner = self._owner
        limits = turn_limits(owner.plan)
        hazard = standing_hazard(self._model) if limits.streams and len(self._batches) > 1 else None
        weightless = [number for number, weight in enumerate(self._weights) if weight == 0]
        reports = owner.gather([len(self._batches), astuple(limits), hazard, weightless])
        counts, all_limits, hazards, all_weightless = zip(*reports, strict=True)
        if len(set(counts)) > 1:
            raise InputError(
                f"optimizer.accumulate(): the ranks have {list(counts)} batches, and with ZeRO stage 3 or tensor "
                "parallelism they need the same number. Fill up with any batch, and give that a weight of 0."
            )
        streams, cache_bytes, wave_bytes = zip(*all_limits, strict=True)
        if hazard := next(filter(None, hazards), None):
            owner.warn(hazard)
        if hazard or not any(streams) or owner.failed_calls >= _MOST_FAILED_CALLS:
            return None, []
        return TurnLimits(True, min(cache_bytes), min(wave_bytes)), sorted(set().union(*all_weightless))

    def _loss_of(self, number: int) -> Tensor:
        loss = self._loss_fn(self._batches[number])
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise InputError(f"optimizer.accumulate(): the loss function returned {got}. Return the loss, a scalar.")
        return loss

    def _run_alone(self, number: int) -> None:
        with self._streams.start(number).active():
            loss = self._loss_of(number)
        dropped = self._dropped_nodes
        if dropped and any(node in dropped for node in node_numbers(loss, dropped.start)):
            raise OutgrowError(
                "optimizer.accumulate(): the loss depends on tensors that other batches left outside the model, as in "
                "a global list. Return them from the model, or call optimizer.backward() for each batch instead."
            )
        self._finish([loss])

    def _run_wave(self, route: BlockRoute, limits: TurnLimits, numbers: range) -> str | None:
        """Does as many of `numbers` as fit. Or it leaves all as it was, and says why turns will not do."""
        owner = self._owner
        snapshot = ModelSnapshot(self._model)
        random_states = self._streams.read()
        first_node = _torch.sequence_nr()
        most_bytes = rows_bytes(owner.plan, limits)
        wave = Wave(route, owner.store, most_bytes, snapshot.note_call, snapshot.check_attributes, owner.gather)
        with route.marking_weights():
            try:
                self._fill(wave, limits, numbers)
                wave.run()
                if snapshot.hazard is None and wave.mixes_graphs():
                    snapshot.hazard = "a loss depends on a tensor of another batch"
                losses = [batch.loss for batch in wave.batches if batch.loss is not None]
            except Exception as error:
                # Any other error may be one of the order. If not, the plain order raises it again.
                if owner.in_step or isinstance(error, OutgrowError | MemoryError | torch.OutOfMemoryError):
                    wave.abort()
                    snapshot.restore()
                    raise
                snapshot.hazard = f"in turns the loss function raised {error!r}"
            finally:
                wave.abort()
            snapshot.check_all()
            hazard = next(filter(None, owner.gather(snapshot.hazard or standing_hazard(self._model))), None)
            if hazard is None:
                del snapshot
                owner.failed_calls = 0
                self._finish(losses)
                return None
        snapshot.restore()
        self._streams.write(random_states)
        self._dropped_nodes = range(first_node, _torch.sequence_nr())
        return str(hazard)

    def _fill(self, wave: Wave, limits: TurnLimits, numbers: range) -> None:
        """Starts micro-batches for as long as another like the largest would have room to wait."""
        owner = self._owner
        route = wave.route
        asked = owner.plan.options.activations
        kept_factor = SAVED_PER_BLOCK * max(1, len(route.blocks))
        most_bytes = wave_input_bytes(owner.plan, limits, blocks=len(route.blocks), splits_blocks=route.splits_blocks)
        sizes: list[int] = []
        for number in numbers:
            if sum(sizes) + max(sizes, default=0) > most_bytes:
                break
            batch = wave.add(functools.partial(self._loss_of, number), self._streams.start(number))
            sizes.append(max(owner.gather(batch.waiting_bytes)))
        has_room = not any(owner.gather(owner.store.spills)) and kept_factor * sum(sizes) <= limits.wave_bytes
        wave.recomputes = asked == "recompute" or (asked == "auto" and not has_room)
        for budget in owner.store.budgets:
            budget.expect(owner.key, (sum(sizes), max(sizes)))
        if not owner.has_taken_turns:  # or the store would expect the order of the last plain call
            owner.has_taken_turns = True
            owner.store.begin(None)
        # The first wave after a step also does the deferred updates, so its order is a different one.
        owner.store.begin((owner.key, numbers.start == 0))

    def _finish(self, losses: Sequence[Tensor]) -> None:
        """One backward pass for the next micro-batches."""
        first = len(self._losses)
        weights = self._weights[first : first + len(losses)]
        if len(losses) == 1:
            self._backward(losses[0], weights[0])
        else:
            total = math.fsum(weight for weight in weights if weight is not None)
            shares = [1.0 if weight is None else weight / total for weight in weights]
            wide = [loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32)) for loss in losses]
            terms = [loss * share for loss, share in zip(wide, shares, strict=True)]
            self._backward(functools.reduce(torch.add, terms), total or None)
        self._losses += [loss.detach() for loss in losses]
