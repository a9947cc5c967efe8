"""The memory and the disk that one rank takes, for one way of running a step."""

import math
from dataclasses import dataclass, replace

from outgrow.finetune.planning.traffic import Held
from outgrow.finetune.planning.workload import Workload
from outgrow.memory import MARGIN_BYTES
from outgrow.training.options import Activations
from outgrow.training.plans import Plan

# The store leaves this share of the live activations' bytes free, for them to vary.
_SWING_SHARE = 0.25


@dataclass(frozen=True, kw_only=True)
class Passes:
    """How a rank runs its share of a step: in `count` micro-batches of at most `rows` of the longest sequence."""

    rows: int
    count: int
    tokens: float
    """In all of them together."""
    activations: Activations


@dataclass(frozen=True, kw_only=True)
class Room:
    """One tier. `cache_bytes` is what its budget leaves for model data and saved activations."""

    least_bytes: int
    peak_bytes: int
    cache_bytes: float


@dataclass(frozen=True, kw_only=True)
class Footprint:
    host: Room
    device: Room | None
    held: Held
    """In a pass of the mean length."""
    evicts: bool
    """Whether anything has to leave the tier that computes."""
    spill_bytes: int
    fits: bool


def footprint(plan: Plan, work: Workload, passes: Passes) -> Footprint:
    tokens, on_gpu = passes.rows * work.lengths.longest, plan.device.type != "cpu"
    live, kept, spilled = _token_bytes(work, passes.activations)
    live = work.fixed_bytes + tokens * live
    held = _held(plan, tokens * kept)

    def room(limit: int | None, least: int, overhead: int, alive: int, wanted: int) -> Room:
        # The least budget allows for two margins, of which the store keeps one.
        cache = math.inf if limit is None else max(0, limit - overhead + MARGIN_BYTES - (1 + _SWING_SHARE) * alive)
        peak = overhead - 2 * MARGIN_BYTES + alive + min(wanted, cache)
        return Room(least_bytes=least + alive, peak_bytes=int(peak), cache_bytes=cache)

    # Buffers of one kind are seldom the size that another needs, so gradients and activations add up.
    wanted, device = held.model + held.activations, None
    if on_gpu:
        device = room(plan.device_memory_bytes, plan.min_device_memory_bytes, plan.device_overhead_bytes, live, wanted)
    fastest = device or room(plan.memory_bytes, plan.min_memory_bytes, plan.overhead_bytes, live, wanted)
    if evicts := wanted > fastest.cache_bytes:
        held = replace(held, activations=tokens * spilled)
    host, below = fastest, wanted
    if device is not None:
        below = evicts * int(max(0, held.model + held.activations - device.cache_bytes))
        host = room(plan.memory_bytes, plan.min_memory_bytes, plan.overhead_bytes, 0, below)
    limits = ((host, plan.memory_bytes), (device, plan.device_memory_bytes))
    return Footprint(
        host=host,
        device=device,
        held=replace(held, activations=int(held.activations * min(1, passes.tokens / passes.count / tokens))),
        evicts=evicts,
        # Once anything is evicted, everything may come to have a place on disk.
        spill_bytes=held.model + held.activations if below > host.cache_bytes else 0,
        fits=all(tier is None or limit is None or tier.least_bytes <= limit for tier, limit in limits),
    )


def _token_bytes(work: Workload, activations: Activations) -> tuple[int, int, int]:
    """Outside the store; in it while nothing is evicted; in it after that."""
    if activations == "recompute":
        saved = work.layers * work.hidden_bytes + work.logits_bytes
        return work.live_bytes + work.layer_bytes, saved, saved
    kept, spilled = (work.layers * each + work.logits_bytes for each in (work.layer_bytes, work.spilled_layer_bytes))
    return (work.live_bytes + kept, 0, 0) if activations == "keep" else (work.live_bytes, kept, spilled)


def _held(plan: Plan, activations: int) -> Held:
    return Held(
        trained=sum(p.weight_bytes for p in plan.placements if p.trains),
        frozen=sum(p.weight_bytes for p in plan.placements if not p.trains),
        gradients=sum(p.gradient_bytes for p in plan.placements),
        state=sum(p.state_bytes for p in plan.placements),
        activations=activations,
    )
