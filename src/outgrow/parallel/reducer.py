"""Averaging gradients over the data-parallel ranks.

Between steps a parameter's `.grad` is a `DistributedGrad`. Backward adds to its `local` gradient, and a *round* moves
that into `total`, the sum over the ranks: by reduce-scatter where ZeRO partitions the parameter, else by all-reduce.

A round begins with a vote on its parameters. Every rank then goes through those in the same order and gives what it
has of each, zeros if nothing. So ranks may skip or reorder layers: that only delays a bucket.

From stage 2 each backward pass is a round. Below it there is one round a step, which runs inside the last backward
pass where that hides it. A rank that has reached `step()` keeps voting until no rank has anything left, so ranks may
make different numbers of backward calls.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch.utils.hooks import RemovableHandle

from outgrow._torch import in_backward, queue_callback
from outgrow.comm import Communicator, RankError, Work
from outgrow.errors import InputError, OutgrowError
from outgrow.memory import Access, Residency, Store
from outgrow.parallel.partition import ZeroPartition
from outgrow.parallel.replicas import BUCKET_BYTES, Replicas
from outgrow.parallel.slabs import Replicated, Sharded
from outgrow.parallel.tensor_parallel import local_part, shaped_like
from outgrow.params import (
    Encoded,
    Geometry,
    Gradient,
    Handle,
    LazyGrad,
    Slabs,
    Stored,
    gradient_dtype,
    stored_gradient,
    whole_source,
)
from outgrow.params.gradient import Sum, stored_gradient_dtype, sum_squares
from outgrow.tensor import DTensor


class DistributedGrad(Sum):
    """What `.grad` stands for on several ranks: this rank's terms that have not been sent, and its share of the sum."""

    collective = True

    def __init__(self, weight: Slabs, partition: ZeroPartition | None, name: str) -> None:
        super().__init__(weight.store, weight.geometry, gradient_dtype(weight.dtype), weight.key)
        self.stored_dtype = stored_gradient_dtype(weight)  # the ranks add it up in `dtype` all the same
        self.partition = partition
        self.name = name
        self.local: Gradient | None = None
        self.total: Gradient | None = None
        self.used = False  # whether this rank has added a term that counts
        self.rounds = 0  # how many have added to `total`
        self.round: weakref.ref[_Round] | None = None
        self._divisor = 1.0

    def add(self, terms: Sequence[LazyGrad]) -> None:
        self.used |= not in_backward()  # in backward, the reducer knows whether the pass counts
        self.local = self.take_local()
        self.local.add(terms)

    def clear(self) -> None:
        if not in_backward() and self.round and (broken_off := self.round()):
            broken_off.finish()  # or what it has packed would arrive later
        self.local = None
        self.total = None
        self.rounds = 0

    def take_local(self) -> Gradient:
        local = self.local or Gradient(self.store, self.geometry, self.stored_dtype, (self.key, "grad"))
        self.local = None
        return local

    def divided_by(self, divisor: float) -> Gradient:
        """This rank's share of the sum, over `divisor`."""
        if self.total is None:
            geometry = self.geometry if self.partition is None else self.partition.shard
            self.total = Gradient(self.store, geometry, self.stored_dtype, (self.key, "total"))
        elif divisor != self._divisor:
            self.total.scale(self._divisor / divisor)
        self._divisor = divisor
        return self.total

    def read(self, index: int) -> NoReturn:
        raise OutgrowError(
            f"On several ranks the .grad of {self.name} is not yet the average, so it cannot be read or edited. Clip "
            "with og.prepare(max_grad_norm=...), and read optimizer.grad_norm or og.gradients(model)."
        )

    def edit(self, index: int, access: Access = Access.UPDATE) -> NoReturn:
        self.read(index)


class _BucketEntry(NamedTuple):
    gradient: DistributedGrad
    local: Gradient
    slab: int


