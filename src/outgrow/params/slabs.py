"""Where a handle's elements come from, one slab at a time.

A weight that trains in 16 bits has an fp32 master. The 16-bit weight is part of it, and only the rest is stored beside.
With `master_bits=16` there is no rest, and each update rounds stochastically (`step/rounding.py`).
"""

from __future__ import annotations

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from contextlib import AbstractContextManager

import torch

from outgrow.memory import Access, Kind, Store, StoreBlock
from outgrow.optim import pieces
from outgrow.params.geometry import Geometry

new_key = itertools.count().__next__


class Turn(ABC):
    """What a weight shares with the others of its module while micro-batches take turns at that."""

    gradient_sums: MutableMapping[Hashable, Slabs]
    """By a weight's key, the gradient that its micro-batches' are being added to."""

    @abstractmethod
    def read(self, weight: Slabs, index: int) -> torch.Tensor:
        """A slab of a sharded weight, which is gathered once for the whole turn."""


class Slabs(ABC):
    """The elements of one tensor, handed out in slabs. `key` names it in the store's record of accesses.

    A slab is a flat tensor. It stays in memory for as long as it, or a view of it, is alive.
    """

    collective = False
    """Whether every rank must read the same slabs, in the same order."""
    turn: Turn | None = None
    on_compute: Callable[[int], None] | None = None
    """Is told the length of each slab that an operator of the model is about to read."""

    def __init__(self, store: Store, geometry: Geometry, dtype: torch.dtype, key: Hashable = None) -> None:
        self.store = store
        self.geometry = geometry
        self.dtype = dtype
        self.key = new_key() if key is None else key

    @abstractmethod
    def read(self, index: int) -> torch.Tensor:
        """A slab that must not be written to."""

    @abstractmethod
    def edit(self, index: int, access: Access = Access.UPDATE) -> AbstractContextManager[torch.Tensor]:
        """A slab to write to, which takes effect when the context ends. For REPLACE it may hold anything."""

    def write(self, index: int, values: torch.Tensor) -> None:
        """Replaces a slab by the flat `values`."""
        with self.edit(index, Access.REPLACE) as slab:
            slab.copy_(values)

    def read_for_compute(self, index: int) -> torch.Tensor:
        """`read`, for an operator of the model."""
        if self.on_compute is not None:
            self.on_compute(self.geometry.boxes[index].numel)
        if self.turn is not None and self.collective:
            return self.turn.read(self, index)
        return self.read(index)

    def read_for_matmul(self, index: int) -> torch.Tensor:
        """A slab as an operand of a matrix product, which may have fewer bits than `dtype`."""
        return self.read_for_compute(index)

    def state(self, geometry: Geometry, dtype: torch.dtype, key: Hashable = None, fill: float = 0.0) -> Slabs:
        """A new array of optimizer state for this tensor, in as many slabs."""
        return Stored(self.store, geometry, dtype, "state", key, fill)

    def empty_like(self, key: Hashable = None) -> Slabs:
        """A new tensor that is kept as this one is."""
        return Stored(self.store, self.geometry, self.dtype, "other", key)

    @property
    def owned(self) -> Slabs:
        """The part that this rank updates."""
        return self

    @property
    def rounds_stochastically(self) -> bool:
        """Whether this is a weight that trains in bf16 alone."""
        return False

    @property
    def exact(self) -> Slabs:
        """The same tensor at the highest precision that is kept of it."""
        return self

    @contextlib.contextmanager
    def joined(self, indices: range, access: Access) -> Iterator[torch.Tensor]:
        """Consecutive slabs as one flat tensor. For more than one that is a copy, and edits are written back."""
        if len(indices) == 1:
            if access is Access.READ:
                yield self.read_for_compute(indices[0])
            else:
                with self.edit(indices[0], access) as flat:
                    yield flat
            return
        sizes = [self.geometry.boxes[index].numel for index in indices]
        what = f"An operator that needs a whole tensor of shape {self.geometry.shape}"
        flat = scratch(self.store, sum(sizes), self.dtype, (self.key, "joined"), what)
        if access is not Access.REPLACE:
            for index, part in zip(indices, flat.split(sizes), strict=True):
                part.copy_(self.read_for_compute(index))
        yield flat
        if access is not Access.READ:
            for index, part in zip(indices, flat.split(sizes), strict=True):
                self.write(index, part)

    def _scratch(self, index: int) -> torch.Tensor:
        return scratch(self.store, self.geometry.boxes[index].numel, self.dtype, (self.key, type(self), index))

    def fill_from(self, source: Slabs) -> None:
        for index in range(len(self.geometry)):
            self.write(index, source.read(index))


def scratch(store: Store, numel: int, dtype: torch.dtype, key: Hashable, what: str = "A buffer") -> torch.Tensor:
    """Uninitialised memory from the store's pool, which takes it back when the tensor dies."""
    block = StoreBlock(Geometry.runs([numel]).boxes[0], dtype, "other", key)
    try:
        return store.fetch(block, Access.REPLACE, what)
    finally:
        store.release([block])


