"""Activations that are computed again, block by block or operator by operator, give the same gradients."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import outgrow as og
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


class Gated(nn.Module):
    def __init__(self, edit):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 64), nn.Linear(16, 64), nn.Linear(64, 16)
        self.edit = edit

    def forward(self, x):
        hidden = F.silu(self.gate(x)) * self.up(x)
        if self.edit:
            hidden.data.sign_()  # a straight-through estimator, which the graph knows nothing of
        return self.down(hidden)


@pytest.mark.parametrize(("edit", "stored"), [(False, 2), (True, 3)])
def test_cheap_activations_are_not_stored_unless_they_were_edited(edit, stored):
    twins = Twins(lambda: Gated(edit), host_cache=0)
    out, store = twins.model(data(0, 400, 16)), twins.model.up.weight.source.store
    store.settle()
    assert out.requires_grad and store.usage("disk", "activations") // (400 * 64 * 4) == stored
    twins.train(lambda model, step: model(data(step, 400, 16)).square().mean() / 8)


def test_an_edit_that_begins_later_raises_once():
    twins = Twins(lambda: Gated(False), host_cache=0)
    twins.train(zoo.vector_loss, steps=1)
    twins.model.edit = twins.plain.edit = True
    with pytest.raises(og.OutgrowError, match="Run this batch again"):
        zoo.vector_loss(twins.model, 0).backward()
    twins.optimizer.zero_grad()
    twins.train(zoo.vector_loss)


def test_buffers_go_back_once_activations_are_known_to_have_room():
    twins = Twins(lambda: Gated(False), host_cache="1GiB")
    pool, held = twins.optimizer._scope.store.pool, []
    for step in range(2):
        twins.backward(lambda model, step=step: model(data(step, 400, 16)).square().mean() / 8)
        held.append(pool.nbytes)
    assert held[0] > 400 * 64 * 4 > held[1]