class _Round:
    """One reduction of `order`, in buckets. They depend on the order alone, so they are the same on every rank."""

    def __init__(self, replicas: Replicas, order: Iterable[DistributedGrad]) -> None:
        self._replicas = replicas
        self._waiting = deque(order)
        self._ready: set[DistributedGrad] = set()
        self._bucket: list[_BucketEntry] = []
        self._bucket_bytes = 0
        # The bucket that is travelling, the open edits of the slabs that receive it, and the tensors that it sends.
        self._in_flight: tuple[Work, list[_BucketEntry], contextlib.ExitStack, object] | None = None
        for gradient in self._waiting:
            gradient.round = weakref.ref(self)

    def mark_ready(self, gradient: DistributedGrad) -> None:
        self._ready.add(gradient)
        while self._waiting and self._waiting[0] in self._ready:
            self._pack(self._waiting.popleft())

    def finish(self) -> None:
        while self._waiting:
            self._pack(self._waiting.popleft())
        self._send()
        self._wait()

    def abandon(self) -> None:
        """Drop what has not been sent, with no further collective."""
        self._waiting.clear()
        self._bucket.clear()
        with contextlib.suppress(RankError):
            self._wait()

    def _pack(self, gradient: DistributedGrad) -> None:
        first = self._bucket[0].gradient if self._bucket else gradient
        if first.dtype != gradient.dtype or (first.partition is None) != (gradient.partition is None):
            self._send()  # a bucket is one collective
        local = gradient.take_local()
        gradient.rounds += 1
        for slab, block in enumerate(local.blocks):
            self._bucket.append(_BucketEntry(gradient, local, slab))
            self._bucket_bytes += block.numel * local.dtype.itemsize
            if self._bucket_bytes >= BUCKET_BYTES:
                self._send()

    def _send(self) -> None:
        bucket, self._bucket = self._bucket, []
        self._bucket_bytes = 0
        if not bucket:
            return
        self._wait()
        communicator = self._replicas.communicator
        tag = f"the gradients from {bucket[0].gradient.name} on"
        edits = contextlib.ExitStack()
        if bucket[0].gradient.partition is None:
            slabs = [edits.enter_context(local.edit(slab)) for _, local, slab in bucket]
            self._in_flight = (communicator.all_reduce(slabs, tag=tag, wait=False), bucket, edits, slabs)
        else:
            totals = [(gradient.divided_by(1), slab) for gradient, _, slab in bucket]
            adds = any(total.blocks[slab].residency is not Residency.BLANK for total, slab in totals)
            access = Access.UPDATE if adds else Access.REPLACE
            out = [edits.enter_context(total.edit(slab, access)) for total, slab in totals]
            parts = [grad.partition.parts(slab, local.read(slab)) for grad, local, slab in bucket if grad.partition]
            by_rank = list(zip(*parts, strict=True))
            work = communicator.reduce_scatter(by_rank, out, accumulate=adds, tag=tag, wait=False)
            self._in_flight = (work, bucket, edits, (by_rank, out))
        if not self._replicas.overlaps:
            self._wait()

    def _wait(self) -> None:
        if self._in_flight is None:
            return
        work, bucket, edits, _tensors = self._in_flight
        self._in_flight = None
        with edits:
            work.wait()
        for gradient, local, slab in bucket:
            # An all-reduce leaves the sum in `local`, which is complete with its last slab.
            if gradient.partition is None and slab == len(local.blocks) - 1:
                if gradient.total is None:
                    gradient.divided_by(1)
                    gradient.total = local
                else:
                    gradient.divided_by(1).add(local.terms)


class LossWeights(Protocol):
    """The `weight=` of this rank's backward calls since one optimizer's last step."""

    total_weight: float | None
    has_unweighted: bool

    @property
    def pass_counts(self) -> bool:
        """False in a pass of weight 0, which only keeps the ranks in step."""


@dataclass(eq=False)
class _ReducedParam:
    param: torch.Tensor
    name: str
    slabs: Slabs  # its gradient is cut as these are
    position: int  # stands for it between ranks
    weights: LossWeights
    hook: RemovableHandle
    gradient: DistributedGrad | None = None  # set while `.grad` shows the average instead


