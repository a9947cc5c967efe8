"""One view of plain tensors, our distributed tensors and PyTorch's: the piece that this rank updates."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from outgrow import comm
from outgrow.kernels.quantize import QUANT_BLOCK, Blocks, block_count

_OURS, _TORCH = "outgrow.tensor", "torch.distributed.tensor"


class Sharding:
    """How a tensor is cut, with any pending sum carried out. This base is a plain tensor: whole on every rank."""

    ranks: tuple[int, ...] = ()
    """Those that hold pieces; none for a plain tensor."""
    splits: tuple[tuple[int, int], ...] | None = ()
    """Each `torch.chunk` that cuts it, as (dim, parts), outermost first; None if it is cut in some other way."""

    def __init__(self, like: Tensor) -> None:
        self.shape = like.shape

    def own(self, x: Tensor) -> Tensor | None:
        """The memory of `x` on this rank, if `x` is cut this way."""
        return None if _is_from(x, _OURS) or _is_from(x, _TORCH) else x

    def read(self, x: Tensor) -> Tensor:
        """This rank's piece of any tensor of this shape; a copy if it is cut differently."""
        local = self.own(x)
        return self._recut(x) if local is None else local

    def wrap(self, local: Tensor, shape: Sequence[int]) -> Tensor:
        return local

    def coordinates(self) -> list[Tensor]:
        """For each dim, the indices that this rank's piece has in the whole."""
        return [torch.arange(size, device="cpu") for size in self.shape]

    @contextlib.contextmanager
    def writing(self, x: Tensor) -> Iterator[Tensor]:
        """This rank's piece of `x`, to be updated in place."""
        local = self.own(x)
        if local is not None:
            yield local
            torch.autograd.graph.increment_version(x)
            return
        local = self._recut(x).clone()
        yield local
        result, target = self.wrap(local, x.shape), sharding_of(x)
        x.copy_(target.wrap(target.read(result), x.shape))

    def block_range(self) -> slice | None:
        """The 8-bit blocks that make up this rank's piece, if no rank's piece cuts through one."""
        if self.splits is None or any(dim != 0 for dim, _ in self.splits):
            return None
        if not self.splits:
            return slice(None) if not self.ranks or comm.rank() in self.ranks else slice(0)
        row_numel, lengths = math.prod(self.shape[1:]), [self.shape[0]]
        for _, parts in self.splits:
            lengths = [len(rows) for n in lengths if n for rows in torch.empty(n, device="meta").chunk(parts)]
        if any(length * row_numel % QUANT_BLOCK for length in lengths[:-1]):
            return None
        rows = self.coordinates()[0]
        first = int(rows[0]) * row_numel // QUANT_BLOCK if len(rows) else 0
        return slice(first, first + block_count(len(rows) * row_numel))

    def _recut(self, x: Tensor) -> Tensor:
        local = whole(x)
        for dim, indices in enumerate(self.coordinates()[: x.ndim] if self.ranks else ()):
            local = local.index_select(dim, indices.to(local.device))
        return local


class SharedBlocks(Blocks):
    """The 8-bit blocks of a piece whose neighbours in a block may be on other ranks. Scales cover the whole tensor."""

    def __init__(self, sharding: Sharding, device: torch.device) -> None:
        indices = torch.zeros((), dtype=torch.int64, device=device)
        for size, coordinates in zip(sharding.shape, sharding.coordinates(), strict=True):
            indices = indices[..., None] * size + coordinates.to(device)
        self._blocks, self._places = indices.flatten() // QUANT_BLOCK, indices.flatten() % QUANT_BLOCK
        self._count, self._ranks = block_count(math.prod(sharding.shape)), sharding.ranks

    def spread(self, per_block: Tensor) -> Tensor:
        return per_block[self._blocks]

    def by_place(self, per_place: Tensor) -> Tensor:
        return per_place[self._places]

    def largest(self, sizes: Tensor) -> Tensor:
        tops = sizes.new_zeros(self._count).scatter_reduce_(0, self._blocks, sizes, "amax")
        if comm.rank() in self._ranks:
            comm.communicator(self._ranks).all_reduce(tops, "max", tag="scales of 8-bit optimizer state")
        return tops


def sharding_of(x: Any) -> Sharding:
    if _is_from(x, _OURS):
        from outgrow.optim.sharding_ours import OurSharding

        return OurSharding(x)
    if _is_from(x, _TORCH):
        from outgrow.optim.sharding_torch import TorchSharding

        return TorchSharding(x)
    return Sharding(x)


def whole(x: Any) -> Tensor:
    """Any tensor as a plain one."""
    plain: Tensor = x.to_global() if _is_from(x, _OURS) else x.full_tensor() if _is_from(x, _TORCH) else x
    return plain


def _is_from(x: object, package: str) -> bool:
    # These packages are slow to import, and nobody has one of their tensors before they are.
    return isinstance(x, getattr(sys.modules.get(package), "DTensor", ()))
