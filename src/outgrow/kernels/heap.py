"""The native arena for large CPU tensors, and the check that puts it under PyTorch's allocator."""

from __future__ import annotations

import ctypes
import functools

import torch

from outgrow.kernels.library import library, torch_function

_ALLOC_CPU, _FREE_CPU = "_ZN3c109alloc_cpuEm", "_ZN3c108free_cpuEPv"
_PROBE_BYTES = 77_773


class Arena:
    """The calls of csrc/heap_hooks.cpp. Any thread may make them."""

    def __init__(self, core: ctypes.CDLL) -> None:
        plain, sized = ctypes.CFUNCTYPE(None), ctypes.CFUNCTYPE(None, ctypes.c_size_t)
        self.open, self.close = sized(("og_heap_open", core)), plain(("og_heap_close", core))
        self.release, self.trim = sized(("og_heap_release", core)), plain(("og_heap_trim", core))
        self.age = plain(("og_heap_age", core))
        self.live_bytes = ctypes.CFUNCTYPE(ctypes.c_size_t)(("og_heap_live_bytes", core))


def install_arena() -> Arena | None:
    """None, with the process left as it was, unless a tensor is seen to pass through both hooks. One call at a time."""
    core = library()
    return None if core is None else _install(core)


@functools.cache
def _install(core: ctypes.CDLL) -> Arena | None:
    allocate, free = torch_function(_ALLOC_CPU), torch_function(_FREE_CPU)
    if not (allocate and free and hasattr(core, "og_heap_watch")):
        return None
    _make_and_drop_a_tensor()  # the loader binds a call when it is first made
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(("og_heap_watch", core))(
        allocate, free, _PROBE_BYTES
    )
    try:
        _make_and_drop_a_tensor()
    finally:
        installed = ctypes.CFUNCTYPE(ctypes.c_bool)(("og_heap_install", core))()
    return Arena(core) if installed else None


def _make_and_drop_a_tensor() -> None:
    torch.empty(_PROBE_BYTES, dtype=torch.uint8, device="cpu")
