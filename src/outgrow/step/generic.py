"""The update rule for any optimizer: its own code, run on handles.

The optimizer must see whole fp32 tensors. So for the length of a call, every reference that it holds to a 16-bit or
tensor-parallel parameter is swapped for a handle on that parameter's master.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch

from outgrow.memory import Store
from outgrow.optim.state import ParamGroup
from outgrow.parallel import ParallelState, exact_source, local_part
from outgrow.params import HALF, Handle, storing_results, whole_source
from outgrow.step.bypass import own_methods
from outgrow.step.gradients import scale_gradients
from outgrow.step.rounding import StochasticRounding
from outgrow.tensor import DTensor

_OUR_ATTRIBUTES = ("source", "stands_in", "_is_param")


class GenericStep:
    """An `UpdateRule` that accepts every group."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        store: Store,
        parallel: ParallelState | None,
        rounding: StochasticRounding,
    ) -> None:
        self._optimizer = optimizer
        self._store = store
        self._parallel = parallel
        self._rounding = rounding

    def accepts(self, group: ParamGroup) -> bool:
        return True

    def update(self, groups: Sequence[ParamGroup], grad_multiplier: float) -> None:
        params = [param for group in groups for param in group["params"]]
        scale_gradients(params, grad_multiplier)
        all_groups = self._optimizer.param_groups
        if len(groups) < len(all_groups):
            self._optimizer.param_groups = list(groups)
        try:
            with self._rounding.lending_masters(params), self._stepping():
                self._optimizer.step()
        finally:
            if len(groups) < len(all_groups):
                self._optimizer.param_groups = all_groups
        scale_gradients(params, 1 / grad_multiplier)

    def update_with_closure(self, evaluate: Callable[[], Any]) -> Any:
        """The optimizer's step, which calls `evaluate` as often as it likes, on the model's own parameters."""

        def closure() -> Any:
            inside.close()
            loss = evaluate()
            inside.enter_context(self._stepping())
            return loss

        with self._rounding.lending_masters(parameters_of(self._optimizer)), contextlib.ExitStack() as inside:
            inside.enter_context(self._stepping())
            return self._optimizer.step(closure)

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        for budget in self._store.budgets:
            budget.expect(id(self), (1,))
            self._store.settle()
        with contextlib.ExitStack() as stack:
            if self._parallel is not None:  # every rank runs the optimizer, and its noise must not part their weights
                stack.enter_context(self._parallel.same_random_numbers(self._store.device))
            stack.enter_context(on_masters(self._optimizer))
            stack.enter_context(storing_results())
            yield

    @torch.no_grad()
    def adopt_state(self, groups: Sequence[ParamGroup]) -> None:
        params = {param for group in groups for param in group["params"]}
        for param, state, name in elementwise_state(self._optimizer):
            if param in params and param.dim() and (weight := exact_source(param)) is not None:
                dtype = weight.dtype if state[name].dtype in HALF else state[name].dtype
                state[name] = Handle(weight.state(weight.geometry, dtype)).copy_(state[name])

    def saving(self, groups: Sequence[ParamGroup]) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # the state has the optimizer's own form at all times

    loading = saving


def elementwise_state(optimizer: torch.optim.Optimizer) -> Iterator[tuple[torch.Tensor, dict[str, Any], str]]:
    """The parameter, its state and the key, wherever the state has a value for each element of a parameter."""
    for param, state in optimizer.state.items():
        if isinstance(param, torch.Tensor) and isinstance(state, dict):
            for name, value in state.items():
                if name != "step" and isinstance(value, torch.Tensor) and value.shape == param.shape:
                    yield param, state, name


def parameters_of(optimizer: torch.optim.Optimizer | None) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]] if optimizer else []


@contextlib.contextmanager
def on_masters(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Shows `optimizer` whole fp32 masters in place of its 16-bit and tensor-parallel parameters.

    Inside, its methods are its own again, and do not lead to the prepared optimizer.
    """
    masters: dict[torch.Tensor, torch.Tensor] = {}
    for param in parameters_of(optimizer):
        if (exact := exact_source(param)) is not None and exact is not whole_source(param):
            master = masters[param] = Handle(exact).requires_grad_(param.requires_grad)
            vars(master).update(_attributes(param), stands_in=True)
            if param.grad is not None:
                master.grad = Handle(source) if (source := exact_source(param.grad)) is not None else param.grad
    _swap(optimizer, masters)
    try:
        with own_methods(optimizer):
            yield
    finally:
        _swap(optimizer, {master: param for param, master in masters.items()})
        for param, master in masters.items():
            vars(param).update(_attributes(master))
            if master._version:
                torch.autograd.graph.increment_version(param)


def as_one_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A handle on all of a stored tensor-parallel tensor; any other tensor as it is."""
    return Handle(source) if isinstance(tensor, DTensor) and (source := exact_source(tensor)) else tensor


def make_state_plain(optimizer: torch.optim.Optimizer) -> None:
    """Replaces every handle that `optimizer` keeps, but for its parameters, with a plain copy of the whole tensor."""
    params = set(parameters_of(optimizer))
    copies: dict[torch.Tensor, torch.Tensor] = {}

    def plain(tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor) or tensor in params or isinstance(tensor, torch.nn.Parameter):
            return tensor
        if tensor not in copies and isinstance(local_part(tensor), Handle):
            copies[tensor] = as_one_tensor(tensor).clone()
        return copies.get(tensor, tensor)

    _replace(optimizer, plain, set())
    for param in parameters_of(optimizer):
        vars(param).update(_replace(_attributes(param), plain, set()))


def _attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """Optimizers read marks on their parameters, and some keep their state there."""
    return {name: value for name, value in vars(tensor).items() if name not in _OUR_ATTRIBUTES}


def _swap(optimizer: torch.optim.Optimizer, others: dict[torch.Tensor, torch.Tensor]) -> None:
    """Puts `others` in place of their keys, also in tables by `id`."""
    by_id = {id(tensor): other for tensor, other in others.items()}

    def swapped(item: Any) -> Any:
        if type(item) is int and item in by_id:
            return id(by_id[item])
        return by_id.get(id(item), item)

    if others:
        _replace(optimizer, swapped, set())


def _replace(item: Any, change: Callable[[Any], Any], seen: set[int]) -> Any:
    """`item` with `change` applied to all that it holds, in place: an optimizer may wrap others and keep own tables."""
    if type(item) is tuple:
        parts = [_replace(part, change, seen) for part in item]
        return item if all(map(operator.is_, parts, item)) else tuple(parts)
    if not isinstance(item, torch.optim.Optimizer | dict | list | set):
        return change(item)
    if id(item) in seen:
        return item
    seen.add(id(item))
    if isinstance(item, list):
        item[:] = [_replace(part, change, seen) for part in item]
    elif isinstance(item, set):
        keys = list(map(change, item))
        item.clear()
        item.update(keys)
    elif isinstance(item, dict):
        entries = [(change(key), _replace(value, change, seen)) for key, value in item.items()]
        if any(map(operator.is_not, chain(*entries), chain(*item.items()))):
            item.clear()
            item.update(entries)
    else:
        _replace(vars(item), change, seen)
    return item
