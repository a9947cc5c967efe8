"""Gathers the planner's inputs from the model, this machine and the other ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from outgrow import comm, devices, system
from outgrow.errors import InputError
from outgrow.formats.weights import exact_dtype, open_weights
from outgrow.layout import Grid
from outgrow.memory import MIB, Store, spill_folder, trim_heap
from outgrow.params import page_out_if_mapped
from outgrow.planning.frozen import FileCodecs, codecs_of, with_frozen_forms
from outgrow.planning.inventory import Entry, Inventory, check_kinds, take_inventory
from outgrow.planning.options import Options
from outgrow.planning.planner import GPU_SHARE, make_plan
from outgrow.planning.plans import Machine, Plan
from outgrow.tensor import DTensor

# These options place nothing, so `prepare` takes them beside a plan that was made without them.
_LATE_OPTIONS = ("scaler", "max_grad_norm", "weights")
_UNIFIED_GPU_SHARE = 0.75
_UNIFIED_RESERVE_BYTES = 128 * MIB  # for what the process takes once it has warmed up


def plan_for(model: nn.Module, optimizers: Sequence[Optimizer], options: Options, shared_store: Store | None) -> Plan:
    """This rank's plan on this machine. `shared_store` is that of an earlier model whose budget this one joins."""
    inventory = _inventory(model, optimizers, options)
    device = compute_device(model, options)
    options = within_container(options)
    if options.precision == "auto":
        options = replace(options, precision=devices.interface_for(device).fastest_precision())

    def plan_with(options: Options) -> Plan:
        machine = _measure(model, options, device, shared_store)
        return make_plan(inventory, _divided(options, machine) if shared_store is None else options, machine)

    plan = plan_with(options)
    if plan.machine.unified and options.memory is None and plan.device_memory_bytes is not None and not shared_store:
        # What leaves such a GPU for RAM frees nothing, so RAM needs a ceiling too, and a disk below it.
        free_bytes = int(GPU_SHARE * system.available_bytes()) // comm.local_world_size()
        return plan_with(within_container(replace(options, memory=system.resident_bytes() + free_bytes)))

    # The container's limit is a budget whether or not it was named, and a model that nears it must keep to it.
    limit = _container_share()
    in_ram = not plan.machine.gpu or plan.device_memory_bytes is not None
    model_bytes = sum(placement.nbytes for placement in plan.placements)
    if limit is not None and options.memory is None and in_ram and 2 * model_bytes > limit - plan.process_bytes:
        return plan_with(replace(options, memory=limit))
    return plan


def _divided(options: Options, machine: Machine) -> Options:
    """On unified memory `memory` bounds the GPU and RAM together, so each gets a part of it."""
    if not machine.unified or options.memory is None:
        return options
    room = max(0, options.memory - machine.process_bytes - _UNIFIED_RESERVE_BYTES)
    wanted = options.device_memory or int(GPU_SHARE * machine.available_bytes)
    device_memory = min(wanted, int(_UNIFIED_GPU_SHARE * room))
    host_cache = min(room - device_memory, room if options.host_cache is None else options.host_cache)
    return replace(options, device_memory=device_memory, host_cache=host_cache)


def imagine(
    model: nn.Module,
    optimizer: Optimizer,
    options: Options,
    machine: Machine,
    file_dtypes: Mapping[str, torch.dtype],
    file_codecs: FileCodecs | None = None,
) -> Plan:
    """The first rank's plan on a machine, and among ranks, that need not exist."""
    grid = _FirstRanksGrid({"dp": machine.dp_size, "tp": machine.tp_size})
    inventory = take_inventory(model, [optimizer], grid, options.tensor_parallel, 0, file_dtypes)
    inventory = with_frozen_forms(inventory, model, options, file_codecs or {}, file_dtypes)
    if machine.gpu and devices.gpus(machine.device.type):
        machine = replace(machine, unified=devices.interface_for(machine.device).shares_ram())
    return make_plan(inventory, _divided(options, machine), machine)


class _FirstRanksGrid(Grid):
    def __getitem__(self, axis: str) -> Grid:
        return Grid({axis: self.size(axis)}, self.along(axis, 0))


def agreed(plan: Plan) -> Plan:
    """The plan with precision and ZeRO stage settled alike on all ranks, whose machines may differ. A collective."""
    group = comm.Group(mesh_of(plan.options).ranks, name="og.prepare()")
    precisions, stages = zip(*group.gather([plan.precision, plan.zero]), strict=True)
    return make_plan(plan.inventory, replace(plan.options, precision=precisions[0], zero=max(stages)), plan.machine)


