"""The resident pages that no buffer has. Neighbours are joined, so that they can serve any size."""

from __future__ import annotations

import bisect
import mmap

from outgrow.system import Pages

_Place = tuple[mmap.mmap, int]


def _order(run: Pages) -> tuple[int, int, int]:
    return run.nbytes, id(run.mapping), run.start


class FreeRuns:
    def __init__(self) -> None:
        self.nbytes = 0
        self._by_size: list[Pages] = []
        self._by_start: dict[_Place, Pages] = {}
        self._by_end: dict[_Place, Pages] = {}

    def add(self, run: Pages) -> None:
        start, end = run.start, run.end
        if before := self._by_end.get((run.mapping, start)):
            start = self._remove(before).start
        if after := self._by_start.get((run.mapping, end)):
            end = self._remove(after).end
        joined = Pages(run.mapping, start, end - start)
        self._by_start[run.mapping, start] = self._by_end[run.mapping, end] = joined
        bisect.insort(self._by_size, joined, key=_order)
        self.nbytes += joined.nbytes

    def take(self, nbytes: int) -> Pages | None:
        """`nbytes` of the smallest run that has them."""
        at = bisect.bisect_left(self._by_size, (nbytes, 0, 0), key=_order)
        return self._cut(self._by_size[at], nbytes) if at < len(self._by_size) else None

    def take_scrap(self, most_bytes: int) -> Pages:
        """The smallest run, which is the least likely to serve again, or `most_bytes` of it."""
        return self._cut(self._by_size[0], min(most_bytes, self._by_size[0].nbytes))

    def _cut(self, run: Pages, nbytes: int) -> Pages:
        self._remove(run)
        if nbytes < run.nbytes:
            self.add(Pages(run.mapping, run.start + nbytes, run.nbytes - nbytes))
        return Pages(run.mapping, run.start, nbytes)

    def _remove(self, run: Pages) -> Pages:
        del self._by_size[bisect.bisect_left(self._by_size, _order(run), key=_order)]
        del self._by_start[run.mapping, run.start]
        del self._by_end[run.mapping, run.end]
        self.nbytes -= run.nbytes
        return run
