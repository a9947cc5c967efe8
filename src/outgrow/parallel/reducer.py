"""When gradients are added up over the data-parallel ranks, and what the step then sees.

From stage 2 each backward pass is a round. Below it there is one round a step, which runs inside the last backward
pass where that hides it. A round begins with a vote on its parameters, and a rank that has reached `step()` keeps
voting until no rank has anything left, so ranks may make different numbers of backward calls.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.utils.hooks import RemovableHandle

from outgrow.comm import Communicator, RankError
from outgrow.errors import InputError
from outgrow.memory import Store
from outgrow.parallel.layouts import copies_of, local_part, shaped_like
from outgrow.parallel.replicas import Replicas
from outgrow.parallel.rounds import Round, Unreduced
from outgrow.parallel.shared import Replicated, Sharded
from outgrow.params import Geometry, Gradient, Handle, Slabs, Stored, stored_gradient, whole_source
from outgrow.params.widened import Widened


@dataclass(eq=False)
class _Member:
    param: torch.Tensor
    name: str
    like: Slabs
    position: int
    weights: Weights
    hook: RemovableHandle
    gradient: Unreduced | None = None  # while `.grad` shows the average instead


class Weights(Protocol):
    """Of this rank's backward calls since the last step."""

    total_weight: float | None
    has_unweighted: bool

    @property
    def pass_counts(self) -> bool:
        """False in a pass of weight 0, which only keeps the ranks in step."""


def _divisor(ranks: list[tuple[float | None, bool]]) -> float:
    """What turns the sum into the average, given each rank's `total_weight` and `has_unweighted`."""
    totals = [total for total, _ in ranks if total is not None]
    if not totals:
        return len(ranks)
    if any(has_unweighted for _, has_unweighted in ranks):
        raise InputError("optimizer.backward(): pass weight= to all of a step's calls on all ranks, or to none.")
    return math.fsum(totals)


