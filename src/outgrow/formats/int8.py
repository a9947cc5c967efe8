"""`quantize="int8"`: each row of a weight becomes whole multiples of its largest magnitude over 127."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from outgrow.formats.quantised import Packing, QuantisedTensor
from outgrow.formats.tensors import SCRATCH_BYTES, LazyTensor, cut, read_box
from outgrow.kernels.codecs import Scheme
from outgrow.kernels.int8 import round_rows
from outgrow.layout import Box


def to_int8(source: LazyTensor) -> QuantisedTensor:
    """The source in 8 bits. Nothing is read until the result is, and then only the rows that this reaches."""
    *rows, width = source.shape

    def fill(what: str, box: Box, out: Tensor) -> None:
        whole_rows = Box((*box.start[:-1], 0), (*box.shape[:-1], width))
        for part in cut(whole_rows, max(width, SCRATCH_BYTES // 8)):
            codes, scales = round_rows(read_box(source, part, torch.float32).view(-1, width))
            if what == "scales":
                found = scales
            else:
                found = codes.view(torch.uint8) if what == "codes" else codes * scales[:, None]
            found = found.view(*part.shape[:-1], -1).narrow(-1, box.start[-1], box.shape[-1])
            out[part.slices(whole_rows)[:-1]].copy_(found)

    codes = LazyTensor(source.shape, torch.uint8, functools.partial(fill, "codes"))
    scales = LazyTensor((*rows, 1), torch.float32, functools.partial(fill, "scales"))
    dtype = torch.float16 if source.dtype == torch.float16 else torch.bfloat16
    values = functools.partial(fill, "values")
    return QuantisedTensor(source.shape, dtype, values, Scheme.INT8, Packing(codes, scales, width))
