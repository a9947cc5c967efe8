"""Rectangular regions of a tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass


def chunk(length: int, parts: int, index: int) -> tuple[int, int]:
    """The start and length of part `index`, in `torch.chunk` sizes. Parts past the end are empty."""
    size = -(-length // parts)
    start = min(index * size, length)
    return start, min(size, length - start)


@dataclass(frozen=True, slots=True)
class Box:
    """The region of a whole tensor that begins at `start` and has `shape`."""

    start: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def narrow(self, dim: int, start: int, length: int) -> Box:
        """Part of this box along `dim`; `start` counts from the box's own edge."""
        return Box(
            (*self.start[:dim], self.start[dim] + start, *self.start[dim + 1 :]),
            (*self.shape[:dim], length, *self.shape[dim + 1 :]),
        )

    def inside(self, outer: Box) -> Box:
        """This box of a tensor that holds just `outer`, as a box of the whole tensor."""
        return Box(tuple(map(operator.add, outer.start, self.start)), self.shape)

    def slices(self, within: Box | None = None) -> tuple[slice, ...]:
        """The index of this box in the whole tensor, or in a tensor that holds just `within`."""
        origin = within.start if within else (0,) * len(self.start)
        return tuple(slice(s - o, s - o + n) for s, o, n in zip(self.start, origin, self.shape, strict=True))

    def intersect(self, other: Box) -> Box:
        """The region in both boxes; its `numel` is 0 where they do not meet."""
        start = tuple(map(max, self.start, other.start))
        edges = zip(start, self.start, self.shape, other.start, other.shape, strict=True)
        return Box(start, tuple(max(0, min(a + m, b + n) - s) for s, a, m, b, n in edges))

    def __str__(self) -> str:
        return f"[{', '.join(f'{s}:{s + n}' for s, n in zip(self.start, self.shape, strict=True))}]"
