"""What a save and a load both start from: the ranks that take part, and the memory that they may use."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from outgrow import comm, system
from outgrow.errors import InputError
from outgrow.formats.files import aligned_bytes
from outgrow.layout import Box
from outgrow.memory import Access, StoreBlock
from outgrow.optim.sharding import sharding_of
from outgrow.parallel.team import team_of, together
from outgrow.planning import inputs as planning


def unwrapped(model: nn.Module) -> nn.Module:
    """Without what `torch.compile` or `DistributedDataParallel` puts around it, and before each of its names."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    compiled = getattr(model, "_modules", {}).get("_orig_mod")
    return model if compiled is None else unwrapped(compiled)


class Setting:
    def __init__(self, call: str, model: nn.Module, *, reads_only: bool = False) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"{call}: got a {type(model).__name__} as the model. Pass the path, then the model.")
        self.call, self.team = call, team_of(model)
        own = next((planning.stores[module] for module in model.modules() if module in planning.stores), None)
        self.store = own or planning.budgeted_store()
        self.index, self.ranks = 0, None
        if self.team is not None:
            self.ranks = self.team.everyone
        elif own is None and comm.world_size() > 1:
            self.index = comm.rank()
            # Each rank reads all of an ordinary model, so it can do that alone.
            if not reads_only or any(sharding_of(parameter).ranks for parameter in model.parameters()):
                self.ranks = comm.communicator()
        if self.ranks is not None:
            self.index = self.ranks.index

    def gather(self, value: Any) -> list[Any]:
        return [value] if self.ranks is None else self.ranks.gather_objects(value, tag=self.call)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        agreeing = contextlib.nullcontext() if self.ranks is None else together(self.ranks, self.call)
        with agreeing, torch.inference_mode(False), torch.no_grad():
            yield

    def begin(self, buffer_bytes: int) -> None:
        """Tells the store that blocks come in another order than in a step, and frees memory for the buffers."""
        if self.store is not None and self.store.spills:
            self.store.begin(self.call)
        self.make_room(buffer_bytes)

    def make_room(self, nbytes: int) -> None:
        if self.store is not None:
            self.store.make_room(nbytes, self.call)

    def spare_bytes(self) -> int:
        """Memory that may be borrowed for a while, through `borrow`, and leave enough for a step."""
        free = system.available_bytes() // (2 * comm.local_world_size())
        if self.store is None or self.store.disk is None:
            return free
        if self.store.device.type != "cpu":
            return 0
        # Blocks make way for it, and a step can always be taken with most of them on disk.
        capacity = self.store.capacity_bytes
        return min(free, capacity // 2, max(0, capacity - self.store.usage(None)) + capacity // 8)

    def borrow(self, nbytes: int) -> Tensor:
        """Whole pages. Under a budget they are a block in use, which the store counts and cannot evict."""
        if self.store is None or self.store.disk is None or self.store.device.type != "cpu":
            return aligned_bytes(nbytes)
        block = StoreBlock(Box.whole((nbytes,)), torch.uint8, "other", (self.call, "buffer"))
        pages = self.store.fetch(block, Access.REPLACE, self.call)
        weakref.finalize(pages, self.store.release, [block]).atexit = False
        return pages
