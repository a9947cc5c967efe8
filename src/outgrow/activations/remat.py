"""Saved activations that are one elementwise operator away from others that are saved anyway.

In a gated MLP and a norm written out in operators they are half of all bytes, and computing one again costs less than
its way to the disk and back.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from outgrow.errors import OutgrowError

_RESULTS_KEPT = 2
# By the name of the node that made the tensor: the operator, and the names under which the node saved its operands.
_OPERATORS: dict[str, Callable[[Any], tuple[Callable[..., torch.Tensor], tuple[str, ...]]]] = {
    "MulBackward0": lambda node: (torch.mul, ("self", "other")),
    "SiluBackward0": lambda node: (F.silu, ("self",)),
    "GeluBackward0": lambda node: (functools.partial(F.gelu, approximate=node._saved_approximate), ("self",)),
}


def checksum(storage: torch.UntypedStorage) -> int:
    word = torch.uint8 if storage.nbytes() % 8 else torch.int64
    return hash((storage.nbytes(), int(torch.empty(0, dtype=word, device=storage.device).set_(storage).sum())))


@dataclass(eq=False)
class Recipe:
    """The graph cannot tell that a tensor still is what its operator gave: a write through `.data` leaves no trace.

    So every result is checked against the `checksum` of the tensor as it was when it went out of use.
    """

    book: Cookbook
    operator: Callable[..., torch.Tensor]
    operands: tuple[Callable[[], torch.Tensor], ...]
    depth: int
    checksum: int
    made: torch.UntypedStorage | None = None

    def attempt(self) -> torch.UntypedStorage | None:
        operands = [operand() for operand in self.operands]
        with torch.no_grad(), torch.autocast(operands[0].device.type, enabled=False):
            made = self.operator(*operands).untyped_storage()
        if checksum(made) == self.checksum:
            return made
        self.book.trusted = False
        return None

    def make(self) -> torch.UntypedStorage:
        if (made := self.attempt() if self.made is None else self.made) is None:
            raise OutgrowError(
                "An activation was changed through `.data`, which the model's first call did not do, and was not kept. "
                "Run this batch again: from now on all activations are kept."
            )
        self.book.keep(self, made)
        return made


class Cookbook:
    """One model's recipes. Until `proven`, each is tried before it is relied on; one miss ends their use."""

    def __init__(self) -> None:
        self.trusted, self.proven = True, False
        self._recent: list[weakref.ref[Recipe]] = []

    def keep(self, recipe: Recipe, made: torch.UntypedStorage) -> None:
        """The last few results stay, because neighbouring nodes of the graph ask for the same ones."""
        if recipe.made is None and torch._C._current_graph_task_id() != -1:
            recipe.made = made
            self._recent.append(weakref.ref(recipe))
            if len(self._recent) > _RESULTS_KEPT and (oldest := self._recent.pop(0)()) is not None:
                oldest.made = None


def origin(tensor: torch.Tensor) -> tuple[Callable[..., torch.Tensor], list[Any]] | None:
    """The operator that made `tensor`'s memory, if it is a cheap one, and its operands as the hooks packed them."""
    node = (tensor if tensor._base is None else tensor._base).grad_fn
    if (recipe := getattr(node, "recipe", None)) is not None:  # a fused function, which saves just its operands
        return recipe, [getattr(saved, "data", None) for saved in getattr(node, "_raw_saved_tensors", ())]
    if node is None or (describe := _OPERATORS.get(type(node).__name__)) is None:
        return None
    operator, names = describe(node)
    return operator, [getattr(getattr(node, f"_raw_saved_{name}"), "data", None) for name in names]
