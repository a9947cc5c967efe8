"""The part of `og.prepare` that sets up the optimizers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import nn

from outgrow.errors import InputError
from outgrow.memory import Store
from outgrow.parallel import ParallelState, Reducer, exact_source
from outgrow.params import HALF
from outgrow.planning.plans import Plan
from outgrow.precision.scaler import LossScaler, Scale
from outgrow.step.backward import ModelBackward
from outgrow.step.generic import elementwise_state as elementwise_state
from outgrow.step.optimizer import PreparedOptimizer, parameters_of, prepared_from
from outgrow.step.rounding import train_without_master


def prepare_optimizers(
    optimizers: Sequence[torch.optim.Optimizer],
    model: nn.Module,
    *,
    store: Store,
    parallel: ParallelState | None,
    plan: Plan,
    scaler: LossScaler | None,
    max_grad_norm: float | None,
    after_step: Callable[[], None],
) -> list[PreparedOptimizer]:
    """Wraps the optimizers of a model whose parameters are converted. Each calls `after_step` when it has stepped."""
    if not optimizers:
        return []
    if parallel is not None:
        parallel.reducer = Reducer(parallel.replicas, parallel.group.communicator, store, plan.zero)
    if scaler is None and plan.precision == "fp16":
        scaler = LossScaler()
    backward = ModelBackward(Scale.start(scaler), parallel)
    for param, placement in zip(model.parameters(), plan.placements, strict=True):
        if placement.trains and plan.options.master_bits == 16:
            train_without_master(param, placement.name)
    for optimizer in optimizers:
        _convert_state(optimizer)
    return [PreparedOptimizer(each, model, backward, store, plan, max_grad_norm, after_step) for each in optimizers]


def check_optimizers(optimizers: Sequence[torch.optim.Optimizer]) -> None:
    """Refuses what `prepare_optimizers` cannot take. It changes nothing, so it runs before the model is converted."""
    owners: dict[torch.Tensor, int] = {}
    for position, optimizer in enumerate(optimizers):
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(f"og.prepare(): got a {type(optimizer).__name__} as an optimizer. Pass a torch.optim one.")
        if prepared_from(optimizer) is not None:
            raise InputError(
                "og.prepare(): this optimizer is prepared already. Prepare it once, or call og.release(model) first."
            )
        if isinstance(vars(optimizer).get("scaler"), torch.amp.GradScaler):
            raise InputError(
                "og.prepare(): this optimizer has a GradScaler, whose scale would be taken for the gradients' size. "
                "Build the Accelerator without mixed_precision, and pass precision='fp16' to og.prepare()."
            )
        for param in parameters_of(optimizer):
            if owners.setdefault(param, position) != position:
                raise InputError(
                    f"og.prepare(): optimizers {owners[param]} and {position} both have a parameter of shape "
                    f"{tuple(param.shape)}. Give each parameter to one optimizer."
                )


def _convert_state(optimizer: torch.optim.Optimizer) -> None:
    """Has state from before `prepare` follow its parameter. The update rule moves that of a stored one to the store."""
    for param, state, name in elementwise_state(optimizer):
        value = state[name]
        source = exact_source(param)
        stored = source is not None and param.dim() > 0
        dtype = (source or param).dtype
        if value.is_meta:  # Adagrad's sums, made under og.empty()
            start = optimizer.defaults["initial_accumulator_value"]
            value = torch.full((), start, dtype=dtype, device=param.device).expand(param.shape)
            state[name] = value if stored else value.contiguous()
        elif not stored:
            state[name] = value.to(param.device, dtype if value.dtype in HALF else None)
