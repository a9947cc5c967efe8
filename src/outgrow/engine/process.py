"""All that prepared models share because the process has only one: its allocator, its kernels and its budget.

Each counts its users, and goes with the last model that is released or garbage collected.
"""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from outgrow import devices
from outgrow.devices.overrides import Replacement
from outgrow.engine.engine import Engine
from outgrow.errors import InputError
from outgrow.memory import Store, format_size, spill_folder
from outgrow.planning.options import Options

_engines: weakref.WeakKeyDictionary[nn.Module, Engine] = weakref.WeakKeyDictionary()  # by each module of each model
_lock = threading.RLock()


def register(model: nn.Module, engine: Engine) -> None:
    """Has `engine_of` find `engine` from any part of `model`, until the engine is undone."""
    with _lock:
        _engines.update(dict.fromkeys(model.modules(), engine))
    engine.undo.callback(_unregister, weakref.ref(engine))


def _unregister(engine: weakref.ref[Engine]) -> None:
    with _lock:
        for module in [module for module, owner in _engines.items() if owner is engine()]:
            del _engines[module]


def engine_of(model: nn.Module) -> Engine | None:
    """The engine of a prepared model, of a part of one, or of a module that holds one."""
    return next((_engines[module] for module in model.modules() if module in _engines), None)


def engines() -> set[Engine]:
    """Those of all prepared models."""
    with _lock:
        return set(_engines.values())


def budgeted_store() -> Store | None:
    """The store that holds the process's budget, if a model has one. Later models are put in the same store."""
    if any(engine.store.budgets for engine in engines()):
        gc.collect()  # a model that its owner has dropped lingers in cycles
    return next((engine.store for engine in engines() if engine.store.budgets), None)


def join_budget(options: Options, store: Store | None, device: torch.device) -> Options:
    """`options`, with the limits and the folder of the budgeted `store`. Other ones are refused."""
    if store is None:
        return options
    shared: dict[str, Any] = {
        "memory": store.budget and store.budget.limit_bytes,
        "device_memory": store.device_budget and store.device_budget.limit_bytes,
        "disk": store.disk and store.disk.folder,
    }
    given = {
        "memory": options.memory,
        "device_memory": options.device_memory,
        "disk": options.disk and spill_folder(options.disk),
    }
    if device != store.device or any(given[name] not in (None, shared[name]) for name in shared):
        settings = [f"{name}={format_size(shared[name])}" for name in ("memory", "device_memory") if shared[name]]
        if shared["disk"]:
            settings.append(f"disk={str(shared['disk'])!r}")
        raise InputError(
            f"og.prepare(): this process already runs under {', '.join(settings)} on {store.device}, which later "
            "models share. Pass the same or none, or first og.release() or delete the earlier model."
        )
    return replace(options, **shared)


class CpuPatches:
    """One model's use of the tensor arena and of our kernels in place of PyTorch's, in the whole process.

    It ends when this is closed or garbage collected. A deep copy is a use of its own.
    """

    def __init__(self, dtype: torch.dtype, native_kernels: Sequence[Replacement]) -> None:
        self._settings = (dtype, native_kernels)
        uses = ExitStack()
        self._finalizer = weakref.finalize(self, uses.close)
        self._finalizer.atexit = False
        uses.enter_context(devices.tensor_arena())
        uses.enter_context(devices.upcast_kernels(dtype))
        uses.enter_context(devices.override_kernels(torch.float32, native_kernels))

    def close(self) -> None:
        self._finalizer()

    def __deepcopy__(self, memo: object) -> CpuPatches:
        return CpuPatches(*self._settings)
