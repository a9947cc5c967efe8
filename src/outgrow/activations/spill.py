"""Moves the tensors that autograd saves for backward into the store."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from outgrow.activations.remat import Cookbook, Recipe, checksum, origin
from outgrow.memory import KIB, MIB, Access, Store, storage_users
from outgrow.params import Geometry, Handle, Stored, span
from outgrow.tensor import DTensor, taken_apart

_SLAB_BYTES = 16 * MIB
_DEVICE_SLAB_BYTES = 256 * MIB
_SMALLEST_BYTES = 16 * KIB
_ALIGNMENT_BYTES = 64
_LARGEST_COPIED_OPERAND_BYTES = 64 * KIB
_DEEPEST_RECIPE = 2
# For how many saves a tensor waits for the operands of its recipe to go out of use.
_PATIENCE = 24


class _Kept:
    """The bytes of one storage that saved tensors cover: in place at first, in the store once nothing else uses them.

    Waiting for that copies each storage once, never copies what would stay resident anyway, and picks up writes made
    after the save that bump no version counter, as some operators make to their own workspace.
    """

    def __init__(
        self, storage: torch.UntypedStorage, origin: tuple[Callable[..., torch.Tensor], list[Any]] | None
    ) -> None:
        self.data: torch.UntypedStorage | Stored | Recipe = storage
        self.origin = origin
        self.patience = _PATIENCE
        self.first, self.end = storage.nbytes(), 0

    def cover(self, first: int, end: int) -> None:
        self.first, self.end = min(self.first, first - first % _ALIGNMENT_BYTES), max(self.end, end)

    def awaits_operands(self) -> bool:
        """An operand that is still in use could yet change, and the recipe with it."""
        self.patience -= 1
        operands = self.origin[1] if self.origin and self.patience > 0 else ()
        return any(isinstance(saved, _Saved) and saved.in_use and not saved.is_small for saved in operands)

    def find_recipe(self, book: Cookbook) -> bool:
        assert isinstance(self.data, torch.UntypedStorage)
        (operator, packed), self.origin = self.origin or (None, []), None
        if (
            operator is None
            or not book.trusted
            or not all(type(s) is _Saved and s.unchanged and (s.is_small or s.is_away) for s in packed)
        ):
            return False
        depth = 1 + max(s.kept.data.depth if s.kept and isinstance(s.kept.data, Recipe) else 0 for s in packed)
        operands = tuple(s.unpack if s.is_away else s.copy().detach for s in packed)
        recipe = Recipe(book, operator, operands, depth, checksum(self.data))
        if depth > _DEEPEST_RECIPE or (not book.proven and recipe.attempt() is None):
            return False
        self.data = recipe
        return True

    def move_to(self, store: Store, key: object) -> None:
        assert isinstance(self.data, torch.UntypedStorage)
        raw = torch.empty(0, dtype=torch.uint8, device=self.data.device).set_(self.data)[self.first : self.end]
        geometry = Geometry.of(raw, _SLAB_BYTES if store.accelerator is None else _DEVICE_SLAB_BYTES)
        stored = Stored(store, geometry, torch.uint8, "activations", key)
        for index in range(len(stored.geometry)):
            stored.fetch(index, Access.REPLACE).copy_(stored.geometry.part(index, raw))
        self.data = stored

    def storage(self) -> tuple[torch.UntypedStorage, int]:
        """The bytes, and how many of the original storage's come before them."""
        if isinstance(self.data, torch.UntypedStorage):
            return self.data, 0
        if isinstance(self.data, Recipe):
            return self.data.make(), 0
        with self.data.joined(range(len(self.data.geometry)), Access.READ) as flat:
            return flat.untyped_storage(), self.first


