"""Turns, codecs, experts and long attention on the GPU, against plain PyTorch on the same GPU."""

import copy

import pytest
from torch.testing import assert_close

import outgrow as og
from outgrow.fused import attention as tiles
from outgrow.integrations.attention import use_tiled_attention
from outgrow.memory import KIB
from outgrow.planning import planner
from tests.gpu.small import cramped
from tests.integrations import test_attention as attention
from tests.params import test_experts as experts
from tests.step import test_accumulate as turns
from tests.support import quantised, tiny
from tests.support.twins import Twins, adamw, ids


@pytest.fixture(params=["resident", "offloaded"])
def options(request):
    if request.param == "resident":
        yield {"device": "cuda"}
        return
    with cramped() as options, og.MemoryTracer() as tracer:
        yield options
    assert tracer.peak("host", "weights") > 0


def on_gpu(build):
    return lambda: build().cuda()


def token_loss(model, step, length=7):
    tokens = ids(step, tiny.VOCAB, 2, length + step).cuda()
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def twins_of(build, *args, **options):
    twins = Twins(on_gpu(build), *args, **options)
    twins.tolerance["check_device"] = False
    return twins


@pytest.mark.filterwarnings("error:optimizer.accumulate")
def test_accumulate(options, monkeypatch):
    if "device_memory" in options:  # so that the plan knows that the model streams
        taken_bytes = options["device_memory"] * 15 // 16 - 2 * planner.MARGIN_BYTES - 96 * KIB
        monkeypatch.setattr(planner, "_GPU_WORKSPACE_BYTES", taken_bytes)
    twins = twins_of(lambda: tiny.model(num_hidden_layers=4), adamw, max_grad_norm=0.5, **options)
    twins.tolerance["atol"] = 1e-4  # Adam magnifies the rounding of gradients near 0
    for weights in ([3, 1, 2, 0.5], None):
        order = turns.check(twins, token_loss, weights)
    assert order == (turns.IN_TURNS if "device_memory" in options else turns.IN_ORDER)


def test_recomputation_draws_the_same_dropout(options):
    twins = twins_of(lambda: tiny.model("gpt2", resid_pdrop=0.3, attn_pdrop=0.3), activations="recompute", **options)
    twins.train(token_loss, steps=2)


@pytest.mark.parametrize("kind", ["nf4", "mxfp4", "fp8"])
def test_codecs(options, kind, tmp_path):
    if kind == "nf4":
        source, quantize = quantised.save(tmp_path), {"quantize": "nf4"}
        want = quantised.plain(source)
        for name, parameter in want.named_parameters():
            if "_proj" in name:
                parameter.data = quantised.through_nf4(parameter.data)
    else:
        (source, want), quantize = getattr(quantised, f"in_{kind}")(tmp_path), {}
    model = quantised.with_lora(quantised.empty(want.config))
    pair = og.prepare(model, quantised.sgd(model), weights=source, weights_in_place=True, **quantize, **options)
    assert any(placement.codec for placement in pair[1].plan.placements)
    want = quantised.with_lora(copy.deepcopy(want)).cuda()
    for step in range(2):
        losses = []
        for each, optimizer in (pair, (want, quantised.sgd(want))):
            losses.append(token_loss(each, step))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_close(*losses)
    assert_close(og.state_dict(model), dict(want.state_dict()), rtol=1e-4, atol=1e-6, check_device=False)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_experts(options, family):
    twins_of(lambda: experts.build(family), activations="recompute", **options).train(token_loss, steps=2)


def test_adapters_on_experts(options):
    twins = twins_of(lambda: experts.adapted("qwen3_moe"), **options)
    twins.backward(lambda model: token_loss(model, 0))
    twins.check_gradients()


@pytest.mark.parametrize(("family", "padding"), [("mistral", None), ("gemma2", "right"), ("gpt_oss", "left")])
def test_long_attention_makes_no_square(monkeypatch, family, padding):
    monkeypatch.setattr(tiles, "_MOST_MASKED_QUERIES", 8)
    inputs = {name: tensor.cuda() for name, tensor in attention.batch(padding).items()}
    if padding == "left":  # the last pad, which sees no key, would predict the first token
        inputs["labels"] = inputs["labels"].masked_fill(inputs["attention_mask"].cumsum(1) == 1, -100)
    want = attention.loss_and_gradients(attention.build(family, attn_implementation="eager").cuda(), inputs)
    model = attention.build(family).cuda()
    use_tiled_attention(model)
    with attention.Squares() as squares:
        got = attention.loss_and_gradients(model, inputs)
    assert_close(got, want, rtol=1e-3, atol=1e-5)
    assert not squares.count


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_language_model_in_16_bits_follows_fp32(options, precision):
    twins = twins_of(lambda: tiny.model("qwen2"), precision=precision, scaler=og.LossScaler(128), **options)
    for step in range(3):
        tokens = ids(step, tiny.VOCAB, 2, 9).cuda()
        hidden = twins.model.model(input_ids=tokens).last_hidden_state
        got = og.linear_cross_entropy(hidden[:, :-1], twins.model.lm_head.weight, tokens[:, 1:])
        want = twins.plain(input_ids=tokens, labels=tokens).loss
        assert got.item() == pytest.approx(want.item(), rel=1e-2)
        twins.optimizer.backward(got)
        want.backward()
        twins.step()
    assert_close(og.state_dict(twins.model), dict(twins.plain.state_dict()), rtol=0, atol=1e-2, check_device=False)
