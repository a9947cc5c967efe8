"""Runs a model's repeated blocks again in backward, in place of keeping their activations."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

_REPEATABLE = (torch.Tensor, int, float, bool, str, type(None))


def choose_blocks(model: nn.Module) -> set[nn.Module]:
    """The outermost members of lists and sequences that are more than one layer.

    A Hugging Face model is asked to recompute by itself, since it must also keep its attention cache out of that.
    """
    if getattr(model, "supports_gradient_checkpointing", False):
        enable: Any = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable()
        return set()
    return set(_blocks(model))


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    listed = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if listed and not isinstance(child, nn.ModuleList) and next(child.children(), None) is not None:
            yield child
        else:
            yield from _blocks(child)


def recomputed(block: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Any other argument may be something that the block changes, such as a cache, and a second run would do so twice.
    if not torch.is_grad_enabled() or not all(isinstance(leaf, _REPEATABLE) for leaf in tree_leaves((args, kwargs))):
        return forward(*args, **kwargs)
    before = [(m._buffers, name, b.clone()) for m in block.modules() for name, b in m._buffers.items() if b is not None]
    return checkpoint(
        lambda *inputs: forward(*inputs, **kwargs),
        *args,
        use_reentrant=False,
        context_fn=lambda: (contextlib.nullcontext(), _EarlierBuffers(before)),
    )


class _EarlierBuffers:
    """The second run sees the buffers as the first did, and its changes to them, such as batch statistics, are lost."""

    def __init__(self, earlier: list[tuple[dict[str, Any], str, torch.Tensor]]) -> None:
        self._earlier = earlier

    def __enter__(self) -> None:
        self._current = [buffers[name] for buffers, name, _ in self._earlier]
        for buffers, name, value in self._earlier:
            buffers[name] = value.clone()

    def __exit__(self, *exception: object) -> None:
        for (buffers, name, _), value in zip(self._earlier, self._current, strict=True):
            buffers[name] = value
