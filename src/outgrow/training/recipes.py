"""Saved activations that are one elementwise operator away from others that are saved anyway.

In a gated MLP and a norm written out in operators they are half of all bytes, and computing one again costs less than
its way to the disk and back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

# By the name of the node that made the tensor: the operator, and the names under which the node saved its operands.
_OPERATORS: dict[str, Callable[[Any], tuple[Callable[..., torch.Tensor], tuple[str, ...]]]] = {
    "MulBackward0": lambda node: (torch.mul, ("self", "other")),
    "SiluBackward0": lambda node: (F.silu, ("self",)),
    "GeluBackward0": lambda node: (functools.partial(F.gelu, approximate=node._saved_approximate), ("self",)),
}


@dataclass(frozen=True)
class Recipe:
    operator: Callable[..., torch.Tensor]
    operands: tuple[Callable[[], torch.Tensor], ...]
    depth: int

    def make(self) -> torch.UntypedStorage:
        operands = [operand() for operand in self.operands]
        with torch.no_grad(), torch.autocast(operands[0].device.type, enabled=False):
            return self.operator(*operands).untyped_storage()

    def gives(self, storage: torch.UntypedStorage) -> bool:
        """The graph cannot tell: a write through `.data` leaves no trace in it."""
        made, word = self.make(), torch.uint8 if storage.nbytes() % 8 else torch.int64
        first, second = (torch.empty(0, dtype=word, device=storage.device).set_(each) for each in (made, storage))
        return made.nbytes() == storage.nbytes() and first.equal(second)


def origin(tensor: torch.Tensor) -> tuple[Callable[..., torch.Tensor], list[Any]] | None:
    """The operator that made `tensor`'s memory, if it is a cheap one, and its operands as the hooks packed them."""
    node = (tensor if tensor._base is None else tensor._base).grad_fn
    if node is None or (describe := _OPERATORS.get(type(node).__name__)) is None:
        return None
    operator, names = describe(node)
    return operator, [getattr(getattr(node, f"_raw_saved_{name}"), "data", None) for name in names]
