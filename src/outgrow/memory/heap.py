"""Reuse of the memory of PyTorch's own CPU tensors.

glibc either maps a large tensor afresh, at a fault for every page, or leaves holes in its heap that it seldom fills.
While a token from `reuse_tensor_memory` lives, large tensors come from an arena instead.
"""

from __future__ import annotations

import os
import threading
import weakref

from outgrow import system
from outgrow.errors import InputError
from outgrow.kernels.heap import Arena, install_arena

# Pages that stay unused for one to two such periods go back to the system.
_AGE_SECONDS = 5.0
# Unused pages beyond this share of the available memory go back at once.
_IDLE_SHARE = 0.25


class _Token:
    def __init__(self, arena: Arena) -> None:
        self.arena, self.pid = arena, os.getpid()
        # A bare lock, because an Event cannot safely be set by a finalizer that interrupts its own waiter.
        alive = threading.Lock()
        alive.acquire()
        arena.open(int(_IDLE_SHARE * system.available_bytes()))
        weakref.finalize(self, _close, arena, alive, self.pid).atexit = False
        threading.Thread(target=_age, args=(arena, alive), name="outgrow-heap", daemon=True).start()


def _age(arena: Arena, alive: threading.Lock) -> None:
    while not alive.acquire(timeout=_AGE_SECONDS):
        arena.age()


def _close(arena: Arena, alive: threading.Lock, pid: int) -> None:
    if pid == os.getpid():  # a fork has closed the child's arena already
        alive.release()
        arena.close()


_tokens: weakref.WeakValueDictionary[int, _Token] = weakref.WeakValueDictionary()  # by process
_lock = threading.Lock()


def reuse_tensor_memory() -> object | None:
    """Reuses tensor memory, in the whole process, until the returned token dies. None where that cannot be done."""
    choice = os.environ.get("OUTGROW_HEAP") or "arena"
    if choice not in ("arena", "system"):
        raise InputError(f"OUTGROW_HEAP={choice!r} is not known. Unset it, or choose 'arena' or 'system'.")
    with _lock:
        if choice == "system" or not system.LINUX or (arena := install_arena()) is None:
            return None
        token = _tokens[os.getpid()] = _tokens.get(os.getpid()) or _Token(arena)
        return token


def release_idle_tensor_memory(nbytes: int) -> None:
    """Hands back `nbytes` that are kept for reuse, or as many as there are. Cheap, and cheap to take again."""
    if nbytes > 0 and (token := _tokens.get(os.getpid())):
        token.arena.release(nbytes)


def trim_heap() -> None:
    """Hands every free page of the arena and of the C allocator back to the system."""
    if token := _tokens.get(os.getpid()):
        token.arena.trim()
    system.trim_heap()
