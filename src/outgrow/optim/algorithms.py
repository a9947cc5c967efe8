"""Adam, Adagrad and SGD as functions over pieces of parameters: their settings, their state and their update."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outgrow.errors import InputError
from outgrow.kernels import quantize
from outgrow.kernels.quantize import Blocks, Consecutive, block_count, dither_seed
from outgrow.kernels.rules import MOMENTS, SIGNED, Coefficients, Piece, Rule, scale_name
from outgrow.kernels.update import update


@dataclass(frozen=True, kw_only=True)
class Settings(ABC):
    """One parameter group's hyperparameters at one moment."""

    lr: float
    weight_decay: float = 0.0
    maximize: bool = False
    state_bits: int = 32

    def __post_init__(self) -> None:
        if self.state_bits not in (8, 32):
            raise InputError(f"state_bits={self.state_bits!r} is not supported. Pass 32 or 8.")

    @property
    @abstractmethod
    def rule(self) -> Rule: ...

    @abstractmethod
    def coefficients(self, step: int, grad_multiplier: float) -> Coefficients: ...

    @property
    def initial_state(self) -> float:
        return 0.0

    def _descent(self, step: int, grad_multiplier: float, rate: float, **others: float) -> Coefficients:
        numbers = {"l2": self.weight_decay, "shrink": 1.0, **others}
        multiplier = -grad_multiplier if self.maximize else grad_multiplier
        return Coefficients(grad_multiplier=multiplier, rate=rate, seed=dither_seed(step), **numbers)


@dataclass(frozen=True, kw_only=True)
class AdamSettings(Settings):
    betas: tuple[float, float]
    eps: float
    amsgrad: bool = False
    decoupled: bool = False
    beta_powers: tuple[float, float] | None = None
    """Stands in for `betas ** step` in the bias correction; zeros turn it off."""

    @property
    def rule(self) -> Rule:
        return Rule.AMSGRAD if self.amsgrad else Rule.ADAM

    def coefficients(self, step: int, grad_multiplier: float) -> Coefficients:
        beta1, beta2 = self.betas
        power1, power2 = self.beta_powers or (beta1**step, beta2**step)
        return self._descent(
            step,
            grad_multiplier,
            self.lr / (1 - power1),
            l2=0.0 if self.decoupled else self.weight_decay,
            shrink=1 - self.lr * self.weight_decay if self.decoupled else 1.0,
            beta1=beta1,
            gain1=1 - beta1,
            beta2=beta2,
            gain2=1 - beta2,
            root_correction=1 / math.sqrt(1 - power2),
            eps=self.eps,
        )


@dataclass(frozen=True, kw_only=True)
class AdagradSettings(Settings):
    eps: float
    lr_decay: float = 0.0
    initial_accumulator_value: float = 0.0

    @property
    def rule(self) -> Rule:
        return Rule.ADAGRAD

    @property
    def initial_state(self) -> float:
        return self.initial_accumulator_value

    def coefficients(self, step: int, grad_multiplier: float) -> Coefficients:
        return self._descent(step, grad_multiplier, self.lr / (1 + (step - 1) * self.lr_decay), eps=self.eps)


@dataclass(frozen=True, kw_only=True)
class SGDSettings(Settings):
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False

    @property
    def rule(self) -> Rule:
        return Rule.MOMENTUM if self.momentum != 0 else Rule.SGD

    def coefficients(self, step: int, grad_multiplier: float) -> Coefficients:
        # The first gradient becomes the momentum buffer, undamped.
        beta1, gain1 = (0.0, 1.0) if step == 1 else (self.momentum, 1 - self.dampening)
        nesterov = self.momentum if self.nesterov else 0.0
        return self._descent(step, grad_multiplier, self.lr, beta1=beta1, gain1=gain1, nesterov=nesterov)


class StateSpec(NamedTuple):
    """A flat array of optimizer state, and the value that it starts filled with."""

    numel: int
    dtype: torch.dtype
    fill: float


