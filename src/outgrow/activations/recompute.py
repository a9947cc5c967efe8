"""Runs a model's repeated blocks again in backward, in place of keeping their activations."""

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


def choose_blocks(module: nn.Module, prefix: str = "") -> dict[nn.Module, str]:
    """The outermost members of lists and sequences that are more than one layer and leave their input alone, named."""
    listed = isinstance(module, nn.ModuleList | nn.Sequential)
    blocks = {}
    for name, child in module.named_children():
        layers = [layer for layer in child.modules() if layer is not child and next(layer.children(), None) is None]
        if listed and layers and not isinstance(child, nn.ModuleList) and not getattr(layers[0], "inplace", False):
            blocks[child] = prefix + name
        else:
            blocks |= choose_blocks(child, f"{prefix}{name}.")
    return blocks


def recompute(
    block: nn.Module, name: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`forward(*args, **kwargs)`. The second run sees the arguments and the block as the first found them."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    pickler = _Pickler(data := io.BytesIO())
    try:
        pickler.dump((args, kwargs))
    except (pickle.PicklingError, TypeError, AttributeError):
        return forward(*args, **kwargs)
    attributes = {module: _copied(vars(module)) for module in block.modules()}
    draws = random.getstate(), np.random.get_state(legacy=False)  # those that `checkpoint` leaves out
    functions = pickler.functions[::-1]
    first = [(args, kwargs)]

    def run(*tensors: torch.Tensor) -> Any:
        unpickler: Any = pickle.Unpickler(io.BytesIO(data.getvalue()))
        unpickler.persistent_load = [*tensors, *functions].__getitem__
        with contextlib.nullcontext() if first else _rewound(attributes, draws):
            positional, named = first.pop() if first else unpickler.load()
            return forward(*positional, **named)

    return checkpoint(run, *pickler.tensors, use_reentrant=False)


def recomputed(block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:  # SHIM
    return recompute(block, "", forward, args, kwargs)


class _Pickler(pickle.Pickler):
    """Copies the objects around some tensors. Tensors, modules and functions are numbered, not copied."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[torch.Tensor, int] = {}
        self.functions: list[Any] = []

    def persistent_id(self, item: Any) -> int | None:
        if isinstance(item, torch.Tensor):
            return self.tensors.setdefault(item, len(self.tensors))
        if callable(item) and not isinstance(item, type):
            self.functions.append(item)
            return -len(self.functions)
        return None


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    """Copies a module's buffers and containers, also those of parameters and hooks, which a call may fill."""
    copies = {name: value.copy() if type(value) in _CONTAINERS else value for name, value in attributes.items()}
    buffers = {name: None if buffer is None else buffer.clone() for name, buffer in attributes["_buffers"].items()}
    return {**copies, "_buffers": buffers}


@contextlib.contextmanager
def _rewound(attributes: dict[nn.Module, dict[str, Any]], draws: tuple[Any, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for module, earlier in attributes.items():
            undo.callback(object.__setattr__, module, "__dict__", vars(module))
            object.__setattr__(module, "__dict__", _copied(earlier))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        random.setstate(draws[0])
        np.random.set_state(draws[1])
        yield
