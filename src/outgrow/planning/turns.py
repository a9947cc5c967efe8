"""The limits within which the micro-batches of `optimizer.accumulate` take turns.

They follow from the plan alone, and not from what the process measures later, so that a resumed run adds its gradients
up in the same order. The command's planner chooses them from a dry run (`Plan.turns`). In the library the batches are
unknown, and the limits are shares of the budget.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor, nn

from outgrow.planning.plans import Placement, Plan

SAVED_PER_BLOCK = 24
"""About what a transformer's block saves for backward, as a multiple of its input."""
_CACHE_SHARE_OF_BUDGET = 0.5
_CACHE_SHARE_OF_HOST_CACHE = 0.6  # the store keeps a third of that free, to read ahead
_WAVE_SHARE = 0.4
# Of the wave's. The peak of such a call is kept from the store all the time, and a bus is cheaper to cross than a disk.
_GPU_ROWS_SHARE = 0.25
# What a waiting micro-batch holds, as a multiple of a block's input. Between blocks that is the input or its gradient.
# Inside one it is also the residual and what the next part takes.
_WAITING_BETWEEN_BLOCKS = 2
_WAITING_IN_BLOCK = 4


@dataclass(frozen=True)
class TurnLimits:
    streams: bool  # whether each pass fetches the weights again, from a lower tier or from other ranks
    cache_bytes: int  # for the weights and gradients of the module whose turn it is
    wave_bytes: int  # for the tensors of the micro-batches that wait


def turn_limits(plan: Plan) -> TurnLimits:
    if plan.turns is not None:
        return TurnLimits(plan.turns.input_bytes > 0, plan.turns.cache_bytes, plan.turns.input_bytes)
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


def wave_input_bytes(plan: Plan, limits: TurnLimits, *, blocks: int, splits_blocks: bool) -> int:
    """The most that the inputs of a wave's micro-batches may take together."""
    if plan.turns is not None:
        return limits.wave_bytes
    if plan.options.activations == "keep":
        return limits.wave_bytes // (SAVED_PER_BLOCK * max(1, blocks))
    return limits.wave_bytes // (_WAITING_IN_BLOCK if splits_blocks else _WAITING_BETWEEN_BLOCKS)


def rows_bytes(plan: Plan, limits: TurnLimits) -> int:
    """The most that the operands and results of one call on the rows of several micro-batches may take."""
    if plan.turns is not None:
        return plan.turns.rows_bytes
    return int(limits.wave_bytes * _GPU_ROWS_SHARE) if plan.machine.gpu else limits.wave_bytes


def turn_bytes(model: nn.Module, plan: Plan) -> dict[Tensor, int]:
    """What each parameter takes in the cache during its turn: itself and, if it trains, its gradient."""
    placed = zip(plan.inventory.entries, plan.placements, strict=True)
    by_name = {name: _turn_bytes(placement, plan.dp_size) for entry, placement in placed for name in entry.names}
    return {parameter: by_name.get(name, 0) for name, parameter in model.named_parameters()}


def _turn_bytes(placement: Placement, dp_size: int) -> int:
    """What ZeRO has sharded is whole for the length of a turn."""
    if placement.geometry is None:
        return 0
    weight_bytes = placement.weight_bytes * (dp_size if placement.zero == 3 else 1)
    return weight_bytes + placement.gradient_bytes * (dp_size if placement.zero >= 2 else 1)
