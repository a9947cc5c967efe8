"""The limits within which the micro-batches of `optimizer.accumulate` take turns.

They follow from the plan alone, and not from what the process measures later, so that a resumed run adds its gradients
up in the same order.
"""

from __future__ import annotations

from dataclasses import dataclass

from outgrow.planning.plans import Plan

SAVED_PER_BLOCK = 24
"""About what a transformer's block saves for backward, as a multiple of its input."""
_CACHE_SHARE_OF_BUDGET = 0.5
_CACHE_SHARE_OF_HOST_CACHE = 0.6  # the store keeps a third of that free, to read ahead
_WAVE_SHARE = 0.4


@dataclass(frozen=True)
class TurnLimits:
    streams: bool  # whether each pass fetches the weights again, from a lower tier or from other ranks
    cache_bytes: int  # for the weights and gradients of the module whose turn it is
    wave_bytes: int  # for the tensors of the micro-batches that wait


def turn_limits(plan: Plan) -> TurnLimits:
    model_bytes = sum(placement.nbytes for placement in plan.placements)
    streams = plan.disk_bytes > 0 or (plan.zero == 3 and plan.dp_size > 1)
    # Without a budget: half of what is free, rounded so that it is seldom another figure in another run.
    room = 1 << max(plan.machine.available_bytes // 2, 1).bit_length() - 1
    if plan.device_memory_bytes is not None:
        room = max(plan.device_memory_bytes - plan.device_overhead_bytes, 0)
        streams |= model_bytes > room
    elif plan.memory_bytes is not None and not plan.machine.gpu:
        room = max(plan.memory_bytes - plan.overhead_bytes, 0)
    cache_bytes = _CACHE_SHARE_OF_BUDGET * room
    if plan.host_cache_bytes is not None and not plan.machine.gpu:
        cache_bytes = min(cache_bytes, _CACHE_SHARE_OF_HOST_CACHE * plan.host_cache_bytes)
    return TurnLimits(streams, int(cache_bytes), int(_WAVE_SHARE * room))


def waiting_factor(*, splits_blocks: bool) -> int:
    """What a waiting micro-batch holds, as a multiple of a block's input.

    Between blocks that is the input or its gradient. Inside one it is also the residual and what the next part takes.
    """
    return 4 if splits_blocks else 2
