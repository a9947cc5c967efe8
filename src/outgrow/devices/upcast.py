"""16-bit matrix work in fp32, on CPUs that have no hardware for it.

There PyTorch's own 16-bit kernels are many times slower than fp32. While a token lives, the CPU kernels of matmul,
convolution and attention are replaced by ones that widen their operands, compute in fp32 and round the result. Saved
tensors stay 16-bit. Where vector instructions multiply bf16, only attention is replaced.
"""

import functools
import math
import threading
import time
from collections.abc import Iterator
from typing import Any, Final, Literal

import torch
from torch import Tensor

from outgrow.devices.overrides import ATTENTION, Kernel, Replacement, Token
from outgrow.kernels.choices import remembered
from outgrow.kernels.matmul import addmm_, backend

TILE_NUMEL: Final = 1 << 21
SCRATCH_BYTES: Final = 3 * 4 * TILE_NUMEL
"""The most that matrix products keep, for each thread that calls them, while a token lives."""
_SMALL_NUMEL = 1 << 16
# Up to so many rows into a linear layer, as in generation, PyTorch's dot products beat widening the weight.
_FEW_ROWS = 4
_RACE_SECONDS = 0.3

_HARDWARE = {torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16"), torch.float16: ("amx_fp16",)}
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "addbmm")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def is_slow(dtype: torch.dtype) -> bool:
    """Whether this CPU multiplies matrices of `dtype` faster by way of fp32."""
    return dtype in _HARDWARE and _standing(dtype) == "slower"


def fastest_precision(device: torch.device | str) -> Literal["fp32", "bf16", "fp16"]:
    """On a CPU this is measured, so ranks on different machines may disagree."""
    device = torch.device(device)
    if device.type == "cuda":
        with torch.cuda.device(device):
            if torch.cuda.is_bf16_supported(including_emulation=False):
                return "bf16"
        return "fp16" if torch.cuda.get_device_capability(device) >= (7, 0) else "fp32"
    return "bf16" if device.type == "cpu" and _standing(torch.bfloat16) == "faster" else "fp32"


def upcast_slow_kernels(dtype: torch.dtype) -> object:
    """Widens the kernels for `dtype` that are slow here, in the whole process, until the returned token dies."""
    if is_slow(dtype):
        return Token(dtype, (*_replacements(_Scratch()), *_ATTENTION))
    # Where our products hold their own there is no matrix unit, without which attention is faster in fp32.
    return Token(dtype, _ATTENTION) if dtype in _HARDWARE and backend(dtype) == "native" else object()


@functools.cache
def _standing(dtype: torch.dtype) -> str:
    """How products in `dtype` compare with fp32. The verdict is kept, because a resumed run's bits depend on it."""
    capabilities = getattr(torch.cpu, "get_capabilities", None)
    if capabilities is not None and not any(map(capabilities().get, _HARDWARE[dtype])):
        return "slower"

    def measure() -> str:
        speedup = _speedup(dtype)
        return "slower" if speedup < 0.9 else "faster" if speedup > 1.25 else "even"

    return remembered(str(dtype).removeprefix("torch."), ("slower", "even", "faster"), measure) or measure()


def _speedup(dtype: torch.dtype) -> float:
    """PyTorch's speed in `dtype` over fp32, on the three products of a linear layer. Each one's best time counts."""
    operands = {kind: torch.full((384, 384), 0.5, dtype=kind, device="cpu") for kind in (dtype, torch.float32)}
    best = {kind: [math.inf] * 3 for kind in operands}
    deadline, rounds = time.perf_counter() + _RACE_SECONDS, 0
    with torch.autocast("cpu", enabled=False):
        while rounds < 2 or time.perf_counter() < deadline:
            rounds += 1
            for kind, x in operands.items():
                for form, (a, b) in enumerate(((x, x.T), (x, x), (x.T, x))):
                    start = time.perf_counter()
                    a @ b
                    best[kind][form] = min(best[kind][form], time.perf_counter() - start)
    return sum(best[torch.float32]) / sum(best[dtype])


def _replacements(scratch: "_Scratch") -> Iterator[Replacement]:
    for name in _PRODUCTS:
        yield Replacement(name, functools.partial(_matmul, scratch) if name in ("mm", "addmm") else _in_fp32)
        yield Replacement(f"{name}.out", functools.partial(_into_out, getattr(torch, name)))
        if "add" in name:
            yield Replacement(f"{name}_", functools.partial(_in_place, getattr(torch, name)))
    yield Replacement("convolution", _in_fp32)
    yield Replacement("convolution_backward", _in_fp32)
    # A recurrent layer would widen its weights at every time step, so it runs in fp32 as a whole, above autograd.
    # What it saves for backward is fp32.
    for name in _RECURRENT:
        yield Replacement(f"{name}.input", _in_fp32, key="AutogradCPU")
        yield Replacement(f"{name}.data", _in_fp32, key="AutogradCPU")


