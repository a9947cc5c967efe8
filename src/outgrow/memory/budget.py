"""How much of the process's memory ceiling is left for the store, found by measuring the process.

Whatever is resident and not in the store's pool is *outside*: libraries, plain tensors, an operator's temporaries.
The store gets the ceiling, less the most that was ever outside, less a margin. Until a call of some size has been
seen through to its end, that most is unknown: the call is then a *survey*, in which the store holds back and a thread
samples the process.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Hashable

from outgrow import system
from outgrow.errors import BudgetError
from outgrow.memory.heap import release_idle_tensor_memory, reuse_tensor_memory, trim_heap
from outgrow.memory.pool import Pool
from outgrow.memory.sizes import MIB, format_size

MARGIN_BYTES = 24 * MIB
_SURVEY_RESERVE_BYTES = 256 * MIB
_SAMPLE_SECONDS = 0.002
_LONGEST_IDLE_SAMPLES = 15_000


class Budget:
    def __init__(self, limit_bytes: int, pool: Pool) -> None:
        self.limit_bytes = limit_bytes
        self._pool = pool
        self._reusing = reuse_tensor_memory()
        if self._reusing is None:
            system.keep_heap_small()
        release_idle_tensor_memory(system.resident_bytes())
        self._rest_bytes = self._outside_bytes = self._outside_now()
        self._process_peak_bytes = system.peak_resident_bytes()
        self._survey: threading.Event | None = None
        self._growth: float | None = None
        self._idle_samples = 0
        self._surveyed: dict[Hashable, tuple[int, ...]] = {}

    def _outside_now(self) -> int:
        # The larger pool size of two readings, so that a buffer dropped in between is not taken for outside memory.
        before = self._pool.nbytes
        return system.resident_bytes() - max(before, self._pool.nbytes)

    def measure(self) -> None:
        self._idle_samples = 0
        outside = self._outside_now()
        if outside > self._outside_bytes and not self.surveying:
            # Pages that are only kept for reuse must not shrink the store for good.
            release_idle_tensor_memory(outside - self._outside_bytes)
            outside = self._outside_now()
        self._outside_bytes = max(self._outside_bytes, outside)

    @property
    def surveying(self) -> bool:
        return self._survey is not None

    @property
    def store_bytes(self) -> int:
        """What the pool may hold."""
        swing = self._outside_bytes - self._rest_bytes
        room = self.limit_bytes - self._outside_bytes - MARGIN_BYTES - swing // 4
        if self.surveying:
            cautious = (room - _SURVEY_RESERVE_BYTES) // 3
            # Attention makes temporaries grow with the square of the input.
            room = cautious if self._growth is None else max(cautious, room - int(swing * (self._growth**2 - 1)))
        return max(room, 0)

    def spare_bytes(self) -> int:
        """What could be allocated at this moment."""
        return self.limit_bytes - system.resident_bytes() - MARGIN_BYTES

    def can_spare(self, nbytes: int) -> bool:
        """Whether `nbytes` could be allocated, once the pages kept for reuse have made way."""
        lacking = nbytes - self.spare_bytes()
        release_idle_tensor_memory(lacking)
        return lacking <= 0 or self.spare_bytes() >= nbytes

    def expect(self, call: Hashable, sizes: tuple[int, ...]) -> None:
        """Starts a survey unless `call` has had one with inputs that were as large in each of `sizes`."""
        seen = self._surveyed.get(call)
        if seen is None:
            self._surveyed[call] = sizes
            self._begin_survey(None)
        elif (growth := max(new / max(old, 1) for new, old in zip(sizes, seen, strict=True))) > 1:
            self._surveyed[call] = tuple(map(max, sizes, seen))
            self._begin_survey(None if self.surveying and self._growth is None else growth)

    def _begin_survey(self, growth: float | None) -> None:
        self.end_survey()
        trim_heap()
        self._rest_bytes = self._outside_now()
        self._outside_bytes = max(self._outside_bytes, self._rest_bytes)
        self._growth, self._survey = growth, threading.Event()
        self._pool.peak_bytes = self._pool.nbytes
        threading.Thread(
            target=self._sample, args=(weakref.ref(self), self._survey), name="outgrow-survey", daemon=True
        ).start()

    def end_survey(self) -> None:
        if self._survey is not None:
            self._survey.set()
            self._survey = None
        self.check_peak()

    def check_peak(self) -> None:
        """Learns from the system's own record of the peak, which misses nothing, and raises if it broke the ceiling."""
        before, peak = self._process_peak_bytes, system.peak_resident_bytes()
        self._process_peak_bytes = peak
        if peak > before:
            self._outside_bytes = max(self._outside_bytes, peak - self._pool.peak_bytes)
            if peak > self.limit_bytes:
                raise self.refusal("What has just run", peak)

    def refusal(self, what: str, needed_bytes: int) -> BudgetError:
        least = needed_bytes + 2 * MARGIN_BYTES
        return BudgetError(
            f"{what} takes this process to {format_size(needed_bytes)}, and memory={format_size(self.limit_bytes)}. "
            f"Raise it to at least {format_size(least)}, or hold less at once: smaller batches, "
            "og.linear_cross_entropy() for a large output layer, names= in og.state_dict().",
            least,
        )

    @staticmethod
    def _sample(reference: weakref.ref[Budget], done: threading.Event) -> None:
        while not done.is_set() and (budget := reference()) and budget._idle_samples < _LONGEST_IDLE_SAMPLES:
            budget._idle_samples += 1
            budget._outside_bytes = max(budget._outside_bytes, budget._outside_now())
            del budget
            time.sleep(_SAMPLE_SECONDS)