class Plain(Slabs):
    """An ordinary dense tensor, as one slab."""

    def __init__(self, store: Store, tensor: torch.Tensor) -> None:
        super().__init__(store, Geometry.of(tensor), tensor.dtype)
        self._flat = tensor.detach().as_strided((tensor.numel(),), (1,))

    def read(self, index: int) -> torch.Tensor:
        return self._flat

    def edit(self, index: int, access: Access = Access.UPDATE) -> AbstractContextManager[torch.Tensor]:
        return contextlib.nullcontext(self._flat)


class Stored(Slabs):
    """A tensor in the store, with one block for each slab.

    `deferred` holds each slab's deferred optimizer update, which runs before the slab is next touched.
    """

    def __init__(
        self, store: Store, geometry: Geometry, dtype: torch.dtype, kind: Kind, key: Hashable = None, fill: float = 0.0
    ) -> None:
        super().__init__(store, geometry, dtype, key)
        self.kind = kind
        self.blocks = [
            StoreBlock(box, dtype, kind, (self.key, index), fill) for index, box in enumerate(geometry.boxes)
        ]
        self.deferred: dict[int, Callable[[], None]] = {}
        self.master: Stored | None = None  # the part of the fp32 master that the 16-bit weight lacks
        self.rounding_seed: int | None = None  # set for a weight that trains without that part
        self.pinned: torch.Tensor | None = None  # held because somebody has its address

    def __del__(self) -> None:
        self.store.release(getattr(self, "blocks", ()))

    def fetch(self, index: int, access: Access, *, to_host: bool = False) -> torch.Tensor:
        """A slab, in the memory that computes or, with `to_host`, in RAM."""
        self.finish_update(index)
        fetch = self.store.fetch_to_host if to_host else self.store.fetch
        return fetch(self.blocks[index], access)

    def finish_update(self, index: int) -> None:
        """Runs the slab's deferred update, if it has one."""
        if update := self.deferred.get(index):
            update()

    def read(self, index: int) -> torch.Tensor:
        return self.fetch(index, Access.READ)

    def edit(self, index: int, access: Access = Access.UPDATE) -> AbstractContextManager[torch.Tensor]:
        return contextlib.nullcontext(self.fetch(index, access))

    @property
    def rounds_stochastically(self) -> bool:
        return self.rounding_seed is not None

    @property
    def exact(self) -> Slabs:
        return self if self.master is None and self.rounding_seed is None else Master(self)

    def add_master(self) -> None:
        """Gives a 16-bit tensor the rest of its fp32 value. Both are to be filled through `exact`."""
        # Only the lower bits will do for a master that starts blank, or whose weight is written through its address.
        follows_weight = self.rounds_stochastically or self.pinned is not None
        roomy = self.store.accelerator is not None and self.store.device_budget is None and not follows_weight
        if (dtype := pieces.master_dtype(self.dtype, on_roomy_gpu=roomy)) is not None:
            self.master = Stored(self.store, self.owned.geometry, dtype, "state", (self.key, "master"))

    def pin(self) -> torch.Tensor:
        """Holds the only slab in the memory that computes, for somebody who may write to its address."""
        self.pinned = self.fetch(0, Access.UPDATE)
        if self.master is not None and self.master.dtype != pieces.master_dtype(self.dtype):
            values = self.master.read(0)
            self.add_master()
            owned = self.owned
            assert isinstance(owned, Stored)
            Master(owned)._keep(0, values)  # this rank's own part, with no collective
        return self.pinned

    def empty_like(self, key: Hashable = None) -> Slabs:
        twin = Stored(self.store, self.geometry, self.dtype, self.kind, key)
        twin.rounding_seed = self.rounding_seed
        if self.master is not None:
            twin.add_master()
        return twin


class Master(Slabs):
    """The fp32 value of a 16-bit weight. An edit rounds to the weight and keeps the rest, if it has one."""

    def __init__(self, weight: Stored) -> None:
        super().__init__(weight.store, weight.geometry, torch.float32, (weight.key, "exact"))
        self._weight = weight

    def read(self, index: int) -> torch.Tensor:
        weight = self._weight.read(index)
        values = self._scratch(index)
        pieces.join_master(weight, self._rest(index, Access.READ), values)
        return values

    @contextlib.contextmanager
    def edit(self, index: int, access: Access = Access.UPDATE) -> Iterator[torch.Tensor]:
        values = self._scratch(index) if access is Access.REPLACE else self.read(index)
        yield values
        self._keep(index, values)

    def state(self, geometry: Geometry, dtype: torch.dtype, key: Hashable = None, fill: float = 0.0) -> Slabs:
        return self._weight.state(geometry, dtype, key, fill)

    def _keep(self, index: int, values: torch.Tensor) -> None:
        pieces.split_master(values, self._weight.fetch(index, Access.REPLACE), self._rest(index, Access.REPLACE))

    def _rest(self, index: int, access: Access) -> torch.Tensor | None:
        return None if self._weight.master is None else self._weight.master.fetch(index, access)
