"""The step for any other optimizer: its own code, run on handles."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from outgrow.memory import Store
from outgrow.training.handles import Handle, storing_results, whole_source
from outgrow.training.parallel.joined import exact_source


@contextlib.contextmanager
def on_masters(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Shows `optimizer` whole fp32 masters in place of its 16-bit and tensor-parallel parameters."""
    masters = _to_masters(optimizer)
    try:
        yield
    finally:
        _from_masters(optimizer, masters)


def _to_masters(optimizer: torch.optim.Optimizer) -> dict[torch.Tensor, torch.Tensor]:
    masters: dict[torch.Tensor, torch.Tensor] = {}
    for group in optimizer.param_groups:
        for param in group["params"]:
            if (exact := exact_source(param)) is not None and exact is not whole_source(param):
                master = masters[param] = Handle(exact).requires_grad_(param.requires_grad)
                vars(master)["stands_in"] = True
                if (grad := param.grad) is not None:
                    master.grad = Handle(source) if (source := exact_source(grad)) is not None else grad
    _substitute(optimizer, masters)
    return masters


def _from_masters(optimizer: torch.optim.Optimizer, masters: dict[torch.Tensor, torch.Tensor]) -> None:
    _substitute(optimizer, {master: param for param, master in masters.items()})
    for param, master in masters.items():
        if master._version:
            torch.autograd.graph.increment_version(param)


def _substitute(optimizer: torch.optim.Optimizer, others: dict[torch.Tensor, torch.Tensor]) -> None:
    for group in optimizer.param_groups:
        # In place, because some optimizers keep a second reference to the list.
        group["params"][:] = [others.get(param, param) for param in group["params"]]
    for old, new in others.items():
        if old in optimizer.state:
            optimizer.state[new] = optimizer.state.pop(old)


class ForeignRule:
    def __init__(self, optimizer: torch.optim.Optimizer, store: Store) -> None:
        self._optimizer, self._store = optimizer, store

    def step(self, evaluate: Callable[[], Any] | None) -> Any:
        """`evaluate` is the closure, for an optimizer that needs one. It runs on the model's own parameters."""
        for budget in self._store.budgets:
            budget.expect(id(self), (1,))
            self._store.settle()
        masters = _to_masters(self._optimizer)

        def closure() -> Any:
            nonlocal masters
            assert evaluate is not None
            _from_masters(self._optimizer, masters)
            try:
                with storing_results(False):
                    return evaluate()
            finally:
                masters = _to_masters(self._optimizer)

        try:
            with storing_results():
                return self._optimizer.step() if evaluate is None else self._optimizer.step(closure)
        finally:
            _from_masters(self._optimizer, masters)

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
                        state[name] = Handle(weight.state(weight.geometry, value.dtype)).copy_(value)
