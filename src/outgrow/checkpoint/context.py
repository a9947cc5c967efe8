"""What a save and a load both start from: the model, the ranks that take part, and memory for buffers."""

import weakref

import torch
from torch import Tensor, nn

from outgrow import comm, system
from outgrow.engine import budgeted_store, engine_of
from outgrow.errors import InputError
from outgrow.formats.files import aligned_bytes
from outgrow.layout import Box
from outgrow.memory import Access, StoreBlock
from outgrow.optim.sharding import sharding_of


def unwrapped(call: str, model: nn.Module) -> nn.Module:
    """The model without the wrapper of `torch.compile` or `DistributedDataParallel`, which would change its names."""
    if not isinstance(model, nn.Module):
        raise InputError(f"{call}: got a {type(model).__name__} as the model. Pass the path, then the model.")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(call, model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else unwrapped(call, compiled)


def ranks_of(call: str, model: nn.Module, *, reads_only: bool = False) -> tuple[comm.Group, int]:
    """The ranks that make the call together, and this one's place among all that hold the model."""
    if (engine := engine_of(model)) is not None:
        group = comm.Group(engine.group.ranks, name=call)
    elif reads_only and not any(sharding_of(parameter).ranks for parameter in model.parameters()):
        return comm.Group.alone(name=call), comm.rank()  # Each rank reads all of an ordinary model, and needs no other.
    else:
        group = comm.Group(name=call)
    return group, group.index


class BufferMemory:
    """Memory for the buffers of one save or load. Under a budget, the model's store makes room for it."""

    def __init__(self, call: str, model: nn.Module) -> None:
        self.call = call
        self.store = engine.store if (engine := engine_of(model)) else budgeted_store()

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
