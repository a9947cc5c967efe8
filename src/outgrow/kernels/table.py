"""Hands lists of tensors to C++ as a table of addresses (see `csrc/core/table.h`)."""

import ctypes
import functools
from array import array
from collections.abc import Sequence
from typing import Final

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from outgrow.kernels.library import kernel

FORMATS: Final = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
# A subclass may keep its data anywhere, or nowhere.
PLAIN: Final = frozenset({Tensor, torch.nn.Parameter})

Slot = tuple[int, int]
"""The size of one of a row's arrays: so many bytes for every so many of the row's elements."""
UNUSED: Final[Slot] = (0, 1)


def address(tensor: Tensor, dtype: torch.dtype, numel: int) -> int:
    """Where `tensor` starts, if C++ can take it for an array of `numel` values of `dtype`; else 0."""
    if (
        type(tensor) in PLAIN
        and tensor.dtype is dtype
        and tensor.is_cpu
        and tensor.numel() == numel
        and not tensor.is_neg()
    ):
        try:
            return tensor.data_ptr() if tensor.is_contiguous() else 0
        except RuntimeError:  # sparse and opaque layouts
            pass
    return 0


class Table:
    """Rows of (numel, form, addresses...). A form's upper 32 bits index `variants`, the sizes of that row's arrays.

    It holds addresses only: the caller keeps the tensors alive.
    """

    def __init__(self, cells: list[int] | bytes, variants: Sequence[Sequence[Slot]]) -> None:
        # Asking NumPy for an address takes longer than a small kernel runs.
        self._cells, self._width, self.variants = array("q", cells), 2 + len(variants[0]), variants

    @functools.cached_property
    def rows(self) -> npt.NDArray[np.int64]:
        return np.frombuffer(self._cells, np.int64).reshape(-1, self._width)

    def array_bytes(self) -> npt.NDArray[np.int64]:
        slots = np.array(self.variants, np.int64)
        slots = slots[self.rows[:, 1] >> 32] if len(slots) > 1 else slots
        return -(-self.rows[:, :1] // slots[..., 1]) * slots[..., 0]

    def is_disjoint(self) -> bool:
        sizes = self.array_bytes()
        starts = self.rows[:, 2:] * (sizes > 0)  # an unused cell may hold a number that is no address
        ends = starts + sizes
        return bool((np.sort(starts, axis=None)[1:] >= np.sort(ends, axis=None)[:-1]).all())

    def run(self, name: str, values: Sequence[float]) -> list[float]:
        """Runs a kernel over the rows. It reads its numbers from `values` and returns them with its results."""
        numbers = array("d", values)
        function = kernel(name, None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
        function(self._cells.buffer_info()[0], len(self._cells) // self._width, numbers.buffer_info()[0])
        return numbers.tolist()
