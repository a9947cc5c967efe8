"""Moves the tensors that autograd saves for backward into the store.

A saved storage stays in place until nothing else uses it, which each later save checks. Waiting copies each storage
once, never copies what would stay resident anyway, and picks up writes that bump no version counter, as some operators
make to their own workspace.
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Iterator

import torch

from outgrow.activations.remat import Origin, Remat, RematRules, origin_of, storage_checksum
from outgrow.activations.saved import SavedShard, SavedTensor, hooks_allowed, hooks_in_force, is_plain
from outgrow.memory import KIB, MIB, Access, Store, storage_users
from outgrow.params import Geometry, Handle, Stored, span
from outgrow.tensor import DTensor, taken_apart

_SLAB_BYTES = 16 * MIB
_DEVICE_SLAB_BYTES = 256 * MIB
_SMALLEST_BYTES = 16 * KIB
_ALIGNMENT_BYTES = 64
_LARGEST_COPIED_OPERAND_BYTES = 64 * KIB
_DEEPEST_REMAT = 2
# For how many saves a storage is checked at each one, and for how many more it waits for the operands of its `Remat`.
_PATIENCE = 24


class _SavedStorage:
    """The bytes from `first` to `end` of one storage, which saved tensors cover: in place, stored or to be computed."""

    def __init__(self, storage: torch.UntypedStorage, origin: Origin | None) -> None:
        self.data: torch.UntypedStorage | Stored | Remat = storage
        self.origin = origin
        self.checks_in_use = self.checks_unused = 0
        self.first = storage.nbytes()
        self.end = 0

    def awaits_operands(self) -> bool:
        """Whether an operand is still in use. It could yet change, and then would not give this storage again."""
        if self.origin is None or self.checks_unused >= _PATIENCE:
            return False
        return any(isinstance(saved, _Saved) and saved.in_use and not saved.is_small for saved in self.origin[1])

    def try_remat(self, rules: RematRules) -> bool:
        """Gives the bytes up if they can be computed again, and says whether it did."""
        assert isinstance(self.data, torch.UntypedStorage)
        if self.origin is None or not rules.trusted:
            return False
        operator, packed = self.origin
        if not all(type(saved) is _Saved and saved.unchanged and (saved.is_small or saved.is_away) for saved in packed):
            return False
        depths = [saved.storage.data.depth for saved in packed if saved.is_away and type(saved.storage.data) is Remat]
        operands = [saved.unpack if saved.is_away else saved.copy().detach for saved in packed]
        remat = Remat(rules, operator, operands, 1 + max(depths, default=0), storage_checksum(self.data))
        if remat.depth > _DEEPEST_REMAT or (not rules.proven and remat.attempt() is None):
            return False
        self.data = remat
        return True

    def move_to(self, store: Store, key: object) -> None:
        assert isinstance(self.data, torch.UntypedStorage)
        raw = torch.empty(0, dtype=torch.uint8, device=self.data.device).set_(self.data)[self.first : self.end]
        geometry = Geometry.of(raw, _SLAB_BYTES if store.accelerator is None else _DEVICE_SLAB_BYTES)
        stored = Stored(store, geometry, torch.uint8, "activations", key)
        for index in range(len(geometry)):
            stored.fetch(index, Access.REPLACE).copy_(geometry.part(index, raw))
        self.data = stored

    def read(self) -> tuple[torch.UntypedStorage, int]:
        """The bytes, and how many of the original storage's come before them."""
        if isinstance(self.data, torch.UntypedStorage):
            return self.data, 0
        if isinstance(self.data, Remat):
            return self.data.compute(), 0
        with self.data.joined(range(len(self.data.geometry)), Access.READ) as flat:
            return flat.untyped_storage(), self.first


