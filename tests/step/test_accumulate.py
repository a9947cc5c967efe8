"""`optimizer.accumulate` gives the gradients of one backward call a batch, and streams a model once for all."""

import random
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close

import outgrow as og
from outgrow import comm, system
from outgrow.memory import GIB
from outgrow.planning import turns
from tests.ranks import run
from tests.support import tiny, zoo
from tests.support.twins import Twins, adamw, data, ids

# With these a turn is a block, a part of one, and a single layer.
CACHES = {"blocks": "40KiB", "parts": "12KiB", "layers": 0}
pytestmark = pytest.mark.filterwarnings("error:optimizer.accumulate")


class Block(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.first = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.second = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(inplace=True), nn.Linear(2 * width, width))

    def forward(self, x):
        return x + self.second(x + self.first(self.norm(x)))


class Stack(nn.Module):
    def __init__(self, block=Block, depth=4):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def rows(number):
    return data(number, 2 + number % 3, 16)


def stack_loss(model, number):
    return model(rows(number)).square().mean()


def check(twins, loss_of, weights=None, batches=range(4)):
    """Returns the order in which the batches' calls began and ended."""
    events = []

    def loss_fn(batch):
        events.append(("began", batch))
        loss = loss_of(twins.model, batch)
        events.append(("ended", batch))
        return loss

    got = twins.optimizer.accumulate(loss_fn, batches, weights)
    want = []
    for at, batch in enumerate(batches):
        want.append((loss := loss_of(twins.plain, batch)).item())
        if weights is None or weights[at]:
            (loss if weights is None else loss * weights[at] / sum(weights)).backward()
    assert_close(got, want, equal_nan=True, **twins.tolerance)
    twins.check_gradients()
    twins.step()
    twins.check_weights()
    return [event for event, _ in events]


IN_TURNS = ["began"] * 4 + ["ended"] * 4
IN_ORDER = ["began", "ended"] * 4


@pytest.mark.parametrize("activations", ["auto", "keep", "spill"])
@pytest.mark.parametrize("cache", CACHES)
def test_unequal_batches_take_turns(cache, activations):
    twins = Twins(lambda: Stack(depth=6), host_cache=CACHES[cache], activations=activations)
    assert check(twins, stack_loss, [3, 1, 2, 0.5]) == IN_TURNS
    assert check(twins, stack_loss) == IN_TURNS


def test_a_model_that_fits_runs_them_in_order():
    twins = Twins(Stack)
    assert check(twins, stack_loss, [3, 1, 2, 0.5]) == IN_ORDER
    assert not any(module._forward_pre_hooks or "forward" in vars(module) for module in twins.model.modules())


def without_dropout(build):
    def built():
        model = build()
        for module in model.modules():
            for name in {"p", "dropout"} & vars(module).keys():
                setattr(module, name, 0.0)
        return model

    return built


NEED_THE_PLAIN_ORDER = {"max_norm", "cached views", "reparametrised", "odd strides"}


@pytest.mark.parametrize("name", sorted(zoo.ZOO.keys() - {"rrelu"}))
def test_any_model(name):
    build, loss = zoo.ZOO[name]
    twins = Twins(without_dropout(build), host_cache=0)
    with warnings.catch_warnings(action="ignore"):
        events = check(twins, loss, [1, 2, 3, 4])
    assert events[-8:] == (IN_ORDER if name in NEED_THE_PLAIN_ORDER else IN_TURNS)


def mixture():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=90, **sizes, num_key_value_heads=2, num_local_experts=4, output_router_logits=True
    )
    config.router_aux_loss_coef = 1.0
    return transformers.MixtralForCausalLM(config).train()


def token_loss(model, number):
    tokens = ids(number, 90, 1 + number % 2, 5 + number)
    return model(tokens, labels=tokens).loss


@pytest.mark.parametrize("cache", ["blocks", "layers"])
@pytest.mark.parametrize("build", [tiny.model, mixture])
def test_language_models_with_their_auxiliary_losses(build, cache):
    assert check(Twins(build, host_cache=CACHES[cache]), token_loss, [4, 10, 6, 14]) == IN_TURNS


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_in_16_bits(precision):
    twins = Twins(Stack, host_cache=CACHES["parts"], precision=precision, scaler=og.LossScaler(initial_scale=64))
    twins.tolerance = {"rtol": 0.05, "atol": 0.05}
    assert check(twins, stack_loss, [3, 1, 2, 1]) == IN_TURNS
    assert not torch.is_autocast_enabled("cpu") and not torch.overrides.has_torch_function((rows(0),))


class Skips(Stack):
    def forward(self, x):
        for at, block in enumerate(self.blocks):
            for _ in range((len(x) + at) % 3):
                x = block(x).tanh()
        return x


def distilled(model, number):
    with torch.no_grad():
        target = model(rows(number) + 1)
    return (model(rows(number)) - target).square().mean()


