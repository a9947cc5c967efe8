"""A model's own code is replaced only where it is the kernel's formula, and then gives the same numbers."""

import copy
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import outgrow as og
from outgrow.kernels import attention, matmul
from outgrow.kernels.library import library
from outgrow.training.fused import operators
from tests.finetune import tiny
from tests.training.twins import TIERS, Twins, data, ids

pytestmark = pytest.mark.skipif(library() is None, reason="needs the native core")
ALL = {"RmsNorm", "SwiGlu", "Rotary"}


def fused_in(tensor):
    seen, stack = set(), [tensor.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack.extend(following for following, _ in node.next_functions)
    return ALL & {type(node).__name__.removesuffix("Backward") for node in seen}


def language_loss(model, step=0):
    return model(ids(step, 90, 2, 9), labels=ids(step, 90, 2, 9)).loss


@pytest.mark.parametrize(
    ("family", "tier", "expected"),
    [
        *(("llama", tier, ALL) for tier in TIERS),
        ("qwen3_moe", "memory", {"RmsNorm", "Rotary"}),
        ("gemma2", "disk", {"RmsNorm", "Rotary"}),
        ("gpt2", "memory", set()),
    ],
)
def test_real_model_code_is_recognised(family, tier, expected):
    twins = Twins(lambda: tiny.model(family), **TIERS[tier])
    assert fused_in(language_loss(twins.model)) == expected
    assert not fused_in(language_loss(twins.plain))
    twins.train(language_loss)


KEPT = []


class Norm(nn.Module):
    def __init__(self, twist=None):
        super().__init__()
        self.weight, self.eps, self.twist, self.calls = nn.Parameter(torch.rand(8)), 1e-2, twist, 0

    def forward(self, x):
        squares = x.pow(2).mean(0 if self.twist == "dim" else -1, keepdim=True)
        y = torch.rsqrt(squares + self.eps) * x
        if self.twist == "count":
            self.calls += 1
        if self.twist == "keep":
            KEPT.append(y)
        if self.twist == "edit":
            y.mul_(2)
        if self.twist == "shape" and x.shape[0] > 100:
            y = y * 2
        if self.twist == "mode" and not self.training:
            y = y * 2
        return self.weight * (y.clamp(-1e4, 1e4) if self.twist == "clamp" else y)


class Gated(nn.Module):
    def __init__(self, act=None):
        super().__init__()
        self.w2, self.w1, self.w3, self.act = nn.Linear(12, 8), nn.Linear(8, 12), nn.Linear(8, 12), act or nn.SiLU()

    def forward(self, x):
        return self.w2(self.act(self.w1(x)) * self.w3(x))


def outputs(twins):
    got, want = twins.both(lambda model: model(data(0, 5, 8)))
    assert_close(got, want)
    return fused_in(got)


@pytest.mark.parametrize("twist", ["dim", "count", "keep", "edit", "shape", "clamp"])
def test_code_that_differs_is_left_alone(twist):
    assert not outputs(Twins(lambda: Norm(twist)))


def test_modules_of_one_class_are_told_apart():
    assert outputs(Twins(lambda: nn.Sequential(Norm(), Norm("clamp"), Norm("dim"), Gated(), Gated(nn.Tanh()))))


def test_other_activations_are_left_alone():
    assert not outputs(Twins(lambda: Gated(nn.GELU())))


@pytest.mark.parametrize(
    ("build", "change", "still"),
    [
        (Norm, lambda m: setattr(m, "eps", 0.5), True),
        (lambda: Norm("mode"), lambda m: m.eval(), False),
        (Gated, lambda m: setattr(m, "act", nn.Tanh()), False),
        (Gated, lambda m: m.act.register_forward_hook(lambda module, args, out: out * 3), False),
        (Gated, lambda m: m.w2.register_forward_pre_hook(lambda module, args: args[0] * 3), True),
    ],
)
def test_a_later_change_is_followed(build, change, still):
    twins = Twins(build)
    assert outputs(twins)
    twins.both(change)
    assert bool(outputs(twins)) == still


def test_a_later_patch_of_the_rotary_function_is_followed(monkeypatch):
    twins = Twins(tiny.model)
    language_loss(twins.model)
    monkeypatch.setattr(sys.modules[type(twins.plain).__module__], "apply_rotary_pos_emb", lambda q, k, *_: (q, -k))
    twins.train(language_loss, steps=1)


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_gradients_of_gradients(tier):
    def penalised(model, step):
        loss = language_loss(model, step)
        grads = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return loss + sum(grad.square().sum() for grad in grads) / 100

    Twins(lambda: tiny.model(attn_implementation="eager"), **TIERS[tier]).train(penalised, steps=1)


def test_transforms_copies_and_pickles():
    twins = Twins(lambda: nn.Sequential(Norm(), Gated()))
    assert_close(*twins.both(lambda model: torch.func.jacfwd(model)(data(0, 8))))
    assert_close(*twins.both(lambda model: torch.autograd.functional.jacobian(model, data(0, 8), vectorize=True)))
    assert_close(*twins.both(lambda model: torch.compile(model, backend="eager", fullgraph=True)(data(0, 5, 8))))
    pickled = pickle.dumps(twins.model)
    assert b"outgrow" not in pickled
    copies, x = (copy.deepcopy(twins.model), pickle.loads(pickled)), data(0, 5, 8)
    nn.init.zeros_(twins.model[0].weight)
    for twin in copies:
        assert_close(twin(x), twins.plain(x))


def test_results_of_fused_passes_are_not_stored():
    model, _ = og.prepare(model := nn.Sequential(Norm(), Gated()), torch.optim.SGD(model.parameters()), host_cache=0)
    with og.MemoryTracer() as tracer:
        before = tracer.usage("disk") + tracer.usage("host")
        out = model(data(0, 4096, 8) + 0)
        stored = tracer.usage("disk") + tracer.usage("host") - before
    # At most the input, its norm (the input is the caller's, and might change), the gate and what it lets through.
    assert out.requires_grad and 2 * 12 <= stored / (4096 * 4) <= 2 * 12 + 2 * 8


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(128, 512), nn.Linear(256, 128, bias=False)

    def forward(self, x, **masking):
        q, k, v = self.qkv(x).unflatten(-1, (8, 64)).transpose(1, 2).split([4, 2, 2], 1)
        return self.out(F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **masking).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("masking", [{"is_causal": True}, {"attn_mask": data(3, 2, 1, 160, 160) > 0, "scale": 0.3}])
def test_products_and_attention_run_natively_while_the_model_lives(masking, monkeypatch):
    torch.manual_seed(0)
    model, x, calls = Wide(), data(0, 2, 160, 128), []
    want = torch.autograd.grad(model(x, **masking).square().sum(), list(model.parameters()))
    monkeypatch.setattr(operators, "_FEWEST_WEIGHTS", 0)
    for module, name in ((matmul, "addmm_"), (attention, "forward"), (attention, "backward")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, real=real, **k: calls.append(real.__name__) or real(*a, **k))
    model, optimizer = og.prepare(model, torch.optim.SGD(model.parameters()))
    optimizer.backward(model(x, **masking).square().sum())
    assert_close([p.grad for p in model.parameters()], list(want), rtol=1e-4, atol=1e-4)
    assert set(calls) == {"forward", "backward", *["addmm_"] * (matmul.backend() == "native")}
