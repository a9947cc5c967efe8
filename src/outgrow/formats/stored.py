"""Tensors that are still in their files, and read a box at a time."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from io import FileIO
from typing import Any

import torch
from torch import Tensor

from outgrow.errors import DiskError
from outgrow.formats.safetensors import Entry, bytes_of
from outgrow.layout import Box

SCRATCH_BYTES = 4 << 20

Reader = Callable[[Box, Tensor], None]
"""Fills a plain CPU tensor of the box's shape, of any dtype and strides, with that box of a stored tensor."""


@dataclass(frozen=True)
class Stored:
    """A tensor on disk. Joining, splitting and transposing it only changes which bytes a later read fetches.

    It answers to those `torch` functions, so code that rearranges a checkpoint's tensors runs on it unchanged.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    fill: Reader

    def read(self, box: Box, out: Tensor) -> None:
        inside = len(box.shape) == len(self.shape) and all(
            0 <= start <= start + n <= size for start, n, size in zip(box.start, box.shape, self.shape, strict=True)
        )
        if not inside or tuple(out.shape) != box.shape:
            raise ValueError(f"read(): cannot put {box} of a tensor of shape {self.shape} into {tuple(out.shape)}.")
        if box.numel:
            with torch.no_grad():
                self.fill(box, out)

    def contiguous(self) -> Stored:
        return self

    def unsqueeze(self, dim: int) -> Stored:
        dim %= len(self.shape) + 1

        def fill(box: Box, out: Tensor) -> None:
            self.fill(Box(_without(box.start, dim), _without(box.shape, dim)), out.squeeze(dim))

        return Stored((*self.shape[:dim], 1, *self.shape[dim:]), self.dtype, fill)

    def transpose(self, dim0: int, dim1: int) -> Stored:
        def swap(values: tuple[int, ...]) -> tuple[int, ...]:
            swapped = list(values)
            swapped[dim0], swapped[dim1] = values[dim1], values[dim0]
            return tuple(swapped)

        def fill(box: Box, out: Tensor) -> None:
            self.fill(Box(swap(box.start), swap(box.shape)), out.transpose(dim0, dim1))

        return Stored(swap(self.shape), self.dtype, fill)

    def narrow(self, dim: int, start: int, length: int) -> Stored:
        dim %= len(self.shape)

        def fill(box: Box, out: Tensor) -> None:
            self.fill(box.narrow(dim, start, box.shape[dim]), out)

        return Stored(Box.whole(self.shape).narrow(dim, start, length).shape, self.dtype, fill)

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> tuple[Stored, ...]:
        total = self.shape[dim]
        if isinstance(sizes, int):
            sizes = [min(sizes, total - start) for start in range(0, total, sizes)]
        if sum(sizes) != total:
            raise ValueError(f"cannot split {total} into {list(sizes)}")
        return tuple(self.narrow(dim, end - n, n) for end, n in zip(itertools.accumulate(sizes), sizes, strict=True))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Stored, ...]:
        return self.split(-(-self.shape[dim] // chunks), dim)

    @staticmethod
    def cat(parts: Sequence[Stored], dim: int = 0) -> Stored:
        first = parts[0]
        dim %= len(first.shape)
        if any(_without(part.shape, dim) != _without(first.shape, dim) for part in parts):
            raise ValueError(f"cannot join the shapes {sorted({part.shape for part in parts})}")
        edges = [0, *itertools.accumulate(part.shape[dim] for part in parts)]

        def fill(box: Box, out: Tensor) -> None:
            low, high = box.start[dim], box.start[dim] + box.shape[dim]
            for part, (begin, end) in zip(parts, itertools.pairwise(edges), strict=True):
                start, length = max(low, begin) - low, min(high, end) - max(low, begin)
                if length > 0:
                    part.fill(box.narrow(dim, start - begin, length), out.narrow(dim, start, length))

        return Stored(Box.whole(first.shape).narrow(dim, 0, edges[-1]).shape, first.dtype, fill)

    @staticmethod
    def stack(parts: Sequence[Stored], dim: int = 0) -> Stored:
        return Stored.cat([part.unsqueeze(dim) for part in parts], dim)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        method = getattr(cls, func.__name__, None)
        return NotImplemented if method is None else method(*args, **(kwargs or {}))


def _without(values: tuple[int, ...], dim: int) -> tuple[int, ...]:
    return values[:dim] + values[dim + 1 :]


class Fetcher:
    """Reads boxes from open files through one scratch buffer. Threads take turns."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._scratch: Tensor | None = None

    def stored(self, file: FileIO, entry: Entry) -> Stored:
        def fill(box: Box, out: Tensor) -> None:
            with self._lock:
                self._fill(file, entry, box, out)

        return Stored(entry.shape, entry.dtype, fill)

    def release(self) -> None:
        self._scratch = None

    def _fill(self, file: FileIO, entry: Entry, box: Box, out: Tensor) -> None:
        if not entry.shape:
            return self._fill(file, Entry(entry.dtype, (1,), entry.offset), Box.whole((1,)), out.unsqueeze(0))
        row_shape = entry.shape[1:]
        row_bytes = math.prod(row_shape) * entry.dtype.itemsize
        first = entry.offset + box.start[0] * row_bytes
        if box.shape[1:] == row_shape and out.dtype == entry.dtype and out.is_cpu and out.is_contiguous():
            return _read_exactly(file, first, out)
        within_row = Box(box.start[1:], box.shape[1:])
        if row_bytes > SCRATCH_BYTES:
            for row in range(box.shape[0]):
                self._fill(file, Entry(entry.dtype, row_shape, first + row * row_bytes), within_row, out[row])
            return None
        if self._scratch is None:
            with torch.inference_mode(False):
                self._scratch = torch.empty(SCRATCH_BYTES, dtype=torch.uint8, device="cpu")
        step = SCRATCH_BYTES // row_bytes
        for row in range(0, box.shape[0], step):
            count = min(step, box.shape[0] - row)
            rows = self._scratch[: count * row_bytes].view(entry.dtype).view(count, *row_shape)
            _read_exactly(file, first + row * row_bytes, rows)
            out[row : row + count].copy_(rows[(slice(None), *within_row.slices())])
        return None


def _read_exactly(file: FileIO, offset: int, out: Tensor) -> None:
    rest = bytes_of(out)
    try:
        file.seek(offset)
        while rest and (count := file.readinto(rest)):
            rest = rest[count:]
    except OSError as error:
        raise DiskError(f"Reading {out.nbytes:,} bytes from {file.name} failed: {error.strerror}.") from error
    if rest:
        raise DiskError(f"{file.name} was cut while it was being read: {len(rest):,} bytes are missing. Restore it.")
