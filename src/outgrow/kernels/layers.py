"""The passes between a transformer's matrix products, each a single one in `csrc/layers/layers.isa.cpp`.

Activations may be of any of `DTYPES`; the arithmetic and all else is in fp32. Other tensors go to PyTorch operators.
Autograd may not see these functions. Exponentials below 1e-30 become zero: denormal numbers slow a product down.
"""

import math

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from outgrow.errors import InputError
from outgrow.kernels.launch import launch, runs_natively
from outgrow.kernels.overlap import are_apart
from outgrow.kernels.table import FORMATS

DTYPES = frozenset(FORMATS)
_LEAST_EXPONENTIAL = math.exp(-69)
_PART_ROWS, _MOST_PARTS = 32, 64


def _are_dense(*tensors: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    return dtype in DTYPES and runs_natively(*tensors, dtype=dtype) and all(t.is_contiguous() for t in tensors)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _are_rows(logits: Tensor, *one_a_row: Tensor) -> bool:
    if logits.dim() != 2 or any(tensor.shape != logits.shape[:1] for tensor in one_a_row):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (logits, *one_a_row))
        raise InputError(f"Logits must be (N, C), and what goes with them (N,). They are {shapes}.")
    return runs_natively(logits) and _are_dense(*one_a_row) and logits.stride(1) == 1 and are_apart(logits, *one_a_row)


def laid_out_like(result: Tensor, x: Tensor) -> Tensor:
    """`result` with its dims in `x`'s order in memory, as in PyTorch. `view`, dropout and compiled code need that."""
    if result.stride() == x.stride():
        return result
    like = torch.empty_like(x)
    return result if result.stride() == like.stride() else like.copy_(result)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`x * rstd * weight` over the last dimension, and `rstd`, whose shape is `(*x.shape[:-1], 1)`."""
    if weight.dim() == 1 and x.shape[-1:] == weight.shape and _are_dense(x, dtype=x.dtype) and _are_dense(weight):
        y, rstd = torch.empty_like(x), weight.new_empty((*x.shape[:-1], 1))
        launch("rms_norm", (y, rstd), (x, weight), (FORMATS[x.dtype], rstd.numel(), len(weight)), (eps,))
        return y, rstd
    rstd = torch.rsqrt(_wide(x).square().mean(-1, keepdim=True) + eps)
    return (x * rstd * weight).to(x.dtype), rstd


def rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, wants_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `x` and, if wanted, of `weight`."""
    matching = grad.shape == x.shape and weight.shape == x.shape[-1:] and rstd.shape == (*x.shape[:-1], 1)
    if matching and weight.dim() == 1 and _are_dense(grad, x, dtype=x.dtype) and _are_dense(weight, rstd):
        rows, width = rstd.numel(), len(weight)
        parts = min(-(-rows // _PART_ROWS), _MOST_PARTS)
        grad_x, sums = torch.empty_like(x), weight.new_empty((parts, width)) if wants_weight else None
        launch("rms_norm_backward", (grad_x, sums), (grad, x, weight, rstd), (FORMATS[x.dtype], rows, width, parts))
        return grad_x, None if sums is None else sums.sum(0)
    normal, scaled = x * rstd, _wide(grad) * weight
    grad_x = (scaled - normal * (scaled * normal).mean(-1, keepdim=True)) * rstd
    return grad_x.to(x.dtype), (grad * normal).reshape(-1, x.shape[-1]).sum(0) if wants_weight else None


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    if gate.shape == up.shape and _are_dense(gate, up, dtype=gate.dtype):
        product = torch.empty_like(gate)
        launch("swiglu", (product,), (gate, up), (FORMATS[gate.dtype], gate.numel()))
        return product
    return (torch.nn.functional.silu(_wide(gate)) * up).to(torch.result_type(gate, up))


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `gate` and `up`."""
    if grad.shape == gate.shape == up.shape and _are_dense(grad, gate, up, dtype=gate.dtype):
        grad_gate, grad_up = torch.empty_like(gate), torch.empty_like(up)
        launch("swiglu_backward", (grad_gate, grad_up), (grad, gate, up), (FORMATS[gate.dtype], gate.numel()))
        return grad_gate, grad_up
    return torch.ops.aten.silu_backward(_wide(grad) * up, _wide(gate)).to(gate.dtype), swiglu(gate, grad).to(up.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, inverse: bool = False) -> Tensor:
    """`x * cos + rotate_half(x) * sin` in `x`'s memory order; with `inverse`, its gradient, where `x` is the result's.

    `x` is (B, H, T, D); `cos` and `sin` are (B or 1, T, D).
    """
    if (
        x.dim() != 4
        or x.shape[3] % 2
        or any(t.shape[1:] != x.shape[2:] or len(t) not in (1, len(x)) for t in (cos, sin))
    ):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (x, cos, sin))
        raise InputError(f"rotate: x must be (B, H, T, even D), and cos and sin (B or 1, T, D). They are {shapes}.")
    out = torch.empty_like(x)
    native = x.dtype in DTYPES and runs_natively(x, dtype=x.dtype) and runs_natively(cos, sin)
    if native and x.stride(3) == out.stride(3) == cos.stride(2) == sin.stride(2) == 1:
        angles = [(t.stride(0) if len(t) > 1 else 0, 0, t.stride(1)) for t in (cos, sin)]
        order = sorted(range(3), key=out.stride().__getitem__, reverse=True)
        geometry = [numbers[dim] for numbers in (x.shape, out.stride(), x.stride(), *angles) for dim in order]
        launch("rotate", (out,), (x, cos, sin), (FORMATS[x.dtype], inverse, x.shape[3], *geometry))
        return out
    half, sin = x.shape[3] // 2, sin.unsqueeze(1)
    low_sin, high_sin = (sin[..., half:], sin[..., :half]) if inverse else (sin[..., :half], sin[..., half:])
    turned = _wide(x) * cos.unsqueeze(1)
    turned[..., :half].addcmul_(x[..., half:], low_sin, value=1 if inverse else -1)
    turned[..., half:].addcmul_(x[..., :half], high_sin, value=-1 if inverse else 1)
    return out.copy_(turned)


def softmax_chunk_(logits: Tensor, top: Tensor, total: Tensor) -> Tensor:
    """Takes (N, C) `logits` into the running maximum `top` and sum `total` of each row, both (N,).

    `logits` becomes `exp(logits - top)`. Returns `exp(old top - top)`, by which `total` was shrunk first. Both are
    zero in a row that has met only -inf.
    """
    if _are_rows(logits, top, total) and are_apart(top, total):
        shrink = torch.empty_like(top)
        launch("softmax_chunk", (logits, top, total, shrink), (), (*logits.shape, logits.stride(0)))
        increment_version((logits, top, total))
        return shrink
    shrink = top.clone()
    top.copy_(torch.maximum(top, logits.amax(1)))
    shift = top.masked_fill(top.isneginf(), 0)
    total.mul_(_exp_(shrink.sub_(shift))).add_(_exp_(logits.sub_(shift.unsqueeze(1))).sum(1))
    return shrink


def exp_shifted_(logits: Tensor, shift: Tensor) -> Tensor:
    """Makes (N, C) `logits` into `exp(logits - shift)`, with one `shift` a row."""
    if _are_rows(logits, shift):
        launch("exp_shifted", (logits,), (shift,), (*logits.shape, logits.stride(0)))
        increment_version(logits)
        return logits
    return _exp_(logits.sub_(shift.unsqueeze(1)))


def _exp_(x: Tensor) -> Tensor:
    return torch.threshold_(x.exp_(), _LEAST_EXPONENTIAL, 0.0)
