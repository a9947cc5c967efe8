"""A tensor-parallel tensor as one whole tensor, for an optimizer that may need whole matrices.

Running such an optimizer on the pieces would add its 16-bit products in another order, which Muon magnifies.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator

import torch

from outgrow import comm
from outgrow.layout import Box, Layout
from outgrow.memory import Access
from outgrow.parallel.shared import Replicated, Sharded
from outgrow.params import Geometry, Handle, Slabs, whole_source
from outgrow.params.widened import Widened
from outgrow.tensor import DTensor, from_local, piece


class Joined(Slabs):
    """One slab. A read gathers it, and an edit keeps this rank's `piece` of it."""

    collective = True

    def __init__(self, piece: Slabs, layout: Layout, shape: tuple[int, ...]) -> None:
        super().__init__(piece.store, Geometry.of(torch.empty(shape, device="meta")), piece.dtype, piece.key)
        self._piece, self._layout = piece, layout

    def read(self, index: int) -> torch.Tensor:
        shape = self.geometry.shape
        self.store.make_room(self.geometry.numel * self.dtype.itemsize, f"Gathering a tensor of shape {shape}")
        return from_local(Handle(self._piece).fetched(), self._layout, shape).to_global().contiguous().view(-1)

    @contextlib.contextmanager
    def edit(self, index: int, access: Access = Access.UPDATE) -> Iterator[torch.Tensor]:
        yield (flat := self.read(index))
        mine = flat.view(self.geometry.shape)[self._layout.box(self.geometry.shape, comm.rank()).slices()]
        for at, box in enumerate(self._piece.geometry.boxes):
            with self._piece.edit(at, Access.REPLACE) as slab:
                self._piece.geometry.shaped(at, slab).copy_(mine[box.slices()])

    def state(self, geometry: Geometry, dtype: torch.dtype, key: Hashable = None, fill: float = 0.0) -> Slabs:
        return Joined(self._piece.state(self._piece.geometry, dtype, key, fill), self._layout, self.geometry.shape)


def owned_slabs(source: Slabs) -> tuple[Slabs, tuple[Box, ...]]:
    """What this rank owns of `source`, at the highest precision that is kept, and the box of `source` in each slab."""
    if isinstance(source, Widened):
        return owned_slabs(source.narrow)
    if isinstance(source, Joined):
        slabs, boxes = owned_slabs(source._piece)
        outer = source._layout.box(source.geometry.shape, comm.rank())
        return slabs, tuple(box.inside(outer) for box in boxes)
    if isinstance(source, Sharded | Replicated) and source.split is not None:
        return source.owned.exact, source.split.boxes
    return source.owned.exact, source.geometry.boxes


def exact_source(tensor: torch.Tensor) -> Slabs | None:
    """All of a stored tensor, at the highest precision that is kept, whichever ranks hold it."""
    if isinstance(tensor, DTensor) and (local := whole_source(piece(tensor))) is not None:
        return Joined(local.exact, tensor.dist_layout, tuple(tensor.shape))
    return None if (source := whole_source(tensor)) is None else source.exact
