"""The cost model: the memory, the disk traffic and the time of a step, for one rank and one way of running it.

It is pure arithmetic. What a sequence costs comes from a dry run (`Workload`), what the parameters cost from the
`Plan`, and what the machine can do from `Speeds`. The constants here are those of the software.
"""

import math
from dataclasses import dataclass, replace

from outgrow.llm.forecast.speeds import Speeds
from outgrow.llm.forecast.workload import Workload, loss_costs
from outgrow.memory import GIB, MARGIN_BYTES, MIB, SWING_SHARE, in_flight_bytes
from outgrow.planning.options import Activations
from outgrow.planning.plans import Plan

# A reserve for the chunked loss's buffers, the operators' per-thread scratch, and the allocator's slack.
_SCRATCH_BYTES = 32 * MIB
# What CUDA's libraries page in on the host as their kernels first run.
_CUDA_LIBRARY_BYTES = GIB
# The shares of the measured matmul rate, which is a best case, that a model's layers and its attention reach.
_MATMUL_SHARE = 0.8
_ATTENTION_SHARE = 0.5
# How often a saved activation's bytes pass through memory outside matrix products: forward, and twice that backward.
_ACTIVATION_TRIPS = 3
# The interpreter's time for one block, forward or backward.
_BLOCK_SECONDS = 0.002
# Work of times a and b that runs side by side takes (a^n + b^n)^(1/n): n = 1 is no overlap, and infinity is perfect.
_OVERLAP = 4
# With less cache than this there is too little to prefetch into, and the overlap shrinks.
_PREFETCH_BYTES = 150 * MIB
# A byte that goes to a rank on the same machine is read and written this many times.
_EXCHANGE_TRIPS = 6


@dataclass(frozen=True, kw_only=True)
class Passes:
    """How a rank runs its share of a step: in `count` micro-batches of at most `rows` of the longest sequence."""

    rows: int
    count: int
    tokens: float  # in all of them together
    activations: Activations


@dataclass(frozen=True, kw_only=True)
class HeldBytes:
    """What a rank holds, by kind. `activations` are those of one pass that are in the store."""

    trained: int
    frozen: int
    gradients: int
    state: int
    activations: int

    @property
    def weights(self) -> int:
        return self.trained + self.frozen

    @property
    def model(self) -> int:
        return self.weights + self.gradients + self.state


@dataclass(frozen=True, kw_only=True)
class TierUse:
    """Of RAM or of a GPU. `cache_bytes` is what its budget leaves for model data and saved activations."""

    least_bytes: int
    peak_bytes: int
    cache_bytes: float


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """The memory and the disk that a rank takes."""

    host: TierUse
    device: TierUse | None
    held: HeldBytes  # in a pass of the mean length
    saved_bytes: int  # the activations of the longest pass, wherever they are
    evicts: bool  # whether anything has to leave the tier that computes
    spill_bytes: int
    fits: bool


def footprint(plan: Plan, work: Workload, passes: Passes) -> Footprint:
    """The footprint of a step. Where the budget is too small, the peak is that of a store which holds nothing."""
    tokens = passes.rows * work.lengths.longest
    live = passes.rows * work.live_bytes
    saved = passes.rows * work.saved_bytes
    spilled = passes.rows * work.spilled_bytes
    if passes.activations == "recompute":
        live += passes.rows * work.block_bytes
        saved = spilled = passes.rows * work.checkpointed_bytes
    if plan.in_memory:
        live = max(live, loss_costs(work.head, tokens, in_memory=True)[0])
    live += work.whole_weight_bytes + _SCRATCH_BYTES
    # Activations that PyTorch keeps are outside the store, and cannot give way.
    kept = saved if passes.activations == "keep" else 0
    held = HeldBytes(
        trained=sum(p.weight_bytes for p in plan.placements if p.trains),
        frozen=sum(p.weight_bytes for p in plan.placements if not p.trains),
        gradients=sum(p.gradient_bytes for p in plan.placements),
        state=sum(p.state_bytes for p in plan.placements),
        activations=saved - kept,
    )

    wanted = held.model + held.activations
    fastest = _tier_use(plan, plan.machine.gpu, live=live, fixed=kept, wanted=wanted)
    if plan.in_memory:
        fastest = replace(fastest, least_bytes=fastest.least_bytes + held.model)
    evicts = wanted > fastest.cache_bytes
    if evicts and not kept:
        held = replace(held, activations=spilled)
    elif not evicts and passes.count == 1 and all(placement.geometry is None for placement in plan.placements):
        # Gradients take over the pages of activations that are gone, but only where neither is in the store.
        fastest = replace(fastest, peak_bytes=fastest.peak_bytes - min(held.gradients, kept))

    host = fastest
    if plan.machine.gpu:
        wanted = int(max(0, held.model + held.activations - fastest.cache_bytes))
        # The host's kernels need a copy of the weights whose gradients and state it holds.
        wanted += int(held.trained * min(1, wanted / max(held.gradients + held.state, 1)))
        host = _tier_use(plan, False, live=0, fixed=_CUDA_LIBRARY_BYTES, wanted=wanted)
    limits = ((host, plan.memory_bytes), (fastest, plan.device_memory_bytes))
    return Footprint(
        host=host,
        device=fastest if plan.machine.gpu else None,
        held=replace(held, activations=int(held.activations * min(1, passes.tokens / passes.count / tokens))),
        saved_bytes=kept + held.activations,
        evicts=evicts,
        # Once anything is evicted, everything may come to have a place on disk.
        spill_bytes=held.model + held.activations if wanted > host.cache_bytes else 0,
        fits=all(limit is None or tier.least_bytes <= limit for tier, limit in limits),
    )


