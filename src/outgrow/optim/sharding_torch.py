"""The `Sharding` of PyTorch's own DTensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from outgrow.optim.sharding import Sharding


class TorchSharding(Sharding):
    def __init__(self, like: DTensor) -> None:
        super().__init__(like)
        self._mesh = like.device_mesh
        self._placements = tuple(Replicate() if p.is_partial() else p for p in like.placements)
        self.ranks = tuple(sorted(self._mesh.mesh.flatten().tolist()))
        cuts = [(p, n) for p, n in zip(self._placements, self._mesh.shape, strict=True) if n > 1 and p != Replicate()]
        splits = tuple((placement.dim, n) for placement, n in cuts if type(placement) is Shard)
        self.splits = splits if len(splits) == len(cuts) else None

    def own(self, x: Tensor) -> Tensor | None:
        if isinstance(x, DTensor) and (x.device_mesh, x.placements) == (self._mesh, self._placements):
            return _settled(x.to_local())
        return None

    def wrap(self, local: Tensor, shape: Sequence[int]) -> Tensor:
        size, stride = torch.Size(shape), torch.empty(shape, device="meta").stride()
        return DTensor.from_local(local.contiguous(), self._mesh, self._placements, shape=size, stride=stride)

    def coordinates(self) -> list[Tensor]:
        # PyTorch cuts the indices itself, because FSDP over tensor parallelism interleaves its pieces.
        def along(dim: int) -> Tensor:
            placements = [p if getattr(p, "dim", None) == dim else Replicate() for p in self._placements]
            indices = torch.arange(self.shape[dim]).view([-1 if d == dim else 1 for d in range(len(self.shape))])
            cut = distribute_tensor(indices, self._mesh, placements, src_data_rank=None)
            return _settled(cut.to_local()).flatten().cpu()

        return [along(dim) for dim in range(len(self.shape))]

    def _recut(self, x: Tensor) -> Tensor:
        if isinstance(x, DTensor) and x.device_mesh == self._mesh:
            return _settled(x.redistribute(placements=self._placements).to_local())
        return super()._recut(x)


def _settled(local: Any) -> Tensor:
    """PyTorch may return a collective that is still running."""
    settled: Tensor = local.wait() if hasattr(local, "wait") else local
    return settled
