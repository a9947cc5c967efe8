"""Gathers what the planner needs from the model, this machine and the other ranks."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from outgrow import comm, system
from outgrow.devices import accelerator
from outgrow.devices.upcast import fastest_precision
from outgrow.engine.convert import page_out_if_mapped
from outgrow.errors import InputError
from outgrow.formats import open_weights
from outgrow.layout import Grid
from outgrow.memory import Store, format_size, free_bytes, spill_folder, trim_heap
from outgrow.optim import pieces
from outgrow.parallel.layouts import choose_layouts
from outgrow.parallel.team import Team
from outgrow.planning.inventory import Entry, check_kinds, take_inventory
from outgrow.planning.options import Options
from outgrow.planning.planner import Machine, make_plan
from outgrow.planning.plans import Plan
from outgrow.tensor import DTensor

# The ceiling is the process's, so the models that are alive share the store that holds it.
stores: weakref.WeakKeyDictionary[nn.Module, Store] = weakref.WeakKeyDictionary()


def plan(model: nn.Module, optimizer: torch.optim.Optimizer | None = None, **options: Any) -> Plan:
    """What `prepare` would do on this rank. Changes nothing; a budget that is too small shows in `.fits`."""
    return survey(model, optimizer, Options.parse(options)).plan()


@dataclass(frozen=True, kw_only=True)
class Situation:
    entries: tuple[Entry, ...]
    options: Options
    machine: Machine
    native: bool
    summing: list[nn.Module]  # tensor-parallel layers whose output is a sum over ranks

    def plan(self) -> Plan:
        return make_plan(self.entries, self.options, self.machine, native=self.native)

    def agreed(self, team: Team) -> Situation:
        """With each "auto" settled alike on all ranks, whose machines may differ."""
        everyone = team.everyone.gather_objects([self.options.precision, self.plan().zero], tag="og.prepare()")
        options = replace(self.options, precision=everyone[0][0], zero=max(choices[1] for choices in everyone))
        return replace(self, options=options)


def mesh_of(options: Options) -> comm.Mesh:
    mesh = options.mesh or comm.Mesh({"dp": comm.world_size()})
    if comm.rank() not in mesh.ranks:
        raise InputError(f"og.prepare(): rank {comm.rank()} is not on {mesh}. Prepare the model on that mesh's ranks.")
    return mesh


def survey(model: nn.Module, optimizer: torch.optim.Optimizer | None, options: Options) -> Situation:
    check_kinds(model, optimizer)
    mesh = mesh_of(options)
    layouts, summing = choose_layouts(model, mesh, options.tensor_parallel)
    entries = take_inventory(model, optimizer, layouts, comm.rank(), _file_dtypes(model, optimizer, options))
    if len(mesh.ranks) > 1:
        _check_shareable(model, optimizer, entries)
    devices = [entry.device for entry in entries if entry.device.type != "meta"]
    device = options.device or (devices[0] if devices else comm.device())
    if options.precision == "auto":
        options = replace(options, precision=fastest_precision(device))
    shared = budgeted_store()
    neighbours, container = comm.local_world_size(), system.container_limit_bytes()
    if container is not None and options.memory is not None:
        options = replace(options, memory=min(options.memory, container // neighbours))
    options = _joining(options, shared, device)
    native = optimizer is not None and pieces.algorithm_for(optimizer) is not None

    def situation(options: Options) -> Situation:
        machine = _measure(model, options, device, mesh, shared)
        return Situation(entries=entries, options=options, machine=machine, native=native, summing=summing)

    found = situation(options)
    if container is not None and options.memory is None:
        # The container's limit is a budget whether or not it was named, and a model that nears it must keep to it.
        trial, limit = found.plan(), container // neighbours
        in_ram = not found.machine.gpu or trial.device_memory_bytes is not None
        if in_ram and 2 * sum(p.nbytes for p in trial.placements) > limit - found.machine.process_bytes:
            return situation(replace(options, memory=limit))
    return found


def imagine(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    options: Options,
    machine: Machine,
    file_dtypes: Mapping[str, torch.dtype],
) -> Plan:
    """The first rank's plan on a machine, and among ranks, that need not exist."""
    grid: Any = _FirstRanksGrid({"dp": machine.dp_size, "tp": machine.tp_size})
    layouts, _ = choose_layouts(model, grid, options.tensor_parallel)
    entries = take_inventory(model, optimizer, layouts, 0, file_dtypes)
    return make_plan(entries, options, machine, native=pieces.algorithm_for(optimizer) is not None)


