"""An update's table, kept to run again with other gradients (see `csrc/optim/replay.cpp`)."""

import ctypes
from array import array
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from outgrow.kernels.library import library
from outgrow.kernels.table import Table
from outgrow.kernels.update import GRAD_COLUMN


class Recording:
    """It holds addresses only: before each use the caller checks that the arrays and the fp32 `counters` are there."""

    def __init__(self, table: Table, counters: Sequence[Tensor]) -> None:
        core = library()
        assert core is not None
        pointer = ctypes.c_void_p
        self._admit = ctypes.PYFUNCTYPE(ctypes.c_bool, pointer, pointer)(("og_replay_admit", core))
        self._count = ctypes.PYFUNCTYPE(None, pointer)(("og_replay_count", core))
        sizes, starts = table.array_bytes(), table.rows[:, GRAD_COLUMN + 1 :]
        used = starts != 0
        self.table = table
        self._arrays = (
            table.rows[:, GRAD_COLUMN],
            sizes[:, 0].copy(),
            np.sort(starts[used]),
            np.sort((starts + sizes[:, 1:])[used]),
            np.array([counter.data_ptr() for counter in counters], np.int64),
            np.array([counter.item() for counter in counters], np.float32),
        )
        self._fields = array(
            "q", [*table.rows.shape, used.sum(), len(counters), *(a.ctypes.data for a in self._arrays)]
        )

    def admit(self, grads: "array[int]") -> bool:
        """Takes an address for each row, unless a gradient meets a written array or somebody has set a counter."""
        return len(grads) == len(self.table.rows) and self._admit(_start(self._fields), _start(grads))

    def count(self) -> None:
        """Advances every counter by one."""
        self._count(_start(self._fields))


def _start(numbers: "array[int]") -> int:
    return numbers.buffer_info()[0]
