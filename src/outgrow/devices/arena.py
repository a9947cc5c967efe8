"""Reuses the memory of PyTorch's own CPU tensors.

glibc either maps a large tensor afresh, at a fault for every page, or leaves holes in its heap that it seldom fills.
While the arena (`csrc/heap/`) is open, large tensors come from it instead. Its hooks under PyTorch's allocator stay
once installed, since a tensor may outlive the arena; while it is closed they pass every request on.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator

import torch

from outgrow import system
from outgrow.errors import InputError
from outgrow.kernels.library import library, torch_function

# Pages that stay unused for one to two such periods go back to the system.
_AGE_SECONDS = 5.0
# While the process computes, a period is so many times as long: a long step leaves most pages unused for most of it.
_BUSY_PERIODS = 24
_BUSY_SHARE = 0.25  # of one core
# Unused pages beyond this share of the available memory go back at once.
_IDLE_SHARE = 0.25
_ALLOC_CPU = "_ZN3c109alloc_cpuEm"
_FREE_CPU = "_ZN3c108free_cpuEPv"
_PROBE_BYTES = 77_773


class Arena:
    """The calls of `csrc/heap/hooks.cpp`. Any thread may make them."""

    def __init__(self, core: ctypes.CDLL) -> None:
        plain = ctypes.CFUNCTYPE(None)
        sized = ctypes.CFUNCTYPE(None, ctypes.c_size_t)
        self.open = sized(("og_heap_open", core))
        self.close = plain(("og_heap_close", core))
        self.release = sized(("og_heap_release", core))
        self.trim = plain(("og_heap_trim", core))
        self.age = plain(("og_heap_age", core))
        self.live_bytes = ctypes.CFUNCTYPE(ctypes.c_size_t)(("og_heap_live_bytes", core))


class _Opening:
    """The time from the first user's start to the last one's end, in which a thread ages the idle pages."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        # A bare lock, because an Event cannot safely be set by a finalizer that interrupts its own waiter.
        self.running = threading.Lock()
        self.running.acquire()
        threading.Thread(target=self._age, name="outgrow-heap", daemon=True).start()

    def _age(self) -> None:
        busy_periods = 0
        while True:
            began = time.process_time()
            if self.running.acquire(timeout=_AGE_SECONDS):
                return
            busy_periods += 1
            if busy_periods >= _BUSY_PERIODS or time.process_time() - began < _BUSY_SHARE * _AGE_SECONDS:
                busy_periods = 0
                self.arena.age()


_lock = threading.RLock()  # reentrant, because a garbage collection may end a use at any moment
_uses: list[_Opening] = []  # the same one, once for each user
if system.LINUX:
    os.register_at_fork(after_in_child=_uses.clear)  # a fork closes the child's arena


@contextlib.contextmanager
def tensor_arena() -> Iterator[Arena | None]:
    """Keeps the arena open, in the whole process. Gives None where there can be none."""
    choice = os.environ.get("OUTGROW_HEAP") or "arena"
    if choice not in ("arena", "system"):
        raise InputError(f"OUTGROW_HEAP={choice!r} is not known. Unset it, or choose 'arena' or 'system'.")
    most_idle_bytes = int(_IDLE_SHARE * system.available_bytes())
    with _lock:
        core = library() if choice == "arena" and system.LINUX else None
        arena = None if core is None else _install_hooks(core)
        if arena is not None:
            opening = _uses[0] if _uses else _Opening(arena)
            _uses.append(opening)
            arena.open(most_idle_bytes)
    is_exiting = sys.is_finalizing  # a use that is never ended ends when this module's globals are gone
    try:
        yield arena
    finally:
        if arena is not None and not is_exiting() and opening in _uses:  # in a forked child it is not there
            with _lock:
                _uses.pop()
                if not _uses:
                    opening.running.release()
                arena.close()


def release_idle(nbytes: int) -> None:
    """Hands back `nbytes` that are kept for reuse, or as many as there are. Cheap, and cheap to take again."""
    if nbytes > 0:
        for opening in _uses[:1]:
            opening.arena.release(nbytes)


def trim_heap() -> None:
    """Hands every free page of the arena and of the C allocator back to the system."""
    for opening in _uses[:1]:
        opening.arena.trim()
    system.trim_heap()


@functools.cache
def _install_hooks(core: ctypes.CDLL) -> Arena | None:
    """Returns None, with the process left as it was, unless a tensor is seen to pass through both hooks."""
    allocate = torch_function(_ALLOC_CPU)
    free = torch_function(_FREE_CPU)
    if not (allocate and free and hasattr(core, "og_heap_watch")):
        return None
    _make_and_drop_a_tensor()  # the loader binds a call when it is first made
    watch = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(("og_heap_watch", core))
    watch(allocate, free, _PROBE_BYTES)
    try:
        _make_and_drop_a_tensor()
    finally:
        installed = ctypes.CFUNCTYPE(ctypes.c_bool)(("og_heap_install", core))()
    return Arena(core) if installed else None


def _make_and_drop_a_tensor() -> None:
    torch.empty(_PROBE_BYTES, dtype=torch.uint8, device="cpu")
