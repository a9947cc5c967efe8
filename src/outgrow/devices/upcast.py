"""16-bit matrix work in fp32, on CPUs that have no hardware for it.

There PyTorch's own 16-bit kernels are many times slower than fp32. Inside `upcast_kernels`, the CPU kernels of matmul,
convolution and attention are replaced by ones that upcast their operands, compute in fp32 and round the result. Saved
tensors stay 16-bit. Where vector instructions multiply bf16, only attention is replaced. Its native kernel reads 16
bits as they are, and needs no fp32 copies.
"""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Iterator
from typing import Any, Final, Literal

import torch
from torch import Tensor

from outgrow import _torch
from outgrow.devices.overrides import ATTENTION, Kernel, Replacement, override_kernels
from outgrow.kernels import flash, timing
from outgrow.kernels.choices import Choice
from outgrow.kernels.matmul import addmm_, backend

TILE_NUMEL: Final = 1 << 21
SCRATCH_BYTES: Final = 3 * 4 * TILE_NUMEL
"""The most that upcast matrix products keep, for each thread that calls them."""
_SMALL_NUMEL = 1 << 16
# Up to so many rows into a linear layer, as in generation, PyTorch's dot products beat upcasting the weight.
_FEW_ROWS = 4
_RACE_SECONDS = 0.3

Speed = Literal["slower", "even", "faster"]
_SPEEDS: tuple[Speed, ...] = ("slower", "even", "faster")
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "addbmm")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_HALF = (torch.bfloat16, torch.float16)


def is_slow(dtype: torch.dtype) -> bool:
    """Whether this CPU multiplies matrices of `dtype` faster by way of fp32."""
    return dtype in _HALF and speed_against_fp32(dtype) == "slower"


def upcast_kernels(dtype: torch.dtype) -> contextlib.AbstractContextManager[None]:
    """Upcasts the kernels for `dtype` that are slow on this CPU, in the whole process."""

    def attention_is_slow() -> bool:
        # Where our products hold their own there is no matrix unit, without which attention is faster in fp32.
        return dtype in _HALF and (is_slow(dtype) or backend(dtype) == "native")

    replacements = [each._replace(when=lambda: is_slow(dtype)) for each in _replacements(_Scratch())]
    replacements.append(Replacement(ATTENTION, _attention, mixed=True, when=attention_is_slow))
    replacements.append(Replacement(f"{ATTENTION}_backward", _attention_backward, mixed=True, when=attention_is_slow))
    return override_kernels(dtype, replacements)


def speed_against_fp32(dtype: torch.dtype) -> Speed:
    """How PyTorch's products in a 16-bit `dtype` compare with fp32 on this CPU."""
    return speed_choice(dtype).get()


@functools.cache
def speed_choice(dtype: torch.dtype) -> Choice[Speed]:
    topic = f"{str(dtype).removeprefix('torch.')} against float32"
    capabilities = timing.cpu_capabilities()
    has = capabilities.get
    is_bf16 = dtype is torch.bfloat16
    x86_vectors = is_bf16 and has("avx512_bf16")
    arm_vectors = is_bf16 and (has("bf16") or has("sve_bf16"))
    # A process must ask Linux for the matrix unit, and may be refused.
    matrix_unit = has("amx_bf16" if is_bf16 else "amx_fp16") and _torch.init_amx()
    if capabilities and not (x86_vectors or arm_vectors or matrix_unit):
        return Choice(topic, ("slower",), "slower")
    # PyTorch reaches these through oneDNN. AMD's vectors (only its CPUs have SSE4a) multiply bf16 at twice the rate
    # of fp32; what Intel's and Arm's do depends on the core and on the build.
    if torch.backends.mkldnn.is_available() and (matrix_unit or (x86_vectors and has("sse4a"))):
        return Choice(topic, _SPEEDS, "faster")
    # In doubt, upcasting loses little, and slow kernels lose much.
    return Choice(topic, _SPEEDS, "slower", functools.partial(_race, dtype))


def _race(dtype: torch.dtype) -> Speed:
    """Times the three products of a linear layer, in fp32 and in `dtype`."""
    runs = []
    for each in (torch.float32, dtype):
        x = torch.full((384, 384), 0.5, dtype=each, device="cpu")
        runs += [functools.partial(torch.mm, a, b) for a, b in ((x, x.T), (x, x), (x.T, x))]
    seconds = timing.best_seconds(runs, _RACE_SECONDS)
    speedup = sum(seconds[:3]) / sum(seconds[3:])
    if speedup < 0.9:
        return "slower"
    return "faster" if speedup > 1.25 else "even"


