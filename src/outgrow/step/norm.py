"""The size of one rank's gradients, and whether they hold anything that no step has used."""

from __future__ import annotations

import weakref

import torch

from outgrow.optim import pieces
from outgrow.params import Gradient, Handle, whole_source


def sum_squares(parameters: list[torch.Tensor]) -> list[tuple[torch.Tensor, float]]:
    found, plain, grads = [], [], []
    for param in parameters:
        if (grad := param.grad) is None:
            continue
        if isinstance(grad, Handle) and isinstance(source := whole_source(grad), Gradient):
            found.append((param, source.sum_squares()))
        else:
            plain.append(param)
            grads.append(grad.coalesce().values() if grad.is_sparse else grad)
    return [*found, *zip(plain, pieces.sum_squares(grads), strict=True)]


class UsedGradients:
    """The gradients as a step left them."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        grads = (grad for param in parameters if (grad := param.grad) is not None)
        self._versions = [(weakref.ref(grad), grad._version) for grad in grads]

    def leaves_any(self, parameters: list[torch.Tensor]) -> bool:
        """Whether any gradient has changed since, to anything but zeros."""
        used = {id(grad()): version for grad, version in self._versions}
        changed = [p for p in parameters if (grad := p.grad) is not None and used.get(id(grad)) != grad._version]
        return any(total != 0 for _, total in sum_squares(changed))
