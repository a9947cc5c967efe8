"""Rematerialisation: computing a saved activation again from others that are saved anyway, by one cheap operator.

In a gated MLP and a norm written out in operators these are half of all bytes, and computing one again costs less than
its way to the disk and back. The graph cannot tell that a tensor still is what its operator gave, since a write through
`.data` leaves no trace. So every result is checked against a checksum of the tensor as it went out of use.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

from outgrow._torch import in_backward
from outgrow.activations.saved import checksum
from outgrow.errors import OutgrowError

Operator = Callable[..., torch.Tensor]
Origin = tuple[Operator, list[Any]]
_RESULTS_KEPT = 2
# By the name of the node that made the tensor: the operator, and the names under which the node saved its operands.
_OPERATORS: dict[str, Callable[[Any], tuple[Operator, tuple[str, ...]]]] = {
    "MulBackward0": lambda node: (torch.mul, ("self", "other")),
    "SiluBackward0": lambda node: (F.silu, ("self",)),
    "GeluBackward0": lambda node: (functools.partial(F.gelu, approximate=node._saved_approximate), ("self",)),
}


def storage_checksum(storage: torch.UntypedStorage) -> int:
    return int(checksum(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)))


def origin_of(tensor: torch.Tensor) -> Origin | None:
    """The operator that made `tensor`'s memory, if it is a cheap one, and its operands as the hooks packed them."""
    node = (tensor if tensor._base is None else tensor._base).grad_fn
    if (operator := getattr(node, "remat", None)) is not None:  # a fused function, which saves just its operands
        return operator, [getattr(saved, "data", None) for saved in getattr(node, "_raw_saved_tensors", ())]
    if (describe := _OPERATORS.get(type(node).__name__)) is None:
        return None
    operator, names = describe(node)
    return operator, [getattr(getattr(node, f"_raw_saved_{name}"), "data", None) for name in names]


@dataclass
class RematRules:
    """Whether one model may rematerialise. Until `proven`, each `Remat` is tried first. One miss ends their use."""

    trusted: bool = True
    proven: bool = False
    cached: "list[weakref.ref[Remat]]" = field(default_factory=list)


@dataclass(eq=False)
class Remat:
    """How to compute one storage again. `depth` is the length of the longest chain of these that ends here."""

    rules: RematRules
    operator: Operator
    operands: list[Callable[[], torch.Tensor]]
    depth: int
    checksum: int
    result: torch.UntypedStorage | None = None

    def attempt(self) -> torch.UntypedStorage | None:
        """The operator's result, or None if that is not the original."""
        operands = [operand() for operand in self.operands]
        with torch.no_grad(), torch.autocast(operands[0].device.type, enabled=False):
            result = self.operator(*operands).untyped_storage()
        if storage_checksum(result) == self.checksum:
            return result
        self.rules.trusted = False
        return None

    def compute(self) -> torch.UntypedStorage:
        if self.result is not None:
            return self.result
        if (result := self.attempt()) is None:
            raise OutgrowError(
                "An activation was changed through `.data`, which the model's first call did not do, and was not kept. "
                "Run this batch again: from now on all activations are kept."
            )
        # In backward the last few results stay, because neighbouring nodes of the graph ask for the same ones.
        if in_backward():
            self.result = result
            self.rules.cached.append(weakref.ref(self))
            if len(self.rules.cached) > _RESULTS_KEPT and (oldest := self.rules.cached.pop(0)()) is not None:
                oldest.result = None
        return result
