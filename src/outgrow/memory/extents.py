"""Which ranges of a growing file are free."""

from __future__ import annotations

import bisect


class Extents:
    """First fit, with neighbouring holes merged. `end` is the first byte past everything taken."""

    def __init__(self) -> None:
        self.end = 0
        self._holes: list[tuple[int, int]] = []  # (offset, nbytes), in order

    def take(self, nbytes: int) -> int:
        for at, (offset, size) in enumerate(self._holes):
            if size >= nbytes:
                self._holes[at : at + 1] = [(offset + nbytes, size - nbytes)] if size > nbytes else []
                return offset
        self.end += nbytes
        return self.end - nbytes

    def give(self, offset: int, nbytes: int) -> None:
        at = bisect.bisect_left(self._holes, (offset, 0))
        if at < len(self._holes) and self._holes[at][0] == offset + nbytes:
            nbytes += self._holes.pop(at)[1]
        if at and sum(self._holes[at - 1]) == offset:
            at -= 1
            offset, before = self._holes.pop(at)
            nbytes += before
        if offset + nbytes == self.end:
            self.end = offset
        else:
            self._holes.insert(at, (offset, nbytes))
