"""Training on quantised weights, against plain PyTorch on their decoded values and against peft with bitsandbytes."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import outgrow as og
from outgrow.errors import InputError
from outgrow.params import BlockCodec
from tests.ranks import run
from tests.support import quantised
from tests.support.quantised import empty, sgd, through_nf4, train, with_lora

SOURCES = {
    "nf4": quantised.in_nf4,
    "nf4 with plain scales": lambda folder: quantised.in_nf4(folder, nested=False),
    "nf4 of GPT-2": lambda folder: quantised.in_nf4(folder, "gpt2"),
    "mxfp4": quantised.in_mxfp4,
    "fp8": quantised.in_fp8,
}


def in_codecs(plan):
    return {placement.name for placement in plan.placements if isinstance(placement.codec, BlockCodec)}


def lora_alike(source, want, **options):
    """Trains an adapter on the source, and one on the plain model `want`. Returns the first model and its plan."""
    model = with_lora(empty(want.config))
    optimizer = sgd(model)
    plan = og.plan(model, optimizer, weights=source, **options)
    model, optimizer = og.prepare(model, optimizer, plan=plan)
    want = with_lora(copy.deepcopy(want))
    assert_close(og.state_dict(model), dict(want.state_dict()), rtol=0, atol=0)
    assert_close(train(model, optimizer), train(want, sgd(want)), rtol=1e-5, atol=1e-5)
    assert_close(og.state_dict(model), dict(want.state_dict()), rtol=1e-4, atol=1e-6)
    return model, plan


@pytest.mark.parametrize("kind", SOURCES)
def test_a_quantised_source_trains_as_its_decoded_values_do(tmp_path, kind):
    source, want = SOURCES[kind](tmp_path)
    with og.MemoryTracer() as tracer:
        model, plan = lora_alike(source, want, weights_in_place=True, host_cache=0, activations="keep")
    coded = [placement for placement in plan.placements if placement.codec]
    assert len(coded) >= 2 and ("experts" in coded[-1].name) == (kind in ("mxfp4", "fp8"))
    for placement in coded:
        weight = model.get_parameter(placement.name)
        assert placement.weight_bytes == weight.source.stored.geometry.numel <= weight.numel() * 9 / 8
        assert all(block.offset is None for block in weight.source.stored.blocks)
    assert tracer.disk_read_bytes > sum(placement.weight_bytes for placement in coded)
    assert all(parameter.is_contiguous() for parameter in og.release(model).parameters())

    model = empty(want.config)
    model, optimizer = og.prepare(model, sgd(model), weights=source)
    assert_close(train(model, optimizer), train(want, sgd(want)), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_quantising_on_load_is_qlora(tmp_path, family):
    _, want = quantised.in_nf4(tmp_path, family)
    source = tmp_path / "original"
    model, _ = lora_alike(source, want, quantize="nf4", host_cache=0)
    og.export(model, tmp_path / "adapter")
    base = quantised.plain(source, quantization_config=quantised.nf4_config(), device_map="cpu")
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").train()  # it infers in bf16 on some CPUs
    ids = torch.arange(9)[None]
    assert_close(model(ids).logits, theirs(ids).logits, rtol=1e-4, atol=1e-5)

    in_memory, _ = og.prepare(quantised.plain(source), None, quantize="nf4", precision="bf16")
    rounded, _ = og.prepare(want, None, precision="bf16")
    assert_close(og.state_dict(in_memory), og.state_dict(rounded), rtol=0, atol=0)
    assert in_memory.generate(ids, max_new_tokens=4).equal(rounded.generate(ids, max_new_tokens=4))


def test_it_takes_linear_layers_and_experts_alone(tmp_path):
    want = quantised.plain(quantised.save(tmp_path, "qwen3_moe"))
    for name, parameter in want.named_parameters():
        if "_proj" in name and "v_proj" not in name:
            parameter.data = through_nf4(parameter.data)
    _, plan = lora_alike(tmp_path, want, quantize="nf4", keep_fp32="*v_proj*")
    assert len(in_codecs(plan)) == 5


def test_rows_too_short_for_the_codec_have_the_same_values():
    model = nn.Sequential(nn.Linear(10, 21), nn.Linear(21, 1))
    want = through_nf4(model[0].requires_grad_(False).weight)
    og.prepare(model, sgd(model), quantize="nf4")
    assert og.state_dict(model)["0.weight"].equal(want)


@pytest.mark.parametrize(("quantize", "message"), [("int4", "quantize='int4'"), ("nf4", "this model has none")])
def test_what_cannot_be_quantised_is_refused(quantize, message):
    model = nn.Linear(64, 64)
    with pytest.raises(InputError, match=message):
        og.prepare(model, sgd(model), quantize=quantize)


def _on_ranks(source, decoded, options):
    want = transformers.AutoModelForCausalLM.from_pretrained(decoded)
    for zero in (1, 3):
        model, plan = lora_alike(source, want, zero=zero, weights_in_place=True, host_cache=0, **options)
        weight = model.get_parameter(max(in_codecs(plan)))
        edited = weight.clone() + 1e-4
        weight.add_(1e-4)
        assert weight.clone().equal(edited)
    if want.config.model_type == "llama":
        _, plan = lora_alike(source, want, mesh=og.Mesh({"tp": 2}), tensor_parallel="auto", **options)
        assert any(placement.codec and placement.layout for placement in plan.placements)


def test_the_same_on_ranks(tmp_path):
    source, _ = quantised.in_mxfp4(tmp_path / "a")
    run(2, _on_ranks, source, tmp_path / "a/original", {})
    want = quantised.plain(quantised.tiny.save(tmp_path / "b", **quantised.WIDE, num_key_value_heads=2))
    for name, parameter in want.named_parameters():
        if "_proj" in name:
            parameter.data = through_nf4(parameter.data)
    want.save_pretrained(tmp_path / "decoded")
    run(2, _on_ranks, tmp_path / "b", tmp_path / "decoded", {"quantize": "nf4"})