def adversarial(model, number):
    x = rows(number).requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x)
    return model(x.detach() + 0.01 * slope.tanh()).square().mean()


def penalised(model, number):
    x = rows(number).requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()


def one_without_grad(model, number):
    with torch.set_grad_enabled(number != 1):
        out = model(rows(number))
    return out.square().mean() + model.blocks[0].norm.bias.sum()


@pytest.mark.parametrize("cache", ["blocks", "layers"])
@pytest.mark.parametrize(
    ("build", "loss"),
    [(Skips, stack_loss), (Stack, distilled), (Stack, adversarial), (Stack, penalised), (Stack, one_without_grad)],
)
def test_control_flow_and_modes_are_each_batchs_own(build, loss, cache):
    check(Twins(lambda: build(depth=6), host_cache=CACHES[cache]), loss)


class KeepsItsLoss(Block):
    def forward(self, x):
        self.extra = x.abs().mean()
        return super().forward(x)


class Counts(Stack):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        x = super().forward(x * (1 + self.calls))
        self.calls.data += 1
        return x


class Normalises(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(16)


EXTRA = []


class AddsToAList(Block):
    def forward(self, x):
        EXTRA.append(x.abs().mean())
        return super().forward(x)


def with_the_list(model, number):
    loss = stack_loss(model, number) + sum(EXTRA)
    EXTRA.clear()
    return loss


def in_eval_first(model, number):
    target = model.eval()(rows(number + 9)).mean().detach()
    return stack_loss(model.train(), number) * target


HAZARDS = {
    "attribute": (lambda: Stack(KeepsItsLoss), lambda m, n: stack_loss(m, n) + sum(b.extra for b in m.blocks)),
    "buffer": (Counts, stack_loss),
    "out of order": (lambda: Stack(Normalises), lambda m, n: stack_loss(m, n) + stack_loss(m, n + 7)),
    "another batch": (lambda: Stack(AddsToAList), with_the_list),
    "attribute of": (lambda: Stack(Normalises), in_eval_first),
}


@pytest.mark.parametrize("hazard", HAZARDS)
def test_state_between_batches_brings_back_the_plain_order(hazard):
    build, loss = HAZARDS[hazard]
    twins = Twins(build, lambda p: torch.optim.SGD(p, lr=1e-3), host_cache=0, activations="keep")
    twins.tolerance = {"rtol": 1e-3, "atol": 1e-3}
    assert check(twins, loss)[-8:] == IN_ORDER
    with pytest.warns(UserWarning, match=hazard):
        check(twins, loss)
    assert check(twins, loss) == IN_ORDER


def test_batch_statistics_take_turns():
    assert check(Twins(lambda: Stack(Normalises), host_cache=0), stack_loss) == IN_TURNS


def test_hooks_see_each_batch():
    twins = Twins(Stack, host_cache=0)
    twins.both(lambda model: model.blocks[1].norm.bias.register_hook(lambda grad: grad.clamp(-0.01, 0.01)))
    with pytest.warns(UserWarning, match=r"blocks\.1\.norm\.bias has a hook"):
        assert check(twins, stack_loss) == IN_ORDER


def test_a_batch_without_weight_counts_for_nothing():
    check(
        Twins(Stack, host_cache=0),
        lambda m, n: stack_loss(m, n) * (torch.nan if n == 2 else 1),
        [1, 2, 0, 1, 3],
        range(5),
    )


def test_calls_add_up_with_backward():
    twins = Twins(Stack, host_cache=0)
    twins.optimizer.backward(stack_loss(twins.model, 0), 2)
    twins.optimizer.accumulate(lambda n: stack_loss(twins.model, n), iter([1, 2]), torch.tensor([1, 5]))
    sum(stack_loss(twins.plain, n) * weight / 8 for n, weight in enumerate([2, 1, 5])).backward()
    twins.check_gradients()


def test_a_tight_budget_makes_several_waves(monkeypatch):
    twins = Twins(Stack, host_cache=0, memory=system.resident_bytes() + GIB)
    room = twins.optimizer.plan.memory_bytes - twins.optimizer.plan.overhead_bytes
    monkeypatch.setattr(turns, "_WAVE_SHARE", 4 * 2.5 * rows(0).nbytes / room)
    assert check(twins, stack_loss, [1, 2, 3, 4], [0, 3, 6, 9]) == ["began", "began", "ended", "ended"] * 2


def test_bad_calls_are_refused_and_leave_no_trace():
    twins = Twins(lambda: Stack(Normalises), host_cache=0)
    model, accumulate = twins.model, twins.optimizer.accumulate
    for weights, message in (([1], "2 batches and 1 weights"), ([1, -1], "0 or more")):
        with pytest.raises(og.OutgrowError, match=message):
            accumulate(lambda n: stack_loss(model, n), [0, 1], weights)
    with pytest.raises(og.OutgrowError, match=r"returned a tensor of shape \(2, 16\)"):
        accumulate(lambda n: model(rows(n)), [0, 1])
    with pytest.raises(ZeroDivisionError):
        accumulate(lambda n: 1 / n * stack_loss(model, n), [0, 1])
    assert accumulate(len, []) == []
    assert check(twins, stack_loss) == IN_TURNS


class Drops(Block):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.3)) * (1 + random.random() * np.random.random()) / 2


