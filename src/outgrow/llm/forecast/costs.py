"""The cost model: the memory, the disk traffic and the time of a step, for one rank and one way of running it.

It is pure arithmetic. What a row of data costs comes from a dry run (`Workload`), what the parameters cost from the
`Plan`, and what the machine can do from `Speeds`. The constants here are those of the software.

A step is one or more *waves*, each a forward and a backward pass that stream the model once. In the plain order each
micro-batch is a wave. Where micro-batches take turns, a wave has as many as `Turns.input_bytes` admits.
"""

import math
from dataclasses import dataclass, field, replace

from outgrow.llm.forecast.routes import Route
from outgrow.llm.forecast.speeds import Speeds
from outgrow.llm.forecast.workload import Workload, loss_costs
from outgrow.memory import GIB, MARGIN_BYTES, MIB, SWING_SHARE, in_flight_bytes
from outgrow.planning.options import Activations
from outgrow.planning.plans import Plan, Turns

# A reserve for the chunked loss's buffers, the operators' per-thread scratch, and the allocator's slack.
_SCRATCH_BYTES = 32 * MIB
# What CUDA's libraries page in on the host as their kernels first run.
_CUDA_LIBRARY_BYTES = GIB
# The shares of the measured matmul rate, which is a best case, that a model's layers and its attention reach.
_MATMUL_SHARE = 0.9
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
# Of the room that a single micro-batch leaves, the most that goes to the weights of a stop, and to the rest of a wave.
_STOP_SHARE = 0.75
_WAVE_SHARE = 0.6
# How often the operands and results of a call on several micro-batches' rows are in memory: as they came and joined.
# The gradient of a layer that trains holds on to those of a few calls more.
_ROWS_COPIES = 2
_TRAINED_ROWS_COPIES = 5
# A wave that has room for the whole step says so with a limit this far above it, so that no rounding splits it.
_UNLIMITED = 4


@dataclass(frozen=True, kw_only=True)
class Passes:
    """How a rank runs its `step_rows`: in `count` micro-batches, each at most as large as `rows` of the longest."""

    rows: int
    count: int
    step_rows: int
    activations: Activations
    kept_blocks: int = 0  # with "recompute", so many of the last blocks are spared
    turns: Turns = field(default_factory=Turns)

    def recomputed_blocks(self, work: Workload) -> int:
        return len(work.blocks) - self.kept_blocks if self.activations == "recompute" else 0

    def wave_rows(self, work: Workload) -> int:
        """The largest wave, in rows of the longest."""
        admitted = self.turns.input_bytes // max(work.input_bytes, 1)
        return max(self.rows, min(self.step_rows, admitted))

    def waves(self, work: Workload) -> int:
        if self.wave_rows(work) == self.step_rows and self.turns.input_bytes:
            return 1
        # A wave admits another micro-batch for as long as one like its largest would have room.
        mean_rows = _mean_rows(work, self) / self.count
        return math.ceil(self.count / (1 + int((self.wave_rows(work) - self.rows) / mean_rows)))

    def computed_share(self, work: Workload) -> float:
        """Of a step's tokens. The others are in prefixes that another sequence has computed."""
        lengths = work.lengths
        return lengths.computed_tokens(self.step_rows, self.count) / (self.step_rows * lengths.per_row * lengths.mean)

    def route(self, work: Workload) -> Route | None:
        """In the plain order, as in a step of one micro-batch, that is the route of whole blocks."""
        if not work.routes or not self.turns.input_bytes or self.count == 1:
            return next(iter(work.routes), None)
        return next((route for route in work.routes if route.cache_bytes <= self.turns.cache_bytes), work.routes[-1])


@dataclass(frozen=True, kw_only=True)
class HeldBytes:
    """What a rank holds, by kind. `activations` are those of one wave that are in the store.

    The first blocks may be recomputed and save little. They have `early_share` of the weights, and `early_activations`.
    """

    trained: int
    frozen: int
    gradients: int
    state: int
    activations: int
    early_activations: int = 0
    early_share: float = 0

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
    held: HeldBytes  # in a wave of the mean length
    saved_bytes: int  # the activations of the largest wave, wherever they are
    evicts: bool  # whether anything has to leave the tier that computes
    spill_bytes: int
    loading_bytes: int  # what goes to the spill file as the weights are loaded
    fits: bool

    @property
    def fastest(self) -> TierUse:
        """The tier that computes."""
        return self.device or self.host


