"""Finds out whether micro-batches that take turns give what they would give one after another.

They do unless one leaves something behind that another reads. So a model's state is recorded before a wave and
compared during and after its forward passes. If it has changed, it is put back, and the plain order takes over.
Batch norm's running statistics may change, as long as each layer sees the micro-batches in order.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from outgrow import _torch
from outgrow.activations.ambient import is_generator
from outgrow.activations.saved import is_plain
from outgrow.errors import OutgrowError

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Their hooks keep what they collect apart for each call.
_TRUSTED_PACKAGES = ("outgrow", "transformers")
# transformers sets this in a model's first call, when it adds its hooks.
_HARMLESS_ATTRIBUTES = frozenset(["_output_capturing_hooks_installed"])
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}
_CONTAINERS = (list, set, dict, deque)


def standing_hazard(model: nn.Module) -> str | None:
    """Why `model` needs the plain order whatever it is called with, if it does."""
    if _torch.has_any_global_hook():
        return "a hook is registered for all modules"
    for name, module in model.named_modules():
        where = name or "the model"
        if any(_is_foreign(hook) for kind in _HOOKS for hook in vars(module)[kind].values()):
            return f"{where} has a hook"
        if any(map(is_generator, vars(module).values())):
            return f"{where} has a random generator of its own"
        if getattr(module, "max_norm", None) is not None:
            return f"{where} changes its weight in forward"
    for name, parameter in model.named_parameters():
        hooks = (parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {})
        if any(_is_foreign(hook) for each in hooks for hook in each.values()):
            return f"{name} has a hook, which would see the sum over the micro-batches"
    return None


def _is_foreign(hook: Any) -> bool:
    origin = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return origin.partition(".")[0] not in _TRUSTED_PACKAGES


class ModelSnapshot:
    """A model's attributes, containers and buffers before a wave. `hazard` says what the wave has changed."""

    def __init__(self, model: nn.Module) -> None:
        self.hazard: str | None = None
        self._containers: list[tuple[str, Any, Any]] = []  # each with its name and a copy
        self._tensors: list[tuple[str, Tensor, Tensor, bool]] = []  # likewise, and whether it may change
        self._latest_batch: dict[nn.Module, int] = {}  # that each norm with statistics has seen
        for name, module in model.named_modules():
            where = name or "the model"
            has_statistics = isinstance(module, _torch.NormBase) and module.track_running_stats
            if has_statistics:
                self._latest_batch[module] = 0
            values = [value for key, value in vars(module).items() if key not in _MODULE_INTERNALS]
            for container in (vars(module), *(value for value in values if isinstance(value, _CONTAINERS))):
                self._containers.append((where, container, _copy(container)))
            for tensor in (*values, *module._buffers.values()):
                if isinstance(tensor, Tensor) and is_plain(tensor):
                    self._tensors.append((where, tensor, tensor.detach().clone(), has_statistics))
        self._views = [_contents(container) for _, container, _ in self._containers]
        self._identities = self._identities_now()
        self._parameters = dict(model.named_parameters())
        self._parameter_marks = self._parameter_marks_now()

    def _identities_now(self) -> list[int]:
        return list(map(id, itertools.chain.from_iterable(self._views)))

    def _parameter_marks_now(self) -> dict[str, tuple[int, int | None]]:
        return {name: (p._version, None if p.grad is None else p.grad._version) for name, p in self._parameters.items()}

    def note_call(self, module: nn.Module, batch: int) -> None:
        if module.training and (latest := self._latest_batch.get(module)) is not None:
            if batch < latest:
                self.hazard = f"a {type(module).__name__} would see the micro-batches out of order"
            self._latest_batch[module] = batch

    def check_attributes(self) -> None:
        """Quick enough to call whenever a micro-batch is suspended, since a change may be undone before its end."""
        if self.hazard is not None or (identities := self._identities_now()) == self._identities:
            return
        self._identities = identities
        for where, container, before in self._containers:
            if list(map(id, _significant(container))) != list(map(id, _significant(before))):
                self.hazard = f"an attribute of {where} changes during a micro-batch"
                return

    def check_all(self) -> None:
        self.check_attributes()
        for where, tensor, before, may_change in self._tensors:
            if not may_change and not _same_bits(tensor, before):
                self.hazard = f"a buffer of {where} changes during a micro-batch"
        for name, marks in self._parameter_marks_now().items():
            if marks != self._parameter_marks[name]:
                raise OutgrowError(
                    f"optimizer.accumulate(): the loss function changed {name} or its gradient, which cannot be undone "
                    "for micro-batches that take turns. Call optimizer.backward() for each batch instead."
                )

    @torch.no_grad()
    def restore(self) -> None:
        for _, container, before in self._containers:
            if isinstance(container, dict):
                for key in container.keys() - before.keys() - _HARMLESS_ATTRIBUTES:
                    del container[key]
                container.update(before)
            elif isinstance(container, set):
                container.clear()
                container.update(before)
            else:
                container.clear()
                container.extend(before)
        for _, tensor, before, _ in self._tensors:
            if not _same_bits(tensor, before):
                tensor.data = before if tensor.shape != before.shape else tensor.data.copy_(before)


def _copy(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _contents(container: Any) -> Iterable[Any]:
    """A view that follows the container as it changes."""
    return container.values() if isinstance(container, dict) else container


def _significant(container: Any) -> Iterable[Any]:
    if isinstance(container, dict):
        return (value for key, value in container.items() if key not in _HARMLESS_ATTRIBUTES)
    return container  # type: ignore[no-any-return]


def _same_bits(tensor: Tensor, before: Tensor) -> bool:
    if tensor.shape != before.shape or tensor.dtype != before.dtype:
        return False
    return torch.equal(tensor, before) or bool(((tensor == before) | ((tensor != tensor) & (before != before))).all())
