"""Tensors that several ranks hold between them. To its user each is one whole tensor, in slabs.

`Replicated` is a weight up to ZeRO stage 2. `Sharded` is a weight at stage 3, and optimizer state from stage 1.
`TensorParallelSlabs` lies over either, for the few users that need the whole of a tensor-parallel weight.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Iterator

import torch

from outgrow import comm
from outgrow.layout import Box, Layout
from outgrow.memory import Access, Store
from outgrow.optim import pieces
from outgrow.parallel.partition import ZeroPartition
from outgrow.parallel.replicas import AllGather, Replicas
from outgrow.params import Encoded, Geometry, Handle, Slabs, Stored, scratch, whole_source
from outgrow.params.slabs import Master
from outgrow.tensor import DTensor, from_local, piece


class Sharded(Slabs):
    """Each rank keeps its `shard`. A read gathers a slab, so all ranks must make it."""

    collective = True

    def __init__(self, replicas: Replicas, partition: ZeroPartition, shard: Slabs, name: str) -> None:
        super().__init__(shard.store, partition.geometry, shard.dtype, shard.key)
        self.replicas = replicas
        self.partition = partition
        self.shard = shard
        self.name = name

    @property
    def owned(self) -> Slabs:
        return self.shard

    @property
    def rounds_stochastically(self) -> bool:
        return self.shard.rounds_stochastically

    @property
    def exact(self) -> Slabs:
        exact = self.shard.exact
        return self if exact is self.shard else Sharded(self.replicas, self.partition, exact, self.name)

    def _all_gather(self, index: int) -> AllGather:
        mine = self.shard.read(index)
        flat = self._scratch(index)
        parts = self.partition.parts(index, flat)
        return AllGather(self.replicas.communicator.all_gather(parts, mine, tag=self.name, wait=False), flat, mine)

    def read(self, index: int) -> torch.Tensor:
        if isinstance(self.shard, Stored) and self.shard.kind == "weights":
            return self.replicas.gather((id(self), index), functools.partial(self._all_gather, index))
        all_gather = self._all_gather(index)
        all_gather.work.wait()
        return all_gather.output

    @contextlib.contextmanager
    def edit(self, index: int, access: Access = Access.UPDATE) -> Iterator[torch.Tensor]:
        flat = self._scratch(index) if access is Access.REPLACE else self.read(index)
        yield flat
        self.replicas.drop_prefetched()
        self.replicas.check_write(self.name, flat)
        self.shard.write(index, self.partition.mine(index, flat))

    def state(self, geometry: Geometry, dtype: torch.dtype, key: Hashable = None, fill: float = 0.0) -> Slabs:
        partition = self.partition.like(geometry)
        shard = Stored(self.store, partition.shard, dtype, "state", key, fill)
        return Sharded(self.replicas, partition, shard, f"the state of {self.name}")

    def empty_like(self, key: Hashable = None) -> Slabs:
        return Sharded(self.replicas, self.partition, self.shard.empty_like(key), self.name)


class Replicated(Stored):
    """Each rank keeps the whole weight. With a `partition`, it updates its own part, and keeps that master."""

    def __init__(
        self,
        replicas: Replicas,
        partition: ZeroPartition | None,
        name: str,
        store: Store,
        geometry: Geometry,
        dtype: torch.dtype,
        key: Hashable = None,
    ) -> None:
        super().__init__(store, geometry, dtype, "weights", key)
        self.replicas = replicas
        self.partition = partition
        self.name = name

    @property
    def owned(self) -> Slabs:
        return self if self.partition is None else _OwnedRows(self, self.partition)

    @property
    def exact(self) -> Slabs:
        return self if self.master is None and self.rounding_seed is None else _ReplicatedMaster(self)

    @contextlib.contextmanager
    def edit(self, index: int, access: Access = Access.UPDATE) -> Iterator[torch.Tensor]:
        flat = self.fetch(index, access)
        yield flat
        self.replicas.check_write(self.name, flat)

    def state(self, geometry: Geometry, dtype: torch.dtype, key: Hashable = None, fill: float = 0.0) -> Slabs:
        if self.partition is None:
            return super().state(geometry, dtype, key, fill)
        return Sharded(self.replicas, self.partition, self.owned, self.name).state(geometry, dtype, key, fill)

    def empty_like(self, key: Hashable = None) -> Slabs:
        twin = Replicated(self.replicas, self.partition, self.name, self.store, self.geometry, self.dtype, key)
        twin.rounding_seed = self.rounding_seed
        if self.master is not None:
            twin.add_master()
        return twin

    def slabs_to_exchange(self) -> Iterator[list[torch.Tensor]]:
        """For `Replicas.exchange`, once each rank has written its own part."""
        if self.partition is not None:
            for index in range(len(self.geometry)):
                yield self.partition.parts(index, self.fetch(index, Access.UPDATE))


class _OwnedRows(Stored):
    """This rank's rows of a replicated weight, in that weight's own blocks."""

    def __init__(self, whole: Replicated, partition: ZeroPartition) -> None:
        Slabs.__init__(self, whole.store, partition.shard, whole.dtype, (whole.key, "part"))
        self.kind = "other"
        self.blocks = whole.blocks
        self.deferred = whole.deferred
        self.master = whole.master
        self.rounding_seed = whole.rounding_seed
        self.pinned = whole.pinned
        self._whole = whole
        self._partition = partition

    def __del__(self) -> None:
        """The blocks are not its to release."""

    def fetch(self, index: int, access: Access, *, to_host: bool = False) -> torch.Tensor:
        if access is Access.REPLACE:  # the block also holds the other ranks' rows
            access = Access.UPDATE
        return self._partition.mine(index, self._whole.fetch(index, access, to_host=to_host))


class _ReplicatedMaster(Master):
    """The fp32 value of a replicated 16-bit weight. Under a partition each rank has the extra bits of its rows."""

    def __init__(self, weight: Replicated) -> None:
        super().__init__(weight)
        self._whole = weight
        self.collective = weight.partition is not None and weight.master is not None

    def read(self, index: int) -> torch.Tensor:
        whole = self._whole
        if whole.partition is None or whole.master is None:
            return super().read(index)
        return Sharded(whole.replicas, whole.partition, whole.owned.exact, whole.name).read(index)

    def _keep(self, index: int, values: torch.Tensor) -> None:
        whole = self._whole
        whole.replicas.check_write(whole.name, values)
        if whole.partition is None or whole.master is None:
            return super()._keep(index, values)
        rest = scratch(self.store, len(values), whole.master.dtype, (self.key, "rest"))
        pieces.split_master(values, whole.fetch(index, Access.REPLACE), rest)
        whole.master.fetch(index, Access.REPLACE).copy_(whole.partition.mine(index, rest))


class TensorParallelSlabs(Slabs):
    """A tensor-parallel tensor as one slab. A read gathers it, and an edit keeps this rank's `piece` of it.

    An optimizer's own code sees this. On the pieces it would add 16-bit products in another order, which Muon
    magnifies.
    """

    collective = True

    def __init__(self, piece: Slabs, layout: Layout, shape: tuple[int, ...]) -> None:
        super().__init__(piece.store, Geometry.of(torch.empty(shape, device="meta")), piece.dtype, piece.key)
        self._piece = piece
        self._layout = layout
        self.box = layout.box(shape, comm.rank())

    def read(self, index: int) -> torch.Tensor:
        shape = self.geometry.shape
        self.store.make_room(self.geometry.numel * self.dtype.itemsize, f"Gathering a tensor of shape {shape}")
        return from_local(Handle(self._piece).fetched(), self._layout, shape).to_global().contiguous().view(-1)

    @contextlib.contextmanager
    def edit(self, index: int, access: Access = Access.UPDATE) -> Iterator[torch.Tensor]:
        flat = self.read(index)
        yield flat
        mine = flat.view(self.geometry.shape)[self.box.slices()]
        for at, box in enumerate(self._piece.geometry.boxes):
            with self._piece.edit(at, Access.REPLACE) as slab:
                self._piece.geometry.shaped(at, slab).copy_(mine[box.slices()])

    def state(self, geometry: Geometry, dtype: torch.dtype, key: Hashable = None, fill: float = 0.0) -> Slabs:
        own = self._piece.state(self._piece.geometry, dtype, key, fill)
        return TensorParallelSlabs(own, self._layout, self.geometry.shape)


def owned_slabs(source: Slabs) -> tuple[Slabs, tuple[Box, ...]]:
    """What this rank owns of `source`, at the highest precision that is kept, and the box of `source` in each slab."""
    if isinstance(source, Encoded):
        return owned_slabs(source.stored)
    if isinstance(source, TensorParallelSlabs):
        slabs, boxes = owned_slabs(source._piece)
        return slabs, tuple(box.inside(source.box) for box in boxes)
    owned = source.owned if source.rounds_stochastically else source.owned.exact
    if isinstance(source, Sharded | Replicated) and source.partition is not None:
        return owned, source.partition.boxes
    return owned, source.geometry.boxes


def exact_source(tensor: torch.Tensor) -> Slabs | None:
    """All of a stored tensor, at the highest precision that is kept, whichever ranks hold it."""
    if isinstance(tensor, DTensor) and (local := whole_source(piece(tensor))) is not None:
        return TensorParallelSlabs(local.exact, tensor.dist_layout, tuple(tensor.shape))
    return None if (source := whole_source(tensor)) is None else source.exact
