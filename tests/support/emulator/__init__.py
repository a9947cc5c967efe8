"""An emulated `cuda` device for a PyTorch that was built without CUDA, on Linux.

Tensors on it are CUDA tensors to PyTorch: mixing devices raises, CUDA's autocast applies, and backward runs on
autograd's device thread. It is as unforgiving as a GPU may be:

- Its memory has a hard capacity, and holds NaNs until it is written.
- Two streams that touch the same bytes with no event between them raise, as does memory that is reused under a copy.
- A download to pinned memory holds NaNs until the host has waited for it, and an upload's source may not change before.

It shows nothing of NCCL, cuDNN, fragmentation or the rounding of real kernels. It overwrites PyTorch's private state
for the rest of the process, so it belongs in tests alone.
"""

import contextlib
import functools
import sys
import traceback
from collections import Counter
from types import SimpleNamespace

import torch

from tests.support.emulator import kernels, runtime
from tests.support.emulator.library import OnOperator, OnWait, library, state
from tests.support.emulator.timing import Rates, clock, now

__all__ = ["Rates", "card", "census", "clock", "install", "is_installed", "is_possible", "now"]

_CAPACITY_BYTES = 8 << 30
_HASTE = 0.02
_ROUNDING = 512  # as in PyTorch's allocator


def is_possible():
    return sys.platform == "linux" and not torch.backends.cuda.is_built()


def is_installed():
    return torch.cuda.Stream is runtime.Stream


@functools.cache
def install():
    """Call it before the process's first backward pass, at which autograd counts the devices."""
    if not is_possible():
        raise RuntimeError("The emulated GPU needs Linux, and a PyTorch that was built without CUDA.")
    kernels.register()
    library().emulator_install()
    gpu = state()
    gpu.capacity = gpu.allowed = _CAPACITY_BYTES
    gpu.haste = _HASTE
    gpu.rounding = _ROUNDING
    runtime.install()


@contextlib.contextmanager
def card(capacity=_CAPACITY_BYTES, haste=_HASTE, rounding=_ROUNDING):
    """Gives the device's live `State`, with fresh counts, and asserts at the end that no wait was missing.

    Tensors from before are no longer counted. `haste` is the chance that a query finds unawaited work to have
    ended, while no clock runs.
    """
    install()
    gpu = state()
    library().emulator_drain()
    library().emulator_start_afresh()
    take_faults()
    before = gpu.capacity, gpu.haste, gpu.rounding
    gpu.capacity = gpu.allowed = capacity
    gpu.haste = haste
    gpu.rounding = rounding
    for count in ("operators", "waits", "uploaded_bytes", "downloaded_bytes", "pageable_bytes", "statistics_calls"):
        setattr(gpu, count, 0)
    try:
        yield gpu
    finally:
        library().emulator_drain()
        gpu.capacity, gpu.haste, gpu.rounding = before
        gpu.allowed = gpu.capacity
    faults = take_faults()
    assert not faults, "\n".join(faults)


def take_faults():
    """What has gone wrong since the last call, including whatever was raised and caught."""
    return library().emulator_take_faults().decode().splitlines()


@contextlib.contextmanager
def census():
    """Counts `operators` by name, and the host's `waits` by the line of outgrow that caused them."""
    counts = SimpleNamespace(operators=Counter(), waits=Counter())

    def note_operator(name):
        counts.operators[name.decode().removeprefix("aten::")] += 1

    def note_wait():
        places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
        ours = (f"{file.partition('/src/outgrow/')[2]}:{line}" for file, line in places if "/src/outgrow/" in file)
        counts.waits[next(ours, "outside outgrow")] += 1

    gpu = state()
    callbacks = OnOperator(note_operator), OnWait(note_wait)
    gpu.on_operator, gpu.on_wait = callbacks
    try:
        yield counts
    finally:
        gpu.on_operator, gpu.on_wait = OnOperator(), OnWait()
