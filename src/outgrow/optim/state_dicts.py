"""Between the classes' own state and the form that `torch.optim` saves."""

from typing import Any

import torch
from torch import Tensor

from outgrow.errors import InputError
from outgrow.kernels.masters import join_master, split_master
from outgrow.kernels.rules import MOMENTS, scale_name
from outgrow.kernels.update import as_real
from outgrow.optim.algorithms import Algorithm, Settings
from outgrow.optim.distributed import local_state, state_sharding
from outgrow.optim.sharding import sharding_of
from outgrow.optim.state import MASTER, STEP, complete_state, step_counter


def export_all(optimizer: torch.optim.Optimizer, algorithm: Algorithm) -> dict[Tensor, dict[str, Any]]:
    with torch.no_grad():
        return {
            param: _export(optimizer.state[param], param, algorithm, algorithm.settings(group))
            for group in optimizer.param_groups
            for param in group["params"]
            if optimizer.state.get(param)
        }


def import_all(
    optimizer: torch.optim.Optimizer,
    algorithm: Algorithm,
    saved: dict[str, Any],
    imported: dict[Tensor, dict[str, Any]],
) -> dict[str, Any]:
    """Fills `imported` with each parameter's state and returns the rest of `saved`. Leaves the optimizer as it is."""
    groups, saved_groups = optimizer.param_groups, saved["param_groups"]
    if [len(group["params"]) for group in groups] != [len(group["params"]) for group in saved_groups]:
        return saved  # for PyTorch to refuse
    rest: dict[str, Any] = {**saved, "state": dict(saved["state"]), "param_groups": []}
    for group, saved_group in zip(groups, saved_groups, strict=True):
        saved_group = {**saved_group, "state_bits": group.get("state_bits", 32)}
        rest["param_groups"].append(saved_group)
        try:
            settings = algorithm.settings(saved_group)
        except KeyError as missing:
            raise InputError(
                f"load_state_dict(): the saved groups have no {missing}. Pass the state of this kind of optimizer."
            ) from None
        for param, key in zip(group["params"], saved_group["params"], strict=True):
            values = {name: value for name, value in rest["state"].pop(key, {}).items() if value is not None}
            if values:
                with torch.no_grad():
                    imported[param] = _import(values, param, algorithm, settings)
    return rest


def _export(state: dict[str, Any], param: Tensor, algorithm: Algorithm, settings: Settings) -> dict[str, Any]:
    values, moments = dict(state), MOMENTS[settings.rule]
    if settings.state_bits == 8 and moments and all(scale_name(name) in state for name in moments):
        sharding = state_sharding(param, state, settings)
        with local_state(sharding, state, settings) as (local, blocks):
            codes = local[moments[0]]
            for name, flat in algorithm.export_state(settings, local, codes.numel(), blocks).items():
                moment = flat.view(codes.shape)
                values[name] = sharding.wrap(
                    torch.view_as_complex(moment) if param.is_complex() else moment, param.shape
                )
                del values[scale_name(name)]
        values[STEP] = state[STEP].clone()  # the moments are copies, so the count must not run on without them
    if MASTER in state and (param.dtype, state[MASTER].dtype) == (torch.bfloat16, torch.int16):
        sharding = sharding_of(param)
        weight = sharding.read(param)
        exact = torch.empty_like(weight, dtype=torch.float32)
        join_master(weight, sharding.read(state[MASTER]), exact)
        values[MASTER] = sharding.wrap(exact, param.shape)
    return values


def _import(values: dict[str, Any], param: Tensor, algorithm: Algorithm, settings: Settings) -> dict[str, Any]:
    sharding, moments = sharding_of(param), MOMENTS[settings.rule]
    for name in (*moments, MASTER):
        if name in values and values[name].shape != param.shape:
            raise InputError(
                f"load_state_dict(): {name!r} has shape {tuple(values[name].shape)}, but its parameter has "
                f"{tuple(param.shape)}. Build the optimizer over the same parameters, in the same order."
            )
    state: dict[str, Any] = {}
    complete_state(state, param, algorithm, settings)
    sources = {name: as_real(sharding.read(values.pop(name))) for name in moments if name in values}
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
