"""Which data-parallel rank owns which rows of each slab. Pure geometry."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

import torch

from outgrow.layout import Box
from outgrow.params.geometry import ALIGNMENT, Geometry


@dataclass(frozen=True)
class ZeroPartition:
    """Of slab `i`, the rank at position `r` owns elements `edges[i][r]` to `edges[i][r + 1]`. This is rank `index`."""

    geometry: Geometry
    edges: tuple[tuple[int, ...], ...]
    index: int

    @classmethod
    def balanced(cls, geometry: Geometry, loads: list[int], index: int) -> ZeroPartition:
        """What does not divide evenly goes to the ranks with the least `loads`, which this adds to."""
        edges = []
        for box in geometry.boxes:
            unit = math.lcm(ALIGNMENT, geometry.row_numel) if geometry.row_numel else max(box.numel, 1)
            each, spare = divmod(-(-box.numel // unit), len(loads))
            lightest = sorted(range(len(loads)), key=loads.__getitem__)[:spare]
            units = itertools.accumulate(each + (rank in lightest) for rank in range(len(loads)))
            edges.append((0, *(min(count * unit, box.numel) for count in units)))
            for rank, (first, end) in enumerate(itertools.pairwise(edges[-1])):
                loads[rank] += end - first
        return cls(geometry, tuple(edges), index)

    def like(self, geometry: Geometry) -> ZeroPartition:
        """The same split of an array with one value for each element, or for each aligned run of them."""
        per = 1 if geometry.bounds == self.geometry.bounds else ALIGNMENT
        return ZeroPartition(
            geometry, tuple(tuple(-(-edge // per) for edge in edges) for edges in self.edges), self.index
        )

    def numel(self, slab: int) -> int:
        return self.edges[slab][self.index + 1] - self.edges[slab][self.index]

    def box(self, slab: int) -> Box:
        """This rank's part of the slab, within the whole tensor."""
        box, row = self.geometry.boxes[slab], self.geometry.row_numel
        return box.narrow(0, self.edges[slab][self.index] // row, self.numel(slab) // row) if row else box

    @property
    def boxes(self) -> tuple[Box, ...]:
        """This rank's part of each slab, within the whole tensor."""
        return tuple(map(self.box, range(len(self.geometry))))

    @functools.cached_property
    def shard(self) -> Geometry:
        """This rank's parts, stacked, in as many slabs."""
        whole, numels = self.geometry, [self.numel(slab) for slab in range(len(self.geometry))]
        if not whole.row_numel:
            return whole if numels[0] else Geometry.runs(numels)
        bounds = (0, *itertools.accumulate(numels))
        stack = Box.whole((bounds[-1] // whole.row_numel, *whole.shape[1:]))
        boxes = (
            stack.narrow(0, at // whole.row_numel, n // whole.row_numel) for at, n in zip(bounds, numels, strict=False)
        )
        return Geometry(stack.shape, whole.stride, tuple(boxes), bounds)

    def parts(self, slab: int, flat: torch.Tensor) -> list[torch.Tensor]:
        return [flat[first:end] for first, end in itertools.pairwise(self.edges[slab])]

    def mine(self, slab: int, flat: torch.Tensor) -> torch.Tensor:
        return flat[self.edges[slab][self.index] : self.edges[slab][self.index + 1]]
