"""How much of a memory ceiling, the process's or a GPU's, is left for the store, found by measuring.

Whatever is in use and not in the store's pool is *outside*: libraries, plain tensors, an operator's temporaries. The
*swing* is how far that rises during a call. The store gets the ceiling, less the most that was ever outside, less a
margin. Until a call of some size has been seen through to its end, that most is unknown, so the call is *profiled*:
the store caches little, and a thread samples the memory in use.
"""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Hashable, Iterator

import torch

from outgrow import devices
from outgrow.errors import BudgetError
from outgrow.memory.pool import Pool
from outgrow.memory.sizes import MIB, format_size

MARGIN_BYTES = 24 * MIB
SWING_SHARE = 0.25
"""The share of the swing that is added to the margin, since no two calls peak quite alike."""
_PROFILING_RESERVE_BYTES = 256 * MIB
_SAMPLE_SECONDS = 0.002
_CEILING_CHECK_SECONDS = 0.25
_LONGEST_IDLE_SAMPLES = 15_000


class Budget:
    """Bounds the memory of `accelerator` or, without one, of the process."""

    def __init__(self, limit_bytes: int, pool: Pool, accelerator: devices.DeviceInterface | None = None) -> None:
        self.limit_bytes = limit_bytes
        self._pool = pool
        self._is_host = accelerator is None
        self._device = accelerator or devices.interface_for(torch.device("cpu"))
        self._check_ceiling()
        self._device.release_idle(self._device.used_bytes())
        self._rest_bytes = self._outside_now()  # between calls
        self._outside_bytes = self._rest_bytes  # the most so far
        self._known_peak_bytes = self._device.peak_bytes()
        self._is_caching = True

        self._profiled: dict[Hashable, tuple[int, ...]] = {}  # the largest inputs of each call
        self._sampler_stop: threading.Event | None = None
        self._sampled_peak_bytes = 0  # outside, since the last check
        self._idle_samples = 0
        self._input_growth: float | None = None  # over the call's last profile, if it has one
        self._last_layer_bytes = self._rest_bytes
        self._layer_growths = [0, 0]  # the two largest

    def measure(self) -> None:
        """Takes note of what is outside now."""
        self._idle_samples = 0
        if time.monotonic() > self._next_ceiling_check:
            self._check_ceiling()
        outside = self._outside_now()
        if outside > self._outside_bytes and not self.profiling:
            # Pages that are only kept for reuse must not shrink the store for good.
            self._device.release_idle(outside - self._outside_bytes)
            outside = self._outside_now()
        self._note_outside(outside)

    @property
    def store_bytes(self) -> int:
        """What the pool may hold."""
        swing = self._outside_bytes - self._rest_bytes
        room = self._ceiling_bytes - self._outside_bytes - MARGIN_BYTES - int(swing * SWING_SHARE)
        if not self.profiling:
            return max(room, 0)
        if not self._is_caching:
            return 0
        cautious = max((room - _PROFILING_RESERVE_BYTES) // 3, 0)
        if self._input_growth is None:
            return cautious
        # Attention makes temporaries grow with the square of the input.
        return max(cautious, room - int(swing * (self._input_growth**2 - 1)))

    def spare_bytes(self) -> int:
        """What could be allocated at this moment."""
        return self._ceiling_bytes - self._device.used_bytes() - MARGIN_BYTES

    def holds(self, nbytes: int) -> bool:
        """Whether `nbytes` fit at all. The margin may be spent, unless the kernel kills whoever goes further."""
        return self.spare_bytes() + (0 if self._is_confined else MARGIN_BYTES) >= nbytes

    def can_spare(self, nbytes: int) -> bool:
        """Whether `nbytes` could be allocated, once the pages kept for reuse have made way."""
        lacking = nbytes - self.spare_bytes()
        self._device.release_idle(lacking)
        return lacking <= 0 or self.spare_bytes() >= nbytes

    @property
    def profiling(self) -> bool:
        return self._sampler_stop is not None

    def expect(self, call: Hashable, sizes: tuple[int, ...]) -> None:
        """Starts to profile, unless `call` has been profiled with inputs that were as large in each of `sizes`."""
        seen = self._profiled.get(call)
        if seen is None:
            self._profiled[call] = sizes
            self._begin_profiling(None)
            return
        growth = max(new / max(old, 1) for new, old in zip(sizes, seen, strict=True))
        if growth > 1:
            self._profiled[call] = tuple(map(max, sizes, seen))
            is_first_profile = self.profiling and self._input_growth is None
            self._begin_profiling(None if is_first_profile else growth)

    def next_layer_bytes(self) -> int:
        """By how much the next layer is expected to grow what is outside. To be called between layers while profiling.

        That is the largest growth that was seen twice. It is only looked ahead to where passing the ceiling kills.
        """
        outside = self._outside_now()
        self._layer_growths = sorted([*self._layer_growths, outside - self._last_layer_bytes])[1:]
        self._last_layer_bytes = outside
        return self._layer_growths[0] if self._is_confined else 0

    def end_profiling(self) -> None:
        """Marks the end of a call with its backward pass, and raises if it broke the ceiling."""
        if self._is_caching:
            self.stop_sampling()
        self.check_peak()

    def stop_sampling(self) -> None:
        if self._sampler_stop is not None:
            self._sampler_stop.set()
            self._sampler_stop = None

    @contextlib.contextmanager
    def without_cache(self) -> Iterator[None]:
        """Leaves the store nothing, and profiles all that runs. An earlier breach is learnt from, and not raised."""
        self.stop_sampling()
        with contextlib.suppress(BudgetError):
            self.check_peak()
        self._begin_profiling(None)
        self._is_caching = False
        try:
            yield
        finally:
            self._is_caching = True

    def check_peak(self) -> None:
        """Learns from the system's own record of the peak, which misses nothing, and raises if it broke the ceiling."""
        peak = self._device.peak_bytes()
        if peak > self._known_peak_bytes:
            self._known_peak_bytes = peak
            self._outside_bytes = max(self._outside_bytes, peak - self._pool.peak_bytes)
        else:
            # The record never falls, so below an earlier breach only the samples can show another.
            peak = 0 if self._is_caching else self._sampled_peak_bytes
        self._sampled_peak_bytes = 0
        if peak > self.limit_bytes:
            raise self.refusal("What has just run", peak)

    def refusal(self, what: str, needed_bytes: int) -> BudgetError:
        """The error for a need of `needed_bytes` in all."""
        enough = needed_bytes + 2 * MARGIN_BYTES
        if self.profiling:
            # The call has not been seen to its end, and backward holds a gradient beside each temporary of forward.
            enough += max(needed_bytes - self._pool.nbytes - self._rest_bytes, 0)
        enough = int(enough / (1 - self._device.slack))
        option = "memory" if self._is_host else "device_memory"
        bound = f"{option}={format_size(self.limit_bytes)}"
        way_out = f"Raise it to at least {format_size(enough)}"
        left = self._device.ceiling_bytes()
        if left is not None and left < self.limit_bytes:
            confiner = "its container" if self._is_host else "the GPU"
            bound = f"{confiner} leaves it {format_size(max(left, 0))} of {bound}"
            way_out = f"Make room for {format_size(enough)} there"
        return BudgetError(
            f"{what} takes this process to {format_size(needed_bytes)}, and {bound}. {way_out}, or hold less at once: "
            "smaller batches, og.linear_cross_entropy() for a large output layer, names= in og.state_dict().",
            enough,
        )

    def _outside_now(self) -> int:
        # The larger pool size of two readings, so that a buffer dropped in between is not taken for outside memory.
        before = self._pool.nbytes
        return self._device.used_bytes() - max(before, self._pool.nbytes)

    def _note_outside(self, nbytes: int) -> None:
        self._outside_bytes = max(self._outside_bytes, nbytes)
        self._sampled_peak_bytes = max(self._sampled_peak_bytes, nbytes)

    def _check_ceiling(self) -> None:
        """A container, or the other users of a GPU, may leave less than the limit."""
        left = self._device.ceiling_bytes()
        self._is_confined = left is not None and left < self.limit_bytes + MARGIN_BYTES
        ceiling = self.limit_bytes if left is None else min(left, self.limit_bytes)
        self._ceiling_bytes = ceiling - int(ceiling * self._device.slack)
        self._next_ceiling_check = time.monotonic() + _CEILING_CHECK_SECONDS

    def _begin_profiling(self, input_growth: float | None) -> None:
        self.end_profiling()
        self.stop_sampling()
        self._device.release_idle()
        self._rest_bytes = self._last_layer_bytes = self._outside_now()
        self._outside_bytes = max(self._outside_bytes, self._rest_bytes)
        self._layer_growths = [0, 0]
        self._input_growth = input_growth
        self._pool.peak_bytes = self._pool.nbytes
        self._sampler_stop = threading.Event()
        arguments = (weakref.ref(self), self._sampler_stop)
        threading.Thread(target=self._sample, args=arguments, name="outgrow-profile", daemon=True).start()

    @staticmethod
    def _sample(reference: weakref.ref[Budget], stop: threading.Event) -> None:
        while not stop.is_set() and (budget := reference()) and budget._idle_samples < _LONGEST_IDLE_SAMPLES:
            budget._idle_samples += 1
            budget._note_outside(budget._outside_now())
            del budget
            time.sleep(_SAMPLE_SECONDS)
