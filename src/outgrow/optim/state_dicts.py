"""Between the classes' own state and the form that `torch.optim` saves."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from outgrow.errors import InputError
from outgrow.kernels.masters import join_master, split_master
from outgrow.kernels.rules import MOMENTS, scale_name
from outgrow.kernels.update import as_real
from outgrow.optim.algorithms import Algorithm, Settings, family_of
from outgrow.optim.distributed import local_state, state_sharding
from outgrow.optim.sharding import sharding_of
from outgrow.optim.state import MASTER, STEP, ParamGroup, complete_state, step_counter

# A caller that keeps some 8-bit state in a place of its own converts that itself. For any other it returns None.
Decode = Callable[[dict[str, Any], Algorithm, Settings], dict[str, Tensor] | None]
"""From a parameter's state to its fp32 moments."""
Encode = Callable[[Tensor, dict[str, Tensor], Settings], dict[str, Any] | None]
"""From a parameter and its fp32 moments to its state."""


@contextlib.contextmanager
def saving(
    optimizer: torch.optim.Optimizer, groups: Sequence[ParamGroup], decode: Decode | None = None
) -> Iterator[None]:
    """Inside, the state of `groups` has `torch.optim`'s form."""
    algorithm = family_of(optimizer)
    live = optimizer.state
    with torch.no_grad():
        exported = {
            param: _export(live[param], param, algorithm, algorithm.settings(group), decode)
            for group in groups
            for param in group["params"]
            if live.get(param)
        }
    optimizer.state = defaultdict(dict, live | exported)
    try:
        yield
    finally:
        optimizer.state = live


@contextlib.contextmanager
def loading(
    optimizer: torch.optim.Optimizer, groups: Sequence[ParamGroup], encode: Encode | None = None
) -> Iterator[None]:
    """Inside, the saved state of `groups` travels past PyTorch, which would round it to the parameters' dtype."""
    algorithm = family_of(optimizer)
    imported: dict[Tensor, dict[str, Any]] = {}

    @torch.no_grad()
    def take_state(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        sizes = [len(group["params"]) for group in saved["param_groups"]]
        if sizes != [len(group["params"]) for group in optimizer.param_groups]:
            return saved  # for PyTorch to refuse
        rest = dict(saved)
        rest["state"] = dict(saved["state"])
        rest["param_groups"] = [dict(group) for group in saved["param_groups"]]
        for group, saved_group in zip(optimizer.param_groups, rest["param_groups"], strict=True):
            if not any(group is wanted for wanted in groups):
                continue
            saved_group["state_bits"] = group.get("state_bits", 32)
            try:
                settings = algorithm.settings(saved_group)
            except KeyError as missing:
                raise InputError(
                    f"load_state_dict(): the saved groups have no {missing}. Pass the state of this kind of optimizer."
                ) from None
            for param, key in zip(group["params"], saved_group["params"], strict=True):
                if values := {name: value for name, value in rest["state"].pop(key, {}).items() if value is not None}:
                    imported[param] = _import(values, param, algorithm, settings, encode)
        return rest

    with (
        optimizer.register_load_state_dict_pre_hook(take_state),
        optimizer.register_load_state_dict_post_hook(lambda _: optimizer.state.update(imported), prepend=True),
    ):
        yield


def _export(
    state: dict[str, Any], param: Tensor, algorithm: Algorithm, settings: Settings, decode: Decode | None
) -> dict[str, Any]:
    values = dict(state)
    moments = MOMENTS[settings.rule]
    if settings.state_bits == 8 and moments and all(scale_name(name) in state for name in moments):
        values |= (decode and decode(state, algorithm, settings)) or _decoded(state, param, algorithm, settings)
        for name in moments:
            del values[scale_name(name)]
        values[STEP] = state[STEP].clone()  # the moments are copies, so the count must not run on without them
    if MASTER in state and (param.dtype, state[MASTER].dtype) == (torch.bfloat16, torch.int16):
        sharding = sharding_of(param)
        weight = sharding.read(param)
        exact = torch.empty_like(weight, dtype=torch.float32)
        join_master(weight, sharding.read(state[MASTER]), exact)
        values[MASTER] = sharding.wrap(exact, param.shape)
    return values


def _decoded(state: dict[str, Any], param: Tensor, algorithm: Algorithm, settings: Settings) -> dict[str, Tensor]:
    moments = {}
    sharding = state_sharding(param, state, settings)
    with local_state(sharding, state, settings) as (local, blocks):
        codes = local[MOMENTS[settings.rule][0]]
        for name, flat in algorithm.export_state(settings, local, codes.numel(), blocks).items():
            moment = flat.view(codes.shape)
            moments[name] = sharding.wrap(torch.view_as_complex(moment) if param.is_complex() else moment, param.shape)
    return moments


def _import(
    values: dict[str, Any], param: Tensor, algorithm: Algorithm, settings: Settings, encode: Encode | None
) -> dict[str, Any]:
    sharding = sharding_of(param)
    moments = MOMENTS[settings.rule]
    for name in (*moments, MASTER):
        if name in values and values[name].shape != param.shape:
            raise InputError(
                f"load_state_dict(): {name!r} has shape {tuple(values[name].shape)}, but its parameter has "
                f"{tuple(param.shape)}. Build the optimizer over the same parameters, in the same order."
            )
    sources = {name: as_real(sharding.read(values.pop(name))) for name in moments if name in values}
    state = encode(param, sources, settings) if encode and settings.state_bits == 8 and moments else None
    if state is None:
        state = {}
        complete_state(state, param, algorithm, settings)
        with local_state(state_sharding(param, state, settings), state, settings) as (local, blocks):
            algorithm.import_state(settings, sources, local, blocks)

    if STEP in values or STEP in state:  # SGD's momentum buffer shows that it has made a step
        state[STEP] = step_counter(float(values.pop(STEP, 1)))
    # A master that has been through a torch.optim optimizer comes back rounded, and stale.
    exact = values.pop(MASTER, None)
    if MASTER in state and exact is not None and exact.dtype is torch.float32:
        # The parameter is the model's to load, before or after this.
        scratch = torch.empty_like(sharding.read(param))
        split_master(sharding.read(exact).to(scratch.device), scratch, sharding.read(state[MASTER]))
    return state | values
