"""Moves tensors and blocks between tiers. Each move copies first, so one that fails loses nothing."""

from __future__ import annotations

from typing import TypeVar

import torch

from outgrow import devices
from outgrow.errors import InputError
from outgrow.memory.holding import Block as Block
from outgrow.memory.holding import OnDisk, Place, place_of
from outgrow.memory.ledger import Tier
from outgrow.memory.tracing import registry

T = TypeVar("T", bound=torch.Tensor | Block)
_CPU = torch.device("cpu")


@torch.no_grad()
def move(src: torch.Tensor | Block, dst: torch.Tensor | Block) -> None:
    """Copies `src` into `dst`, which keeps its tier and dtype, and empties `src`. An empty `dst` takes any shape."""
    source, left = _movable(src, "og.move()")
    target, replaced = _movable(dst, "og.move()")
    if left.memory is replaced.memory:
        raise InputError("og.move(): src and dst are the same memory. To change a tensor's tier, use og.move_().")
    if source.shape != target.shape and target.shape != (0,):
        raise InputError(
            f"og.move(): src has shape {tuple(source.shape)} and dst {tuple(target.shape)}. Pass equal shapes, or an "
            "empty dst."
        )
    values = source.read(_CPU) if isinstance(source, OnDisk) else source
    if isinstance(target, OnDisk):
        _put(dst, _on_disk(dst, values, target.dtype))
    elif target.shape == values.shape:
        target.copy_(values)
    else:
        _put(dst, values.to(target.device, target.dtype, copy=True))
    nothing = values.new_empty(0)
    _put(src, _on_disk(src, nothing, source.dtype) if isinstance(source, OnDisk) else nothing)
    for tracer in registry.tracers:
        source_kind = tracer._remove(left, src)
        target_kind = tracer._remove(replaced, dst)
        tracer._add(place_of(dst, "og.move()"), dst, target_kind or source_kind or "other")


@torch.no_grad()
def move_(x: T, tier: Tier | torch.device | str) -> T:
    """Moves `x` to "device", "host", "disk" or a `torch.device`, and a tensor's `.grad` with it. Returns `x`."""
    held, left = _movable(x, "og.move_()")
    device = _device(tier)
    if isinstance(held, OnDisk):
        if device is None:
            return x
        _put(x, held.read(device))
    elif device is None:
        _put(x, _on_disk(x, held, held.dtype))
    elif held.device == device or (tier == "device" and not held.is_cpu):
        return x
    else:
        grad = held.grad if held is x else None
        moved_grad = None if grad is None else grad.to(device)
        _put(x, held.to(device))
        if grad is not None:
            held.grad = moved_grad
    for tracer in registry.tracers:
        if (kind := tracer._remove(left, x)) is not None:
            tracer._add(place_of(x, "og.move_()"), x, kind)
    return x


def _movable(x: torch.Tensor | Block, call: str) -> tuple[torch.Tensor | OnDisk, Place]:
    """What `x` holds, and where. Refuses what cannot be moved."""
    place = place_of(x, call)
    held = x._held if isinstance(x, Block) else x
    if isinstance(held, torch.Tensor):
        # A block only lets go of its tensor, so for it a reshaped whole is as good as the whole.
        if held.nbytes != place.nbytes or (held is x and held._is_view()):
            raise InputError(f"{call}: got a view, whose memory belongs to another tensor. Pass that, or a .clone().")
        if held.grad_fn is not None:
            raise InputError(f"{call}: the tensor is part of an autograd graph. Pass its .detach().clone().")
    return held, place


def _on_disk(x: torch.Tensor | Block, values: torch.Tensor, dtype: torch.dtype) -> OnDisk:
    if not isinstance(x, Block):
        raise InputError("og.move_(): only a block can go to 'disk'. Wrap the tensor in og.Block() first.")
    return OnDisk(values, dtype, x._folder)


def _put(x: torch.Tensor | Block, contents: torch.Tensor | OnDisk) -> None:
    if isinstance(x, Block):
        x._held = contents
    else:
        assert isinstance(contents, torch.Tensor)
        x.data = contents
        torch.autograd.graph.increment_version(x)  # a graph that saved it must not go on with other data


def _device(tier: Tier | torch.device | str) -> torch.device | None:
    """The device that `tier` names. None for the disk."""
    if tier in ("disk", "host"):
        return None if tier == "disk" else _CPU
    try:
        name = devices.GPU_TYPE if tier == "device" else tier
        device = torch.empty(0, device=name).device if isinstance(name, torch.device | str) else None
    except (RuntimeError, AssertionError, ImportError):
        device = None
    if device is None or device.type == "meta":
        raise InputError(f"og.move_(): cannot move to {tier!r}. Pass 'host', 'disk' or, if there is a GPU, 'device'.")
    return device
