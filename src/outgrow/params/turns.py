"""What weights do differently while micro-batches take turns (see `activations/turns.py`).

A weight whose whole module fits in the store's cache stays there for the module's turn. Any other weight is read once
for all micro-batches, by running its layer on their rows together.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Protocol

import torch

from outgrow.params.slabs import Slabs, Stored, Turn

RowFunction = Callable[..., torch.Tensor]


class RowBatcher(Protocol):
    """Runs one function on the rows of several micro-batches at once."""

    def takes(self, weight: Slabs) -> bool:
        """Whether the running micro-batch can wait here for the others that use `weight`."""

    def run(self, key: Hashable, function: RowFunction, rows: Sequence[torch.Tensor], row_bytes: int) -> torch.Tensor:
        """`function(*rows)`, in one call with all micro-batches that come with the same `key`.

        Along dim 0, each row of the result depends on that row of the operands alone, and takes `row_bytes`.
        """


row_batcher: ContextVar[RowBatcher | None] = ContextVar("row_batcher", default=None)


def batcher_for(weight: Slabs | None) -> RowBatcher | None:
    """The batcher that a layer with this weight can run through, if there is one."""
    batcher = row_batcher.get()
    return batcher if batcher is not None and weight is not None and batcher.takes(weight) else None


class GatheredWeights:
    """The sharded slabs that the module whose turn it is has gathered. They go when another module reads a weight."""

    def __init__(self) -> None:
        self.module: ModuleTurn | None = None
        self.slabs: dict[tuple[Hashable, torch.dtype, int], Stored] = {}


class ModuleTurn(Turn):
    """Marks the weights of one module, for the length of a pass."""

    def __init__(self, gathered: GatheredWeights) -> None:
        self._gathered = gathered
        self.gradient_sums = weakref.WeakValueDictionary()

    def read(self, weight: Slabs, index: int) -> torch.Tensor:
        gathered = self._gathered
        if gathered.module is not self:
            gathered.module = self
            gathered.slabs.clear()
        key = (weight.key, weight.dtype, index)  # an encoded weight and its codes differ only in their dtype
        if (copy := gathered.slabs.get(key)) is not None:
            return copy.read(0)
        values = weight.read(index)
        # In the store, so that it can make way if the budget is tight.
        geometry = weight.geometry.runs([len(values)])
        copy = Stored(weight.store, geometry, weight.dtype, "other", (weight.key, "gathered", index))
        copy.write(0, values)
        gathered.slabs[key] = copy
        return values
