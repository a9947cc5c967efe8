"""Rows of the rule table. `Split` reads a row without touching data; a row's kernel sees its rank as a `Site`."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from outgrow import comm
from outgrow._torch import OpOverload
from outgrow.tensor.call import NoRule
from outgrow.tensor.cuts import Axes, Cut, axes_of, length, normal, regular, runs
from outgrow.tensor.move import communicator, members, positions
from outgrow.tensor.spec import Spec

WHOLE = "_"
_SUM = "+"

Kernel = Callable[["Site", dict[str, Any]], Any]
"""Stands in for the operator on one rank. It gets the arguments by name, with local pieces for tensors."""


def letters(count: int) -> str:
    """Factor names for `count` dims, none of them ASCII."""
    return "".join(chr(0x100 + i) for i in range(count))


@dataclass(frozen=True)
class Row:
    """Names each dim of each operand and output by a one-letter *factor*, or `_` for a dim that must be whole.

    Dims of one factor are split alike, except those of size 1 that broadcast. An output that lacks a split factor is
    a pending sum over that factor's axes.
    """

    inputs: Sequence[str]
    outputs: Sequence[str | None]
    """`None` passes a result on as it is: something that only the same rank's backward pass will read."""
    run: Kernel | None = None
    across: Kernel | None = None
    """Runs instead when a `settled` factor is split; it communicates, so it also runs on empty pieces."""
    settled: Collection[str] = ""
    """Factors that `across` combines over itself, leaving no pending sum."""
    ranged: Collection[str] = ""
    """Factors whose pieces must be single ranges. Their dims may differ in size."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """Factors that count groups: each of their dims is a multiple of this size."""
    term: Kernel | None = None
    """Runs instead when the first output lacks a split factor, and gives this rank's term of the pending sum."""
    linear: Collection[int] = ()
    """Operands that may stay pending sums, if all of them are."""
    once: Collection[int] = ()
    """Operands added to the result, which one term of a pending sum must carry alone."""
    takes_empty: bool = False
    """Whether the operator is run on empty pieces. Many kernels refuse them, and the result is known anyway."""