def _tier_use(plan: Plan, gpu: bool, *, live: int, fixed: int, wanted: int) -> TierUse:
    """`live` and `fixed` bytes are outside the store, and `wanted` is what the store would hold if it could."""
    limit, least, overhead = plan.memory_bytes, plan.min_memory_bytes, plan.overhead_bytes
    if gpu:
        limit, least, overhead = plan.device_memory_bytes, plan.min_device_memory_bytes, plan.device_overhead_bytes
    outside = live + fixed
    # The overhead has two margins, of which the store keeps one.
    cache = math.inf if limit is None else max(0, limit - overhead + MARGIN_BYTES - (1 + SWING_SHARE) * outside)
    return TierUse(
        least_bytes=least + outside + int(SWING_SHARE * live),
        peak_bytes=int(overhead - 2 * MARGIN_BYTES + outside - min(live, _SCRATCH_BYTES) + min(wanted, cache)),
        cache_bytes=cache,
    )


@dataclass(frozen=True)
class Flow:
    """Bytes that come up from a lower tier, and go down to it."""

    read: float = 0.0
    written: float = 0.0

    def __add__(self, other: "Flow") -> "Flow":
        return Flow(self.read + other.read, self.written + other.written)


@dataclass(frozen=True, kw_only=True)
class TierTraffic:
    """What crosses between a cache and the tier below it, in each part of a step."""

    forward: Flow
    backward: Flow
    update: Flow  # on top of the first forward pass
    accumulation: Flow  # on top of each backward pass but the first
    state_share: float  # of the optimizer's state, how much lives below the cache

    def total(self, passes: int) -> Flow:
        first = self.update + self.forward + self.backward
        later = self.forward + self.backward + self.accumulation
        return first + Flow((passes - 1) * later.read, (passes - 1) * later.written)


def traffic(held: HeldBytes, cache_bytes: float, passes: int) -> TierTraffic:
    """The traffic of a cache that evicts first what is needed last.

    A pass has two moments at which most is held: the turn from forward to backward, and the end of backward. Whatever
    exceeds the cache at one of them is below it then. The optimizer's state goes first, because one trip takes it past
    every such moment of a step. Gradients go next, because one trip takes them past two.
    """

    def within(nbytes: float, most: float) -> float:
        return min(max(nbytes, 0), most)

    if cache_bytes < held.model + held.activations:
        cache_bytes -= in_flight_bytes(int(cache_bytes))
    accumulates = passes > 1
    at_turn = held.weights + held.state + held.activations + held.gradients * accumulates - cache_bytes
    at_end = held.model - cache_bytes
    state = within(max(at_turn, at_end), held.state)
    gradients = within(max(at_end, at_turn if accumulates else 0) - state, held.gradients)
    # Early layers' weights and activations are needed last alike.
    passing = held.weights + held.activations
    share = within(at_turn - state - gradients * accumulates, passing) / max(passing, 1)
    activations = share * held.activations
    weights_at_turn = share * held.weights
    weights_at_end = within(at_end - state - gradients, held.weights)
    updated = within(weights_at_turn + weights_at_end, held.weights) * held.trained / max(held.weights, 1)
    return TierTraffic(
        forward=Flow(weights_at_end, activations),
        backward=Flow(weights_at_turn + activations, gradients),
        update=Flow(state + gradients, state + updated),
        accumulation=Flow(gradients),
        state_share=state / max(held.state, 1),
    )


@dataclass(kw_only=True)
class StepTime:
    """How long a step takes: arithmetic, and the transfers that run beside it."""

    compute_seconds: float
    waits: dict[str, float]  # what each kind of transfer adds to `compute_seconds`
    busy: dict[str, float]  # how long each kind of transfer is under way
    disk: Flow  # one rank's bytes

    @property
    def seconds(self) -> float:
        return self.compute_seconds + sum(self.waits.values())

    @property
    def bottleneck(self) -> str:
        """What is busy longest."""
        seconds = {"compute": self.compute_seconds, **self.busy}
        return max(seconds, key=seconds.__getitem__)


