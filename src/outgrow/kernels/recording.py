"""An update's table, built for all tensors at once and kept to run again (see `csrc/optim/replay.cpp`).

`update.py` fills the same table row by row, and takes any tensor. This takes only what `describe` can, and is quick.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from outgrow.kernels.library import library
from outgrow.kernels.masters import master_dtype, master_kind
from outgrow.kernels.quantize import QUANT_BLOCK
from outgrow.kernels.rules import MOMENTS, Hyperparameters
from outgrow.kernels.table import FORMATS, UNUSED, Table
from outgrow.kernels.update import MAX_MOMENTS, row_form

Integers = npt.NDArray[np.int64]

# The columns of a description, and the numbers that PyTorch's C interface has for the dtypes.
_ADDRESS, _NUMEL, _DTYPE = range(3)
_CODES = {torch.uint8: 0, torch.int16: 2, torch.float16: 5, torch.float32: 6, torch.bfloat16: 15}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
# The columns of the table.
_FORM, _GRAD, _PARAM, _MASTER, _MOMENTS = range(1, 6)
_SCALES = _MOMENTS + MAX_MOMENTS
_WIDTH = _SCALES + MAX_MOMENTS


class DescribedGroup(NamedTuple):
    """The tensors of a parameter group, as rows of `describe`."""

    settings: Hyperparameters
    grads: Integers
    params: Integers
    has_master: npt.NDArray[np.bool_]
    masters: Integers
    state: list[Integers]
    """In the order of `state_names`."""
    steps: Integers


class _SizedTable(Table):
    """A table that is told the length of each array, under its address in `nbytes`."""

    def __init__(self, cells: Integers, nbytes: Integers) -> None:
        super().__init__(cells.tobytes(), [[UNUSED] * (_WIDTH - _GRAD)])
        self._nbytes = nbytes

    def array_bytes(self) -> Integers:
        return self._nbytes[:, _GRAD:]


class Recording:
    """It holds addresses only: before each use the caller checks that the arrays and the counters are there."""

    @classmethod
    def of(
        cls, groups: Sequence[DescribedGroup], counters: Integers, counts: npt.NDArray[np.float32], follow_edits: bool
    ) -> Recording | None:
        """None if a tensor has the wrong length or dtype, or two overlap. `counts` are the values of `counters`."""
        tables = []
        variants: list[tuple[int, int]] = []
        for number, group in enumerate(groups):
            if (table := _table(group, follow_edits)) is None:
                return None
            steps, variant_of_row = np.unique(group.steps, return_inverse=True)
            table[0][:, _FORM] |= (len(variants) + variant_of_row) << 32
            variants += [(number, step) for step in steps.tolist()]
            tables.append(table)
        cells, nbytes = map(np.concatenate, zip(*tables, strict=True))
        used = cells[:, _PARAM:] != 0
        starts = np.sort(cells[:, _PARAM:][used])
        ends = np.sort((cells + nbytes)[:, _PARAM:][used])
        if (starts[1:] < ends[:-1]).any() or not _are(counters, 1, torch.float32):
            return None
        arrays = (nbytes[:, _GRAD].copy(), starts, ends, counters[:, _ADDRESS].copy(), counts)
        return cls(_SizedTable(cells, nbytes), variants, arrays)

    def __init__(
        self, table: Table, variants: list[tuple[int, int]], arrays: Sequence[npt.NDArray[np.generic]]
    ) -> None:
        """`arrays` are those of Recording in replay.cpp, from `grad_bytes` on."""
        core = library()
        assert core is not None
        pointer = ctypes.c_void_p
        self._admit = ctypes.PYFUNCTYPE(ctypes.c_bool, pointer, pointer)(("og_replay_admit", core))
        self._count = ctypes.PYFUNCTYPE(None, pointer)(("og_replay_count", core))
        self._table = table
        self._variants = variants  # the group and the next step behind each set of coefficients
        self._arrays = (table.rows[:, _GRAD], *arrays)
        _, starts, _, counters, _ = arrays
        self._fields = array("q", [*table.rows.shape, len(starts), len(counters)])
        self._fields.extend(each.ctypes.data for each in self._arrays)

    def admit(self, grads: array[int]) -> bool:
        """Takes an address for each row, unless a gradient meets a written array or somebody has set a counter."""
        return len(grads) == len(self._table.rows) and self._admit(_start(self._fields), _start(grads))

    def run(self, settings: Sequence[Hyperparameters], grad_multiplier: float) -> None:
        """Makes a step on the gradients that were admitted, with each group's `settings`, and counts it."""
        numbers: list[float] = []
        for group, step in self._variants:
            numbers += settings[group].coefficients(step, grad_multiplier)
        self._table.run("update", numbers)
        self._variants = [(group, step + 1) for group, step in self._variants]
        self._count(_start(self._fields))


def _table(group: DescribedGroup, follow_edits: bool) -> tuple[Integers, Integers] | None:
    """A group's rows, and under each address the length of its array in bytes."""
    settings = group.settings
    numel = group.params[:, _NUMEL]
    cells = np.zeros((len(numel), _WIDTH), np.int64)
    nbytes = np.zeros_like(cells)
    cells[:, 0] = numel
    cells[:, _PARAM] = group.params[:, _ADDRESS]
    masters = np.zeros_like(group.params)
    masters[group.has_master] = group.masters
    cells[:, _MASTER] = masters[:, _ADDRESS]

    pairs = group.params[:, _DTYPE] << 8 | group.grads[:, _DTYPE]
    for pair in set(pairs.tolist()):
        param = _DTYPES.get(pair >> 8)
        grad = _DTYPES.get(pair & 0xFF)
        if param not in FORMATS or grad not in FORMATS:
            return None
        assert param is not None and grad is not None
        rows = pairs == pair
        master = master_dtype(param)
        masters_fit = _are(masters[rows], numel[rows], master) if master else not group.has_master[rows].any()
        kind = master_kind(param, master, follow_edits)
        if kind is None or not masters_fit or not _are(group.grads[rows], numel[rows], grad):
            return None
        cells[rows, _FORM] = row_form(settings, param, kind, grad)
        itemsizes = [grad.itemsize, param.itemsize, master.itemsize if master else 0]
        nbytes[rows, _GRAD:_MOMENTS] = numel[rows, None] * itemsizes

    count = len(MOMENTS[settings.rule])
    moment_dtype = torch.uint8 if settings.state_bits == 8 else torch.float32
    wanted = [(_MOMENTS + at, numel, moment_dtype) for at in range(count)]
    if settings.state_bits == 8:
        wanted += [(_SCALES + at, -(-numel // QUANT_BLOCK), torch.float32) for at in range(count)]
    for described, (column, length, dtype) in zip(group.state, wanted, strict=True):
        if not _are(described, length, dtype):
            return None
        cells[:, column] = described[:, _ADDRESS]
        nbytes[:, column] = length * dtype.itemsize
    return cells, nbytes


def _are(described: Integers, numel: Integers | int, dtype: torch.dtype) -> bool:
    return bool(((described[:, _NUMEL] == numel) & (described[:, _DTYPE] == _CODES[dtype])).all())


def _start(numbers: array[int]) -> int:
    return numbers.buffer_info()[0]
