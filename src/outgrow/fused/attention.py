"""Causal attention in tiles, with a sliding window, padding, packed rows, grouped heads, sinks and soft-capped scores.

A tile is a run of queries against a run of keys. It gives its own result and the logsumexp of its scores, from which
the tiles of one query are merged. A sink is one more score with no value, so it is where that merging starts. Backward
needs only the merged result and logsumexp. Tiles that the mask hides are skipped, and only those on its edge have one.

On a CPU a tile is one call of PyTorch's flash attention, and so of the native kernel where that stands in for it.
Elsewhere, and with a cap, it is a few operators. The native kernel also skips hidden blocks within a packed tile.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outgrow.fused.forest import Forest, Integers, on_device
from outgrow.kernels import attention as native
from outgrow.params import HALF, gradient_dtype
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
_LARGEST_16_BIT_NUMEL = 16 << 20
_Runs = Iterator[tuple[slice, Iterator["_Tile"]]]


def is_too_long(q: Tensor) -> bool:
    """Whether these queries need tiles even without a mask: a CPU sums the gradients of 16-bit operands in fp32."""
    return q.is_cpu and q.dtype in HALF and q.numel() > _LARGEST_16_BIT_NUMEL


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

    def tiles(self, length: int, side: int, device: torch.device) -> _Runs:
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


class PackedMask(CausalMask):
    """In the one row of a `Forest`, a query sees itself and its ancestors: the last `window` of those."""

    def __init__(self, forest: Forest, window: int | None = None) -> None:
        super().__init__(window if window is not None and window < forest.longest else None)
        self.forest = forest

    def tiles(self, length: int, side: int, device: torch.device) -> _Runs:
        for first in range(0, length, side):
            queries = slice(first, min(first + side, length))
            # Any earlier key that a later query sees is an ancestor of the first query too.
            ancestors = self.forest.ancestors(first)
            if self.window is not None and len(ancestors):
                descendants = self.forest.positions[first : min(queries.stop, self.forest.ends[ancestors[0]])]
                ancestors = ancestors[max(0, descendants.min() - self.window + 1) :]
            earlier = [ancestors[start : start + 2 * side] for start in range(0, len(ancestors), 2 * side)]
            yield queries, map(functools.partial(self._tile, queries, device), [np.r_[queries], *earlier])

    def _tile(self, queries: slice, device: torch.device, places: Integers) -> _Tile:
        first, last = int(places[0]), int(places[-1])
        keys = slice(first, last + 1) if last + 1 - first == len(places) else on_device(places, device)
        on_diagonal = first == queries.start
        count = queries.stop - queries.start
        ends = self.forest.ends[places] - queries.start
        tile = _Tile(keys, on_diagonal, None, on_device(ends, device) if ends.min() < count else None)
        at_query = self.forest.positions[queries]
        at_key = self.forest.positions[places]
        if self.window is None or at_query.max() - at_key.min() < self.window:
            return tile
        visible = on_device(at_query - self.window, device)[:, None] < on_device(at_key, device)
        if (unended := tile.mask(count)) is not None:
            visible &= unended
        return _Tile(keys, on_diagonal, visible.tril_() if on_diagonal else visible)


@dataclass(frozen=True)
class _Tile:
    keys: slice | Tensor
    on_diagonal: bool
    visible: Tensor | None  # None if causality and `ends` alone decide
    ends: Tensor | None = None  # for each key, the first of the tile's queries that no longer sees it

    def mask(self, queries: int) -> Tensor | None:
        """Which keys each query sees. None if causality alone decides."""
        if self.ends is None:
            return self.visible
        visible = torch.arange(queries, device=self.ends.device)[:, None] < self.ends
        return visible.tril_() if self.on_diagonal else visible


@dataclass(frozen=True)
class _PackedKernel:
    """One tile of a packed row without a window, by the native kernel, which needs no mask for it."""

    scale: float

    def most_queries(self, q: Tensor, mask: CausalMask) -> int:
        return _MOST_QUERIES if is_too_long(q) else q.shape[2]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, tile: _Tile) -> tuple[Tensor, Tensor]:
        out, logsumexp = native.forward(q, k, v, **self._settings(tile))
        if tile.ends is not None:  # the kernel answers 0 for a query that sees no key
            logsumexp[:, :, int(tile.ends.max()) :] = -torch.inf
        return out, logsumexp

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, logsumexp: Tensor, tile: _Tile
    ) -> tuple[Tensor, ...]:
        return native.backward(grad, q, k, v, out, logsumexp, **self._settings(tile))

    def _settings(self, tile: _Tile) -> dict[str, Any]:
        return {"causal": tile.on_diagonal, "scale": self.scale, "ends": tile.ends}


@dataclass(frozen=True)
class _FlashKernel:
    """One tile by PyTorch's flash attention for the CPU."""

    scale: float

    def most_queries(self, q: Tensor, mask: CausalMask) -> int:
        return _MOST_MASKED_QUERIES if mask.window or mask.has_padding else _MOST_QUERIES

    def forward(self, q: Tensor, k: Tensor, v: Tensor, tile: _Tile) -> tuple[Tensor, Tensor]:
        visible = tile.mask(q.shape[2])
        settings = self._settings(q, visible)
        out, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, tile.on_diagonal, **settings)
        if visible is not None:  # the kernel answers 0 for a query that sees no key
            logsumexp = logsumexp.where(visible.any(-1), -torch.inf)
        return out, logsumexp

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, logsumexp: Tensor, tile: _Tile
    ) -> tuple[Tensor, ...]:
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        settings = self._settings(q, tile.mask(q.shape[2]))
        return tuple(backward(grad, q, k, v, out, logsumexp, 0.0, tile.on_diagonal, **settings))

    def _settings(self, q: Tensor, visible: Tensor | None) -> dict[str, Any]:
        bias = None
        if visible is not None:
            bias = q.new_zeros((), dtype=gradient_dtype(q.dtype)).where(visible, -torch.inf)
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
        visible = tile.mask(scores.shape[2])
        if visible is None and tile.on_diagonal:
            run = slice(0, scores.shape[2])
            visible = _band(run, run, None, scores.device)
        return scores if visible is None else scores.masked_fill_(~visible, -torch.inf)


