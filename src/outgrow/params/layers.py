"""Linear and embedding layers that read their weight, and add to its gradient, one slab at a time."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F

from outgrow._torch import in_transform, is_legacy_batchedtensor
from outgrow.devices import GPU_TYPE, is_gpu
from outgrow.devices.upcast import is_slow
from outgrow.kernels.int8 import Int8Matrix, add_int8_product
from outgrow.kernels.matmul import addmm_, takes
from outgrow.params.codecs import int8_slab
from outgrow.params.gradient import HALF, Gradient, LazyGrad, blend, gradient_dtype
from outgrow.params.handle import Handle, whole_source
from outgrow.params.reruns import is_skipped
from outgrow.params.slabs import Slabs
from outgrow.params.turns import batcher_for


def matmul_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype in which products of `dtype` run: fp32 on a CPU that is slow in 16 bits."""
    return torch.float32 if dtype in HALF and device.type == "cpu" and is_slow(dtype) else dtype


def add_product(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor | Int8Matrix, alpha: float, beta: float) -> None:
    """`out = beta * out + alpha * a @ b`, with no temporary where the dtypes allow. `b` may be narrower than `a`."""
    if isinstance(b, Int8Matrix):
        add_int8_product(out, a, b, alpha, beta)
    elif out.dtype == a.dtype or (out.dtype == torch.float32 and takes(a, b)):
        addmm_(out, a, b, alpha, beta)
    elif out.dtype == torch.float32 and _multiplies_into_fp32(a.dtype, a.device):
        torch.addmm(out, a, b.to(a.dtype), out_dtype=torch.float32, beta=beta, alpha=alpha, out=out)
    else:
        blend(out, a @ b.to(a.dtype), alpha, beta)


