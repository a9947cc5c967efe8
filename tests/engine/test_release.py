"""`og.release` leaves a model, an optimizer and a process that outgrow has never touched."""

import copy
import gc
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import outgrow as og
from outgrow import system
from outgrow.memory import GIB
from tests.ranks import run
from tests.support import tiny, zoo
from tests.support.twins import TIERS, Twins, adamw, built, data, ids


def traces(model):
    """All that hangs on a model's modules and parameters."""
    modules = [(sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
    parameters = [(type(p), p.dtype, p.grad_dtype, p.requires_grad, p.stride(), vars(p)) for p in model.parameters()]
    hooks = [(len(p._backward_hooks or ()), len(p._post_accumulate_grad_hooks or ())) for p in model.parameters()]
    return modules, parameters, hooks


def go_on_in_plain_pytorch(twins, loss):
    assert og.release(twins.model) is twins.model
    assert traces(twins.model) == traces(twins.plain)
    for step in (5, 6):
        for loss_value in twins.both(lambda model, step=step: loss(model, step)):
            loss_value.backward()
        for optimizer in (twins.inner, twins.plain_optimizer):
            optimizer.step()
            optimizer.zero_grad()
    assert_close(twins.model.state_dict(), twins.plain.state_dict(), **twins.tolerance)


MODELS = {name: zoo.ZOO[name] for name in ("channels last", "recurrent", "tied")}
MODELS["llama"] = tiny.model, lambda model, step: model(ids(step, 90, 2, 9), labels=ids(step, 90, 2, 9)).loss


def rmsprop(parameters):
    return torch.optim.RMSprop(parameters, lr=1e-3, eps=1e-3, momentum=0.5)


@pytest.mark.parametrize(
    ("name", "tier", "make"),
    [
        ("llama", "memory", adamw),
        ("channels last", "disk", adamw),
        ("recurrent", "disk", adamw),
        ("tied", "disk", rmsprop),
    ],
)
def test_training_goes_on_without_outgrow(name, tier, make):
    build, loss = MODELS[name]
    twins = Twins(build, make, **TIERS[tier])
    twins.tolerance = {"rtol": 1e-3, "atol": 1e-4}
    for step in range(3):  # the last step's updates are still deferred, and the last gradients wait for a step
        twins.step()
        twins.backward(lambda model, step=step: loss(model, step))
    go_on_in_plain_pytorch(twins, loss)
    assert_close(pickle.loads(pickle.dumps(twins.model)).state_dict(), twins.model.state_dict())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_masters_come_back_and_can_be_prepared_again(precision):
    options = {"precision": precision, "host_cache": 0, "scaler": og.LossScaler(initial_scale=8)}
    unbroken, broken = Twins(zoo.mlp, adamw, **options), Twins(zoo.mlp, adamw, **options)
    for step in range(4):
        if step == 2:
            og.release(broken.model)
            assert traces(broken.model) == traces(broken.plain)
            assert_close(dict(broken.model.state_dict()), og.state_dict(unbroken.model), rtol=0, atol=0)
            _, broken.optimizer = og.prepare(broken.model, broken.inner, **options)
        for twins in (unbroken, broken):
            twins.optimizer.backward(zoo.vector_loss(twins.model, step))
            twins.step()
    assert_close(og.state_dict(broken.model), og.state_dict(unbroken.model), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_frozen_model_is_as_it_came(dtype):
    model = zoo.convolutional().to(dtype)
    before = copy.deepcopy(model)
    og.release(og.prepare(model, None, host_cache=0)[0])
    assert traces(model) == traces(before)
    assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


def kernels():
    return [torch._C._dispatch_dump(f"aten::{name}") for name in ("mm", "addmm", "convolution")]


def _patches_end_with_their_last_user():
    gc.collect()
    before, threads = kernels(), threading.active_count()
    first, second = (og.prepare(nn.Linear(2048, 2048), None, precision="fp16")[0] for _ in range(2))
    patched = kernels()
    assert patched != before
    twin = copy.deepcopy(first)
    for model in (first, second):
        og.release(model)
        assert kernels() == patched
    del twin
    gc.collect()
    assert kernels() == before
    for thread in threading.enumerate():
        if thread.name.startswith("outgrow-heap"):
            thread.join(60)
    assert threading.active_count() <= threads


def test_patches_end_with_their_last_user():
    run(1, _patches_end_with_their_last_user, env={"OUTGROW_TEST": "no other model"})


def test_the_budget_ends_with_its_last_model():
    budget = system.resident_bytes() + 2 * GIB
    first, second = Twins(zoo.mlp, memory=budget, host_cache=0), Twins(zoo.Lends, host_cache=0)
    og.release(first.model)
    second.train(zoo.vector_loss)
    with pytest.raises(ValueError, match="already runs under memory="):
        og.prepare(first.model, None, memory=budget + GIB)
    og.release(second.model)
    assert og.prepare(first.model, first.inner, memory=budget + GIB)[1].plan.memory_bytes == budget + GIB


def test_a_copy_and_a_state_dict_keep_their_values():
    twins = Twins(zoo.mlp, host_cache=0)
    twin, state = copy.deepcopy(twins.model), twins.model.state_dict()
    og.release(twins.model)
    assert_close(twin(data(0, 16)), twins.plain(data(0, 16)))
    assert_close({name: value.clone() for name, value in state.items()}, dict(twins.plain.state_dict()))


def test_a_model_that_would_not_fit_stays_prepared(monkeypatch):
    twins = Twins(zoo.mlp, host_cache=0)
    with monkeypatch.context() as patch, pytest.raises(og.OutgrowError, match=r"RAM has room for .* og\.export"):
        patch.setattr(system, "available_bytes", lambda: 1000)
        og.release(twins.model)
    twins.train(zoo.vector_loss)


def test_only_a_prepared_model_is_released():
    twins = Twins(zoo.mlp, host_cache=0)
    for other in (twins.plain, twins.model[0], nn.Sequential(twins.model), twins.optimizer):
        with pytest.raises(og.OutgrowError, match="is not prepared"):
            og.release(other)
    og.release(twins.model)
    with pytest.raises(og.OutgrowError, match="is not prepared"):
        og.release(twins.model)
    with pytest.raises(og.OutgrowError, match="release"):
        twins.optimizer.step()


def test_a_forward_that_was_wrapped_before_or_since_goes_on_working():
    model, calls = built(zoo.mlp), []
    model[0].forward = own = lambda x, inner=model[0].forward: calls.append("before") or inner(x)
    og.prepare(model, adamw(model.parameters()), precision="bf16")
    model[3].forward = lambda x, inner=model[3].forward: calls.append("since") or inner(x)
    og.release(model)
    assert_close(model(data(0, 16)), built(zoo.mlp)(data(0, 16)), rtol=0, atol=0)
    assert model[0].forward is own and calls == ["before", "since"]


def _on_ranks():
    settings = [{"zero": stage} for stage in range(4)]
    settings.append({"mesh": og.Mesh({"tp": 2}), "tensor_parallel": {"a": "column", "b": "row"}})
    for options in settings:
        twins = Twins(zoo.Branches, adamw, host_cache=0, **options)
        twins.train(zoo.vector_loss, steps=2)
        twins.backward(lambda model: zoo.vector_loss(model, 3))
        go_on_in_plain_pytorch(twins, zoo.vector_loss)


def test_on_ranks():
    run(2, _on_ranks)
