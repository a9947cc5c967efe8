"""Everything about a distributed tensor except its data."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from outgrow import comm
from outgrow.errors import InputError
from outgrow.layout import Grid, Layout
from outgrow.tensor.cuts import Axes, Cut, axes_of, length, regular

_cached = functools.lru_cache(maxsize=4096)


@dataclass(frozen=True, eq=False)
class Spec:
    """Sizes and strides are those that plain PyTorch would give the whole tensor, so every rank has the same.

    Specs are interned: build them with `Spec.of`, and compare and hash them by identity.
    """

    mesh: Grid
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    cuts: tuple[Cut, ...]
    partial: Axes

    @staticmethod
    def of(like: Tensor, mesh: Grid, cuts: Sequence[Cut] | None = None, partial: Sequence[str] = ()) -> Spec:
        """The spec of a tensor with the geometry of `like`; replicated by default."""
        cuts = ((),) * like.ndim if cuts is None else tuple(cuts)
        geometry = tuple(like.shape), like.stride(), like.storage_offset(), like.dtype
        return _intern(mesh, *geometry, cuts, tuple(axis for axis in mesh.axes if axis in partial))

    def placed(self, cuts: Sequence[Cut], partial: Sequence[str] = (), mesh: Grid | None = None) -> Spec:
        mesh = mesh or self.mesh
        summed = tuple(axis for axis in mesh.axes if axis in partial)
        return _intern(mesh, self.shape, self.stride, self.offset, self.dtype, tuple(cuts), summed)

    @_cached
    def in_layout(self, layout: Layout) -> Spec:
        shard = layout.resolved(self.ndim).shard
        cuts = [regular(size, shard.get(dim, ())) for dim, size in enumerate(self.shape)]
        return self.placed(cuts, layout.partial, layout.mesh)

    def recut(self, dim: int, cut: Cut) -> Spec:
        return self.placed((*self.cuts[:dim], cut, *self.cuts[dim + 1 :]), self.partial)

    def meta(self) -> Tensor:
        """A tensor with this geometry and no data."""
        extent = 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        storage = torch.empty(self.offset + (extent if self.numel else 0), dtype=self.dtype, device="meta")
        return storage.as_strided(self.shape, self.stride, self.offset)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def axes(self) -> Axes:
        """The axes that split some dim."""
        return tuple(axis for cut in self.cuts for axis in axes_of(cut))

    @functools.cached_property
    def layout(self) -> Layout:
        """The public layout: the same axes on the same dims, in regular cuts."""
        return Layout(self.mesh, {dim: axes_of(cut) for dim, cut in enumerate(self.cuts) if cut}, self.partial)

    @functools.cached_property
    def is_regular(self) -> bool:
        return all(len(cut) < 2 for cut in self.cuts)

    @functools.cached_property
    def present(self) -> bool:
        """Whether this rank is on the mesh. The others hold empty pieces."""
        return comm.rank() in self.mesh

    @functools.cached_property
    def local_shape(self) -> tuple[int, ...]:
        rank = comm.rank()
        if not self.present:
            return self.layout.box(self.shape, rank).shape
        return tuple(length(size, cut, self.mesh, rank) for size, cut in zip(self.shape, self.cuts, strict=True))

    @functools.cached_property
    def dim_order(self) -> tuple[int, ...]:
        """The dims from the outermost in memory to the innermost."""
        return tuple(sorted(range(self.ndim), key=lambda dim: -self.stride[dim]))

    @_cached
    def whole(self) -> Spec:
        return self.placed(((),) * self.ndim)

    def summed(self) -> Spec:
        """With no sum pending, which is also where this tensor's gradient belongs."""
        return self.placed(self.cuts) if self.partial else self

    @_cached
    def dense(self) -> Spec:
        """The spec of a clone."""
        like = self.meta()
        order = torch.contiguous_format if like.is_contiguous() else torch.preserve_format
        return Spec.of(torch.empty_like(like, memory_format=order), self.mesh, self.cuts, self.partial)

    def new_piece(self, device: torch.device) -> Tensor:
        """Uninitialised memory for this rank's piece."""
        if not self.present or not self.numel:
            return torch.empty(self.local_shape, dtype=self.dtype, device=device)
        return torch.empty_permuted(self.local_shape, self.dim_order, dtype=self.dtype, device=device)


_SPECS: weakref.WeakValueDictionary[tuple[object, ...], Spec] = weakref.WeakValueDictionary()
_INTERNING = threading.Lock()  # or two threads could each make a spec, and those would compare unequal


def _intern(*fields: object) -> Spec:
    spec = _SPECS.get(fields)
    if spec is None:
        with _INTERNING:
            spec = _SPECS.setdefault(fields, Spec(*fields))  # type: ignore[arg-type]
    return spec


def checked_layout(layout: object, call: str) -> Layout:
    if not isinstance(layout, Layout) or not isinstance(layout.mesh, comm.Mesh):
        raise InputError(f"{call}(): got {layout!r} as the layout. Pass an og.Layout on an og.Mesh.")
    return layout


def require_present(spec: Spec, call: str) -> None:
    if not spec.present:
        raise InputError(
            f"{call}(): needs the values of a tensor on {spec.mesh}, and rank {comm.rank()} is not on that mesh. "
            "Call it on the mesh's ranks only, or redistribute the tensor to a mesh with this rank."
        )
