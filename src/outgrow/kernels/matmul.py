"""The matrix product that training uses: ours (`csrc/matmul/matmul.isa.cpp`) or PyTorch's, whichever is faster here."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from outgrow.errors import InputError
from outgrow.kernels import timing
from outgrow.kernels.choices import Choice
from outgrow.kernels.launch import dry_run, is_addressable, launch, runs_natively
from outgrow.kernels.library import OPERATORS, available_isas, isa, multiplies_pairs
from outgrow.kernels.overlap import are_apart, check_overlap
from outgrow.kernels.table import FORMATS

Backend = Literal["native", "torch"]
_BACKENDS: tuple[Backend, ...] = ("native", "torch")
# Below these, packing and the call from Python cost more than the faster loop gains.
_LEAST_SIDE = 8
_LEAST_MULTIPLICATIONS = 1 << 23
_RACE_SECONDS = 0.2
_CLEAR_LEAD = 1.15


def backend(dtype: torch.dtype = torch.float32) -> Backend:
    """Who runs large products in `dtype`: the one that `OUTGROW_MATMUL` names, else the faster on this machine."""
    choice = backend_choice(dtype)
    forced = os.environ.get("OUTGROW_MATMUL")
    if not forced:
        return choice.get()
    if forced not in _BACKENDS:
        raise InputError(f"OUTGROW_MATMUL={forced!r} is unknown. Unset it, or choose one of: {', '.join(_BACKENDS)}.")
    return "native" if forced == "native" and "native" in choice.options else "torch"


def backend_choice(dtype: torch.dtype) -> Choice[Backend]:
    has_kernel = dtype is torch.float32 or (dtype is torch.bfloat16 and multiplies_pairs())
    return _backend_choice(isa() if has_kernel else OPERATORS, dtype)


def takes(a: Tensor, b: Tensor) -> bool:
    """Whether `addmm_` runs our kernel for these, given a contiguous `out` of fp32 or of their dtype."""
    if a.dim() != 2 or b.dim() != 2 or dry_run.get():
        return False
    (rows, depth), (b_depth, columns) = a.shape, b.shape
    # With operands of two dtypes ours always wins, because PyTorch would first need an upcast copy.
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
def _backend_choice(path: str, dtype: torch.dtype) -> Choice[Backend]:
    topic = f"{str(dtype).removeprefix('torch.')} matmul on {path}"
    capabilities = timing.cpu_capabilities()
    race = functools.partial(_race, dtype)
    if path == OPERATORS:
        return Choice(topic, ("torch",), "torch")
    if dtype is torch.bfloat16:
        # PyTorch uses the matrix unit, AMX, and we do not.
        return Choice(topic, _BACKENDS, "torch", None if capabilities.get("amx_bf16") else race)
    if path == "scalar" or sys.platform == "darwin":  # Apple's library has matrix hardware too
        return Choice(topic, _BACKENDS, "torch", race)
    # Only AMD's CPUs have SSE4a, and MKL does not run its fastest code on them.
    is_settled = capabilities.get("sse4a") and torch.backends.mkl.is_available() and path == available_isas()[0]
    return Choice(topic, _BACKENDS, "native", None if is_settled else race)


def _race(dtype: torch.dtype) -> Backend:
    """Times the three products of a linear layer. PyTorch needs a clear lead, so that noise seldom decides."""
    x, y, weight = (torch.full((rows, 768), 0.5, dtype=dtype, device="cpu") for rows in (576, 576, 768))
    runs: list[Callable[[], object]] = []
    for operands in ((y, x, weight.T), (y, x, weight), (weight, x.T, x)):
        runs.append(functools.partial(_multiply, *operands, alpha=1.0, beta=0.0))
        runs.append(functools.partial(Tensor.addmm_, *operands, alpha=1.0, beta=0.0))
    seconds = timing.best_seconds(runs, _RACE_SECONDS)
    return "torch" if sum(seconds[::2]) > _CLEAR_LEAD * sum(seconds[1::2]) else "native"
