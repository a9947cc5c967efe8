"""What a rule's kernel knows about the rank it runs on, and the small collectives it may use."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Literal

import torch
from torch import Tensor
from torch._ops import OpOverload

from outgrow import comm
from outgrow.tensor.cuts import length, runs, span
from outgrow.tensor.move import communicator, members, positions
from outgrow.tensor.row import Split
from outgrow.tensor.spec import Spec


class Site:
    def __init__(self, op: OpOverload, split: Split, outputs: Sequence[Spec | None]) -> None:
        self.op, self.split, self.mesh, self.outputs = op, split, split.mesh, outputs

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of this rank's piece of the first output."""
        assert self.outputs[0] is not None
        return self.outputs[0].local_shape

    def count(self, factors: Collection[str], rank: int | None = None) -> int:
        """How many combinations of `factors` a rank holds; this one by default."""
        rank, split = comm.rank() if rank is None else rank, self.split
        return math.prod(length(split.sizes[f], split.cuts.get(f, ()), self.mesh, rank) for f in factors)

    def peers(self, factors: Collection[str]) -> tuple[int, ...]:
        """The ranks that share `factors`, this one included, in the order of the mesh."""
        return members(self.mesh, self.split.axes(factors))

    def counts(self, factors: Collection[str]) -> list[int]:
        """`count` for each rank that shares `factors` with this one."""
        return [self.count(factors, rank) for rank in self.peers(factors)]

    def start(self, factor: str, rank: int | None = None) -> int:
        """Where a rank's range of a `ranged` factor begins; this one's by default."""
        cut = self.split.cuts.get(factor)
        return span(*cut[0], self.mesh, comm.rank() if rank is None else rank)[0] if cut else 0

    def positions(self, factor: str, device: torch.device) -> Tensor:
        cut = self.split.cuts.get(factor) or ((self.split.sizes[factor], ()),)
        return positions(runs(cut, self.mesh, comm.rank()), device)

    def leads(self, factors: Collection[str]) -> bool:
        """Whether this is the first of the ranks that share `factors`. Its piece of them is never empty."""
        return self.peers(factors)[0] == comm.rank()

    def reduce(self, value: Tensor, factors: Collection[str], op: Literal["sum", "max"] = "sum") -> Tensor:
        """`value`, which may be overwritten, combined over the ranks that share `factors`."""
        if axes := self.split.axes(factors):
            communicator(self.mesh, axes).all_reduce(value, op, tag=str(self.op))
        return value

    def stack(self, value: Tensor, factors: Collection[str]) -> Tensor:
        """`value` from each rank that shares `factors` and holds some of them, along a new first dim."""
        axes, counts = self.split.axes(factors), self.counts(factors)
        if len(counts) == 1:
            return value[None]
        stacked = value.new_empty((len(counts), *value.shape))
        received = [part if count else stacked[:0] for part, count in zip(stacked, counts, strict=True)]
        communicator(self.mesh, axes).all_gather(received, value if self.count(factors) else [], tag=str(self.op))
        return stacked if all(counts) else stacked[[i for i, count in enumerate(counts) if count]]

    def moments(self, x: Tensor, dims: Sequence[int], factors: Collection[str]) -> tuple[Tensor, Tensor]:
        """The mean and the biased variance over `dims`, kept, whose `factors` are split. In fp32 or better."""
        x = widened(x)
        if x.numel():
            variance, mean = torch.var_mean(x, list(dims), correction=0, keepdim=True)
        else:
            mean = x.sum(list(dims), keepdim=True)
            variance = mean.real
        means, variances = self.stack(torch.stack([mean, variance.to(mean.dtype)]), factors).unbind(1)
        counts = [count for count in self.counts(factors) if count]
        shares = variance.new_tensor([count / sum(counts) for count in counts]).reshape(-1, *[1] * x.ndim)
        mean = (means * shares).sum(0)
        return mean, ((variances.real + (means - mean).abs().square()) * shares).sum(0)


def widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x