def _widened(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, (list, tuple)):
        return [_widened(item, dtype) for item in value]
    if not isinstance(value, Tensor) or value.dtype is not dtype:
        return value
    if 0 not in value.stride():
        return value.float()
    # A broadcast mask or weight stays as small as it is.
    return value[tuple(slice(None if stride else 1) for stride in value.stride())].float().expand(value.shape)


def _call_widened(original: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    dtype = args[0].dtype
    return original(*_widened(args, dtype), **{name: _widened(value, dtype) for name, value in kwargs.items()})


def _in_fp32(original: Kernel, *args: Any, **kwargs: Any) -> Any:
    dtype, result = args[0].dtype, _call_widened(original, args, kwargs)
    if isinstance(result, Tensor):
        return result.to(dtype)
    return tuple(None if tensor is None else tensor.to(dtype) for tensor in result)


def _attention(original: Kernel, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    output, logsumexp = _call_widened(original, args, kwargs)
    return output.to(args[0].dtype), logsumexp


_ATTENTION = Replacement(ATTENTION, _attention, mixed=True), Replacement(f"{ATTENTION}_backward", _in_fp32, mixed=True)


def _into_out(function: Kernel, _: Kernel, *args: Any, out: Tensor, **kwargs: Any) -> Tensor:
    result = function(*args, **kwargs)
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _in_place(function: Kernel, original: Kernel, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = function(target, *args, **kwargs)
    return target.copy_(result) if result.shape == target.shape else original(target, *args, **kwargs)


class _Scratch:
    """Reused fp32 buffers for tiles. Fresh ones would cost a page fault for every thousand values."""

    def __init__(self) -> None:
        self._local = threading.local()

    def matrix(self, role: str, rows: int, columns: int) -> Tensor:
        buffer = getattr(self._local, role, None)
        if buffer is None:
            with torch.inference_mode(False):
                buffer = torch.empty(TILE_NUMEL, dtype=torch.float32, device="cpu")
            setattr(self._local, role, buffer)
        return buffer[: rows * columns].view(rows, columns)

    def widen(self, role: str, tile: Tensor) -> Tensor:
        if tile.stride(0) < tile.stride(1):  # copy in memory order, and let the product transpose
            return self.matrix(role, *tile.T.shape).copy_(tile.T).T
        return self.matrix(role, *tile.shape).copy_(tile)


def _matmul(scratch: _Scratch, original: Kernel, *args: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    """mm or addmm in tiles, so that a large weight is never widened whole."""
    *addend, a, b = args
    factors = {"beta": beta, "alpha": alpha} if addend else {}
    fits = a.dim() == b.dim() == 2 and a.shape[1] == b.shape[0] and a.numel() and b.numel()
    if not fits or max(a.numel(), b.numel(), a.shape[0] * b.shape[1]) <= _SMALL_NUMEL:
        return _in_fp32(original, *args, **factors)
    if len(a) <= _FEW_ROWS and a.stride(1) == b.stride(0) == 1:
        return original(*args, **factors)
    (m, k), n = a.shape, b.shape[1]
    start = addend[0].expand(m, n) if addend else None
    tile_m, tile_k, tile_n = _tile_sizes(m, k, n)
    out, left, left_at = a.new_empty(m, n), a, None
    for i in range(0, m, tile_m):
        for j in range(0, n, tile_n):
            target = out[i : i + tile_m, j : j + tile_n]
            total, kept = scratch.matrix("total", *target.shape), 0.0
            if start is not None:
                total, kept = total.copy_(start[i : i + tile_m, j : j + tile_n]), beta
            for p in range(0, k, tile_k):
                if left_at != (i, p):
                    left, left_at = scratch.widen("left", a[i : i + tile_m, p : p + tile_k]), (i, p)
                right = scratch.widen("right", b[p : p + tile_k, j : j + tile_n])
                addmm_(total, left, right, alpha, 1 if p else kept)
            target.copy_(total)
    return out


@functools.lru_cache(maxsize=1024)
def _tile_sizes(*sizes: int) -> tuple[int, ...]:
    """Halves the longest side until all three matrices fit: the squarer a tile, the less it widens per product."""
    tile = list(sizes)
    while math.prod(sorted(tile)[1:]) > TILE_NUMEL:
        longest = tile.index(max(tile))
        tile[longest] = -(-tile[longest] // 2)
    return tuple(tile)
