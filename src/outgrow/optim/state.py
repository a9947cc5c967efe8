"""The state that the optimizer classes keep for one parameter."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from outgrow import _torch
from outgrow.kernels.masters import master_dtype
from outgrow.kernels.rules import MOMENTS, Piece, state_names
from outgrow.kernels.update import as_real
from outgrow.optim.algorithms import Algorithm, Settings
from outgrow.optim.sharding import sharding_of

STEP: Final = "step"
MASTER: Final = "master"
ParamGroup = dict[str, Any]


class GroupTensors(NamedTuple):
    """A parameter group in one step: the parameters that have a gradient."""

    params: list[Tensor]
    grads: list[Tensor]
    algorithm: Algorithm
    settings: Settings
    counted: bool
    """Whether their state counts steps."""
    needed: frozenset[str]
    """The keys that their state must have, the master aside."""


def counts_steps(algorithm: Algorithm, settings: Settings) -> bool:
    """SGD has no step count, but the rounding of an 8-bit moment needs one."""
    return algorithm.has_step or (settings.state_bits == 8 and bool(MOMENTS[settings.rule]))


def step_counter(count: float) -> Tensor:
    return torch.tensor(count, dtype=torch.float32, device="cpu")


def groups_of(param_groups: Sequence[ParamGroup], algorithm: Algorithm) -> list[GroupTensors]:
    return [_with_gradients(group["params"], algorithm, algorithm.settings(group)) for group in param_groups]


def _with_gradients(params: list[Tensor], algorithm: Algorithm, settings: Settings) -> GroupTensors:
    grads = [param.grad for param in params]
    present = [grad for grad in grads if grad is not None]
    if len(present) < len(params):
        params = [param for param, grad in zip(params, grads, strict=True) if grad is not None]
    counted = counts_steps(algorithm, settings)
    needed = frozenset((*state_names(settings), *([STEP] if counted else [])))
    return GroupTensors(params, present, algorithm, settings, counted, needed)


def next_step(state: Mapping[str, Tensor], group: GroupTensors) -> int:
    """The number of the step to come. Without a count, SGD need only tell its first step from the rest."""
    if group.counted and STEP in state:
        return int(state[STEP].item()) + 1
    return 2 if "momentum_buffer" in state and not group.counted else 1


def next_piece(states: Mapping[Tensor, Any], param: Tensor, grad: Tensor, group: GroupTensors) -> Piece:
    """The update of a whole parameter, for which this creates any state that is missing."""
    state = states.get(param) or {}
    step = next_step(state, group)
    master_is_right = (state[MASTER].dtype if MASTER in state else None) is master_dtype(param.dtype)
    if not (master_is_right and state.keys() >= group.needed):
        state = states[param]
        complete_state(state, param, group.algorithm, group.settings)
    return Piece(param, grad, state.get(MASTER), state, step, group.settings)


def advance_counters(groups: Sequence[GroupTensors], states: Mapping[Tensor, Any]) -> None:
    if counters := [states[param][STEP] for group in groups if group.counted for param in group.params]:
        # A Python 1 would be wrapped in a tensor once for each counter.
        _torch.foreach_add_(counters, step_counter(1), alpha=1.0)


def complete_state(state: dict[str, Tensor], param: Tensor, algorithm: Algorithm, settings: Settings) -> None:
    """Adds what `state` lacks. Moments and masters have the parameter's shape and distribution; scales are plain."""
    sharding = sharding_of(param)
    local = sharding.read(param).detach()
    real = as_real(local)
    real_shape = (*param.shape, 2) if param.is_complex() else param.shape
    if counts_steps(algorithm, settings):
        state.setdefault(STEP, step_counter(0))
    for name, (numel, dtype, fill) in algorithm.state_specs(settings, math.prod(real_shape), real.dtype).items():
        if name in state:
            continue
        if name not in MOMENTS[settings.rule]:
            state[name] = torch.full((numel,), fill, dtype=dtype, device=local.device)
        elif settings.state_bits == 8:  # blocks follow the indices, not the parameter's strides
            state[name] = sharding.wrap(torch.full(real.shape, fill, dtype=dtype, device=local.device), real_shape)
        else:
            values = torch.full_like(real, fill, dtype=dtype)
            state[name] = sharding.wrap(torch.view_as_complex(values) if param.is_complex() else values, param.shape)

    wanted = master_dtype(param.dtype)
    if MASTER in state and state[MASTER].dtype is not wanted:  # the parameter was cast since
        del state[MASTER]
    if wanted is not None and MASTER not in state:
        master = torch.zeros_like(local, dtype=wanted) if wanted is torch.int16 else local.to(wanted)
        state[MASTER] = sharding.wrap(master, param.shape)