class _FirstRanksGrid(Grid):
    def __getitem__(self, axis: str) -> Grid:
        return Grid({axis: self.size(axis)}, self.along(axis, 0))


def _measure(model: nn.Module, options: Options, device: torch.device, mesh: Grid, shared: Store | None) -> Machine:
    gpu = accelerator.accelerator_for(device)
    spills = options.memory is not None or options.host_cache is not None or options.activations == "spill"
    disk, neighbours = spill_folder(options.disk) if spills else None, comm.local_world_size()
    if options.memory is not None:
        trim_heap()
    plain = (p for p in model.parameters() if p.is_cpu and p.layout == torch.strided and type(p) is nn.Parameter)
    own, files = 0, system.file_mappings()
    for parameter in plain:
        # `from_pretrained` leaves weights in a mapped file, where they are resident only once they have been read.
        if not page_out_if_mapped(parameter, files if options.memory else []):
            own += parameter.nbytes
    free = system.available_bytes() // neighbours + own if gpu is None else gpu.free_bytes()
    if gpu is not None:
        free += sum(p.nbytes for p in model.parameters() if p.device == device and p.layout == torch.strided)
    return Machine(
        device=device,
        process_bytes=max(0, system.resident_bytes() - own - (shared.pool.nbytes if shared else 0)),
        available_bytes=free,
        disk=disk,
        disk_free_bytes=free_bytes(disk) // neighbours if disk else 0,
        gpu=gpu is not None,
        dp_size=mesh.size("dp") if "dp" in mesh.axes else 1,
        tp_size=mesh.size("tp") if "tp" in mesh.axes else 1,
    )


def _file_dtypes(model: nn.Module, optimizer: torch.optim.Optimizer | None, options: Options) -> dict[str, torch.dtype]:
    """Only frozen parameters keep their file's dtype, so a model without any opens no file."""
    if options.weights is None or (optimizer is not None and all(p.requires_grad for p in model.parameters())):
        return {}
    with open_weights(options.weights) as weights:
        return weights.dtypes(model)


def _check_shareable(model: nn.Module, optimizer: torch.optim.Optimizer | None, entries: tuple[Entry, ...]) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise InputError(
                f"og.prepare(): {name or 'the model'} has max_norm, so each rank would rescale other rows of a weight "
                "that they share. Remove it, and renormalise the whole weight on every rank after each step."
            )
    layouts = {}
    for (name, parameter), entry in zip(model.named_parameters(), entries, strict=True):
        if isinstance(parameter, DTensor):
            raise InputError(f"og.prepare(): {name} is distributed already. Leave it plain, and pass tensor_parallel=.")
        layouts[parameter] = entry.layout
    for group in optimizer.param_groups if optimizer else ():
        if group.get("state_bits") == 8 and any(layouts.get(parameter) for parameter in group["params"]):
            raise InputError(
                "og.prepare(): tensor parallelism would cut through the blocks of 8-bit state and change their "
                "rounding. Use state_bits=32, or zero= alone."
            )


def budgeted_store() -> Store | None:
    if any(store.budgets for store in stores.values()):
        gc.collect()  # a model that its owner has dropped lingers in cycles
    return next((store for store in stores.values() if store.budgets), None)


def _joining(options: Options, shared: Store | None, device: torch.device) -> Options:
    if shared is None:
        return options
    settled: dict[str, Any] = {
        "memory": shared.budget and shared.budget.limit_bytes,
        "device_memory": shared.device_budget and shared.device_budget.limit_bytes,
        "disk": shared.disk and shared.disk.folder,
    }
    given = (options.memory, options.device_memory, None if options.disk is None else spill_folder(options.disk))
    if device != shared.device or any(new not in (None, old) for new, old in zip(given, settled.values(), strict=True)):
        shown = {name: repr(str(v)) if name == "disk" else format_size(v) for name, v in settled.items() if v}
        raise InputError(
            f"og.prepare(): this process already runs under {', '.join(f'{k}={v}' for k, v in shown.items())} on "
            f"{shared.device}, which later models share. Pass the same or none, or delete the earlier model first."
        )
    return replace(options, **settled)
