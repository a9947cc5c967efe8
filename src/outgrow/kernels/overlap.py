"""Finds tensors that share memory."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outgrow.errors import InputError
from outgrow.kernels.table import PLAIN

# Exact overlap of strided views is NP-complete; past this much search, they count as overlapping.
_MAX_WORK = 10_000


class _Span(NamedTuple):
    device: str
    start: int
    end: int
    name: str
    tensor: Tensor


def check_overlap(call: str, written: Mapping[str, Tensor], read: Mapping[str, Tensor]) -> None:
    """Refuses a written tensor that shares memory with itself or with any other. Keys name the tensors."""
    spans = [_span(name, tensor) for name, tensor in (*written.items(), *read.items()) if _has_memory(tensor)]
    open_spans: list[_Span] = []
    for span in sorted(spans, key=lambda span: span[:3]):
        if span.name in written and _overlaps_itself(span.tensor):
            raise InputError(f"{call}: elements of {span.name} overlap in memory, and it is written. Pass a clone.")
        open_spans = [other for other in open_spans if other.device == span.device and other.end > span.start]
        for other in open_spans:
            if (span.name in written or other.name in written) and _share_elements(span.tensor, other.tensor):
                raise InputError(
                    f"{call}: {other.name} and {span.name} overlap in memory, and one is written. Pass a clone of one."
                )
        open_spans.append(span)


def _has_memory(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN and tensor.layout is torch.strided and tensor.numel() > 0 and tensor.data_ptr() != 0


def are_apart(written: Tensor, *others: Tensor) -> bool:
    """Whether a tensor with memory shares none with itself or with the others."""
    start = written.data_ptr()
    end = start + span_bytes(written)
    for other in others:
        first = other.data_ptr()
        if first < end and start < first + span_bytes(other) and _share_elements(written, other):
            return False
    return not _overlaps_itself(written)


def span_bytes(tensor: Tensor) -> int:
    """From the start of a tensor's first value to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return reach * tensor.itemsize


def _span(name: str, tensor: Tensor) -> _Span:
    start = tensor.data_ptr()
    return _Span("cpu" if tensor.is_cpu else str(tensor.device), start, start + span_bytes(tensor), name, tensor)


def _overlaps_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


class _Footprint:
    """A tensor's addresses as NumPy sees them; never read, so the tensor may be on any device."""

    def __init__(self, tensor: Tensor) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), True),
            "typestr": f"|V{tensor.itemsize}",
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
        }


def _share_elements(a: Tensor, b: Tensor) -> bool:
    try:
        return bool(np.shares_memory(np.asarray(_Footprint(a)), np.asarray(_Footprint(b)), _MAX_WORK))  # type: ignore[call-overload,arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        return True
