"""Matrix products in 8 bits, with a weight that has one scale for each row.

The other operand, an activation or its gradient, is rounded to 8 bits for each product, every row by itself. Its
outliers are met in one of two ways:

- The native kernel (`csrc/int8/`) gives each block of 32 values its own scale.
- `torch._int_mm`, as on a GPU, allows only one scale a row. So both operands are first rotated by a Hadamard matrix,
  which leaves their product as it is and spreads an outlier over 128 values.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from outgrow import _torch
from outgrow.kernels.launch import launch, runs_natively
from outgrow.kernels.library import has_int8_dot
from outgrow.kernels.overlap import are_apart, check_overlap
from outgrow.kernels.table import FORMATS

BLOCK = 32
"""A weight that is cut at multiples of this many rows gives the kernel's results as if it were whole."""
LARGEST_CODE = 127
_MOST_DEPTH = 16 << 10  # of one call: the kernel's scratch memory holds it, and 32 bits hold its sums
_ROTATED = 128
_FEWEST_ROWS = 32  # CUDA's product takes more than 16 rows, and sides that are multiples of 8
_PART_NUMEL = {"cpu": 1 << 18}  # of the operators' temporaries, which lie outside the store
_ACCELERATOR_PART_NUMEL = 1 << 23


@dataclass(frozen=True)
class Int8Matrix:
    """Stands for `codes * scales[..., None]`, or for its transpose: a matrix, or a stack of them.

    It has as much of a tensor's interface as the operand of a product needs.
    """

    codes: Tensor
    scales: Tensor
    transposed: bool = False

    @property
    def shape(self) -> torch.Size:
        return (self.codes.mT if self.transposed else self.codes).shape

    @property
    def T(self) -> Int8Matrix:
        return replace(self, transposed=not self.transposed)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | Tensor) -> Int8Matrix:
        if self.transposed and self.codes.dim() == 2:
            return replace(self, codes=self.codes[:, index])
        return replace(self, codes=self.codes[index], scales=self.scales[index])

    def index_select(self, dim: Literal[0], index: Tensor) -> Int8Matrix:
        return self[index]

    def split(self, most_rows: int) -> list[Int8Matrix]:
        """Runs of at most so many rows, but at least `BLOCK`, which begin at multiples of that."""
        step = len(self) if most_rows >= len(self) else max(1, most_rows // BLOCK) * BLOCK
        return [self[first : first + step] for first in range(0, len(self), step)]

    def to(self, dtype: torch.dtype) -> Tensor:
        """The values."""
        values = (self.codes * self.scales[..., None]).to(dtype)
        return values.mT if self.transposed else values


def add_int8_product(out: Tensor, a: Tensor, b: Int8Matrix, alpha: float, beta: float) -> None:
    """`out = beta * out + alpha * a @ b`, unseen by autograd. With `beta=0`, what `out` held is ignored."""
    if a.dim() != 2 or b.codes.dim() != 2 or (*out.shape, a.shape[1]) != (len(a), b.shape[1], len(b)):
        raise ValueError(f"add_int8_product(): {a.shape} times {b.shape} does not give {out.shape}.")
    if not out.numel():
        return
    is_native = all(runs_natively(tensor, dtype=tensor.dtype) for tensor in (out, a, b.codes, b.scales))
    is_native = is_native and out.dtype in FORMATS and a.dtype in FORMATS and b.codes.stride(1) == 1
    fits_kernel = out.stride(1) == 1 and (len(b) <= _MOST_DEPTH or out.dtype == torch.float32)
    if alpha != 1 or beta not in (0, 1) or (is_native and not fits_kernel):
        product = out.new_empty(out.shape, dtype=torch.float32)
        add_int8_product(product, a, b, 1, 0)
        out.copy_(product.mul_(alpha).add_(out, alpha=beta) if beta else product.mul_(alpha))
        return
    multiply = _natively if is_native else _by_operators
    for first in range(0, len(b), _MOST_DEPTH):
        part = slice(first, first + _MOST_DEPTH)
        operands = (a, b) if len(b) <= _MOST_DEPTH else (a[:, part], b[part])
        multiply(out, *operands, adds=bool(beta or first))


def _natively(out: Tensor, a: Tensor, b: Int8Matrix, *, adds: bool) -> None:
    if a.stride(1) != 1:
        a = a.contiguous()
    if not are_apart(out, a):
        check_overlap("add_int8_product()", {"out": out}, {"a": a})
    sizes = [*out.shape, len(b), FORMATS[out.dtype], out.stride(0), FORMATS[a.dtype], a.stride(0), b.codes.stride(0)]
    sizes += [b.transposed, adds, has_int8_dot(), torch.get_num_threads()]
    launch("int8_product", [out], [a, b.codes, b.scales.contiguous()], sizes)
    torch.autograd.graph.increment_version(out)


def _by_operators(out: Tensor, a: Tensor, b: Int8Matrix, *, adds: bool) -> None:
    numel = _PART_NUMEL.get(out.device.type, _ACCELERATOR_PART_NUMEL)
    step = max(1, numel // max(len(b), math.isqrt(numel)) // _FEWEST_ROWS) * _FEWEST_ROWS
    with torch.no_grad(), torch.autocast(out.device.type, enabled=False):
        rounded = [_rounded(rows.float()) for rows in a.split(step)]
        for first in range(0, b.shape[1], step):
            columns = slice(first, first + step)
            b_codes, b_scales = _rounded(b.T[columns].to(torch.float32))
            for (codes, scales), results in zip(rounded, out[:, columns].split(step), strict=True):
                sums = _integer_product(codes, b_codes.T)[: len(scales), : len(b_scales)]
                product = (sums * scales).mul_(b_scales.T)
                (results.add_ if adds else results.copy_)(product)


def _integer_product(a: Tensor, b: Tensor) -> Tensor:
    if _torch.dispatch_has_kernel_for_dispatch_key("aten::_int_mm", _torch.dispatch_key_for_device(a.device.type)):
        return torch._int_mm(a, b)
    return a.float() @ b.float()  # not every accelerator has the other


def _rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The codes of the rotated rows, padded as CUDA needs them, and a column of their scales."""
    padded = F.pad(rows, (0, -rows.shape[1] % _ROTATED, 0, -len(rows) % _FEWEST_ROWS))
    rotated = (padded.reshape(-1, _ROTATED) @ _rotation(rows.device)).view(padded.shape)
    codes, scales = round_rows(rotated)
    return codes, scales[: len(rows), None]


def round_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The codes of an fp32 matrix, and the scale of each row, by which its largest magnitude has the largest code."""
    scales = torch.linalg.vector_norm(rows, torch.inf, dim=1) / LARGEST_CODE
    scaled = rows / scales.clamp(min=torch.finfo(torch.float32).tiny)[:, None]
    return scaled.round_().to(torch.int8), scales


@functools.cache
def _rotation(device: torch.device) -> Tensor:
    """An orthogonal Hadamard matrix. Its rows' signs are mixed, or it would gather a constant row into one outlier."""
    with torch.inference_mode(False):
        pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float32, device="cpu")
        hadamard = functools.reduce(torch.kron, [pair] * (_ROTATED.bit_length() - 1))
        signs = torch.randint(2, (_ROTATED, 1), generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
        return (hadamard * signs / math.sqrt(_ROTATED)).to(device)
