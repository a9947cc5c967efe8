"""Drop-in replacements for four `torch.optim` classes. `optimizer.py` does their work."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from outgrow.optim.algorithms import Algorithm, family_of
from outgrow.optim.optimizer import NativeOptimizer
from outgrow.optim.state import STEP, ParamGroup, complete_state


class Adam(NativeOptimizer, torch.optim.Adam):
    """`torch.optim.Adam` in one native pass. See `NativeOptimizer` for `max_grad_norm` and `state_bits`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        max_grad_norm: float | None = None,
        state_bits: int = 32,
        **options: Any,
    ) -> None:
        options.update(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
        super().__init__(torch.optim.Adam, params, options, max_grad_norm, state_bits)


class AdamW(NativeOptimizer, torch.optim.AdamW):
    """`torch.optim.AdamW` in one native pass. See `NativeOptimizer` for `max_grad_norm` and `state_bits`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        max_grad_norm: float | None = None,
        state_bits: int = 32,
        **options: Any,
    ) -> None:
        options.update(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
        super().__init__(torch.optim.AdamW, params, options, max_grad_norm, state_bits)


class Adagrad(NativeOptimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad` in one native pass. See `NativeOptimizer` for `max_grad_norm` and `state_bits`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        max_grad_norm: float | None = None,
        state_bits: int = 32,
        **options: Any,
    ) -> None:
        options.update(lr=lr, lr_decay=lr_decay, weight_decay=weight_decay, eps=eps, foreach=foreach)
        options.update(initial_accumulator_value=initial_accumulator_value)
        super().__init__(torch.optim.Adagrad, params, options, max_grad_norm, state_bits)

    @torch.no_grad()
    def share_memory(self) -> None:
        """Creates all state now, in shared memory, for training in several processes."""
        algorithm = family_of(self)
        for group in self.param_groups:
            for param in group["params"]:
                complete_state(self.state[param], param, algorithm, algorithm.settings(group))
                for name in self.state[param].keys() - {STEP}:
                    self.state[param][name].share_memory_()


class SGD(NativeOptimizer, torch.optim.SGD):
    """`torch.optim.SGD` in one native pass. See `NativeOptimizer` for `max_grad_norm` and `state_bits`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        max_grad_norm: float | None = None,
        state_bits: int = 32,
        **options: Any,
    ) -> None:
        options.update(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov)
        super().__init__(torch.optim.SGD, params, options, max_grad_norm, state_bits)


def runs_natively(optimizer: torch.optim.Optimizer, group: ParamGroup) -> bool:
    """Whether the kernels reproduce this group's update. They do for no subclass, which may change anything."""
    known = (Adam, AdamW, Adagrad, SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad, torch.optim.SGD)
    return type(optimizer) in known and not group.get("differentiable")


def algorithm_for(optimizer: torch.optim.Optimizer) -> Algorithm | None:
    """The algorithm that reproduces all of `optimizer`, if there is one."""
    groups = optimizer.param_groups or [optimizer.defaults]
    return family_of(optimizer) if all(runs_natively(optimizer, group) for group in groups) else None
