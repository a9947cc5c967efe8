"""The safetensors layout: eight bytes of length, a JSON header, then each tensor's bytes in row-major order.

The safetensors package maps a file to read it and wants every tensor in memory to write one. Neither fits a budget.
"""

import ctypes
import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor

from outgrow.errors import InputError

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
PICKLE_ADVICE = (
    "Pickled weights (.bin, .pt, .pth, .ckpt) can run code when loaded and cannot be streamed. If you trust them, "
    "load them once and save them with save_pretrained() or safetensors.torch.save_file()."
)


@dataclass(frozen=True, slots=True)
class HeaderEntry:
    """One tensor of a file. `offset` counts from the file's first byte."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, which the caller keeps alive."""
    # Not through .numpy(), which would mark the storage as never resizable.
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def main_dtype(tensors: Iterable[tuple[torch.dtype, tuple[int, ...]]]) -> torch.dtype:
    """The floating dtype that holds the most values, of tensors given as dtype and shape."""
    counts = Counter({torch.float32: 0})
    for dtype, shape in tensors:
        if dtype.is_floating_point:
            counts[dtype] += math.prod(shape)
    return counts.most_common(1)[0][0]


def encode_header(tensors: Mapping[str, tuple[torch.dtype, tuple[int, ...]]]) -> tuple[bytes, dict[str, HeaderEntry]]:
    """The first bytes of a file, and its entries in file order: widest dtype first, which aligns them all."""
    table: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    starts = {}
    end = 0
    for name, (dtype, shape) in sorted(tensors.items(), key=lambda item: -item[1][0].itemsize):
        starts[name] = end
        end += math.prod(shape) * dtype.itemsize
        table[name] = {"dtype": DTYPE_NAMES[dtype], "shape": shape, "data_offsets": (starts[name], end)}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: HeaderEntry(*tensors[name], len(header) + start) for name, start in starts.items()}


def read_header(file: IO[bytes]) -> dict[str, HeaderEntry]:
    """Every entry of an open file, checked to tile the rest of it exactly."""
    size = os.fstat(file.fileno()).st_size
    lead = file.read(9)
    length = int.from_bytes(lead[:8], "little")
    if lead[8:] != b"{":
        if lead.startswith((b"PK\x03\x04", b"\x80")):
            raise InputError(f"{file.name} is a pickle, not a safetensors file. {PICKLE_ADVICE}")
        if lead.startswith(b"version h"):
            raise InputError(f"{file.name} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
        raise _damaged(file, "it does not begin with a header")
    if length > min(MAX_HEADER_BYTES, size - 8):
        raise _damaged(file, f"its header claims {length:,} bytes, in a file of {size:,}")
    file.seek(8)
    try:
        table = json.loads(file.read(length).decode())
    except (ValueError, RecursionError):
        raise _damaged(file, "its header is not JSON") from None
    table.pop("__metadata__", None)
    entries = {name: _entry(file, name, fields, 8 + length) for name, fields in table.items()}
    end = 8 + length
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if entry.offset != end:
            raise _damaged(file, f"{name!r} does not begin where the tensor before it ends")
        end += entry.nbytes
    if end != size:
        raise _damaged(file, f"its header describes {end:,} bytes, but it has {size:,}")
    return entries


def _entry(file: IO[bytes], name: str, fields: Any, data_offset: int) -> HeaderEntry:
    match fields:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, end]} if (
            all(type(n) is int and 0 <= n < 2**63 for n in (*shape, start, end)) and len(shape) <= 64
        ):
            if dtype not in DTYPES:
                raise InputError(f"{file.name}: {name!r} has the unknown dtype {dtype!r}. Use unquantised weights.")
            entry = HeaderEntry(DTYPES[dtype], tuple(shape), data_offset + start)
            if entry.nbytes != end - start:
                raise _damaged(file, f"{name!r} has {end - start:,} bytes, which is not {dtype} {shape}")
            return entry
    raise _damaged(file, f"the entry for {name!r} is malformed")


def _damaged(file: IO[bytes], cause: str) -> InputError:
    return InputError(f"{file.name} is not a whole safetensors file: {cause}. Download or export it again.")
