"""The virtual clock. Only the work that `Rates` names takes time, so every figure from it is simulated.

The card has one engine for kernels and one for each way of the bus. Each worker of a `ThreadPoolExecutor` has a time of
its own, which passes through `submit` and the future. All other threads, autograd's too, share the main thread's.
"""

import contextlib
import ctypes
import math
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import astuple, dataclass
from unittest import mock

import torch

from outgrow.optim.algorithms import Algorithm
from tests.support.emulator import kernels
from tests.support.emulator.library import library, state

_PATIENCE_SECONDS = 1.0  # of real time, for a job that may itself be waiting for the thread that asks about it


@dataclass(frozen=True, kw_only=True)
class Rates:
    flops: float = 50e12
    bus_bytes_per_second: float = 12e9
    launch_seconds: float = 10e-6
    host_values_per_second: float = 1.5e9
    memory_bytes_per_second: float = math.inf


@dataclass(frozen=True)
class Reading:
    """The calling thread's time, and how long each engine has worked. Subtract one reading from a later one."""

    seconds: float
    compute_seconds: float
    upload_seconds: float
    download_seconds: float

    def __sub__(self, earlier):
        return Reading(*(now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)))

    @property
    def busy(self):
        return self.compute_seconds / self.seconds


def _time():
    return library().emulator_time().contents


def _catch_up(seconds):
    _time().value = max(_time().value, seconds)


def now():
    """The calling thread's virtual time, in seconds."""
    return _time().value


class Clock:
    def read(self):
        """Waits for the device first."""
        library().emulator_drain()
        return Reading(now(), state().compute_seconds, state().upload_seconds, state().download_seconds)

    def spend(self, seconds):
        """Charges the calling thread for work on the host."""
        _time().value += seconds


class _TimedFuture(Future):
    """Ends at the virtual time at which its job did."""

    def _has_ended(self):
        return super().done()

    def done(self):
        wait([self], _PATIENCE_SECONDS)
        return self.cancelled() or (self._has_ended() and self.job_time.value <= now())

    def result(self, timeout=None):
        self.exception(timeout)
        return super().result()

    def exception(self, timeout=None):
        error = super().exception(timeout)
        _catch_up(self.job_time.value)
        return error


def _timed_submit(submit):
    worker = threading.local()

    def timed(executor, function, /, *args, **kwargs):
        job_time = ctypes.c_double(now())

        def job():
            job_time.value = max(job_time.value, getattr(worker, "time", 0.0))
            library().emulator_use_time(job_time)
            try:
                return function(*args, **kwargs)
            finally:
                worker.time = job_time.value
                library().emulator_use_time(None)

        future = submit(executor, job)
        future.job_time = job_time
        future.__class__ = _TimedFuture
        return future

    return timed


def _host_updates(timer, rates):
    """Patches that charge for outgrow's update on the host, and for PyTorch's fused AdamW there."""
    own_update = Algorithm.update
    fused_adamw = torch._fused_adamw_

    def charge(params):
        timer.spend(sum(param.numel() for param in params if param.is_cpu) / rates.host_values_per_second)

    def update(algorithm, pieces, *args, **kwargs):
        pieces = list(pieces)
        charge(piece.param for piece in pieces)
        own_update(algorithm, pieces, *args, **kwargs)

    def adamw(params, *args, **kwargs):
        charge(params)
        fused_adamw(params, *args, **kwargs)

    return (Algorithm, "update", update), (torch, "_fused_adamw_", adamw)


@contextlib.contextmanager
def clock(rates, arithmetic=True):
    """Runs the virtual clock. Without `arithmetic` products give zeros, which saves real time and no virtual time."""
    timer = Clock()
    card = state()
    for name in ("flops", "bus_bytes_per_second", "launch_seconds", "memory_bytes_per_second"):
        setattr(card, name, getattr(rates, name))
    patches = [
        *_host_updates(timer, rates),
        (ThreadPoolExecutor, "submit", _timed_submit(ThreadPoolExecutor.submit)),
        (kernels.settings, "arithmetic", arithmetic),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        stack.callback(setattr, card, "timed", card.timed)
        card.timed = True
        library().emulator_drain()
        yield timer
