"""Moments in 8 bits, in PyTorch operators; `csrc/optim/quantize.h` gives the same bits.

Each block of `QUANT_BLOCK` values has an fp32 scale, its largest magnitude. A code counts levels below the scale, eight
to each power of two, measured on the float's own bits: 16 powers of two for a signed moment, 32 for an unsigned one.
Code 0 is zero. An unsigned moment divides the update, so it never rounds to zero unless it is zero.

A second moment moves by about 0.1% a step and a level is 6 to 12%, so rounding to nearest would freeze it. Rounding is
dithered instead, by a sequence that depends only on the step and the place in the block. That is right on average, to a
fraction of a level, and the same however a parameter is cut.
"""

from typing import Final, Protocol

import torch
from torch import Tensor

QUANT_BLOCK: Final = 256
_LEVEL_SHIFT = 20
_LANE_STRIDE = 0xC13FA9A9
_MOMENT_STRIDE = 0x5BD1E995
_STEP_STRIDE = 0x9E3779B9  # the golden ratio, whose multiples fill the unit interval most evenly
_INFINITY = 0x7F800000


def block_count(numel: int) -> int:
    return -(-numel // QUANT_BLOCK)


def dither_seed(step: int) -> int:
    return step * _STEP_STRIDE & 0xFFFFFFFF


class Blocks(Protocol):
    """Which block each of a flat run of values belongs to."""

    def spread(self, per_block: Tensor) -> Tensor:
        """For each value, its block's entry."""

    def by_place(self, per_place: Tensor) -> Tensor:
        """For each value, the entry for its place in its block."""

    def largest(self, sizes: Tensor) -> Tensor:
        """For each block, the largest of its values' `sizes`."""


class Consecutive:
    """`numel` values in a row, the first at the start of a block."""

    def __init__(self, numel: int) -> None:
        self.numel = numel

    def spread(self, per_block: Tensor) -> Tensor:
        return per_block[:, None].expand(-1, QUANT_BLOCK).reshape(-1)[: self.numel]

    def by_place(self, per_place: Tensor) -> Tensor:
        return per_place.repeat(block_count(self.numel))[: self.numel]

    def largest(self, sizes: Tensor) -> Tensor:
        return torch.nn.functional.pad(sizes, (0, -self.numel % QUANT_BLOCK)).view(-1, QUANT_BLOCK).amax(1)


def decode(codes: Tensor, scales: Tensor, signed: bool, blocks: Blocks) -> Tensor:
    """The flat fp32 values that `codes` stand for."""
    levels = 127 if signed else 255
    code = codes.reshape(-1).int()
    level = code & levels
    bits = (blocks.spread(scales.view(torch.int32)) - ((levels - level) << _LEVEL_SHIFT)).clamp_(min=0)
    bits.masked_fill_(level == 0, 0)
    return (bits | (code >> 7 << 31) if signed else bits).view(torch.float32)


def dither(seed: int, moment: int, blocks: Blocks, device: torch.device) -> Tensor:
    """What `encode` adds before it rounds down, for an optimizer's first, second or third `moment`."""
    phase = torch.arange(QUANT_BLOCK, device=device) * _LANE_STRIDE + seed + moment * _MOMENT_STRIDE
    return blocks.by_place(((phase & 0xFFFFFFFF) >> (32 - _LEVEL_SHIFT)).int())


def encode(
    values: Tensor, codes: Tensor, scales: Tensor, signed: bool, blocks: Blocks, offsets: Tensor | None = None
) -> None:
    """Writes `codes` and `scales`. Without the `offsets` of `dither` it rounds to nearest, which undoes `decode`."""
    levels = 127 if signed else 255
    bits = values.reshape(-1).float().contiguous().view(torch.int32)
    sizes = bits & 0x7FFFFFFF
    tops = blocks.largest(sizes.masked_fill(sizes >= _INFINITY, 0))  # one NaN must not take its block along
    top = blocks.spread(tops)
    sizes = torch.minimum(sizes, top)
    below = (top - sizes + (1 << (_LEVEL_SHIFT - 1) if offsets is None else offsets)) >> _LEVEL_SHIFT
    code = (levels - below).clamp_(min=0 if signed else 1).masked_fill_(sizes == 0, 0)
    codes.copy_((code | ((bits >> 24) & 0x80) if signed else code).view(codes.shape))
    scales.copy_(tops.view(torch.float32))
