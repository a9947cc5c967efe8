"""Norms and feed-forward layers in tiles of tokens, against plain PyTorch."""

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import outgrow as og
from outgrow.activations import tiles
from outgrow.engine import forward
from outgrow.fused.tokenwise import is_tokenwise
from tests.parallel.test_ranks import Team, on
from tests.support import tiny
from tests.support.twins import TIERS, Twins, data, ids

SMALL = {"_SHORT_NUMEL": 0, "_LONG_BYTES": 0, "_TILE_BYTES": 16 << 10}


@pytest.fixture
def tiled(monkeypatch):
    """Makes the tests' sequences long ones. Returns a list that gets the class of each module that runs in tiles."""
    for name, value in SMALL.items():
        monkeypatch.setattr(tiles, name, value)
    kinds = []

    def in_tiles(module, *args, **kwargs):
        kinds.append(type(module).__name__)
        return tiles.in_tiles(module, *args, **kwargs)

    monkeypatch.setattr(forward, "in_tiles", in_tiles)
    return kinds


def loss_of(model, step, tokens=61):
    input_ids = ids(step, tiny.VOCAB, 2, tokens)
    return model(input_ids=input_ids, labels=input_ids, use_cache=False).loss


def with_lora(dropout=0.0):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, lora_dropout=dropout)
    return peft.get_peft_model(tiny.model(), config)


@pytest.mark.parametrize("activations", ["auto", "recompute"])
@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (tiny.model, {"LlamaMLP"}),
        (with_lora, {"LlamaMLP"}),
        (lambda: tiny.model("gemma2"), {"Gemma2MLP"}),
        (lambda: tiny.model("phi"), {"PhiMLP", "LayerNorm"}),
    ],
)
def test_tiles_give_the_numbers_of_all_tokens_at_once(tiled, build, expected, activations):
    Twins(build, activations=activations, **TIERS["disk"]).train(loss_of, steps=2)
    assert set(tiled) == expected


@pytest.mark.filterwarnings("error:optimizer.accumulate")
@pytest.mark.parametrize("cache", ["64KiB", "20KiB", 0])
def test_long_and_short_micro_batches_in_turns(tiled, cache):
    twins = Twins(tiny.model, host_cache=cache)
    lengths = [61, 3, 50]
    twins.optimizer.accumulate(lambda tokens: loss_of(twins.model, 0, tokens), lengths)
    for tokens in lengths:
        loss_of(twins.plain, 0, tokens).backward()
    twins.check_gradients()
    assert tiled


def test_short_sequences_dropout_hooks_and_kept_activations_get_no_tiles(tiled):
    Twins(tiny.model, **TIERS["disk"]).train(lambda model, step: loss_of(model, step, 5), steps=1)
    Twins(tiny.model, activations="keep", **TIERS["disk"]).train(loss_of, steps=1)
    Twins(lambda: with_lora(dropout=0.3), **TIERS["disk"]).train(loss_of, steps=1)
    twins = Twins(lambda: tiny.model(num_hidden_layers=1), **TIERS["disk"])
    seen = []
    twins.model.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, __, out: seen.append(out.shape[:2]))
    twins.train(loss_of, steps=1)
    assert seen == [(2, 61)]
    assert not tiled


def test_tiles_read_a_weight_once_a_pass_and_save_only_the_input(tiled, monkeypatch):
    def traffic(tile_bytes):
        monkeypatch.setattr(tiles, "_TILE_BYTES", tile_bytes)
        mlp = nn.Sequential(nn.Linear(64, 256, bias=False), nn.GELU(), nn.Linear(256, 64, bias=False))
        mlp, optimizer = og.prepare(mlp, torch.optim.SGD(mlp.parameters()), host_cache=0, activations="spill")
        with og.MemoryTracer() as tracer:
            optimizer.backward(mlp(x).sum())
        return tracer.disk_read_bytes, tracer.disk_written_bytes, tracer.peak("disk", "activations")

    x = data(0, 256, 64).requires_grad_()
    (*in_two, saved), (*in_eight, _) = traffic(128 * 5 * 1024), traffic(32 * 5 * 1024)
    assert tiled == ["Sequential"] * 2
    assert saved <= x.nbytes
    assert all(0 < many <= 1.1 * few for few, many in zip(in_two, in_eight, strict=True))


def test_a_blocks_second_run_makes_none_of_its_last_layers_tiles(tiled, monkeypatch):
    twins = Twins(lambda: tiny.model("gemma", num_hidden_layers=1), activations="recompute", **TIERS["disk"])
    activation = type(twins.model.model.layers[0].mlp.act_fn)
    rows = []
    monkeypatch.setattr(activation, "__call__", lambda self, x: rows.append(len(x)) or self.forward(x))
    monkeypatch.setattr(forward, "is_tokenwise", lambda module: "MLP" in type(module).__name__)
    twins.optimizer.backward(loss_of(twins.model, 0))
    assert len(rows) > 2
    assert sum(rows) == 2 * (2 * 61)


def _unequal_lengths(zero):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in SMALL.items():
            patch.setattr(tiles, name, value)
        team = Team(tiny.model, zero=zero, activations="recompute", **TIERS["disk"])
        team.train(lambda model, seed: loss_of(model, seed, 61 if seed % 100 else 3), steps=2)


@pytest.mark.parametrize("zero", [2, 3])
def test_ranks_of_which_only_one_has_a_long_sequence(zero):
    on(2, _unequal_lengths, zero)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.weight, self.seen = nn.Linear(4, 8), nn.Parameter(torch.ones(4)), []
        self.register_buffer("table", torch.ones(3, 4))


def counts(self, x):
    self.calls = 1
    return x


def halves(self, x):
    gate, up = self.up(x).chunk(2, dim=-1)
    return F.gelu(gate) * up * self.weight


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (halves, True),
        (lambda self, x: x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6), True),
        (lambda self, x: x - x.mean(1, keepdim=True), False),
        (lambda self, x: x - x.mean(-1), False),
        (lambda self, x: x - x.mean(), False),
        (lambda self, x: x.chunk(2)[0], False),
        (lambda self, x: x[:1] + x, False),
        (lambda self, x: x / x.shape[1], False),
        (lambda self, x: x + self.table, False),
        (lambda self, x: x + torch.arange(3)[:, None], False),
        (lambda self, x: x * torch.rand(()).item(), False),
        (lambda self, x: F.dropout(x), False),
        (lambda self, x: self.seen.append(x) or x, False),
        (lambda self, x: x if x.sum() > 0 else -x, False),
        (lambda self, x: (x, x), False),
        (counts, False),
    ],
)
def test_only_code_that_treats_tokens_alike_passes(code, expected):
    layer = type("Custom", (Layer,), {"forward": code})()
    assert is_tokenwise(layer) == expected
    assert not layer.seen and not hasattr(layer, "calls")
