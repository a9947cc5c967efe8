"""Frozen weights that are stored in fewer bits than they compute in.

A `Codec` says how the stored bytes of one slab become its values. `Encoded` is the weight: it decodes a slab for each
use, so the store, the disk and the other ranks only ever carry the small form.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch

from outgrow.formats.quantised import Packing
from outgrow.formats.tensors import SCRATCH_BYTES, cut, read_box
from outgrow.kernels.codecs import Scheme, decode
from outgrow.kernels.int8 import Int8Matrix
from outgrow.layout import Box
from outgrow.memory import Access
from outgrow.params.geometry import Geometry
from outgrow.params.slabs import Slabs, Stored


class Codec(Protocol):
    """How one slab of a frozen weight is stored. All slabs here are flat."""

    @property
    def dtype(self) -> torch.dtype:
        """That of the stored form."""

    def stored_geometry(self, geometry: Geometry) -> Geometry:
        """The stored form of a weight that is cut as `geometry` says, in as many slabs."""

    def decode(self, stored: torch.Tensor, values: torch.Tensor) -> None:
        """Fills `values` from `stored`."""


@dataclass(frozen=True)
class PlainCodec:
    """One element for each value, in the dtype that the weight came in: 16 bits under fp32 compute."""

    dtype: torch.dtype

    def stored_geometry(self, geometry: Geometry) -> Geometry:
        return geometry

    def decode(self, stored: torch.Tensor, values: torch.Tensor) -> None:
        values.copy_(stored)


@dataclass(frozen=True)
class BlockCodec:
    """Codes of 4 or 8 bits, and one scale for each `block` values along a row of `width`.

    A row is stored as its codes and then its scales, so any run of rows can be gathered and decoded by itself. Rows
    run along the weight's last dim or, if `transposed`, the one before; the weight then has strides to match.
    """

    scheme: Scheme
    block: int
    width: int
    transposed: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8

    def stored_bytes(self, numel: int) -> int:
        """Of whole rows that have `numel` values."""
        return numel // self.scheme.values_per_byte + numel // self.block * self.scheme.scale_dtype.itemsize

    def stored_geometry(self, geometry: Geometry) -> Geometry:
        return Geometry.runs([self.stored_bytes(box.numel) for box in geometry.boxes])

    def decode(self, stored: torch.Tensor, values: torch.Tensor) -> None:
        if values.numel():
            decode(self.scheme, *self._parts(stored), values.view(-1, self.width))

    def as_matrix(self, stored: torch.Tensor, shape: tuple[int, ...]) -> Int8Matrix:
        """A slab of that shape in the scheme INT8, still encoded."""
        codes, scales = self._parts(stored)
        rows = (*shape[:-2], -1)
        return Int8Matrix(codes.view(torch.int8).unflatten(0, rows), scales[:, 0].unflatten(0, rows), self.transposed)

    def pack(self, packing: Packing, box: Box, stored: torch.Tensor) -> None:
        """Fills `stored`, which is in RAM, with a box of a quantised source."""
        sources = [packing.codes, packing.scales]
        if self.transposed:
            sources = [source.transpose(-1, -2) for source in sources]
            box = Box(*((*dims[:-2], dims[-1], dims[-2]) for dims in (box.start, box.shape)))
        units = (self.scheme.values_per_byte, self.block)
        for source, unit, part in zip(sources, units, self._parts(stored), strict=True):
            row = part.shape[1]
            whole = Box((*box.start[:-1], box.start[-1] // unit), (*box.shape[:-1], row))
            done = 0
            for some in cut(whole, max(row, SCRATCH_BYTES // 4)):
                rows = read_box(source, some).view(-1, row)
                # Through NumPy, since PyTorch would start a team of threads beside those that compute.
                part.numpy()[done : done + len(rows)] = rows.numpy()
                done += len(rows)

    def _parts(self, stored: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows = stored.view(-1, self.stored_bytes(self.width))
        code_bytes = self.width // self.scheme.values_per_byte
        return rows[:, :code_bytes], rows[:, code_bytes:].view(self.scheme.scale_dtype)


class Encoded(Slabs):
    """A frozen weight of `geometry` and `dtype`, which `codec` decodes from `stored`.

    `allocate(geometry, dtype)` makes a blank weight that the ranks share as they are to share this one.
    """

    def __init__(
        self,
        codec: Codec,
        geometry: Geometry,
        dtype: torch.dtype,
        allocate: Callable[[Geometry, torch.dtype], Slabs],
        stored: Slabs | None = None,
    ) -> None:
        self.stored = allocate(codec.stored_geometry(geometry), codec.dtype) if stored is None else stored
        super().__init__(self.stored.store, geometry, dtype, self.stored.key)
        self.codec = codec
        self.collective = self.stored.collective
        self._allocate = allocate

    def read(self, index: int) -> torch.Tensor:
        return self._decoded(index, self.stored.read(index))

    def read_for_matmul(self, index: int) -> torch.Tensor:
        if isinstance(self.codec, PlainCodec) and not (self.turn and self.collective):
            return self.stored.read(index)  # the matrix product upcasts a 16-bit operand as it reads it
        return self.read_for_compute(index)

    def _decoded(self, index: int, stored: torch.Tensor) -> torch.Tensor:
        values = self._scratch(index)
        self.codec.decode(stored, values)
        return values

    @contextlib.contextmanager
    def edit(self, index: int, access: Access = Access.UPDATE) -> Iterator[torch.Tensor]:
        """An edit is never rounded: where the codec cannot hold it, the weight stops being encoded."""
        values = self._scratch(index) if access is Access.REPLACE else self.read(index)
        yield values
        if isinstance(self, Encoded):  # another edit that was open at the same time may have ended that
            if isinstance(self.codec, PlainCodec):
                encoded = self.stored._scratch(index).copy_(values)
            else:  # new codes would hardly ever hold an edit exactly, but the old ones hold one that changed nothing
                encoded = self.stored.read(index)
            if self._decoded(index, encoded).equal(values):
                self.stored.write(index, encoded)
                return
            self.decode_for_good()
        self.write(index, values)

    def fill_from(self, source: Slabs) -> None:
        if isinstance(source, Encoded) and source.codec == self.codec:
            self.stored.fill_from(source.stored)
        else:
            super().fill_from(source)

    def empty_like(self, key: Hashable = None) -> Slabs:
        return Encoded(self.codec, self.geometry, self.dtype, self._allocate, self.stored.empty_like(key))

    def decode_for_good(self) -> None:
        """Becomes an ordinary weight, which can hold any value and can train. Needs no other rank."""
        decoded = self._allocate(self.geometry, self.dtype)
        old = held_here(self.stored)
        new = held_here(decoded)
        for index in range(len(old.geometry)):
            self.codec.decode(old.read(index), new.fetch(index, Access.REPLACE))
        # Every view of the weight refers to this object, so it is the one that has to change.
        self.__class__, decoded.__class__ = type(decoded), type(self)  # type: ignore[assignment]
        self.__dict__, decoded.__dict__ = decoded.__dict__, self.__dict__


def int8_slab(weight: Slabs, index: int) -> Int8Matrix | None:
    """A slab as the operand of a product in 8 bits, or None unless the weight is kept in the scheme INT8."""
    if not (
        isinstance(weight, Encoded) and isinstance(weight.codec, BlockCodec) and weight.codec.scheme is Scheme.INT8
    ):
        return None
    box = weight.geometry.boxes[index]
    if weight.on_compute is not None:
        weight.on_compute(box.numel)
    if weight.turn is not None and weight.collective:
        return weight.codec.as_matrix(weight.turn.read(weight.stored, index), box.shape)
    return weight.codec.as_matrix(weight.stored.read(index), box.shape)


def held_here(weight: Slabs) -> Stored:
    """The blocks that this rank keeps of a weight: its shard, or all."""
    held = weight.owned if weight.collective else weight
    assert isinstance(held, Stored)
    return held