def checked_plan(plan: object, model: nn.Module, optimizers: Sequence[Optimizer], given: Mapping[str, Any]) -> Plan:
    """`plan`, if it was made for this model, these optimizers and this rank, and the options `given` agree with it."""
    if not isinstance(plan, Plan):
        raise InputError(f"og.prepare(): got plan={plan!r}. Pass what og.plan() returned.")
    if plan.inventory.rank != comm.rank():
        raise InputError(
            f"og.prepare(): the plan was made on rank {plan.inventory.rank}, and this is rank {comm.rank()}. "
            "Call og.plan() on every rank."
        )
    parsed = within_container(Options.parse(given))
    settled = replace(plan.options, device=plan.device, zero=plan.zero, mesh=mesh_of(plan.options))
    for name in given:
        value = getattr(parsed, name)
        planned = getattr(plan.options, name)
        if planned is None and name in _LATE_OPTIONS:
            plan = replace(plan, options=replace(plan.options, **{name: value}))
        elif value not in (None, planned, getattr(settled, name)) and (value != "auto" or name == "tensor_parallel"):
            raise InputError(
                f"og.prepare(): got {name}={given[name]!r}, and the plan was made with {name}={planned!r}. "
                "Leave it out, or pass it to og.plan()."
            )
    if difference := plan.inventory.difference(_inventory(model, optimizers, plan.options)):
        raise InputError(
            f"og.prepare(): the plan was made for another model or optimizer: {difference}. "
            "Call og.plan() again, with the model and optimizer as they are now."
        )
    return plan


def mesh_of(options: Options) -> comm.Mesh:
    """The ranks that train the model: by default all, as data-parallel replicas."""
    mesh = options.mesh or comm.Mesh({"dp": comm.world_size()})
    if comm.rank() not in mesh.ranks:
        raise InputError(f"og.prepare(): rank {comm.rank()} is not on {mesh}. Prepare the model on that mesh's ranks.")
    return mesh


def compute_device(model: nn.Module, options: Options) -> torch.device:
    """Where the model will compute: as the options say, else where it is, else on this rank's device."""
    places = (parameter.device for parameter in model.parameters() if not parameter.is_meta)
    return options.device or next(places, None) or comm.device()


def within_container(options: Options) -> Options:
    """The options, with a `memory` that is no more than this rank's share of the container's limit."""
    limit = _container_share()
    if limit is None or options.memory is None:
        return options
    return replace(options, memory=min(options.memory, limit))


def _container_share() -> int | None:
    limit = system.container_limit_bytes()
    return None if limit is None else limit // comm.local_world_size()


def _inventory(model: nn.Module, optimizers: Sequence[Optimizer], options: Options) -> Inventory:
    check_kinds(model, optimizers)
    mesh = mesh_of(options)
    sources = {}
    in_files = set()
    # Only frozen parameters keep their file's dtype, so a model without any opens no file.
    if options.weights is not None and not (optimizers and all(p.requires_grad for p in model.parameters())):
        with open_weights(options.weights) as weights:
            sources = weights.sources(model)
            if weights.files:  # a checkpoint is not read in place
                in_files = set(sources)
    file_dtypes = {name: exact_dtype(source) for name, source in sources.items()}
    inventory = take_inventory(model, optimizers, mesh, options.tensor_parallel, comm.rank(), file_dtypes)
    inventory = with_frozen_forms(inventory, model, options, codecs_of(sources), in_files)
    if len(mesh.ranks) > 1:
        _check_shareable(model, optimizers, inventory.entries)
    return inventory


def _measure(model: nn.Module, options: Options, device: torch.device, shared_store: Store | None) -> Machine:
    mesh = mesh_of(options)
    neighbours = comm.local_world_size()
    spills = options.memory is not None or options.host_cache is not None or options.activations == "spill"
    disk = spill_folder(options.disk) if spills else None
    if options.memory is not None:
        trim_heap()

    # `from_pretrained` leaves weights in a mapped file, where they are resident only once they have been read.
    files = system.file_mappings() if options.memory else []
    dense = [parameter for parameter in model.parameters() if parameter.layout == torch.strided]
    model_bytes = sum(
        p.nbytes for p in dense if p.is_cpu and type(p) is nn.Parameter and not page_out_if_mapped(p, files)
    )
    stored_bytes = shared_store.pool.nbytes if shared_store else 0
    gpu = devices.accelerator_for(device)
    if gpu is None:
        available_bytes = system.available_bytes() // neighbours + model_bytes
    else:
        available_bytes = gpu.free_bytes() + sum(p.nbytes for p in dense if p.device == device)
    return Machine(
        device=device,
        process_bytes=max(0, system.resident_bytes() - model_bytes - stored_bytes),
        available_bytes=available_bytes,
        disk=disk,
        disk_free_bytes=system.free_disk_bytes(disk) // neighbours if disk else 0,
        gpu=gpu is not None,
        unified=gpu is not None and gpu.shares_ram(),
        dp_size=mesh.size("dp") if "dp" in mesh.axes else 1,
        tp_size=mesh.size("tp") if "tp" in mesh.axes else 1,
    )


def _check_shareable(model: nn.Module, optimizers: Sequence[Optimizer], entries: Sequence[Entry]) -> None:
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
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        if group.get("state_bits") == 8 and any(layouts.get(parameter) for parameter in group["params"]):
            raise InputError(
                "og.prepare(): tensor parallelism would cut through the blocks of 8-bit state and change their "
                "rounding. Use state_bits=32, or zero= alone."
            )