class Reducer:
    """Averages one model's gradients, for all of its optimizers. `everyone` includes the tensor-parallel ranks."""

    def __init__(self, replicas: Replicas, everyone: Communicator, store: Store, stage: int) -> None:
        self._replicas = replicas
        self._everyone = everyone
        self._store = store
        self._stage = stage
        self._members: dict[torch.Tensor, _ReducedParam] = {}
        self._order: list[_ReducedParam] = []  # in which gradients are expected
        self._arrivals: dict[int, None] = {}  # the positions, in the order in which they came since the last step
        self._round: _Round | None = None
        self._watching = False  # whether a backward pass has begun and not ended
        self._passes = 0
        self._expected_passes = 0  # in a step; 0 where the ranks differed last time

    def enrol(self, named: Iterable[tuple[str, torch.Tensor]], weights: LossWeights) -> None:
        """Average these parameters' gradients, by `weights`. A parameter that is known already changes to those."""
        for name, param in named:
            if param in self._members:
                self._members[param].weights = weights
            elif param.is_floating_point() or param.is_complex():
                local = local_part(param)
                slabs = whole_source(local) or Stored(self._store, Geometry.of(local), local.dtype, "other")
                # A frozen parameter takes no hook, and may be unfrozen later.
                trains = param.requires_grad
                hook = param.requires_grad_().register_post_accumulate_grad_hook(self._arrived)
                param.requires_grad_(trains)
                self._members[param] = _ReducedParam(param, name, slabs, len(self._members), weights, hook)
                # Until a step has shown the order, gradients are expected from the last parameter to the first.
                self._order.insert(0, self._members[param])

    def close(self) -> None:
        """Take the hooks off the parameters, and drop their gradients, which mean nothing without the other ranks."""
        self.abandon()
        for member in self._order:
            member.hook.remove()

    def abandon(self) -> None:
        """Forget all gradients and any pass that broke off, with no collective. For when all ranks give up a step."""
        if self._round is not None:
            self._round.abandon()
        self._round = None
        self._watching = False
        self._passes = 0
        self._arrivals = {}
        self._replicas.forget_order()
        for member in self._order:
            member.gradient = None
            member.param.grad = None

    def watch_backward(self) -> None:
        """Called in backward, first from the model's outputs: the pass of a reentrant checkpoint ends too early."""
        if not self._watching:
            self._watching = True
            queue_callback(self._end_backward)

    def end_failed_backward(self) -> None:
        """End a pass that raised. Its round is finished, since the other ranks may have gone through with theirs."""
        if self._watching and not in_backward():
            self._end_backward()

    def _arrived(self, param: torch.Tensor) -> None:
        if (member := self._members.get(param)) is None:
            return
        self.watch_backward()
        gradient = self._gradient(member, used=False)
        gradient.used |= member.weights.pass_counts
        self._arrivals[member.position] = None
        hides_the_round = self._replicas.overlaps and self._passes + 1 == self._expected_passes
        if self._round is None and (self._stage >= 2 or hides_the_round):
            self._round = self._vote([member.param.requires_grad for member in self._order])
        if self._round is not None:
            self._round.mark_ready(gradient)

    def _end_backward(self) -> None:
        ended, self._round = self._round, None
        self._watching = False
        self._passes += 1
        if ended is not None:
            ended.finish()

    def _gradient(self, member: _ReducedParam, *, used: bool = True) -> DistributedGrad:
        """Make `.grad` a `DistributedGrad`, whatever autograd or the user left there."""
        grad = member.param.grad
        if grad is not None and isinstance(source := whole_source(local_part(grad)), DistributedGrad):
            return source
        weight = member.slabs
        if isinstance(weight, Encoded):  # it has been unfrozen, and its stored form may be partitioned otherwise
            weight.decode_for_good()
        partition = weight.partition if isinstance(weight, Sharded | Replicated) else None
        gradient = DistributedGrad(weight, partition, member.name)
        if grad is not None:
            gradient.used = used
            gradient.local = stored_gradient(member.slabs, local_part(grad).detach())
        member.param.grad = shaped_like(member.param, Handle(gradient))
        return gradient

    def _gradients(self, members: Iterable[_ReducedParam]) -> dict[_ReducedParam, DistributedGrad]:
        return {member: self._gradient(member) for member in members if member.param.grad is not None}

    def _vote(self, wanted: Sequence[bool]) -> _Round | None:
        """A round over the parameters that any rank wants, if there are any."""
        votes = torch.tensor([*wanted, False], dtype=torch.int32, device="cpu")
        self._replicas.communicator.all_reduce(votes, "max", tag="choosing gradients to add up")
        chosen = [self._gradient(member) for member, vote in zip(self._order, votes.tolist(), strict=False) if vote]
        return _Round(self._replicas, chosen) if chosen else None

    @torch.no_grad()
    def show_average(self, hyperparameters: str = "", parameters: Iterable[torch.Tensor] | None = None) -> None:
        """Complete the sums of `parameters` (default: all), and put the average in `.grad` until `hide_average`."""
        members = list(self._members.values())
        if parameters is not None:
            members = [self._members[param] for param in parameters if param in self._members]
        self._finish_sums(members)

        gradients = self._gradients(members)
        all_weights = list(dict.fromkeys(member.weights for member in members))
        own = {
            "settings": hyperparameters,
            "weights": [(weights.total_weight, weights.has_unweighted) for weights in all_weights],
            "used": [member.position for member, gradient in gradients.items() if gradient.used],
            "rounds": [gradients[member].rounds if member in gradients else 0 for member in members],
            "passes": self._passes,
            "arrivals": list(self._arrivals),
        }
        reports = self._replicas.communicator.gather_objects(own, tag="the step")
        by_rank = {key: [report[key] for report in reports] for key in own}
        self._check_settings(by_rank["settings"], hyperparameters)
        self._check_rounds(by_rank["rounds"], members)
        divisors = dict(zip(all_weights, map(_divisor, zip(*by_rank["weights"], strict=True)), strict=True))
        used_anywhere = set().union(*by_rank["used"])
        self._learn_order(by_rank["arrivals"][0], set(by_rank["passes"]))

        for member in members:
            if member.position in used_anywhere and divisors[member.weights]:
                self._show(member, divisors[member.weights])
            else:
                member.param.grad = None

    def _finish_sums(self, members: list[_ReducedParam]) -> None:
        self.end_failed_backward()
        self._replicas.drop_prefetched()
        gradients = self._gradients(members)
        while True:
            unsent = [member in gradients and gradients[member].local is not None for member in self._order]
            if (next_round := self._vote(unsent)) is None:
                return
            next_round.finish()

    def _show(self, member: _ReducedParam, divisor: float) -> None:
        gradient = member.gradient = self._gradient(member)
        gradient.used = True
        average: Slabs = gradient.divided_by(divisor)
        if gradient.partition is not None:
            average = Sharded(self._replicas, gradient.partition, average, member.name)
        stored = isinstance(local_part(member.param), Handle)
        member.param.grad = shaped_like(member.param, Handle(average) if stored else Handle(average).clone())

    def hide_average(self) -> None:
        for member in self._order:
            if member.gradient is not None:
                member.param.grad = shaped_like(member.param, Handle(member.gradient))
                member.gradient = None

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

    def _check_rounds(self, rounds: list[list[int]], members: list[_ReducedParam]) -> None:
        """Raise if only some ranks cleared a sum: they drop the others' terms, and leave their own with the others."""
        for rank, theirs in zip(self._replicas.communicator.ranks, rounds, strict=True):
            if theirs != rounds[0]:
                name = next(member.name for member, a, b in zip(members, theirs, rounds[0], strict=True) if a != b)
                raise RankError(
                    f"Only some ranks cleared the gradient of {name} after it had been added up: rank {rank} differs "
                    "from the first. Call zero_grad() on every rank or on none. To drop one rank's batch, pass "
                    "weight=0 to optimizer.backward().",
                    rank,
                )

    def _learn_order(self, arrivals: list[int], passes: set[int]) -> None:
        if arrivals:
            turns = {position: turn for turn, position in enumerate(arrivals)}
            self._order.sort(key=lambda member: turns.get(member.position, len(turns)))
        if passes != {0}:  # or this is a second optimizer's step, after the same passes
            self._expected_passes = passes.pop() if len(passes) == 1 else 0

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Around an optimizer's step, whose writes are the same on every rank."""
        try:
            with self._replicas.trusting():
                yield
        finally:
            self.hide_average()
            self._passes = 0
            self._arrivals = {}

    def average_loss(self, loss: Any, weights: LossWeights) -> torch.Tensor:
        """The ranks' mean of a closure's loss, so that an optimizer which steers by it steers alike on all."""
        weight = 1.0 if weights.total_weight is None else weights.total_weight
        value = torch.as_tensor(loss).detach()
        weighted = float(value) * weight if weight else 0.0  # the loss of a batch of weight 0 may be NaN
        sums = torch.tensor([weighted, weight], dtype=torch.float64, device="cpu")
        self._replicas.communicator.all_reduce(sums, tag="the closure's loss")
        return (sums[0] / sums[1]).to(value)

    def sum_squares(self, parameters: Sequence[torch.Tensor]) -> list[tuple[torch.Tensor, float]]:
        """Each parameter, with the sum of squares of its shown average over the whole mesh. The same on every rank."""
        dp_size = self._replicas.communicator.size
        tp_size = self._everyone.size // dp_size
        squares = torch.zeros(len(parameters) + 1, dtype=torch.float64, device="cpu")
        shown: list[tuple[int, Gradient, int]] = []
        for at, param in enumerate(parameters):
            if (gradient := self._members[param].gradient) is not None:
                assert isinstance(gradient.total, Gradient)
                tp_copies = 1 if isinstance(param, DTensor) else tp_size
                dp_copies = 1 if gradient.partition else dp_size
                shown.append((at, gradient.total, tp_copies * dp_copies))
        for (at, _, copies), own in zip(shown, sum_squares([total for _, total, _ in shown]), strict=True):
            squares[at] = own / copies
        self._everyone.all_reduce(squares, tag="the gradient norm")
        return list(zip(parameters, squares.tolist(), strict=False))


def _divisor(ranks: Sequence[tuple[float | None, bool]]) -> float:
    """What turns the sum into the average, given each rank's `total_weight` and `has_unweighted`."""
    totals = [total for total, _ in ranks if total is not None]
    if not totals:
        return len(ranks)
    if any(has_unweighted for _, has_unweighted in ranks):
        raise InputError("optimizer.backward(): pass weight= to all of a step's calls on all ranks, or to none.")
    return math.fsum(totals)
