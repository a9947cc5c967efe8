"""A saved moment, read in another width than it was saved in: from 8 bits to 32, or from 32 to 8."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from outgrow.formats import Reader
from outgrow.formats.manifest import Saved
from outgrow.formats.reading import Checkpoint
from outgrow.kernels import quantize
from outgrow.kernels.quantize import QUANT_BLOCK, Consecutive, block_count
from outgrow.layout import Box

_RUN_NUMEL = 1 << 16

Run = Callable[[int, int], Tensor]
"""A tensor's elements `first` to `end`, in row-major order. They are whole blocks, of which the last may be short."""


def decoded(checkpoint: Checkpoint, codes: Saved, scales: Saved, signed: bool) -> Reader:
    def run(first: int, end: int) -> Tensor:
        tops = _elements(checkpoint, scales, first // QUANT_BLOCK, block_count(end))
        return quantize.decode(_elements(checkpoint, codes, first, end), tops, signed, Consecutive(end - first))

    return _reader(codes.shape, run)


def encoded(checkpoint: Checkpoint, moment: Saved, signed: bool) -> tuple[Reader, Reader]:
    """Readers of its codes and of their scales. A complex element counts as two."""
    parts = 2 if moment.dtype.is_complex else 1
    shape = (*moment.shape, 2) if moment.dtype.is_complex else moment.shape

    def run(first: int, end: int) -> tuple[Tensor, Tensor]:
        values = _elements(checkpoint, moment, first // parts, end // parts)
        codes = torch.empty(end - first, dtype=torch.uint8, device="cpu")
        scales = torch.empty(block_count(end - first), dtype=torch.float32, device="cpu")
        values = torch.view_as_real(values) if values.is_complex() else values
        quantize.encode(values, codes, scales, signed, Consecutive(end - first))
        return codes, scales

    def read_scales(box: Box, out: Tensor) -> None:
        step = _RUN_NUMEL // QUANT_BLOCK
        for at in range(0, box.numel, step):
            first, end = box.start[0] + at, box.start[0] + min(at + step, box.numel)
            out[at : at + step].copy_(run(first * QUANT_BLOCK, min(end * QUANT_BLOCK, math.prod(shape)))[1])

    return _reader(shape, lambda first, end: run(first, end)[0]), read_scales


def _reader(shape: tuple[int, ...], run: Run) -> Reader:
    stride = torch.empty(shape, device="meta").stride()

    def read(box: Box, out: Tensor) -> None:
        if out.is_complex():
            return read(Box((*box.start, 0), (*box.shape, 2)), torch.view_as_real(out))
        low = sum(start * step for start, step in zip(box.start, stride, strict=True))
        high = low + 1 + sum((n - 1) * step for n, step in zip(box.shape, stride, strict=True))
        if high - low <= _RUN_NUMEL:
            first = low - low % QUANT_BLOCK
            flat = run(first, min(block_count(high) * QUANT_BLOCK, math.prod(shape)))
            out.copy_(flat[low - first :].as_strided(box.shape, stride))
            return None
        dim = next(dim for dim, n in enumerate(box.shape) if n > 1)
        half = box.shape[dim] // 2
        for start, length in ((0, half), (half, box.shape[dim] - half)):
            read(box.narrow(dim, start, length), out.narrow(dim, start, length))
        return None

    return read


def _elements(checkpoint: Checkpoint, saved: Saved, first: int, end: int) -> Tensor:
    flat = torch.empty(end - first, dtype=saved.dtype, device="cpu")
    boxes = list(_boxes_of_run(Box.whole(saved.shape), 0, first, end))
    for box, part in zip(boxes, flat.split([box.numel for box in boxes]), strict=True):
        checkpoint.read(saved, box, part.view(box.shape))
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
