"""Attention that never holds all of its scores (`csrc/attention/attention.h`). Autograd does not see it.

`q` is (B, H, T, D); `k` and `v` are (B, H / n, S, D), and each of their heads serves n adjacent heads of `q`. As in
PyTorch's CPU flash attention, `causal` lets query i see the keys up to i, `mask` is added to the scores, and a query
that sees no key gets zeros and a logsumexp of zero. Results lie in memory as (B, T, H, D) and (B, T, H).

Operands may have 16 bits, and the result then has too. They are widened a block at a time, in the cache. Arithmetic,
the mask, the logsumexp and the gradients are in fp32.

`ends` (S,) hides key j from the queries from `ends[j]` on, as packed sequences need. Hidden blocks are not computed.
"""

import torch
from torch import Tensor

from outgrow.errors import InputError
from outgrow.kernels.launch import launch, runs_natively
from outgrow.kernels.library import OPERATORS, isa
from outgrow.kernels.table import FORMATS

_WIDEST = 256  # kWidest
# With fewer, most lanes are idle, or the call from Python is most of the time.
_LEAST_QUERIES, _LEAST_MULTIPLICATIONS = 16, 1 << 20


def supports(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> bool:
    """Whether the kernels take these, and are expected to be faster than PyTorch's."""
    if not _fit(q, k, v, mask) or isa() == "scalar":
        return False
    return q.shape[2] >= _LEAST_QUERIES and q.numel() * k.shape[2] >= _LEAST_MULTIPLICATIONS


def supports_backward(grad: Tensor, q: Tensor, out: Tensor, logsumexp: Tensor) -> bool:
    """Whether the kernels take what `backward` needs beside the operands."""
    return runs_natively(grad, out, dtype=q.dtype) and runs_natively(logsumexp)


def has_kernel_for(q: Tensor) -> bool:
    """Whether there are vector kernels for queries of this width and dtype."""
    return q.is_cpu and q.dtype in FORMATS and q.shape[-1] <= _WIDEST and isa() not in ("scalar", OPERATORS)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool,
    scale: float,
    mask: Tensor | None = None,
    ends: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The result (B, H, T, D), and the logsumexp (B, H, T) of each query's scores."""
    _check(q, k, v, mask, ends)
    _, heads, queries, _ = q.shape
    out = _by_token(q, q.dtype)
    logsumexp = q.new_empty_strided(q.shape[:3], (queries * heads, 1, heads), dtype=torch.float32)
    read, sizes = _describe(q, k, v, mask, ends, logsumexp, causal)
    launch("attention_forward", (out, logsumexp), read, sizes, (scale,))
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
    ends: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The fp32 gradients of `q`, `k` and `v`, from that of `out` and what `forward` took and gave."""
    _check(q, k, v, mask, ends)
    if not (grad.shape == out.shape == q.shape and logsumexp.shape == q.shape[:3]):
        raise InputError(f"attention: grad, out and logsumexp are {_show(grad, out, logsumexp)}, and q {_show(q)}.")
    grad, out = (_with_dense_rows(tensor.resolve_neg()) for tensor in (grad, out))
    if not supports_backward(grad, q, out, logsumexp):
        raise InputError(
            f"attention: grad, out and logsumexp are {_show(grad, out, logsumexp)}. Pass plain tensors on the CPU: "
            f"two of {q.dtype}, and one of fp32."
        )
    dq, dk, dv = (_by_token(tensor, torch.float32) for tensor in (q, k, v))
    read, sizes = _describe(q, k, v, mask, ends, logsumexp, causal)
    sizes += (*grad.stride()[:3], *out.stride()[:3])
    launch("attention_backward", (dq, dk, dv), (grad, out, logsumexp, *read), sizes, (scale,))
    return dq, dk, dv


def _fit(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    if q.dtype not in FORMATS or not runs_natively(q, k, v, dtype=q.dtype) or q.dim() != 4 or k.dim() != 4:
        return False
    (batches, heads, queries, width), (_, kv_heads, keys, _) = q.shape, k.shape
    if not k.shape == v.shape == (batches, kv_heads, keys, width) or heads % kv_heads or width > _WIDEST:
        return False
    if mask is None:
        return True
    pairs = zip(reversed(mask.shape), (keys, queries, heads, batches), strict=False)
    return runs_natively(mask) and mask.dim() <= 4 and all(size in (1, full) for size, full in pairs)


def _check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, ends: Tensor | None) -> None:
    if not _fit(q, k, v, mask):
        raise InputError(
            f"attention: the kernels do not take {_show(q, k, v, mask)} with OUTGROW_ISA={isa()}. Ask supports() first."
        )
    if ends is not None and not (runs_natively(ends, dtype=torch.int64) and ends.shape == k.shape[2:3]):
        raise InputError(f"attention: ends is {_show(ends)}. Pass an int64 on the CPU for each of {k.shape[2]} keys.")


def _show(*tensors: Tensor | None) -> str:
    return ", ".join(f"{tuple(tensor.shape)} {tensor.dtype}" for tensor in tensors if tensor is not None)


def _with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _by_token(like: Tensor, dtype: torch.dtype) -> Tensor:
    _, heads, tokens, width = like.shape
    return like.new_empty_strided(like.shape, (tokens * heads * width, width, heads * width, 1), dtype=dtype)


def _describe(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, ends: Tensor | None, logsumexp: Tensor, causal: bool
) -> tuple[tuple[Tensor | None, ...], list[int]]:
    """The tensors and the numbers of `struct Attention`."""
    (batches, heads, queries, width), (_, kv_heads, keys, _) = q.shape, k.shape
    if mask is not None:
        mask = _with_dense_rows(mask.expand(*mask.shape[:-1], keys)).expand(batches, heads, queries, keys)
    read = (*map(_with_dense_rows, (q, k, v)), mask)
    sizes = [batches, heads, kv_heads, queries, keys, width, FORMATS[q.dtype], causal, torch.get_num_threads()]
    for tensor in (*read, logsumexp):
        sizes += (0, 0, 0) if tensor is None else tensor.stride()[:3]
    return (*read, None if ends is None else ends.contiguous()), sizes
