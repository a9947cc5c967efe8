"""`MemoryTracer`: follows the stores' ledgers, and counts ordinary tensors beside them by their storages."""

from __future__ import annotations

import contextlib
import gc
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from outgrow.errors import InputError
from outgrow.memory.holding import PLAIN, Block, Place, place_of
from outgrow.memory.ledger import KINDS, TIERS, Kind, Ledger, Tier, Traffic, traffic
from outgrow.memory.store import Store
from outgrow.memory.timeline import Sample, Timeline

T = TypeVar("T", bound=torch.Tensor | Block)

open_tracers: list[MemoryTracer] = []
_stores: weakref.WeakSet[Store] = weakref.WeakSet()
_models: weakref.WeakKeyDictionary[nn.Module, weakref.ref[torch.optim.Optimizer] | None] = weakref.WeakKeyDictionary()


def announce_store(store: Store) -> None:
    """Has every tracer, open or yet to be opened, count the store's blocks."""
    _stores.add(store)
    for tracer in open_tracers:
        tracer._follow(store)


def announce_model(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
    """The same for what a prepared model keeps in ordinary tensors."""
    _models[model] = None if optimizer is None else weakref.ref(optimizer)
    for tracer in open_tracers:
        tracer._watch(model)


@dataclass(slots=True)
class _Entry:
    tier: Tier
    kind: Kind
    nbytes: int
    reference: object  # weak; its callback reports the memory's end
    holders: set[int] = field(default_factory=set)


class MemoryTracer:
    """Counts prepared models, and what is given to `track`, in bytes. Its figures stay readable after it is closed."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._cleanup = contextlib.ExitStack()
        self._reset()
        self._ended: tuple[Traffic, list[Sample]] | None = self._started, []

    def _reset(self) -> None:
        self._ledger = Ledger()
        self._timeline = Timeline(self._ledger)
        self._peaks: dict[tuple[Tier, Kind | None], int] = {(t, k): 0 for t in TIERS for k in (*KINDS, None)}
        self._entries: dict[int, _Entry] = {}
        # Memory dies at any moment and in any thread, so its callback only queues the news.
        self._freed: deque[int] = deque()
        self._started = replace(traffic)

    def __enter__(self) -> MemoryTracer:
        if self in open_tracers:
            raise InputError("This og.MemoryTracer is open already. Nest a second one instead.")
        if _stores:
            gc.collect()  # a model that its owner has dropped lingers in cycles
        self._reset()
        self._ended = None
        open_tracers.append(self)
        self._cleanup.enter_context(register_optimizer_step_post_hook(lambda *_: self._look()))
        for store in list(_stores):
            self._follow(store)
        for model in list(_models):
            self._watch(model)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._look()
        finally:
            open_tracers.remove(self)
            self._cleanup.close()
            for store in list(_stores):
                store.ledger.followers = tuple(each for each in store.ledger.followers if each != self._enter)
            self._ended = replace(traffic), self._timeline.samples()
            self._entries.clear()
            self._freed = deque()

    def track(self, x: T, kind: Kind = "other") -> T:
        """Counts a tensor's storage, or a block, until it is freed or moved out of. Returns `x`."""
        _check("track", "kind", kind, KINDS)
        if self not in open_tracers:
            raise InputError("MemoryTracer.track(): the tracer is not open. Call it inside `with og.MemoryTracer()`.")
        self._collect()
        self._add(place_of(x, "MemoryTracer.track()"), x, kind)
        return x

    def usage(self, tier: Tier, kind: Kind | None = None) -> int:
        """Bytes in `tier` now. What is in several tiers counts in the fastest."""
        self._prepare_answer("usage", tier, kind)
        return self._ledger.total(tier, kind)

    def peak(self, tier: Tier, kind: Kind | None = None) -> int:
        """The most that `usage` has been."""
        self._prepare_answer("peak", tier, kind)
        return self._peaks[tier, kind]

    def timeline(self) -> list[Sample]:
        """At most 1,024 samples, which cover all the time that the tracer has been open."""
        self._look()
        with self._lock:
            return self._timeline.samples() if self._ended is None else list(self._ended[1])

    @property
    def disk_read_bytes(self) -> int:
        return self._traffic.read_bytes - self._started.read_bytes

    @property
    def disk_written_bytes(self) -> int:
        return self._traffic.written_bytes - self._started.written_bytes

    @property
    def disk_wait_seconds(self) -> float:
        """How long compute has stood still for spill files."""
        return self._traffic.waited_seconds - self._started.waited_seconds

    @property
    def _traffic(self) -> Traffic:
        return traffic if self._ended is None else self._ended[0]

    def _add(self, place: Place, holder: object, kind: Kind) -> None:
        with self._lock:
            self._drain()
            key, freed = id(place.memory), self._freed
            if (entry := self._entries.get(key)) is None:
                reference = weakref.ref(place.memory, lambda _: freed.append(key))
                entry = self._entries[key] = _Entry(place.tier, kind, place.nbytes, reference)
                self._enter(kind, place.nbytes, None, place.tier)
            entry.holders.add(id(holder))

    def _remove(self, place: Place, holder: object) -> Kind | None:
        """Stops counting `place` unless something else that is tracked holds it. Returns its kind, if it counted."""
        with self._lock:
            self._drain()
            if (entry := self._entries.get(id(place.memory))) is None:
                return None
            entry.holders.discard(id(holder))
            if not entry.holders:
                del self._entries[id(place.memory)]
                self._enter(entry.kind, entry.nbytes, entry.tier, None)
            return entry.kind

    def _enter(self, kind: Kind, nbytes: int, source: Tier | None, target: Tier | None) -> None:
        with self._lock:
            if self._ended is not None:
                return
            if target is not None:
                self._drain()
            self._ledger.enter(kind, nbytes, source, target)
            if target is not None:
                row, peaks = self._ledger.bytes[target], self._peaks
                peaks[target, kind] = max(peaks[target, kind], row[kind])
                peaks[target, None] = max(peaks[target, None], sum(row.values()))
            self._timeline.note(target)

    def _drain(self) -> None:
        while self._freed:
            if (entry := self._entries.pop(self._freed.popleft(), None)) is not None:
                self._enter(entry.kind, entry.nbytes, entry.tier, None)

    def _follow(self, store: Store) -> None:
        with store.quiet() as ledger:
            if self._enter not in ledger.followers:
                ledger.followers += (self._enter,)
                for tier, row in ledger.bytes.items():
                    for kind, nbytes in row.items():
                        self._enter(kind, nbytes, None, tier)

    def _watch(self, model: nn.Module) -> None:
        for parameter in model.parameters():
            if type(parameter) is nn.Parameter and parameter.requires_grad:
                self._cleanup.enter_context(parameter.register_post_accumulate_grad_hook(self._count_gradient))
        self._look()

    def _count_gradient(self, parameter: torch.Tensor) -> None:
        self._collect()
        self._count(parameter.grad, "gradients")

    def _count(self, tensor: Any, kind: Kind) -> None:
        if type(tensor) in PLAIN and tensor.layout is torch.strided and not tensor.is_meta:
            self._add(place_of(tensor, "og.MemoryTracer"), tensor, kind)

    def _collect(self) -> None:
        for store in list(_stores):
            store.collect()
        with self._lock:
            self._drain()

    def _look(self) -> None:
        if self in open_tracers:
            self._collect()
            for model, reference in list(_models.items()):
                for tensor, kind in _tensors_of(model, reference() if reference else None):
                    self._count(tensor, kind)

    def _prepare_answer(self, call: str, tier: Tier, kind: Kind | None) -> None:
        _check(call, "tier", tier, TIERS)
        if kind is not None:
            _check(call, "kind", kind, KINDS)
        self._look()


def _tensors_of(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> Iterator[tuple[Any, Kind]]:
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter:
            yield from ((parameter, "weights"), (parameter.grad, "gradients"))
    yield from ((buffer, "weights") for buffer in model.buffers())
    for state in optimizer.state.values() if optimizer else ():
        if isinstance(state, dict):
            yield from ((value, "state") for name, value in state.items() if name != "step")


def _check(call: str, name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"MemoryTracer.{call}(): got {name}={value!r}. Pass one of {', '.join(map(repr, choices))}.")
