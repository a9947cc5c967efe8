"""Blocks that run again in backward give the same gradients."""

import contextlib
import random
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import outgrow as og
from outgrow.activations import recompute
from outgrow.engine.forward import ForwardContext
from outgrow.memory import Store
from tests.activations.blocks import Block, squares, stacked, two_layers
from tests.support import tiny, zoo
from tests.support.twins import TIERS, Twins, data, ids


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


@pytest.fixture
def reruns(monkeypatch):
    """A list that grows with each second run. Keeping everything would give the right gradients too."""
    calls, real = [], recompute._Call.refill
    monkeypatch.setattr(recompute._Call, "refill", lambda self: calls.append(1) or real(self))
    return calls


GENERATORS = {
    "torch": (lambda: torch.Generator().manual_seed(1), lambda held: torch.rand(16, generator=held)),
    "python": (lambda: random.Random(1), lambda held: held.random()),
    "numpy": (lambda: np.random.default_rng(1), lambda held: held.random()),
    "legacy numpy": (lambda: np.random.RandomState(1), lambda held: held.randn()),
    "in a helper": (lambda: types.SimpleNamespace(all={0: [random.Random(1)]}), lambda held: held.all[0][0].random()),
    "in a method": (lambda: np.random.default_rng(1).random, lambda held: held()),
    "in a closure": (lambda: (lambda own: lambda: own.random())(random.Random(1)), lambda held: held()),
    "a counter": (lambda: torch.zeros(()), lambda held: held.add_(0.25).item()),
}


@pytest.mark.parametrize("kind", GENERATORS)
@pytest.mark.parametrize("holder", ["block", "argument"])
def test_generators_are_replayed_and_advance_once(kind, holder, reruns):
    make, draw = GENERATORS[kind]

    def body(self, x, given=None):
        return self.second((self.first(x) * draw(self.held if given is None else given)).tanh())

    twins = Twins(stacked(body, make), activations="recompute")
    given = {model: [make()] if holder == "argument" else [] for model in (twins.model, twins.plain)}
    twins.train(lambda model, step: model[1](model[0](data(step, 40, 16), *given[model]), *given[model]).sum() / 99)
    assert len(reruns) == 2 * 3


OUTSIDE = {}


def raises_later(self, x):
    assert not OUTSIDE["later"]
    return two_layers(self, x)


def one_element(self, x):
    hidden = self.first(x)
    hidden.data[7, 3] += OUTSIDE["later"] * 1e-6
    return self.second(hidden)


