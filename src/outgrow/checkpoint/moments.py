"""A saved moment, read in another width than it was saved in: from 8 bits to 32, or from 32 to 8."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from outgrow.formats.tensors import LazyTensor, TensorSource, cut
from outgrow.kernels import quantize
from outgrow.kernels.quantize import QUANT_BLOCK, Consecutive, block_count
from outgrow.layout import Box

_RUN_NUMEL = 1 << 16


def decoded(codes: TensorSource, scales: TensorSource, signed: bool, *, as_complex: bool) -> LazyTensor:
    """The moment that 8-bit codes stand for. A complex element has two codes, along their last dim."""

    def run(first: int, end: int) -> Tensor:
        tops = _elements(scales, first // QUANT_BLOCK, block_count(end))
        return quantize.decode(_elements(codes, first, end), tops, signed, Consecutive(end - first))

    def fill_complex(box: Box, out: Tensor) -> None:
        real.read(Box((*box.start, 0), (*box.shape, 2)), torch.view_as_real(out))

    real = _from_runs(codes.shape, torch.float32, run)
    return LazyTensor(codes.shape[:-1], torch.complex64, fill_complex) if as_complex else real


def encoded(moment: TensorSource, signed: bool) -> tuple[LazyTensor, LazyTensor]:
    """The 8-bit codes of a moment, and their scales."""
    parts = 2 if moment.dtype.is_complex else 1
    shape = (*moment.shape, 2) if moment.dtype.is_complex else moment.shape
    numel = math.prod(shape)

    def run(first: int, end: int) -> tuple[Tensor, Tensor]:
        values = _elements(moment, first // parts, end // parts)
        codes = torch.empty(end - first, dtype=torch.uint8, device="cpu")
        scales = torch.empty(block_count(end - first), dtype=torch.float32, device="cpu")
        values = torch.view_as_real(values) if values.is_complex() else values
        quantize.encode(values, codes, scales, signed, Consecutive(end - first))
        return codes, scales

    def fill_scales(box: Box, out: Tensor) -> None:
        for blocks in cut(box, _RUN_NUMEL // QUANT_BLOCK):
            first = blocks.start[0] * QUANT_BLOCK
            out[blocks.slices(box)].copy_(run(first, min(first + blocks.numel * QUANT_BLOCK, numel))[1])

    codes = _from_runs(shape, torch.uint8, lambda first, end: run(first, end)[0])
    return codes, LazyTensor((block_count(numel),), torch.float32, fill_scales)


def _from_runs(shape: tuple[int, ...], dtype: torch.dtype, run: Callable[[int, int], Tensor]) -> LazyTensor:
    """`run(first, end)` gives those elements in row-major order. They are whole blocks, but for the tensor's last."""
    stride = torch.empty(shape, device="meta").stride()

    def fill(box: Box, out: Tensor) -> None:
        low = sum(start * step for start, step in zip(box.start, stride, strict=True))
        high = low + 1 + sum((n - 1) * step for n, step in zip(box.shape, stride, strict=True))
        if high - low > _RUN_NUMEL:
            for part in cut(box, math.ceil(box.numel / 2)):
                fill(part, out[part.slices(box)])
            return
        first = low - low % QUANT_BLOCK
        flat = run(first, min(block_count(high) * QUANT_BLOCK, math.prod(shape)))
        out.copy_(flat[low - first :].as_strided(box.shape, stride))

    return LazyTensor(shape, dtype, fill)


def _elements(saved: TensorSource, first: int, end: int) -> Tensor:
    flat = torch.empty(end - first, dtype=saved.dtype, device="cpu")
    boxes = list(_boxes_of_run(Box.whole(saved.shape), 0, first, end))
    for box, part in zip(boxes, flat.split([box.numel for box in boxes]), strict=True):
        saved.read(box, part.view(box.shape))
    return flat


def _boxes_of_run(box: Box, dim: int, first: int, end: int) -> Iterator[Box]:
    """In order, the boxes that make up elements `first` to `end` of `box`, whose dims before `dim` have length 1."""
    if end - first == box.numel:
        yield box
        return
    row = box.numel // box.shape[dim]
    while first < end:
        index, within = divmod(first, row)
        if not within and (rows := (end - first) // row):
            yield box.narrow(dim, index, rows)
            first += rows * row
        else:
            stop = min(end, (index + 1) * row)
            yield from _boxes_of_run(box.narrow(dim, index, 1), dim + 1, within, stop - index * row)
            first = stop
