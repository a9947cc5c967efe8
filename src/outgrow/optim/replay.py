"""Repeats the last step's native call, for as long as the tensors stay where and what they were.

With many small tensors, building the call costs several times more than running it. Every step still
checks every tensor, by comparing descriptions. A replay keeps no tensor alive.
"""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outgrow.kernels.describe import describe
from outgrow.kernels.recording import Recording
from outgrow.kernels.rules import state_names
from outgrow.kernels.update import Call, run_call
from outgrow.optim.state import MASTER, STEP, Group

States = Mapping[Tensor, Any]


class _Survey(NamedTuple):
    fingerprint: object
    """All that the table and the counters depend on, but for the gradients' addresses."""
    grad_addresses: array[int]
    written: list[Tensor]
    counters: list[Tensor]


class Repeater:
    """One optimizer's replay. Where the parameters with gradients keep changing, recording would only cost time."""

    def __init__(self) -> None:
        self._replay: Replay | None = None
        self._param_ids: list[list[int]] | None = None
        self._steady = True

    def repeat(self, groups: Sequence[Group], states: States, grad_multiplier: float) -> bool:
        """As `Replay.run`. After False the caller makes the step itself, and passes its call to `remember`."""
        last_ids, self._param_ids = self._param_ids, [list(map(id, group.params)) for group in groups]
        self._steady = last_ids in (None, self._param_ids)
        if self._steady and self._replay is not None and self._replay.run(groups, states, grad_multiplier):
            return True
        self._replay = None
        return False

    def remember(self, call: Call | None, groups: Sequence[Group], states: States) -> None:
        if self._steady and call is not None:
            self._replay = Replay.record(call, groups, states)


class Replay:
    def __init__(self, call: Call, groups: Sequence[Group], survey: _Survey) -> None:
        numbers = {id(group.settings): number for number, group in enumerate(groups)}
        self._recording, self._fingerprint = Recording(call.table, survey.counters), survey.fingerprint
        self._variants = [(numbers[id(settings)], step) for settings, step in call.variants]

    @classmethod
    def record(cls, call: Call, groups: Sequence[Group], states: States) -> Replay | None:
        """Remembers a call that has just updated `groups`, whose counters have been advanced."""
        survey = _survey(groups, states)
        if survey is None or any(counter.dtype is not torch.float32 for counter in survey.counters):
            return None
        return cls(call, groups, survey)

    def run(self, groups: Sequence[Group], states: States, grad_multiplier: float) -> bool:
        """Makes the step and advances its counters, or changes nothing and returns False."""
        survey = _survey(groups, states)
        if survey is None or survey.fingerprint != self._fingerprint:
            return False
        if not self._recording.admit(survey.grad_addresses):
            return False
        variants = [(number, step + 1) for number, step in self._variants]
        call = Call(self._recording.table, [(groups[number].settings, step) for number, step in variants])
        run_call(call, grad_multiplier, survey.written)
        self._variants = variants
        self._recording.count()
        return True


def _survey(groups: Sequence[Group], states: States) -> _Survey | None:
    written: list[Tensor] = []
    grads: list[Tensor] = []
    counters: list[Tensor] = []
    try:
        for group in groups:
            group_states: list[Any] = list(map(states.get, group.params))
            written += group.params
            written += [state[MASTER] for state in group_states if state and MASTER in state]
            for name in state_names(group.settings):
                written += map(itemgetter(name), group_states)
            grads += group.grads
            if group.counted:
                counters += map(itemgetter(STEP), group_states)
    except (KeyError, TypeError):  # some state is still to be created
        return None
    rows = describe([*grads, *counters, *written])
    if rows is None or any(map(Tensor.is_neg, grads)):
        return None
    grad_addresses = array("q", rows[: len(grads), 0].tobytes())
    rows[: len(grads), 0] = 0
    outline = [(len(group.params), group.settings.rule, group.settings.state_bits) for group in groups]
    return _Survey((outline, rows.tobytes()), grad_addresses, written, counters)
