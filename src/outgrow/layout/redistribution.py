"""The pure planner: which boxes travel between which ranks to turn one layout into another.

A *cell* is the intersection of a source box with a target box. Each source term of a cell is assigned to one target
term, preferably one whose ranks hold it already, and the ranks of that term fetch what they lack.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from outgrow.layout.box import Box, chunk
from outgrow.layout.layout import Layout

Ranks = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Transfer:
    """`box` of the destination's new piece is the sum, in this order, of that box on the `sources`.

    One source makes it a copy, and none fills it with zeros. A source that is the destination costs no traffic.
    """

    box: Box
    sources: Ranks
    destination: int

    def __str__(self) -> str:
        value = " + ".join(f"rank {rank}" for rank in self.sources) or "zeros"
        return f"rank {self.destination} {self.box} = {value}"


@dataclass(frozen=True)
class Redistribution:
    """`fetch` reads the old pieces. `share` follows, and copies finished sums between the new pieces of replicas."""

    shape: tuple[int, ...]
    source: Layout
    target: Layout
    fetch: tuple[Transfer, ...]
    share: tuple[Transfer, ...]

    def __str__(self) -> str:
        lines = [f"{self.shape} from {self.source} to {self.target}"]
        for name, transfers in (("fetch", self.fetch), ("share", self.share)):
            lines += [f"  {name}: {transfer}" for transfer in sorted(transfers, key=lambda t: t.destination)]
        return "\n".join(lines)


def plan_redistribution(shape: Sequence[int], source: Layout, target: Layout) -> Redistribution:
    """The transfers that take a tensor of `shape` from `source` to `target`, which may lie on another mesh."""
    fetch: list[Transfer] = []
    share: list[Transfer] = []
    held = _holders(shape, source)
    for box, target_terms in _holders(shape, target).items():
        for source_box, source_terms in held.items():
            cell = box.intersect(source_box)
            if not cell.numel:
                continue
            assigned: dict[Ranks, list[Ranks]] = {replicas: [] for replicas in target_terms}
            for holders in source_terms:
                assigned[min(target_terms, key=lambda replicas: _cost(source, holders, replicas))].append(holders)
            for replicas, terms in assigned.items():
                for rank, part in zip(replicas, _divide(cell, terms, replicas), strict=True):
                    if part is None:
                        continue
                    fetch.append(Transfer(part, tuple(_nearest(source, holders, rank) for holders in terms), rank))
                    if _worth_sharing(terms, replicas):
                        share += [Transfer(part, (rank,), other) for other in replicas if other != rank]
    return Redistribution(tuple(shape), source, target, tuple(fetch), tuple(share))


def _holders(shape: Sequence[int], layout: Layout) -> dict[Box, list[Ranks]]:
    """For each box that is not empty, and each term of the pending sum in order, the ranks that hold it."""
    boxes: dict[Box, dict[tuple[int, ...], Ranks]] = defaultdict(dict)
    for rank in layout.mesh.ranks:
        box, term = layout.box(shape, rank), layout.term(rank)
        if box.numel:
            boxes[box][term] = (*boxes[box].get(term, ()), rank)
    return {box: list(terms.values()) for box, terms in boxes.items()}


def _distance(source: Layout, holder: int, rank: int) -> int:
    """On how many axes two ranks differ. Near ranks keep traffic within the groups that a user would expect."""
    mesh = source.mesh
    # Ranks outside the mesh spread their reads over it.
    stand_in = rank if rank in mesh else mesh.ranks[rank % len(mesh.ranks)]
    return sum(a != b for a, b in zip(mesh.coordinate(holder), mesh.coordinate(stand_in), strict=True))


def _nearest(source: Layout, holders: Ranks, rank: int) -> int:
    return rank if rank in holders else min(holders, key=lambda holder: _distance(source, holder, rank))


def _cost(source: Layout, holders: Ranks, replicas: Ranks) -> tuple[int, int]:
    lacking = [rank for rank in replicas if rank not in holders]
    return len(lacking), sum(_distance(source, _nearest(source, holders, rank), rank) for rank in lacking)


def _worth_sharing(terms: Sequence[Ranks], replicas: Ranks) -> bool:
    """Whether summing each element once and passing it on moves less than every replica summing it."""
    count = len(replicas)
    lacking = sum(rank not in holders for holders in terms for rank in replicas)
    return len(terms) > 1 and lacking + count * (count - 1) < lacking * count


def _divide(cell: Box, terms: Sequence[Ranks], replicas: Ranks) -> Sequence[Box | None]:
    """The part of `cell` that each replica works out itself."""
    count = len(replicas)
    if not _worth_sharing(terms, replicas):
        return [cell] * count
    if cell.numel == 1:
        return [cell, *[None] * (count - 1)]
    # The outermost dim that splits evenly enough keeps the parts contiguous.
    longest = cell.shape.index(max(cell.shape))
    dim = next((d for d, size in enumerate(cell.shape) if size % count == 0 or size >= 8 * count), longest)
    parts = (cell.narrow(dim, *chunk(cell.shape[dim], count, i)) for i in range(count))
    return [part if part.numel else None for part in parts]