def step_time(plan: Plan, work: Workload, passes: Passes, size: Footprint, speeds: Speeds) -> StepTime:
    """Adds up the phases of a step. Within each, transfers hide behind arithmetic as far as they can."""
    held = size.held
    fastest = size.device or size.host
    above_disk = size.host.cache_bytes + (size.device.cache_bytes if size.device else 0)
    disk = traffic(held, above_disk if size.spill_bytes else math.inf, passes.count)
    link = traffic(held, fastest.cache_bytes if size.device and size.evicts else math.inf, passes.count)
    overlap = 1 + (_OVERLAP - 1) * min(1, fastest.cache_bytes / _PREFETCH_BYTES)
    time = StepTime(compute_seconds=0, waits={}, busy={}, disk=disk.total(passes.count))

    def add_phase(repeats: int, compute: float, flow: Flow, linked: Flow, sent: float, host: float = 0) -> None:
        transfers = {
            "disk": flow.read / speeds.disk_read + flow.written / speeds.disk_write,
            "GPU link": max(linked.read, linked.written) / speeds.link,
            "host update": host,
            "network": sent / speeds.network,
        }
        if size.device is None:
            # Transfers take the memory's bandwidth too, and between the ranks of a machine they are all CPU work.
            compute += (flow.read + flow.written + sent * _EXCHANGE_TRIPS) / speeds.memory
            # The disk keeps one core busy: in the store's threads, the kernel and a hypervisor.
            compute += transfers["disk"] / speeds.cores
        elif speeds.network == math.inf:
            transfers["GPU link"] += sent / speeds.link
        powers = {name: seconds**overlap for name, seconds in transfers.items() if seconds}
        waited = (compute**overlap + sum(powers.values())) ** (1 / overlap) - compute
        time.compute_seconds += repeats * compute
        for name, power in powers.items():
            time.waits[name] = time.waits.get(name, 0) + repeats * waited * power / sum(powers.values())
            time.busy[name] = time.busy.get(name, 0) + repeats * transfers[name]

    forward, backward = _pass_seconds(plan, work, passes, size, speeds)
    update_bytes = 2 * held.trained + held.gradients + 2 * held.state
    update = update_bytes / speeds.memory
    host_update = 0.0
    if size.device:
        # State that has left the GPU is updated on the host, while the GPU works.
        host_update = link.state_share * update
        update = (1 - link.state_share) * update_bytes / speeds.device_memory
    # For that, new weights come up and gradients go down, where they do not travel anyway.
    link_forward = Flow(max(link.forward.read, link.state_share * held.trained), link.forward.written)
    link_backward = Flow(link.backward.read, max(link.backward.written, link.state_share * held.gradients))

    # To the other data-parallel ranks, a rank sends all of a tensor but its own share.
    others = plan.dp_size - 1
    gathered = held.weights * others if plan.zero == 3 else 0
    reduced_each_pass = held.gradients * others if plan.zero >= 2 else 0
    reduced_once = (2, 1, 0, 0)[plan.zero] * held.gradients * others / plan.dp_size
    refreshed = held.trained * others / plan.dp_size if plan.zero in (1, 2) else 0
    sent_backward = gathered + reduced_each_pass

    later = passes.count - 1
    add_phase(1, forward + update, disk.forward + disk.update, link_forward, gathered + refreshed, host_update)
    add_phase(1, backward, disk.backward, link_backward, sent_backward + reduced_once)
    add_phase(later, forward, disk.forward, link.forward, gathered)
    add_phase(later, backward, disk.backward + disk.accumulation, link.backward + link.accumulation, sent_backward)
    return time


def _pass_seconds(plan: Plan, work: Workload, passes: Passes, size: Footprint, speeds: Speeds) -> tuple[float, float]:
    """Of one forward and one backward pass that wait for no transfer."""
    tokens = passes.tokens / passes.count
    rows = tokens / work.lengths.longest
    memory_rate = speeds.device_memory if size.device else speeds.memory
    product_rate = speeds.matmul * _MATMUL_SHARE
    attention_flops = rows * work.attention_flops * work.lengths.mean / work.lengths.longest
    attention = attention_flops / (speeds.matmul * _ATTENTION_SHARE)
    elementwise = _ACTIVATION_TRIPS * rows * work.saved_bytes / memory_rate
    forward = rows * work.forward_flops / product_rate + attention + elementwise
    backward = rows * work.backward_flops / product_rate + 2.5 * attention + 2 * elementwise
    backward += 2 * size.held.gradients / memory_rate

    # The interpreter runs ahead of a GPU, and in turn with a CPU.
    interpreter = _BLOCK_SECONDS * work.blocks
    combine = max if size.device else sum
    # A block's two sums over the tensor-parallel ranks, which nothing can hide.
    tp_size = plan.machine.tp_size
    summed_bytes = 2 * work.blocks * rows * work.hidden_bytes * 2 * (tp_size - 1) / tp_size
    sum_rate = speeds.link if size.device else memory_rate / _EXCHANGE_TRIPS
    either_way = size.held.weights / memory_rate + summed_bytes / sum_rate
    forward = combine([forward, interpreter]) + either_way
    backward = combine([backward, interpreter]) + either_way
    if passes.activations == "recompute":
        backward += forward
    _, loss_forward, loss_backward = loss_costs(work.head, 1, in_memory=plan.in_memory)
    return forward + tokens * loss_forward / product_rate, backward + tokens * loss_backward / product_rate
