"""Finds and replaces the tensors in a call's arguments or results, wherever they sit.

PyTorch's pytree opens the immutable containers and those that libraries have registered with it. It takes a dataclass,
a namespace or a mapping such as transformers' `BatchEncoding` for a leaf, so those are opened here.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import operator
from collections.abc import Callable, Iterator, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from outgrow._torch import pytree

Change = Callable[[torch.Tensor], torch.Tensor]


def map_tensors(change: Change, value: Any) -> Any:
    """`value` with its tensors changed. A container is copied only if something in it changes, and never modified."""
    return _mapped(value, change, {})


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Each tensor in `value`, once."""
    visited: dict[int, tuple[Any, Any]] = {}
    _mapped(value, lambda tensor: tensor, visited)
    return [item for item, _ in visited.values() if isinstance(item, torch.Tensor)]


@contextlib.contextmanager
def mapped_arguments(change: Change, value: Any) -> Iterator[Any]:
    """`map_tensors`, for a callee that may write to its arguments. What it writes to a copy reaches the original."""
    visited: dict[int, tuple[Any, Any]] = {}
    grad_enabled = torch.is_grad_enabled()
    # An inference tensor has no version counter to tell of a write.
    with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
        mapped = _mapped(value, change, visited)
    copies = [(old, new) for old, new in visited.values() if new is not old]
    versions = [(old, new, new._version) for old, new in copies if isinstance(new, torch.Tensor)]
    containers = [(old, new, items) for old, new in copies if (items := _items(new)) is not None]
    yield mapped
    for old, new, version in versions:
        if new._version != version:
            old.copy_(new)
    originals = {id(new): old for old, new in copies}
    for old, new, before in containers:
        after = _items(new) or {}
        if after.keys() != before.keys() or any(after[key] is not before[key] for key in after):
            _set_items(old, {key: originals.get(id(item), item) for key, item in after.items()})


def _mapped(value: Any, change: Change, visited: dict[int, tuple[Any, Any]]) -> Any:
    """`visited` pairs each object with its replacement.

    So a tensor that is passed twice stays one tensor, as attention's `query is key` needs, and a cycle ends.
    """
    if id(value) in visited:
        return visited[id(value)][1]
    visited[id(value)] = (value, value)
    result = value
    if isinstance(value, torch.Tensor):
        result = change(value)
    elif (items := _items(value)) is not None:
        changed = {key: _mapped(item, change, visited) for key, item in items.items()}
        if any(map(operator.is_not, changed.values(), items.values())):
            result = copy.copy(value)
            _set_items(result, changed)
    elif isinstance(value, tuple) or not pytree.tree_is_leaf(value):
        children, rebuild = _children(value)
        new_children = [_mapped(child, change, visited) for child in children]
        if any(map(operator.is_not, new_children, children)):
            result = rebuild(new_children)
    visited[id(value)] = (value, result)
    return result


def _children(container: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """What an immutable or registered container holds, and the function that builds one like it."""
    if isinstance(container, PackedSequence):  # its batch sizes must stay on the CPU
        children = [container.data, container.sorted_indices, container.unsorted_indices]
        return children, lambda new: container._replace(data=new[0], sorted_indices=new[1], unsorted_indices=new[2])
    if type(container) is tuple or pytree.tree_is_leaf(container):
        return list(container), type(container)
    children, spec = pytree.tree_flatten(container, is_leaf=lambda item: item is not container)
    return children, spec.unflatten


def _items(value: Any) -> dict[Any, Any] | None:
    """What a mutable container holds, by key, index or attribute. None for anything else."""
    if isinstance(value, MutableMapping):
        return dict(value.items())
    if isinstance(value, list):
        return dict(enumerate(value))
    if isinstance(value, SimpleNamespace):
        return dict(vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        return fields | getattr(value, "__dict__", {})
    return None


def _set_items(container: Any, items: dict[Any, Any]) -> None:
    if isinstance(container, list):
        container[:] = items.values()
        return
    is_mapping = isinstance(container, MutableMapping)
    put = operator.setitem if is_mapping else object.__setattr__  # the dataclass may be frozen
    remove = operator.delitem if is_mapping else object.__delattr__
    before = _items(container) or {}
    for key in before.keys() - items.keys():
        remove(container, key)
    for key, item in items.items():
        if key not in before or item is not before[key]:
            put(container, key, item)
