"""How much of a memory ceiling, the process's or a GPU's, is left for the store, found by measuring.

Whatever is in use and not in the store's pool is *outside*: libraries, plain tensors, an operator's temporaries.
The store gets the ceiling, less the most that was ever outside, less a margin. Until a call of some size has been
seen through to its end, that most is unknown: the call is then a *survey*, in which the store holds back and a thread
samples the process.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Hashable

from outgrow.devices.accelerator import Gauge
from outgrow.errors import BudgetError
from outgrow.memory.gauges import Process
from outgrow.memory.pool import Pool
from outgrow.memory.sizes import MIB, format_size

MARGIN_BYTES = 24 * MIB
_SURVEY_RESERVE_BYTES = 256 * MIB
_SAMPLE_SECONDS = 0.002
_LOOK_AROUND_SECONDS = 0.25
_LONGEST_IDLE_SAMPLES = 15_000


class Budget:
    def __init__(self, limit_bytes: int, pool: Pool, gauge: Gauge | None = None) -> None:
        self.limit_bytes = self._ceiling_bytes = limit_bytes
        self._pool, self._gauge = pool, gauge or Process()
        self._look_around()
        self._gauge.release_idle(self._gauge.used_bytes())
        self._rest_bytes = self._outside_bytes = self._outside_now()
        self._process_peak_bytes = self._gauge.peak_bytes()
        self._survey: threading.Event | None = None
        self._growth: float | None = None
        self._idle_samples = 0
        self._latest_bytes, self._strides = self._rest_bytes, [0, 0]
        self._surveyed: dict[Hashable, tuple[int, ...]] = {}

    def _outside_now(self) -> int:
        # The larger pool size of two readings, so that a buffer dropped in between is not taken for outside memory.
        before = self._pool.nbytes
        return self._gauge.used_bytes() - max(before, self._pool.nbytes)

    def _look_around(self) -> None:
        """A container, or the other users of a GPU, may leave less than the limit."""
        left = self._gauge.ceiling_bytes()
        self._is_confined = left is not None and left < self.limit_bytes + MARGIN_BYTES
        ceiling = self.limit_bytes if left is None else min(left, self.limit_bytes)
        self._ceiling_bytes = ceiling - int(ceiling * self._gauge.slack)
        self._next_look = time.monotonic() + _LOOK_AROUND_SECONDS

    def measure(self) -> None:
        self._idle_samples = 0
        if time.monotonic() > self._next_look:
            self._look_around()
        outside = self._outside_now()
        if outside > self._outside_bytes and not self.surveying:
            # Pages that are only kept for reuse must not shrink the store for good.
            self._gauge.release_idle(outside - self._outside_bytes)
            outside = self._outside_now()
        self._outside_bytes = max(self._outside_bytes, outside)

    @property
    def surveying(self) -> bool:
        return self._survey is not None

    @property
    def store_bytes(self) -> int:
        """What the pool may hold."""
        swing = self._outside_bytes - self._rest_bytes
        room = self._ceiling_bytes - self._outside_bytes - MARGIN_BYTES - swing // 4
        if self.surveying:
            cautious = (room - _SURVEY_RESERVE_BYTES) // 3
            # Attention makes temporaries grow with the square of the input.
            room = cautious if self._growth is None else max(cautious, room - int(swing * (self._growth**2 - 1)))
        return max(room, 0)

    def spare_bytes(self) -> int:
        """What could be allocated at this moment."""
        return self._ceiling_bytes - self._gauge.used_bytes() - MARGIN_BYTES

    def next_stride_bytes(self) -> int:
        """Called between layers in a survey: by how much to expect the next to grow what is outside.

        That is the largest step that has been taken twice. It is only looked ahead to where passing the ceiling kills.
        """
        before, self._latest_bytes = self._latest_bytes, self._outside_now()
        self._strides = sorted([*self._strides, self._latest_bytes - before])[1:]
        return self._strides[0] if self._is_confined else 0

    def holds(self, nbytes: int) -> bool:
        """Whether `nbytes` fit at all. The margin may be spent, unless the kernel kills whoever goes further."""
        return self.spare_bytes() + (0 if self._is_confined else MARGIN_BYTES) >= nbytes

    def can_spare(self, nbytes: int) -> bool:
        """Whether `nbytes` could be allocated, once the pages kept for reuse have made way."""
        lacking = nbytes - self.spare_bytes()
        self._gauge.release_idle(lacking)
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
        self._gauge.trim()
        self._rest_bytes = self._latest_bytes = self._outside_now()
        self._strides = [0, 0]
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
        before, peak = self._process_peak_bytes, self._gauge.peak_bytes()
        self._process_peak_bytes = peak
        if peak > before:
            self._outside_bytes = max(self._outside_bytes, peak - self._pool.peak_bytes)
            if peak > self.limit_bytes:
                raise self.refusal("What has just run", peak)

    def refusal(self, what: str, needed_bytes: int) -> BudgetError:
        least, option = int((needed_bytes + 2 * MARGIN_BYTES) / (1 - self._gauge.slack)), self._gauge.option
        bound, way_out = f"{option}={format_size(self.limit_bytes)}", f"Raise it to at least {format_size(least)}"
        if (left := self._gauge.ceiling_bytes()) is not None and left < self.limit_bytes:
            bound = f"{self._gauge.confiner} leaves it {format_size(max(left, 0))} of {bound}"
            way_out = f"Make room for {format_size(least)} there"
        return BudgetError(
            f"{what} takes this process to {format_size(needed_bytes)}, and {bound}. {way_out}, or hold less at once: "
            "smaller batches, og.linear_cross_entropy() for a large output layer, names= in og.state_dict().",
            least,
        )

    @staticmethod
    def _sample(reference: weakref.ref[Budget], done: threading.Event) -> None:
        while not done.is_set() and (budget := reference()) and budget._idle_samples < _LONGEST_IDLE_SAMPLES:
            budget._idle_samples += 1
            budget._outside_bytes = max(budget._outside_bytes, budget._outside_now())
            del budget
            time.sleep(_SAMPLE_SECONDS)
