"""`MemoryTracer`: follows the stores' ledgers, and counts ordinary tensors beside them by their storages."""

from __future__ import annotations

import contextlib
import gc
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from outgrow import system
from outgrow.errors import InputError
from outgrow.memory.holding import PLAIN, Block, Place, place_of
from outgrow.memory.ledger import KINDS, TIERS, Kind, Ledger, Tier, Traffic, traffic
from outgrow.memory.store import Store

T = TypeVar("T", bound=torch.Tensor | Block)

MOST_SAMPLES = 1024
_FIRST_INTERVAL_SECONDS = 0.001


class Registry:
    """What every tracer counts, whether it is open or yet to be opened. It keeps nothing alive."""

    def __init__(self) -> None:
        self.tracers: list[MemoryTracer] = []  # the open ones
        self.stores: weakref.WeakSet[Store] = weakref.WeakSet()
        self.models: weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[Optimizer]] = weakref.WeakKeyDictionary()

    def add_store(self, store: Store) -> None:
        """Counts the store's blocks, until it is closed or dropped."""
        self.stores.add(store)
        for tracer in self.tracers:
            tracer._follow(store)

    def add_model(self, model: nn.Module, optimizers: Iterable[Optimizer]) -> None:
        """Counts what a prepared model and its optimizers keep in ordinary tensors."""
        self.models[model] = weakref.WeakSet(optimizers)
        for tracer in self.tracers:
            tracer._watch(model)

    def remove_model(self, model: nn.Module) -> None:
        optimizers = self.models.pop(model, ())
        for tracer in self.tracers:
            tracer._unwatch(model, optimizers)

    def clear(self) -> None:
        self.stores.clear()
        self.models.clear()


registry = Registry()


@dataclass(frozen=True)
class Sample:
    """One stretch of time, which ends `seconds` after the tracer was opened.

    `bytes[tier][kind]` is the split at the moment when that tier was fullest, so no peak falls between two samples.
    `resident_bytes` is the whole process, as the system measured it in that stretch.
    """

    seconds: float
    bytes: dict[Tier, dict[Kind, int]]
    resident_bytes: int

    def joined(self, later: Sample) -> Sample:
        fullest = {tier: max(self.bytes[tier], later.bytes[tier], key=lambda row: sum(row.values())) for tier in TIERS}
        return Sample(later.seconds, fullest, max(self.resident_bytes, later.resident_bytes))


class Timeline:
    """Usage over time, in a bounded number of samples. When it is full, neighbours are joined."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._start = time.monotonic()
        self._interval = _FIRST_INTERVAL_SECONDS
        self._samples: list[Sample] = []
        self._open(self._start)

    def _open(self, now: float) -> None:
        self._due = now + self._interval
        self._fullest = {tier: dict(row) for tier, row in self._ledger.bytes.items()}

    def _current(self, now: float) -> Sample:
        return Sample(now - self._start, dict(self._fullest), system.resident_bytes())

    def note(self, grown: Tier | None) -> None:
        """To be called after each entry in the ledger."""
        if (now := time.monotonic()) >= self._due:
            self._samples.append(self._current(now))
            if len(self._samples) >= MOST_SAMPLES:
                self._thin(now)
            self._open(now)
        elif grown is not None and self._ledger.total(grown) > sum(self._fullest[grown].values()):
            self._fullest[grown] = dict(self._ledger.bytes[grown])

    def _thin(self, now: float) -> None:
        self._interval = 2 * (now - self._start) / MOST_SAMPLES
        slots: dict[int, Sample] = {}
        for sample in self._samples:
            slot = int(sample.seconds / self._interval)
            slots[slot] = slots[slot].joined(sample) if slot in slots else sample
        self._samples = list(slots.values())

    def samples(self) -> list[Sample]:
        return [*self._samples, self._current(time.monotonic())]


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
        self._hooks: weakref.WeakKeyDictionary[nn.Module, contextlib.ExitStack] = weakref.WeakKeyDictionary()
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
        if self in registry.tracers:
            raise InputError("This og.MemoryTracer is open already. Nest a second one instead.")
        if registry.stores:
            gc.collect()  # a model that its owner has dropped lingers in cycles
        self._reset()
        self._ended = None
        registry.tracers.append(self)
        self._cleanup.enter_context(register_optimizer_step_post_hook(lambda *_: self._update()))
        for store in list(registry.stores):
            self._follow(store)
        for model in list(registry.models):
            self._watch(model)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._update()
        finally:
            registry.tracers.remove(self)
            self._cleanup.close()
            for store in list(registry.stores):
                store.ledger.followers = tuple(each for each in store.ledger.followers if each != self._enter)
            self._ended = replace(traffic), self._timeline.samples()
            self._entries.clear()
            self._freed = deque()

    def track(self, x: T, kind: Kind = "other") -> T:
        """Counts a tensor's storage, or a block, until it is freed or moved out of. Returns `x`."""
        _check("track", "kind", kind, KINDS)
        if self not in registry.tracers:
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
        self._update()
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
        """Counts `place`, once however many hold it, until its memory dies."""
        with self._lock:
            self._drain()
            key = id(place.memory)
            freed = self._freed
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
                for part in (kind, None):
                    self._peaks[target, part] = max(self._peaks[target, part], self._ledger.total(target, part))
            self._timeline.note(target)

    def _drain(self) -> None:
        """Stops counting the memory that has died."""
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
        hooks = self._hooks[model] = self._cleanup.enter_context(contextlib.ExitStack())
        for parameter in model.parameters():
            if type(parameter) is nn.Parameter and parameter.requires_grad:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._count_gradient))
        self._update()

    def _unwatch(self, model: nn.Module, optimizers: Iterable[Optimizer]) -> None:
        self._hooks.pop(model, contextlib.ExitStack()).close()
        for tensor, _ in _tensors_of(model, optimizers):
            if _is_ordinary(tensor):
                self._remove(place_of(tensor, "og.MemoryTracer"), tensor)

    def _count_gradient(self, parameter: torch.Tensor) -> None:
        self._collect()
        self._count(parameter.grad, "gradients")

    def _count(self, tensor: Any, kind: Kind) -> None:
        if _is_ordinary(tensor):
            self._add(place_of(tensor, "og.MemoryTracer"), tensor, kind)

    def _collect(self) -> None:
        for store in list(registry.stores):
            store.collect()
        with self._lock:
            self._drain()

    def _update(self) -> None:
        """Brings the counts up to date, with the ordinary tensors that prepared models have made meanwhile."""
        if self in registry.tracers:
            self._collect()
            for model, optimizers in list(registry.models.items()):
                for tensor, kind in _tensors_of(model, optimizers):
                    self._count(tensor, kind)

    def _prepare_answer(self, call: str, tier: Tier, kind: Kind | None) -> None:
        _check(call, "tier", tier, TIERS)
        if kind is not None:
            _check(call, "kind", kind, KINDS)
        self._update()


def _is_ordinary(tensor: Any) -> bool:
    return type(tensor) in PLAIN and tensor.layout is torch.strided and not tensor.is_meta


def _tensors_of(model: nn.Module, optimizers: Iterable[Optimizer]) -> Iterator[tuple[Any, Kind]]:
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter:
            yield from ((parameter, "weights"), (parameter.grad, "gradients"))
    yield from ((buffer, "weights") for buffer in model.buffers())
    for optimizer in optimizers:
        for state in optimizer.state.values():
            if isinstance(state, dict):
                yield from ((value, "state") for name, value in state.items() if name != "step")


def _check(call: str, name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"MemoryTracer.{call}(): got {name}={value!r}. Pass one of {', '.join(map(repr, choices))}.")