_Kernel = _PackedKernel | _FlashKernel | _OperatorKernel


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
    kernel: _Kernel = _FlashKernel(scale) if flash else _OperatorKernel(scale, cap)
    side = kernel.most_queries(q, mask)
    if isinstance(mask, PackedMask):
        if flash and mask.window is None and native.has_kernel_for(q):
            kernel = _PackedKernel(scale)
            side = kernel.most_queries(q, mask)
        else:  # Most of a larger tile would lie between sequences.
            side = min(side, _MOST_MASKED_QUERIES, max(mask.forest.longest, _FEWEST_WINDOW_QUERIES))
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
        kernel: _Kernel,
        side: int,
    ) -> Tensor:
        ctx.tiles = functools.partial(mask.tiles, q.shape[2], side, q.device)
        ctx.kernel = kernel
        # One tile in which each query sees itself leaves nothing to merge.
        ctx.is_one_tile = q.shape[2] <= side and sinks is None and not mask.has_padding
        with torch.autocast(q.device.type, enabled=False):
            if ctx.is_one_tile:
                out, logsumexp = kernel.forward(q, k, v, _first(ctx.tiles()))
                result = out.transpose(1, 2).to(q.dtype).contiguous().data  # not a view, so that it may be edited
            else:
                result, logsumexp = _merged(q, k, v, sinks, kernel, ctx.tiles())
        ctx.save_for_backward(q, k, v, sinks, result, logsumexp)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        q, k, v, sinks, result, logsumexp = ctx.saved_tensors
        grad = grad.contiguous().transpose(1, 2)
        out = result.transpose(1, 2)
        with torch.autocast(q.device.type, enabled=False):
            if ctx.is_one_tile:
                return *ctx.kernel.backward(grad, q, k, v, out, logsumexp, _first(ctx.tiles())), None, None, None, None
            grad_q = torch.empty_like(q)
            grad_k, grad_v = (torch.zeros_like(tensor, dtype=logsumexp.dtype) for tensor in (k, v))
            grad_sinks = torch.zeros_like(sinks) if ctx.needs_input_grad[3] else None
            for queries, tiles in ctx.tiles():
                own_grad, own_q, own_out, total = (tensor[:, :, queries] for tensor in (grad, q, out, logsumexp))
                summed = torch.zeros_like(own_q, dtype=total.dtype)
                for tile in tiles:
                    keys = tile.keys
                    parts = ctx.kernel.backward(own_grad, own_q, k[:, :, keys], v[:, :, keys], own_out, total, tile)
                    summed += parts[0]
                    grad_k[:, :, keys] += parts[1]
                    grad_v[:, :, keys] += parts[2]
                grad_q[:, :, queries] = summed
                if grad_sinks is not None:
                    grad_sinks -= ((sinks - total).exp_() * _dot(own_grad, own_out)).sum((0, 2))[:, None]
        return grad_q, grad_k, grad_v, grad_sinks, None, None, None


def _first(runs: _Runs) -> _Tile:
    _, tiles = next(runs)
    return next(tiles)


def _merged(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, kernel: _Kernel, runs: _Runs
) -> tuple[Tensor, Tensor]:
    """The result (batch, tokens, heads, width), and the logsumexp of each query's scores."""
    batch, heads, length, _ = q.shape
    result = q.new_empty(batch, length, heads, v.shape[-1])
    out = result.transpose(1, 2)
    logsumexp = q.new_full(q.shape[:3], -torch.inf, dtype=gradient_dtype(q.dtype))
    if sinks is not None:
        logsumexp.copy_(sinks)
    for queries, tiles in runs:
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
    return result, logsumexp
