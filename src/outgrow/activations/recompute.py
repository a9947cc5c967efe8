"""Runs a model's repeated blocks again in backward, in place of keeping their activations."""

from __future__ import annotations

import contextlib
import io
import pickle
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

_CONTAINERS = frozenset((list, set, dict, OrderedDict, defaultdict, deque))
_Attributes = dict[nn.Module, dict[str, Any]]


def choose_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of lists and sequences that are more than one layer, and leave their input alone."""
    listed = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        layers = [layer for layer in child.modules() if layer is not child and next(layer.children(), None) is None]
        if listed and layers and not isinstance(child, nn.ModuleList) and not getattr(layers[0], "inplace", False):
            yield child
        else:
            yield from choose_blocks(child)


def recomputed(block: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The second run gets the arguments and the block as the first found them, and what it changes in them is lost.

    So a list that grows, an attention cache, batch statistics and a tensor kept on `self` all behave as without it.
    """
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    try:
        arguments = _Snapshot((args, kwargs))
    except (pickle.PicklingError, TypeError, AttributeError):
        return forward(*args, **kwargs)
    earlier, draws = {module: _copied(vars(module)) for module in block.modules()}, _random_states()
    first, tensors = [(args, kwargs)], arguments.take_tensors()

    def run(*saved: torch.Tensor) -> Any:
        with contextlib.nullcontext() if first else _rewound(earlier, draws):
            positional, named = first.pop() if first else arguments.restore(saved)
            return forward(*positional, **named)

    return checkpoint(run, *tensors, use_reentrant=False)


class _Snapshot:
    """A copy of the objects around some tensors. Tensors, modules and functions are left out, not copied."""

    def __init__(self, value: Any) -> None:
        pickler = _Pickler(data := io.BytesIO())
        pickler.dump(value)
        self._data, self._tensors, self._others = data.getvalue(), list(pickler.tensors), pickler.others[::-1]
        pickler.tensors.clear()

    def take_tensors(self) -> list[torch.Tensor]:
        tensors, self._tensors = self._tensors, []
        return tensors

    def restore(self, tensors: tuple[torch.Tensor, ...]) -> Any:
        return _Unpickler(self._data, [*tensors, *self._others]).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[torch.Tensor, int] = {}
        self.others: list[Any] = []

    def persistent_id(self, item: Any) -> int | None:
        if isinstance(item, torch.Tensor):
            return self.tensors.setdefault(item, len(self.tensors))
        if callable(item) and not isinstance(item, type):
            self.others.append(item)
            return -len(self.others)
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, left_out: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._left_out = left_out

    def persistent_load(self, index: int) -> Any:
        return self._left_out[index]


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    """The containers include those of parameters and hooks, which `functional_call` and others fill for one call."""
    copies = {name: value.copy() if type(value) in _CONTAINERS else value for name, value in attributes.items()}
    buffers = {name: None if buffer is None else buffer.clone() for name, buffer in attributes["_buffers"].items()}
    return {**copies, "_buffers": buffers}


def _random_states() -> tuple[Any, Any]:
    """Those that `checkpoint` leaves out."""
    return random.getstate(), np.random.get_state(legacy=False)


def _restore(attributes: _Attributes, draws: tuple[Any, Any]) -> None:
    for module, own in attributes.items():
        object.__setattr__(module, "__dict__", own)
    random.setstate(draws[0])
    np.random.set_state(draws[1])


@contextlib.contextmanager
def _rewound(earlier: _Attributes, draws: tuple[Any, Any]) -> Iterator[None]:
    current = {module: vars(module) for module in earlier}, _random_states()
    _restore({module: _copied(attributes) for module, attributes in earlier.items()}, draws)
    try:
        yield
    finally:
        _restore(*current)
