"""One view of plain tensors, `og.DTensor` and PyTorch's `DTensor`: the piece that this rank updates.

Both packages of distributed tensors are slow to import, and nobody has one of their tensors before they are imported.
So they are imported where they are used.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from outgrow import comm
from outgrow.errors import InputError
from outgrow.kernels.quantize import QUANT_BLOCK, Blocks, block_count
from outgrow.layout import Box, Grid, Layout

_OURS = "outgrow.tensor"
_TORCH = "torch.distributed.tensor"


class Sharding:
    """How a tensor is cut, with any pending sum carried out. This base is a plain tensor: whole on every rank."""

    ranks: tuple[int, ...] = ()
    """The ranks that hold pieces; none for a plain tensor."""
    layout: Layout | None = None
    """None for a plain tensor, and where PyTorch cuts in a way that no `Layout` describes."""

    def __init__(self, like: Tensor) -> None:
        self.shape = like.shape

    @property
    def box(self) -> Box | None:
        """The part of the whole that this rank's piece is; None if the ranks' pieces interleave."""
        return Box.whole(self.shape) if self.layout is None else self.layout.box(self.shape, comm.rank())

    def coordinates(self) -> list[Tensor]:
        """For each dim, the indices that this rank's piece has in the whole."""
        box = self.box
        assert box is not None
        return [torch.arange(start, start + n, device="cpu") for start, n in zip(box.start, box.shape, strict=True)]

    def own(self, x: Tensor) -> Tensor | None:
        """The memory of `x` on this rank, if `x` is cut this way."""
        return None if _is_from(x, _OURS) or _is_from(x, _TORCH) else x

    def read(self, x: Tensor) -> Tensor:
        """This rank's piece of any tensor of this shape; a copy if it is cut differently."""
        local = self.own(x)
        return self._recut(x) if local is None else local

    def wrap(self, local: Tensor, shape: Sequence[int]) -> Tensor:
        """The tensor of `shape`, cut this way, of which `local` is this rank's piece."""
        return local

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
        target = sharding_of(x)
        x.copy_(target.wrap(target.read(self.wrap(local, x.shape)), x.shape))

    def block_range(self) -> slice | None:
        """The 8-bit blocks that make up this rank's piece, if no rank's piece cuts through one."""
        if not self.ranks:
            return slice(None)
        if self.layout is None or not self.layout.cuts_between_blocks(self.shape, QUANT_BLOCK):
            return None
        box = self.layout.box(self.shape, comm.rank())
        first = box.start[0] * math.prod(self.shape[1:]) // QUANT_BLOCK if box.start and box.numel else 0
        return slice(first, first + block_count(box.numel))

    def _recut(self, x: Tensor) -> Tensor:
        local: Tensor = whole(x)
        for dim, indices in enumerate(self.coordinates()[: x.ndim] if self.ranks else ()):
            local = local.index_select(dim, indices.to(local.device))
        return local


class _OurSharding(Sharding):
    layout: Layout

    def __init__(self, like: Any) -> None:
        super().__init__(like)
        self.layout = Layout(like.dist_layout.mesh, like.dist_layout.shard)
        self.ranks = tuple(sorted(self.layout.mesh.ranks))

    def own(self, x: Tensor) -> Tensor | None:
        from outgrow.tensor import DTensor, piece

        if isinstance(x, DTensor) and x.dist_layout == self.layout:
            with contextlib.suppress(InputError):  # a view without memory of its own
                return piece(x)
        return None

    def wrap(self, local: Tensor, shape: Sequence[int]) -> Tensor:
        from outgrow.tensor import from_local

        return from_local(local, self.layout, shape)

    def _recut(self, x: Tensor) -> Tensor:
        from outgrow.tensor import DTensor, distribute

        return distribute(x if isinstance(x, DTensor) else whole(x), self.layout).to_local()