class Split:
    """The cheapest way to run a row on operands in given layouts: a cut for some factors, and sums left pending."""

    def __init__(
        self, row: Row, specs: Sequence[Spec], outputs: Sequence[Spec | None], written: Collection[int]
    ) -> None:
        self.row, self.mesh, self._specs, self._written = row, specs[0].mesh, specs, written
        self.sizes: dict[str, int] = {}
        for dims, spec in zip(row.inputs, specs, strict=True):
            if len(dims) != spec.ndim:
                raise NoRule
            for factor, size in zip(dims, spec.shape, strict=True):
                if factor != WHOLE and self.sizes.get(factor, 1) == 1:
                    self.sizes[factor] = size
        self.sizes.update(row.sizes)
        self._inputs = [self._unbroadcast(dims, spec.shape) for dims, spec in zip(row.inputs, specs, strict=True)]
        self._outputs = [
            (self._unbroadcast(d or "", s.shape), s) for d, s in zip(row.outputs, outputs, strict=True) if s
        ]
        busy = [axis for axis in self.mesh.axes if any(axis in spec.axes + spec.partial for spec in specs)]
        choices = {axis: self._choose(axis) for axis in busy}
        self.pending = tuple(axis for axis, choice in choices.items() if choice == _SUM)
        chosen = {choice for choice in choices.values() if choice and choice != _SUM}
        self.cuts = {f: self._cut(f, tuple(axis for axis in busy if choices[axis] == f)) for f in sorted(chosen)}
        pairs = [pair for dims, s in zip(row.inputs, specs, strict=True) for pair in zip(dims, s.cuts, strict=True)]
        if not self.cuts and any(factor == WHOLE and cut for factor, cut in pairs):
            raise NoRule  # All that is left is to gather, which is the fallback's job to report.

    def operand(self, index: int) -> Spec:
        """Where an operand must be for the operator to run."""
        spec = self._specs[index]
        return spec.placed(
            self._cuts(self._inputs[index], spec.shape), self.pending if index in self.row.linear else ()
        )

    def output(self, index: int, like: Spec) -> Spec:
        dims = self._unbroadcast(self.row.outputs[index] or "", like.shape)
        summed = self.axes([f for f in self.cuts if f not in dims and f not in self.row.settled])
        return like.placed(self._cuts(dims, like.shape), self.pending + summed)

    def axes(self, factors: Collection[str]) -> Axes:
        """The axes that split any of `factors`, in the order of the mesh."""
        used = {axis for factor in factors for axis in axes_of(self.cuts.get(factor, ()))}
        return tuple(axis for axis in self.mesh.axes if axis in used)

    def _unbroadcast(self, dims: str, shape: Sequence[int]) -> str:
        if len(dims) != len(shape):
            raise NoRule
        return "".join(
            WHOLE if size == 1 and self.sizes.get(factor) != 1 and factor not in self.row.ranged else factor
            for factor, size in zip(dims, shape, strict=True)
        )

    def _cuts(self, dims: str, shape: Sequence[int]) -> list[Cut]:
        cuts = []
        for factor, size in zip(dims, shape, strict=True):
            cut = self.cuts.get(factor, ())
            if cut and factor in self.row.ranged:
                cut = regular(size, axes_of(cut))
            elif cut and size != self.sizes[factor]:
                cut = normal((*cut, (size // self.sizes[factor], ())), self.mesh)
            cuts.append(cut)
        return cuts

    def _holding(self, index: int, axis: str) -> str | None:
        """What `axis` does in an operand now: splits a factor or a dim that must be whole, holds terms, or nothing."""
        spec = self._specs[index]
        if axis in spec.partial:
            return _SUM
        return next((f for f, cut in zip(self._inputs[index], spec.cuts, strict=True) if axis in axes_of(cut)), None)

    def _choose(self, axis: str) -> str | None:
        held = [self._holding(i, axis) for i in range(len(self._specs))]
        choices: list[str | None] = [None]
        linear = self.row.linear
        dtypes = {self._specs[i].dtype for i in linear} | {spec.dtype for _, spec in self._outputs}
        if linear and all(held[i] == _SUM for i in linear) and len(dtypes) == 1:
            choices.append(_SUM)
        if any(state not in (None, _SUM) for state in held):
            # An axis moves to a new factor only if that gives every rank some work.
            roomy = [f for f, size in self.sizes.items() if size >= self.mesh.size(axis) and f not in self.row.settled]
            choices += [f for f in dict.fromkeys([*held, *roomy]) if f in self.sizes and f and self._may_split(f)]
        return min(choices, key=lambda choice: self._cost(choice, held, max(2, self.mesh.size(axis))))

    def _may_split(self, factor: str) -> bool:
        if factor in self.row.settled:
            return self.sizes[factor] > 0
        summed = [spec for dims, spec in self._outputs if factor not in dims]
        has_no_sum = any(spec.dtype.itemsize == 1 and not spec.dtype.is_signed for spec in summed)
        return self.sizes[factor] > 0 and not has_no_sum and all(factor in self._inputs[i] for i in self._written)

    def _cost(self, choice: str | None, held: Sequence[str | None], ranks: int) -> tuple[bool, float]:
        """Whether any operand moves, and the bytes sent in units of one gather, a later reduction included."""
        moved = 0.0
        for i, (have, spec) in enumerate(zip(held, self._specs, strict=True)):
            joins = i in self.row.linear if choice == _SUM else choice is not None and choice in self._inputs[i]
            want = choice if joins else None
            if have == want:
                continue
            there = 0 if have is None else (1 if want else 2) if have == _SUM else 1 / ranks if want else 1
            back = (1 / ranks if have else 1) if want and i in self._written else 0
            moved += (there + back) * max(1, spec.numel) * spec.dtype.itemsize
        summed = choice not in (None, _SUM, *self.row.settled)
        pending = sum(2 * s.numel * s.dtype.itemsize for dims, s in self._outputs if summed and str(choice) not in dims)
        return moved > 0, moved + pending

    def _cut(self, factor: str, axes: Axes) -> Cut:
        """The cut that an operand already has, a written or large one for choice, or else a regular one."""
        size = self.sizes[factor]
        order = sorted(range(len(self._specs)), key=lambda i: (i not in self._written, -self._specs[i].numel))
        present = [
            (self._specs[i].shape[dim], self._specs[i].cuts[dim])
            for i in order
            for dim, name in enumerate(self._inputs[i])
            if name == factor
        ]
        for dim_size, cut in present:
            if dim_size == size and set(axes_of(cut)) == set(axes) and (len(cut) == 1 or factor not in self.row.ranged):
                return cut
        familiar = [axis for _, cut in present for axis in axes_of(cut) if axis in axes]
        return regular(size, tuple(dict.fromkeys([*familiar, *axes])))


class Site:
    """What a row's kernel knows about the rank it runs on, and the small collectives it may use."""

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
        return self.mesh.chunk(*cut[0], comm.rank() if rank is None else rank)[0] if cut else 0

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
