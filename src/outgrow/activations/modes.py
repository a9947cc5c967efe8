"""PyTorch's modes, which code enters with `with`, as one value that can be put back."""

from __future__ import annotations

import functools
from typing import Any

import torch

from outgrow import _torch
from outgrow.activations.ambient import MODES, AmbientState, stack_state
from outgrow.activations.saved import hooks_allowed, hooks_in_force


class Modes:
    """The modes in force now, for code that runs on the CPU and on `device`."""

    def __init__(self, device: torch.device) -> None:
        self._values = [(state, state.read()) for state in _states(device.type)]

    def restore(self) -> None:
        for state, value in self._values:
            if state.read() != value:
                state.write(value)


@functools.cache
def _states(device_type: str) -> list[AmbientState]:
    states = [
        *MODES,
        AmbientState(torch.is_grad_enabled, torch.set_grad_enabled),
        AmbientState(_torch.is_fwd_grad_enabled, _torch.set_fwd_grad_enabled),
        AmbientState(_torch.get_torch_function_state, _torch.set_torch_function_state),
        AmbientState(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        stack_state(_saved_tensors_hooks, _torch.pop_saved_tensors_hooks, _push_hooks),
    ]
    for kind in filter(torch.amp.is_autocast_available, dict.fromkeys(("cpu", device_type))):
        for read, write in (
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
        ):
            states.append(AmbientState(functools.partial(read, kind), functools.partial(write, kind)))
    return states


def _saved_tensors_hooks() -> list[Any]:
    """The whole stack, outermost first. PyTorch shows only its top."""
    stack: list[Any] = []
    while hooks_allowed() and (hooks := hooks_in_force()) is not None:
        stack.insert(0, hooks)
        _torch.pop_saved_tensors_hooks()
    for hooks in stack:
        _push_hooks(hooks)
    return stack


def _push_hooks(hooks: Any) -> None:
    _torch.push_saved_tensors_hooks(*hooks)