class Reducer:
    weights: Weights  # SHIM: pass it to `enrol` and `average_loss`

    def __init__(self, replicas: Replicas, everyone: Communicator, store: Store, stage: int) -> None:
        self._replicas, self._everyone, self._store, self._stage = replicas, everyone, store, stage
        self._members: dict[torch.Tensor, _Member] = {}
        self._order: list[_Member] = []
        self._arrivals: dict[int, None] = {}
        self._round: Round | None = None
        self._watched_task: int | None = None
        self._calls, self._expected_calls = 0, 0

    def enrol(self, named: Iterable[tuple[str, torch.Tensor]], weights: Weights | None = None) -> None:
        """Average these parameters' gradients, by `weights`. A parameter that is known already changes to those."""
        weights = weights or self.weights
        for name, param in named:
            if param in self._members:
                self._members[param].weights = weights
            elif param.is_floating_point() or param.is_complex():
                local = local_part(param)
                like = whole_source(local) or Stored(self._store, Geometry.of(local), local.dtype, "other")
                wanted = param.requires_grad
                hook = param.requires_grad_().register_post_accumulate_grad_hook(self._arrived)
                param.requires_grad_(wanted)
                member = self._members[param] = _Member(param, name, like, len(self._members), weights, hook)
                # Until a step has shown the order, gradients are expected from the last parameter to the first.
                self._order.insert(0, member)

    def close(self) -> None:
        """Take the hooks off the parameters, and drop their gradients, which mean nothing without the other ranks."""
        self.abandon_backward()
        for member in self._members.values():
            member.hook.remove()
            member.param.grad = None
        self._members.clear()
        self._order.clear()

    def watch_backward(self) -> None:
        """Called in backward, first from the model's outputs: the pass of a reentrant checkpoint ends too early."""
        if self._watched_task is None:
            self._watched_task = torch._C._current_graph_task_id()
            torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)

    def abandon_backward(self) -> None:
        """Ends a pass that raised. Its round is finished, since the other ranks may have gone through with theirs."""
        if self._watched_task is not None and torch._C._current_graph_task_id() == -1:
            self._end_backward()

    def _arrived(self, param: torch.Tensor) -> None:
        if (member := self._members.get(param)) is None:
            return
        self.watch_backward()
        gradient = self._unreduced(member, used=False)
        gradient.used |= member.weights.pass_counts
        self._arrivals[member.position] = None
        last = self._replicas.overlaps and self._calls + 1 == self._expected_calls
        if self._round is None and (self._stage >= 2 or last):
            self._round = self._vote([member.param.requires_grad for member in self._order])
        if self._round is not None:
            self._round.offer(gradient)

    def _end_backward(self) -> None:
        ended, self._round, self._watched_task = self._round, None, None
        self._calls += 1
        if ended is not None:
            ended.finish()

    def _unreduced(self, member: _Member, *, used: bool = True) -> Unreduced:
        """Makes `.grad` an `Unreduced`, whatever autograd or the user left there."""
        grad = member.param.grad
        if grad is not None and isinstance(source := whole_source(local_part(grad)), Unreduced):
            return source
        like = member.like.narrow if isinstance(member.like, Widened) else member.like
        split = like.split if isinstance(like, Sharded | Replicated) else None
        gradient = Unreduced(member.like, split, member.name)
        if grad is not None:
            gradient.used, gradient.local = used, stored_gradient(member.like, local_part(grad).detach())
        member.param.grad = shaped_like(member.param, Handle(gradient))
        return gradient

    def _vote(self, wanted: Sequence[bool]) -> Round | None:
        votes = torch.tensor([*wanted, False], dtype=torch.int32, device="cpu")
        self._replicas.communicator.all_reduce(votes, "max", tag="choosing gradients to add up")
        chosen = [self._unreduced(member) for member, vote in zip(self._order, votes.tolist(), strict=False) if vote]
        return Round(self._replicas, chosen) if chosen else None

    def _present(self, members: Iterable[_Member]) -> dict[_Member, Unreduced]:
        return {member: self._unreduced(member) for member in members if member.param.grad is not None}

    @torch.no_grad()
    def show_average(self, hyperparameters: str = "", parameters: Iterable[torch.Tensor] | None = None) -> None:
        """Completes the sums of `parameters` (default: all), and puts the average in `.grad` until `hide_average`."""
        members = list(self._members.values())
        if parameters is not None:
            members = [self._members[param] for param in parameters if param in self._members]
        all_weights = list(dict.fromkeys(member.weights for member in members))
        self.abandon_backward()
        self._replicas.drop_prefetched()
        present = self._present(members)
        while following := self._vote([m in present and present[m].local is not None for m in self._order]):
            following.finish()
        present = self._present(members)
        used = [member.position for member, gradient in present.items() if gradient.used]
        report = {
            "weights": [(weights.total_weight, weights.has_unweighted) for weights in all_weights],
            "calls": self._calls,
            "used": used,
            "rounds": [present[member].rounds if member in present else 0 for member in self._members.values()],
            "settings": hyperparameters,
        }
        reports = self._replicas.communicator.gather_objects(report | {"order": list(self._arrivals)}, tag="the step")
        self._check_settings([report["settings"] for report in reports], hyperparameters)
        self._check_rounds([report["rounds"] for report in reports])
        divisors = {
            weights: _divisor([report["weights"][at] for report in reports]) for at, weights in enumerate(all_weights)
        }
        anywhere = {position for report in reports for position in report["used"]}
        self._learn(reports[0]["order"], {report["calls"] for report in reports})
        for member in members:
            divisor = divisors[member.weights]
            if member.position not in anywhere or not divisor:
                member.param.grad = None
                continue
            gradient = member.gradient = self._unreduced(member)
            gradient.used, total = True, gradient.divided_by(divisor)
            whole = total if gradient.split is None else Sharded(self._replicas, gradient.split, total, member.name)
            stored = isinstance(local_part(member.param), Handle)
            member.param.grad = shaped_like(member.param, Handle(whole) if stored else Handle(whole).clone())

    def _check_settings(self, settings: list[str], own: str) -> None:
        if len(settings) < self._everyone.size:
            settings = self._everyone.gather_objects(own, tag="the step")
        for rank, theirs in zip(self._everyone.ranks, settings, strict=True):
            if theirs != settings[0]:
                raise RankError(
                    f"The optimizer's settings have diverged. Rank {rank} has {theirs}, and the first has "
                    f"{settings[0]}. Feed a scheduler the same values on every rank.",
                    rank,
                )

    def _check_rounds(self, rounds: list[list[int]]) -> None:
        """A rank that clears a sum drops the others' terms from its share, and leaves its own in theirs."""
        for rank, theirs in zip(self._replicas.communicator.ranks, rounds, strict=True):
            if theirs != rounds[0]:
                name = next(m.name for m, a, b in zip(self._members.values(), theirs, rounds[0], strict=True) if a != b)
                raise RankError(
                    f"Only some ranks cleared the gradient of {name} after it had been added up: rank {rank} differs "
                    "from the first. Call zero_grad() on every rank or on none. To drop one rank's batch, pass "
                    "weight=0 to optimizer.backward().",
                    rank,
                )

    def hide_average(self) -> None:
        for member in self._members.values():
            if member.gradient is not None:
                member.param.grad, member.gradient = shaped_like(member.param, Handle(member.gradient)), None

    def _learn(self, arrivals: list[int], calls: set[int]) -> None:
        if arrivals:
            turn = {position: at for at, position in enumerate(arrivals)}
            self._order.sort(key=lambda member: turn.get(member.position, len(turn)))
        if calls != {0}:  # or it is the step of a second optimizer, after the same passes
            self._expected_calls = calls.pop() if len(calls) == 1 else 0

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        try:
            with self._replicas.trusting():
                yield
        finally:
            self.hide_average()
            self._calls, self._arrivals = 0, {}

    def average_loss(self, loss: Any, weights: Weights | None = None) -> torch.Tensor:
        """For an optimizer that steers by its closure's loss, and must steer alike on every rank."""
        weights = weights or self.weights
        weight = 1.0 if weights.total_weight is None else weights.total_weight
        value = torch.as_tensor(loss).detach()
        sums = torch.tensor([float(value) * weight if weight else 0.0, weight], dtype=torch.float64, device="cpu")
        self._replicas.communicator.all_reduce(sums, tag="the closure's loss")
        return (sums[0] / sums[1]).to(value)

    def sum_squares(self, parameters: Sequence[torch.Tensor]) -> list[tuple[torch.Tensor, float]]:
        """Of the averages that are showing, over the whole mesh. The same on every rank."""
        squares = torch.zeros(len(parameters) + 1, dtype=torch.float64, device="cpu")
        for at, param in enumerate(parameters):
            if (gradient := self._members[param].gradient) is not None:
                assert isinstance(gradient.total, Gradient)
                size = self._replicas.communicator.size
                holders = copies_of(param, self._everyone.size // size) * (size if gradient.split is None else 1)
                squares[at] = gradient.total.sum_squares() / holders
        self._everyone.all_reduce(squares, tag="the gradient norm")
        return list(zip(parameters, squares.tolist(), strict=False))