def footprint(plan: Plan, work: Workload, passes: Passes) -> Footprint:
    """The footprint of a step. Where the budget is too small, the peak is that of a store which holds nothing."""
    totals = plan.totals
    wave_rows = passes.wave_rows(work)
    live = _pass_bytes(work, passes)
    if plan.in_memory:
        live = max(live, loss_costs(work.head, passes.rows * work.lengths.row_tokens, in_memory=True)[0])
    if wave_rows > passes.rows and (route := passes.route(work)) is not None:
        waiting = _waiting_bytes(work, route)
        rows_bytes = min(passes.turns.rows_bytes, wave_rows * _row_bytes(route))
        shared_call = passes.rows * waiting + _rows_copies(work, route) * rows_bytes
        live = max(live, shared_call) + (wave_rows - passes.rows) * waiting
    live += work.whole_weight_bytes + _SCRATCH_BYTES

    early, late = (wave_rows * nbytes for nbytes in _saved_bytes(work, passes))
    # Activations that PyTorch keeps are outside the store, and cannot give way.
    kept = late if passes.activations == "keep" else 0
    held = HeldBytes(
        trained=totals.trained,
        frozen=totals.frozen,
        gradients=totals.gradients,
        state=totals.state,
        activations=early + late - kept,
        early_share=passes.recomputed_blocks(work) / max(len(work.blocks), 1),
    )

    wanted = held.model + held.activations
    fastest = _tier_use(plan, plan.machine.gpu, live=live, fixed=kept, wanted=wanted)
    if plan.in_memory:
        fastest = replace(fastest, least_bytes=fastest.least_bytes + held.model)
    evicts = wanted > fastest.cache_bytes
    if evicts and not kept:
        held = replace(held, activations=early + late * work.spilled_bytes // max(work.saved_bytes, 1))
    elif not evicts and passes.count == 1 and not totals.stored:
        # Gradients take over the pages of activations that are gone, but only where neither is in the store.
        fastest = replace(fastest, peak_bytes=fastest.peak_bytes - min(held.gradients, kept))

    host = fastest
    if plan.machine.gpu:
        wanted = int(max(0, held.model + held.activations - fastest.cache_bytes))
        # The host's kernels need a copy of the weights whose gradients and state it holds.
        wanted += int(held.trained * min(1, wanted / max(held.gradients + held.state, 1)))
        host = _tier_use(plan, False, live=0, fixed=_CUDA_LIBRARY_BYTES, wanted=wanted)
    limits = ((host, plan.memory_bytes), (fastest, plan.device_memory_bytes))
    spills = wanted > host.cache_bytes
    mean_share = min(1, _mean_rows(work, passes) / passes.waves(work) / wave_rows)
    return Footprint(
        host=host,
        device=fastest if plan.machine.gpu else None,
        held=replace(held, activations=int(held.activations * mean_share), early_activations=int(early * mean_share)),
        saved_bytes=kept + held.activations,
        evicts=evicts,
        # Once anything is evicted, everything may come to have a place on disk.
        spill_bytes=(held.model - totals.in_place + held.activations) * spills,
        loading_bytes=(held.weights - totals.in_place) * spills,
        fits=all(limit is None or tier.least_bytes <= limit for tier, limit in limits),
    )


def fitting_turns(plan: Plan, work: Workload, passes: Passes, plain: Footprint) -> list[Turns]:
    """For each route, the largest wave that has room beside the `plain` order's footprint and the weights of a stop.

    If that is not the whole step, there is also the wave that leaves room for the gradients of a stop alone. It reads
    weights again, and writes less. There is none for a model that no pass has to fetch. Routes whose stops stay in the
    cache come first.
    """
    limit = plan.device_memory_bytes if plan.machine.gpu else plan.memory_bytes
    streams = plain.held.model > plain.fastest.cache_bytes or plan.zero == 3
    if limit is None or not streams or not plain.fits or passes.step_rows == 1:
        return []
    spare = limit - plain.fastest.least_bytes
    cached: list[Turns] = []
    uncached: list[Turns] = []
    for route in work.routes:
        if passes.activations == "recompute" and not any(route.dropped_bytes) and route is not work.routes[0]:
            continue  # Its stops are single layers, which are not recomputed.
        stop = route.cache_bytes + in_flight_bytes(route.cache_bytes * 3 // 2)
        room = min(spare - min(stop, _STOP_SHARE * spare), _WAVE_SHARE * spare) / (1 + SWING_SHARE)
        rows = _wave_rows(work, passes, route, room)
        (uncached if stop > _STOP_SHARE * spare else cached).append(_turns(work, passes, route, rows, room))
        gradients = max((stop.gradients for stop in route.stops if not stop.row_bytes), default=0)
        if gradients and not (plan.machine.gpu or route.batches_layers):
            more_rows = _wave_rows(work, passes, route, max(spare - gradients, 0) / (1 + SWING_SHARE))
            if more_rows > rows:
                uncached.append(_turns(work, passes, route, more_rows, 0))
    return cached + uncached


def _wave_rows(work: Workload, passes: Passes, route: Route, room: float) -> int:
    """The rows of a wave that has `room` for those beyond its first micro-batch."""
    # Where layers run on the rows of several, a wave gains only as far as those calls grow with it.
    calls = _rows_copies(work, route) * _row_bytes(route) * route.batches_layers
    return min(passes.step_rows, passes.rows + int(room / (_wave_row_bytes(work, passes, route) + calls)))


def _wave_row_bytes(work: Workload, passes: Passes, route: Route) -> int:
    return _waiting_bytes(work, route) + work.saved_bytes * (passes.activations == "keep")


def _turns(work: Workload, passes: Passes, route: Route, wave_rows: int, room: float) -> Turns:
    """A call on several micro-batches' rows takes the room of the pass that is not running, and the rest of `room`."""
    left = max(0, room - (wave_rows - passes.rows) * _wave_row_bytes(work, passes, route))
    rows_room = _pass_bytes(work, passes) - passes.rows * _waiting_bytes(work, route) + left
    return Turns(
        cache_bytes=route.cache_bytes,
        input_bytes=work.input_bytes * wave_rows * (_UNLIMITED if wave_rows == passes.step_rows else 1),
        rows_bytes=min(max(0, int(rows_room / _rows_copies(work, route))), wave_rows * _row_bytes(route)),
    )


def _mean_rows(work: Workload, passes: Passes) -> float:
    """The tokens that a step computes, in rows of the longest."""
    return work.lengths.computed_tokens(passes.step_rows, passes.count) / work.lengths.row_tokens


def _pass_bytes(work: Workload, passes: Passes) -> int:
    """What the running micro-batch holds outside the store. One that runs alone recomputes a block at a time."""
    again = max(work.block_bytes, default=0) if passes.activations == "recompute" else 0
    return passes.rows * (work.live_bytes + again)


def _waiting_bytes(work: Workload, route: Route) -> int:
    """What a row holds outside the store while it waits for its turn, forward or backward."""
    # Backward holds gradients in place of forward's tensors, and the input of an output layer that trains.
    return route.waiting_bytes + work.input_bytes


def _row_bytes(route: Route) -> int:
    return max((stop.row_bytes for stop in route.stops), default=0)


def _rows_copies(work: Workload, route: Route) -> int:
    if work.head is not None and not route.batches_layers:  # The loss's own figure has its fp32 copies.
        return _ROWS_COPIES
    trains = any(stop.row_bytes and stop.gradients for stop in route.stops)
    return (_TRAINED_ROWS_COPIES if trains else _ROWS_COPIES) * (1 + work.upcasts)


def _saved_bytes(work: Workload, passes: Passes) -> tuple[int, int]:
    """What a row saves for backward in the blocks that are recomputed, and in the rest of the model."""
    recomputed = passes.recomputed_blocks(work)
    if not recomputed or (route := passes.route(work)) is None:
        return 0, work.saved_bytes
    early = sum(work.block_bytes[:recomputed])
    return early - sum(route.dropped_bytes[:recomputed]), work.saved_bytes - early


def _tier_use(plan: Plan, gpu: bool, *, live: int, fixed: int, wanted: int) -> TierUse:
    """`live` and `fixed` bytes are outside the store, and `wanted` is what the store would hold if it could."""
    limit, least, overhead = plan.memory_bytes, plan.min_memory_bytes, plan.overhead_bytes
    if gpu:
        limit, least, overhead = plan.device_memory_bytes, plan.min_device_memory_bytes, plan.device_overhead_bytes
    outside = live + fixed
    # The overhead has two margins, of which the store keeps one.
    cache = math.inf if limit is None else max(0, limit - overhead + MARGIN_BYTES - (1 + SWING_SHARE) * outside)
    peak = overhead - 2 * MARGIN_BYTES + outside - min(live, _SCRATCH_BYTES) + min(wanted, cache)
    if limit is not None and wanted > cache and not gpu:
        peak = max(peak, limit - MARGIN_BYTES)  # Pages that are kept for reuse take the room for the swing.
    return TierUse(least_bytes=least + outside + int(SWING_SHARE * live), peak_bytes=int(peak), cache_bytes=cache)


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

    def total(self, waves: int) -> Flow:
        first = self.update + self.forward + self.backward
        later = self.forward + self.backward + self.accumulation
        return first + Flow((waves - 1) * later.read, (waves - 1) * later.written)


def traffic(held: HeldBytes, cache_bytes: float, waves: int) -> TierTraffic:
    """The traffic of a cache that evicts first what is needed last.

    A wave has two moments at which most is held: the turn from forward to backward, and the end of backward. Whatever
    exceeds the cache at one of them is below it then. The optimizer's state goes first, because one trip takes it past
    every such moment of a step. Gradients go next, because one trip takes them past two.
    """

    def within(nbytes: float, most: float) -> float:
        return min(max(nbytes, 0), most)

    if cache_bytes < held.model + held.activations:
        cache_bytes -= in_flight_bytes(int(cache_bytes))
    accumulates = waves > 1
    at_turn = held.weights + held.state + held.activations + held.gradients * accumulates - cache_bytes
    at_end = held.model - cache_bytes
    state = within(max(at_turn, at_end), held.state)
    gradients = within(max(at_end, at_turn if accumulates else 0) - state, held.gradients)
    # Early layers' weights and activations are needed last alike.
    below = within(at_turn - state - gradients * accumulates, held.weights + held.activations)
    early_weights = held.early_share * held.weights
    activations = weights_at_turn = 0.0
    for weights, saved in (
        (early_weights, held.early_activations),
        (held.weights - early_weights, held.activations - held.early_activations),
    ):
        share = within(below, weights + saved) / max(weights + saved, 1)
        below -= weights + saved
        activations += share * saved
        weights_at_turn += share * weights
    weights_at_end = within(at_end - state - gradients, held.weights)
    updated = within(weights_at_turn + weights_at_end, held.weights) * held.trained / max(held.weights, 1)
    return TierTraffic(
        forward=Flow(weights_at_end, activations),
        backward=Flow(weights_at_turn + activations, gradients),
        update=Flow(state + gradients, state + updated),
        accumulation=Flow(gradients),
        state_share=state / max(held.state, 1),
    )


def _with_repeats(once: TierTraffic, work: Workload, passes: Passes, cache_bytes: float) -> TierTraffic:
    """Adds what a wave moves again, for stops that do not stay in the cache from one visit to the next."""
    if (route := passes.route(work)) is None or cache_bytes == math.inf:
        return once
    usable = cache_bytes - in_flight_bytes(int(cache_bytes))
    waves = passes.waves(work)
    batches = passes.count / waves
    recomputed = passes.recomputed_blocks(work) / len(work.blocks) * any(route.dropped_bytes)
    forward = once.forward
    backward = once.backward
    for stop, count in route.stops.items():
        visits = batches
        if stop.row_bytes:
            batch_bytes = stop.row_bytes * _mean_rows(work, passes) / passes.count
            visits = min(batches, math.ceil(batches / max(1, passes.turns.rows_bytes // batch_bytes)))
        missed_weights = count * max(0, stop.weights - usable)
        missed = count * max(0, stop.weights + stop.gradients - usable)
        missed_gradients = count * max(0, stop.gradients - usable)  # The store keeps them before the weights.
        second_runs = 0 if stop.row_bytes else recomputed * visits
        forward += Flow((visits - 1) * missed_weights)
        backward += Flow((visits - 1) * missed + second_runs * missed_weights, (visits - 1) * missed_gradients)
    return replace(once, forward=forward, backward=backward)


@dataclass(kw_only=True)
class StepTime:
    """How long a step takes: arithmetic, and the transfers that run beside it."""

    compute_seconds: float
    waits: dict[str, float]  # what each kind of transfer adds to `compute_seconds`
    busy: dict[str, float]  # how long each kind of transfer is under way
    disk: Flow  # one rank's bytes
    forward_seconds: float  # the part of `compute_seconds` that a pass without gradients takes too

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
    fastest = size.fastest
    waves = passes.waves(work)

    def through(cache_bytes: float) -> TierTraffic:
        return _with_repeats(traffic(held, cache_bytes, waves), work, passes, cache_bytes)

    above_disk = size.host.cache_bytes + (size.device.cache_bytes if size.device else 0)
    disk = through(above_disk if size.spill_bytes else math.inf)
    link = through(fastest.cache_bytes if size.device and size.evicts else math.inf)
    overlap = 1 + (_OVERLAP - 1) * min(1, fastest.cache_bytes / _PREFETCH_BYTES)
    forward, backward = (passes.count / waves * seconds for seconds in _pass_seconds(plan, work, passes, size, speeds))
    time = StepTime(compute_seconds=0, waits={}, busy={}, disk=disk.total(waves), forward_seconds=waves * forward)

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
    sent_gradients = held.gradients * 32 / plan.options.master_bits  # They travel in fp32.
    reduced_each_pass = sent_gradients * others if plan.zero >= 2 else 0
    reduced_once = (2, 1, 0, 0)[plan.zero] * sent_gradients * others / plan.dp_size
    refreshed = held.trained * others / plan.dp_size if plan.zero in (1, 2) else 0
    sent_backward = gathered + reduced_each_pass

    later = waves - 1
    add_phase(1, forward + update, disk.forward + disk.update, link_forward, gathered + refreshed, host_update)
    add_phase(1, backward, disk.backward, link_backward, sent_backward + reduced_once)
    add_phase(later, forward, disk.forward, link.forward, gathered)
    add_phase(later, backward, disk.backward + disk.accumulation, link.backward + link.accumulation, sent_backward)
    return time


def _pass_seconds(plan: Plan, work: Workload, passes: Passes, size: Footprint, speeds: Speeds) -> tuple[float, float]:
    """Of one micro-batch's forward and backward pass, which wait for no transfer."""
    rows = _mean_rows(work, passes) / passes.count
    tokens = rows * work.lengths.row_tokens
    memory_rate = speeds.device_memory if size.device else speeds.memory
    product_rate = (speeds.int8_matmul or speeds.matmul) * _MATMUL_SHARE
    attention_flops = rows * work.attention_flops * work.lengths.mean / work.lengths.longest
    attention_flops *= 2 - passes.computed_share(work)  # The tokens that remain are those that see the most keys.
    attention = attention_flops / (speeds.matmul * _ATTENTION_SHARE)
    elementwise = _ACTIVATION_TRIPS * rows * work.saved_bytes / memory_rate
    forward = rows * work.forward_flops / product_rate + attention + elementwise
    backward = rows * work.backward_flops / product_rate + 2.5 * attention + 2 * elementwise
    backward += 2 * size.held.gradients / memory_rate

    # The interpreter runs ahead of a GPU, and in turn with a CPU.
    interpreter = _BLOCK_SECONDS * len(work.blocks)
    combine = max if size.device else sum
    # A block's two sums over the tensor-parallel ranks, which nothing can hide.
    tp_size = plan.machine.tp_size
    summed_bytes = 2 * len(work.blocks) * rows * work.input_bytes * 2 * (tp_size - 1) / tp_size
    sum_rate = speeds.link if size.device else memory_rate / _EXCHANGE_TRIPS
    either_way = size.held.weights / memory_rate + summed_bytes / sum_rate
    forward = combine([forward, interpreter]) + either_way
    backward = combine([backward, interpreter]) + either_way
    if (route := passes.route(work)) is not None:
        repeated_share = route.repeated_flops / max(work.forward_flops, 1)
        backward += forward * repeated_share * passes.recomputed_blocks(work) / len(work.blocks)
    _, loss_forward, loss_backward = loss_costs(work.head, 1, in_memory=plan.in_memory)
    return forward + tokens * loss_forward / product_rate, backward + tokens * loss_backward / product_rate
