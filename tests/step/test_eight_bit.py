"""8-bit state that spills is decoded and encoded slab by slab. tests/gpu/test_state_dicts.py does it on a GPU."""

import copy
from unittest import mock

import pytest
from torch import nn
from torch.testing import assert_close

import outgrow as og
from outgrow.planning import planner
from tests import ranks
from tests.support.twins import built, data


def moments_of(optimizer):
    states = optimizer.state_dict()["state"].values()
    return [state[name].clone() for state in states for name in ("exp_avg", "exp_avg_sq")]


def _round_trip(zero, precision):
    def started():
        model = built(lambda: nn.Linear(40, 50))
        return model, og.optim.AdamW(model.parameters(), state_bits=8)

    plain, plain_optimizer = started()
    plain(data(0, 3, 40)).square().mean().backward()
    plain_optimizer.step()
    with mock.patch.object(planner, "SLAB_NUMEL", 256):
        _, optimizer = og.prepare(*started(), zero=zero, precision=precision, host_cache=0)
    optimizer.load_state_dict(copy.deepcopy(plain_optimizer.state_dict()))
    assert_close(moments_of(optimizer), moments_of(plain_optimizer), rtol=0, atol=0)


@pytest.mark.parametrize(("zero", "precision"), [(1, "bf16"), (3, "fp32")])
def test_sharded_state_gives_back_the_moments_that_it_was_given(zero, precision):
    ranks.run(2, _round_trip, zero, precision)
