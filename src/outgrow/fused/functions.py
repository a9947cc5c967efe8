"""Each fused pass twice: as a formula of PyTorch operators, and on the native kernel.

A model's code is replaced only where it is the formula. The formula also serves gradients of gradients.
`ctx.remat` computes a function's result again from what it saved, so that the result need not be stored.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from outgrow import _torch
from outgrow._torch import in_transform, is_legacy_batchedtensor
from outgrow.kernels import layers
from outgrow.kernels.launch import dry_run
from outgrow.params import Handle
from outgrow.precision.promotion import PromoteDtypes


def rms_norm_formula(x: Any, weight: Any, eps: float, offset: float) -> Any:
    wide = x.float()
    normal = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    return (normal * (weight + offset if offset else weight)).type_as(x)


def swiglu_formula(gate: Any, up: Any) -> Any:
    return F.silu(gate) * up


def rotary_formula(x: Any, cos: Any, sin: Any) -> Any:
    half = x.shape[-1] // 2
    return x * cos.unsqueeze(1) + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin.unsqueeze(1)


def is_watched(*, natively: bool = True) -> bool:
    """Whether somebody wants to see each operator. A dispatch mode misses only what runs `natively`."""
    if _torch.is_tracing() or (natively and _torch.len_torch_dispatch_stack() and not dry_run.get()):
        return True
    # Our own mode acts only where dtypes differ, and may be on in just one of a block's two runs.
    return not all(isinstance(mode, PromoteDtypes) for mode in _torch.get_current_function_mode_stack())


def are_native(*tensors: Any) -> bool:
    """Whether the kernels can take these activations, here and now."""
    if in_transform() or is_watched():
        return False
    return (
        all(type(x) is Tensor and x.is_cpu and x.layout == torch.strided and not x.is_nested for x in tensors)
        and all(x.dtype == tensors[0].dtype and x.dim() and x.numel() for x in tensors)
        and tensors[0].dtype in layers.DTYPES
    )


def _needs_formula(grad: Tensor) -> bool:
    return torch.is_grad_enabled() or is_legacy_batchedtensor(grad) or not are_native(grad)


def _gradients(formula: Callable[..., Tensor], inputs: tuple[Tensor, ...], grad: Tensor) -> tuple[Any, ...]:
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that neither a path between the inputs nor a hook on one of them takes part.
        aliases = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(formula(*aliases), aliases, grad, create_graph=differentiable)


def _scale(weight: Tensor, offset: float) -> Tensor:
    values = (weight.fetched() if isinstance(weight, Handle) else weight.detach()).float().contiguous()
    return values + offset if offset else values


def _rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    return layers.rms_norm(x.contiguous(), _scale(weight, offset), eps)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return layers.swiglu(gate.contiguous(), up.contiguous())


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        result, ctx.rstd = _rms_norm(x, weight, eps, offset)
        ctx.save_for_backward(x, weight)
        ctx.formula = partial(rms_norm_formula, eps=eps, offset=offset)
        ctx.offset = offset
        ctx.remat = lambda x, weight: _rms_norm(x, weight, eps, offset)[0]
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        if _needs_formula(grad):
            return *_gradients(ctx.formula, (x, weight), grad), None, None
        scale = _scale(weight, ctx.offset)
        grads = layers.rms_norm_backward(grad.contiguous(), x.contiguous(), scale, ctx.rstd, ctx.needs_input_grad[1])
        return *grads, None, None


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.remat = _swiglu
        return _swiglu(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        gate, up = ctx.saved_tensors
        if _needs_formula(grad):
            return _gradients(swiglu_formula, (gate, up), grad)
        return layers.swiglu_backward(grad.contiguous(), gate.contiguous(), up.contiguous())


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, inverse: bool = False) -> Tensor:
    dense = x if x.stride(-1) == 1 else x.contiguous()
    return layers.rotate(dense, cos.float().contiguous(), sin.float().contiguous(), inverse)


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.shape = x.shape
        return _rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        if _needs_formula(grad):  # linear in x, so any x will do
            return *_gradients(partial(rotary_formula, cos=cos, sin=sin), (cos.new_zeros(ctx.shape),), grad), None, None
        return _rotate(grad, cos, sin, inverse=True), None, None
