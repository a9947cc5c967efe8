"""Training with `quantize="int8"`, against plain PyTorch on the rounded weights, and under other plans."""

import copy
import functools

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import outgrow as og
from outgrow.errors import InputError
from outgrow.kernels import int8
from outgrow.params import BlockCodec, Encoded
from outgrow.planning import planner
from tests.kernels.paths import needs_core
from tests.ranks import run
from tests.support import quantised, tiny
from tests.support.quantised import empty, sgd, through_int8, train, with_lora

IDS = torch.randint(tiny.VOCAB, (2, 12), generator=torch.Generator().manual_seed(0))


def rounded(folder):
    """The plain model with the values that the option gives."""
    model = quantised.plain(folder)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name.endswith(("c_attn.weight", "c_fc.weight", "c_proj.weight")):
            parameter.data = through_int8(parameter.data.T).T.contiguous()
        elif name == "lm_head.weight" or ("_proj" in name and "bias" not in name):
            parameter.data = through_int8(parameter.data)
    return model


def prepared(folder, quantize="int8", **options):
    model = with_lora(empty(transformers.AutoConfig.from_pretrained(folder)))
    return og.prepare(model, sgd(model), weights=folder, quantize=quantize, **options)


def logits_and_gradient(model):
    out = model(input_ids=IDS, labels=IDS)
    out.loss.backward()
    return out.logits.detach().float(), torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


def distance(got, want):
    return ((got - want).norm() / want.norm()).item()


@pytest.mark.parametrize(
    ("family", "isa", "precision"),
    [("llama", "", "fp32"), ("llama", "", "bf16"), ("llama", "torch", "fp32"), ("gpt2", "", "fp32")],
)
def test_it_computes_nearly_what_the_rounded_weights_do(tmp_path, monkeypatch, family, isa, precision):
    monkeypatch.setenv("OUTGROW_ISA", isa)
    want = with_lora(rounded(quantised.save(tmp_path, family))).eval()
    model, _ = prepared(tmp_path, precision=precision)
    if precision == "fp32":
        assert_close(og.state_dict(model), dict(want.state_dict()), rtol=0, atol=0)
    for got, exact in zip(logits_and_gradient(model.eval()), logits_and_gradient(want), strict=True):
        assert 1e-3 < distance(got, exact) < 0.06


def test_every_product_with_a_frozen_weight_is_in_8_bits(tmp_path, monkeypatch):
    """Also those of experts, and of an output layer that is the embedding too."""
    tiny.save(tmp_path, "qwen3_moe", **quantised.SIZES["qwen3_moe"], tie_word_embeddings=True)
    model, optimizer = prepared(tmp_path, host_cache=0)
    want = with_lora(rounded(tmp_path))
    assert_close(og.state_dict(model), dict(want.state_dict()), rtol=0, atol=0)
    assert sum(isinstance(getattr(p, "source", None), Encoded) for p in model.parameters()) == 7
    monkeypatch.setattr(BlockCodec, "decode", lambda *_: pytest.fail("a weight was decoded"))
    assert_close(train(model, optimizer), train(want, sgd(want)), rtol=5e-3, atol=0)


@needs_core
def test_a_token_depends_neither_on_the_budget_nor_on_its_neighbours(monkeypatch):
    monkeypatch.setattr(planner, "SLAB_NUMEL", 3000)
    torch.manual_seed(0)
    layer = nn.Linear(64, 300)
    x, grad = torch.randn(20, 64), torch.randn(20, 300)
    results = []
    for tokens, options in ((slice(20), {}), (slice(3, 5), {"host_cache": 0})):
        model, _ = og.prepare(copy.deepcopy(layer), None, quantize="int8", **options)
        rows = x[tokens].requires_grad_()
        out = model(rows)
        results.append([out, *torch.autograd.grad(out, rows, grad[tokens])])
    assert len(model.weight.source.geometry) > 3
    assert_close([whole[3:5] for whole in results[0]], results[1], rtol=0, atol=0)


def test_the_loss_rounds_alike_in_chunks_of_any_size():
    torch.manual_seed(0)
    head, _ = og.prepare(nn.Linear(16, 3000, bias=False), None, quantize="int8")
    hidden, labels = torch.randn(1500, 16) * 4, torch.randint(3000, (1500,))
    grads = []
    for weight, count in ((head.weight, 1500), (head.weight, 40), (head.weight.clone(), 40)):
        rows = hidden[:count].requires_grad_()
        grads.append(torch.autograd.grad(og.linear_cross_entropy(rows, weight, labels[:count], "sum"), rows)[0][:40])
    assert 1e-3 < distance(grads[1], grads[2]) < 0.03
    if int8.runs_natively(hidden):
        assert distance(grads[0], grads[1]) < 1e-4


def test_a_checkpoint_says_how_its_base_was_rounded(tmp_path):
    source = tiny.save(tmp_path / "source", **quantised.WIDE, tie_word_embeddings=True)
    start = functools.partial(prepared, source, weights_in_place=True)
    model, optimizer = start()
    train(model, optimizer)
    og.save(tmp_path / "small", model, optimizer, standalone=False)
    og.save(tmp_path / "whole", model, optimizer)
    state = og.state_dict(model)
    losses = train(model, optimizer)
    for name, quantize in (("small", "int8"), ("whole", "int8"), ("small", "nf4"), ("small", None)):
        model, optimizer = start(quantize)
        og.load(tmp_path / name, model, optimizer)
        assert_close(og.state_dict(model), state, rtol=0, atol=0)
        if quantize == "int8":
            assert train(model, optimizer) == losses


def _on_ranks(source, losses):
    for zero in (1, 3):
        assert_close(train(*prepared(source, zero=zero, host_cache=0)), losses, rtol=1e-4, atol=0)
    with pytest.raises(InputError, match="does not work with tensor parallelism"):
        prepared(source, mesh=og.Mesh({"tp": 2}), tensor_parallel="auto")


def test_the_same_on_ranks(tmp_path):
    tiny.save(tmp_path, **quantised.WIDE, num_key_value_heads=2, tie_word_embeddings=True)
    run(2, _on_ranks, tmp_path, train(*prepared(tmp_path)))
