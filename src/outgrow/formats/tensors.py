"""Tensors that are read a box at a time, wherever their values are.

`TensorSource` is the one way to read weights: from a safetensors file, a checkpoint or a prepared model. Casting,
merging an adapter and stacking experts each make a source out of other sources, so none holds a whole tensor.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from outgrow.layout import Box

SCRATCH_BYTES = 4 << 20

Reader = Callable[[Box, Tensor], None]
"""The `read` of a `TensorSource`."""


class TensorSource(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    def read(self, box: Box, out: Tensor) -> None:
        """Fills `out`, a plain tensor of the box's shape and of any dtype and strides, with that box."""


@dataclass(frozen=True)
class LazyTensor:
    """The source that a function makes. Joining, splitting or transposing it only changes what a later read fetches.

    It answers to those `torch` functions, so transformers' code that rearranges weights runs on it unchanged.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    fill: Reader

    def read(self, box: Box, out: Tensor) -> None:
        edges = zip(box.start, box.shape, self.shape, strict=True)
        inside = len(box.shape) == len(self.shape) and all(0 <= at <= at + n <= size for at, n, size in edges)
        if not inside or tuple(out.shape) != box.shape:
            raise ValueError(f"read(): cannot put {box} of a tensor of shape {self.shape} into {tuple(out.shape)}.")
        if box.numel:
            with torch.no_grad():
                self.fill(box, out)

    def contiguous(self) -> LazyTensor:
        return self

    def unsqueeze(self, dim: int) -> LazyTensor:
        dim %= len(self.shape) + 1

        def fill(box: Box, out: Tensor) -> None:
            self.fill(Box(_without(box.start, dim), _without(box.shape, dim)), out.squeeze(dim))

        return LazyTensor((*self.shape[:dim], 1, *self.shape[dim:]), self.dtype, fill)

    def transpose(self, dim0: int, dim1: int) -> LazyTensor:
        def swap(values: tuple[int, ...]) -> tuple[int, ...]:
            swapped = list(values)
            swapped[dim0], swapped[dim1] = values[dim1], values[dim0]
            return tuple(swapped)

        def fill(box: Box, out: Tensor) -> None:
            self.fill(Box(swap(box.start), swap(box.shape)), out.transpose(dim0, dim1))

        return LazyTensor(swap(self.shape), self.dtype, fill)

    def narrow(self, dim: int, start: int, length: int) -> LazyTensor:
        dim %= len(self.shape)

        def fill(box: Box, out: Tensor) -> None:
            self.fill(box.narrow(dim, start, box.shape[dim]), out)

        return LazyTensor(Box.whole(self.shape).narrow(dim, start, length).shape, self.dtype, fill)

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> tuple[LazyTensor, ...]:
        total = self.shape[dim]
        if isinstance(sizes, int):
            sizes = [min(sizes, total - start) for start in range(0, total, sizes)]
        if sum(sizes) != total:
            raise ValueError(f"cannot split {total} into {list(sizes)}")
        return tuple(self.narrow(dim, end - n, n) for end, n in zip(itertools.accumulate(sizes), sizes, strict=True))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[LazyTensor, ...]:
        return self.split(math.ceil(self.shape[dim] / chunks), dim)

    @staticmethod
    def cat(parts: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
        first = parts[0]
        dim %= len(first.shape)
        if any(_without(part.shape, dim) != _without(first.shape, dim) for part in parts):
            raise ValueError(f"cannot join the shapes {sorted({part.shape for part in parts})}")
        edges = [0, *itertools.accumulate(part.shape[dim] for part in parts)]

        def fill(box: Box, out: Tensor) -> None:
            low = box.start[dim]
            for part, (begin, end) in zip(parts, itertools.pairwise(edges), strict=True):
                start = max(0, begin - low)
                length = min(box.shape[dim], end - low) - start
                if length > 0:
                    part.fill(box.narrow(dim, start - begin, length), out.narrow(dim, start, length))

        return LazyTensor(Box.whole(first.shape).narrow(dim, 0, edges[-1]).shape, first.dtype, fill)

    @staticmethod
    def stack(parts: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
        return LazyTensor.cat([part.unsqueeze(dim) for part in parts], dim)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        method = getattr(cls, func.__name__, None)
        return NotImplemented if method is None else method(*args, **(kwargs or {}))


def _without(values: tuple[int, ...], dim: int) -> tuple[int, ...]:
    return values[:dim] + values[dim + 1 :]


def in_memory(tensor: Tensor) -> LazyTensor:
    def fill(box: Box, out: Tensor) -> None:
        out.copy_(tensor[box.slices()])

    return LazyTensor(tuple(tensor.shape), tensor.dtype, fill)


def flattened(source: TensorSource) -> LazyTensor:
    """The source's elements in row-major order."""

    def fill(box: Box, out: Tensor) -> None:
        boxes = list(_boxes_between(source.shape, box.start[0], box.start[0] + box.numel))
        for inner, part in zip(boxes, out.split([inner.numel for inner in boxes]), strict=True):
            source.read(inner, part.view(inner.shape))

    return LazyTensor((math.prod(source.shape),), source.dtype, fill)


def _boxes_between(shape: tuple[int, ...], first: int, end: int) -> Iterator[Box]:
    """Boxes that hold elements `first` to `end`, in row-major order."""
    row_numel = math.prod(shape[1:])
    while first < end:
        row, skipped = divmod(first, row_numel)
        if not skipped and end - first >= row_numel:
            boxes = [Box.whole(shape).narrow(0, row, (end - first) // row_numel)]
        else:
            within = _boxes_between(shape[1:], skipped, min(row_numel, end - row * row_numel))
            boxes = [Box((row, *box.start), (1, *box.shape)) for box in within]
        yield from boxes
        first += sum(box.numel for box in boxes)


def unflattened(flat: TensorSource, shape: tuple[int, ...]) -> LazyTensor:
    """A flat source as a matrix, or a stack of them."""
    width = shape[-1]
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    most_rows = max(1, SCRATCH_BYTES // (4 * max(1, width)))

    def fill(box: Box, out: Tensor) -> None:
        for index in itertools.product(*map(range, box.shape[:-2])):
            for row in range(0, box.shape[-2], most_rows):
                part = out[index][row : row + most_rows]
                corner = zip(box.start[:-1], (*index, row), strides[:-1], strict=True)
                rows = Box((sum((start + at) * stride for start, at, stride in corner),), (len(part) * width,))
                if part.shape[1] == width and part.is_contiguous():
                    flat.read(rows, part.view(-1))
                else:
                    part.copy_(read_box(flat, rows, out.dtype).view(-1, width).narrow(1, box.start[-1], box.shape[-1]))

    return LazyTensor(shape, flat.dtype, fill)


def read_box(source: TensorSource, box: Box | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """A new CPU tensor with that box of the source, or with all of it."""
    box = box or Box.whole(source.shape)
    out = torch.empty(box.shape, dtype=dtype or source.dtype, device="cpu")
    source.read(box, out)
    return out


def cut(box: Box, most_numel: int) -> Iterator[Box]:
    """Boxes of at most `most_numel` elements that cover `box` in row-major order."""
    if box.numel <= most_numel:
        if box.numel:
            yield box
        return
    dim = next(dim for dim, n in enumerate(box.shape) if n > 1)
    length = box.shape[dim]
    most_rows = max(1, most_numel // (box.numel // length))
    step = math.ceil(length / math.ceil(length / most_rows))  # equal parts, so that the last is no sliver
    for start in range(0, length, step):
        yield from cut(box.narrow(dim, start, min(step, length - start)), most_numel)
