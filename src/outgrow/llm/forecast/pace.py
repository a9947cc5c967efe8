"""How long a step takes: arithmetic, and the transfers that run beside it.

The constants are those of the software. Everything that belongs to the machine comes from `Speeds`.
"""

import math
from dataclasses import dataclass

from outgrow.llm.forecast.footprint import Footprint, Passes
from outgrow.llm.forecast.speeds import Speeds
from outgrow.llm.forecast.traffic import Flow, Traffic, traffic
from outgrow.llm.forecast.workload import Workload
from outgrow.memory import MIB
from outgrow.planning.plans import Plan

# The shares of the measured matmul rate, which is a best case, that a model's layers and its attention reach.
MATMUL_SHARE = 0.8
ATTENTION_SHARE = 0.5
# How often, forward and backward together, a saved activation's bytes pass through memory outside matrix products.
ACTIVATION_TRIPS = 9
# The interpreter's time for one layer in one pass.
LAYER_SECONDS = 0.004
# Work of times a and b that runs side by side takes (a^n + b^n)^(1/n): n = 1 is no overlap, and infinity is perfect.
OVERLAP = 4
# With less cache than this there is too little to prefetch into, and the overlap shrinks.
PREFETCH_BYTES = 150 * MIB
# The cores that a disk transfer keeps busy while it lasts: in the store's threads, the kernel and a hypervisor.
DISK_CORES = 1
# The store's buffers for transfers under way, as a share of its cache.
IN_FLIGHT_SHARE = 1 / 12
# A byte that goes to a rank on the same machine is read and written this many times.
EXCHANGE_TRIPS = 6


@dataclass(frozen=True, kw_only=True)
class Pace:
    seconds: float
    compute_seconds: float
    waits: dict[str, float]
    """What each kind of transfer adds to `compute_seconds`."""
    busy: dict[str, float]
    """How long each kind of transfer is under way."""
    disk: Flow
    """One rank's bytes."""

    @property
    def bottleneck(self) -> str:
        """What is busy longest."""
        seconds = {"compute": self.compute_seconds, **self.busy}
        return max(seconds, key=seconds.__getitem__)


@dataclass(frozen=True)
class _Phase:
    """A part of the step, within which transfers can hide behind arithmetic."""

    repeats: int
    compute: float
    transfers: dict[str, float]


def pace(plan: Plan, work: Workload, passes: Passes, size: Footprint, speeds: Speeds, tp_size: int) -> Pace:
    held, count, on_gpu = size.held, passes.count, size.device is not None
    fastest = size.device or size.host
    above_disk = size.host.cache_bytes + (size.device.cache_bytes if size.device else 0)
    disk = traffic(held, above_disk * (1 - IN_FLIGHT_SHARE) if size.spill_bytes else math.inf, count)
    link = traffic(held, fastest.cache_bytes * (1 - IN_FLIGHT_SHARE) if on_gpu and size.evicts else math.inf, count)
    forward, backward = _pass_seconds(plan, work, passes, size, speeds, tp_size)
    update_bytes = 2 * held.trained + held.gradients + 2 * held.state
    # State that has left the GPU is updated on the host, while the GPU works: weights come up, and state stays down.
    on_host = link.state_share if on_gpu else 1
    update, host_update = update_bytes * (1 - on_host) / speeds.device_memory, update_bytes * on_host / speeds.memory
    if not on_gpu:
        update, host_update = host_update, 0
    sent = _sent_bytes(plan, size)

    def phase(repeats: int, compute: float, flow: Flow, linked: Flow, sent: float, host: float = 0) -> _Phase:
        transfers = {
            "disk": flow.read / speeds.disk_read + flow.written / speeds.disk_write,
            "GPU link": max(linked.read, linked.written) / speeds.link,
            "host update": host,
            "network": sent / speeds.network,
        }
        # Transfers take the memory's bandwidth too, and between CPU ranks of one machine they are all CPU work.
        if not on_gpu:
            compute += (flow.read + flow.written + sent * EXCHANGE_TRIPS) / speeds.memory
            compute += transfers["disk"] * DISK_CORES / speeds.cores
        elif speeds.network == math.inf:
            transfers["GPU link"] += sent / speeds.link
        return _Phase(repeats, compute, transfers)

    up, down = _host_update_flows(link, size)
    phases = (
        phase(
            1, forward + update, disk.forward + disk.update, link.forward + up, sent.forward + sent.update, host_update
        ),
        phase(count - 1, forward, disk.forward, link.forward, sent.forward),
        phase(1, backward, disk.backward, link.backward + down, sent.backward + sent.last),
        phase(count - 1, backward, disk.backward + disk.accumulation, link.backward + link.accumulation, sent.backward),
    )
    return _summed(phases, 1 + (OVERLAP - 1) * min(1, fastest.cache_bytes / PREFETCH_BYTES), disk.total)


