"""Updates a list of pieces: all that C++ can address in one native call, the rest one by one."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from outgrow.errors import InputError
from outgrow.kernels.library import library
from outgrow.kernels.masters import COUNTER_MASK, MasterKind, check_master, master_kind
from outgrow.kernels.overlap import check_overlap
from outgrow.kernels.quantize import QUANT_BLOCK, block_count
from outgrow.kernels.rules import (
    MOMENTS,
    Hyperparameters,
    Piece,
    memory_order,
    scale_name,
    state_names,
    update_by_operators,
)
from outgrow.kernels.table import FORMATS, PLAIN, UNUSED, Slot, Table, address

MAX_MOMENTS = 3


def update(pieces: Iterable[Piece], grad_multiplier: float = 1.0, *, follow_edits: bool = False) -> None:
    """One optimizer step, in place. Gradients are multiplied as they are read, and never written.

    Every piece is checked before any is written. Pieces that share memory are updated in turn, as `torch.optim` does.
    With `follow_edits`, an element that differs from its rounded fp32 master was written since, and replaces it.
    """
    batch = _Batch(grad_multiplier, follow_edits)
    others = [piece for piece in pieces if not batch.add(piece)]
    if not others and batch.run():
        return
    with torch.no_grad():
        others = [piece for piece in map(_checked, others) if piece.param.numel() and not batch.add(piece)]
        if batch.pieces and not batch.run():
            others = [*map(_checked, batch.pieces), *others]
        for piece in others:
            if not _update_through_copies(piece, grad_multiplier, follow_edits):
                update_by_operators(piece, grad_multiplier, follow_edits)


def row_form(settings: Hyperparameters, param: torch.dtype, kind: MasterKind, grad: torch.dtype) -> int:
    """The fields of Row in csrc/optim/update.isa.cpp, from the lowest byte up, without the coefficients' index."""
    return FORMATS[param] | kind << 8 | FORMATS[grad] << 16 | settings.rule << 24 | (settings.state_bits == 8) << 28


class _Variant(NamedTuple):
    """What the rows of pieces with the same settings, step and dtypes have in common."""

    form: int
    moments: tuple[str, ...]
    moment_dtype: torch.dtype
    scales: tuple[str, ...]
    unused_moments: tuple[int, ...]
    unused_scales: tuple[int, ...]


class _Batch:
    """The table of `og_update`. `add` runs once for each tensor in every step, so it is written for speed."""

    def __init__(self, grad_multiplier: float, follow_edits: bool) -> None:
        self.pieces: list[Piece] = []
        self._grad_multiplier, self._follow_edits = grad_multiplier, follow_edits
        self._native = library() is not None
        self._variants: dict[tuple[object, ...], _Variant | None] = {}
        self._slots: list[list[Slot]] = []
        self._cells: list[int] = []
        self._written: list[Tensor] = []
        self._coefficients: list[float] = []

    def add(self, piece: Piece) -> bool:
        """Takes the piece, if C++ can address all of it."""
        param, grad, master, state, step, settings, noise = piece
        dtype, grad_dtype, numel = param.dtype, grad.dtype, param.numel()
        key = (id(settings), step, dtype, grad_dtype, None if master is None else master.dtype, noise is None)
        try:
            variant = self._variants[key]
        except KeyError:
            variant = self._variants[key] = self._new_variant(piece)
        if variant is None:
            return False
        form, moments, moment_dtype, scales, unused_moments, unused_scales = variant
        written = [param]
        row = [numel, form, address(grad, grad_dtype, numel), address(param, dtype, numel), 0]
        unused = 1 + len(unused_moments) + len(unused_scales)
        if master is not None:
            row[4] = address(master, master.dtype, numel)
            written.append(master)
            unused -= 1
        for name in moments:
            written.append(state[name])
            row.append(address(state[name], moment_dtype, numel))
        row += unused_moments
        for name in scales:
            written.append(state[name])
            row.append(address(state[name], torch.float32, block_count(numel)))
        row += unused_scales
        if row[2:].count(0) != unused:
            return False
        if noise is not None:
            row[4] = noise & COUNTER_MASK
        self._cells += row
        self._written += written
        self.pieces.append(piece)
        return True

    def run(self) -> bool:
        """Updates the pieces, unless there are none or two of their arrays overlap."""
        if not self.pieces:
            return False
        table = Table(self._cells, self._slots)
        if not table.is_disjoint():
            return False
        table.run("update", self._coefficients)
        torch.autograd.graph.increment_version(self._written)
        return True

    def _new_variant(self, piece: Piece) -> _Variant | None:
        param, grad, master, _, step, settings, noise = piece
        kind = master_kind(param.dtype, None if master is None else master.dtype, self._follow_edits)
        if noise is not None:
            kind = MasterKind.STOCHASTIC if param.dtype is torch.bfloat16 and master is None else None
        if not self._native or kind is None or grad.dtype not in FORMATS:
            return None
        moments, quantized = MOMENTS[settings.rule], settings.state_bits == 8
        moment_dtype = torch.uint8 if quantized else torch.float32
        scales = tuple(map(scale_name, moments)) if quantized else ()
        form = row_form(settings, param.dtype, kind, grad.dtype) | len(self._slots) << 32
        unused_moments, unused_scales = MAX_MOMENTS - len(moments), MAX_MOMENTS - len(scales)
        self._slots.append(
            [(grad.itemsize, 1), (param.itemsize, 1), UNUSED if master is None else (master.itemsize, 1)]
            + [(moment_dtype.itemsize, 1)] * len(moments)
            + [UNUSED] * unused_moments
            + [(4, QUANT_BLOCK)] * len(scales)
            + [UNUSED] * unused_scales
        )
        self._coefficients += settings.coefficients(step, self._grad_multiplier)
        return _Variant(form, moments, moment_dtype, scales, (0,) * unused_moments, (0,) * unused_scales)