class _Saved:
    """Hooks turn off PyTorch's check that a saved tensor has not changed, so this makes it."""

    __slots__ = ("alias", "kept", "layout", "version")

    def __init__(self, tensor: torch.Tensor, kept: _Kept | None) -> None:
        self.alias, self.version, self.kept = tensor.detach(), tensor._version, kept
        self.layout = (tensor.storage_offset(), tensor.shape, tensor.stride()) if kept else None
        if kept:
            # The alias goes on sharing the tensor's version counter, but no longer its memory.
            self.alias.data = tensor.new_empty(0)

    @property
    def unchanged(self) -> bool:
        return self.alias._version == self.version

    @property
    def in_use(self) -> bool:
        return self.kept is not None and isinstance(self.kept.data, torch.UntypedStorage)

    @property
    def is_away(self) -> bool:
        return self.kept is not None and not self.in_use

    @property
    def is_small(self) -> bool:
        """And this rank's to read when it likes."""
        if isinstance(self.alias, DTensor) or (isinstance(self.alias, Handle) and self.alias.source.collective):
            return False
        numel = self.layout[1].numel() if self.layout else self.alias.numel()
        return numel * self.alias.dtype.itemsize <= _LARGEST_COPIED_OPERAND_BYTES

    def copy(self) -> torch.Tensor:
        return self.unpack().clone()

    def unpack(self) -> torch.Tensor:
        if not self.unchanged:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: a "
                f"{self.alias.dtype} tensor is at version {self.alias._version}; expected version {self.version}. "
                "Change a copy of it, or change it after backward."
            )
        if self.kept is None or self.layout is None:
            return self.alias
        (storage, skipped), (offset, shape, stride) = self.kept.storage(), self.layout
        return self.alias.new_empty(0).set_(storage, offset - skipped // self.alias.dtype.itemsize, shape, stride)


class _SavedPiece(_Saved):
    """A distributed tensor: its version counter, this rank's piece, and the way back."""

    def __init__(self, shell: DTensor, piece: _Saved, rebuild: Callable[[torch.Tensor], DTensor]) -> None:
        self.alias, self.version, self.kept, self.layout = shell, shell._version, None, None
        self._piece, self._rebuild = piece, rebuild

    def unpack(self) -> torch.Tensor:
        super().unpack()
        return self._rebuild(self._piece.unpack())


class Activations:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._smallest_bytes = 1 if store.cache_bytes == 0 else _SMALLEST_BYTES
        self._waiting: weakref.WeakValueDictionary[int, _Kept] = weakref.WeakValueDictionary()
        self._book = Cookbook()
        self._count = 0
        self.most_bytes = 0

    @contextlib.contextmanager
    def storing(self) -> Iterator[None]:
        # Hooks that are already in force belong to the user, or to a checkpoint around the model, and come first.
        autograd: Any = torch._C._autograd
        if not autograd._saved_tensors_hooks_is_enabled() or autograd._top_saved_tensors_default_hooks(True):
            yield
            return
        if not self._store.usage(None, "activations"):
            self._count = 0
        evicting = self._store.has_evicted  # else part of this call tries no recipes
        with torch.autograd.graph.saved_tensors_hooks(self._pack, lambda saved: saved.unpack()):
            yield
        self._sweep(last=True)
        self._book.proven = evicting
        self.most_bytes = max(self.most_bytes, self._store.usage(None, "activations"))

    def _pack(self, tensor: torch.Tensor) -> _Saved:
        self._sweep()
        if isinstance(tensor, DTensor) and (parts := taken_apart(tensor)) is not None:
            return _SavedPiece(parts[0], self._pack(parts[1]), parts[2])
        if (
            type(tensor) is not torch.Tensor
            or tensor.layout != torch.strided
            or tensor.device != self._store.device
            or tensor.is_nested
            or tensor.is_quantized
            or tensor.is_conj()
            or tensor.is_neg()
            or tensor._is_zerotensor()
            or not tensor.numel()
            or tensor.untyped_storage().nbytes() < self._smallest_bytes
        ):
            return _Saved(tensor, None)
        storage = tensor.untyped_storage()
        if (kept := self._waiting.get(storage._cdata)) is None:
            # A recipe's checksum would make the host wait for a GPU.
            cooks = self._store.has_evicted and self._store.accelerator is None
            kept = self._waiting[storage._cdata] = _Kept(storage, origin(tensor) if cooks else None)
        kept.cover(*(edge * tensor.dtype.itemsize for edge in span(tensor)))
        return _Saved(tensor, kept)

    def _sweep(self, *, last: bool = False) -> None:
        for address, kept in list(self._waiting.items()):
            unused = isinstance(kept.data, torch.UntypedStorage) and not storage_users(kept.data)
            if unused and (last or not kept.awaits_operands()):
                self._count += 1
                del self._waiting[address]
                if not kept.find_recipe(self._book):
                    kept.move_to(self._store, (id(self), self._count))
