"""The matrix product that training uses: ours (`csrc/matmul.isa.cpp`) or PyTorch's, whichever is faster here."""

import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from outgrow.errors import InputError
from outgrow.kernels.choices import remembered
from outgrow.kernels.launch import is_addressable, launch, runs_natively
from outgrow.kernels.library import OPERATORS, isa, multiplies_pairs
from outgrow.kernels.overlap import are_apart, check_overlap
from outgrow.kernels.table import FORMATS

Backend = Literal["native", "torch"]
_Seconds = tuple[float, float]  # on the wall clock, and of CPU time
_BACKENDS: tuple[Backend, ...] = ("native", "torch")
# Below these, packing and the call from Python cost more than the faster loop gains.
_LEAST_SIDE, _LEAST_MULTIPLICATIONS = 8, 1 << 23
_RACE_SECONDS, _LEAST_ROUNDS, _MOST_ROUNDS, _CLEAR_LEAD = 0.2, 3, 8, 1.15


def backend(dtype: torch.dtype = torch.float32) -> Backend:
    """Who runs large products in `dtype`: the one that `OUTGROW_MATMUL` names, else the faster on this machine."""
    if dtype is not torch.float32 and not (dtype is torch.bfloat16 and multiplies_pairs()):
        return "torch"
    return _choose(os.environ.get("OUTGROW_MATMUL", ""), isa(), dtype)


def takes(a: Tensor, b: Tensor) -> bool:
    """Whether `addmm_` runs our kernel for these, given a contiguous `out` of fp32 or of their dtype."""
    if a.dim() != 2 or b.dim() != 2:
        return False
    (rows, depth), (b_depth, columns) = a.shape, b.shape
    # With operands of two dtypes ours always wins, because PyTorch would first need a widened copy.
    plain = a.dtype is b.dtype
    if plain and (min(rows, columns, depth) < _LEAST_SIDE or rows * columns * depth < _LEAST_MULTIPLICATIONS):
        return False
    fits = depth == b_depth and all(t.dtype in FORMATS and is_addressable(t) and 1 in t.stride() for t in (a, b))
    return fits and (backend(a.dtype) == "native" if plain else isa() != OPERATORS)


def addmm_(out: Tensor, a: Tensor, b: Tensor, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    """`out = beta * out + alpha * a @ b`, in `out`'s precision. With `beta=0`, what `out` held is ignored.

    Autograd may not see it.
    """
    if out.dim() != 2 or a.dim() != 2 or b.dim() != 2 or (*out.shape, a.shape[1]) != (len(a), b.shape[1], len(b)):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (out, a, b))
        raise InputError(f"addmm_: out, a and b must be (M, N), (M, K) and (K, N), and are {shapes}.")
    dtype = out.dtype if out.dtype is a.dtype is b.dtype else torch.float32
    if alpha != 0 and takes(a, b) and runs_natively(out, dtype=dtype) and 1 in out.stride():
        if not are_apart(out, a, b):
            check_overlap("addmm_", {"out": out}, {"a": a, "b": b})
        _multiply(out, a, b, alpha, beta)
        torch.autograd.graph.increment_version(out)
        return out
    return out.addmm_(a.to(out.dtype), b.to(out.dtype), alpha=alpha, beta=beta)


def _multiply(out: Tensor, a: Tensor, b: Tensor, alpha: float, beta: float) -> None:
    (rows, depth), columns = a.shape, b.shape[1]
    left, right = (FORMATS[a.dtype], *a.stride()), (FORMATS[b.dtype], *reversed(b.stride()))
    out_row, out_column = out.stride()
    if out_column != 1:  # the transposed product has the rows that the kernel writes
        a, b, left, right, rows, columns, out_row = b, a, right, left, columns, rows, out_column
    paired = a.dtype is b.dtype is torch.bfloat16
    sizes = (rows, columns, depth, FORMATS[out.dtype], out_row, *left, *right, paired, torch.get_num_threads())
    launch("addmm", (out,), (a, b), sizes, (alpha, beta))


@functools.cache
def _choose(forced: str, path: str, dtype: torch.dtype) -> Backend:
    if forced not in ("", *_BACKENDS):
        raise InputError(f"OUTGROW_MATMUL={forced!r} is unknown. Unset it, or choose one of: {', '.join(_BACKENDS)}.")
    if path == OPERATORS or forced == "torch":
        return "torch"
    if forced:
        return "native"
    # Ranks that cannot share a verdict must still agree. Apple's library has matrix hardware that ours does not use.
    # So has PyTorch for bf16 on a CPU with AMX.
    likely: Backend = "torch" if path == "scalar" or sys.platform == "darwin" or dtype.itemsize == 2 else "native"
    topic = f"matmul-{path}" if dtype is torch.float32 else "matmul-bf16"
    return remembered(topic, _BACKENDS, functools.partial(_race, dtype)) or likely


def _race(dtype: torch.dtype) -> Backend:
    """Times the three products of a linear layer.

    The verdict is kept, so other work must not sway it: each product's best time counts, and PyTorch has to lead both
    on the wall clock and in CPU time.
    """
    x, y, weight = (torch.full((rows, 768), 0.5, dtype=dtype, device="cpu") for rows in (576, 576, 768))
    forms = [(y, x, weight.T), (y, x, weight), (weight, x.T, x)]
    rounds: list[list[tuple[_Seconds, _Seconds]]] = []
    deadline = time.perf_counter() + _RACE_SECONDS
    while len(rounds) < (_MOST_ROUNDS if time.perf_counter() < deadline else _LEAST_ROUNDS):
        rounds.append([(_time(_multiply, *form), _time(Tensor.addmm_, *form)) for form in forms])
    ours, theirs = np.min(rounds, axis=0).sum(axis=0)
    return "torch" if (ours > _CLEAR_LEAD * theirs).all() else "native"


def _time(multiply: Callable[..., object], out: Tensor, a: Tensor, b: Tensor) -> _Seconds:
    wall, cpu = time.perf_counter(), time.process_time()
    multiply(out, a, b, alpha=1.0, beta=0.0)
    return time.perf_counter() - wall, time.process_time() - cpu
