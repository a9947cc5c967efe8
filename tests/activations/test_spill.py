"""Activations that move to the store, or are computed again by one operator, give the same gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import outgrow as og
from outgrow.activations import spill
from tests.support import tiny, zoo
from tests.support.twins import Twins, data, ids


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
    pool, held = twins.optimizer._store.pool, []
    for step in range(2):
        twins.backward(lambda model, step=step: model(data(step, 400, 16)).square().mean() / 8)
        held.append(pool.nbytes)
    assert held[0] > 400 * 64 * 4 > held[1]


def test_an_edit_that_only_changes_the_order_is_noticed():
    class Flipping(Gated):
        def forward(self, x):
            hidden = F.silu(self.gate(x)) * self.up(x)
            hidden.data.copy_(hidden.data.flip(0))
            return self.down(hidden)

    Twins(lambda: Flipping(False), host_cache=0).train(lambda model, step: model(data(step, 400, 16)).square().mean())


class Unrolled(nn.Module):
    """Every state is saved, and stays in use until the end."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16))

    def forward(self, state, steps):
        states = [state]
        for _ in range(steps):
            states.append((states[-1] + self.weight).tanh())
        return torch.stack(states).sum(0) if steps > 1 else states[-1]


@pytest.mark.parametrize("calls", ["one", "many"])
def test_the_work_grows_in_proportion_to_what_is_saved(calls, monkeypatch):
    checks, real = [], spill.storage_users
    monkeypatch.setattr(spill, "storage_users", lambda storage: checks.append(1) or real(storage))
    model, _ = og.prepare(model := Unrolled(), torch.optim.SGD(model.parameters()), host_cache=0)

    def count(steps):
        checks.clear()
        results = [model(data(0, 16), steps)] if calls == "one" else [model(data(0, 16), 1) for _ in range(steps)]
        if calls == "one":
            assert model.weight.source.store.usage(None, "activations") >= steps * 16 * 4
        del results
        return len(checks)

    assert 0 < count(400) < 2.5 * count(200)


def test_a_16_bit_norm_is_computed_again_from_its_16_bit_weight():
    """The last norm's result goes out of use only as the call ends."""
    twins = Twins(tiny.model, precision="bf16", host_cache=0)
    twins.tolerance = {"rtol": 0.05, "atol": 0.05}
    twins.train(lambda model, step: model(ids(step, 90, 2, 9), labels=ids(step, 90, 2, 9)).loss)
