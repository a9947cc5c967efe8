"""Backward passes with a loss scale or a weight. Neither ever shows in a `.grad`.

A gradient is unscaled as it reaches its leaf. With weights, `.grad` is the weighted mean of the calls so far.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch

from outgrow.errors import InputError, OutgrowError
from outgrow.parallel.layouts import local_part, shaped_like
from outgrow.parallel.rounds import Unreduced
from outgrow.params import Gradient, Handle, whole_source
from outgrow.precision.scaler import Scale
from outgrow.tensor import DTensor, has_piece

Parameters = Callable[[], Iterable[torch.Tensor]]

# One loss may reach several prepared models, and each must undo the scale and take the weight.
_accumulations: weakref.WeakSet[Accumulation] = weakref.WeakSet()
_running: list[float | None] = []  # the weights of the passes under way


class Accumulation:
    """The gradients of one prepared model between two steps.

    Where they are `shared` between ranks, they are the weighted sum, which the step divides by all ranks' weights.
    """

    def __init__(self, parameters: Parameters, stepped: Parameters, scale: Scale, *, shared: bool) -> None:
        self.parameters, self._stepped, self.scale, self._shared = parameters, stepped, scale, shared
        self.reset()
        _accumulations.add(self)
        if scale.value != 1 or scale.rules.dynamic:
            for parameter in parameters():
                if parameter.requires_grad:
                    parameter.register_post_accumulate_grad_hook(functools.partial(_refuse_unscaled, scale))

    def reset(self) -> None:
        self.total_weight: float | None = None
        self.has_unweighted = False
        self._witness: tuple[torch.Tensor, int] | None = None  # a parameter, and the version of its gradient
        self._watched = self.parameters
        self.applied = self.scale  # another optimizer's, if the last pass was that one's

    @property
    def pass_counts(self) -> bool:
        return not _running or _running[-1] != 0

    def backward(self, loss: torch.Tensor, weight: float | None, retain_graph: bool) -> None:
        for accumulation in (self,) if weight is None else list(_accumulations):
            accumulation._notice_zero_grad()
        if (self.total_weight is not None) if weight is None else self.has_unweighted:
            raise InputError("optimizer.backward(): pass weight= to all of a step's calls, or to none.")
        self.has_unweighted = weight is None
        if weight == 0 and not self._shared:  # a batch with nothing to learn from, whose mean loss is usually NaN
            self.total_weight = self.total_weight or 0.0
            return
        multiplier = self.scale.value * (1.0 if self._shared else self._share(weight))
        with contextlib.ExitStack() as stack:
            if multiplier != 1 or weight is not None:
                self._intercept(stack, loss, weight, multiplier)
            for accumulation in () if weight is None else _accumulations:
                stack.callback(accumulation._choose_witness)
            _running.append(weight)
            stack.callback(_running.pop)
            (loss if multiplier == 1 else loss.to(_wide(loss)) * multiplier).backward(retain_graph=retain_graph)

    def _notice_zero_grad(self) -> None:
        """The `zero_grad()` of the model, or of the optimizer that was prepared, does not tell ours."""
        if not (self.total_weight or self.has_unweighted):
            return
        edited = self._witness and (grad := self._witness[0].grad) is not None and grad._version != self._witness[1]
        if all(p.grad is None or (edited and _is_cleared(p.grad)) for p in self._watched()):
            self.reset()

    def _choose_witness(self) -> None:
        self._watched = self._stepped if any(p.grad is not None for p in self._stepped()) else self.parameters
        self._witness = next(((p, p.grad._version) for p in self._watched() if p.grad is not None), None)

    def _share(self, weight: float | None) -> float:
        if weight is None or self._shared or not weight:
            return 1.0 if weight is None else weight
        return weight / ((self.total_weight or 0.0) + weight)

    def _intercept(self, stack: contextlib.ExitStack, loss: torch.Tensor, weight: float | None, by: float) -> None:
        hooked: set[torch.Tensor] = set()
        for accumulation in (self, *(other for other in _accumulations if other is not self)):
            factor = accumulation._share(weight) / by
            parameters = [p for p in dict.fromkeys(accumulation.parameters()) if p.requires_grad and p not in hooked]
            hooked.update(parameters)
            # Another model takes part only if the pass reaches it.
            join = functools.cache(functools.partial(accumulation._join, parameters, weight, self.scale))
            if accumulation is self:
                join()
            if accumulation is not self or factor != 1:
                for parameter in parameters:
                    stack.enter_context(_first_hook(parameter, functools.partial(_times, factor, join)))
        if by != 1:
            for leaf in set(_leaves(loss)) - hooked:
                stack.enter_context(_first_hook(leaf, functools.partial(_times, 1 / by, lambda: None)))

    def _join(self, parameters: list[torch.Tensor], weight: float | None, scale: Scale) -> None:
        self.applied = scale
        if weight is None:
            return
        if self.total_weight and not self._shared:
            scale_gradients(parameters, self.total_weight / (self.total_weight + weight))
        self.total_weight = (self.total_weight or 0.0) + weight


@torch.no_grad()
def scale_gradients(parameters: Iterable[torch.Tensor], factor: float) -> None:
    for parameter in parameters:
        if (grad := parameter.grad) is not None:
            source = whole_source(local_part(grad))
            source.owned.scale(factor) if source and isinstance(source.owned, Gradient) else grad.mul_(factor)


def _is_cleared(grad: torch.Tensor) -> bool:
    source = whole_source(local := local_part(grad))
    if isinstance(source, Unreduced):
        return source.local is None and source.total is None
    return not (source.sum_squares() if isinstance(source, Gradient) else local.any())


def _wide(loss: torch.Tensor) -> torch.dtype:
    return torch.promote_types(loss.dtype, torch.float32)


def _times(factor: float, join: Callable[[], None], grad: torch.Tensor | None) -> torch.Tensor | None:
    join()
    if grad is None or factor == 1:
        return None
    # A distributed gradient may be a view with no piece of its own, which is never one of ours.
    source = None if isinstance(grad, DTensor) and not has_piece(grad) else whole_source(local_part(grad))
    if not (isinstance(source, Gradient) and source.in_flight):
        return grad * factor if factor else torch.zeros_like(grad)
    if not factor:
        # The pass runs only to keep the ranks in step, and computing a term may gather a weight.
        source.sum_squares()
    terms = [term.times(factor) for term in source.terms] if factor else []
    return shaped_like(grad, Handle(Gradient.promise(source, terms)))


def _first_hook(leaf: torch.Tensor, hook: Callable[..., torch.Tensor | None]) -> torch.utils.hooks.RemovableHandle:
    """Registers `hook` ahead of the user's, which then see the true gradient."""
    handle: torch.utils.hooks.RemovableHandle = leaf.register_hook(hook)
    hooks = leaf._backward_hooks
    assert hooks is not None
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    return handle


def _leaves(loss: torch.Tensor) -> Iterator[torch.Tensor]:
    seen, stack = set(), [loss.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack.extend(following for following, _ in node.next_functions)
            if (leaf := getattr(node, "variable", None)) is not None:
                yield leaf


def _refuse_unscaled(scale: Scale, parameter: torch.Tensor) -> None:
    if not _running and scale.value != 1:
        raise OutgrowError(
            f"loss.backward() would skip the loss scale of {scale.value:g}, and small gradients would be lost. Call "
            "optimizer.backward(loss), or prepare with precision='bf16', which needs no scale."
        )
