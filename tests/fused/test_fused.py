"""A model's own code is replaced only where it is the kernel's formula, and then gives the same numbers."""

import contextlib
import copy
import pickle
import random
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import outgrow as og
from outgrow.devices.overrides import ATTENTION
from outgrow.fused import fuse_modules, operators
from outgrow.kernels import attention, matmul
from outgrow.kernels.library import library
from tests.support import tiny
from tests.support.graph import nodes_behind
from tests.support.twins import TIERS, Twins, data, ids

pytestmark = pytest.mark.skipif(library() is None, reason="needs the native core")
ALL = {"RmsNorm", "SwiGlu", "Rotary"}


def fused_in(tensor):
    return ALL & {type(node).__name__.removesuffix("Backward") for node in nodes_behind(tensor)}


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


class Norm(nn.Module):
    def __init__(self, dim=-1):
        super().__init__()
        self.weight, self.eps, self.dim, self.doubles = nn.Parameter(torch.rand(8)), 1e-2, dim, False

    def forward(self, x):
        y = self.weight * (self.rstd(x) * x)
        return y * 2 if self.doubles and not self.training else y

    def rstd(self, x):
        return torch.rsqrt(x.pow(2).mean(self.dim, keepdim=True) + self.eps)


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


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def counting(self, x):
    self.calls += 1
    return self.plain(x)


def without_gradient(self, x):
    with torch.no_grad():
        return self.plain(x)


def in_place(self, x):
    x *= self.rstd(x)
    return self.weight * x


SEEN = []
TWISTS = {
    "clamp": lambda self, x: self.plain(x.clamp(-1e4, 1e4)),
    "shape": lambda self, x: self.plain(x * 2 if x.shape[0] > 100 else x),
    "type": lambda self, x: self.plain(x * 2 if isinstance(x, torch.Tensor) else x),
    "dtype": lambda self, x: self.plain(x * 2 if x.dtype is torch.float32 else x),
    "autocast": lambda self, x: self.plain(x * 2 if torch.is_autocast_enabled("cpu") else x),
    "torch's chance": lambda self, x: self.plain(x * 2 if torch.rand(()) < 0 else x),
    "Python's chance": lambda self, x: self.plain(x * 2 if random.random() < 0 else x),
    "config": lambda self, x: self.plain(x * 2 if self.config.doubles else x),
    "log": lambda self, x: SEEN.append(1) or self.plain(x),
    "count": counting,
    "custom backward": lambda self, x: self.plain(Reversed.apply(x)),
    "no_grad": without_gradient,
    "decorator": torch.no_grad()(lambda self, x: self.plain(x)),
    "in place": in_place,
}


def twisted(base, forward):
    settings = {"calls": 0, "config": types.SimpleNamespace(doubles=False)}
    return type("Twisted", (base,), {"forward": forward, "plain": base.forward, **settings})()


@pytest.mark.parametrize("base", [Norm, Gated])
def test_code_that_does_more_is_left_alone_and_is_not_run(base):
    assert outputs(Twins(lambda: twisted(base, lambda self, x: self.plain(x))))
    for name, forward in TWISTS.items():
        module = twisted(base, forward)
        before = torch.get_rng_state().tolist(), random.getstate(), len(SEEN)
        og.prepare(module, None)
        assert "forward" not in vars(module), name
        assert before == (torch.get_rng_state().tolist(), random.getstate(), len(SEEN)), name


def test_a_gated_layer_keeps_the_casts_around_its_children():
    twins = Twins(lambda: twisted(Gated, lambda self, x: self.plain(x.float()).type_as(x)))
    assert_close(*twins.both(lambda model: model(data(0, 5, 8).double())))


def test_modules_of_one_class_are_told_apart():
    assert outputs(Twins(lambda: nn.Sequential(Norm(), Norm(0), Gated(), Gated(nn.Tanh()))))


def test_a_norm_keeps_its_inputs_order_in_memory():
    got, want = Twins(Norm).both(lambda model: model(data(0, 2, 8, 3, 5).permute(0, 2, 3, 1)))
    assert fused_in(got)
    assert_close(got, want, check_stride=True)


def test_a_mode_sees_the_models_own_operators():
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return 2 * func(*args) if func is torch.rsqrt else func(*args, **kwargs or {})

    twins = Twins(Norm)
    with Doubling():
        assert not outputs(twins)


def test_other_activations_are_left_alone():
    assert not outputs(Twins(lambda: Gated(nn.GELU())))


