"""Which data-parallel rank owns which rows of each slab. Pure geometry.

A `Layout` cuts every tensor in `torch.chunk` sizes. ZeRO cannot: its cuts lie inside each slab, so that a slab is
gathered by itself, and on multiples of `ALIGNMENT`. Both answer in boxes of the whole tensor.
"""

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
        """Equal parts, with the remainder for the ranks that own least. `loads` counts that, and is updated."""
        ranks = range(len(loads))
        edges = []
        for box in geometry.boxes:
            # A slab whose rows are not consecutive in memory goes to one rank whole.
            unit = math.lcm(ALIGNMENT, geometry.row_numel) if geometry.row_numel else max(box.numel, 1)
            units_each, spare_units = divmod(math.ceil(box.numel / unit), len(ranks))
            lightest = sorted(ranks, key=loads.__getitem__)[:spare_units]
            ends = itertools.accumulate(units_each + (rank in lightest) for rank in ranks)
            edges.append((0, *(min(end * unit, box.numel) for end in ends)))
            for rank, (first, end) in enumerate(itertools.pairwise(edges[-1])):
                loads[rank] += end - first
        return cls(geometry, tuple(edges), index)

    def like(self, geometry: Geometry) -> ZeroPartition:
        """The same partition of an array with one value for each element, or for each aligned run of them."""
        run = 1 if geometry.bounds == self.geometry.bounds else ALIGNMENT
        edges = tuple(tuple(math.ceil(edge / run) for edge in slab) for slab in self.edges)
        return ZeroPartition(geometry, edges, self.index)

    def numel(self, slab: int) -> int:
        return self.edges[slab][self.index + 1] - self.edges[slab][self.index]

    def start(self, slab: int) -> int:
        """Where this rank's part of the slab begins, in the whole tensor's memory order."""
        return self.geometry.bounds[slab] + self.edges[slab][self.index]

    def box(self, slab: int) -> Box:
        """This rank's part of the slab, within the whole tensor."""
        box = self.geometry.boxes[slab]
        if row_numel := self.geometry.row_numel:
            return box.narrow(0, self.edges[slab][self.index] // row_numel, self.numel(slab) // row_numel)
        return box

    @property
    def boxes(self) -> tuple[Box, ...]:
        return tuple(map(self.box, range(len(self.geometry))))

    @functools.cached_property
    def shard(self) -> Geometry:
        """This rank's parts as one tensor, stacked along dim 0, in as many slabs."""
        whole = self.geometry
        numels = [self.numel(slab) for slab in range(len(whole))]
        if not whole.row_numel:
            return whole if numels[0] else Geometry.runs(numels)
        bounds = (0, *itertools.accumulate(numels))
        rows = [bound // whole.row_numel for bound in bounds]
        stack = Box.whole((rows[-1], *whole.shape[1:]))
        boxes = tuple(stack.narrow(0, first, end - first) for first, end in itertools.pairwise(rows))
        return Geometry(stack.shape, whole.stride, boxes, bounds)

    def parts(self, slab: int, flat: torch.Tensor) -> list[torch.Tensor]:
        """Views of `flat`, the whole slab: one for each rank."""
        return [flat[first:end] for first, end in itertools.pairwise(self.edges[slab])]

    def mine(self, slab: int, flat: torch.Tensor) -> torch.Tensor:
        """This rank's entry of `parts`."""
        return flat[self.edges[slab][self.index] : self.edges[slab][self.index + 1]]
