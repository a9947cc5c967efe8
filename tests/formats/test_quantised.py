"""Quantised weights as sources of their decoded values."""

import json

import bitsandbytes.functional as bnb
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from outgrow.errors import InputError
from outgrow.formats import open_weights
from outgrow.formats.nf4 import to_nf4
from outgrow.formats.quantised import check_scheme
from outgrow.formats.tensors import flattened, in_memory, read_box, unflattened
from tests.formats.test_weights import boxes
from tests.support.quantised import through_nf4

SHAPES = st.lists(st.integers(1, 70) | st.sampled_from([16, 48, 64]), min_size=2, max_size=3).map(tuple)


def nf4_parts(weight, **options):
    codes, state = bnb.quantize_4bit(weight, **({"quant_type": "nf4"} | options))
    parts = {"weight": codes} | {f"weight.{key}": part for key, part in state.as_dict(packed=True).items()}
    return parts, bnb.dequantize_4bit(codes, state)


@given(st.data(), SHAPES)
def test_any_box_survives_flattening(data, shape):
    whole = torch.randn(shape)
    box = data.draw(boxes(shape))
    assert read_box(unflattened(flattened(in_memory(whole)), shape), box).equal(whole[box.slices()])


@settings(max_examples=30)
@given(st.data(), SHAPES, st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
def test_quantising_gives_the_bits_of_bitsandbytes(data, shape, dtype):
    torch.manual_seed(sum(shape))
    weight = (torch.randn(shape) * torch.rand(*shape[:-1], 1)).to(dtype)
    box = data.draw(boxes(shape))
    assert read_box(to_nf4(in_memory(weight)), box, torch.float32).equal(through_nf4(weight)[box.slices()])


def test_so_does_a_weight_of_many_chunks():
    torch.manual_seed(0)
    weight = torch.randn(2100, 4096) * torch.rand(2100, 1) ** 4
    weight[5] = 0
    assert read_box(to_nf4(in_memory(weight)), dtype=torch.float32).equal(through_nf4(weight))


@settings(max_examples=20)
@given(st.data(), SHAPES, st.sampled_from([64, 512]), st.booleans(), st.sampled_from([torch.uint8, torch.bfloat16]))
def test_nf4_files_read_as_bitsandbytes_reads_them(tmp_path_factory, data, shape, block, nested, storage):
    shape = (2 * shape[0], 2 * shape[1])
    options = {"blocksize": block, "compress_statistics": nested, "quant_storage": storage}
    parts, want = nf4_parts(torch.randn(shape), **options)
    save_file(parts, path := tmp_path_factory.getbasetemp() / "nf4.safetensors")
    box = data.draw(boxes(shape))
    with open_weights(path) as weights:
        assert list(weights.tensors) == ["weight"] and weights.scheme == "NF4"
        assert read_box(weights.tensors["weight"], box, torch.float32).equal(want[box.slices()])


@pytest.mark.parametrize(("grid", "tile"), [((2, 2), (128, 128)), ((), (192, 160)), ((192, 1), (1, 160))])
def test_fp8_tiles_may_be_cut_short_or_span_the_matrix(tmp_path, grid, tile):
    codes = torch.randn(192, 160).to(torch.float8_e4m3fn)
    scales = torch.rand(grid)
    save_file({"weight": codes, "weight_scale_inv": scales}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"weight_block_size": [128, 128]}}))
    spread = torch.kron(scales.view(grid or (1, 1)), torch.ones(tile))[:192, :160]
    with open_weights(tmp_path) as weights:
        assert read_box(weights.tensors["weight"], dtype=torch.float32).equal(codes.float() * spread)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quant_method": "gptq"}, "gptq"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True, "bnb_4bit_quant_type": "nf4"}, "bitsandbytes' int8"),
        ({"load_in_4bit": True}, "bitsandbytes' fp4"),
    ],
)
def test_other_schemes_are_refused_by_name(tmp_path, config, name):
    with pytest.raises(InputError, match=f"quantised with {name},"):
        check_scheme("model", config)
    save_file({"qweight": torch.zeros(2, 2, dtype=torch.int32)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    with pytest.raises(InputError, match=f"quantised with {name},"), open_weights(tmp_path) as weights:
        weights.bind(nn.Linear(2, 16, bias=False, device="meta"))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda parts: parts.pop("weight.absmax"), "weight.absmax is missing"),
        (lambda parts: parts.update(weight=parts["weight"][:-9]), "are not the codes"),
        (lambda parts: parts["weight.quant_state.bitsandbytes__nf4"].zero_(), "not whole"),
        (lambda parts: parts.update(nf4_parts(torch.ones(4, 64), quant_type="fp4")[0]), "bitsandbytes' fp4"),
    ],
)
def test_a_weight_that_cannot_be_decoded_is_refused(tmp_path, spoil, message):
    parts, _ = nf4_parts(torch.randn(4, 64))
    spoil(parts)
    save_file(parts, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=message):
        open_weights(tmp_path)
