"""Distributed tensors: the subclass, its rule table and redistribution."""

from typing import TYPE_CHECKING

from outgrow.tensor import composites as composites
from outgrow.tensor.create import distribute, from_local, local_map
from outgrow.tensor.dtensor import DTensor, has_piece, piece, taken_apart
from outgrow.tensor.register import register_rule
from outgrow.tensor.tracing import strict, trace

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor as TorchDTensor

__all__ = [
    "DTensor",
    "distribute",
    "from_local",
    "from_torch",
    "has_piece",
    "local_map",
    "piece",
    "register_rule",
    "strict",
    "taken_apart",
    "trace",
]


def from_torch(x: "TorchDTensor") -> DTensor:
    """PyTorch's own DTensor as ours, sharing memory where a `Layout` can express its placements. Differentiable."""
    from outgrow.tensor import interop

    return from_local(*interop.take_apart(x), x.shape)
