"""Attention in fp32 that never holds all of its scores. Autograd does not see it."""

import torch
from torch import Tensor


def supports(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> bool:
    """Whether `forward` and `backward` take these."""
    return (
        all(t.is_cpu and t.dtype is torch.float32 and t.dim() == 4 and t.numel() > 0 for t in (q, k, v))
        and k.shape == v.shape
        and (q.shape[0], q.shape[3], q.shape[1] % k.shape[1]) == (k.shape[0], k.shape[3], 0)
        and (mask is None or (mask.dtype is torch.bool and mask.dim() == 4))
    )


def _bias(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else torch.where(mask, 0.0, -torch.inf)


def forward(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool, scale: float, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The result (B, H, T, D) and the logsumexp (B, H, T) of each query's scores."""
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    out, logsumexp = flash(q, k, v, 0.0, causal, attn_mask=_bias(mask), scale=scale)
    return out, logsumexp


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    *,
    causal: bool,
    scale: float,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `q`, `k` and `v`."""
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    dq, dk, dv = flash(grad, q, k, v, out, logsumexp, 0.0, causal, attn_mask=_bias(mask), scale=scale)
    return dq, dk, dv
