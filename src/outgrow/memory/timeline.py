"""Usage over time, in a bounded number of samples."""

from __future__ import annotations

import time
from dataclasses import dataclass

from outgrow import system
from outgrow.memory.ledger import TIERS, Kind, Ledger, Tier

MOST_SAMPLES = 1024
_FIRST_INTERVAL_SECONDS = 0.001


@dataclass(frozen=True)
class Sample:
    """One stretch of time, which ends `seconds` after the tracer was opened.

    `bytes[tier][kind]` is the split at the moment when that tier was fullest, so no peak falls between two samples.
    `resident_bytes` is the whole process, as the system measured it in that stretch.
    """

    seconds: float
    bytes: dict[Tier, dict[Kind, int]]
    resident_bytes: int

    def joined(self, later: Sample) -> Sample:
        fullest = {tier: max(self.bytes[tier], later.bytes[tier], key=lambda row: sum(row.values())) for tier in TIERS}
        return Sample(later.seconds, fullest, max(self.resident_bytes, later.resident_bytes))


class Timeline:
    """When it is full, neighbours are joined and later samples cover more time."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._start = ledger, time.monotonic()
        self._interval = _FIRST_INTERVAL_SECONDS
        self._samples: list[Sample] = []
        self._open(self._start)

    def _open(self, now: float) -> None:
        self._due = now + self._interval
        self._fullest = {tier: dict(row) for tier, row in self._ledger.bytes.items()}
        self._most = {tier: sum(row.values()) for tier, row in self._fullest.items()}

    def _current(self, now: float) -> Sample:
        return Sample(now - self._start, dict(self._fullest), system.resident_bytes())

    def note(self, grown: Tier | None) -> None:
        """To be called after each entry in the ledger."""
        if (now := time.monotonic()) >= self._due:
            self._samples.append(self._current(now))
            if len(self._samples) >= MOST_SAMPLES:
                self._thin(now)
            self._open(now)
        elif grown is not None and (total := sum((row := self._ledger.bytes[grown]).values())) > self._most[grown]:
            self._most[grown], self._fullest[grown] = total, dict(row)

    def _thin(self, now: float) -> None:
        self._interval = 2 * (now - self._start) / MOST_SAMPLES
        slots: dict[int, Sample] = {}
        for sample in self._samples:
            slot = int(sample.seconds / self._interval)
            slots[slot] = slots[slot].joined(sample) if slot in slots else sample
        self._samples = list(slots.values())

    def samples(self) -> list[Sample]:
        return [*self._samples, self._current(time.monotonic())]
