"""Decides what lives where. Pure: the model, the options and the machine all arrive as data."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from outgrow.errors import BudgetError, InputError
from outgrow.memory import KIB, MARGIN_BYTES, MIB, format_size
from outgrow.optim import pieces
from outgrow.training.handles import Geometry, gradient_dtype
from outgrow.training.inventory import Entry
from outgrow.training.options import DTYPES, Options
from outgrow.training.patterns import matches

SLAB_NUMEL = 2 << 20
# What PyTorch's kernels page in and keep the first time that they run.
_WARM_UP_BYTES = 48 * MIB
_SMALL_BYTES = 64 * KIB
_FORCED_SPILL_CACHE_BYTES = 64 * MIB


@dataclass(frozen=True, kw_only=True)
class Machine:
    """`process_bytes` is the resident memory that has nothing to do with this model's parameters."""

    device: torch.device
    process_bytes: int
    disk: Path | None
    disk_free_bytes: int


@dataclass(frozen=True, kw_only=True)
class Placement:
    """One parameter: in the store, as `geometry` cuts it, or (None) an ordinary tensor."""

    name: str
    dtype: torch.dtype
    geometry: Geometry | None
    has_master: bool
    reason: str
    weight_bytes: int
    gradient_bytes: int
    state_bytes: int

    @property
    def nbytes(self) -> int:
        return self.weight_bytes + self.gradient_bytes + self.state_bytes


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What lives where, and why. Activations depend on the batch, so no figure here includes them."""

    precision: str
    device: torch.device
    activations: str
    memory_bytes: int | None
    host_cache_bytes: int | None
    process_bytes: int
    min_memory_bytes: int
    disk: Path | None
    disk_bytes: int
    disk_free_bytes: int
    placements: tuple[Placement, ...]

    @property
    def fits(self) -> bool:
        return self.refusal is None

    @property
    def refusal(self) -> InputError | None:
        if self.memory_bytes is not None and self.memory_bytes < self.min_memory_bytes:
            return BudgetError(
                f"memory={format_size(self.memory_bytes)} is too little: this process takes "
                f"{format_size(self.process_bytes)} before the model. It needs at least "
                f"{format_size(self.min_memory_bytes)}, and more for one layer's activations.",
                self.min_memory_bytes,
            )
        if self.disk_bytes > self.disk_free_bytes:
            return InputError(
                f"The spill folder {self.disk} has {format_size(self.disk_free_bytes)} free, and the model needs at "
                f"least {format_size(self.disk_bytes)} there. Free some, name another with disk=, or raise memory=."
            )
        return None

    def __str__(self) -> str:
        budget = "no budget" if self.memory_bytes is None else f"memory {format_size(self.memory_bytes)}"
        lines = [f"{self.precision} on {self.device}, {budget} (least: {format_size(self.min_memory_bytes)})"]
        lines.append(f"{'tensors':>8} {'weights':>9} {'gradients':>9} {'state':>9}  where")
        for reason, count in Counter(placement.reason for placement in self.placements).items():
            alike = [placement for placement in self.placements if placement.reason == reason]
            sums = (sum(getattr(p, f"{kind}_bytes") for p in alike) for kind in ("weight", "gradient", "state"))
            lines.append(f"{count:>8} {' '.join(f'{format_size(n):>9}' for n in sums)}  {reason}")
        lines.append(f"activations: {self.activations}")
        if self.disk_bytes:
            lines.append(f"disk: {format_size(self.disk_bytes)} and activations, in {self.disk}")
        if self.refusal is not None:
            lines.append(f"does not fit: {self.refusal}")
        return "\n".join(lines)


def make_plan(entries: Sequence[Entry], options: Options, machine: Machine) -> Plan:
    """`options.precision` is no longer "auto"."""
    for pattern in options.keep_fp32:
        if not any(matches(name, pattern) for entry in entries for name in entry.names):
            example = f", such as {entries[0].names[0]!r}" if entries else ""
            raise InputError(f"og.prepare(): keep_fp32 pattern {pattern!r} matches no parameter's name{example}.")
    bounded = options.memory is not None or options.host_cache is not None
    overhead = machine.process_bytes + _WARM_UP_BYTES + 2 * MARGIN_BYTES
    room = math.inf if options.memory is None else max(0, options.memory - overhead)
    cache = min(room, math.inf if options.host_cache is None else options.host_cache)

    placements = [_place(entry, options, None, "") for entry in entries]
    total = sum(placement.nbytes for placement in placements)
    # Ordinary tensors are faster, but cannot give way, so they must leave as much again for activations.
    spills = total > min(room / 2, cache)
    allowance = cache / 50
    for at, entry in enumerate(entries):
        if entry.obstacle is not None:
            placements[at] = _place(entry, options, None, f"in memory: {entry.obstacle}")
        elif placements[at].dtype.itemsize == 2 and not spills:
            placements[at] = _place(entry, options, SLAB_NUMEL if bounded else math.inf, "in memory, in 16 bits")
        elif not spills:
            placements[at] = _place(entry, options, None, "in memory: everything fits")
        elif placements[at].dtype.itemsize > 2 and placements[at].nbytes <= min(_SMALL_BYTES, allowance):
            placements[at] = _place(entry, options, None, "in memory: too small to be worth a read")
            allowance -= placements[at].nbytes
        else:
            placements[at] = _place(entry, options, SLAB_NUMEL, "in memory as far as it fits, else on disk")

    stored_bytes = sum(p.nbytes for p in placements if p.geometry is not None)
    # The least budget is that of the plan which spills all that it can, whatever this one does.
    floor = [_place(entry, options, None if entry.obstacle else SLAB_NUMEL, "") for entry in entries]
    least = overhead + sum(p.nbytes for p in floor if p.geometry is None) + max(map(_slab_bytes, floor), default=0)
    host_cache = options.host_cache
    if host_cache is not None:
        host_cache = max(0, host_cache - (total - stored_bytes))
    elif options.activations == "spill" and options.memory is None:
        host_cache = stored_bytes + _FORCED_SPILL_CACHE_BYTES
    return Plan(
        precision=options.precision,
        device=machine.device,
        activations=options.activations if bounded or options.activations != "auto" else "keep",
        memory_bytes=options.memory,
        host_cache_bytes=host_cache,
        process_bytes=machine.process_bytes,
        min_memory_bytes=-(-least // MIB) * MIB,
        disk=machine.disk,
        disk_bytes=stored_bytes if total > cache else 0,
        disk_free_bytes=machine.disk_free_bytes,
        placements=tuple(placements),
    )


def _place(entry: Entry, options: Options, slab_numel: float | None, reason: str) -> Placement:
    dtype, numel = _dtype(entry, options), math.prod(entry.shape)
    master = pieces.master_dtype(dtype) if entry.trains and entry.obstacle is None else None
    geometry = None
    if slab_numel is not None:
        like = torch.empty_strided(entry.shape, entry.stride, device="meta")
        geometry = Geometry.of(like, int(min(slab_numel, numel)))
    wide = gradient_dtype(dtype).itemsize
    return Placement(
        name=entry.names[0],
        dtype=dtype,
        geometry=geometry,
        has_master=master is not None,
        reason=reason,
        weight_bytes=numel * dtype.itemsize,
        gradient_bytes=numel * wide * entry.trains,
        state_bytes=math.ceil(numel * (entry.state_bytes_per_element * wide / 4 + (master.itemsize if master else 0))),
    )


def _dtype(entry: Entry, options: Options) -> torch.dtype:
    if not entry.dtype.is_floating_point or entry.obstacle is not None:
        return entry.dtype
    kept = any(matches(name, pattern) for name in entry.names for pattern in options.keep_fp32)
    # fp32 never narrows: a model in float64 stays there.
    return gradient_dtype(entry.dtype) if kept or options.precision == "fp32" else DTYPES[options.precision]


def _slab_bytes(placement: Placement) -> int:
    """What one update holds at once."""
    if placement.geometry is None or not placement.geometry.numel:
        return 0
    return placement.nbytes * max(box.numel for box in placement.geometry.boxes) // placement.geometry.numel
