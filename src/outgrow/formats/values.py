"""Nested Python values as JSON, without pickle. An object whose one key begins with "$" stands for what JSON lacks."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outgrow.errors import InputError
from outgrow.formats.safetensors import DTYPE_NAMES, DTYPES, bytes_of

MAX_DEPTH = 64


@dataclass(frozen=True)
class Quantized:
    """A moment in 8 bits: a code for each element, and a scale for each 256 of them in row-major order."""

    codes: Any
    scales: Any
    signed: bool


@dataclass(frozen=True)
class Reference:
    """A tensor of the checkpoint, by name."""

    name: str


def encode(value: Any, path: str, keep: Callable[[Tensor, str], str], depth: int = 0) -> Any:
    """The value as JSON. `keep(tensor, path)` takes charge of a tensor and returns its name."""

    def inner(item: Any, key: Any) -> Any:
        return encode(item, f"{path}/{key}", keep, depth + 1)

    if depth > MAX_DEPTH:
        raise InputError(f"og.save(): {path:.80} holds itself, or is nested more than {MAX_DEPTH} deep. Flatten it.")
    match value:
        case np.generic() if value.dtype.kind in "biuf" and value.itemsize <= 8:
            return encode(value.item(), path, keep, depth)
        case int() if value.bit_length() > 4096:
            raise InputError(f"og.save(): {path} is an integer of more than 4096 bits. Pass it as bytes.")
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else {"$float": repr(float(value))}
        case Reference(name):
            return {"$tensor": name}
        case Tensor() if value.layout == torch.sparse_coo:
            parts = (value._indices(), value._values(), list(value.shape), value.is_coalesced())
            return {"$sparse": [inner(part, at) for at, part in enumerate(parts)]}
        case Tensor() if value.layout == torch.strided and value.dtype in DTYPE_NAMES and not value.is_nested:
            return {"$tensor": keep(value, path)}
        case Quantized(codes, scales, signed):
            return {"$quantized": [inner(codes, "codes"), inner(scales, "scales"), signed]}
        case bytes() | bytearray():
            return {"$bytes": keep(torch.from_numpy(np.frombuffer(value, np.uint8).copy()), path)}
        case np.ndarray() if value.dtype.kind in "biuf" and value.dtype.isnative and value.itemsize <= 8:
            return {"$array": keep(torch.from_numpy(value.copy()), path)}
        case torch.dtype() if value in DTYPE_NAMES:
            return {"$dtype": DTYPE_NAMES[value]}
        case Counter():  # MultiStepLR keeps one, and calls its methods
            return {"$counter": [[inner(key, "key"), inner(item, key)] for key, item in value.items()]}
        case Mapping() if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: inner(item, key) for key, item in value.items()}
        case Mapping():
            return {"$dict": [[inner(key, "key"), inner(item, key)] for key, item in value.items()]}
        case list():
            return [inner(item, at) for at, item in enumerate(value)]
        case tuple() | set():
            return {"$tuple" if isinstance(value, tuple) else "$set": encode(list(value), path, keep, depth)}
    kind = f"a {value.layout} tensor of {value.dtype}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise InputError(
        f"og.save(): {path} is {kind}, which a checkpoint cannot hold without pickle. Use numbers, text, bytes and "
        "tensors, in lists, tuples and dicts."
    )


def decode(node: Any, fetch: Callable[[str], Tensor]) -> Any:
    """Undoes `encode`, with `Reference`s for tensors. Raises ValueError or TypeError for what it never writes."""

    @functools.cache  # or a manifest could have a large tensor copied as often as it names it
    def blob(name: str) -> bytes:
        return bytes(bytes_of(tensor)) if (tensor := fetch(name)).numel() else b""

    def inner(node: Any) -> Any:
        if isinstance(node, list):
            return [inner(item) for item in node]
        if not isinstance(node, dict):
            return node
        if not any(key.startswith("$") for key in node):
            return {key: inner(item) for key, item in node.items()}
        match list(node.items()):
            case [("$tensor", str(name))]:
                return Reference(name)
            case [("$float", "inf" | "-inf" | "nan" as text)]:
                return float(text)
            case [("$tuple", list(items))]:
                return tuple(inner(items))
            case [("$set", list(items))]:
                return set(inner(items))
            case [("$dict", list(pairs))]:
                return dict(inner(pairs))
            case [("$counter", list(pairs))]:
                return Counter(dict(inner(pairs)))
            case [("$bytes", str(name))]:
                return blob(name)
            case [("$array", str(name))]:
                return fetch(name).numpy()
            case [("$dtype", str(name))] if name in DTYPES:
                return DTYPES[name]
            case [("$quantized", [{"$tensor": str(codes)}, {"$tensor": str(scales)}, bool(signed)])]:
                return Quantized(Reference(codes), Reference(scales), signed)
            case [("$sparse", [{"$tensor": str(indices)}, {"$tensor": str(values)}, list(shape), bool(coalesced)])]:
                parts = fetch(indices), fetch(values), shape
                try:
                    return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, check_invariants=True)
                except RuntimeError as error:
                    raise ValueError(f"a sparse tensor is malformed: {error}") from None
        raise ValueError(f"it holds the unknown value {node!r:.100}")

    return inner(node)


def resolved(value: Any, fetch: Callable[[Reference | Quantized], Any]) -> Any:
    """A decoded value, with a tensor in the place of each reference."""
    if isinstance(value, Reference | Quantized):
        return fetch(value)
    if isinstance(value, dict):
        return type(value)({resolved(key, fetch): resolved(item, fetch) for key, item in value.items()})
    if isinstance(value, list | tuple | set):
        return type(value)(resolved(item, fetch) for item in value)
    return value


def names_in(node: Any, depth: int = 0) -> Iterator[str]:
    """The tensors that an encoded value refers to."""
    if depth > 4 * MAX_DEPTH:
        raise ValueError("its state is nested too deeply")
    if isinstance(node, dict):
        for key, item in node.items():
            yield from [item] if key in ("$tensor", "$bytes", "$array") else names_in(item, depth + 1)
    elif isinstance(node, list):
        for item in node:
            if isinstance(item, dict | list):
                yield from names_in(item, depth + 1)
