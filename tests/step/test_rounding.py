"""`master_bits=16`: bf16 weights without a master, whose updates are rounded stochastically."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import outgrow as og
from outgrow.planning import planner
from tests.ranks import run
from tests.support import zoo
from tests.support.slabs import forget_models
from tests.support.twins import adamw, built, data, ids, sgd

SIXTEEN = {"precision": "bf16", "master_bits": 16}
assert_same = functools.partial(assert_close, rtol=0, atol=0)


class OwnSGD(torch.optim.SGD):
    """A subclass runs its own code."""


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01)


def adamw_in_8_bits(parameters):
    return og.optim.AdamW(parameters, lr=0.01, state_bits=8)


def rmsprop(parameters):
    return torch.optim.RMSprop(parameters, lr=0.001, momentum=0.5, weight_decay=0.1)


def prepared(make, build=zoo.mlp, **options):
    model = built(build)
    return og.prepare(model, make(model.parameters()), **SIXTEEN | options)


def train(model, optimizer, steps):
    """On gradients that are given, since a product's rounding depends on how its weight is cut."""
    for step in steps:
        for parameter in model.parameters():
            parameter.grad = data(step, *parameter.shape).bfloat16().float()
        optimizer.step()
        optimizer.zero_grad()
    return og.state_dict(model)


@pytest.mark.parametrize("kind", [torch.optim.SGD, OwnSGD])
def test_updates_far_below_the_last_bit_add_up(kind):
    model = nn.ParameterList([torch.ones(64, 64), torch.ones(64, 64)])
    model, optimizer = og.prepare(model, kind(model.parameters(), lr=2**-12), **SIXTEEN)
    for parameter in model:
        parameter.grad = -torch.ones(64, 64)
    for _ in range(32):
        optimizer.step()
    first, second = ((weight - 1) * 2**7 for weight in og.state_dict(model).values())
    # In units of the last bit, each weight is the sum of 32 independent draws that give 1 with a chance of 1/32.
    assert first.mean().item() == pytest.approx(1, abs=0.06)
    assert first.var().item() == pytest.approx(31 / 32, abs=0.1)
    assert torch.stack([first, second, first.roll(1)]).flatten(1).corrcoef().triu(1).abs().max() < 0.06


@pytest.mark.parametrize("options", [{}, {"host_cache": 0}], ids=["memory", "disk"])
@pytest.mark.parametrize("make", [adamw, sgd, rmsprop])
def test_each_step_is_that_of_torch_optim_rounded_once(make, options):
    model, optimizer = prepared(make, max_grad_norm=0.5, **options)
    plain = built(zoo.mlp)
    plain_optimizer = make(plain.parameters())
    for step in range(3):
        plain.load_state_dict(og.state_dict(model))
        optimizer.backward(zoo.vector_loss(model, step))
        for parameter, grad in zip(plain.parameters(), og.gradients(model).values(), strict=True):
            parameter.grad = grad
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        for each in (optimizer, plain_optimizer):
            each.step()
            each.zero_grad()
        assert optimizer.grad_norm == pytest.approx(norm.item(), rel=1e-5)
        assert_close(og.state_dict(model), dict(plain.state_dict()), rtol=2**-7, atol=1e-6)
    assert_close(optimizer.state_dict()["state"], plain_optimizer.state_dict()["state"])


@pytest.mark.parametrize("cache", [0, "8KiB"])
def test_the_batches_of_one_call_add_up_in_fp32_and_round_once(cache):
    gradients = {}
    for bits in (16, 32):
        model, optimizer = prepared(sgd, master_bits=bits, host_cache=cache)
        optimizer.accumulate(functools.partial(zoo.vector_loss, model), range(4))
        gradients[bits] = og.gradients(model)
    assert_same(gradients[16], {name: grad.bfloat16().float() for name, grad in gradients[32].items()})


def test_gradients_can_be_added_to_and_edited():
    model, optimizer = prepared(sgd, host_cache=0)
    optimizer.backward(zoo.vector_loss(model, 0))
    once = og.gradients(model)
    optimizer.backward(zoo.vector_loss(model, 0))
    for parameter in model.parameters():
        parameter.grad.mul_(0.25)
    assert_close(og.gradients(model), {name: grad / 2 for name, grad in once.items()}, rtol=2**-7, atol=0)


@pytest.mark.parametrize("make", [adamw, adamw_in_8_bits, plain_sgd, rmsprop])
def test_the_bits_do_not_depend_on_the_budget_or_the_cut(make, monkeypatch):
    want = train(*prepared(make), range(3))
    assert_same(train(*prepared(make, host_cache=0), range(3)), want)
    monkeypatch.setattr(planner, "SLAB_NUMEL", 512)
    assert_same(train(*prepared(make, host_cache="24KiB"), range(3)), want)


@pytest.mark.parametrize("make", [adamw_in_8_bits, plain_sgd, rmsprop])
def test_a_resumed_run_rounds_as_the_unbroken_one(make, tmp_path):
    model, optimizer = prepared(make, host_cache=0)
    weights = train(model, optimizer, range(2))
    og.save(tmp_path / "saved", model, optimizer)
    state = copy.deepcopy(optimizer.state_dict())
    want = train(model, optimizer, range(2, 4))
    assert "masters" not in state

    model, optimizer = prepared(make)
    og.load(tmp_path / "saved", model, optimizer)
    assert_same(train(model, optimizer, range(2, 4)), want)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert_same(train(model, optimizer, range(2, 4)), want)


