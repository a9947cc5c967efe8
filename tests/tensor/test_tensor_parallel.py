"""Unmodified modules on distributed weights or a distributed batch."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import outgrow as og
from tests.ranks import run
from tests.tensor.support import data, split, whole

COLUMNS, ROWS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), ("o_proj", "down_proj")
LAYERS, BATCH, LENGTH, HIDDEN = 2, 3, 5, 32


def _llama(attention, groups):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=50, hidden_size=HIDDEN, intermediate_size=44, num_hidden_layers=LAYERS, num_attention_heads=8,
        num_key_value_heads=groups, attn_implementation=attention, pad_token_id=0,
    )  # fmt: skip
    plain = LlamaForCausalLM(config)
    model = copy.deepcopy(plain)
    for name, module in model.named_modules():
        if name.endswith(COLUMNS + ROWS):
            module.weight = nn.Parameter(split(module.weight.detach(), int(name.endswith(ROWS))))
    return model, plain


def _trains_like_megatron(attention, groups, padded):
    model, plain = _llama(attention, groups)
    ids = torch.randint(1, 50, (BATCH, LENGTH))
    mask = torch.ones_like(ids).triu(-1) if padded else None
    with og.strict(), og.trace() as forward:
        loss = model(ids, attention_mask=mask, labels=ids).loss
    with og.strict(), og.trace() as backward:
        loss.backward()
    want = plain(ids, attention_mask=mask, labels=ids).loss
    want.backward()
    assert_close(whole(loss), want)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(whole(ours.grad), theirs.grad)
        assert getattr(ours.grad, "dist_layout", None) == getattr(ours, "dist_layout", None)
    return forward.bytes_sent, backward.bytes_sent


@pytest.mark.parametrize(("attention", "padded"), [("sdpa", False), ("sdpa", True), ("eager", True)])
def test_llama_sends_what_megatron_sends(attention, padded):
    # Two all-reduces of the hidden states for each layer and direction; between two ranks each sends them once.
    megatron = 2 * LAYERS * BATCH * LENGTH * HIDDEN * 4
    assert run(2, _trains_like_megatron, attention, 2, padded) == [(megatron, megatron)] * 2


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_llama_with_fewer_groups_than_ranks(attention):
    run(2, _trains_like_megatron, attention, 1, False)


def _generates():
    model, plain = _llama("sdpa", 2)
    ids = torch.randint(1, 50, (2, 4))
    got, want = (m.generate(ids, max_new_tokens=3, do_sample=False) for m in (model, plain))
    assert_close(whole(got), want)


def test_llama_generates():
    run(2, _generates)


MODULES = {
    "transformer": lambda: (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), data(5, 3, 8)),
    "convolutional": lambda: (
        nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten()),
        data(3, 2, 6, 6),
    ),
    "recurrent": lambda: (nn.GRU(4, 3, batch_first=True), data(5, 2, 4)),
    "long short-term": lambda: (nn.LSTM(4, 3, batch_first=True), data(5, 2, 4)),
}


def _sharded_batch(name):
    torch.manual_seed(0)
    plain, x = MODULES[name]()
    model, results = copy.deepcopy(plain), []
    for module, batch in ((model, split(x)), (plain, x)):
        torch.manual_seed(1)
        out = module(batch)
        results.append(out[0] if isinstance(out, tuple) else out)
        results[-1].sin().sum().backward()
    assert results[0].dist_layout.shard == {0: ("x",)}
    assert_close(whole(results[0]), results[1])
    assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()], atol=1e-4, rtol=1e-4)
    assert all(type(p.grad) is torch.Tensor for p in model.parameters())
    assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("name", MODULES)
def test_a_module_takes_a_sharded_batch(name):
    run(2, _sharded_batch, name)


def _optimizes(options):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 5), nn.GELU(), nn.Linear(5, 3))
    model = copy.deepcopy(plain)
    model[0].weight, model[0].bias = (nn.Parameter(split(p.detach())) for p in plain[0].parameters())
    model[2].weight = nn.Parameter(split(plain[2].weight.detach(), 1))
    for module in (model, plain):
        optimizer = torch.optim.AdamW(module.parameters(), lr=0.1, weight_decay=0.5, **options)
        for step in range(3):
            with og.strict():
                x = data(6, 4, seed=step).requires_grad_()
                checkpoint(module, x, use_reentrant=step == 1).square().mean().backward()
                nn.utils.clip_grad_norm_(module.parameters(), 0.05)
                optimizer.step()
                optimizer.zero_grad(set_to_none=step == 0)
    assert_close(whole(list(model.parameters())), list(plain.parameters()))


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_pytorchs_optimizers_and_clipping(options):
    run(2, _optimizes, options)
