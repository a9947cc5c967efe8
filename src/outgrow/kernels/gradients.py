"""Passes over gradients alone: sums of squares, and division by a loss scale."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from outgrow import _torch
from outgrow.kernels.library import library
from outgrow.kernels.rules import memory_order, slice_numel
from outgrow.kernels.table import FORMATS, PLAIN, Table, address

_FORMS = {dtype: code | code << 32 for dtype, code in FORMATS.items()}
_VARIANTS = [[(dtype.itemsize, 1)] for dtype in FORMATS]


def sum_squares(tensors: Sequence[Tensor]) -> list[float]:
    """Each tensor's sum of squares, in one read-only pass. It is finite exactly when all of the elements are."""
    cells, native, others = _partition(tensors)
    sums = Table(cells, _VARIANTS).run("sum_squares", [0.0] * len(native)) if native else []
    if not others:
        return sums
    by_index = dict(zip(native, sums, strict=True))
    on_gpu = [index for index in others if _is_dense_on_gpu(tensors[index])]
    if on_gpu:
        norms = to_floats(_torch.foreach_norm([tensors[index].detach() for index in on_gpu], 2, dtype=torch.float32))
        # An infinite norm may be of finite elements, whose squares overflowed fp32.
        by_index.update({index: norm**2 for index, norm in zip(on_gpu, norms, strict=True) if norm != math.inf})
    rest = [index for index in others if index not in by_index]
    by_index.update(zip(rest, to_floats([_sum_squares(tensors[index]) for index in rest]), strict=True))
    return [by_index[index] for index in range(len(tensors))]


def unscale(tensors: Sequence[Tensor], scale: float) -> bool:
    """Divides tensors that do not overlap, in place. Returns whether any result is not finite."""
    cells, native, others = _partition(tensors)
    overflow = bool(native and Table(cells, _VARIANTS).run("unscale", [scale, 0.0])[1])
    torch.autograd.graph.increment_version([tensors[index] for index in native])
    with torch.no_grad():
        finite = [_values(tensors[index].div_(scale)).isfinite().all() for index in others]
    return overflow or not all(to_floats(finite))


def _partition(tensors: Sequence[Tensor]) -> tuple[list[int], list[int], list[int]]:
    """The table's cells, the indices of the tensors in it, and those of the rest."""
    cells: list[int] = []
    native: list[int] = []
    others: list[int] = []
    forms = _FORMS if library() else {}
    for index, tensor in enumerate(tensors):
        dtype, numel, start = tensor.dtype, tensor.numel(), 0
        if dtype in forms:
            start = address(tensor, dtype, numel)
            if not start and type(tensor) in PLAIN and tensor.layout is torch.strided:
                start = address(tensor.permute(memory_order(tensor)), dtype, numel)
        if start:
            cells += (numel, forms[dtype], start)
        (native if start else others).append(index)
    return cells, native, others


def _is_dense_on_gpu(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN and tensor.layout is torch.strided and tensor.dtype in FORMATS and not tensor.is_cpu


def _values(tensor: Tensor) -> Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def _sum_squares(tensor: Tensor) -> Tensor:
    values = _values(tensor.detach())
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if values.device.type == "mps":  # it has no float64
        values = values.cpu()
    parts = values.reshape(-1).split(slice_numel(values)) if type(values) in PLAIN else [values]
    total: Tensor = torch.stack([part.double().square().sum() for part in parts]).sum()
    if values.dtype is torch.float64:  # the only dtype whose finite squares can overflow
        return torch.where(values.isfinite().all(), total.clamp(max=torch.finfo(torch.float64).max), total)
    return total


def to_floats(scalars: Sequence[Tensor]) -> list[float]:
    """Reads 0-d tensors, waiting for an accelerator once rather than for each."""
    if len(scalars) > 1 and all(type(s) is Tensor and s.device == scalars[0].device for s in scalars):
        return [float(value) for value in torch.stack(list(scalars)).tolist()]
    return [float(scalar) for scalar in scalars]