@pytest.mark.parametrize(
    ("build", "change", "still"),
    [
        (Norm, lambda m: setattr(m, "eps", 0.5), True),
        (Norm, lambda m: setattr(m, "doubles", True), True),
        (Norm, lambda m: setattr(m.eval(), "doubles", True), False),
        (lambda: twisted(Norm, Norm.forward), lambda m: setattr(type(m), "rstd", lambda self, x: x), False),
        (lambda: twisted(Norm, Norm.forward), lambda m: setattr(type(m), "forward", lambda self, x: -x), False),
        (Gated, lambda m: setattr(m, "act", nn.Tanh()), False),
        (Gated, lambda m: m.act.register_forward_hook(lambda module, args, out: out * 3), False),
        (Gated, lambda m: m.w2.register_forward_pre_hook(lambda module, args: args[0] * 3), True),
        (Gated, lambda m: m.act.register_forward_pre_hook(lambda module, args: args[0] * 3), False),
    ],
)
def test_a_later_change_is_followed(build, change, still):
    twins = Twins(build)
    assert outputs(twins)
    twins.both(change)
    assert bool(outputs(twins)) == still


@pytest.mark.parametrize(
    ("owner", "name", "patch", "lost"),
    [
        (None, "apply_rotary_pos_emb", lambda q, k, *_: (q, -k), "Rotary"),
        (None, "rotate_half", lambda x: x.flip(-1), "Rotary"),
        (F, "silu", torch.tanh, "SwiGlu"),
    ],
)
def test_a_later_patch_of_a_function_is_followed(monkeypatch, owner, name, patch, lost):
    twins = Twins(tiny.model)
    language_loss(twins.model)
    monkeypatch.setattr(owner or sys.modules[type(twins.plain).__module__], name, patch)
    assert fused_in(language_loss(twins.model)) == ALL - {lost}
    twins.backward(language_loss)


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


def test_undoing_leaves_nothing_on_the_model_and_spares_its_copy():
    model = tiny.model()
    before = [set(vars(module)) for module in model.modules()]
    with contextlib.ExitStack() as undo:
        fuse_modules(model, undo)
        twin = copy.deepcopy(model)
        assert fused_in(language_loss(model)) == ALL
    assert [set(vars(module)) for module in model.modules()] == before
    assert (fused_in(language_loss(model)), fused_in(language_loss(twin))) == (set(), ALL)
    assert_close(language_loss(twin), language_loss(model))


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


def native_calls(monkeypatch):
    """A list that gets the name of each native kernel that runs."""
    calls = []
    for module, name in ((matmul, "addmm_"), (attention, "forward"), (attention, "backward")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, real=real, **k: calls.append(real.__name__) or real(*a, **k))
    return calls


@pytest.mark.parametrize("masking", [{"is_causal": True}, {"attn_mask": data(3, 2, 1, 160, 160) > 0, "scale": 0.3}])
def test_products_and_attention_run_natively_while_the_model_lives(masking, monkeypatch):
    torch.manual_seed(0)
    model, x = Wide(), data(0, 2, 160, 128)
    want = torch.autograd.grad(model(x, **masking).square().sum(), list(model.parameters()))
    monkeypatch.setattr(operators, "_FEWEST_WEIGHTS", 0)
    calls = native_calls(monkeypatch)
    model, optimizer = og.prepare(model, torch.optim.SGD(model.parameters()))
    optimizer.backward(model(x, **masking).square().sum())
    assert_close([p.grad for p in model.parameters()], list(want), rtol=1e-4, atol=1e-4)
    assert set(calls) == {"forward", "backward", *["addmm_"] * (matmul.backend() == "native")}


class Tagged(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
def test_other_code_in_the_process_gets_what_pytorch_gives(order, monkeypatch):
    def attend(grad_type):
        shapes = [[(2, 4, 64, 32)[dim] for dim in order]] * 3
        q, k, v = (data(at, *shape).movedim((0, 1, 2, 3), order) for at, shape in enumerate(shapes))
        out, grad = getattr(torch.ops.aten, ATTENTION)(q, k, v), data(3, *q.shape).as_subclass(grad_type)
        return *out, *getattr(torch.ops.aten, f"{ATTENTION}_backward")(grad, q, k, v, *out, 0.0, False)

    want = attend(torch.Tensor)
    monkeypatch.setattr(operators, "_FEWEST_WEIGHTS", 0)
    calls = native_calls(monkeypatch)
    prepared = og.prepare(Wide(), None)
    for grad_type in (torch.Tensor, Tagged):
        assert_close(attend(grad_type), want, check_stride=True)
    assert calls == ["forward", "backward", "forward"]  # a subclass's gradient goes to PyTorch's kernel
    del prepared
