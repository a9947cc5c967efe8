"""Weights in 4 or 8 bits. A value is what its code stands for, times the scale of its block, rounded once.

- NF4: codes of 4 bits, the high half of a byte first, and fp32 scales.
- MXFP4: codes of 4 bits (E2M1), the low half first. A scale is one byte `e`, for `2 ** (e - 127)`.
- FP8: codes of 8 bits (E4M3), and fp32 scales.
- INT8: codes of 8 bits from -127 to 127, and fp32 scales. `kernels/int8.py` multiplies by them without decoding.

Each function has a native kernel, and a twin in PyTorch operators that gives the same bits on any device.
"""

import functools
from enum import IntEnum

import torch
from torch import Tensor

from outgrow.kernels.launch import launch, runs_natively
from outgrow.kernels.table import FORMATS

VECTOR = 16
"""The kernels take blocks that are a multiple of this many values."""
_TWIN_NUMEL = {"cpu": 1 << 18}  # the twin's temporaries take 6 bytes a value, outside the store
_ACCELERATOR_TWIN_NUMEL = 1 << 21

# Quantiles of a normal distribution, as the QLoRA paper defines them (arXiv:2305.14314, appendix E).
NF4_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_E2M1_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1_LEVELS = (*_E2M1_SIZES, *(-size for size in _E2M1_SIZES))


class Scheme(IntEnum):
    """`Scheme` of `csrc/codecs/codecs.isa.cpp`."""

    NF4 = 0
    MXFP4 = 1
    FP8 = 2
    INT8 = 3

    @property
    def values_per_byte(self) -> int:
        return 1 if self in (Scheme.FP8, Scheme.INT8) else 2

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.uint8 if self is Scheme.MXFP4 else torch.float32


def decode(scheme: Scheme, codes: Tensor, scales: Tensor, values: Tensor) -> None:
    """Fills the contiguous matrix `values`. Each row of `codes` and of `scales` is contiguous, and has equal blocks."""
    rows, width = values.shape
    blocks = scales.shape[1]
    matching = codes.shape == (rows, width / scheme.values_per_byte) and len(scales) == rows and not width % blocks
    contiguous = values.is_contiguous() and codes[:1].is_contiguous() and scales[:1].is_contiguous()
    if not (matching and contiguous and codes.dtype == torch.uint8 and scales.dtype == scheme.scale_dtype):
        raise ValueError(f"decode(): {codes.shape} and {scales.shape} are not {scheme.name} for {values.shape}.")
    block = width // blocks
    addressable = all(runs_natively(tensor, dtype=tensor.dtype) for tensor in (codes, scales, values))
    if addressable and values.dtype in FORMATS and not block % VECTOR:
        sizes = [scheme, FORMATS[values.dtype], rows, blocks, block, codes.stride(0)]
        sizes.append(scales.stride(0) * scales.itemsize)
        launch("decode_blocks", [values], [codes, scales, _levels(scheme)], sizes)
        return
    step = max(1, _TWIN_NUMEL.get(values.device.type, _ACCELERATOR_TWIN_NUMEL) // width)
    for some_codes, some_scales, out in zip(codes.split(step), scales.split(step), values.split(step), strict=True):
        levels = _levels_by_byte(scheme, out.device).index_select(0, some_codes.flatten().int())
        if scheme is Scheme.MXFP4:
            some_scales = (some_scales.int() << 23).clamp_(min=1 << 22).view(torch.float32)
        out.copy_(levels.view(-1, blocks, block).mul_(some_scales[:, :, None]).view(out.shape))


def encode_nf4(values: Tensor, factors: Tensor) -> Tensor:
    """The codes nearest to each row of `values` times its factor. Both are fp32, and rows have an even length."""
    blocks, block = values.shape
    levels = _levels(Scheme.NF4)
    edges = (levels[:-1] + levels[1:]) / 2
    values = values.contiguous()
    factors = factors.reshape(blocks).contiguous()
    if runs_natively(values, factors) and not block % VECTOR:
        codes = torch.empty((blocks, block // 2), dtype=torch.uint8, device="cpu")
        launch("encode_nf4", [codes], [values, factors, edges], [blocks, block])
        return codes
    nearest = torch.bucketize(values * factors[:, None], edges.to(values.device), out_int32=True)
    return (nearest[:, ::2] << 4 | nearest[:, 1::2]).to(torch.uint8)


def _levels(scheme: Scheme) -> Tensor:
    return torch.tensor(NF4_LEVELS if scheme is Scheme.NF4 else _E2M1_LEVELS, dtype=torch.float32, device="cpu")


@functools.cache
def _levels_by_byte(scheme: Scheme, device: torch.device) -> Tensor:
    """For each byte, what the one or two codes in it stand for."""
    every_byte = torch.arange(256, device="cpu")
    if scheme is Scheme.FP8:
        return every_byte.to(torch.uint8).view(torch.float8_e4m3fn).float().to(device)
    if scheme is Scheme.INT8:
        return every_byte.to(torch.uint8).view(torch.int8).float().to(device)
    halves = [every_byte >> 4, every_byte & 15]
    if scheme is Scheme.MXFP4:
        halves.reverse()
    return _levels(scheme)[torch.stack(halves, 1)].to(device)
