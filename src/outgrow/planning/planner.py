"""Decides what lives where. Pure: the model, the options and the machine all arrive as data."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from outgrow._patterns import matches
from outgrow.devices import Accelerator
from outgrow.devices.upcast import SCRATCH_BYTES
from outgrow.errors import InputError
from outgrow.kernels import int8
from outgrow.kernels.codecs import Scheme
from outgrow.memory import KIB, MARGIN_BYTES, MIB
from outgrow.optim import pieces
from outgrow.parallel import BUCKET_BYTES
from outgrow.params import HALF, Geometry, gradient_dtype
from outgrow.planning.inventory import Entry, Inventory
from outgrow.planning.options import DTYPES, Options
from outgrow.planning.plans import Machine, Placement, Plan

SLAB_NUMEL = 2 << 20
_LARGEST_SLAB_NUMEL = 32 << 20
# Of a GPU's free memory, for a model that needs a ceiling and was given none.
GPU_SHARE = 0.9
_GPU_WORKSPACE_BYTES = 40 * MIB
# What PyTorch's kernels page in and keep the first time that they run.
_WARM_UP_BYTES = 48 * MIB
# A bucket being filled and one on its way, each up to a slab too long, and a gathered slab with the next one.
_EXCHANGE_BYTES = 6 * BUCKET_BYTES
_SMALL_BYTES = 64 * KIB
_SMALL_SHARE = 0.02
_FORCED_SPILL_CACHE_BYTES = 64 * MIB


def make_plan(inventory: Inventory, options: Options, machine: Machine, *, store_all: bool = False) -> Plan:
    """Places every parameter. `options.precision` is no longer "auto".

    With `store_all`, a model that would fit in memory goes to the store even so, to give way to large activations.
    """
    entries = inventory.entries
    _check(entries, options, machine)
    overhead = machine.process_bytes + _WARM_UP_BYTES + 2 * MARGIN_BYTES + _EXCHANGE_BYTES * (not machine.alone)
    overhead += SCRATCH_BYTES * (options.precision != "fp32" and not machine.gpu)
    room = math.inf if options.memory is None else max(0, options.memory - overhead)
    host = min(room, math.inf if options.host_cache is None else options.host_cache)
    cache = host
    device_overhead = 0
    if machine.gpu:
        slack = int((options.device_memory or 0) * Accelerator.slack)
        device_overhead = _GPU_WORKSPACE_BYTES + 2 * MARGIN_BYTES + slack
        room = cache = math.inf if options.device_memory is None else max(0, options.device_memory - device_overhead)
    # Model data must leave as much again for activations.
    roomy = min(room / 2, cache)
    zero = _stage(entries, options, machine, min(roomy, machine.available_bytes / 2), fused_step=inventory.fused_step)
    stored = _all_stored(entries, options, machine, zero)
    total = sum(placement.nbytes for placement in stored)
    if machine.gpu and options.device_memory is None and total > machine.available_bytes / 2:
        bounded = replace(options, device_memory=int(GPU_SHARE * machine.available_bytes))
        return make_plan(inventory, bounded, machine, store_all=store_all)
    tiers = ["on the GPU"] * machine.gpu + ["in memory"] * (not machine.gpu or cache < math.inf)
    tiers += ["on disk"] * (max(host, cache) < math.inf)
    home = tiers[0]
    where = " as far as it fits, else ".join(tiers[:2]) + "".join(f" or {tier}" for tier in tiers[2:])

    in_memory = total <= roomy and machine.alone and not store_all
    placements = []
    allowance = cache * _SMALL_SHARE
    for entry, placement in zip(entries, stored, strict=True):
        # Ordinary tensors are faster, but they cannot give way, have no master and belong to one rank.
        may_be_plain = placement.stored_dtype.itemsize > 2 and placement.codec is None and machine.alone
        if entry.obstacle is not None:
            placement = replace(placement, reason=f"{home}: {entry.obstacle}")
        elif in_memory and may_be_plain:
            placement = replace(placement, geometry=None, reason=f"{home}: everything fits")
        elif in_memory and entry.trains and not machine.gpu:
            whole = _geometry(entry.shape, entry.stride, None)
            placement = replace(placement, geometry=whole, reason=where + placement.reason)
        elif may_be_plain and placement.nbytes <= min(_SMALL_BYTES, allowance):
            placement = replace(placement, geometry=None, reason=f"{home}: too small to be worth a read")
            allowance -= placement.nbytes
        else:
            placement = replace(placement, reason=where + placement.reason)
        placements.append(placement)

    stored_bytes = sum(p.nbytes for p in placements if p.geometry is not None)
    spilled_bytes = sum(p.nbytes for p in placements if p.geometry is not None and not p.in_place)
    # The least budget is that of the plan which spills all that it can, whatever this one does.
    immovable = sum(p.nbytes for p in stored if p.geometry is None)
    slab = max(map(_slab_bytes, stored), default=0)
    host_cache = options.host_cache
    if host_cache is not None:
        host_cache = max(0, host_cache - (total - stored_bytes) * (not machine.gpu))
    elif options.activations == "spill" and options.memory is None and not machine.gpu:
        host_cache = stored_bytes + _FORCED_SPILL_CACHE_BYTES
    return Plan(
        precision=options.precision,
        device=machine.device,
        dp_size=machine.dp_size,
        memory_bytes=options.memory,
        process_bytes=machine.process_bytes,
        device_memory_bytes=options.device_memory,
        disk=machine.disk,
        disk_free_bytes=machine.disk_free_bytes,
        inventory=inventory,
        options=options,
        machine=machine,
        activations="keep" if cache == math.inf and options.activations == "auto" else options.activations,
        zero=zero,
        in_memory=in_memory,
        host_cache_bytes=host_cache,
        overhead_bytes=overhead,
        min_memory_bytes=math.ceil((overhead + slab + (0 if machine.gpu else immovable)) / MIB) * MIB,
        device_overhead_bytes=device_overhead,
        min_device_memory_bytes=(device_overhead + slab + immovable) * machine.gpu,
        disk_bytes=spilled_bytes if total > host + (cache if machine.gpu else 0) else 0,
        placements=tuple(placements),
    )


def storing_all(plan: Plan) -> Plan:
    """The same plan, with the parameters in the store even if they would fit in memory."""
    return make_plan(plan.inventory, plan.options, plan.machine, store_all=True) if plan.in_memory else plan


def _check(entries: Sequence[Entry], options: Options, machine: Machine) -> None:
    for pattern in options.keep_fp32:
        if not any(matches(name, pattern) for entry in entries for name in entry.names):
            example = f", such as {entries[0].names[0]!r}" if entries else ""
            raise InputError(f"og.prepare(): keep_fp32 pattern {pattern!r} matches no parameter's name{example}.")
    for entry in entries:
        if entry.obstacle is not None and entry.dtype in HALF and entry.dtype != DTYPES[options.precision]:
            raise InputError(
                f"og.prepare(): {entry.names[0]} is {entry.dtype} and cannot be converted: it {entry.obstacle}. "
                "Build the model in fp32, or pass the precision that it has."
            )
    if options.device_memory is not None and not machine.gpu:
        raise InputError(
            f"device_memory needs a GPU, and the device is {machine.device}. Use memory alone to bound a CPU's job."
        )


def _stage(entries: Sequence[Entry], options: Options, machine: Machine, room: float, *, fused_step: bool) -> int:
    """For "auto", the fastest that fits. Stage 1 sends what stage 0 does and divides the update, if that is ours."""
    if machine.dp_size == 1:
        return 0
    if isinstance(options.zero, int):
        return options.zero
    trains = any(entry.trains for entry in entries)
    for stage in (1, 2, 3) if fused_step else (0, 1, 2, 3):
        if sum(placement.nbytes for placement in _all_stored(entries, options, machine, stage)) <= room:
            return stage
    # A frozen model that spills anyway gains little from stage 3, which ties the ranks' calls together.
    return 3 if trains else 0


def _all_stored(entries: Sequence[Entry], options: Options, machine: Machine, zero: int) -> list[Placement]:
    placements = []
    allowance = _SMALL_SHARE * sum(math.prod(entry.shape) for entry in entries) / machine.dp_size
    for entry in entries:
        numel = math.prod(entry.shape)
        stage = 0 if entry.obstacle else zero
        if stage == 3 and numel <= min(_SMALL_BYTES // 4, allowance):
            # A gather for each use would cost more than keeping it, and refreshing it in a bucket once a step.
            stage = 2
            allowance -= numel
        placements.append(_place(entry, options, machine, stage))
    return placements


def _place(entry: Entry, options: Options, machine: Machine, zero: int) -> Placement:
    dtype = _dtype(entry, options)
    numel = math.prod(entry.shape)
    roomy = machine.gpu and options.device_memory is None
    master = pieces.master_dtype(dtype, on_roomy_gpu=roomy) if entry.trains and entry.obstacle is None else None
    # In backward a matrix's rows lie along the sum, and a slab that began inside a block would round it otherwise.
    in_blocks = entry.codec is not None and entry.codec.scheme is Scheme.INT8 and len(entry.shape) == 2
    cuts = (_slab_numel(options, machine), int8.BLOCK if in_blocks else 1)
    geometry = None if entry.obstacle else _geometry(entry.shape, entry.stride, *cuts)
    state_itemsize = gradient_itemsize = gradient_dtype(dtype).itemsize
    if master is not None and options.master_bits == 16:
        master = None
        gradient_itemsize = dtype.itemsize
    stored_dtype = _stored_dtype(entry, options, dtype)

    weight_itemsize: float = stored_dtype.itemsize
    if entry.codec is not None:
        weight_itemsize = entry.codec.stored_bytes(numel) / numel

    def held(bytes_each: float, sharded_from: int) -> int:
        return math.ceil(numel * bytes_each / (machine.dp_size if zero >= sharded_from else 1))

    sharded = ("", ", state sharded", ", state and gradients sharded", ", all sharded")[zero]
    form = "" if entry.codec is None else f", in {entry.codec.scheme.name}"
    if entry.in_place:
        form += ", read in place"
    return Placement(
        name=entry.names[0],
        dtype=dtype,
        stored_dtype=stored_dtype,
        codec=entry.codec,
        in_place=entry.in_place,
        geometry=geometry,
        layout=entry.layout,
        zero=zero,
        trains=entry.trains,
        has_master=master is not None,
        reason=sharded + form + ("" if entry.layout is None else ", tensor-parallel"),
        weight_bytes=held(weight_itemsize, 3),
        gradient_bytes=held(gradient_itemsize * entry.trains, 2),
        state_bytes=held(entry.state_bytes_per_element * state_itemsize / 4 + (master.itemsize if master else 0), 1),
    )


def _slab_numel(options: Options, machine: Machine) -> int | None:
    if options.device_memory is None:
        return None if machine.disk is None and machine.alone else SLAB_NUMEL
    # A GPU ends its work on a small slab sooner than Python can hand it the next.
    most = min(options.device_memory // 256, (options.memory or 1 << 60) // 128, _LARGEST_SLAB_NUMEL)
    return max(most, SLAB_NUMEL)


@functools.lru_cache(maxsize=256)
def _geometry(shape: tuple[int, ...], stride: tuple[int, ...], slab_numel: int | None, row_unit: int = 1) -> Geometry:
    return Geometry.of(torch.empty_strided(shape, stride, device="meta"), slab_numel, row_unit)


def _dtype(entry: Entry, options: Options) -> torch.dtype:
    if not entry.dtype.is_floating_point or entry.obstacle is not None:
        return entry.dtype
    kept = _kept_in_fp32(entry, options)
    # fp32 never narrows: a model in float64 stays there.
    return gradient_dtype(entry.dtype) if kept or options.precision == "fp32" else DTYPES[options.precision]


def _stored_dtype(entry: Entry, options: Options, dtype: torch.dtype) -> torch.dtype:
    """Widening a frozen matrix would double its bytes and add no information. Vectors are too small to matter."""
    narrow = dtype == torch.float32 and entry.source_dtype in HALF and len(entry.shape) > 1
    free = not entry.trains and entry.obstacle is None and not _kept_in_fp32(entry, options)
    return entry.source_dtype if narrow and free else dtype


def _kept_in_fp32(entry: Entry, options: Options) -> bool:
    return any(matches(name, pattern) for name in entry.names for pattern in options.keep_fp32)


def _slab_bytes(placement: Placement) -> int:
    """What one update holds at once."""
    if placement.geometry is None or not placement.geometry.numel:
        return 0
    largest = max(box.numel for box in placement.geometry.boxes)
    # Tensor-parallel operators take a rank's piece whole, and make its gradient whole.
    whole = 0 if placement.layout is None else 3 * 4 * placement.geometry.numel
    decoded = 0 if placement.codec is None else largest * placement.dtype.itemsize
    return placement.nbytes * largest // placement.geometry.numel + whole + decoded
