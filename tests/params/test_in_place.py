"""Frozen weights that are read from their own files."""

import gc
import os

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import outgrow as og
from outgrow.errors import InputError
from tests.ranks import run
from tests.support import quantised
from tests.support.quantised import empty, sgd, train, with_lora
from tests.support.twins import data

WIDTH = 1024
SPILLING = {"host_cache": 0, "activations": "keep"}


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr("outgrow.planning.planner.SLAB_NUMEL", WIDTH * WIDTH // 2)
    save_file({"0.weight": data(0, WIDTH, WIDTH) / 32, "1.weight": data(1, 1, WIDTH)}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def prepared(file, **options):
    with og.empty():
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, 1, bias=False))
    model[0].requires_grad_(False)
    return og.prepare(model, sgd(model), weights=file, **(SPILLING | options))


def step(model, optimizer):
    loss = model(data(2, 2, WIDTH)).float().tanh().mean()
    optimizer.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_nothing_frozen_is_written(file, precision):
    written = {}
    losses = {}
    for in_place in (False, True):
        with og.MemoryTracer() as tracer:
            pair = prepared(file, precision=precision, weights_in_place=in_place)
            losses[in_place] = [step(*pair) for _ in range(2)]
        written[in_place] = tracer.disk_written_bytes
    assert losses[True] == losses[False]
    assert written[False] >= 2 * WIDTH * WIDTH and written[True] < WIDTH * WIDTH / 8


def test_only_an_edited_slab_is_written_and_never_to_the_source(file):
    before = file.read_bytes()
    want = load_file(file)["0.weight"].clone()
    model, optimizer = prepared(file, weights_in_place=True)
    with og.MemoryTracer() as tracer:
        for weight in (model[0].weight, want):
            weight[3].add_(1)
        step(model, optimizer)
        assert model[0].weight.clone().equal(want)
    assert want.nbytes / 2 <= tracer.disk_written_bytes < 0.6 * want.nbytes
    assert file.read_bytes() == before


def overwrite(file):
    with file.open("r+b") as opened:
        opened.seek(-8, os.SEEK_END)
        opened.write(bytes(8))


def test_a_source_that_is_written_to_is_an_error(file):
    copied = prepared(file)
    in_place = prepared(file, weights_in_place=True)
    assert step(*copied) == step(*in_place)
    overwrite(file)
    step(*copied)
    with pytest.raises(InputError, match=r"model\.safetensors was changed"):
        step(*in_place)


def test_a_model_can_be_exported_over_its_source(file):
    twin = prepared(file)
    model, optimizer = prepared(file, weights_in_place=True)
    assert step(model, optimizer) == step(*twin)
    og.export(model, file)
    assert_close(load_file(file), og.state_dict(twin[0]), rtol=0, atol=0)
    assert step(model, optimizer) == step(*twin)


def test_the_files_close_with_the_model(file):
    def is_open():
        gc.collect()
        return str(file) in [opened.path for opened in psutil.Process().open_files()]

    model, optimizer = prepared(file, weights_in_place=True)
    step(model, optimizer)
    assert is_open()
    og.release(model)
    assert not is_open() and model[0].weight.equal(load_file(file)["0.weight"])


def _experts_one_by_one(source, **options):
    want = with_lora(quantised.plain(source))
    model = with_lora(empty(want.config))
    model, optimizer = og.prepare(model, sgd(model), weights=source, weights_in_place=True, **SPILLING, **options)
    assert_close(train(model, optimizer), train(want, sgd(want)), rtol=1e-5, atol=1e-5)
    stored = model.get_base_model().model.layers[0].mlp.experts.gate_up_proj.source.stored
    blocks = (stored.owned if stored.collective else stored).blocks
    assert all(block.offset is None for block in blocks)


def _at_two_stages(source):
    for zero in (1, 3):
        _experts_one_by_one(source, zero=zero)


def test_experts_are_joined_as_they_are_read_also_on_ranks(tmp_path):
    source = quantised.save(tmp_path / "base", "qwen3_moe", torch.bfloat16)
    assert "model.layers.0.mlp.experts.2.up_proj.weight" in load_file(source / "model.safetensors")
    _experts_one_by_one(source)
    run(2, _at_two_stages, source)
