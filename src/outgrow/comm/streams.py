"""Lists of tensors read or written as one run of bytes, and the arithmetic of a reduction."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

Op = Literal["sum", "max", "min"]
Tensors = Sequence[Tensor]
COMBINE: dict[str, Callable[..., Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def count_bytes(tensors: Tensors) -> int:
    return sum([tensor.nbytes for tensor in tensors])


def dense(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor's values in row-major order on `device`: its own memory where that is so already."""
    return tensor.detach().to(device).resolve_conj().resolve_neg().contiguous()


class ByteStream:
    """The bytes of `tensors`, end to end. A tensor that is not dense on `device` is stood in for by a copy."""

    def __init__(self, tensors: Tensors, device: torch.device) -> None:
        pairs = [(tensor, dense(tensor, device)) for tensor in tensors if tensor.numel()]
        self._copies = [(tensor, copy) for tensor, copy in pairs if copy.data_ptr() != tensor.data_ptr()]
        self._parts = [copy.as_strided((copy.numel(),), (1,)).view(torch.uint8) for _, copy in pairs]
        self._starts = [0, *accumulate(map(len, self._parts))]
        self.nbytes = self._starts[-1]

    def window(self, start: int, length: int) -> list[Tensor]:
        """Views of up to `length` bytes from `start` on."""
        views = []
        for i in range(bisect_right(self._starts, start) - 1, len(self._parts)):
            offset = self._starts[i]
            if offset >= start + length:
                break
            views.append(self._parts[i][max(start - offset, 0) : start + length - offset])
        return views

    def write_back(self) -> None:
        """Carry what was written to the stand-ins over to the tensors themselves."""
        for tensor, copy in self._copies:
            tensor.detach().copy_(copy)


def streams_of(buckets: Sequence[Tensors], device: torch.device) -> dict[int, ByteStream]:
    """A stream for each bucket, by its `id`. A bucket that goes to several ranks is then staged only once."""
    distinct = {id(tensors): tensors for tensors in buckets}
    return {key: ByteStream(tensors, device) for key, tensors in distinct.items()}


def copy_bytes(targets: Tensors, sources: Tensors) -> None:
    """Copy one stream into another of the same length, however each is cut into tensors."""
    if len(targets) == len(sources) and all(
        t.shape == s.shape and t.dtype == s.dtype for t, s in zip(targets, sources, strict=True)
    ):
        for target, source in zip(targets, sources, strict=True):
            target.detach().copy_(source.detach())
    elif targets:
        into = ByteStream(targets, targets[0].device)
        out_of = ByteStream(sources, targets[0].device)
        start = 0
        for part in out_of.window(0, out_of.nbytes):
            views = into.window(start, len(part))
            for view, piece in zip(views, part.split([len(view) for view in views]), strict=True):
                view.copy_(piece)
            start += len(part)
        into.write_back()


def combine(terms: Tensors, op: Op, out: Tensor, accumulate: bool = False) -> None:
    """Reduce from the first term to the last, and then with `out` if asked. `out` may be one of the terms.

    Floats narrower than fp32 are combined in fp32 and rounded once.
    """
    dtype = terms[0].dtype
    if dtype.is_floating_point and dtype.itemsize < 4:
        dtype = torch.float32
    elif dtype == torch.complex32:
        dtype = torch.complex64
    total = terms[0].to(dtype)
    rest = [*terms[1:], out] if accumulate else terms[1:]
    for i, term in enumerate(rest):
        target = None if total is terms[0] else total  # the first term is the caller's, and must not change
        if i == len(rest) - 1 and out.dtype == dtype:
            target = out
        total = COMBINE[op](total, term.to(dtype), out=target)
    if total is not out:
        out.copy_(total)
