"""The memory and the disk that one rank takes, for one way of running a step."""

import math
from dataclasses import dataclass, replace

from outgrow.llm.forecast.traffic import Held
from outgrow.llm.forecast.workload import Workload
from outgrow.memory import GIB, MARGIN_BYTES
from outgrow.planning.options import Activations
from outgrow.planning.plans import Plan

# A workload's live bytes are a bound, for the least budget to rest on. This share of them is to be expected.
LIVE_SHARE = 0.7
# The store leaves this share of the live activations' bytes free, for them to vary.
_SWING_SHARE = 0.25
# What CUDA's libraries page in on the host as their kernels first run.
_CUDA_LIBRARY_BYTES = GIB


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
    saved_bytes: int
    """The activations of the longest pass, wherever they are."""
    evicts: bool
    """Whether anything has to leave the tier that computes."""
    spill_bytes: int
    fits: bool


def footprint(plan: Plan, work: Workload, passes: Passes) -> Footprint:
    tokens, way = passes.rows * work.lengths.longest, passes.activations
    live, kept, spilled = (tokens * each for each in _token_bytes(work, way))
    live += work.fixed_bytes
    # Activations that PyTorch keeps are outside the store, and cannot give way.
    fixed, held = kept * (way == "keep"), _held(plan, kept * (way != "keep"))
    # Gradients take over the pages of activations that are gone, but only where neither is in the store.
    plain = passes.count == 1 and all(placement.geometry is None for placement in plan.placements)
    reused = min(held.gradients, kept) * plain
    wanted = held.model + held.activations

    host_sizes = (plan.memory_bytes, plan.min_memory_bytes, plan.overhead_bytes)
    device_sizes = (plan.device_memory_bytes, plan.min_device_memory_bytes, plan.device_overhead_bytes)
    on_gpu = plan.device.type != "cpu"
    fastest = _room(*(device_sizes if on_gpu else host_sizes), live=live, fixed=fixed, wanted=wanted)
    if evicts := wanted > fastest.cache_bytes:
        held = replace(held, activations=spilled * (way != "keep"))
    elif way == "keep":
        fastest = replace(fastest, peak_bytes=fastest.peak_bytes - reused)
    host, device, below = fastest, None, wanted
    if on_gpu:
        device, below = fastest, evicts * int(max(0, held.model + held.activations - fastest.cache_bytes))
        # The host's kernels need a copy of the weights whose gradients and state it holds.
        below += int(held.trained * min(1, below / max(held.gradients + held.state, 1)))
        host = _room(*host_sizes, live=0, fixed=_CUDA_LIBRARY_BYTES, wanted=below)
    limits = ((host, plan.memory_bytes), (device, plan.device_memory_bytes))
    return Footprint(
        host=host,
        device=device,
        held=replace(held, activations=int(held.activations * min(1, passes.tokens / passes.count / tokens))),
        saved_bytes=fixed + held.activations,
        evicts=evicts,
        # Once anything is evicted, everything may come to have a place on disk.
        spill_bytes=held.model + held.activations if below > host.cache_bytes else 0,
        fits=all(tier is None or limit is None or tier.least_bytes <= limit for tier, limit in limits),
    )


def _room(limit: int | None, least: int, overhead: int, *, live: int, fixed: int, wanted: int) -> Room:
    """`overhead` has two margins, of which the store keeps one. `wanted` is what the store would hold if it could."""
    swing = LIVE_SHARE * live + fixed
    cache = math.inf if limit is None else max(0, limit - overhead + MARGIN_BYTES - (1 + _SWING_SHARE) * swing)
    peak = overhead - 2 * MARGIN_BYTES + swing + min(wanted, cache)
    return Room(least_bytes=least + live + fixed, peak_bytes=int(peak), cache_bytes=cache)


def _token_bytes(work: Workload, activations: Activations) -> tuple[int, int, int]:
    """Alive at one moment; saved while nothing is evicted; saved after that."""
    if activations == "recompute":
        saved = work.layers * work.hidden_bytes + work.logits_bytes
        return work.live_bytes + work.layer_bytes, saved, saved
    kept, spilled = (work.layers * each + work.logits_bytes for each in (work.layer_bytes, work.spilled_layer_bytes))
    return work.live_bytes, kept, spilled


def _held(plan: Plan, activations: int) -> Held:
    return Held(
        trained=sum(p.weight_bytes for p in plan.placements if p.trains),
        frozen=sum(p.weight_bytes for p in plan.placements if not p.trains),
        gradients=sum(p.gradient_bytes for p in plan.placements),
        state=sum(p.state_bytes for p in plan.placements),
        activations=activations,
    )
