"""Tensors wherever they sit in a call's arguments or results."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """`value` with its tensors changed. A container is copied only if something in it changes, and never modified."""
    return _visit(change, {}, value)


@contextlib.contextmanager
def lent(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Iterator[Any]:
    """`map_tensors`, for a callee that may write to its arguments. What it writes to a copy reaches the original."""
    seen: dict[int, tuple[Any, Any]] = {}
    # An inference tensor has no version counter to tell of a write.
    tracking = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(tracking):
        mapped = _visit(change, seen, value)
    pairs = [(old, new) for old, new in seen.values() if new is not old]
    before = [_contents(new) for _, new in pairs]
    yield mapped
    originals = {id(new): old for old, new in pairs}
    for (old, new), earlier in zip(pairs, before, strict=True):
        now = _contents(new)
        if isinstance(new, torch.Tensor):
            if now != earlier:
                old.copy_(new)
        elif now.keys() != earlier.keys() or any(now[key] is not earlier[key] for key in now):
            restored = {key: originals.get(id(item), item) for key, item in now.items()}
            if isinstance(old, list):
                old[:] = restored.values()
            else:
                target = old if isinstance(old, MutableMapping) else vars(old)
                for key in target.keys() - restored.keys():
                    del target[key]
                target.update(restored)


def _contents(item: Any) -> dict[Any, Any]:
    if isinstance(item, torch.Tensor):
        return {"version": item._version}
    if isinstance(item, list | tuple):
        return dict(enumerate(item))
    return dict(item if isinstance(item, MutableMapping) else getattr(item, "__dict__", {}))


def _visit(change: Callable[[torch.Tensor], torch.Tensor], seen: dict[int, tuple[Any, Any]], item: Any) -> Any:
    # A tensor that is passed twice stays one tensor: attention layers compare `query is key`.
    if id(item) not in seen:
        seen[id(item)] = item, item  # what a container that holds itself finds
        inner = functools.partial(_visit, change, seen)
        seen[id(item)] = item, change(item) if isinstance(item, torch.Tensor) else _rebuilt(item, inner)
    return seen[id(item)][1]


def _rebuilt(container: Any, visit: Callable[[Any], Any]) -> Any:
    put: Callable[[Any, Any, Any], None] = type(container).__setitem__ if hasattr(container, "__setitem__") else setattr
    if isinstance(container, MutableMapping):
        items = list(container.items())
    elif isinstance(container, list | tuple):
        items = list(enumerate(container))
        if isinstance(container, PackedSequence):
            del items[1]  # its batch sizes must stay on the CPU
    elif isinstance(container, SimpleNamespace):
        items, put = list(vars(container).items()), setattr
    elif dataclasses.is_dataclass(container) and not isinstance(container, type):
        items = [(field.name, getattr(container, field.name, None)) for field in dataclasses.fields(container)]
        put = object.__setattr__
    else:
        return container
    changed = {key: new for key, old in items if (new := visit(old)) is not old}
    if not changed:
        return container
    if isinstance(container, tuple):
        values = [changed.get(at, old) for at, old in enumerate(container)]
        return container._make(values) if hasattr(container, "_make") else type(container)(values)
    result = copy.copy(container)
    for key, new in changed.items():
        put(result, key, new)
    return result


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found
