"""A step over ordinary tensors that have their state, with no Python statement for each tensor.

With many small tensors, building the native call one tensor at a time costs several times more than running it. So all
are described in one call, and the table is built from that in NumPy. For as long as the descriptions stay the same, the
last table serves again. No tensor is kept alive.
"""

from array import array
from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from operator import contains, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from outgrow.kernels.describe import describe
from outgrow.kernels.recording import DescribedGroup, Integers, Recording
from outgrow.kernels.rules import state_names
from outgrow.kernels.table import PLAIN
from outgrow.optim.state import MASTER, STEP, GroupTensors, next_step

States = Mapping[Tensor, Any]


class _Operands(NamedTuple):
    rows: Integers
    """Describes the gradients, the counters and `written`, in that order."""
    grads: list[Tensor]
    counters: list[Tensor]
    written: list[Tensor]
    """Group by group: the parameters, the masters, and each of the state's arrays."""
    states: list[list[Any]]


class RecordedStep:
    """One optimizer's last native call. `follow_edits` is that of `kernels.update`."""

    def __init__(self, *, follow_edits: bool) -> None:
        self._follow_edits = follow_edits
        self._recording: Recording | None = None
        self._fingerprint: object = None  # all that the recording depends on, but for the gradients' addresses

    def run(self, groups: Sequence[GroupTensors], states: States, grad_multiplier: float) -> bool:
        """Makes the step and advances its counters, or changes nothing and returns False."""
        groups = [group for group in groups if group.params]
        if not groups or (operands := _operands(groups, states)) is None:
            return False
        grad_rows = operands.rows[: len(operands.grads)]
        grad_addresses = array("q", grad_rows[:, 0].tobytes())
        grad_rows[:, 0] = 0
        outline = [(len(group.params), group.settings.rule, group.settings.state_bits) for group in groups]
        fingerprint = (outline, operands.rows.tobytes())
        if self._recording is None or fingerprint != self._fingerprint or not self._recording.admit(grad_addresses):
            self._recording = _record(groups, operands, self._follow_edits)
            self._fingerprint = fingerprint
            if self._recording is None or not self._recording.admit(grad_addresses):
                self._recording = None
                return False
        self._recording.run([group.settings for group in groups], grad_multiplier)
        torch.autograd.graph.increment_version(operands.written)
        return True


def _operands(groups: Sequence[GroupTensors], states: States) -> _Operands | None:
    if not PLAIN.issuperset(type(group.params[0]) for group in groups):  # as a rule, the others are not either
        return None
    written: list[Tensor] = []
    grads: list[Tensor] = []
    counters: list[Tensor] = []
    all_states = []
    try:
        for group in groups:
            group_states: list[Any] = list(map(states.get, group.params, repeat({})))
            all_states.append(group_states)
            written += group.params
            written += [state[MASTER] for state in group_states if MASTER in state]
            for name in state_names(group.settings):
                written += map(itemgetter(name), group_states)
            grads += group.grads
            if group.counted:
                counters += map(itemgetter(STEP), group_states)
    except KeyError:  # some state is still to be created
        return None
    rows = describe([*grads, *counters, *written])
    if rows is None or any(map(Tensor.is_neg, grads)):
        return None
    return _Operands(rows, grads, counters, written, all_states)


def _record(groups: Sequence[GroupTensors], operands: _Operands, follow_edits: bool) -> Recording | None:
    grads, counters, written = np.split(operands.rows, np.cumsum([len(operands.grads), len(operands.counters)]))
    if any(map(Tensor.is_neg, chain(operands.counters, operands.written))):
        return None
    counts = np.array([*map(Tensor.item, operands.counters)], np.float32)
    next_steps = counts.astype(np.int64) + 1
    described = []
    for group, states in zip(groups, operands.states, strict=True):
        count = len(group.params)
        has_master = np.array([*map(contains, states, repeat(MASTER))])
        lengths = [count, int(has_master.sum()), *[count] * len(state_names(group.settings))]
        params, masters, *state, written = np.split(written, np.cumsum(lengths))
        own_grads, grads = np.split(grads, [count])
        if group.counted:
            steps, next_steps = np.split(next_steps, [count])
        else:
            steps = np.full(count, next_step(states[0], group))
        described.append(DescribedGroup(group.settings, own_grads, params, has_master, masters, state, steps))
    return Recording.of(described, counters, counts, follow_edits)
