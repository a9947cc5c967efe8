"""The fused LoRA layer against peft's own, on a plain model."""

import collections
import copy

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import outgrow as og
from tests import ranks
from tests.support import tiny
from tests.support.graph import nodes_behind
from tests.support.twins import TIERS, Twins, built, data, ids, sgd


def adapted(model, targets="all-linear", **changes):
    """Both matrices are random, so that no gradient is zero."""
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "init_lora_weights": False} | changes, target_modules=targets)
    return peft.get_peft_model(model, config).train()


def fused_in(tensor):
    """How many fused calls of one, two or three layers lead to `tensor`."""
    return collections.Counter(len(node.scalings) for node in nodes_behind(tensor) if node.name() == "LoraBackward")


def language_loss(model, step=0):
    return model(ids(step, 90, 2, 9), labels=ids(step, 90, 2, 9), use_cache=False).loss


GROUPED = {1: 4, 2: 2, 3: 2}


@pytest.mark.parametrize(
    ("family", "changes", "options", "expected"),
    [
        *(("qwen2", {}, tier, GROUPED) for tier in TIERS.values()),
        ("llama", {"rank_pattern": {"k_proj": 5}, "use_rslora": True}, {"activations": "recompute"}, GROUPED),
        ("gemma2", {"targets": ["q_proj", "v_proj", "up_proj"]}, {}, {1: 2, 2: 2}),
        ("qwen2", {"lora_dropout": 0.3}, {"activations": "recompute", "host_cache": 0}, {1: 14}),
        ("llama", {"use_dora": True}, {}, {}),
        ("qwen2", {"bias": "all", "targets": ["q_proj", "o_proj"]}, {}, {1: 2}),
    ],
)
def test_training_equals_peft(family, changes, options, expected):
    def build():
        model = tiny.model(family)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                nn.init.normal_(parameter)
        return adapted(model, **changes)

    twins = Twins(build, lambda parameters: sgd(p for p in parameters if p.requires_grad), **options)
    assert fused_in(language_loss(twins.model)) == expected
    twins.train(language_loss, steps=2)
    assert not fused_in(language_loss(og.release(twins.model)))


@pytest.mark.parametrize("cache", [0, "4KiB", "8KiB", "16KiB", "64KiB"])
def test_micro_batches_take_turns_at_stops_of_any_size(cache):
    twins = Twins(
        lambda: adapted(tiny.model()),
        lambda parameters: sgd(p for p in parameters if p.requires_grad),
        host_cache=cache,
    )
    for _ in range(2):
        twins.optimizer.accumulate(lambda step: language_loss(twins.model, step), range(3), [1, 1, 1])
        for step in range(3):
            (language_loss(twins.plain, step) / 3).backward()
        twins.check_gradients()
        twins.step()


def test_16_bits_are_as_close_to_fp32_as_autocast_is():
    def gradients(model, dtype):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype is not None):
            language_loss(model).backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    def build():
        return adapted(tiny.model("qwen2").bfloat16().float())

    exact = gradients(built(build), None)
    model = built(build)
    model, optimizer = og.prepare(model, sgd(p for p in model.parameters() if p.requires_grad), precision="bf16")
    loss = language_loss(model)
    assert fused_in(loss) == GROUPED
    optimizer.backward(loss)
    got = torch.cat([grad.flatten() for grad in og.gradients(model).values()])
    assert (got - exact).norm() < 1.5 * (gradients(built(build), torch.bfloat16) - exact).norm()


def _train_sharded(zero):
    twins = Twins(lambda: adapted(tiny.model()), lambda ps: sgd(p for p in ps if p.requires_grad), zero=zero)
    for _ in range(2):
        loss = language_loss(twins.model, og.rank())
        assert fused_in(loss) == GROUPED
        twins.optimizer.backward(loss)
        sum(language_loss(twins.plain, rank) / 2 for rank in range(2)).backward()
        twins.step()
    twins.check_weights()


@pytest.mark.parametrize("zero", [1, 3])
def test_ranks_equal_one_process(zero):
    ranks.run(2, _train_sharded, zero)


class Pair(nn.Module):
    def __init__(self, width=6, outputs=(4, 5)):
        super().__init__()
        self.first, self.second = (nn.Linear(width, count) for count in outputs)
        self.between = lambda x: None
        self.uses_second = True

    def forward(self, x):
        first = self.first(x)
        self.between(x)
        second = self.second(x)
        return torch.cat([first.tanh(), second.mul_(2)], -1) if self.uses_second else first


def pair_twins(*sizes, rank=3, dropout=0.0, **options):
    def build():
        return adapted(Pair(*sizes), ["first", "second"], r=rank, lora_dropout=dropout)

    return Twins(build, lambda parameters: sgd(p for p in parameters if p.requires_grad), **options)


def check_with_input(twins, *shape):
    """Compares the result and every gradient, and returns the fused calls."""

    def run(model):
        x = data(0, *shape).requires_grad_()
        result = model(x * 1)
        calls = fused_in(result)
        result.square().sum().backward()
        return calls, result, x.grad

    got, want = twins.both(run)
    assert_close(got[1:], want[1:], rtol=1e-4, atol=1e-4)
    twins.tolerance = {"rtol": 1e-4, "atol": 1e-3}
    twins.check_gradients()
    return got[0]


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 7), max_size=3), st.lists(st.integers(1, 70), min_size=4, max_size=4), st.booleans())
def test_any_shape(leading, sizes, stored):
    width, rank, *outputs = sizes
    twins = pair_twins(width, outputs, rank=rank, **TIERS["disk" if stored else "memory"])
    assert check_with_input(twins, *leading, width) == {2: 1}
    og.release(twins.model)


def _hook(part):
    return lambda pair: part(pair.second).register_forward_hook(lambda module, inputs, result: result + 1)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda pair: setattr(pair, "uses_second", False), {2: 1}),
        (lambda pair: pair.second.lora_A.requires_grad_(False), {2: 1}),
        (lambda pair: pair.second.set_scale("default", 0), {2: 1}),
        (lambda pair: pair.second.register_forward_pre_hook(lambda module, inputs: inputs[0] * 2), {1: 2}),
        (_hook(lambda layer: layer.base_layer), {1: 1}),
        (_hook(lambda layer: layer.lora_B["default"]), {1: 1}),
        (lambda pair: pair.second.enable_adapters(False), {1: 1}),
        (lambda pair: pair.second.merge(), {1: 1}),
        (lambda pair: pair.second.base_layer.requires_grad_(), {1: 1}),
    ],
)
def test_a_change_after_prepare_is_followed(change, expected):
    twins = pair_twins()
    twins.both(lambda model: change(model.base_model.model))
    assert check_with_input(twins, 2, 6) == expected


def test_an_input_that_changes_between_the_calls_is_read_again():
    twins = pair_twins()
    twins.both(lambda model: setattr(model.base_model.model, "between", lambda x: x.add_(1)))
    with torch.no_grad():
        assert_close(*twins.both(lambda model: model(data(0, 2, 6))))


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_gradients_of_gradients(tier, dropout):
    def penalty(model):
        x = data(0, 2, 6).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return slope.square().mean()

    twins = pair_twins(dropout=dropout, **TIERS[tier])
    twins.backward(penalty)
    twins.check_gradients()


def test_a_copy_is_fused_and_has_its_own_weights():
    twins = pair_twins()
    twin = copy.deepcopy(twins.model)
    nn.init.zeros_(twins.model.base_model.model.first.lora_B["default"].weight)
    result = twin(data(0, 2, 6))
    assert fused_in(result) == {2: 1}
    assert_close(result, twins.plain(data(0, 2, 6)))
