"""Attention over a packed row on an accelerator, whose fused kernels are far faster than tiles made of operators.

Those kernels take no forest, so its sequences are laid side by side for the call, in groups of similar length. Padding
comes last, where causality hides it without a mask. Only the packed operands are saved: backward unpacks them again.
"""

import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from outgrow.fused.forest import Forest, on_device
from outgrow.params import gradient_dtype


class _Group(NamedTuple):
    sequences: int
    places: Tensor  # of the tokens of the padded sequences, in the packed row
    results: Tensor  # which of those tokens give their result: each one of the row does so once, in one group
    result_places: Tensor


_groups: weakref.WeakKeyDictionary[Forest, dict[torch.device, list[_Group]]] = weakref.WeakKeyDictionary()


def unpacked_attention(q: Tensor, k: Tensor, v: Tensor, forest: Forest, scale: float) -> Tensor:
    """Takes (1, heads, tokens, width), and returns (1, tokens, heads, width)."""
    by_device = _groups.setdefault(forest, {})  # All layers use the same.
    if q.device not in by_device:
        by_device[q.device] = _grouped(forest, q.device)
    by_token = (tensor.squeeze(0).transpose(0, 1) for tensor in (q, k, v))
    result: Tensor = _UnpackedAttention.apply(*by_token, by_device[q.device], scale)  # type: ignore[no-untyped-call]
    return result[None]


def _grouped(forest: Forest, device: torch.device) -> list[_Group]:
    """No group has more tokens than the row, so that the copies take no more memory than the operands."""
    waiting = sorted(forest.paths, key=len, reverse=True)
    has_result = np.zeros(len(forest), dtype=bool)
    groups = []
    while waiting:
        width = len(waiting[0])
        paths = waiting[: len(forest) // width]
        del waiting[: len(paths)]
        places = np.concatenate([np.pad(path, (0, width - len(path)), "edge") for path in paths])
        distinct, firsts = np.unique(places, return_index=True)  # never padding, which repeats an earlier token
        is_new = ~has_result[distinct]
        has_result[distinct] = True
        if is_new.any():
            indices = (on_device(each, device) for each in (places, firsts[is_new], distinct[is_new]))
            groups.append(_Group(len(paths), *indices))
    return groups


def _attend(operands: list[Tensor], group: _Group, scale: float) -> Tensor:
    """Takes the group's (tokens, heads, width), and returns the results that it gives."""
    q, k, v = (tensor.unflatten(0, (group.sequences, -1)).transpose(1, 2) for tensor in operands)
    with torch.autocast(q.device.type, enabled=False):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=q.shape[1] > k.shape[1])
    return out.transpose(1, 2).flatten(0, 1).index_select(0, group.results)


class _UnpackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, groups: list[_Group], scale: float) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.groups = groups
        ctx.scale = scale
        result = q.new_empty(*q.shape[:2], v.shape[-1])
        for group in groups:
            operands = [tensor.index_select(0, group.places) for tensor in (q, k, v)]
            result.index_copy_(0, group.result_places, _attend(operands, group, scale))
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved = ctx.saved_tensors
        totals = [torch.zeros_like(tensor, dtype=gradient_dtype(tensor.dtype)) for tensor in saved]
        for group in ctx.groups:
            operands = [tensor.index_select(0, group.places).requires_grad_() for tensor in saved]
            with torch.enable_grad():
                out = _attend(operands, group, ctx.scale)
            parts = torch.autograd.grad(out, operands, grad.index_select(0, group.result_places))
            for total, part in zip(totals, parts, strict=True):
                total.index_add_(0, group.places, part.to(total.dtype))
        return *totals, None, None
