"""Causal attention in tiles, with a sliding window, padding, grouped heads, sinks and soft-capped scores.

A tile is a run of queries against a run of keys. It gives its own result and the logsumexp of its scores, from which
the tiles of one query are merged. A sink is one more score with no value, so it is where that merging starts. Backward
needs only the merged result and logsumexp. Tiles that the mask hides are skipped, and only those on its edge have one.

On a CPU a tile is one call of PyTorch's flash attention, and so of the native kernel where that stands in for it.
Elsewhere, and with a cap, it is a few operators.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from outgrow.params import gradient_dtype
from outgrow.params.layers import matmul_dtype

aten = torch.ops.aten
# The queries in a tile. It has up to twice as many keys.
_MOST_QUERIES = 2048
_MOST_MASKED_QUERIES = 1024
_FEWEST_QUERIES = 64
_FEWEST_WINDOW_QUERIES = 256
# Where operators make a tile's scores: a CPU wants them near its cache, and a GPU wants few launches.
_SCORES_NUMEL = 4 << 20
_DEVICE_SCORES_NUMEL = 32 << 20


class CausalMask:
    """Query i sees the keys up to i: the last `window` of them, and only those that `is_token` (batch, keys) marks."""

    def __init__(self, window: int | None = None, is_token: Tensor | None = None) -> None:
        self.window = window
        self.is_token = is_token
        is_padding = [] if is_token is None else is_token.all(0).logical_not().tolist()
        self._padding_before = list(itertools.accumulate(is_padding, initial=0))

    @property
    def has_padding(self) -> bool:
        return self._padding_before[-1] > 0

    def tiles(self, length: int, side: int, device: torch.device) -> Iterator[tuple[slice, Iterator[_Tile]]]:
        """Each run of `side` queries, with the tiles in which it sees any key."""
        for first in range(0, length, side):
            queries = slice(first, min(first + side, length))
            earliest = max(0, first - self.window + 1) if self.window else 0
            earlier = [slice(max(earliest, end - 2 * side), end) for end in range(first, earliest, -2 * side)]
            yield queries, self._tiles_of(queries, [queries, *earlier], device)

    def _tiles_of(self, queries: slice, runs: list[slice], device: torch.device) -> Iterator[_Tile]:
        for keys in runs:
            crosses_window = self.window is not None and queries.stop - 1 - keys.start >= self.window
            padded = self.has_padding and self._padding_before[keys.stop] > self._padding_before[keys.start]
            visible = None
            if crosses_window or padded:
                visible = _band(queries, keys, self.window, device)
            if padded:
                assert self.is_token is not None and visible is not None
                visible = visible & self.is_token[:, None, None, keys]
            yield _Tile(keys, keys == queries, visible)


def _band(queries: slice, keys: slice, window: int | None, device: torch.device) -> Tensor:
    """Which of these keys each query sees, but for padding: (1, 1, queries, keys)."""
    at_query = torch.arange(queries.start, queries.stop, device=device)[:, None]
    at_key = torch.arange(keys.start, keys.stop, device=device)
    visible = at_key <= at_query
    if window is not None:
        visible &= at_key > at_query - window
    return visible[None, None]


@dataclass(frozen=True)
class _Tile:
    keys: slice
    on_diagonal: bool
    visible: Tensor | None  # None if causality alone decides


@dataclass(frozen=True)
class _FlashKernel:
    """One tile by PyTorch's flash attention for the CPU."""

    scale: float

    def most_queries(self, q: Tensor, mask: CausalMask) -> int:
        return _MOST_MASKED_QUERIES if mask.window or mask.has_padding else _MOST_QUERIES

    def forward(self, q: Tensor, k: Tensor, v: Tensor, tile: _Tile) -> tuple[Tensor, Tensor]:
        settings = self._settings(q, tile)
        out, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, tile.on_diagonal, **settings)
        if tile.visible is not None:  # the kernel answers 0 for a query that sees no key
            logsumexp = logsumexp.where(tile.visible.any(-1), -torch.inf)
        return out, logsumexp

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, logsumexp: Tensor, tile: _Tile
    ) -> tuple[Tensor, ...]:
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return tuple(backward(grad, q, k, v, out, logsumexp, 0.0, tile.on_diagonal, **self._settings(q, tile)))

    def _settings(self, q: Tensor, tile: _Tile) -> dict[str, Any]:
        bias = None
        if tile.visible is not None:
            bias = q.new_zeros((), dtype=gradient_dtype(q.dtype)).where(tile.visible, -torch.inf)
        return {"attn_mask": bias, "scale": self.scale}


