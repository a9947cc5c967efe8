"""`quantize="nf4"`: the values of a weight as bitsandbytes quantises it on a CPU.

A weight is cut into blocks of 64 values, in row-major order. Each value becomes the nearest of NF4's 16 levels, times
the block's largest magnitude. Those scales are then quantised in turn ("double quantisation"): less their mean, in
blocks of 256, to 8 bits. So the weight is read twice, first for its scales and then for its codes.
"""

from __future__ import annotations

import functools
import math
import weakref

import torch
import torch.nn.functional as F
from torch import Tensor

from outgrow.formats.quantised import QuantisedTensor, covering_blocks, nested_scales, quantised_tensor
from outgrow.formats.tensors import LazyTensor, flattened, in_memory, read_box
from outgrow.kernels.codecs import Scheme, encode_nf4
from outgrow.layout import Box

NF4_BLOCK = 64
_OUTER_BLOCK = 256
_CHUNK_BLOCKS = 1 << 13
_TINY = 1e-38  # stands for the scale of a block of zeros


def to_nf4(source: LazyTensor) -> QuantisedTensor:
    """The source in NF4. Nothing is read until the result is."""
    quantiser = _Quantiser(flattened(source))
    codes = LazyTensor((math.ceil(quantiser.numel / 2),), torch.uint8, quantiser.read_codes)
    scales = LazyTensor((quantiser.blocks,), torch.float32, quantiser.read_scales)
    dtype = torch.float16 if source.dtype == torch.float16 else torch.bfloat16
    return quantised_tensor(Scheme.NF4, source.shape, dtype, codes, scales, NF4_BLOCK)


def quantising_bytes(numel: int) -> int:
    """The memory that quantising a weight takes beside its result: all of its scales, and a few chunks of values."""
    return 6 * numel // NF4_BLOCK + 6 * 4 * min(numel, _CHUNK_BLOCKS * NF4_BLOCK)


# Weights are read one after the other, and the scales of all of them would take a share of the budget.
_latest_scales: weakref.WeakKeyDictionary[_Quantiser, LazyTensor] = weakref.WeakKeyDictionary()


class _Quantiser:
    def __init__(self, flat: LazyTensor) -> None:
        self._flat = flat
        self.numel = flat.shape[0]
        self.blocks = math.ceil(self.numel / NF4_BLOCK)

    def read_codes(self, box: Box, out: Tensor) -> None:
        block_bytes = NF4_BLOCK // 2
        blocks = covering_blocks(box, block_bytes)
        parts = []
        end = blocks.start[0] + blocks.numel
        for first in range(blocks.start[0], end, _CHUNK_BLOCKS):
            values = self._values(first, min(_CHUNK_BLOCKS, end - first))
            largest = _largest(values).clamp(min=_TINY)
            factors = 1 / largest
            if (first + len(values)) * NF4_BLOCK > self.numel:  # a short last block is divided, which rounds otherwise
                values[-1] /= largest[-1]
                factors[-1] = 1
            parts.append(encode_nf4(values, factors).view(-1))
        out.copy_(torch.cat(parts).narrow(0, box.start[0] % block_bytes, box.numel))

    def read_scales(self, box: Box, out: Tensor) -> None:
        if (scales := _latest_scales.get(self)) is None:
            _latest_scales.clear()
            scales = _latest_scales[self] = self._scales()
        scales.read(box, out)

    def _scales(self) -> LazyTensor:
        largest = torch.empty(self.blocks, dtype=torch.float32, device="cpu")
        for at, part in enumerate(largest.split(_CHUNK_BLOCKS)):
            part.copy_(_largest(self._values(at * _CHUNK_BLOCKS, len(part))))
        mean = largest.mean()
        codes = []
        outer = []
        for part in largest.sub_(mean).split(_CHUNK_BLOCKS * 16):
            rows = F.pad(part, (0, -len(part) % _OUTER_BLOCK)).view(-1, _OUTER_BLOCK)
            outer.append(_largest(rows))
            codes.append(_scale_codes(rows * (1 / outer[-1].clamp(min=_TINY))[:, None]).view(-1))
        stored = in_memory(torch.cat(codes)[: self.blocks])
        return nested_scales(stored, _scale_levels(), in_memory(torch.cat(outer)), _OUTER_BLOCK, mean.item())

    def _values(self, first: int, count: int) -> Tensor:
        """Blocks as rows, the last filled up with zeros."""
        numel = min(count * NF4_BLOCK, self.numel - first * NF4_BLOCK)
        values = read_box(self._flat, Box((first * NF4_BLOCK,), (numel,)), torch.float32)
        if numel % NF4_BLOCK:
            values = F.pad(values, (0, -numel % NF4_BLOCK))
        return values.view(count, NF4_BLOCK)


def _largest(rows: Tensor) -> Tensor:
    return rows.abs().amax(dim=1)


def _scale_codes(scaled: Tensor) -> Tensor:
    """The level for each number between -1 and 1. bitsandbytes first rounds it to one of 65,536 equal steps."""
    steps = ((scaled.clamp(-1, 1) + 1) * 0.5 * 65535 + 0.5).floor()
    levels = _scale_levels()
    return torch.bucketize(2 * steps / 65535 - 1, (levels[:-1] + levels[1:]) / 2).to(torch.uint8)


@functools.cache
def _scale_levels() -> Tensor:
    """The 256 levels of Dettmers' dynamic 8-bit type: seven decades, each with twice the levels of the one below."""
    sizes = []
    for decade in range(7):
        edges = torch.linspace(0.1, 1, 2**decade + 1, dtype=torch.float32, device="cpu")
        sizes.append(10 ** (decade - 6) * ((edges[:-1] + edges[1:]) / 2))
    positive = torch.cat(sizes)
    return torch.cat([-positive.flip(0), positive.new_zeros(1), positive, positive.new_ones(1)])
