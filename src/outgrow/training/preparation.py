"""`prepare` and `plan`: each feature is one step, in the order in which they apply."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar, overload

import torch
from torch import nn

from outgrow import comm, system
from outgrow.checkpoint import open_weights
from outgrow.errors import InputError
from outgrow.memory import MARGIN_BYTES, Budget, Store, format_size, free_bytes, spill_folder
from outgrow.optim.optimizer import NativeOptimizer
from outgrow.training.convert import check_values_exist, convert, has_16_bit_weights
from outgrow.training.handles import Handle
from outgrow.training.inventory import take_inventory
from outgrow.training.optimizer import PreparedOptimizer
from outgrow.training.options import DTYPES, Options
from outgrow.training.planner import Machine, Plan, make_plan
from outgrow.training.scaler import LossScaler, Scale
from outgrow.training.scope import Scope
from outgrow.training.widen import fastest_precision

M = TypeVar("M", bound=nn.Module)
# The ceiling is the process's, so the models that are alive share the store that holds it.
_stores: weakref.WeakKeyDictionary[nn.Module, Store] = weakref.WeakKeyDictionary()


@overload
def prepare(model: M, optimizer: torch.optim.Optimizer, **options: Any) -> tuple[M, PreparedOptimizer]: ...
@overload
def prepare(model: M, optimizer: None = None, **options: Any) -> tuple[M, None]: ...
def prepare(
    model: M, optimizer: torch.optim.Optimizer | None = None, **options: Any
) -> tuple[M, PreparedOptimizer | None]:
    """Makes `model` train in the given precision and budget. Changes it in place; use the optimizer that comes back.

    With `optimizer=None` the model is frozen. The options are listed in docs/training.md.
    """
    checked = Options.parse(options)
    chosen = _plan(model, optimizer, checked)
    if model in _stores or isinstance(optimizer, PreparedOptimizer):
        raise InputError("og.prepare(): this model or optimizer is prepared already. Prepare each of them once.")
    if chosen.refusal is not None:
        raise chosen.refusal
    casts = chosen.precision != "fp32" or has_16_bit_weights(model)
    with contextlib.ExitStack() as stack:
        readers = {} if checked.weights is None else stack.enter_context(open_weights(checked.weights)).bind(model)
        check_values_exist(model, readers)
        store = _store_for(chosen)
        if optimizer is None:
            model.requires_grad_(False)
        with _loading(store, chosen):
            convert(model, chosen, store, readers)
    _stores[model] = store
    moves = checked.device is not None or chosen.device.type != "cpu"
    scope = Scope(
        store, chosen.activations, DTYPES[chosen.precision] if casts else None, chosen.device if moves else None
    )
    scope.install(model)
    if optimizer is None:
        return model, None
    scale = Scale.start(checked.scaler or (LossScaler() if chosen.precision == "fp16" else None))
    max_grad_norm = checked.max_grad_norm or (
        optimizer.max_grad_norm if isinstance(optimizer, NativeOptimizer) else None
    )
    return model, PreparedOptimizer(optimizer, model, scope, chosen, scale, max_grad_norm)


def plan(model: nn.Module, optimizer: torch.optim.Optimizer | None = None, **options: Any) -> Plan:
    """What `prepare` would do with these arguments. Changes nothing; a budget that is too small shows in `.fits`."""
    return _plan(model, optimizer, Options.parse(options))


def _plan(model: nn.Module, optimizer: torch.optim.Optimizer | None, options: Options) -> Plan:
    entries = take_inventory(model, optimizer)
    devices = [entry.device for entry in entries if entry.device.type != "meta"]
    device = options.device or (devices[0] if devices else comm.device())
    if options.precision == "auto":
        options = replace(options, precision=fastest_precision(device))
    shared = _budgeted_store()
    options = _joining(options, shared)
    spills = options.memory is not None or options.host_cache is not None or options.activations == "spill"
    if spills and device.type != "cpu":
        raise InputError(f"og.prepare(): a budget needs the CPU to compute, not {device}. Pass device='cpu'.")
    disk = spill_folder(options.disk) if spills else None
    own = sum(p.nbytes for p in model.parameters() if p.is_cpu and p.layout == torch.strided and type(p) is not Handle)
    process = system.resident_bytes() - own - (shared.pool.nbytes if shared else 0)
    machine = Machine(
        device=device, process_bytes=max(process, 0), disk=disk, disk_free_bytes=free_bytes(disk) if disk else 0
    )
    return make_plan(entries, options, machine)


def _budgeted_store() -> Store | None:
    if any(store.budget for store in _stores.values()):
        gc.collect()  # a model that its owner has dropped lingers in cycles
    return next((store for store in _stores.values() if store.budget), None)


def _joining(options: Options, shared: Store | None) -> Options:
    if shared is None:
        return options
    assert shared.budget is not None and shared.disk is not None
    limit, folder = shared.budget.limit_bytes, shared.disk.folder
    if options.memory not in (None, limit) or (options.disk is not None and spill_folder(options.disk) != folder):
        raise InputError(
            f"og.prepare(): this process already runs under memory={format_size(limit)} and disk={str(folder)!r}, "
            "which later models share. Pass the same or leave them out, or delete the earlier model first."
        )
    return replace(options, memory=limit, disk=folder)


def _store_for(chosen: Plan) -> Store:
    store = _budgeted_store() or Store(chosen.disk, device=chosen.device)
    caches = [cache for cache in (store.cache_bytes, chosen.host_cache_bytes) if cache is not None]
    store.cache_bytes = min(caches, default=None)
    return store


@contextlib.contextmanager
def _loading(store: Store, chosen: Plan) -> Iterator[None]:
    """A model built in memory may start above the ceiling, so the process is measured afresh once it has moved."""
    if chosen.memory_bytes is None:
        yield
        return
    cache = store.cache_bytes
    if system.resident_bytes() - store.pool.nbytes + 2 * MARGIN_BYTES < chosen.memory_bytes:
        store.budget = Budget(chosen.memory_bytes, store.pool)
    else:
        store.budget, store.cache_bytes = None, 0
    try:
        store.settle()
        yield
    finally:
        system.trim_heap()
        store.budget, store.cache_bytes = Budget(chosen.memory_bytes, store.pool), cache
    store.settle()
    store.make_room(MARGIN_BYTES, "The model, with all that can be on disk there,")
