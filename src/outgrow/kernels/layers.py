"""The passes between a transformer's matrix products. None of them is seen by autograd."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`x * rstd * weight` over the last dimension, and `rstd`, whose shape is `(*x.shape[:-1], 1)`."""
    rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return x * rstd * weight, rstd


def rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, wants_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `x` and, if wanted, of `weight`."""
    normal, scaled = x * rstd, grad * weight
    grad_x = (scaled - normal * (scaled * normal).mean(-1, keepdim=True)) * rstd
    return grad_x, (grad * normal).reshape(-1, x.shape[-1]).sum(0) if wants_weight else None


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    return torch.nn.functional.silu(gate) * up


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `gate` and `up`, and the forward result. `grad` is overwritten: it becomes the first."""
    active = torch.nn.functional.silu(gate)
    grad_up = grad * active
    return grad.copy_(torch.ops.aten.silu_backward(grad * up, gate)), grad_up, active * up


def rotate(x: Tensor, cos: Tensor, sin: Tensor, inverse: bool = False) -> Tensor:
    """`x * cos + rotate_half(x) * sin` in `x`'s memory order; with `inverse`, its gradient, where `x` is the result's.

    `x` is (B, H, T, D); `cos` and `sin` are (B or 1, T, D).
    """
    half = x.shape[-1] // 2
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    out = torch.mul(x, cos, out=torch.empty_like(x))
    if inverse:
        out[..., :half].addcmul_(x[..., half:], sin[..., half:])
        out[..., half:].addcmul_(x[..., :half], sin[..., :half], value=-1)
    else:
        out[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-1)
        out[..., half:].addcmul_(x[..., :half], sin[..., half:])
    return out


def softmax_chunk_(logits: Tensor, top: Tensor, total: Tensor) -> Tensor:
    """Takes (N, C) `logits` into the running maximum `top` and sum `total` of each row, both (N,).

    `logits` becomes `exp(logits - top)`. Returns `exp(old top - top)`, by which `total` was shrunk first.
    """
    new_top = torch.maximum(top, logits.amax(1))
    shrink = (top - new_top).exp_()
    top.copy_(new_top)
    total.mul_(shrink).add_(exp_shifted_(logits, top).sum(1))
    return shrink


def exp_shifted_(logits: Tensor, shift: Tensor) -> Tensor:
    """Makes (N, C) `logits` into `exp(logits - shift)`, with one `shift` a row."""
    return logits.sub_(shift.unsqueeze(1)).exp_()
