"""Update rules: how a parameter group's state is kept and its weights are updated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from outgrow.memory import Store
from outgrow.optim.state import ParamGroup
from outgrow.parallel import ParallelState
from outgrow.step.fused import FusedStep
from outgrow.step.generic import GenericStep
from outgrow.step.rounding import StochasticRounding


class UpdateRule(Protocol):
    """Serves one optimizer, and keeps its state in that one's `state`. `groups` are the groups that it accepted."""

    def accepts(self, group: ParamGroup) -> bool:
        """Whether this rule can update the group."""

    def update(self, groups: Sequence[ParamGroup], grad_multiplier: float) -> None:
        """One step, on each `.grad` times `grad_multiplier`. `.grad` keeps its value."""

    def adopt_state(self, groups: Sequence[ParamGroup]) -> None:
        """Moves state from before `prepare`, or from a state dict, to where its parameter is."""

    def saving(self, groups: Sequence[ParamGroup]) -> AbstractContextManager[None]:
        """Inside, the state has the form that the user's optimizer saves."""

    def loading(self, groups: Sequence[ParamGroup]) -> AbstractContextManager[None]:
        """Inside, the optimizer's `load_state_dict` turns that form into this rule's."""


def rules_for(
    optimizer: torch.optim.Optimizer,
    store: Store,
    parallel: ParallelState | None,
    rounding: StochasticRounding,
    on_tear: Callable[[], None],
) -> list[UpdateRule]:
    """Every rule, in the order of preference. One that defers work calls `on_tear` if that fails half-way."""
    return [FusedStep(optimizer, store, rounding, on_tear), GenericStep(optimizer, store, parallel, rounding)]


def assign(rules: Sequence[UpdateRule], groups: Sequence[ParamGroup]) -> dict[UpdateRule, list[ParamGroup]]:
    """Gives each group to the first rule that accepts it."""
    assigned: dict[UpdateRule, list[ParamGroup]] = {}
    for group in groups:
        rule = next(rule for rule in rules if rule.accepts(group))
        assigned.setdefault(rule, []).append(group)
    return assigned
