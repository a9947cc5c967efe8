"""Loss scaling, which keeps fp16 gradients from underflowing."""

from __future__ import annotations

import math
from dataclasses import dataclass

from outgrow.errors import InputError

# Powers of two above this would overflow the fp32 loss itself.
_LARGEST_SCALE = 2.0**100


@dataclass(frozen=True)
class LossScaler:
    """How the loss scale moves. It holds no state, so one can serve several models.

    The scale grows by `growth_factor` after `growth_interval` good steps in a row. From the `hysteresis`-th overflow
    since it last grew, each overflow multiplies it by `backoff_factor`, down to `min_scale`. `dynamic=False` fixes it.
    """

    initial_scale: float = 65536
    growth_factor: float = 2
    growth_interval: int = 1000
    backoff_factor: float = 0.5
    hysteresis: int = 2
    min_scale: float = 1
    dynamic: bool = True

    def __post_init__(self) -> None:
        ranges = {
            "initial_scale": (0, math.inf, "a positive number"),
            "min_scale": (0, math.inf, "a positive number"),
            "growth_factor": (math.nextafter(1, 0), math.inf, "1 or more"),
            "backoff_factor": (0, 1, "a number between 0 and 1"),
            "growth_interval": (0, math.inf, "1 or more"),
            "hysteresis": (0, math.inf, "1 or more"),
        }
        for name, (low, high, wanted) in ranges.items():
            value = getattr(self, name)
            if not isinstance(value, int | float) or not low < value < high:
                raise InputError(f"og.LossScaler(): got {name}={value!r}. Pass {wanted}.")


@dataclass
class Scale:
    """One optimizer's loss scale as it moves."""

    rules: LossScaler
    value: float
    good_steps: int = 0
    overflows: int = 0

    @classmethod
    def start(cls, rules: LossScaler | None) -> Scale:
        rules = rules or LossScaler(initial_scale=1, dynamic=False)
        return cls(rules, float(rules.initial_scale))

    @property
    def can_back_off(self) -> bool:
        return self.rules.dynamic and self.value > self.rules.min_scale

    def after_good_step(self) -> None:
        self.good_steps += 1
        if self.rules.dynamic and self.good_steps >= self.rules.growth_interval:
            self.value = min(self.value * self.rules.growth_factor, _LARGEST_SCALE)
            self.good_steps = self.overflows = 0

    def after_overflow(self) -> None:
        self.good_steps = 0
        self.overflows += 1
        if self.can_back_off and self.overflows >= self.rules.hysteresis:
            self.value = float(max(self.value * self.rules.backoff_factor, self.rules.min_scale))
