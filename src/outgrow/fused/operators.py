"""Large fp32 matrix products and attention on the native kernels, whoever calls them."""

from typing import Any

from torch import Tensor, nn

from outgrow.devices.overrides import ATTENTION, Kernel, Replacement
from outgrow.fused.functions import laid_out_like
from outgrow.kernels import attention, matmul
from outgrow.kernels.launch import runs_natively
from outgrow.kernels.library import library

# Every call pays for a detour through Python, which a model with fewer weights would feel.
_FEWEST_WEIGHTS = 4 << 20


def native_replacements(model: nn.Module) -> list[Replacement]:
    """The fp32 kernels to override while `model` is prepared. Empty where it has nothing to gain."""
    if library() is None or sum(p.numel() for p in model.parameters() if p.dim() > 1) < _FEWEST_WEIGHTS:
        return []
    return [
        Replacement(ATTENTION, _attention),
        Replacement(f"{ATTENTION}_backward", _attention_backward),
        Replacement("mm", _mm, when=_multiplies_natively),
        Replacement("addmm", _addmm, when=_multiplies_natively),
    ]


def _multiplies_natively() -> bool:
    """Asked again when a checkpoint is loaded, which brings its run's choice."""
    return matmul.backend() == "native"


def _mm(original: Kernel, a: Tensor, b: Tensor) -> Any:
    if not matmul.takes(a, b):
        return original(a, b)
    return matmul.addmm_(a.new_empty(len(a), b.shape[1]), a, b, beta=0)


def _addmm(original: Kernel, start: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    if not (alpha and matmul.takes(a, b) and start.shape in (b.shape[1:], (len(a), b.shape[1]))):
        return original(start, a, b, beta=beta, alpha=alpha)
    return matmul.addmm_(a.new_empty(len(a), b.shape[1]).copy_(start), a, b, alpha, beta)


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


def _attention(original: Kernel, *args: Any, **kwargs: Any) -> Any:
    if (settings := _settings(*args, **kwargs)) is None:
        return original(*args, **kwargs)
    out, logsumexp = attention.forward(*args[:3], **settings)
    return laid_out_like(out, args[0]), logsumexp


def _attention_backward(original: Kernel, *args: Any, **kwargs: Any) -> Any:
    settings = _settings(*args[1:4], *args[6:], **kwargs) if runs_natively(*args[:6]) else None
    return original(*args, **kwargs) if settings is None else attention.backward(*args[:6], **settings)