class _TorchSharding(Sharding):
    def __init__(self, like: Any) -> None:
        from torch.distributed.tensor import Replicate, Shard

        super().__init__(like)
        self._mesh = like.device_mesh
        self._placements = tuple(Replicate() if p.is_partial() else p for p in like.placements)
        grid = Grid({str(axis): n for axis, n in enumerate(self._mesh.shape)}, self._mesh.mesh.flatten().tolist())
        self.ranks = tuple(sorted(grid.ranks))
        by_axis = zip(grid.axes, self._placements, strict=True)
        cuts: dict[str, Any] = {axis: p for axis, p in by_axis if grid.size(axis) > 1 and p != Replicate()}
        if all(type(cut) is Shard for cut in cuts.values()):
            shard = {cut.dim: [axis for axis in cuts if cuts[axis].dim == cut.dim] for cut in cuts.values()}
            self.layout = Layout(grid, shard)

    @property
    def box(self) -> Box | None:
        if self.layout is not None:
            return super().box
        coordinates = self.coordinates()
        if any(len(indices) and indices[-1] - indices[0] + 1 != len(indices) for indices in coordinates):
            return None
        start = tuple(int(indices[0]) if len(indices) else 0 for indices in coordinates)
        return Box(start, tuple(map(len, coordinates)))

    def coordinates(self) -> list[Tensor]:
        from torch.distributed.tensor import Replicate, distribute_tensor

        # PyTorch cuts the indices itself, because FSDP over tensor parallelism interleaves its pieces.
        def along(dim: int) -> Tensor:
            placements = [p if getattr(p, "dim", None) == dim else Replicate() for p in self._placements]
            indices = torch.arange(self.shape[dim]).view([-1 if d == dim else 1 for d in range(len(self.shape))])
            return _local(distribute_tensor(indices, self._mesh, placements, src_data_rank=None)).flatten().cpu()

        return [along(dim) for dim in range(len(self.shape))]

    def own(self, x: Any) -> Tensor | None:
        if _is_from(x, _TORCH) and (x.device_mesh, x.placements) == (self._mesh, self._placements):
            return _local(x)
        return None

    def wrap(self, local: Tensor, shape: Sequence[int]) -> Tensor:
        from torch.distributed.tensor import DTensor

        like = torch.empty(shape, device="meta")
        local = local.contiguous()
        return DTensor.from_local(local, self._mesh, self._placements, shape=like.shape, stride=like.stride())

    def _recut(self, x: Any) -> Tensor:
        if _is_from(x, _TORCH) and x.device_mesh == self._mesh:
            return _local(x.redistribute(placements=self._placements))
        return super()._recut(x)


class SharedBlocks(Blocks):
    """The 8-bit blocks of a piece whose neighbours in a block may be on other ranks. Scales cover the whole tensor."""

    def __init__(self, sharding: Sharding, device: torch.device) -> None:
        indices = torch.zeros((), dtype=torch.int64, device=device)
        for size, coordinates in zip(sharding.shape, sharding.coordinates(), strict=True):
            indices = indices[..., None] * size + coordinates.to(device)
        self._blocks = indices.flatten() // QUANT_BLOCK
        self._places = indices.flatten() % QUANT_BLOCK
        self._sharding = sharding

    def spread(self, per_block: Tensor) -> Tensor:
        return per_block[self._blocks]

    def by_place(self, per_place: Tensor) -> Tensor:
        return per_place[self._places]

    def largest(self, sizes: Tensor) -> Tensor:
        tops = sizes.new_zeros(block_count(self._sharding.shape.numel()))
        tops.scatter_reduce_(0, self._blocks, sizes, "amax")
        if comm.rank() in self._sharding.ranks:
            comm.communicator(self._sharding.ranks).all_reduce(tops, "max", tag="scales of 8-bit optimizer state")
        return tops


def sharding_of(x: Tensor) -> Sharding:
    if _is_from(x, _OURS):
        return _OurSharding(x)
    return _TorchSharding(x) if _is_from(x, _TORCH) else Sharding(x)


def whole(x: Any) -> Any:
    """A distributed tensor as a plain one; anything else as it is."""
    if _is_from(x, _OURS):
        return x.to_global()
    return x.full_tensor() if _is_from(x, _TORCH) else x


def _is_from(x: object, package: str) -> bool:
    return isinstance(x, getattr(sys.modules.get(package), "DTensor", ()))


def _local(x: Any) -> Tensor:
    """The piece of one of PyTorch's distributed tensors, which may be a collective that is still running."""
    local: Tensor = x.to_local()
    return local.wait() if hasattr(local, "wait") else local
