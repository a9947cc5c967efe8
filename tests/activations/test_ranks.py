"""Recomputation on several ranks."""

import pytest
import torch
from torch import nn

import outgrow as og
from tests.activations.blocks import Block, squares, stacked, two_layers
from tests.parallel.test_ranks import Team, on
from tests.support.twins import TIERS


def _sharded(tp, tier):
    split = {f"{block}.{name}": way for block in "01" for name, way in (("first", "column"), ("second", "row"))}
    options = {"mesh": og.Mesh({"tp": 2}), "tensor_parallel": split} if tp else {"zero": 3}
    runs = []

    def body(self, x):
        runs.append(self)
        return two_layers(self, x)

    team = Team(stacked(body), activations="recompute", **options, **TIERS[tier])
    team.train(squares, steps=2)
    assert runs.count(team.model[0]) == 2 * 2


@pytest.mark.parametrize("tp", [False, True], ids=["zero 3", "tensor parallel"])
@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_sharded_blocks(tp, tier):
    on(2, _sharded, tp, tier)


def _one_rank_differs():
    outside = [0]
    model = nn.Sequential(Block(two_layers), Block(lambda self, x: self.second(self.first(x) + outside[0])))
    model, optimizer = og.prepare(model, torch.optim.SGD(model.parameters()), activations="recompute", zero=3)
    loss = squares(model)
    outside[0] = og.rank()
    with pytest.raises(og.OutgrowError, match=r"block 1 \(Block\) does not repeat itself"):
        optimizer.backward(loss)
        optimizer.step()
    return "raised"


def test_a_difference_on_one_rank_raises_on_all():
    # Ranks of its own, since the error ends their collectives.
    assert og.spawn(_one_rank_differs, 2) == ["raised", "raised"]
