"""Tensors that the data-parallel ranks hold between them. To its user each is one whole tensor."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Iterator

import torch

from outgrow.memory import Access, Store
from outgrow.optim import pieces
from outgrow.parallel.partition import ZeroPartition
from outgrow.parallel.replicas import Gathering, Replicas
from outgrow.params import Geometry, Slabs, Stored, scratch
from outgrow.params.slabs import Master


class Sharded(Slabs):
    """Each rank keeps its `shard`. A read gathers a slab, so all ranks must make it."""

    collective = True

    def __init__(self, replicas: Replicas, split: ZeroPartition, shard: Slabs, name: str) -> None:
        super().__init__(shard.store, split.geometry, shard.dtype, shard.key)
        self.replicas, self.split, self.shard, self.name = replicas, split, shard, name

    @property
    def owned(self) -> Slabs:
        return self.shard

    @property
    def exact(self) -> Slabs:
        exact = self.shard.exact
        return self if exact is self.shard else Sharded(self.replicas, self.split, exact, self.name)

    def _start(self, index: int) -> Gathering:
        mine, flat = self.shard.read(index), self._scratch(index)
        pending = self.replicas.communicator.all_gather(self.split.parts(index, flat), mine, tag=self.name, wait=False)
        return Gathering(flat, mine, pending)

    def read(self, index: int) -> torch.Tensor:
        if isinstance(self.shard, Stored) and self.shard.kind == "weights":
            return self.replicas.gather((id(self), index), functools.partial(self._start, index))
        (gathering := self._start(index)).pending.wait()
        return gathering.flat

    @contextlib.contextmanager
    def edit(self, index: int, access: Access = Access.UPDATE) -> Iterator[torch.Tensor]:
        flat = self._scratch(index) if access is Access.REPLACE else self.read(index)
        yield flat
        self.replicas.drop_prefetched()
        self.replicas.check_alike(self.name, flat)
        with self.shard.edit(index, Access.REPLACE) as mine:
            mine.copy_(self.split.mine(index, flat))

    def state(self, geometry: Geometry, dtype: torch.dtype, key: Hashable = None, fill: float = 0.0) -> Slabs:
        split = self.split.like(geometry)
        shard = Stored(self.store, split.shard, dtype, "state", key, fill)
        return Sharded(self.replicas, split, shard, f"the state of {self.name}")

    def blank_twin(self, key: Hashable = None) -> Slabs:
        return Sharded(self.replicas, self.split, self.shard.blank_twin(key), self.name)


class Replicated(Stored):
    """Each rank keeps the whole weight. With a `split`, it updates only its own part, and keeps only that master."""

    def __init__(
        self,
        replicas: Replicas,
        split: ZeroPartition | None,
        name: str,
        store: Store,
        geometry: Geometry,
        dtype: torch.dtype,
        key: Hashable = None,
    ) -> None:
        super().__init__(store, geometry, dtype, "weights", key)
        self.replicas, self.split, self.name = replicas, split, name

    @property
    def owned(self) -> Slabs:
        return self if self.split is None else _Part(self, self.split)

    @property
    def exact(self) -> Slabs:
        return self if self.master is None else _ReplicatedMaster(self, self.master)

    def add_master(self) -> None:
        if (dtype := pieces.master_dtype(self.dtype)) is not None:
            self.master = Stored(self.store, self.owned.geometry, dtype, "state", (self.key, "master"))

    @contextlib.contextmanager
    def edit(self, index: int, access: Access = Access.UPDATE) -> Iterator[torch.Tensor]:
        flat = self.fetch(index, access)
        yield flat
        self.replicas.check_alike(self.name, flat)

    def state(self, geometry: Geometry, dtype: torch.dtype, key: Hashable = None, fill: float = 0.0) -> Slabs:
        if self.split is None:
            return super().state(geometry, dtype, key, fill)
        return Sharded(self.replicas, self.split, self.owned, self.name).state(geometry, dtype, key, fill)

    def blank_twin(self, key: Hashable = None) -> Slabs:
        twin = Replicated(self.replicas, self.split, self.name, self.store, self.geometry, self.dtype, key)
        if self.master is not None:
            twin.add_master()
        return twin

    def slabs_to_exchange(self) -> Iterator[list[torch.Tensor]]:
        if self.split is not None:
            for index in range(len(self.geometry)):
                yield self.split.parts(index, self.fetch(index, Access.UPDATE))


class _Part(Stored):
    """This rank's rows of a replicated weight, in that weight's own blocks."""

    def __init__(self, whole: Replicated, split: ZeroPartition) -> None:
        Slabs.__init__(self, whole.store, split.shard, whole.dtype, (whole.key, "part"))
        self.kind, self.due, self.master, self.pinned = "other", whole.due, whole.master, whole.pinned
        self.blocks, self._whole, self._split = whole.blocks, whole, split

    def __del__(self) -> None:
        """The blocks are not its to release."""

    def fetch(self, index: int, access: Access, *, to_host: bool = False) -> torch.Tensor:
        access = access if access is Access.READ else Access.UPDATE
        return self._split.mine(index, self._whole.fetch(index, access, to_host=to_host))


class _ReplicatedMaster(Master):
    def __init__(self, weight: Replicated, rest: Stored) -> None:
        super().__init__(weight, rest)
        self._whole, self.collective = weight, weight.split is not None

    def read(self, index: int) -> torch.Tensor:
        whole = self._whole
        if whole.split is None:
            return super().read(index)
        return Sharded(whole.replicas, whole.split, whole.owned.exact, whole.name).read(index)

    def _keep(self, index: int, values: torch.Tensor) -> None:
        whole = self._whole
        whole.replicas.check_alike(whole.name, values)
        if whole.split is None:
            return super()._keep(index, values)
        rest = scratch(self.store, len(values), self._rest.dtype, (self.key, "rest"))
        pieces.split_master(values, whole.fetch(index, Access.REPLACE), rest)
        self._rest.fetch(index, Access.REPLACE).copy_(whole.split.mine(index, rest))