@pytest.mark.parametrize("make", [adamw, rmsprop])
def test_checkpoints_load_between_16_and_32_bits(make, tmp_path):
    for saved_bits, loaded_bits in ((16, 32), (32, 16)):
        model, optimizer = prepared(make, master_bits=saved_bits)
        weights = train(model, optimizer, range(2))
        og.save(folder := tmp_path / str(saved_bits), model, optimizer)
        other, other_optimizer = prepared(make, master_bits=loaded_bits, host_cache=0)
        og.load(folder, other, other_optimizer)
        assert_same(og.state_dict(other), {name: weight.bfloat16().float() for name, weight in weights.items()})
        assert_same(other_optimizer.state_dict()["state"], optimizer.state_dict()["state"])
    sizes = [sum(file.stat().st_size for file in (tmp_path / bits).glob("*.safetensors")) for bits in ("16", "32")]
    assert sizes[0] < sizes[1]


def test_a_copy_can_hold_a_moving_average_and_release_gives_plain_tensors():
    model, optimizer = prepared(adamw, host_cache=0)
    weights = train(model, optimizer, range(2))
    average = copy.deepcopy(model)
    with torch.no_grad():
        average[0].weight.mul_(1 + 2**-12)
    assert_same(average[0].weight.detach().clone(), weights["0.weight"] * (1 + 2**-12))
    del average
    og.release(model)
    assert_same(dict(model.state_dict()), weights)


def test_a_weight_that_is_unfrozen_later_rounds_too():
    model = nn.ParameterList([torch.ones(4), nn.Parameter(torch.ones(64, 64), requires_grad=False)])
    model, optimizer = og.prepare(model, torch.optim.SGD([model[0]], lr=2**-9), **SIXTEEN)
    optimizer.add_param_group({"params": [model[1].requires_grad_()]})
    model[1].grad = -torch.ones(64, 64)
    optimizer.step()
    steps = (og.state_dict(model)["1"] - 1) * 2**7
    assert steps.unique().tolist() == [0, 1]
    assert steps.mean().item() == pytest.approx(0.25, abs=0.03)


def test_what_would_lose_updates_is_refused():
    for precision in ("fp32", "fp16"):
        with pytest.raises(og.OutgrowError, match="precision='bf16'"):
            prepared(sgd, precision=precision)
    model, optimizer = prepared(sgd)
    optimizer.backward(zoo.vector_loss(model, 0))
    with pytest.raises(og.OutgrowError, match="master_bits=16"):
        sgd(model.parameters()).step()


def test_with_8_bit_state_a_step_writes_6_bytes_a_parameter_in_place_of_16(monkeypatch):
    monkeypatch.setattr(planner, "SLAB_NUMEL", 1 << 18)  # the scales of such a slab fill a page

    def build():
        return nn.Sequential(nn.Embedding(512, 512), *(nn.Linear(512, 512, bias=False) for _ in range(7)))

    def bytes_a_parameter(make, bits):
        model, optimizer = prepared(make, build, master_bits=bits, host_cache=0, activations="keep")
        for _ in range(3):
            with og.MemoryTracer() as tracer:
                optimizer.accumulate(lambda batch: model(batch).square().mean(), ids(0, 512, 2, 1))
                optimizer.step()
                optimizer.zero_grad()
        return tracer.disk_written_bytes / sum(parameter.numel() for parameter in model.parameters())

    assert bytes_a_parameter(adamw, 32) == pytest.approx(16, abs=0.2)
    assert bytes_a_parameter(adamw_in_8_bits, 16) == pytest.approx(6, abs=0.2)


def _through_backward(model, optimizer, ranks):
    """The mean of these ranks' gradients is exact in bf16, and the same as one rank's."""
    for step in range(2):
        spread = 2 * og.rank() - 1 if ranks > 1 else 0
        grads = [ids(step, 16, *parameter.shape) - 8 + spread for parameter in model.parameters()]
        optimizer.backward(sum((p * grad).sum() for p, grad in zip(model.parameters(), grads, strict=True)))
        optimizer.step()
        optimizer.zero_grad()
    return og.state_dict(model)


def _on_ranks(want, folder):
    for make, weights in zip((adamw, rmsprop), want, strict=True):
        for zero in range(4):
            model, optimizer = prepared(make, zero=zero, host_cache=0 if zero > 1 else None)
            assert_same(_through_backward(model, optimizer, 2), weights)
        og.save(folder / make.__name__, model, optimizer)
        resumed = prepared(make, zero=1)
        og.load(folder / make.__name__, *resumed)
        assert_same(_through_backward(*resumed, 2), _through_backward(model, optimizer, 2))
    forget_models()


def test_every_zero_stage_gives_the_bits_of_one_rank(tmp_path):
    run(2, _on_ranks, [_through_backward(*prepared(make), 1) for make in (adamw, rmsprop)], tmp_path)


def _tensor_parallel():
    for make in (adamw, rmsprop):
        split = {"mesh": og.Mesh({"tp": 2}), "tensor_parallel": {"3": "row"}}
        results = []
        for options in ({"master_bits": 32}, split):
            model, optimizer = prepared(make, **options)
            model.load_state_dict({name: value.bfloat16().float() for name, value in og.state_dict(model).items()})
            optimizer.backward(model(data(0, 5, 16)).sum())
            optimizer.step()
            results.append(og.state_dict(model))
        assert_close(results[1]["3.weight"], results[0]["3.weight"], rtol=2**-7, atol=1e-6)
    forget_models()


def test_a_tensor_parallel_weight_is_the_rounded_master():
    run(2, _tensor_parallel)
