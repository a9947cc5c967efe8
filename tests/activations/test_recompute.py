"""Blocks that run again in backward give the same gradients."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support import tiny, zoo
from tests.support.twins import Twins, data, ids


class Remembers(nn.Module):
    """Takes a list that its caller goes on filling, and keeps a tensor from one call to the next."""

    def __init__(self):
        super().__init__()
        self.layer, self.last = nn.Linear(16, 16), torch.ones(16)

    def forward(self, features, log):
        log["calls"] += 1
        out = self.layer(sum(features) * self.last).tanh() * log["calls"]
        self.last = out.detach().mean(0)
        return out


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Remembers(), Remembers()])
        self.tail = nn.Sequential(nn.Linear(16, 16), nn.Sequential(nn.LeakyReLU(inplace=True), nn.Linear(16, 16)))

    def forward(self, x):
        features, log = [x], {"calls": 0}
        for block in self.blocks:
            features.append(block(features, log))
        return self.tail(sum(features))


def test_blocks_that_change_their_arguments_and_themselves():
    Twins(Dense, activations="recompute").train(zoo.vector_loss)


class Draws(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.penalties = nn.Linear(16, 16), []

    def forward(self, x):
        hidden = self.layer(x) * random.random() + np.random.rand()
        self.penalties.append(hidden.square().mean())
        return hidden.tanh()


def test_blocks_that_draw_outside_pytorch_fill_lists_and_borrow_weights():
    def loss_of(model, step):
        random.seed(step)
        np.random.seed(step)
        weights = {name: 2 * weight for name, weight in model.named_parameters()}
        loss = torch.func.functional_call(model, weights, data(step, 5, 16)).square().mean()
        return loss + sum(block.penalties.pop() for block in model)

    twins = Twins(lambda: nn.Sequential(Draws(), Draws()), activations="recompute")
    twins.train(loss_of)
    assert not twins.model[0].penalties


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("training", [True, False])
def test_an_attention_cache_is_used_and_filled_once(family, training):
    twins, calls = Twins(lambda: tiny.model(family).train(training), activations="recompute"), []
    next(m for name, m in twins.model.named_modules() if name.endswith("mlp")).register_forward_pre_hook(
        lambda *_: calls.append(1)
    )

    def loss_of(model, step):
        cache = model(ids(step, 90, 2, 4), use_cache=True).past_key_values
        loss = model(ids(step + 1, 90, 2, 5), past_key_values=cache, labels=ids(step, 90, 2, 5)).loss
        assert cache.get_seq_length() == 9
        return loss

    twins.train(loss_of, steps=1)
    assert len(calls) == 4
    assert_close(*twins.both(lambda model: model.generate(ids(0, 90, 1, 4), max_new_tokens=3, do_sample=False)))
