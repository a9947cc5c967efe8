"""How one dim is divided among ranks. Pure geometry.

A *cut* writes a dim as a product of factors, outermost first, each chunked over its own mesh axes. A `Layout` knows
only *regular* cuts, which have one factor. The others come from merging dims: 5 rows of 3 on two ranks flatten to
pieces of 9 and 6, not to `torch.chunk`'s 8 and 7. With them a reshape moves no data. `()` leaves a dim whole.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

from outgrow.layout import Grid

Axes = tuple[str, ...]
Factor = tuple[int, Axes]
Cut = tuple[Factor, ...]
Runs = list[tuple[int, int]]  # (start, length), ascending


def regular(size: int, axes: Axes) -> Cut:
    return ((size, axes),) if axes else ()


def axes_of(cut: Cut) -> Axes:
    return tuple(axis for _, axes in cut for axis in axes)


def length(size: int, cut: Cut, mesh: Grid, rank: int) -> int:
    return math.prod(mesh.chunk(*factor, rank)[1] for factor in cut) if cut else size


def runs(cut: Cut, mesh: Grid, rank: int) -> Runs:
    """The positions along the dim that `rank` holds."""
    held = [(0, 1)]
    for size, axes in cut:
        start, count = mesh.chunk(size, axes, rank)
        if count == size:
            held = [(first * size, n * size) for first, n in held]
        else:
            held = [(i * size + start, count) for first, n in held for i in range(first, first + n)]
    return [run for run in held if run[1]]


def overlap(have: Runs, want: Runs) -> tuple[Runs, Runs]:
    """Where the positions common to both lie in a piece that holds `have`, and in one that holds `want`."""
    sources: Runs = []
    targets: Runs = []
    i = j = had = wanted = 0
    while i < len(have) and j < len(want):
        (a, m), (b, n) = have[i], want[j]
        start, stop = max(a, b), min(a + m, b + n)
        if start < stop:
            sources.append((had + start - a, stop - start))
            targets.append((wanted + start - b, stop - start))
        if a + m <= b + n:
            i, had = i + 1, had + m
        else:
            j, wanted = j + 1, wanted + n
    return sources, targets


def _merged(factors: Iterable[Factor], mesh: Grid, absorb: bool) -> list[Factor]:
    """Joins neighbours wherever every rank keeps its positions. `absorb` lets axes of one rank move outwards."""
    merged: list[Factor] = []
    for size, axes in factors:
        if size == 1 and not axes:
            continue
        while merged:
            outer, outer_axes = merged[-1]
            outer_ranks, ranks = mesh.size(outer_axes), mesh.size(axes)
            inner_is_whole = not axes or (absorb and ranks == 1)
            if not ((inner_is_whole and outer % outer_ranks == 0) or (outer == outer_ranks and size % ranks == 0)):
                break
            merged.pop()
            size, axes = outer * size, outer_axes + axes
        merged.append((size, axes))
    return merged


def normal(factors: Iterable[Factor], mesh: Grid) -> Cut:
    """The simplest cut that divides a dim as `factors` do."""
    cut = tuple(_merged(factors, mesh, absorb=True))
    return cut if axes_of(cut) else ()


def groups(source: Sequence[int], target: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """The shortest stretches of dims with equal products in two shapes of equal, non-zero size and 1 or more dims."""
    i = j = 0
    while i < len(source):
        k, m = i + 1, j + 1
        while (a := math.prod(source[i:k])) != (b := math.prod(target[j:m])):
            k, m = (k + 1, m) if a < b else (k, m + 1)
        if k == len(source) or m == len(target):
            k, m = len(source), len(target)
        yield slice(i, k), slice(j, m)
        i, j = k, m


def unflatten(factors: Iterable[Factor], sizes: Sequence[int], mesh: Grid) -> list[Cut] | None:
    """The cuts of dims of `sizes` that share out `factors` with no data moved, if there are any."""
    queue = _merged(factors, mesh, absorb=False)
    taken: list[list[Factor]] = []
    for missing in sizes:
        taken.append([queue.pop(0)] if missing == 1 and queue and queue[0][0] == 1 else [])
        while missing > 1:
            size, axes = queue.pop(0)
            if missing % size:
                outer = _outer_axes(size, axes, missing, mesh)
                if outer is None:
                    return None
                queue.insert(0, (size // missing, axes[len(outer) :]))
                size, axes = missing, outer
            taken[-1].append((size, axes))
            missing //= size
    taken[-1] += queue
    return [normal(part, mesh) for part in taken]


def _outer_axes(size: int, axes: Axes, outer: int, mesh: Grid) -> Axes | None:
    """The axes that go with the outer part, when a factor of `size` is split into `outer` and the rest."""
    if size % outer:
        return None
    if outer % mesh.size(axes) == 0:
        return axes
    return next((axes[:k] for k in range(1, len(axes)) if mesh.size(axes[:k]) == outer), None)
