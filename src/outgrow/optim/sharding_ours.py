"""The `Sharding` of `og.DTensor`."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from outgrow import comm
from outgrow.errors import InputError
from outgrow.layout import Layout
from outgrow.optim.sharding import Sharding, whole
from outgrow.tensor import DTensor, distribute, from_local, piece


class OurSharding(Sharding):
    def __init__(self, like: DTensor) -> None:
        super().__init__(like)
        mesh, shard = like.dist_layout.mesh, like.dist_layout.shard
        self._layout, self.ranks = Layout(mesh, shard), tuple(sorted(mesh.ranks))
        self.splits = tuple((d, mesh.size(axis)) for d, axes in shard.items() for axis in axes if mesh.size(axis) > 1)

    def own(self, x: Any) -> Tensor | None:
        if isinstance(x, DTensor) and x.dist_layout == self._layout:
            with contextlib.suppress(InputError):  # a view without memory of its own
                return piece(x)
        return None

    def wrap(self, local: Tensor, shape: Sequence[int]) -> Tensor:
        return from_local(local, self._layout, shape)

    def coordinates(self) -> list[Tensor]:
        box = self._layout.box(self.shape, comm.rank())
        return [torch.arange(start, start + n, device="cpu") for start, n in zip(box.start, box.shape, strict=True)]

    def _recut(self, x: Tensor) -> Tensor:
        return distribute(x if isinstance(x, DTensor) else whole(x), self._layout).to_local()
