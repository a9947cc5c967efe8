"""A plan: what lives where, and why."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from outgrow.errors import BudgetError, InputError
from outgrow.layout import Layout
from outgrow.memory import format_size
from outgrow.params import BlockCodec, Geometry
from outgrow.planning.inventory import Inventory
from outgrow.planning.options import Options


@dataclass(frozen=True, kw_only=True)
class Machine:
    """`process_bytes` is the resident memory that has nothing to do with this model's parameters."""

    device: torch.device
    process_bytes: int
    available_bytes: int  # this rank's share of what is free where it computes
    disk: Path | None
    disk_free_bytes: int
    gpu: bool = False  # whether `device` has a tier of its own
    unified: bool = False  # whether that tier is a part of RAM
    dp_size: int = 1
    tp_size: int = 1

    @property
    def alone(self) -> bool:
        return self.dp_size * self.tp_size == 1


@dataclass(frozen=True, kw_only=True)
class Placement:
    """One parameter: in the store, as `geometry` cuts it, or (None) an ordinary tensor. Bytes are this rank's."""

    name: str
    dtype: torch.dtype
    stored_dtype: torch.dtype  # narrower than `dtype` for a frozen matrix that came in 16 bits; it has a geometry then
    codec: BlockCodec | None  # of a quantised weight, which has a geometry
    in_place: bool  # whether its slabs are read from the model's files, and so take no room in the spill file
    geometry: Geometry | None
    layout: Layout | None
    zero: int
    trains: bool
    has_master: bool
    reason: str
    weight_bytes: int
    gradient_bytes: int
    state_bytes: int

    @property
    def nbytes(self) -> int:
        return self.weight_bytes + self.gradient_bytes + self.state_bytes


class Totals(NamedTuple):
    """A rank's bytes, over all parameters."""

    trained: int
    frozen: int
    gradients: int
    state: int
    in_place: int  # of the frozen ones
    stored: int  # of all


@dataclass(frozen=True, kw_only=True)
class Turns:
    """How the micro-batches of `optimizer.accumulate` take turns, as chosen by a planner that knows their sizes.

    The default is the plain order, one micro-batch after another.
    """

    cache_bytes: int = 0  # for the weights and gradients of the module whose turn it is
    input_bytes: int = 0  # of a wave's micro-batches together, once they are embedded
    rows_bytes: int = 0  # for one call on the rows of several micro-batches


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What lives where, and why. Activations depend on the batch, so no figure here includes them."""

    precision: str
    device: torch.device
    activations: str
    zero: int
    in_memory: bool  # whether the parameters stay in memory for good, as ordinary tensors or as whole slabs
    dp_size: int
    memory_bytes: int | None
    host_cache_bytes: int | None
    process_bytes: int
    overhead_bytes: int  # the process once it has warmed up, its buffers for exchanges, and two margins
    min_memory_bytes: int
    device_memory_bytes: int | None
    device_overhead_bytes: int
    min_device_memory_bytes: int  # 0 where the CPU computes
    disk: Path | None
    disk_bytes: int
    disk_free_bytes: int
    placements: tuple[Placement, ...]
    # Only the command's planner knows the batches, and sets these.
    turns: Turns | None = None
    kept_blocks: tuple[str, ...] = ()  # the names of those that activations="recompute" spares
    # What it was made from, so that `prepare` needs nothing else.
    inventory: Inventory = field(repr=False, compare=False)
    options: Options = field(repr=False, compare=False)
    machine: Machine = field(repr=False, compare=False)

    @functools.cached_property
    def totals(self) -> Totals:
        return Totals(
            trained=sum(p.weight_bytes for p in self.placements if p.trains),
            frozen=sum(p.weight_bytes for p in self.placements if not p.trains),
            gradients=sum(p.gradient_bytes for p in self.placements),
            state=sum(p.state_bytes for p in self.placements),
            in_place=sum(p.weight_bytes for p in self.placements if p.in_place),
            stored=sum(p.nbytes for p in self.placements if p.geometry is not None),
        )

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
        if self.device_memory_bytes is not None and self.device_memory_bytes < self.min_device_memory_bytes:
            shared = " This GPU's memory is a part of memory=, so raise that." if self.machine.unified else ""
            return BudgetError(
                f"device_memory={format_size(self.device_memory_bytes)} is too little. It needs at least "
                f"{format_size(self.min_device_memory_bytes)}, and more for one layer's activations.{shared}",
                self.min_device_memory_bytes,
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
        if self.device_memory_bytes is not None:
            least = format_size(self.min_device_memory_bytes)
            lines.append(f"device memory {format_size(self.device_memory_bytes)} (least: {least})")
        if self.dp_size > 1:
            lines.append(f"ZeRO stage {self.zero} over {self.dp_size} ranks; on each:")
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
