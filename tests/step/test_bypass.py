"""Every other way to step is right, or refused."""

import copy

import pytest
import torch
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.testing import assert_close

import outgrow as og
from tests.support import zoo
from tests.support.twins import Twins, adamw, built, sgd


def rmsprop(params):
    return torch.optim.RMSprop(params, lr=0.01, eps=0.1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", [sgd, rmsprop])
def test_the_users_own_optimizer_is_the_prepared_one(make):
    twins, hooked = Twins(zoo.mlp, make, max_grad_norm=0.1, host_cache=0), []
    twins.inner.register_step_post_hook(lambda *_: hooked.append(1))
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (twins.inner, twins.plain_optimizer)]
    prepared, twins.optimizer = twins.optimizer, twins.inner
    for step in range(2):
        prepared.backward(zoo.vector_loss(twins.model, step), weight=3)
        zoo.vector_loss(twins.plain, step).backward()
        twins.step()
        for scheduler in schedulers:
            scheduler.step()
    twins.check_weights()
    assert len(hooked) == prepared.finished_steps == 2


@pytest.mark.parametrize("make", [adamw, rmsprop])
def test_its_state_dict_keeps_32_bits_and_both_run_their_hooks(make):
    twins, hooked = Twins(zoo.mlp, make, precision="bf16"), []
    twins.optimizer.register_load_state_dict_post_hook(hooked.append)
    twins.optimizer.backward(zoo.vector_loss(twins.model, 0))
    twins.step()
    saved = copy.deepcopy(twins.inner.state_dict())
    twins.inner.load_state_dict(copy.deepcopy(saved))
    assert_close(twins.optimizer.state_dict()["state"], saved["state"], rtol=0, atol=0)
    assert "masters" in saved and len(hooked) == 1


@pytest.mark.parametrize("through", ["optimizer", "inner"])
def test_a_grad_scaler_of_the_users_own(through):
    twins = Twins(zoo.mlp, lambda p: torch.optim.SGD(p, lr=0.1, fused=True), max_grad_norm=5.0, host_cache=0)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    scaler.scale(zoo.vector_loss(twins.model, 0)).backward()
    scaler.step(getattr(twins, through))
    zoo.vector_loss(twins.plain, 0).backward()
    twins.plain_optimizer.step()
    twins.check_weights()


@pytest.mark.parametrize("make", [adamw, rmsprop])
def test_a_second_plain_optimizer_updates_the_masters(make):
    twins = Twins(zoo.mlp, lambda p: sgd(list(p)[:2]), precision="bf16", max_grad_norm=100.0)
    seconds = [make(model[3].parameters()) for model in (twins.model, twins.plain)]
    for step in range(2):
        twins.model.zero_grad()
        twins.optimizer.backward(zoo.vector_loss(twins.model, step))
        for name, grad in og.gradients(twins.model).items():
            twins.plain.get_parameter(name).grad = grad
        for optimizer in seconds:
            optimizer.step()
    twins.check_weights()


@pytest.mark.parametrize("options", [{"max_grad_norm": 0.1}, {"precision": "fp16"}], ids=str)
def test_a_step_that_would_miss_the_check_is_refused(options):
    model = zoo.mlp()
    inner = sgd(model.parameters())
    kept_step = inner.step
    og.prepare(model, inner, **options)
    for step in (kept_step, adamw(model.parameters()).step):
        with pytest.raises(og.OutgrowError, match=r"optimizer that og\.prepare\(\) returned"):
            step()
    (guard,) = _global_optimizer_pre_hooks.values()
    users = guard._users
    og.release(model)
    kept_step()
    assert guard._users < users and bool(guard._users) == bool(_global_optimizer_pre_hooks)


def test_a_step_inside_backward():
    def step_in_backward(model, optimizers):
        for param, optimizer in zip(model.parameters(), optimizers, strict=True):
            param.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step() or own.zero_grad())

    plain, model = built(zoo.mlp), built(zoo.mlp)
    _, optimizers = og.prepare(model, [sgd([p]) for p in model.parameters()], host_cache=0)
    step_in_backward(model, optimizers)
    step_in_backward(plain, [sgd([p]) for p in plain.parameters()])
    for step in range(2):
        optimizers[0].backward(zoo.vector_loss(model, step))
        zoo.vector_loss(plain, step).backward()
    assert_close(og.state_dict(model), dict(plain.state_dict()))
    with pytest.raises(og.OutgrowError, match="inside a backward pass"):
        optimizers[0].backward(zoo.vector_loss(model, 0), weight=2)


@pytest.fixture
def accelerate():
    import accelerate

    yield accelerate
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


@pytest.mark.parametrize("first", ["accelerate", "outgrow"])
def test_accelerates_accumulation(accelerate, first, tmp_path):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    plain, model = built(zoo.mlp), built(zoo.mlp)
    plain_optimizer, optimizer = sgd(plain.parameters()), sgd(model.parameters())
    preparations = [accelerator.prepare, lambda *pair: og.prepare(*pair, max_grad_norm=0.1, host_cache=0)]
    for prepare in preparations if first == "accelerate" else reversed(preparations):
        model, optimizer = prepare(model, optimizer)
    for step in range(4):
        with accelerator.accumulate(model):
            accelerator.backward(zoo.vector_loss(model, step))
            optimizer.step()
            optimizer.zero_grad()
        (zoo.vector_loss(plain, step) / 2).backward()
        if step % 2:
            torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
            plain_optimizer.step()
            plain_optimizer.zero_grad()
            og.save(tmp_path / str(step), model, optimizer)
            og.load(tmp_path / str(step), model, optimizer)
    assert_close(og.state_dict(model), dict(plain.state_dict()))


def test_accelerates_loss_scale_is_refused(accelerate):
    accelerate.Accelerator(cpu=True)
    model = zoo.mlp()
    optimizer = accelerate.optimizer.AcceleratedOptimizer(sgd(model.parameters()), scaler=torch.amp.GradScaler("cpu"))
    with pytest.raises(ValueError, match="has a GradScaler"):
        og.prepare(model, optimizer)
