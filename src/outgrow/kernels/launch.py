"""Hands strided tensors to C++, as one record of their addresses followed by sizes and strides."""

import ctypes
import struct
from collections.abc import Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from outgrow.kernels.library import OPERATORS, isa, kernel
from outgrow.kernels.table import PLAIN

SCRATCH_BYTES_PER_THREAD = 2 << 20  # og::kScratchBytes: taken at a thread's first product, and kept
dry_run = ContextVar("dry_run", default=False)
"""Set while a model runs only for its shapes: callers allocate as ever, and no kernel touches the memory."""


def is_addressable(tensor: Tensor) -> bool:
    """Whether C++ finds the tensor's values at its address and strides. An empty tensor has none."""
    if type(tensor) not in PLAIN or not tensor.is_cpu:
        return False
    try:
        # A storage that was emptied leaves only the tensor's offset as its address.
        has_memory = tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize
    except RuntimeError:  # sparse and opaque layouts
        return False
    return has_memory and tensor.numel() > 0 and not tensor.is_neg() and not tensor.is_nested


def runs_natively(*tensors: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """Whether there are kernels, and all tensors are addressable and of `dtype`."""
    return all(tensor.dtype is dtype and is_addressable(tensor) for tensor in tensors) and isa() != OPERATORS


def launch(
    name: str,
    written: Sequence[Tensor | None],
    read: Sequence[Tensor | None],
    sizes: Sequence[int],
    values: Sequence[float] = (),
) -> None:
    """Runs a kernel on tensors that the caller has checked, unseen by autograd. None becomes a null pointer."""
    if dry_run.get():
        return
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (*written, *read)]
    record = struct.pack(f"{len(addresses)}Q{len(sizes)}q", *addresses, *sizes)
    function = kernel(name, ctypes.c_int32, ctypes.c_char_p, ctypes.c_int64, ctypes.c_char_p)
    if not function(record, 1, struct.pack(f"{len(values)}d", *values)):
        raise MemoryError(f"{name}: the system refused {SCRATCH_BYTES_PER_THREAD >> 20} MiB of scratch memory.")
