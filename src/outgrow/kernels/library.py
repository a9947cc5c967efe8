"""Finds and loads the native core, and picks the instruction set that its kernels run on."""

import ctypes
import functools
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

from outgrow.errors import InputError

LIBRARY_NAME = "liboutgrow_core.so"
NATIVE_ISAS = ("avx512", "avx2", "neon", "scalar")  # the fastest first
OPERATORS = "torch"


def library() -> ctypes.CDLL | None:
    """The native core, or None where the work goes to PyTorch operators."""
    return None if isa() == OPERATORS else _load()


def isa() -> str:
    """The path in use: the one that `OUTGROW_ISA` names, else the fastest that this machine has."""
    return _choose(os.environ.get("OUTGROW_ISA", ""))


@functools.cache
def available_isas() -> tuple[str, ...]:
    """Every path that this machine can run, the fastest first."""
    core = _load()
    return (*(name for name in NATIVE_ISAS if core is not None and core.og_supports(name.encode())), OPERATORS)


def multiplies_pairs() -> bool:
    """Whether the path in use has an instruction that multiplies bf16 values, two at a time."""
    return isa() == "avx512" and _has_pairs()


@functools.cache
def _has_pairs() -> bool:
    return (core := _load()) is not None and bool(core.og_supports(b"avx512_bf16"))


def has_int8_dot() -> bool:
    """Whether the path in use has an instruction that adds four products of bytes: AVX-512's VNNI, or Arm's SDOT."""
    return isa() in ("avx512", "neon") and _has_int8_dot()


@functools.cache
def _has_int8_dot() -> bool:
    return (core := _load()) is not None and bool(core.og_supports(b"int8_dot"))


def kernel(name: str, result_type: Any, *argument_types: Any) -> Any:
    """The function that C++ exports as `OG_KERNEL(name)`, for the path in use; None on PyTorch operators."""
    chosen = isa()
    return None if chosen == OPERATORS else _bind(f"og_{name}_{chosen}", result_type, argument_types)


@functools.cache
def _bind(symbol: str, result_type: Any, argument_types: tuple[Any, ...]) -> Any:
    core = _load()
    assert core is not None
    return ctypes.CFUNCTYPE(result_type, *argument_types)((symbol, core))


@functools.cache
def _choose(forced: str) -> str:
    if forced == OPERATORS:
        return forced
    available = available_isas()
    if forced and forced not in available:
        raise InputError(f"OUTGROW_ISA={forced!r} cannot run here. Unset it, or choose one of: {', '.join(available)}.")
    return forced or available[0]


@functools.cache
def _load() -> ctypes.CDLL | None:
    # An editable install spreads the package over the source folder and site-packages.
    paths = [Path(folder, LIBRARY_NAME) for folder in sys.modules["outgrow.kernels"].__path__]
    problem = "was installed without its native core"
    for path in filter(Path.is_file, paths):
        try:
            core = ctypes.CDLL(str(path))
        except OSError as error:
            problem = f"cannot load its native core ({error})"
            continue
        core.og_set_parallel_for(torch_function("torch_parallel_for"))
        return core
    warnings.warn(
        f"outgrow {problem} and runs on PyTorch operators, which is slower. Install GCC or Clang and reinstall "
        "outgrow, or set OUTGROW_ISA=torch to silence this.",
        stacklevel=1,
    )
    return None


def torch_function(symbol: str) -> ctypes.c_void_p | None:
    """A function of PyTorch's stable C shim, through which the core reaches PyTorch without being linked to it."""
    for name in ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll"):
        path = Path(torch.__file__).parent / "lib" / name
        try:
            # A distribution's PyTorch keeps its libraries elsewhere, and the loader knows them by name.
            return ctypes.cast(ctypes.CDLL(str(path) if path.exists() else name)[symbol], ctypes.c_void_p)
        except (OSError, AttributeError):
            continue
    return None