def _written(piece: Piece) -> dict[str, Tensor]:
    tensors = {"the parameter": piece.param, **{name: piece.state[name] for name in state_names(piece.settings)}}
    return tensors if piece.master is None else {**tensors, "its master": piece.master}


def _mapped(piece: Piece, function: Callable[[Tensor], Tensor]) -> Piece:
    return piece._replace(
        param=function(piece.param),
        grad=function(piece.grad),
        master=None if piece.master is None else function(piece.master),
        state={name: function(piece.state[name]) for name in state_names(piece.settings)},
    )


def _checked(piece: Piece) -> Piece:
    """Refuses a piece that makes no sense. Returns it as real numbers, in memory order where order does not matter."""
    call = f"Update of a parameter of shape {tuple(piece.param.shape)}"
    if piece.noise is not None and (piece.param.dtype is not torch.bfloat16 or piece.master is not None):
        raise InputError(f"{call}: stochastic rounding is for a bfloat16 parameter without a master. Pass no noise.")
    if piece.grad.layout is not torch.strided:
        piece = piece._replace(grad=piece.grad.to_dense())
    if piece.param.is_complex():
        piece = _mapped(piece._replace(grad=piece.grad.resolve_conj()), as_real)
    param, quantized = piece.param, piece.settings.state_bits == 8
    moments, written = MOMENTS[piece.settings.rule], _written(piece)
    tensors = {**written, "its gradient": piece.grad}
    for name, tensor in tensors.items():
        is_scale = name in map(scale_name, moments)
        numel = block_count(param.numel()) if is_scale else param.numel()
        if tensor.numel() != numel:
            raise InputError(f"{call}: {name} has {tensor.numel()} elements. It needs {numel}.")
        if tensor.device != param.device:
            raise InputError(f"{call}: {name} is on {tensor.device}. Move it to the parameter's {param.device}.")
        if tensor.layout is not torch.strided:
            raise InputError(f"{call}: {name} has layout {tensor.layout}. Pass a dense tensor.")
        needed = torch.float32 if is_scale else torch.uint8 if quantized and name in moments else None
        if name == "its master":
            check_master(call, param, tensor)
        elif tensor.dtype is not needed if needed else not tensor.is_floating_point():
            raise InputError(f"{call}: {name} is {tensor.dtype}. It must be {needed or 'floating point'}.")
    check_overlap(call, written, {"its gradient": piece.grad})
    if quantized or not all(type(tensor) in PLAIN and tensor.shape == param.shape for tensor in tensors.values()):
        return piece
    order = memory_order(param)
    return _mapped(piece, lambda tensor: tensor.permute(order))


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _update_through_copies(piece: Piece, grad_multiplier: float, follow_edits: bool) -> bool:
    """Runs C++ on contiguous copies of strided tensors, so that strides do not change the result."""
    targets = _written(piece)
    if library() is None or not all(type(t) in PLAIN and t.is_cpu for t in (piece.grad, *targets.values())):
        return False
    dense = _mapped(piece, lambda tensor: tensor.resolve_neg().contiguous())
    batch = _Batch(grad_multiplier, follow_edits)
    if not (batch.add(dense) and batch.run()):
        return False
    for target, result in zip(targets.values(), _written(dense).values(), strict=True):
        if result is not target:
            target.copy_(result)
    return True
