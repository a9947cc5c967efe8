"""The kernels that only CUDA has, or that it computes otherwise than the CPU. They get and return CPU tensors."""

import functools
from types import SimpleNamespace

import torch
from torch.nn.attention import SDPBackend

aten = torch.ops.aten
settings = SimpleNamespace(arithmetic=True)
_HALVES = (torch.bfloat16, torch.float16)
_library = torch.library.Library("aten", "IMPL")


def _widened(tensor):
    return tensor.float() if tensor is not None and tensor.dtype in _HALVES else tensor


def _product(operator, *tensors, out=None, **scalars):
    """Sums in fp32 and rounds once, as tensor cores do. A trailing dtype is that of the result."""
    if isinstance(tensors[-1], torch.dtype):
        *tensors, dtype = tensors
        same = tensors[-2:]
    else:
        dtype = tensors[-1].dtype
        same = tensors
    if len({tensor.dtype for tensor in same}) > 1 or not dtype.is_floating_point:
        raise RuntimeError(f"{operator} expects one floating dtype, but got {[tensor.dtype for tensor in same]}")
    if out is not None and out.dtype != dtype:
        raise RuntimeError(f"Expected out tensor to have dtype {dtype}, but got {out.dtype} instead")
    if settings.arithmetic:
        result = operator(*map(_widened, tensors), **scalars)
    else:
        result = torch.zeros(*tensors[-2].shape[:-1], tensors[-1].shape[-1], dtype=dtype)
    return result.to(dtype) if out is None else out.resize_(result.shape).copy_(result)


def _product_in_place(operator, total, *factors, **scalars):
    return _product(operator, total, *factors, out=total, **scalars)


def _attention(query, key, value, bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, *, scale=None):
    if settings.arithmetic:
        inputs = map(_widened, (query, key, value))
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        out, log_sumexp = flash(*inputs, dropout_p, is_causal, attn_mask=_widened(bias), scale=scale)
    else:
        out = torch.zeros_like(query)
        log_sumexp = torch.zeros(query.shape[:-1])
    seed, offset = (torch.zeros((), dtype=torch.int64) for _ in range(2))
    return out.to(query.dtype), log_sumexp, seed, offset


def _attention_backward(
    grad, query, key, value, bias, out, log_sumexp, seed, offset, dropout_p, needed, is_causal=False, *, scale=None
):
    if settings.arithmetic:
        inputs = map(_widened, (grad, query, key, value, out))
        flash = aten._scaled_dot_product_flash_attention_for_cpu_backward
        grads = flash(*inputs, log_sumexp, dropout_p, is_causal, attn_mask=_widened(bias), scale=scale)
    else:
        grads = map(torch.zeros_like, (query, key, value))
    return *(each.to(query.dtype) for each in grads), None


def _softmax(operator, values, dim, half_to_float):
    return operator(values.float() if half_to_float else values, dim, False)


def _softmax_backward(operator, grad, out, dim, input_dtype):
    return operator(grad, out, dim, out.dtype).to(input_dtype)


def _histogram(values, *bounds):
    return aten.histc(values.double(), *bounds).to(values.dtype)


def _cpu_kernels():
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        for overload in ("", ".out", ".dtype", ".dtype_out"):
            yield name + overload, functools.partial(_product, getattr(torch, name))
    for name in ("addmm", "baddbmm"):
        yield f"{name}_", functools.partial(_product_in_place, getattr(torch, name))
    for name in ("_softmax", "_log_softmax"):
        yield name, functools.partial(_softmax, getattr(aten, name))
        yield f"{name}_backward_data", functools.partial(_softmax_backward, getattr(aten, f"{name}_backward_data"))
    yield "_scaled_dot_product_efficient_attention", _attention
    yield "_scaled_dot_product_efficient_attention_backward", _attention_backward
    yield "histc", _histogram


# ---- These get the card's tensors, above autograd. ----


def _attention_backend(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **_):
    is_plain = query.dim() == 4 and query.shape[-1] == value.shape[-1] and query.numel() and not dropout_p
    is_enabled = torch.backends.cuda.mem_efficient_sdp_enabled() or torch.backends.cuda.flash_sdp_enabled()
    if is_plain and is_enabled and not (attn_mask is not None and attn_mask.requires_grad):
        return SDPBackend.EFFICIENT_ATTENTION.value
    return SDPBackend.MATH.value


def _any_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    if _attention_backend(query, key, value, attn_mask, dropout_p) == SDPBackend.MATH.value:
        math = aten._scaled_dot_product_attention_math
        return math(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
    if attn_mask is not None:
        attn_mask = attn_mask.expand(*query.shape[:-1], key.shape[-2])
    efficient = aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    enter, forget, new, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    inputs = _biased(input_gates, input_bias).chunk(3, 1)
    hiddens = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    reset, keep = ((inputs[i] + hiddens[i]).sigmoid() for i in range(2))
    new = (inputs[2] + reset * hiddens[2]).tanh()
    return new + keep * (hidden - new), new


_COMPOSITES = {
    "scaled_dot_product_attention": _any_attention,
    "_fused_sdp_choice": _attention_backend,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
}


def _unseen(kernel, *args, **kwargs):
    """No `TorchFunctionMode` sees what happens within a real kernel."""
    with torch._C.DisableTorchFunction():
        return kernel(*args, **kwargs)


def register():
    for name, kernel in _cpu_kernels():
        _library.impl(name, functools.partial(_unseen, kernel), "IPU")  # where backend.cpp looks for them
    for name, kernel in _COMPOSITES.items():
        for key in ("AutogradCUDA", "CUDA"):
            _library.impl(name, functools.partial(_unseen, kernel), key)
