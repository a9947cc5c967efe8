"""The binding to the shared-memory engine in `csrc/comm/comm.cpp`."""

from __future__ import annotations

import ctypes
import mmap
import weakref
from array import array
from collections.abc import Sequence
from ctypes import c_char_p, c_int64, c_void_p
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outgrow.kernels.library import kernel, library

REDUCIBLE = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int32, torch.int64)
_OPS = ("sum", "max", "min")
_CALL_BYTES = 504
# Runs shorter than this are copied faster by PyTorch than one by one.
_SHORTEST_RUN_BYTES = 32
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "segment_bytes": (c_int64, c_int64, c_int64),
    "open": (c_void_p, c_int64, c_int64, c_int64),
    "close": (None, c_void_p),
    "attach": (None, c_void_p, c_int64, c_void_p, c_int64),
    "run": (c_int64, c_void_p, c_void_p, c_char_p, c_int64),
    "culprit": (c_int64, c_void_p),
    "heard": (c_char_p, c_void_p, c_int64),
    "posted": (c_int64, c_void_p, c_int64, c_int64),
    "latest_call": (c_int64, c_void_p, c_int64, c_char_p),
    "write_note": (None, c_void_p, c_int64, c_char_p, c_int64),
    "read_note": (c_char_p, c_void_p, c_int64),
}


class Status(IntEnum):
    DONE = 0
    WAITING = 1
    DIVERGED = 2
    WRONG_SIZE = 3


class Job:
    """The words that describe one collective to the engine. It holds the tensors whose addresses are among them."""

    def __init__(self, members: int, reduction: Sequence[int] = (0,) * 6) -> None:
        self.words = [members, *reduction]
        self._sent: dict[int, int] = {}
        self._members = 0
        self._held: list[Tensor] = []
        self._stand_ins: list[tuple[Tensor, Tensor]] = []

    def add_member(self, rank: int, send: Sequence[Tensor], receive: Sequence[Tensor]) -> None:
        first = self._sent.setdefault(id(send), self._members)
        self.words += (rank, first if first < self._members else -1)
        self._add_pieces(() if first < self._members else send, written=False)
        self._add_pieces(receive, written=True)
        self._members += 1

    def _add_pieces(self, tensors: Sequence[Tensor], written: bool) -> None:
        pieces: list[int] = []
        for tensor in tensors:
            if not (nbytes := tensor.nbytes):
                continue
            direct = tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg() and tensor.data_ptr()
            if direct and tensor.is_contiguous():
                pieces += (direct, 1, nbytes, 0)
            elif direct and (rows := _as_rows(tensor)):
                pieces += (direct, *rows)
            else:
                copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
                self._held.append(copy)
                if written:
                    self._stand_ins.append((tensor, copy))
                pieces += (copy.data_ptr(), 1, nbytes, 0)
        self.words.append(len(pieces) // 4)
        self.words += pieces

    def write_back(self) -> None:
        for tensor, copy in self._stand_ins:
            tensor.detach().copy_(copy)


def _as_rows(tensor: Tensor) -> tuple[int, int, int] | None:
    """Count, length and stride in bytes, if the tensor is a list of evenly spaced runs that are not too short."""
    run, rows, step = 1, 1, 0
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if size == 1:
            continue
        if rows == 1 and stride == run:
            run *= size
        elif rows == 1:
            rows, step = size, stride
        elif stride == rows * step:
            rows *= size
        else:
            return None
    itemsize = tensor.itemsize
    return (rows, run * itemsize, step * itemsize) if run * itemsize >= _SHORTEST_RUN_BYTES else None


class Endpoint:
    """One rank's side of the engine. Build it only where `library()` is not None."""

    def __init__(self, rank: int, world_size: int, slot_bytes: int) -> None:
        core = library()
        assert core is not None
        self._c = {name: ctypes.CFUNCTYPE(*types)((f"og_comm_{name}", core)) for name, types in _SIGNATURES.items()}
        self._reduce = ctypes.cast(kernel("reduce", None), c_void_p).value or 0
        self._rank = rank
        self._segments: list[object] = []
        self._words = array("q")
        self._handle = self._c["open"](rank, world_size, slot_bytes)
        weakref.finalize(self, self._c["close"], self._handle).atexit = False
        self.segment_bytes: int = self._c["segment_bytes"](world_size, slot_bytes)

    def attach(self, rank: int, segment: mmap.mmap, spin_ns: int) -> None:
        view = np.frombuffer(segment, np.uint8)
        self._segments.append(view)
        self._c["attach"](self._handle, rank, view.ctypes.data, spin_ns)

    def reduction(self, op: str, dtype: torch.dtype, out_dtype: torch.dtype, accumulate: bool) -> tuple[int, ...]:
        return self._reduce, REDUCIBLE.index(dtype), _OPS.index(op), dtype.itemsize, out_dtype.itemsize, accumulate

    def start(self, job: Job, call: bytes) -> int:
        """Runs until the collective ends or has waited a while. The caller keeps `job` until it has ended."""
        self._words = array("q", job.words)
        return self._c["run"](self._handle, self._words.buffer_info()[0], call, len(call))  # type: ignore[no-any-return]

    def resume(self) -> int:
        return int(self._c["run"](self._handle, None, None, 0))

    def culprit(self) -> int:
        return int(self._c["culprit"](self._handle))

    def heard(self, member: int) -> bytes:
        return bytes(self._c["heard"](self._handle, member))

    def posted(self, owner: int, peer: int) -> int:
        return int(self._c["posted"](self._handle, owner, peer))

    def latest_call(self, rank: int) -> bytes:
        text = ctypes.create_string_buffer(_CALL_BYTES)
        length = self._c["latest_call"](self._handle, rank, text)
        return text.raw[:length]

    def write_note(self, note: bytes) -> None:
        self._c["write_note"](self._handle, self._rank, note, len(note))

    def read_note(self, rank: int) -> bytes | None:
        return self._c["read_note"](self._handle, rank)  # type: ignore[no-any-return]
