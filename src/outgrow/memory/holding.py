"""`Block`, the user's holder of one tensor. On disk it rests on the blocks of a store, as a model's tensors do."""

from __future__ import annotations

import os
import weakref
from pathlib import Path
from typing import NamedTuple

import torch

from outgrow.errors import InputError
from outgrow.layout import Box
from outgrow.memory.block import Access, StoreBlock
from outgrow.memory.disk import spill_folder
from outgrow.memory.ledger import Tier
from outgrow.memory.sizes import MIB
from outgrow.memory.store import Store

PLAIN = (torch.Tensor, torch.nn.Parameter)
_PIECE_BYTES = 8 * MIB
# A store's file, and the space that it takes, goes with the last tensor in it.
_stores: weakref.WeakValueDictionary[Path, Store] = weakref.WeakValueDictionary()


class Place(NamedTuple):
    """Where some bytes are. `memory` is an object that lives exactly as long as they do."""

    memory: object
    tier: Tier
    nbytes: int


class OnDisk:
    """A tensor's values in a spill file, converted to `dtype` piece by piece."""

    def __init__(self, values: torch.Tensor, dtype: torch.dtype, folder: str | os.PathLike[str] | None) -> None:
        self.shape = values.shape
        self.dtype = dtype
        self.nbytes = values.numel() * dtype.itemsize
        path = spill_folder(folder)
        self._store = store = _stores[path] = _stores.get(path) or Store(path, cache_bytes=0)
        parts = values.detach().reshape(-1).split(_PIECE_BYTES // dtype.itemsize)
        self._blocks = [StoreBlock(Box.whole(part.shape), dtype, "other", None) for part in parts]
        weakref.finalize(self, store.release, self._blocks)
        for block, part in zip(self._blocks, parts, strict=True):
            store.fetch(block, Access.REPLACE).copy_(part)
        self._leave_memory()

    def read(self, device: torch.device) -> torch.Tensor:
        values = torch.empty(self.shape, dtype=self.dtype, device=device)
        parts = values.view(-1).split([block.numel for block in self._blocks])
        for block, part in zip(self._blocks, parts, strict=True):
            part.copy_(self._store.fetch(block))
        self._leave_memory()
        return values

    def _leave_memory(self) -> None:
        self._store.settle()
        self._store.pool.trim(0)


class Block:
    """Holds one tensor in any tier. `disk` is the folder that it goes to; by default, a cache folder."""

    def __init__(self, tensor: torch.Tensor, *, disk: str | os.PathLike[str] | None = None) -> None:
        self._held: torch.Tensor | OnDisk = _checked(tensor, "og.Block()")
        self._folder = None if disk is None else spill_folder(disk)

    @property
    def payload(self) -> torch.Tensor:
        """The tensor itself. While it is on disk: a copy on the CPU, and writes to that are not kept."""
        return self._held.read(torch.device("cpu")) if isinstance(self._held, OnDisk) else self._held

    @property
    def tier(self) -> Tier:
        return place_of(self, "Block.tier").tier

    def __repr__(self) -> str:
        return f"Block(shape={tuple(self._held.shape)}, dtype={self._held.dtype}, tier={self.tier!r})"


def place_of(x: torch.Tensor | Block, call: str) -> Place:
    held = x._held if isinstance(x, Block) else _checked(x, call)
    if isinstance(held, OnDisk):
        return Place(held, "disk", held.nbytes)
    storage = held.untyped_storage()
    return Place(storage, "host" if held.is_cpu else "device", storage.nbytes())


def _checked(tensor: torch.Tensor, call: str) -> torch.Tensor:
    if type(tensor) not in PLAIN:
        raise InputError(
            f"{call}: got a {type(tensor).__name__}. Pass an ordinary tensor. Prepared models are placed and counted "
            "by themselves; of a distributed tensor, take .to_local().clone()."
        )
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise InputError(f"{call}: got a sparse, nested, quantized or meta tensor. Pass a dense one that has values.")
    return tensor
