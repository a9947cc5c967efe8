"""What a step does with `.grad`, be it a plain tensor or a handle."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence

import torch

from outgrow.parallel import DistributedGrad, local_part
from outgrow.params import Gradient, Handle, gradient, whole_source


def sum_squares(params: Sequence[torch.Tensor]) -> list[float]:
    """The sum of squares of each parameter's gradient on this rank; 0 where there is none."""
    grads: dict[int, Gradient | torch.Tensor] = {}
    for at, param in enumerate(params):
        if (grad := param.grad) is None:
            continue
        if isinstance(grad, Handle) and isinstance(source := whole_source(grad), Gradient):
            grads[at] = source
        else:
            grads[at] = grad.coalesce().values() if grad.is_sparse else grad
    squares = dict(zip(grads, gradient.sum_squares(list(grads.values())), strict=True))
    return [squares.get(at, 0.0) for at in range(len(params))]


@torch.no_grad()
def scale_gradients(params: Iterable[torch.Tensor], factor: float) -> None:
    if factor == 1:
        return
    for grad in (param.grad for param in params if param.grad is not None):
        source = whole_source(local_part(grad))
        if source is not None and isinstance(source.owned, Gradient):
            source.owned.scale(factor)
        else:
            grad.mul_(factor)


def clear_gradients(params: Iterable[torch.Tensor], set_to_none: bool) -> None:
    for param in params:
        if set_to_none or param.grad is None:
            param.grad = None
        elif isinstance(source := whole_source(param.grad), Gradient):  # a deferred update may still need the old one
            param.grad = Handle(source.empty_like(source.key))
        else:
            param.grad = param.grad.detach().zero_()


def is_zero(grad: torch.Tensor) -> bool:
    local = local_part(grad)
    source = whole_source(local)
    if isinstance(source, DistributedGrad):
        return source.local is None and source.total is None
    return not (source.sum_squares() if isinstance(source, Gradient) else local.any())


class UsedGradients:
    """The gradients as a step left them."""

    def __init__(self, params: Sequence[torch.Tensor]) -> None:
        grads = (grad for param in params if (grad := param.grad) is not None)
        self._versions = [(weakref.ref(grad), grad._version) for grad in grads]

    def any_new(self, params: Sequence[torch.Tensor]) -> bool:
        """Whether any gradient has changed since, to anything but zeros."""
        used = {id(grad()): version for grad, version in self._versions}
        changed = [p for p in params if p.grad is not None and used.get(id(p.grad)) != p.grad._version]
        return any(sum_squares(changed))