def seeded(seed=3):
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)


def test_dropout_is_the_same_under_any_budget_and_differs_between_batches_and_steps():
    results = []
    for options in ({}, *({"host_cache": cache} for cache in CACHES.values())):
        twins = Twins(lambda: Stack(Drops, 6), **options)
        seeded()
        losses = [twins.optimizer.accumulate(lambda n, m=twins.model: stack_loss(m, n), [0] * 3) for _ in range(2)]
        assert len({*losses[0], *losses[1]}) == 6
        results.append([losses, og.gradients(twins.model), torch.rand(1), random.random(), np.random.random()])
    for result in results[1:]:
        assert_close(result, results[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("build", "count"), [(Stack, 3), (lambda: Stack(Drops), 1)])
def test_draws_before_the_model_and_a_single_batchs_are_those_of_the_plain_order(build, count):
    def loss(model):
        return model(torch.randn(2, 16) * random.random()).square().mean()

    twins = Twins(build, host_cache=0)
    seeded()
    got = [*twins.optimizer.accumulate(loss, [twins.model] * count), torch.rand(1).item()]
    seeded()
    assert_close(got, [*(loss(twins.plain).item() for _ in range(count)), torch.rand(1).item()], rtol=1e-4, atol=1e-5)


class Language(nn.Module):
    """Weights that dwarf its activations, and an output layer that is larger than the cache."""

    def __init__(self):
        super().__init__()
        self.embed, self.stack = nn.Embedding(4096, 256), Stack(lambda: Block(256), 6)

    def forward(self, tokens):
        return og.linear_cross_entropy(self.stack(self.embed(tokens)), self.embed.weight, tokens.roll(1))


@pytest.mark.parametrize("cache", ["8MiB", "2MiB"])
@pytest.mark.parametrize("trained", ["", "norm"])
def test_traffic_does_not_grow_with_the_batches(trained, cache, monkeypatch):
    monkeypatch.setattr("outgrow.planning.planner.SLAB_NUMEL", 1 << 16)
    traffic = {}
    for count in (1, 8):
        model = Language()
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trained in name)
        model, optimizer = og.prepare(model, adamw(p for p in model.parameters() if p.requires_grad), host_cache=cache)
        for _ in range(3):
            with og.MemoryTracer() as tracer:
                optimizer.accumulate(model, ids(0, 4096, count, 4))
                optimizer.step()
                optimizer.zero_grad()
        traffic[count] = tracer.disk_read_bytes + tracer.disk_written_bytes
    assert 0 < traffic[8] < 1.25 * traffic[1]


def _on_ranks():
    layouts = [
        {"zero": 1, "host_cache": 0},
        {"zero": 2, "host_cache": "24KiB"},
        {"zero": 3},
        {"zero": 3, "host_cache": 0},
    ]
    for options in layouts:
        twins = Twins(Stack, **options)
        weights = [[1, 2, 3], [4, 5, 0]]
        twins.optimizer.accumulate(
            lambda n, model=twins.model: stack_loss(model, n) * (torch.nan if n == 5 else 1),
            range(3 * og.rank(), 3 * og.rank() + 3),
            weights[og.rank()],
        )
        sum(stack_loss(twins.plain, n) * (n + 1) / 15 for n in range(5)).backward()
        twins.check_gradients()
    with pytest.raises(og.OutgrowError, match=r"have \[2, 3\] batches"):
        twins.optimizer.accumulate(len, range(2 + og.rank()))
    # One rank's rows would fit in one call of a layer, and the other's would not.
    with mock.patch("outgrow.step.accumulate.rows_bytes", return_value=2000):
        twins.optimizer.accumulate(lambda x: twins.model(x).sum(), data(0, 3, 1 + 7 * og.rank(), 16), [1, 1, 1])
    split = {"first.0": "column", "first.2": "row"}
    assert check(Twins(Stack, mesh=og.Mesh({"tp": 2}), tensor_parallel=split, host_cache=0), stack_loss) == IN_TURNS

    sent = {}
    model, optimizer = og.prepare(model := Stack(lambda: Block(128)), adamw(model.parameters()), zero=3)
    for count in (1, 1, 4):
        before = comm.bytes_sent()
        optimizer.accumulate(lambda x: model(x).square().mean(), data(0, count, 2, 128))
        optimizer.step()
        sent[count] = comm.bytes_sent() - before
    assert 0 < sent[4] < 1.05 * sent[1]


def test_on_ranks():
    run(2, _on_ranks)
