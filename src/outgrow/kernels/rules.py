"""What an update consists of, and its arithmetic in PyTorch operators, as in `csrc/optim/update.isa.cpp`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum
from typing import Final, NamedTuple, Protocol

import torch
from torch import Tensor

from outgrow.kernels import quantize
from outgrow.kernels.masters import read_weights, write_weights
from outgrow.kernels.quantize import QUANT_BLOCK, Blocks, Consecutive
from outgrow.kernels.table import PLAIN


class Rule(IntEnum):
    SGD = 0
    MOMENTUM = 1
    ADAGRAD = 2
    ADAM = 3
    AMSGRAD = 4


MOMENTS: Final[Mapping[Rule, tuple[str, ...]]] = {
    Rule.SGD: (),
    Rule.MOMENTUM: ("momentum_buffer",),
    Rule.ADAGRAD: ("sum",),
    Rule.ADAM: ("exp_avg", "exp_avg_sq"),
    Rule.AMSGRAD: ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
}
SIGNED: Final = frozenset({"momentum_buffer", "exp_avg"})


def scale_name(moment: str) -> str:
    """Where the state keeps the scales of an 8-bit moment; its codes go under the moment's own name."""
    return f"{moment}_scale"


class Coefficients(NamedTuple):
    """The numbers of one step, in the order that C++ reads them; `_advance` shows what each does."""

    grad_multiplier: float
    l2: float
    shrink: float
    rate: float
    beta1: float = 0.0
    gain1: float = 0.0
    beta2: float = 0.0
    gain2: float = 0.0
    root_correction: float = 1.0
    eps: float = 0.0
    nesterov: float = 0.0
    seed: int = 0


class Hyperparameters(Protocol):
    @property
    def rule(self) -> Rule: ...

    @property
    def state_bits(self) -> int: ...

    def coefficients(self, step: int, grad_multiplier: float) -> Coefficients: ...


class Piece(NamedTuple):
    """A run of one parameter's elements, with everything that updates them. `step` counts from 1.

    With `noise`, a bf16 `param` without a master is rounded stochastically, as `masters.py` describes.
    """

    param: Tensor
    grad: Tensor
    master: Tensor | None
    state: Mapping[str, Tensor]
    step: int
    settings: Hyperparameters
    noise: int | None = None


def state_names(settings: Hyperparameters) -> tuple[str, ...]:
    moments = MOMENTS[settings.rule]
    return moments + tuple(map(scale_name, moments)) if settings.state_bits == 8 else moments


def slice_numel(tensor: Tensor) -> int:
    """Operators work through a large tensor in slices this long, which bounds their temporaries."""
    return 1 << 18 if tensor.is_cpu else 1 << 23


def memory_order(tensor: Tensor) -> list[int]:
    """The permutation that makes a transposed or channels-last tensor contiguous."""
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


@contextmanager
def dequantized(piece: Piece, blocks: Blocks) -> Iterator[dict[str, Tensor]]:
    """The piece's 8-bit moments in fp32, quantised again after the update as the native pass would."""
    arrays = {name: (piece.state[name], piece.state[scale_name(name)]) for name in MOMENTS[piece.settings.rule]}
    moments = {name: quantize.decode(*arrays[name], name in SIGNED, blocks).view(piece.param.shape) for name in arrays}
    yield moments
    for index, (name, values) in enumerate(moments.items()):
        offsets = quantize.dither(quantize.dither_seed(piece.step), index, blocks, values.device)
        quantize.encode(values, *arrays[name], name in SIGNED, blocks, offsets)


def update_by_operators(piece: Piece, grad_multiplier: float, follow_edits: bool) -> None:
    coefficients = piece.settings.coefficients(piece.step, grad_multiplier)
    for part in _slices(piece):
        if piece.settings.state_bits == 8:
            with dequantized(part, Consecutive(part.param.numel())) as moments:
                _advance(part._replace(state=moments), coefficients, follow_edits)
        else:
            _advance(part, coefficients, follow_edits)


def _slices(piece: Piece) -> Iterator[Piece]:
    state = {name: piece.state[name] for name in state_names(piece.settings)}
    tensors = [piece.param, piece.grad, *state.values(), *([] if piece.master is None else [piece.master])]
    if not all(type(tensor) in PLAIN and tensor.is_contiguous() for tensor in tensors):
        yield piece
        return
    length = slice_numel(piece.param)
    for start in range(0, piece.param.numel(), length):
        elements = slice(start, start + length)
        blocks = slice(start // QUANT_BLOCK, (start + length) // QUANT_BLOCK)
        yield piece._replace(
            param=piece.param.view(-1)[elements],
            grad=piece.grad.view(-1)[elements],
            master=None if piece.master is None else piece.master.view(-1)[elements],
            noise=None if piece.noise is None else piece.noise + start,
            state={n: t.view(-1)[elements if n in MOMENTS[piece.settings.rule] else blocks] for n, t in state.items()},
        )


def _advance(piece: Piece, c: Coefficients, follow_edits: bool) -> None:
    rule, shape = piece.settings.rule, piece.param.shape
    weight = read_weights(piece.param, piece.master, follow_edits)
    dtype = torch.float64 if weight.dtype is torch.float64 else torch.float32
    weight = weight.to(dtype)
    grad = piece.grad.reshape(shape).to(dtype) * c.grad_multiplier
    if c.l2 != 0:
        grad = grad + weight * c.l2
    stored = [piece.state[name] for name in MOMENTS[rule]]
    moments = [moment.reshape(shape).to(dtype) for moment in stored]

    if rule is Rule.SGD:
        direction = grad
    elif rule is Rule.ADAGRAD:
        moments[0] = moments[0] + grad * grad
        direction = grad / (moments[0].sqrt() + c.eps)
    elif rule is Rule.MOMENTUM:
        moments[0] = moments[0] * c.beta1 + grad * c.gain1
        direction = grad + moments[0] * c.nesterov if c.nesterov != 0 else moments[0]
    else:
        moments[0] = moments[0] * c.beta1 + grad * c.gain1
        moments[1] = moments[1] * c.beta2 + grad * c.gain2 * grad
        if rule is Rule.AMSGRAD:
            moments[2] = torch.maximum(moments[2], moments[1])
        direction = moments[0] / (moments[-1].sqrt() * c.root_correction + c.eps)

    write_weights(weight * c.shrink - direction * c.rate, piece.param, piece.master, piece.noise)
    for target, moment in zip(stored, moments, strict=True):
        target.copy_(moment.reshape(target.shape))
