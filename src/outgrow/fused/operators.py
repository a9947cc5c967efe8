"""Large fp32 matrix products and attention on the native kernels, whoever calls them."""

from typing import Any

from torch import Tensor, nn

from outgrow.devices.overrides import ATTENTION, Kernel, Replacement
from outgrow.kernels import flash, matmul
from outgrow.kernels.library import library

# Every call pays for a detour through Python, which a model with fewer weights would feel.
_FEWEST_WEIGHTS = 4 << 20


def native_replacements(model: nn.Module) -> list[Replacement]:
    """The fp32 kernels to override while `model` is prepared. Empty where it has nothing to gain."""
    if library() is None or sum(p.numel() for p in model.parameters() if p.dim() > 1) < _FEWEST_WEIGHTS:
        return []
    return [
        Replacement(ATTENTION, flash.forward),
        Replacement(f"{ATTENTION}_backward", flash.backward),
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