class _Saved(SavedTensor):
    """A saved tensor that is a view of `storage`, or else is held as it is."""

    def __init__(self, tensor: torch.Tensor, storage: _SavedStorage | None = None) -> None:
        super().__init__(tensor)
        self.storage = storage
        if storage is not None:
            self.view = (tensor.storage_offset(), tensor.shape, tensor.stride())
            self.drop_data()

    @property
    def in_use(self) -> bool:
        return self.storage is not None and isinstance(self.storage.data, torch.UntypedStorage)

    @property
    def is_away(self) -> bool:
        return self.storage is not None and not self.in_use

    @property
    def is_small(self) -> bool:
        """Whether the tensor is small, and readable without a collective."""
        if isinstance(self.alias, DTensor) or (isinstance(self.alias, Handle) and self.alias.source.collective):
            return False
        numel = self.view[1].numel() if self.storage else self.alias.numel()
        return numel * self.alias.dtype.itemsize <= _LARGEST_COPIED_OPERAND_BYTES

    def copy(self) -> torch.Tensor:
        # Outside forward, `clone()` of a 16-bit weight gives its fp32 master.
        return self.unpack().to(self.alias.dtype, copy=True)

    def unpack(self) -> torch.Tensor:
        self.check_version()
        if self.storage is None:
            return self.alias
        storage, skipped_bytes = self.storage.read()
        offset, shape, stride = self.view
        return self.alias.new_empty(0).set_(storage, offset - skipped_bytes // self.alias.dtype.itemsize, shape, stride)


class ActivationStore:
    """One model's saved activations. `most_bytes` is the most that they have taken in the store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._smallest_bytes = 1 if store.cache_bytes == 0 else _SMALLEST_BYTES
        self._in_place: weakref.WeakValueDictionary[int, _SavedStorage] = weakref.WeakValueDictionary()  # by address
        self._recent: list[weakref.ref[_SavedStorage]] = []
        self._long_lived: deque[weakref.ref[_SavedStorage]] = deque()
        self._rules = RematRules()
        self._saves = self._moves = self.most_bytes = 0

    @contextlib.contextmanager
    def storing(self) -> Iterator[None]:
        """Takes what autograd saves within this."""
        # Hooks that are already in force belong to the user, or to a checkpoint around the model, and come first.
        if not hooks_allowed() or hooks_in_force():
            yield
            return
        if not self._store.usage(None, "activations"):
            self._moves = 0
        evicting = self._store.has_evicted  # else part of this call tries no rematerialisation
        earlier_saves = self._saves
        with torch.autograd.graph.saved_tensors_hooks(self._pack, lambda saved: saved.unpack()):
            yield
        self._sweep(_PATIENCE + self._saves - earlier_saves, last=True)
        self._rules.proven = evicting
        self.most_bytes = max(self.most_bytes, self._store.usage(None, "activations"))

    def _pack(self, tensor: torch.Tensor) -> SavedTensor:
        self._saves += 1
        self._sweep(_PATIENCE)
        if isinstance(tensor, DTensor) and (parts := taken_apart(tensor)) is not None:
            return SavedShard(parts[0], self._pack(parts[1]), parts[2])
        movable = is_plain(tensor) and tensor.device == self._store.device
        if not movable or (storage := tensor.untyped_storage()).nbytes() < self._smallest_bytes:
            return _Saved(tensor)
        if (saved := self._in_place.get(storage._cdata)) is None:
            # The checksum of a `Remat` would make the host wait for a GPU.
            remats = self._store.has_evicted and self._store.accelerator is None
            saved = self._in_place[storage._cdata] = _SavedStorage(storage, origin_of(tensor) if remats else None)
            self._recent.append(weakref.ref(saved))
        first, end = (edge * tensor.dtype.itemsize for edge in span(tensor))
        saved.first = min(saved.first, first - first % _ALIGNMENT_BYTES)
        saved.end = max(saved.end, end)
        return _Saved(tensor, saved)

    def _sweep(self, turns: int, *, last: bool = False) -> None:
        """Moves what went out of use. Checks the recent storages, and to bound the work only `turns` of the others."""
        due = [self._long_lived.popleft() for _ in range(min(turns, len(self._long_lived)))] + self._recent
        self._recent = []
        for saved in filter(None, (reference() for reference in due)):
            assert isinstance(saved.data, torch.UntypedStorage)
            if storage_users(saved.data):
                saved.checks_in_use += 1
                (self._recent if saved.checks_in_use < _PATIENCE else self._long_lived).append(weakref.ref(saved))
            elif not last and saved.awaits_operands():
                saved.checks_unused += 1
                self._recent.append(weakref.ref(saved))
            else:
                self._moves += 1
                del self._in_place[saved.data._cdata]
                if not saved.try_remat(self._rules):
                    saved.move_to(self._store, (id(self), self._moves))
                saved.origin = None
