"""How a dense tensor is cut into slabs: runs of rows that are consecutive in memory."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from outgrow.layout import Box

# Slabs begin at multiples of this many elements, so that neither the blocks of 8-bit optimizer state nor PyTorch's
# random fills depend on the cut.
ALIGNMENT = 256


def is_dense(shape: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether the elements fill their span of memory exactly once, in any order of dims."""
    expected = 1
    for step, size in sorted((step, size) for step, size in zip(stride, shape, strict=True) if size != 1):
        if step != expected:
            return 0 in shape
        expected *= size
    return True


def span(tensor: torch.Tensor) -> tuple[int, int]:
    """The first element of its storage that `tensor` can reach, and the one past the last."""
    first = int(tensor.storage_offset())
    if not tensor.numel():
        return first, first
    return first, first + 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


@dataclass(frozen=True)
class Geometry:
    """Slab `i` holds `boxes[i]`, which is elements `bounds[i]` to `bounds[i + 1]` in memory order."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    boxes: tuple[Box, ...]
    bounds: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor, slab_numel: int | None = None, row_unit: int = 1) -> Geometry:
        """Cuts `tensor` into slabs of about `slab_numel` elements, keeping its order of dims in memory.

        Slabs begin at multiples of `row_unit` rows. A tensor whose rows are not consecutive is one slab.
        """
        if not is_dense(tensor.shape, tensor.stride()):
            tensor = torch.empty(tensor.shape, device="meta")
        shape = tuple(tensor.shape)
        stride = tensor.stride()
        numel = tensor.numel()
        whole = Box.whole(shape)
        if slab_numel is None or numel <= slab_numel or not shape or stride[0] * shape[0] != numel:
            return cls(shape, stride, (whole,), (0, numel))
        rows = shape[0]
        row_numel = stride[0]
        aligned_rows = math.lcm(row_unit, ALIGNMENT // math.gcd(ALIGNMENT, row_numel))
        most_rows = max(1, slab_numel // (aligned_rows * row_numel)) * aligned_rows
        slabs = math.ceil(rows / most_rows)
        rows_per_slab = math.ceil(rows / (slabs * aligned_rows)) * aligned_rows  # equal slabs, as far as can be
        # A remainder of less than one aligned run goes to the slab before.
        inner_edges = [
            row for row in range(rows_per_slab, rows, rows_per_slab) if (rows - row) * row_numel >= ALIGNMENT
        ]
        edges = [0, *inner_edges, rows]
        boxes = tuple(whole.narrow(0, first, last - first) for first, last in itertools.pairwise(edges))
        return cls(shape, stride, boxes, tuple(edge * row_numel for edge in edges))

    @classmethod
    def runs(cls, numels: Sequence[int]) -> Geometry:
        """A flat array in slabs of the given lengths."""
        bounds = (0, *itertools.accumulate(numels))
        boxes = tuple(Box((start,), (numel,)) for start, numel in zip(bounds, numels, strict=False))
        return cls((bounds[-1],), (1,), boxes, bounds)

    def __len__(self) -> int:
        return len(self.boxes)

    @property
    def numel(self) -> int:
        return self.bounds[-1]

    @property
    def row_numel(self) -> int:
        """The elements in one row, or 0 unless rows are consecutive in memory."""
        return self.stride[0] if self.shape and self.numel and self.stride[0] * self.shape[0] == self.numel else 0

    def shaped(self, index: int, flat: torch.Tensor) -> torch.Tensor:
        """A flat slab, viewed in the shape of its box."""
        return flat.as_strided(self.boxes[index].shape, self.stride)

    def rows(self, index: int) -> slice:
        """The tensor's rows that the slab holds."""
        box = self.boxes[index]
        return slice(box.start[0], box.start[0] + box.shape[0])

    def part(self, index: int, tensor: torch.Tensor) -> torch.Tensor:
        """The slab's share of a tensor that broadcasts to the whole shape."""
        spans_rows = len(self) > 1 and tensor.dim() == len(self.shape) and tensor.shape[0] > 1
        return tensor[self.rows(index)] if spans_rows else tensor

    def covering(self, first: int, end: int) -> range:
        """The slabs that hold elements `first` to `end`; at least one."""
        low = min(bisect.bisect_right(self.bounds, first), len(self)) - 1
        return range(low, max(low + 1, min(bisect.bisect_left(self.bounds, end), len(self))))
