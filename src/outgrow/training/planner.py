"""Decides what lives where. Pure: the model, the options and the machine all arrive as data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from outgrow.errors import InputError
from outgrow.memory import KIB, MARGIN_BYTES, MIB
from outgrow.optim import pieces
from outgrow.training.handles import HALF, Geometry, gradient_dtype
from outgrow.training.inventory import Entry
from outgrow.training.options import DTYPES, Options
from outgrow.training.parallel.replicas import BUCKET_BYTES
from outgrow.training.patterns import matches
from outgrow.training.plans import Placement, Plan
from outgrow.training.widen import SCRATCH_BYTES

SLAB_NUMEL = 2 << 20
# What PyTorch's kernels page in and keep the first time that they run.
_WARM_UP_BYTES = 48 * MIB
# A bucket being filled and one on its way, each up to a slab too long, and a gathered slab with the next one.
_EXCHANGE_BYTES = 6 * BUCKET_BYTES
_SMALL_BYTES = 64 * KIB
_SMALL_SHARE = 0.02
_FORCED_SPILL_CACHE_BYTES = 64 * MIB


@dataclass(frozen=True, kw_only=True)
class Machine:
    """`process_bytes` is the resident memory that has nothing to do with this model's parameters."""

    device: torch.device
    process_bytes: int
    available_bytes: int  # this rank's share of what is free where it computes
    disk: Path | None
    disk_free_bytes: int
    dp_size: int = 1
    tp_size: int = 1

    @property
    def alone(self) -> bool:
        return self.dp_size * self.tp_size == 1


def make_plan(entries: Sequence[Entry], options: Options, machine: Machine, *, native: bool) -> Plan:
    """`options.precision` is no longer "auto". `native` says whether our kernels run the optimizer."""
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
    overhead = machine.process_bytes + _WARM_UP_BYTES + 2 * MARGIN_BYTES
    overhead += SCRATCH_BYTES * (options.precision != "fp32") + _EXCHANGE_BYTES * (not machine.alone)
    room = math.inf if options.memory is None else max(0, options.memory - overhead)
    cache = min(room, math.inf if options.host_cache is None else options.host_cache)
    # Model data must leave as much again for activations.
    roomy = min(room / 2, cache)
    zero = _stage(entries, options, machine, min(roomy, machine.available_bytes / 2), native=native)
    stored = _all_stored(entries, options, machine, zero)
    total = sum(placement.nbytes for placement in stored)

    placements, allowance = [], cache * _SMALL_SHARE
    for entry, placement in zip(entries, stored, strict=True):
        # Ordinary tensors are faster, but they cannot give way, have no master and belong to one rank.
        may_be_plain = placement.stored_dtype.itemsize > 2 and machine.alone
        if entry.obstacle is not None:
            placement = replace(placement, reason=f"in memory: {entry.obstacle}")
        elif total <= roomy and may_be_plain:
            placement = replace(placement, geometry=None, reason="in memory: everything fits")
        elif may_be_plain and placement.nbytes <= min(_SMALL_BYTES, allowance):
            placement = replace(placement, geometry=None, reason="in memory: too small to be worth a read")
            allowance -= placement.nbytes
        else:
            where = "in memory" if cache == math.inf else "in memory as far as it fits, else on disk"
            placement = replace(placement, reason=where + placement.reason)
        placements.append(placement)

    stored_bytes = sum(p.nbytes for p in placements if p.geometry is not None)
    # The least budget is that of the plan which spills all that it can, whatever this one does.
    least = overhead + sum(p.nbytes for p in stored if p.geometry is None) + max(map(_slab_bytes, stored), default=0)
    host_cache = options.host_cache
    if host_cache is not None:
        host_cache = max(0, host_cache - (total - stored_bytes))
    elif options.activations == "spill" and options.memory is None:
        host_cache = stored_bytes + _FORCED_SPILL_CACHE_BYTES
    return Plan(
        precision=options.precision,
        device=machine.device,
        activations="keep" if cache == math.inf and options.activations == "auto" else options.activations,
        zero=zero,
        dp_size=machine.dp_size,
        memory_bytes=options.memory,
        host_cache_bytes=host_cache,
        process_bytes=machine.process_bytes,
        min_memory_bytes=-(-least // MIB) * MIB,
        disk=machine.disk,
        disk_bytes=stored_bytes if total > cache else 0,
        disk_free_bytes=machine.disk_free_bytes,
        placements=tuple(placements),
    )


def _stage(entries: Sequence[Entry], options: Options, machine: Machine, room: float, *, native: bool) -> int:
    """For "auto", the fastest that fits. Stage 1 sends what stage 0 does and divides the update, if that is ours."""
    if machine.dp_size == 1:
        return 0
    if isinstance(options.zero, int):
        return options.zero
    trains = any(entry.trains for entry in entries)
    for stage in (1, 2, 3) if native else (0, 1, 2, 3):
        if sum(placement.nbytes for placement in _all_stored(entries, options, machine, stage)) <= room:
            return stage
    # A frozen model that spills anyway gains little from stage 3, which ties the ranks' calls together.
    return 3 if trains else 0


def _all_stored(entries: Sequence[Entry], options: Options, machine: Machine, zero: int) -> list[Placement]:
    placements, allowance = [], _SMALL_SHARE * sum(math.prod(entry.shape) for entry in entries) / machine.dp_size
    for entry in entries:
        numel, stage = math.prod(entry.shape), 0 if entry.obstacle else zero
        if stage == 3 and numel <= min(_SMALL_BYTES // 4, allowance):
            # A gather for each use would cost more than keeping it, and refreshing it in a bucket once a step.
            stage, allowance = 2, allowance - numel
        placements.append(_place(entry, options, machine, stage))
    return placements


def _place(entry: Entry, options: Options, machine: Machine, zero: int) -> Placement:
    dtype, numel = _dtype(entry, options), math.prod(entry.shape)
    master = pieces.master_dtype(dtype) if entry.trains and entry.obstacle is None else None
    geometry = None
    if entry.obstacle is None:
        whole = machine.disk is None and machine.alone
        geometry = Geometry.of(
            torch.empty_strided(entry.shape, entry.stride, device="meta"), None if whole else SLAB_NUMEL
        )
    wide, stored_dtype = gradient_dtype(dtype).itemsize, _stored_dtype(entry, options, dtype)

    def held(bytes_each: float, sharded_from: int) -> int:
        return math.ceil(numel * bytes_each / (machine.dp_size if zero >= sharded_from else 1))

    sharded = ("", ", state sharded", ", state and gradients sharded", ", all sharded")[zero]
    return Placement(
        name=entry.names[0],
        dtype=dtype,
        stored_dtype=stored_dtype,
        geometry=geometry,
        layout=entry.layout,
        zero=zero,
        has_master=master is not None,
        reason=sharded + ("" if entry.layout is None else ", tensor-parallel"),
        weight_bytes=held(stored_dtype.itemsize, 3),
        gradient_bytes=held(wide * entry.trains, 2),
        state_bytes=held(entry.state_bytes_per_element * wide / 4 + (master.itemsize if master else 0), 1),
    )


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
    return placement.nbytes * largest // placement.geometry.numel + whole
