"""What every update rule must do. A new rule joins by being in `rules_for`, and by accepting one of `OPTIMIZERS`."""

import copy

import pytest
import torch
from torch.testing import assert_close

import outgrow as og
from outgrow.step import optimizer as prepared
from outgrow.step.fused import FusedStep
from outgrow.step.generic import GenericStep
from outgrow.step.rules import rules_for
from tests.support import zoo
from tests.support.twins import Twins, adamw, built, data, sgd

OPTIMIZERS = [adamw, sgd]
RULES = [type(rule) for rule in rules_for(sgd([torch.zeros(1)]), None, None, None, None)]


def _step_on_given_gradients(twins, seed):
    for got, want in zip(twins.model.parameters(), twins.plain.parameters(), strict=True):
        got.grad, want.grad = data(seed, *want.shape), data(seed, *want.shape)
    twins.optimizer.step()
    twins.check_gradients()  # the rule has clipped, and left them as they were
    torch.nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.5)
    twins.plain_optimizer.step()


@pytest.mark.parametrize("options", [{}, {"precision": "bf16", "host_cache": 0}], ids=["memory", "bf16 on disk"])
@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize("kind", RULES)
def test_a_rule_updates_saves_loads_and_hands_back_as_torch_optim_does(kind, make, options, monkeypatch):
    monkeypatch.setattr(prepared, "rules_for", lambda *args: [r for r in rules_for(*args) if type(r) is kind])
    twins = Twins(zoo.mlp, make, max_grad_norm=0.5, **options)
    _step_on_given_gradients(twins, 0)
    earlier = copy.deepcopy(twins.plain_optimizer.state_dict())
    _step_on_given_gradients(twins, 1)
    assert_close(twins.optimizer.state_dict()["state"], twins.plain_optimizer.state_dict()["state"])
    for optimizer in (twins.optimizer, twins.plain_optimizer):
        optimizer.load_state_dict(copy.deepcopy(earlier))
    _step_on_given_gradients(twins, 2)

    og.release(twins.model)
    assert {type(value) for state in twins.inner.state.values() for value in state.values()} == {torch.Tensor}
    for model, optimizer in ((twins.model, twins.inner), (twins.plain, twins.plain_optimizer)):
        optimizer.zero_grad()
        zoo.vector_loss(model, 0).backward()
        optimizer.step()
    twins.check_weights()


def test_each_group_goes_to_the_first_rule_that_accepts_it():
    def make(params):
        params = list(params)
        return sgd([{"params": params[:2]}, {"params": params[2:], "differentiable": True, "lr": 0.1}])

    twins = Twins(zoo.mlp, make, host_cache=0, max_grad_norm=0.5)
    assert [type(rule) for rule in twins.optimizer._assigned()] == [FusedStep, GenericStep]
    twins.train(zoo.vector_loss)


def test_a_released_optimizer_leaves_nothing_behind_and_says_what_to_use():
    model = built(zoo.mlp)
    inner = og.optim.AdamW(model.parameters(), state_bits=8)
    _, optimizer = og.prepare(model, inner, precision="fp16", scaler=og.LossScaler(initial_scale=8), host_cache=0)
    optimizer.backward(zoo.vector_loss(model, 0))
    optimizer.step()
    saved = [{key: value.clone() for key, value in each.items()} for each in optimizer.state_dict()["state"].values()]
    og.release(model)
    assert_close(list(inner.state_dict()["state"].values()), saved, rtol=0, atol=0)
    assert not {"step", "state_dict"} & vars(inner).keys()
    assert not any(param._post_accumulate_grad_hooks or param._backward_hooks for param in model.parameters())
    for use in (optimizer.step, optimizer.zero_grad, optimizer.state_dict, lambda: optimizer.backward(torch.ones(()))):
        with pytest.raises(og.OutgrowError, match=r"og\.release\(\) has ended"):
            use()
    assert og.prepare(model, inner)[1].inner is inner


@pytest.mark.parametrize("tier", [{}, {"host_cache": 0}], ids=["at once", "deferred"])
def test_an_update_that_fails_half_way_is_known_to_be_torn(tier, monkeypatch):
    twins = Twins(zoo.mlp, **tier)
    twins.optimizer.backward(zoo.vector_loss(twins.model, 0) * torch.nan)
    twins.step()
    assert (twins.optimizer.finished_steps, twins.optimizer.torn) == (1, False)
    twins.optimizer.backward(zoo.vector_loss(twins.model, 0))
    monkeypatch.setattr("outgrow.optim.algorithms.update", lambda pieces, _: 1 / 0 if pieces else None)
    with pytest.raises(ZeroDivisionError):
        twins.step()
        zoo.vector_loss(twins.model, 1)
    assert twins.optimizer.torn
