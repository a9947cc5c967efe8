"""Predicts when each block is needed next, from the order in which blocks were used before.

A *phase* runs from one call of a model to the next. Time is counted in bytes used, so a distance ahead is also the
memory that prefetching that far would take. A wrong prediction costs time and nothing else.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

NEVER = 1 << 62
_PHASES_AHEAD = 4
_LONGEST_TRACE = 1 << 18

_Trace = list[tuple[Hashable, int]]
T = TypeVar("T", bound=Hashable)


class AccessTrace:
    def __init__(self) -> None:
        self.now = 0
        self._phase: Hashable = None
        self._recording: _Trace = []
        self._traces: dict[Hashable, _Trace] = {}
        self._successors: dict[Hashable, Hashable] = {}
        self._times: dict[Hashable, list[int]] = {}
        self._phase_end = 0
        self._uses = 0

    def begin(self, phase: Hashable) -> None:
        """Ends the running phase, and expects what followed the last time that `phase` began."""
        latest = self._recording if self._phase is not None else []
        self._traces[self._phase] = self._recording
        self._successors[self._phase] = phase
        self._phase = phase
        self._recording = []
        self._times = {}
        self.now = time = 0
        seen = set()
        for ahead in range(_PHASES_AHEAD):
            for key, nbytes in self._traces.get(phase, latest):
                self._times.setdefault(key, []).append(time)
                time += nbytes
            if not ahead:
                self._phase_end = time
            if phase in seen:
                break
            seen.add(phase)
            phase = self._successors.get(phase, phase)

    def note(self, key: Hashable, nbytes: int, *, locates: bool) -> None:
        """Records a use. If it `locates` us, moves `now` past the nearest use of `key` that this phase expects."""
        self._uses += 1
        if len(self._recording) < _LONGEST_TRACE:
            self._recording.append((key, nbytes))
        times = self._times.get(key, ())
        at = bisect.bisect_left(times, self.now)
        near = [time for time in times[max(at - 1, 0) : at + 1] if time < self._phase_end]
        if near and locates:
            self.now = min(near, key=lambda time: abs(time - self.now)) + 1

    def next_use(self, key: Hashable) -> int:
        """Keys that are not expected again come after all others, and the longest unused of them last."""
        times = self._times.get(key, ())
        at = bisect.bisect_left(times, self.now)
        return times[at] if at < len(times) else NEVER - self._uses

    def expects(self, key: Hashable) -> bool:
        """Whether a use of `key` is still to come in this phase."""
        return self.next_use(key) < self._phase_end


class Queue(Generic[T]):
    """Items in the order of their next use."""

    def __init__(self) -> None:
        self._entries: list[tuple[int, int, T]] = []
        self._entry_of: dict[T, tuple[int, int, T]] = {}
        self._serials = itertools.count()

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, item: T, time: int) -> None:
        self.discard(item)
        entry = self._entry_of[item] = (time, next(self._serials), item)
        bisect.insort(self._entries, entry)

    def discard(self, item: T) -> None:
        if entry := self._entry_of.pop(item, None):
            del self._entries[bisect.bisect_left(self._entries, entry[:2])]

    def before(self, time: int) -> list[T]:
        return [item for _, _, item in self._entries[: bisect.bisect_left(self._entries, (time,))]]

    def soonest_first(self) -> Iterator[tuple[int, T]]:
        return ((time, item) for time, _, item in self._entries)

    def latest_first(self) -> Iterator[tuple[int, T]]:
        return ((time, item) for time, _, item in reversed(self._entries))