@functools.cache
def _multiplies_into_fp32(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `device` can add a product in `dtype` to an fp32 tensor. Its make, its age and PyTorch's all matter."""
    if not is_gpu(device):
        return False
    ones = torch.ones(8, 8, dtype=dtype, device=device)
    out = torch.full((8, 8), torch.nan, dtype=torch.float32, device=device)
    try:
        for beta in (0, 1):
            torch.addmm(out, ones, ones, out_dtype=torch.float32, beta=beta, out=out)
    except RuntimeError:
        return False
    return bool((out == 16).all())


def upload_indices(indices: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Indices from the host on `device`, without waiting for its queue where that is safe."""
    # CUDA has read pageable memory by the time that the call returns. Other devices may read it after it is freed.
    return indices.to(device, non_blocking=device.type == GPU_TYPE)


def matrix_source(weight: torch.Tensor, *inputs: torch.Tensor) -> Slabs | None:
    """The slabs of `weight` if it is a whole stored matrix, and `inputs` are ordinary tensors beside it."""
    source = whole_source(weight)
    if source is None or weight.dim() != 2 or not weight.numel() or not weight.is_floating_point() or in_transform():
        return None
    plain = (torch.Tensor, torch.nn.Parameter)
    usable = (type(x) in plain and x.layout == torch.strided and not x.is_nested for x in inputs)
    return source if all(usable) and all(x.device == weight.device for x in inputs) else None


def matrix_slab(source: Slabs, index: int, dtype: torch.dtype) -> torch.Tensor | Int8Matrix:
    """A slab of a matrix, rounded to `dtype`. One of fewer bits stays so: the product upcasts it as it reads."""
    if (encoded := int8_slab(source, index)) is not None:
        return encoded
    flat = source.read_for_matmul(index)
    return source.geometry.shaped(index, flat if flat.dtype.itemsize < dtype.itemsize else flat.to(dtype))


def _needs_plain_formula(grad: torch.Tensor) -> bool:
    """Whether this backward is itself differentiated or vectorised, which writes to slabs would escape."""
    return torch.is_grad_enabled() or is_legacy_batchedtensor(grad)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: Handle, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        source = weight.source
        if not source.collective and is_skipped(ctx):
            return x.new_zeros((*x.shape[:-1], weight.shape[0]))
        dtype = matmul_dtype(x.dtype, x.device)
        result = x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)
        tokens = x.reshape(-1, x.shape[-1]).to(dtype)
        out = result.view(-1, weight.shape[0])
        if bias is not None:
            out.copy_(bias.fetched() if isinstance(bias, Handle) else bias)
        for index in range(len(source.geometry)):
            slab = matrix_slab(source, index, x.dtype)
            add_product(out[:, source.geometry.rows(index)], tokens, slab.T, alpha=1, beta=int(bias is not None))
        return result.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        source = whole_source(weight)
        grad_out = grad.reshape(-1, grad.shape[-1])
        grad_x = grad_weight = grad_bias = None
        if wants_bias:
            grad_bias = grad_out.sum(0, dtype=gradient_dtype(grad.dtype))
        if source is None or _needs_plain_formula(grad):
            if wants_x:
                grad_x = grad @ weight.to(grad.dtype)
            if wants_weight:
                grad_weight = grad_out.T @ x.reshape(-1, x.shape[-1])
            return grad_x, grad_weight, grad_bias
        geometry = source.geometry
        dtype = matmul_dtype(grad.dtype, grad.device)
        grad_out = grad_out.to(dtype)
        if wants_x:
            sum_dtype = dtype if len(geometry) == 1 else gradient_dtype(dtype)
            grad_x = grad.new_empty((*grad.shape[:-1], weight.shape[1]), dtype=sum_dtype)
            out = grad_x.view(-1, weight.shape[1])
            for index in range(len(geometry)):
                slab = matrix_slab(source, index, grad.dtype)
                add_product(out, grad_out[:, geometry.rows(index)], slab, alpha=1, beta=int(index > 0))
        if wants_weight:
            tokens = x.reshape(-1, x.shape[-1]).to(dtype)

            def add(index: int, out: torch.Tensor, alpha: float, beta: float) -> None:
                add_product(out, grad_out[:, geometry.rows(index)].T, tokens, alpha, beta)

            grad_weight = Handle(Gradient.lazy(source, [LazyGrad(add)]))
        return grad_x, grad_weight, grad_bias


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    source = matrix_source(weight, input)
    if source is None or input.shape[-1:] != weight.shape[1:] or not input.is_floating_point():
        return NotImplemented
    if bias is not None and bias.shape != weight.shape[:1]:
        return NotImplemented
    if torch.is_autocast_enabled(input.device.type) and torch.float64 not in (input.dtype, weight.dtype):
        input = input.to(torch.get_autocast_dtype(input.device.type))
    elif weight.dtype in HALF:
        input = input.to(weight.dtype)
    elif input.dtype != weight.dtype:
        return NotImplemented

    def apply(rows: torch.Tensor) -> Any:
        return _Linear.apply(rows, weight, bias)  # type: ignore[no-untyped-call]

    if source.turn is not None or (batcher := batcher_for(source)) is None or not input.numel():
        return apply(input)
    row_bytes = len(weight) * input.dtype.itemsize
    result = batcher.run((_Linear, id(weight), id(bias)), apply, [input.reshape(-1, input.shape[-1])], row_bytes)
    return result.view(*input.shape[:-1], len(weight))


def _by_slab(source: Slabs, ids: torch.Tensor) -> dict[int, tuple[torch.Tensor | slice, torch.Tensor]]:
    """For each slab that `ids` reach: their positions in `ids`, and their rows in the slab.

    A GPU is waited for once, and not at all for a single slab. Its own kernel then checks the range, as in PyTorch.
    """
    device = ids.device
    if len(source.geometry) == 1 and is_gpu(device):
        return {0: (slice(None), ids)}
    ids = ids.cpu()
    count = source.geometry.shape[0]
    low, high = torch.aminmax(ids)
    if low < 0 or high >= count:
        raise IndexError(f"index out of range in self: ids {int(low)} to {int(high)} in an embedding of {count} rows")
    starts = ids.new_tensor([box.start[0] for box in source.geometry.boxes])
    owners = torch.bucketize(ids, starts, right=True) - 1
    indices, counts = owners.unique(return_counts=True)
    positions = owners.argsort(stable=True)
    rows = (ids - starts[owners])[positions]
    parts = upload_indices(torch.stack([positions, rows]), device).split(counts.tolist(), dim=1)
    return {index: (part[0], part[1]) for index, part in zip(indices.tolist(), parts, strict=True)}


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: torch.Tensor, weight: Handle, padding: int | None, by_frequency: bool) -> torch.Tensor:
        source = weight.source
        ctx.save_for_backward(ids)
        ctx.source = source
        ctx.padding = padding
        ctx.by_frequency = by_frequency
        result = torch.empty((*ids.shape, weight.shape[1]), dtype=weight.dtype, device=weight.device)
        reached = ctx.reached = _by_slab(source, ids.flatten().long())
        for index in range(len(source.geometry)) if source.collective else reached:
            slab = int8_slab(source, index) or source.geometry.shaped(index, source.read_for_compute(index))
            if index in reached:
                at, rows = reached[index]
                result.view(-1, weight.shape[1])[at] = slab.index_select(0, rows).to(weight.dtype)
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        source = ctx.source
        (ids,) = ctx.saved_tensors
        if _needs_plain_formula(grad):
            padding = -1 if ctx.padding is None else ctx.padding
            count = source.geometry.shape[0]
            grad_weight = torch.ops.aten.embedding_dense_backward(grad, ids, count, padding, ctx.by_frequency)
            return None, grad_weight, None, None
        ids = ids.flatten().long()
        values = grad.reshape(-1, grad.shape[-1]).to(gradient_dtype(source.dtype))
        if ctx.by_frequency:
            _, inverse, counts = ids.unique(return_inverse=True, return_counts=True)
            values = values / counts[inverse, None]
        if ctx.padding is not None:
            values = values.masked_fill((ids == ctx.padding)[:, None], 0)
        reached = ctx.reached

        def add(index: int, out: torch.Tensor, alpha: float, beta: float) -> None:
            at, rows = reached[index]
            if beta == 0:
                out.zero_()
            elif beta != 1:
                out.mul_(beta)
            out.index_add_(0, rows, values[at], alpha=alpha)

        return None, Handle(Gradient.lazy(source, [LazyGrad(add, reached.keys())])), None, None


def _embedding(
    input: torch.Tensor,
    weight: torch.Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    source = matrix_source(weight, input)
    if source is None or sparse or input.dtype not in (torch.int32, torch.int64) or not input.numel():
        return NotImplemented
    count = weight.shape[0]
    if padding_idx is not None and not -count <= padding_idx < count:
        return NotImplemented
    if max_norm is not None:
        for index, (_, rows) in _by_slab(source, input.flatten().long()).items():
            with source.exact.edit(index) as flat:
                torch.embedding_renorm_(source.geometry.shaped(index, flat), rows, max_norm, norm_type)
        torch.autograd.graph.increment_version(weight)
    padding = None if padding_idx is None else padding_idx % count

    def apply(ids: torch.Tensor) -> Any:
        return _Embedding.apply(ids, weight, padding, scale_grad_by_freq)  # type: ignore[no-untyped-call]

    if scale_grad_by_freq or (batcher := batcher_for(source)) is None:
        return apply(input)
    row_bytes = weight.shape[1] * weight.dtype.itemsize
    result = batcher.run((_Embedding, id(weight), padding), apply, [input.flatten()], row_bytes)
    return result.view(*input.shape, weight.shape[1])


Handle.functions.update({F.linear: _linear, F.embedding: _embedding})