def _summed(phases: tuple[_Phase, ...], overlap: float, disk: Flow) -> Pace:
    compute, waits, busy = 0.0, dict[str, float](), dict[str, float]()
    for phase in phases:
        powers = {name: seconds**overlap for name, seconds in phase.transfers.items() if seconds}
        waited = (phase.compute**overlap + sum(powers.values())) ** (1 / overlap) - phase.compute
        compute += phase.repeats * phase.compute
        for name, power in powers.items():
            waits[name] = waits.get(name, 0) + phase.repeats * waited * power / sum(powers.values())
            busy[name] = busy.get(name, 0) + phase.repeats * phase.transfers[name]
    return Pace(seconds=compute + sum(waits.values()), compute_seconds=compute, waits=waits, busy=busy, disk=disk)


def _pass_seconds(
    plan: Plan, work: Workload, passes: Passes, size: Footprint, speeds: Speeds, tp_size: int
) -> tuple[float, float]:
    """Of one forward and one backward pass that wait for no transfer."""
    tokens = passes.tokens / passes.count
    memory = speeds.device_memory if size.device else speeds.memory
    product, attention = (tokens / (speeds.matmul * share) for share in (MATMUL_SHARE, ATTENTION_SHARE))
    elementwise = ACTIVATION_TRIPS * tokens * (work.layers * work.layer_bytes + work.logits_bytes) / memory
    # A layer's two sums over the tensor-parallel ranks, which nothing can hide.
    summed = 2 * work.layers * tokens * work.hidden_bytes * 2 * (tp_size - 1) / tp_size
    either_way = size.held.weights / memory + summed * (1 / speeds.link if size.device else EXCHANGE_TRIPS / memory)
    forward = work.forward_flops * product + work.attention_flops * attention + elementwise / 3
    backward = work.backward_flops * product + 2.5 * work.attention_flops * attention + 2 * elementwise / 3
    backward += 2 * size.held.gradients / memory
    # The interpreter runs ahead of a GPU, and in turn with a CPU.
    interpreter = LAYER_SECONDS * work.layers / 2
    forward, backward = (max(s, interpreter) if size.device else s + interpreter for s in (forward, backward))
    backward += (forward + either_way) * (passes.activations == "recompute")
    head_forward, head_backward = (count * work.head_flops * product for count in work.head_products)
    return forward + either_way + head_forward, backward + either_way + head_backward


def _host_update_flows(link: Traffic, size: Footprint) -> tuple[Flow, Flow]:
    """The new weights' way up, and the gradients' way down, where they do not travel anyway."""
    up = max(0, link.state_share * size.held.trained - link.forward.read)
    down = max(0, link.state_share * size.held.gradients - link.backward.written)
    return Flow(read=up), Flow(written=down)


@dataclass(frozen=True, kw_only=True)
class _Sent:
    """To other data-parallel ranks: in each pass, in the last backward pass only, and after the update."""

    forward: float
    backward: float
    last: float
    update: float


def _sent_bytes(plan: Plan, size: Footprint) -> _Sent:
    held, ranks, zero = size.held, plan.dp_size, plan.zero
    # A rank sends all of a tensor but its own share.
    gradients = held.gradients * (ranks - 1) / (1 if zero >= 2 else ranks)
    gathered = held.weights * (ranks - 1) * (zero == 3)
    return _Sent(
        forward=gathered,
        backward=gathered + gradients * (zero >= 2),
        last=gradients * (2, 1, 0, 0)[zero],
        update=held.trained * (ranks - 1) / ranks * (zero in (1, 2)),
    )