@dataclass(frozen=True)
class _OperatorKernel:
    """One tile by matrix products. The heads that share keys are taken as more queries of one head."""

    scale: float
    cap: float | None

    def most_queries(self, q: Tensor, mask: CausalMask) -> int:
        numel = _SCORES_NUMEL if q.is_cpu else _DEVICE_SCORES_NUMEL
        side = math.isqrt(numel // (2 * q.shape[0] * q.shape[1]))
        return min(max(side - side % _FEWEST_QUERIES, _FEWEST_QUERIES), _MOST_MASKED_QUERIES)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, tile: _Tile) -> tuple[Tensor, Tensor]:
        dtype = matmul_dtype(q.dtype, q.device)
        scores = self._hide_(self._scores(q.to(dtype), k.to(dtype)), tile)
        logsumexp = scores.logsumexp(-1)
        weights = scores.sub_(_finite(logsumexp)[..., None]).exp_()
        out = _grouped(weights.to(dtype), k) @ v.to(dtype)
        return out.view(*q.shape[:3], -1), logsumexp

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, logsumexp: Tensor, tile: _Tile
    ) -> tuple[Tensor, ...]:
        dtype = matmul_dtype(q.dtype, q.device)
        expected = _dot(grad, out)
        grad, q, k, v = (tensor.to(dtype) for tensor in (grad, q, k, v))
        scores = self._scores(q, k)
        slope = self.scale if self.cap is None else scores.div(self.cap).square_().neg_().add_(1).mul_(self.scale)
        weights = self._hide_(scores, tile).sub_(logsumexp[..., None]).exp_()
        grad = _grouped(grad, k)
        grad_v = _grouped(weights.to(dtype), k).mT @ grad
        grad_weights = (grad @ v.mT).view(weights.shape).to(weights.dtype)
        grad_scores = _grouped(grad_weights.sub_(expected[..., None]).mul_(weights).mul_(slope).to(dtype), k)
        return (grad_scores @ k).view(q.shape), grad_scores.mT @ _grouped(q, k), grad_v

    def _scores(self, q: Tensor, k: Tensor) -> Tensor:
        scores = (_grouped(q, k) @ k.mT).view(*q.shape[:3], -1).to(gradient_dtype(q.dtype))
        if self.cap is None:
            return scores.mul_(self.scale)
        return scores.mul_(self.scale / self.cap).tanh_().mul_(self.cap)

    def _hide_(self, scores: Tensor, tile: _Tile) -> Tensor:
        visible = tile.visible
        if visible is None and tile.on_diagonal:
            visible = _band(tile.keys, tile.keys, None, scores.device)
        return scores if visible is None else scores.masked_fill_(~visible, -torch.inf)


def _grouped(by_query: Tensor, k: Tensor) -> Tensor:
    return by_query.reshape(*k.shape[:2], -1, by_query.shape[-1])


def _finite(logsumexp: Tensor) -> Tensor:
    """For a query that sees no key any number will do, and minus infinity would make NaNs."""
    return logsumexp.masked_fill(logsumexp.isneginf(), 0)


def _dot(grad: Tensor, out: Tensor) -> Tensor:
    return (grad.to(gradient_dtype(grad.dtype)) * out).sum(-1)


