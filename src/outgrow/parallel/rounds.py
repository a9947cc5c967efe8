"""Adds the ranks' gradients up, in buckets.

In a *round* every rank goes through the same parameters in the same order and gives what it has of each, zeros if
nothing. So ranks may skip or reorder layers: that only delays a bucket.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NoReturn

import torch

from outgrow.comm import Pending
from outgrow.errors import OutgrowError
from outgrow.memory import Access, Residency
from outgrow.parallel.partition import ZeroPartition
from outgrow.parallel.replicas import BUCKET_BYTES, Replicas
from outgrow.params import Gradient, LazyGrad, Slabs, gradient_dtype
from outgrow.params.gradient import Sum


class Unreduced(Sum):
    """What `.grad` stands for on several ranks: this rank's terms that have not been sent, and its share of the sum."""

    collective = True

    def __init__(self, like: Slabs, split: ZeroPartition | None, name: str) -> None:
        super().__init__(like.store, like.geometry, gradient_dtype(like.dtype), like.key)
        self.split, self.name = split, name
        self.local: Gradient | None = None
        self.total: Gradient | None = None
        self.used = False
        self.rounds = 0  # that have added to `total`
        self.round: weakref.ref[Round] | None = None
        self._divisor = 1.0

    def _new_local(self) -> Gradient:
        return Gradient(self.store, self.geometry, self.dtype, (self.key, "grad"))

    def add(self, terms: Sequence[LazyGrad]) -> None:
        self.used |= torch._C._current_graph_task_id() == -1  # in backward, the reducer knows whether the pass counts
        self.local = self.local or self._new_local()
        self.local.add(terms)

    def clear(self) -> None:
        if torch._C._current_graph_task_id() == -1 and self.round and (broken_off := self.round()):
            broken_off.finish()  # or what it has packed would arrive later
        self.local, self.total, self.rounds = None, None, 0

    def take_local(self) -> Gradient:
        local, self.local = self.local, None
        return local or self._new_local()

    def divided_by(self, divisor: float) -> Gradient:
        """This rank's share of the sum, over `divisor`."""
        if self.total is None:
            geometry = self.geometry if self.split is None else self.split.shard
            self.total = Gradient(self.store, geometry, self.dtype, (self.key, "total"))
        elif divisor != self._divisor:
            self.total.scale(self._divisor / divisor)
        self._divisor = divisor
        return self.total

    def read(self, index: int) -> NoReturn:
        raise OutgrowError(
            f"On several ranks the .grad of {self.name} is not yet the average, so it cannot be read or edited. Clip "
            "with og.prepare(max_grad_norm=...), and read optimizer.grad_norm or og.gradients(model)."
        )

    def edit(self, index: int, access: Access = Access.UPDATE) -> AbstractContextManager[torch.Tensor]:
        self.read(index)


@dataclass(frozen=True)
class _Item:
    gradient: Unreduced
    local: Gradient
    index: int


class Round:
    """The buckets depend on the order alone, so they are the same on every rank."""

    def __init__(self, replicas: Replicas, order: Iterable[Unreduced]) -> None:
        self._replicas, self._waiting = replicas, deque(order)
        for gradient in self._waiting:
            gradient.round = weakref.ref(self)
        self._ready: set[Unreduced] = set()
        self._bucket: list[_Item] = []
        self._bucket_bytes = 0
        self._sent: tuple[list[_Item], Pending, object] | None = None

    def offer(self, gradient: Unreduced) -> None:
        self._ready.add(gradient)
        while self._waiting and self._waiting[0] in self._ready:
            self._pack(self._waiting.popleft())

    def finish(self) -> None:
        while self._waiting:
            self._pack(self._waiting.popleft())
        self._send()
        self._land()

    def _pack(self, gradient: Unreduced) -> None:
        first = self._bucket[0].gradient if self._bucket else gradient
        if (first.dtype, first.split is None) != (gradient.dtype, gradient.split is None):
            self._send()
        local = gradient.take_local()
        gradient.rounds += 1
        for index, block in enumerate(local.blocks):
            self._bucket.append(_Item(gradient, local, index))
            self._bucket_bytes += block.nbytes
            if self._bucket_bytes >= BUCKET_BYTES:
                self._send()

    def _send(self) -> None:
        bucket, self._bucket, self._bucket_bytes = self._bucket, [], 0
        if not bucket:
            return
        self._land()
        communicator, tag = self._replicas.communicator, f"the gradients from {bucket[0].gradient.name} on"
        if bucket[0].gradient.split is None:
            slabs = [item.local.fetch(item.index, Access.UPDATE) for item in bucket]
            self._sent = bucket, communicator.all_reduce(slabs, tag=tag, wait=False), slabs
        else:
            totals = [(item.gradient.divided_by(1), item.index) for item in bucket]
            adds = any(total.blocks[index].residency is not Residency.BLANK for total, index in totals)
            out = [total.fetch(index, Access.UPDATE if adds else Access.REPLACE) for total, index in totals]
            parts = [split.parts(i.index, i.local.read(i.index)) for i in bucket if (split := i.gradient.split)]
            terms = list(zip(*parts, strict=True))
            self._sent = (
                bucket,
                communicator.reduce_scatter(terms, out, accumulate=adds, tag=tag, wait=False),
                (terms, out),
            )
        if not self._replicas.overlaps:
            self._land()

    def _land(self) -> None:
        if self._sent is None:
            return
        (bucket, pending, _), self._sent = self._sent, None
        pending.wait()
        for item in bucket:
            gradient = item.gradient
            if gradient.split is None and item.index == len(item.local.blocks) - 1:
                if gradient.total is None:
                    gradient.divided_by(1)
                    gradient.total = item.local
                else:
                    gradient.divided_by(1).add(item.local.terms)