DIFFERENCES = {
    "a number": lambda self, x: self.second(self.first(x) + OUTSIDE["later"]),
    "one element": one_element,
    "the order": lambda self, x: self.second(self.first(x).roll(OUTSIDE["later"], 0)),
    "a generator": lambda self, x: self.second(x * torch.rand(16, generator=OUTSIDE["generator"])),
    "no result": lambda self, x: x + (self.first(x) - self.first(x).detach()) * (data(OUTSIDE["later"], 40, 16) > 0),
    "a shape": lambda self, x: self.second(self.first(x[OUTSIDE["later"] :])),
    "less work": lambda self, x: x if OUTSIDE["later"] else two_layers(self, x),
    "more work": lambda self, x: two_layers(self, x.requires_grad_().exp() if OUTSIDE["later"] else x),
    "an error": raises_later,
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_block_that_does_not_repeat_itself_is_named(difference):
    model = nn.Sequential(Block(two_layers), Block(DIFFERENCES[difference]))
    og.prepare(model, torch.optim.SGD(model.parameters()), activations="recompute")
    OUTSIDE.update(later=0, generator=torch.Generator())
    loss = squares(model)
    OUTSIDE["later"] = 1
    with pytest.raises(og.OutgrowError, match=r"block 1 \(Block\) does not repeat itself.*activations='spill'"):
        loss.backward()


@contextlib.contextmanager
def frozen(model):
    model[0].second.requires_grad_(False)
    yield
    model[0].second.requires_grad_(True)


@contextlib.contextmanager
def doubles_by_default(model):
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


MODES = {
    "sdpa_kernel": lambda model: sdpa_kernel(SDPBackend.MATH),
    "autocast": lambda model: torch.autocast("cpu"),
    "a function mode": lambda model: torch.device("cpu"),
    "a dispatch mode": lambda model: FlopCounterMode(display=False),
    "default dtype": doubles_by_default,
    "frozen for now": frozen,
}


class Norm(nn.Module):
    """Is fused, except under a mode."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


@pytest.mark.parametrize(
    ("mode", "during"), [*((mode, "forward") for mode in MODES), ("sdpa_kernel", "backward"), ("autocast", "backward")]
)
def test_the_second_run_has_the_modes_of_the_first(mode, during, reruns):
    def attend(self, x):
        heads = (self.first(self.held(x.float())) * torch.full((16,), 0.7)).view(1, 2, 20, 16)
        return self.second(F.scaled_dot_product_attention(heads, heads, heads).float().view(40, 16))

    def gradients(model):
        with MODES[mode](model) if during == "forward" else contextlib.nullcontext():
            loss = squares(model)
        with MODES[mode](model) if during == "backward" else contextlib.nullcontext():
            loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    rounded = {"rtol": 0.02, "atol": 1e-3} if mode == "autocast" else {}
    assert_close(*Twins(stacked(attend, Norm), activations="recompute").both(gradients), **rounded)
    assert len(reruns) == 2
    assert torch.backends.cuda.flash_sdp_enabled() and not torch._C._len_torch_dispatch_stack()


def inner_gradient(self, x):
    x = x.detach().requires_grad_() + x
    return self.second(torch.autograd.grad(self.first(x).tanh().sum(), x, create_graph=True)[0])


def edits_what_it_saved(self, x):
    hidden = self.first(x).tanh()
    hidden.data.mul_(0.5)
    return hidden + 1


BODIES = {
    "noise filled after it is saved": (lambda self, x: F.rrelu(self.first(x), training=True) + 1, lambda: None),
    "a workspace": (lambda self, x: self.held(self.first(x))[0], lambda: nn.LSTM(16, 16)),
    "batch statistics": (lambda self, x: self.held(self.first(x)), lambda: nn.BatchNorm1d(16)),
    "sparse": (lambda self, x: torch.sparse.mm(torch.eye(40).to_sparse(), self.first(x)).sin(), lambda: None),
    "complex": (lambda self, x: (torch.fft.fft(self.first(x)).conj() ** 2).real / 9, lambda: None),
    "backward within forward": (inner_gradient, lambda: None),
    "an edit through .data": (edits_what_it_saved, lambda: None),
    "a checkpoint within": (lambda self, x: checkpoint(two_layers, self, x, use_reentrant=False), lambda: None),
    "tiles within": (
        lambda self, x: torch.cat([recompute.recompute(self, "", two_layers, (self, t), {}) for t in x.sin().chunk(2)]),
        lambda: None,
    ),
}


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_blocks_that_repeat_themselves_are_not_refused(body, tier, reruns):
    Twins(stacked(*BODIES[body]), activations="recompute", **TIERS[tier]).train(squares, steps=2)
    assert len(reruns) >= 2 * 2


@pytest.mark.parametrize("written", ["input", "attribute"])
def test_a_block_that_overwrites_a_large_tensor_runs_once(written, reruns):
    def body(self, x):
        return two_layers(self, x.add_(1) if written == "input" else x + self.held.add_(0.1))

    Twins(stacked(body, lambda: torch.zeros(40, 16)), activations="recompute", host_cache=0).train(squares)
    assert not reruns


def test_a_result_that_the_caller_edits():
    twins = Twins(stacked(lambda self, x: self.first(x).tanh()), activations="recompute")

    def loss_of(model, step):
        result = model(data(step, 40, 16))
        result.data.clamp_(-0.2, 0.2)
        return result.sum() / 99

    twins.train(loss_of)


@pytest.mark.parametrize("changed", ["activation", "weight"])
def test_a_saved_tensor_that_changes_raises_as_in_pytorch(changed):
    def body(self, x):
        hidden = self.first(x).exp()
        return self.second(hidden.mul_(2) if changed == "activation" else hidden)

    twins = Twins(stacked(body), activations="recompute")
    for model in (twins.model, twins.plain):
        loss = squares(model)
        if changed == "weight":
            nn.init.zeros_(model[1].second.weight)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_activations_are_freed_after_each_run():
    seen = []

    def body(self, x):
        hidden = self.first(x).tanh()
        seen.append(weakref.ref(hidden.untyped_storage()))
        return self.second(hidden)

    loss = squares(Twins(stacked(body), activations="recompute").model)
    for runs in (2, 4, 6):
        assert [storage() for storage in seen] == [None] * runs
        loss.backward(retain_graph=True)


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_gradients_of_gradients(tier, reruns):
    def penalised(model, step):
        loss = squares(model, step)
        grads = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return loss + sum(grad.square().sum() for grad in grads)

    Twins(stacked(two_layers), activations="recompute", **TIERS[tier]).train(penalised, steps=2)
    assert reruns


def test_transforms():
    def loss_of(model, weights, x):
        return torch.func.functional_call(model, weights, x).square().mean()

    def by_sample(model):
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        return torch.vmap(torch.func.grad(loss_of, 1), (None, None, 0))(model, weights, data(0, 3, 16))

    twins = Twins(stacked(two_layers), activations="recompute")
    assert_close(*twins.both(by_sample))
    assert_close(*twins.both(lambda model: torch.autograd.functional.jacobian(model, data(0, 16), vectorize=True)))
    twins.train(lambda model, step: torch.vmap(model)(data(step, 3, 16)).square().mean(), steps=1)


@pytest.mark.parametrize("parts", [1, 2])
def test_a_hybrid_model_with_a_cache_that_is_written_in_place(parts, reruns):
    def build():
        sizes = tiny.FAMILIES["qwen2"] | {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}
        return transformers.AutoModelForCausalLM.from_config(transformers.Lfm2Config(**sizes))

    def loss_of(model, step):
        with torch.no_grad():
            cache = model(ids(step, 90, 8, 4)).past_key_values if parts == 2 else None
        output = model(ids(step + 1, 90, 8, 5), past_key_values=cache, labels=ids(step, 90, 8, 5))
        assert output.past_key_values.get_seq_length() == 4 * (parts - 1) + 5
        return output.loss

    Twins(build, activations="recompute", host_cache=0).train(loss_of, steps=1)
    assert len(reruns) == (3 if parts == 1 else 1)  # a state that is too large to copy is overwritten


def test_a_16_bit_model_whose_inputs_are_wider_only_at_times(reruns):
    model = stacked(lambda self, x: two_layers(self, self.held(self.first(x))), Norm)()
    model, optimizer = og.prepare(model, torch.optim.SGD(model.parameters()), precision="bf16", activations="recompute")
    gradients = []
    for dtype in (torch.float32, torch.bfloat16):
        optimizer.backward(model(data(0, 40, 16).to(dtype)).square().mean())
        gradients.append(og.gradients(model))
        optimizer.zero_grad()
    assert_close(*gradients, rtol=0, atol=0)
    assert len(reruns) == 4


def _adapted_last_layer(self, x):
    inner = self.first(x).tanh()
    return x + 0.5 * (self.second(inner) + self.held(inner))


def _uses_its_last_result_off_the_graph(self, x):
    result = self.second(self.first(x).tanh())
    return result + self.held(result.detach())


@pytest.mark.parametrize(("body", "reads"), [(_adapted_last_layer, 2), (_uses_its_last_result_off_the_graph, 3)])
def test_a_second_run_reads_no_weight_for_a_result_that_nothing_saves(body, reads, monkeypatch):
    twins = Twins(stacked(body, lambda: nn.Linear(16, 16)), activations="recompute", host_cache=0)
    weight = twins.model[1].second.weight.source
    calls = []
    monkeypatch.setattr(weight, "read_for_matmul", lambda index: calls.append(index) or weight.read(index))
    twins.backward(squares)
    twins.check_gradients()
    assert calls.count(0) == reads


def test_some_blocks_can_be_kept():
    runs = []
    model = nn.Sequential(*(Block(lambda self, x: runs.append(self) or two_layers(self, x)) for _ in range(3)))
    ForwardContext(Store(), "recompute", None, None, None, None, kept_blocks=["1", "2"]).install(
        model, contextlib.ExitStack()
    )
    squares(model).backward()
    assert runs == [*model, model[0]]
