"""A model's store: choosing it, and bringing it under its budgets while the weights move in."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from outgrow import devices, system
from outgrow.memory import MARGIN_BYTES, DeviceStore, Store, trim_heap
from outgrow.planning.plans import Plan


def store_for(plan: Plan, budgeted: Store | None) -> Store:
    """A new store, or the `budgeted` one of an earlier model, since a process has only one budget."""
    store = budgeted
    if store is None:
        gpu = devices.accelerator_for(plan.device)
        store = Store(plan.disk, device=plan.device) if gpu is None else DeviceStore(gpu, plan.disk)
    if plan.disk is not None:
        store.spill_to(plan.disk, plan.disk_bytes)
    caches = [cache for cache in (store.cache_bytes, plan.host_cache_bytes) if cache is not None]
    store.cache_bytes = min(caches, default=None)
    return store


@contextlib.contextmanager
def loading(store: Store, plan: Plan) -> Iterator[None]:
    """Around the move of a model into `store`, which afterwards holds the plan's budgets."""
    with _loading_host(store, plan), _loading_device(store, plan):
        yield


def close_if_empty(store: Store) -> None:
    """Ends the store's threads and spill file, unless a copy of the model or of a state dict still has data there."""
    gc.collect()
    if store.usage(None) == 0:
        store.close()


@contextlib.contextmanager
def _loading_host(store: Store, plan: Plan) -> Iterator[None]:
    """A model built in memory may start above the ceiling, so the process is measured afresh once it has moved."""
    if plan.memory_bytes is None:
        yield
        return
    cache_bytes = store.cache_bytes
    if system.resident_bytes() - store.pool.nbytes + 2 * MARGIN_BYTES < plan.memory_bytes:
        store.limit_host(plan.memory_bytes)
    else:
        store.budget = None
        store.cache_bytes = 0
    try:
        store.settle()
        yield
    finally:
        trim_heap()
        store.limit_host(plan.memory_bytes)
        store.cache_bytes = cache_bytes
    store.settle()
    store.make_room(MARGIN_BYTES, "The model, with all that can be on disk there,")


@contextlib.contextmanager
def _loading_device(store: Store, plan: Plan) -> Iterator[None]:
    """Likewise for a model that was built on the GPU: until it has moved, the limit counts from what is there."""
    if not isinstance(store, DeviceStore) or (limit := plan.device_memory_bytes) is None:
        yield
        return
    outside = store.accelerator.used_bytes() - store.device_pool.nbytes
    store.limit_device(limit if outside < limit // 2 else limit + outside).expect("loading", (1,))
    try:
        yield
    finally:
        store.limit_device(limit)
    store.make_compute_room(0, "The model, with all that can leave the GPU gone,")
