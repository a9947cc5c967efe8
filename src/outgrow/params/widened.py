"""A frozen weight that computes in fp32 and is kept in the 16 bits that it came in."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator

import torch

from outgrow.memory import Access
from outgrow.params.slabs import Slabs, Stored


class Widened(Slabs):
    """Shows `narrow` as fp32. `make_wide` gives a blank fp32 tensor that the ranks share as they share `narrow`."""

    def __init__(self, narrow: Slabs, make_wide: Callable[[], Slabs]) -> None:
        super().__init__(narrow.store, narrow.geometry, torch.float32, narrow.key)
        self.narrow, self.collective, self._make_wide = narrow, narrow.collective, make_wide

    def read_stored(self, index: int) -> torch.Tensor:
        """The slab in its 16 bits, for a kernel that widens as it goes."""
        return self.narrow.read(index)

    def read(self, index: int) -> torch.Tensor:
        stored = self.read_stored(index)
        return self._scratch(index).copy_(stored)

    @contextlib.contextmanager
    def edit(self, index: int, access: Access = Access.UPDATE) -> Iterator[torch.Tensor]:
        values = self._scratch(index) if access is Access.REPLACE else self.read(index)
        yield values
        # Another edit that was open at the same time may have widened it.
        if isinstance(self, Widened) and not values.to(self.narrow.dtype).float().equal(values):
            self.widen()
        with (self.narrow if isinstance(self, Widened) else self).edit(index, Access.REPLACE) as slab:
            slab.copy_(values)

    def blank_twin(self, key: Hashable = None) -> Slabs:
        return Widened(self.narrow.blank_twin(key), self._make_wide)

    def widen(self) -> None:
        """Becomes an ordinary fp32 weight, which can hold any value and can train. Needs no other rank."""
        wide = self._make_wide()
        old, new = held_here(self.narrow), held_here(wide)
        for index in range(len(old.geometry)):
            values = old.read(index)
            new.fetch(index, Access.REPLACE).copy_(values)
        # Every view of the weight refers to this object, so it is the one that has to change.
        self.__class__, wide.__class__ = type(wide), type(self)  # type: ignore[assignment]
        self.__dict__, wide.__dict__ = wide.__dict__, self.__dict__


def held_here(weight: Slabs) -> Stored:
    """The blocks that this rank keeps of a weight: its shard, or all."""
    held = weight.owned if weight.collective else weight
    assert isinstance(held, Stored)
    return held
