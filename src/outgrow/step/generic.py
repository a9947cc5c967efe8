"""The step for any other optimizer: its own code, run on handles."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch

from outgrow.memory import Store
from outgrow.parallel.joined import exact_source
from outgrow.parallel.team import Team
from outgrow.params import HALF, Handle, storing_results, whole_source

_OUR_ATTRIBUTES = ("source", "stands_in", "_is_param")


@contextlib.contextmanager
def on_masters(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Shows `optimizer` whole fp32 masters in place of its 16-bit and tensor-parallel parameters."""
    masters: dict[torch.Tensor, torch.Tensor] = {}
    for group in optimizer.param_groups:
        for param in group["params"]:
            if (exact := exact_source(param)) is not None and exact is not whole_source(param):
                master = masters[param] = Handle(exact).requires_grad_(param.requires_grad)
                vars(master).update(_attributes(param), stands_in=True)
                if (grad := param.grad) is not None:
                    master.grad = Handle(source) if (source := exact_source(grad)) is not None else grad
    if masters:
        _substitute(optimizer, {id(param): master for param, master in masters.items()}, set())
    try:
        yield
    finally:
        if masters:
            _substitute(optimizer, {id(master): param for param, master in masters.items()}, set())
        for param, master in masters.items():
            vars(param).update(_attributes(master))
            if master._version:
                torch.autograd.graph.increment_version(param)


def _attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """Optimizers read marks on their parameters, and some keep their state there."""
    return {name: value for name, value in vars(tensor).items() if name not in _OUR_ATTRIBUTES}


def _substitute(item: Any, others: dict[int, torch.Tensor], seen: set[int]) -> Any:
    """`item` with `others` for the tensors of those ids, in place: an optimizer may wrap others and keep own tables."""
    if isinstance(item, torch.Tensor):
        return others.get(id(item), item)
    if type(item) is tuple:
        parts = [_substitute(part, others, seen) for part in item]
        return item if all(map(operator.is_, parts, item)) else tuple(parts)
    if not isinstance(item, torch.optim.Optimizer | dict | list | set) or id(item) in seen:
        return item
    seen.add(id(item))
    if isinstance(item, list):
        item[:] = [_substitute(part, others, seen) for part in item]
    elif isinstance(item, set):
        keys = [_substitute_key(key, others) for key in item]
        item.clear()
        item.update(keys)
    elif isinstance(item, dict):
        entries = [(_substitute_key(key, others), _substitute(value, others, seen)) for key, value in item.items()]
        if any(map(operator.is_not, chain(*entries), chain(*item.items()))):
            item.clear()
            item.update(entries)
    else:
        _substitute(vars(item), others, seen)
    return item


def _substitute_key(key: Any, others: dict[int, torch.Tensor]) -> Any:
    return id(others[key]) if type(key) is int and key in others else others.get(id(key), key)


class GenericStep:
    def __init__(self, optimizer: torch.optim.Optimizer, store: Store, team: Team | None = None) -> None:
        self._optimizer, self._store, self._team = optimizer, store, team

    def step(self, evaluate: Callable[[], Any] | None) -> Any:
        """`evaluate` is the closure, for an optimizer that needs one. It runs on the model's own parameters."""
        for budget in self._store.budgets:
            budget.expect(id(self), (1,))
            self._store.settle()

        def enter() -> None:
            if self._team is not None:  # every rank runs the optimizer, and its noise must not part their weights
                inside.enter_context(self._team.same_random_numbers(self._store.device))
            inside.enter_context(on_masters(self._optimizer))
            inside.enter_context(storing_results())

        def closure() -> Any:
            assert evaluate is not None
            inside.close()
            loss = evaluate()
            enter()
            return loss

        with contextlib.ExitStack() as inside:
            enter()
            return self._optimizer.step() if evaluate is None else self._optimizer.step(closure)

    def state_dict(self) -> dict[str, Any]:
        with on_masters(self._optimizer):
            return self._optimizer.state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        with on_masters(self._optimizer):
            self._optimizer.load_state_dict(saved)
        self.adopt_state()

    @torch.no_grad()
    def adopt_state(self) -> None:
        """Puts state from before `prepare`, or from a state dict, where its parameter is."""
        for param, state in self._optimizer.state.items():
            if (weight := exact_source(param)) is not None and isinstance(state, dict):
                for name, value in state.items():
                    if isinstance(value, torch.Tensor) and value.shape == param.shape and value.dim():
                        dtype = weight.dtype if value.dtype in HALF else value.dtype
                        state[name] = Handle(weight.state(weight.geometry, dtype)).copy_(value)
