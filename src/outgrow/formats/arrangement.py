"""How a model's tensors lie in its files, where one may be renamed, turned, cut into experts or joined to others.

transformers knows how to go from the files to the model. `trace` finds the way back by watching that: it has each
of the model's tensors read into a tensor without memory, and notes which view of it each stored tensor is asked to
fill. So an export can have the very names and shapes of its source, whatever the family.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outgrow.formats.tensors import LazyTensor, TensorSource
from outgrow.layout import Box

Arrangement = dict[str, Any]
"""For each stored name, the key of the tensor that it is, or its shape and its list of `Part`s. Plain data."""


class Part(NamedTuple):
    """A box of a stored tensor. Its values are the view of the contiguous tensor `key` with `offset` and `strides`."""

    key: str
    start: Sequence[int]
    shape: Sequence[int]
    offset: int
    strides: Sequence[int]


def trace(
    shapes: Mapping[str, Sequence[int]], convert: Callable[[dict[str, LazyTensor]], Mapping[str, LazyTensor]]
) -> Arrangement:
    """The arrangement of stored tensors of these shapes, of which `convert` makes the model's. In the model's order."""
    seen: list[tuple[str, Box, Tensor]] = []

    def note(name: str, box: Box, out: Tensor) -> None:
        seen.append((name, box, out))

    stored = {name: LazyTensor(tuple(s), torch.float32, functools.partial(note, name)) for name, s in shapes.items()}
    arrangement: Arrangement = {}
    for key, tensor in convert(stored).items():
        whole = torch.empty(tensor.shape, device="meta")
        seen.clear()
        tensor.fill(Box.whole(tensor.shape), whole)
        for name, box, view in sorted(seen, key=lambda each: each[2].storage_offset()):
            if view is whole and box.shape == stored[name].shape:
                arrangement[name] = key
            else:
                part = Part(key, list(box.start), list(box.shape), int(view.storage_offset()), list(view.stride()))
                arrangement.setdefault(name, [list(shapes[name]), []])[1].append(list(part))
    return arrangement


def arranged(arrangement: Arrangement, tensors: Mapping[str, TensorSource]) -> dict[str, TensorSource]:
    """The model's `tensors` as they are stored."""
    stored = {}
    for name, entry in arrangement.items():
        if isinstance(entry, str):
            stored[name] = tensors[entry]
        else:
            shape, parts = entry
            stored[name] = _joined(tuple(shape), [Part(*part) for part in parts], tensors)
    return stored


def _joined(shape: tuple[int, ...], parts: Sequence[Part], tensors: Mapping[str, TensorSource]) -> LazyTensor:
    sources = [tensors[part.key] for part in parts]
    is_padded = sum(math.prod(part.shape) for part in parts) < math.prod(shape)

    def fill(box: Box, out: Tensor) -> None:
        if is_padded:
            out.zero_()
        for part, source in zip(parts, sources, strict=True):
            held = Box(tuple(part.start), tuple(part.shape))
            shared = held.intersect(box)
            if shared.numel:
                skipped = (at - first for at, first in zip(shared.start, held.start, strict=True))
                offset = part.offset + sum(n * stride for n, stride in zip(skipped, part.strides, strict=True))
                _read_view(source, offset, part.strides, out[shared.slices(box)])

    return LazyTensor(shape, sources[0].dtype, fill)


def _read_view(source: TensorSource, offset: int, strides: Sequence[int], out: Tensor) -> None:
    """Reads a strided view that is a box of `source`, with its dims in any order."""
    dims_by_stride = {stride: dim for dim, stride in enumerate(strides) if out.shape[dim] > 1}
    start = []
    shape = []
    out_strides = []
    for at, size in enumerate(source.shape):
        stride = math.prod(source.shape[at + 1 :])
        dim = dims_by_stride.get(stride) if size > 1 else None
        start.append(offset // stride % size)
        shape.append(1 if dim is None else out.shape[dim])
        out_strides.append(1 if dim is None else out.stride(dim))
    source.read(Box(tuple(start), tuple(shape)), out.as_strided(shape, out_strides))
