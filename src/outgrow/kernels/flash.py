"""The native attention, with the arguments and results of PyTorch's flash attention for the CPU.

Each function first takes the `fallback` that gets the calls which the kernel does not support.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from outgrow.kernels import attention
from outgrow.kernels.layers import laid_out_like


def forward(fallback: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (settings := _settings(*args, **kwargs)) is None:
        return fallback(*args, **kwargs)
    out, logsumexp = attention.forward(*args[:3], **settings)
    return laid_out_like(out, args[0]), logsumexp


def backward(fallback: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    grad, q, k, v, out, logsumexp, *options = args
    settings = _settings(q, k, v, *options, **kwargs)
    if settings is None or not attention.supports_backward(grad, q, out, logsumexp):
        return fallback(*args, **kwargs)
    return tuple(each.to(q.dtype) for each in attention.backward(grad, q, k, v, out, logsumexp, **settings))


def _settings(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> dict[str, Any] | None:
    if dropout_p or not attention.supports(q, k, v, attn_mask):
        return None
    return {"causal": is_causal, "scale": q.shape[-1] ** -0.5 if scale is None else scale, "mask": attn_mask}