@dataclass(frozen=True)
class Algorithm:
    """One family of optimizers."""

    settings: Callable[[Mapping[str, Any]], Settings]
    """Takes a snapshot of a parameter group."""
    has_step: bool
    """Whether `torch.optim` keeps "step" in the state."""

    def state_specs(self, settings: Settings, numel: int, dtype: torch.dtype = torch.float32) -> dict[str, StateSpec]:
        """The state of `numel` elements of a parameter of `dtype`."""
        moments, fill = MOMENTS[settings.rule], settings.initial_state
        if settings.state_bits == 32:
            wide = torch.float64 if dtype is torch.float64 else torch.float32
            return {name: StateSpec(numel, wide, fill) for name in moments}
        codes = {name: StateSpec(numel, torch.uint8, 255 if fill else 0) for name in moments}
        return codes | {scale_name(name): StateSpec(block_count(numel), torch.float32, fill) for name in moments}

    def update(self, pieces: Iterable[Piece], grad_multiplier: float = 1.0) -> None:
        update(pieces, grad_multiplier)

    def export_state(
        self, settings: Settings, state: Mapping[str, Tensor], numel: int, blocks: Blocks | None = None
    ) -> dict[str, Tensor]:
        """Flat copies of the moments, under `torch.optim`'s names. `import_state` restores them exactly."""
        moments = MOMENTS[settings.rule]
        if settings.state_bits == 32:
            return {name: state[name].reshape(numel).clone() for name in moments}
        blocks = blocks or Consecutive(numel)
        return {name: quantize.decode(state[name], state[scale_name(name)], name in SIGNED, blocks) for name in moments}

    def import_state(
        self,
        settings: Settings,
        values: Mapping[str, Tensor],
        state: Mapping[str, Tensor],
        blocks: Blocks | None = None,
    ) -> None:
        """Writes moments under `torch.optim`'s names into `state`."""
        moments = MOMENTS[settings.rule]
        for name in moments:
            if values.get(name) is None or values[name].numel() != state[name].numel():
                raise InputError(
                    f"The optimizer state has no {name!r} of {state[name].numel()} elements. "
                    "Load it into an optimizer of the kind, and over the parameters, that saved it."
                )
        for name in moments:
            target, source = state[name], values[name].detach().to(state[name].device)
            if settings.state_bits == 32:
                target.copy_(source.reshape(target.shape))
            else:
                scales = state[scale_name(name)]
                quantize.encode(source, target, scales, name in SIGNED, blocks or Consecutive(target.numel()))


def _shared(group: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "lr": float(group["lr"]),
        "weight_decay": float(group["weight_decay"]),
        "maximize": bool(group.get("maximize")),
        "state_bits": group.get("state_bits", 32),
    }


def _adam_settings(group: Mapping[str, Any]) -> Settings:
    return AdamSettings(
        **_shared(group),
        betas=(float(group["betas"][0]), float(group["betas"][1])),
        eps=float(group["eps"]),
        amsgrad=bool(group.get("amsgrad")),
        decoupled=bool(group.get("decoupled_weight_decay")),
    )


def _adagrad_settings(group: Mapping[str, Any], initial_accumulator_value: float) -> Settings:
    return AdagradSettings(
        **_shared(group),
        eps=float(group["eps"]),
        lr_decay=float(group["lr_decay"]),
        initial_accumulator_value=initial_accumulator_value,
    )


def _sgd_settings(group: Mapping[str, Any]) -> Settings:
    return SGDSettings(
        **_shared(group),
        momentum=float(group["momentum"]),
        dampening=float(group["dampening"]),
        nesterov=bool(group.get("nesterov")),
    )


def family_of(optimizer: torch.optim.Optimizer) -> Algorithm:
    """The algorithm of the `torch.optim` class that `optimizer` derives from."""
    if isinstance(optimizer, torch.optim.Adagrad):
        # Every sum starts at the constructor's value, whatever a group says.
        initial = float(optimizer.defaults["initial_accumulator_value"])
        return Algorithm(functools.partial(_adagrad_settings, initial_accumulator_value=initial), has_step=True)
    if isinstance(optimizer, torch.optim.SGD):
        return Algorithm(_sgd_settings, has_step=False)
    assert isinstance(optimizer, torch.optim.Adam)
    return Algorithm(_adam_settings, has_step=True)
