"""Repeats the last step's native call, for as long as the tensors stay where and what they were.

With many small tensors, building the call costs several times more than running it. Every step still
checks every tensor, by comparing descriptions. A replay keeps no tensor alive.
"""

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
from outgrow.optim.state import MASTER, STEP, GroupTensors

States = Mapping[Tensor, Any]


class _Operands(NamedTuple):
    fingerprint: object
    """All that the table and the counters depend on, but for the gradients' addresses."""
    grad_addresses: "array[int]"
    written: list[Tensor]
    counters: list[Tensor]


class RecordedStep:
    """One optimizer's last call. Where the parameters with gradients keep changing, recording would only cost time."""

    def __init__(self) -> None:
        self._recording: Recording | None = None
        self._fingerprint: object = None
        self._variants: list[tuple[int, int]] = []  # the group and the step behind each set of coefficients
        self._param_ids: list[list[int]] | None = None
        self._steady = True

    def run(self, groups: Sequence[GroupTensors], states: States, grad_multiplier: float) -> bool:
        """Makes the step and advances its counters, or changes nothing and returns False. The caller then `record`s."""
        param_ids = [list(map(id, group.params)) for group in groups]
        self._steady = self._param_ids in (None, param_ids)
        self._param_ids = param_ids
        if self._recording is None or not self._steady or (operands := _operands(groups, states)) is None:
            return False
        if operands.fingerprint != self._fingerprint or not self._recording.admit(operands.grad_addresses):
            return False
        variants = [(groups[number].settings, step + 1) for number, step in self._variants]
        run_call(Call(self._recording.table, [*variants]), grad_multiplier, operands.written)
        self._variants = [(number, step + 1) for number, step in self._variants]
        self._recording.count()
        return True

    def record(self, call: Call | None, groups: Sequence[GroupTensors], states: States) -> None:
        """Remembers a call that has just updated `groups`, whose counters have been advanced."""
        self._recording = None
        if call is None or not self._steady or (operands := _operands(groups, states)) is None:
            return
        if all(counter.dtype is torch.float32 for counter in operands.counters):
            numbers = {id(group.settings): number for number, group in enumerate(groups)}
            self._variants = [(numbers[id(settings)], step) for settings, step in call.variants]
            self._fingerprint = operands.fingerprint
            self._recording = Recording(call.table, operands.counters)


def _operands(groups: Sequence[GroupTensors], states: States) -> _Operands | None:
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
    return _Operands((outline, rows.tobytes()), grad_addresses, written, counters)