def _replacements(scratch: "_Scratch") -> Iterator[Replacement]:
    for name in _PRODUCTS:
        yield Replacement(name, functools.partial(_matmul, scratch) if name in ("mm", "addmm") else _in_fp32)
        yield Replacement(f"{name}.out", functools.partial(_into_out, getattr(torch, name)))
        if "add" in name:
            yield Replacement(f"{name}_", functools.partial(_in_place, getattr(torch, name)))
    yield Replacement("convolution", _in_fp32)
    yield Replacement("convolution_backward", _in_fp32)
    # A recurrent layer would upcast its weights at every time step, so it runs in fp32 as a whole, above autograd.
    # What it saves for backward is fp32.
    for name in _RECURRENT:
        yield Replacement(f"{name}.input", _in_fp32, key="AutogradCPU")
        yield Replacement(f"{name}.data", _in_fp32, key="AutogradCPU")


def _upcast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, (list, tuple)):
        return [_upcast(item, dtype) for item in value]
    if not isinstance(value, Tensor) or value.dtype is not dtype:
        return value
    if 0 not in value.stride():
        return value.float()
    # A broadcast mask or weight stays as small as it is.
    return value[tuple(slice(None if stride else 1) for stride in value.stride())].float().expand(value.shape)


def _call_upcast(original: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    dtype = args[0].dtype
    return original(*_upcast(args, dtype), **{name: _upcast(value, dtype) for name, value in kwargs.items()})


def _in_fp32(original: Kernel, *args: Any, **kwargs: Any) -> Any:
    dtype = args[0].dtype
    result = _call_upcast(original, args, kwargs)
    if isinstance(result, Tensor):
        return result.to(dtype)
    return tuple(None if tensor is None else tensor.to(dtype) for tensor in result)


def _attention(original: Kernel, *args: Any, attn_mask: Tensor | None = None, **kwargs: Any) -> Any:
    fallback = functools.partial(_attention_in_fp32, original)
    return flash.forward(fallback, *args, attn_mask=_upcast(attn_mask, args[0].dtype), **kwargs)


def _attention_backward(original: Kernel, *args: Any, attn_mask: Tensor | None = None, **kwargs: Any) -> Any:
    fallback = functools.partial(_in_fp32, original)
    return flash.backward(fallback, *args, attn_mask=_upcast(attn_mask, args[0].dtype), **kwargs)


def _attention_in_fp32(original: Kernel, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    output, logsumexp = _call_upcast(original, args, kwargs)
    return output.to(args[0].dtype), logsumexp


def _into_out(function: Kernel, _: Kernel, *args: Any, out: Tensor, **kwargs: Any) -> Tensor:
    result = function(*args, **kwargs)
    if out.shape != result.shape:
        out.resize_(result.shape)
    return out.copy_(result)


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

    def upcast(self, role: str, tile: Tensor) -> Tensor:
        if tile.stride(0) < tile.stride(1):  # copy in memory order, and let the product transpose
            return self.matrix(role, *tile.T.shape).copy_(tile.T).T
        return self.matrix(role, *tile.shape).copy_(tile)


def _matmul(scratch: _Scratch, original: Kernel, *args: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    """mm or addmm in tiles, so that a large weight is never upcast whole."""
    *addend, a, b = args
    factors = {"beta": beta, "alpha": alpha} if addend else {}
    fits = a.dim() == b.dim() == 2 and a.shape[1] == b.shape[0] and a.numel() and b.numel()
    if not fits or max(a.numel(), b.numel(), a.shape[0] * b.shape[1]) <= _SMALL_NUMEL:
        return _in_fp32(original, *args, **factors)
    if len(a) <= _FEW_ROWS and a.stride(1) == b.stride(0) == 1:
        return original(*args, **factors)
    m, k = a.shape
    n = b.shape[1]
    tile_m, tile_k, tile_n = _tile_sizes(m, k, n)
    out = a.new_empty(m, n)
    left_at = None  # which tile of `a` the scratch holds
    for i, j in itertools.product(range(0, m, tile_m), range(0, n, tile_n)):
        tile = (slice(i, i + tile_m), slice(j, j + tile_n))
        target = out[tile]
        total = scratch.matrix("total", *target.shape)
        kept = 0.0  # the factor on what `total` holds
        if addend:
            total.copy_(addend[0].expand(m, n)[tile])
            kept = beta
        for p in range(0, k, tile_k):
            if left_at != (i, p):
                left = scratch.upcast("left", a[i : i + tile_m, p : p + tile_k])
                left_at = (i, p)
            right = scratch.upcast("right", b[p : p + tile_k, j : j + tile_n])
            addmm_(total, left, right, alpha, kept)
            kept = 1.0
        target.copy_(total)
    return out


@functools.lru_cache(maxsize=1024)
def _tile_sizes(*sizes: int) -> tuple[int, ...]:
    """Halves the longest side until all three matrices fit: the squarer a tile, the less it upcasts per product."""
    tile = list(sizes)
    while math.prod(sorted(tile)[1:]) > TILE_NUMEL:
        longest = tile.index(max(tile))
        tile[longest] = -(-tile[longest] // 2)
    return tuple(tile)
