"""The address, length and dtype of each of many tensors, in one native call."""

import ctypes
import functools
from array import array
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import numpy.typing as npt
from torch import Tensor

from outgrow.kernels.library import library, torch_function
from outgrow.kernels.table import PLAIN

# Shim in csrc/core/describe.cpp.
_GETTERS = "get_layout get_device_type get_dtype get_numel is_contiguous get_data_ptr layout_strided device_type_cpu"
_IMPLEMENTATION = attrgetter("_cdata")


def describe(tensors: Sequence[Tensor]) -> npt.NDArray[np.int64] | None:
    """A row of (address, numel, PyTorch's dtype code) for each; None unless all are plain, contiguous, on the CPU."""
    core, shim = library(), _shim()
    if core is None or shim is None or not PLAIN.issuperset(map(type, tensors)):
        return None
    pointers, rows = array("Q", [*map(_IMPLEMENTATION, tensors)]), array("q", bytes(24 * len(tensors)))
    if not _function(core)(shim, pointers.buffer_info()[0], len(tensors), rows.buffer_info()[0]):
        return None
    return np.frombuffer(rows, np.int64).reshape(-1, 3)


@functools.cache
def _shim() -> ctypes.Array[ctypes.c_void_p] | None:
    getters = [torch_function(f"aoti_torch_{name}") for name in _GETTERS.split()]
    return (ctypes.c_void_p * len(getters))(*getters) if all(getters) else None


@functools.cache
def _function(core: ctypes.CDLL) -> Any:
    # It keeps the GIL, so that no other thread changes a tensor while it is read.
    signature = ctypes.PYFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
    return signature(("og_describe", core))