def tiled_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: CausalMask,
    *,
    scale: float,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Takes (batch, heads, tokens, width), and returns (batch, tokens, heads, width).

    Each head of `k` and `v` serves adjacent heads of `q`. With a `cap`, a score becomes `cap * tanh(score / cap)`.
    `sinks` has one more score for each head. A query that sees no key gets zeros.
    """
    flash = q.is_cpu and cap is None and q.shape[-1] == v.shape[-1]
    kernel = _FlashKernel(scale) if flash else _OperatorKernel(scale, cap)
    side = kernel.most_queries(q, mask)
    if mask.window is not None:  # or most of a tile would lie outside the window
        side = min(side, max(mask.window // 2, _FEWEST_WINDOW_QUERIES))
    if sinks is not None:
        sinks = sinks.to(gradient_dtype(q.dtype), copy=True).view(-1, 1)
    q, k, v = (tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in (q, k, v))
    result: Tensor = _TiledAttention.apply(q, k, v, sinks, mask, kernel, side)  # type: ignore[no-untyped-call]
    return result


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        mask: CausalMask,
        kernel: _FlashKernel | _OperatorKernel,
        side: int,
    ) -> Tensor:
        batch, heads, length, _ = q.shape
        result = q.new_empty(batch, length, heads, v.shape[-1])
        out = result.transpose(1, 2)
        logsumexp = q.new_full(q.shape[:3], -torch.inf, dtype=gradient_dtype(q.dtype))
        if sinks is not None:
            logsumexp.copy_(sinks)
        with torch.autocast(q.device.type, enabled=False):
            for queries, tiles in mask.tiles(length, side, q.device):
                total = logsumexp[:, :, queries]
                merged = torch.zeros_like(out[:, :, queries], dtype=total.dtype)
                for tile in tiles:
                    part, part_total = kernel.forward(q[:, :, queries], k[:, :, tile.keys], v[:, :, tile.keys], tile)
                    both = torch.logaddexp(total, part_total)
                    shift = _finite(both)
                    merged.mul_((total - shift).exp_()[..., None])
                    merged.addcmul_(part, (part_total - shift).exp_()[..., None])
                    total = both
                out[:, :, queries] = merged
                logsumexp[:, :, queries] = _finite(total)
        ctx.save_for_backward(q, k, v, sinks, result, logsumexp)
        ctx.mask = mask
        ctx.kernel = kernel
        ctx.side = side
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        q, k, v, sinks, result, logsumexp = ctx.saved_tensors
        grad = grad.contiguous().transpose(1, 2)
        out = result.transpose(1, 2)
        grad_q = torch.empty_like(q)
        grad_k, grad_v = (torch.zeros_like(tensor, dtype=logsumexp.dtype) for tensor in (k, v))
        grad_sinks = torch.zeros_like(sinks) if ctx.needs_input_grad[3] else None
        with torch.autocast(q.device.type, enabled=False):
            for queries, tiles in ctx.mask.tiles(q.shape[2], ctx.side, q.device):
                own_grad, own_q, own_out, total = (tensor[:, :, queries] for tensor in (grad, q, out, logsumexp))
                summed = torch.zeros_like(own_q, dtype=total.dtype)
                for tile in tiles:
                    keys = tile.keys
                    parts = ctx.kernel.backward(own_grad, own_q, k[:, :, keys], v[:, :, keys], own_out, total, tile)
                    for target, part in zip((summed, grad_k[:, :, keys], grad_v[:, :, keys]), parts, strict=True):
                        target.add_(part)
                grad_q[:, :, queries] = summed
                if grad_sinks is not None:
                    grad_sinks -= ((sinks - total).exp_() * _dot(own_grad, own_out)).sum((0, 2))[:, None]
        return grad_q, grad_k, grad_v, grad_sinks, None, None, None
