"""The options of `prepare` and `plan`, checked once."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch

from outgrow.comm import Mesh
from outgrow.errors import InputError
from outgrow.memory import parse_size
from outgrow.parallel import TensorParallel
from outgrow.precision.scaler import LossScaler

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Activations = Literal["auto", "keep", "spill", "recompute"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `prepare`, which docs/training.md describes. Sizes are in bytes."""

    precision: str = "fp32"
    master_bits: int = 32
    keep_fp32: Sequence[str] = ()
    device: torch.device | None = None
    scaler: LossScaler | None = None
    max_grad_norm: float | None = None
    memory: int | None = None
    device_memory: int | None = None
    host_cache: int | None = None
    disk: str | os.PathLike[str] | None = None
    activations: Activations = "auto"
    zero: int | str = "auto"
    mesh: Mesh | None = None
    tensor_parallel: TensorParallel = None
    weights: str | os.PathLike[str] | None = None
    weights_in_place: bool = False
    quantize: str | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        """From the keywords as a user writes them, with sizes such as "4GiB"."""
        names = [field.name for field in fields(cls)]
        if unknown := sorted(given.keys() - set(names)):
            raise InputError(f"og.prepare() has no option {unknown[0]!r}. Its options are {', '.join(names)}.")
        values = dict(given)
        for name in ("memory", "device_memory", "host_cache"):
            if values.get(name) is not None:
                values[name] = parse_size(values[name], name)
        patterns = values.get("keep_fp32") or ()
        values["keep_fp32"] = (patterns,) if isinstance(patterns, str) else tuple(patterns)
        if values.get("device") is not None:
            values["device"] = _device(values["device"])
        if values.get("master_bits") == 16 and values.get("precision") == "auto":
            values["precision"] = "bf16"  # the only one that it works with
        return cls(**values)

    def __post_init__(self) -> None:
        _choose("precision", self.precision, (*DTYPES, "auto"))
        _choose("master_bits", self.master_bits, (32, 16))
        if self.master_bits == 16 and self.precision != "bf16":
            raise InputError(
                f"og.prepare(): master_bits=16 keeps the weights in bf16 alone, and precision is {self.precision!r}. "
                "Pass precision='bf16', or leave master_bits out."
            )
        _choose("activations", self.activations, ("auto", "keep", "spill", "recompute"))
        _choose("zero", self.zero, ("auto", 0, 1, 2, 3))
        _choose("weights_in_place", self.weights_in_place, (False, True))
        _choose("quantize", self.quantize, (None, "nf4", "int8"))
        if self.mesh is not None and not (isinstance(self.mesh, Mesh) and set(self.mesh.axes) <= {"dp", "tp"}):
            raise InputError(f"og.prepare(): got mesh={self.mesh!r}. Pass an og.Mesh with the axes 'dp', 'tp' or both.")
        if not isinstance(self.tensor_parallel, Mapping | None) and self.tensor_parallel != "auto":
            raise InputError(f"og.prepare(): got tensor_parallel={self.tensor_parallel!r}. Pass 'auto' or a dict.")
        if not isinstance(self.scaler, LossScaler | None):
            raise InputError(f"og.prepare(): got scaler={self.scaler!r}. Pass an og.LossScaler, or None.")
        norm = self.max_grad_norm
        if norm is not None and not (isinstance(norm, int | float) and norm > 0):
            raise InputError(f"og.prepare(): got max_grad_norm={norm!r}. Pass a positive number, or None.")
        if not all(isinstance(pattern, str) for pattern in self.keep_fp32):
            raise InputError(f"og.prepare(): got keep_fp32={self.keep_fp32!r}. Pass name patterns such as '*.norm.*'.")
        if not isinstance(self.disk, str | os.PathLike | None):
            raise InputError(f"og.prepare(): got disk={self.disk!r}. Pass a folder.")


def _choose(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise InputError(f"og.prepare(): got {name}={value!r}. Pass one of {', '.join(map(repr, choices))}.")


def _device(given: Any) -> torch.device:
    try:
        return torch.empty(0, device=given).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise InputError(f"og.prepare(): cannot use device={given!r}: {cause}. Pass 'cpu', or leave it out.") from None
