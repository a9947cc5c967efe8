"""A slice of the conformance script, and proof that its judge notices a wrong rule."""

import pytest

from benchmarks.operator_samples import judge, names
from outgrow.tensor.dispatch import PLANS
from outgrow.tensor.row import Row, letters
from outgrow.tensor.rules.table import BUILT_IN, composed
from tests.ranks import run


def _slice():
    return [verdict for name in names()[::23] if not (verdict := judge(name, 2)).excluded]


def test_a_slice_of_pytorchs_operator_samples():
    for verdicts in run(2, _slice):
        assert len(verdicts) > 20 and any(verdict.gradient_cases for verdict in verdicts)
        assert [verdict for verdict in verdicts if not verdict.right] == []


def _as_if_pointwise(call):
    dims = letters(call.specs[0].ndim)
    return Row([dims] * len(call.specs), [dims])


MISTAKES = {
    "result": ("cumsum", "cumsum", _as_if_pointwise),
    "gradients": ("softmax", "_softmax_backward_data", _as_if_pointwise),
    "result after a write": ("t", "t", lambda call: composed(lambda x: x.transpose(0, -1).clone())),
}


def _judge_mistake(kind):
    name, op, mistake = MISTAKES[kind]
    right, BUILT_IN[op] = BUILT_IN[op], mistake
    PLANS.clear()
    try:
        return judge(name, 4).wrong
    finally:
        BUILT_IN[op] = right
        PLANS.clear()


@pytest.mark.parametrize("kind", MISTAKES)
def test_the_judge_notices_a_wrong_rule(kind):
    assert any(f": {kind}" in line for line in run(2, _judge_mistake, kind)[0])
