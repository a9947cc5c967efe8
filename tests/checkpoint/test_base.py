"""Checkpoints that name their base, and those of quantised models."""

import json
import shutil

import pytest
import transformers
import xxhash
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import outgrow as og
from outgrow.engine.base import is_compact
from outgrow.errors import InputError
from outgrow.formats import DamagedCheckpointError, manifest
from tests.ranks import run
from tests.support import quantised
from tests.support.quantised import empty, train, with_lora

UP = "base_model.model.model.layers.0.mlp.up_proj.weight"
EMBEDDING = "base_model.model.model.embed_tokens.weight"


@pytest.fixture
def base(tmp_path):
    return quantised.save(tmp_path / "base")


def start(base, **options):
    model = with_lora(empty(transformers.AutoConfig.from_pretrained(base)))
    optimizer = og.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    return og.prepare(model, optimizer, **({"weights": base, "weights_in_place": True} | options))


def saved(base, folder, standalone=False, **options):
    """Trains and saves. Returns the weights at that point, and the losses that follow."""
    model, optimizer = start(base, **options)
    train(model, optimizer)
    og.save(folder, model, optimizer, standalone=standalone)
    return og.state_dict(model), train(model, optimizer)


def document(folder):
    return json.loads((folder / "manifest.json").read_bytes())


def alter(base):
    tensors = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
    tensors["model.layers.0.mlp.up_proj.weight"][-1, -1] += 1
    save_file(tensors, base / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("standalone", [False, True])
@pytest.mark.parametrize("options", [{}, {"host_cache": 0, "precision": "bf16"}, {"quantize": "nf4"}], ids=str)
def test_a_run_resumes_exactly_and_its_frozen_weights_stay_compact(base, tmp_path, options, standalone):
    _, losses = saved(base, tmp_path / "saved", standalone, **options)
    found = document(tmp_path / "saved")
    assert found["format"] == (1 if standalone else 2)
    assert all("lora_" in key for key in found["state"]["model"]) != standalone
    model, optimizer = start(base, **options)
    og.load(tmp_path / "saved", model, optimizer)
    assert is_compact(model.get_parameter(UP)) == bool(options)
    assert train(model, optimizer) == losses


def test_the_base_is_named_as_the_manual_says(base, tmp_path):
    saved(base, tmp_path / "saved", quantize="nf4")
    named = document(tmp_path / "saved")["base"]
    contents = (base / "model.safetensors").read_bytes()
    file = {"name": "model.safetensors", "bytes": len(contents), "checksum": xxhash.xxh3_128_hexdigest(contents)}
    assert (named["path"], named["files"]) == (str(base), [file])
    assert {UP, EMBEDDING} <= set(named["keys"]) and UP in named["nf4"] and EMBEDDING not in named["nf4"]


def test_it_loads_into_a_model_that_was_made_otherwise(base, tmp_path):
    want, _ = saved(base, tmp_path / "saved", quantize="nf4")
    plain = with_lora(transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(base)))
    unquantised, _ = start(base, host_cache=0)
    for model in (plain, unquantised):
        og.load(tmp_path / "saved", model)
    from_checkpoint, _ = start(base, weights=tmp_path / "saved")
    assert is_compact(from_checkpoint.get_parameter(UP))
    for model in (plain, unquantised, from_checkpoint):
        assert_close(og.state_dict(model), want, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"host_cache": 0}, {"quantize": "nf4"}], ids=str)
def test_an_edited_weight_is_saved_and_a_later_edit_is_undone(base, tmp_path, options):
    model, optimizer = start(base, **options)
    model.get_parameter(UP).data[-1].add_(1)
    og.save(tmp_path / "saved", model, optimizer, standalone=False)
    want = og.state_dict(model)
    assert [key for key in document(tmp_path / "saved")["state"]["model"] if "lora_" not in key] == [UP]
    model, optimizer = start(base, **options)
    model.get_parameter(EMBEDDING).data[-1].add_(1)
    og.load(tmp_path / "saved", model, optimizer)
    assert_close(og.state_dict(model), want, rtol=0, atol=0)


def test_a_base_may_move_but_not_change(base, tmp_path):
    _, losses = saved(base, tmp_path / "saved")
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"there is no file .*base/model\.safetensors.*moved to"):
        og.load(tmp_path / "saved", *start(moved, weights_in_place=False))
    pair = start(moved)
    og.load(tmp_path / "saved", *pair)
    assert train(*pair) == losses

    alter(moved.rename(base))
    model, optimizer = start(base)
    before = og.state_dict(model)
    with pytest.raises(InputError, match=r"model\.safetensors has other contents.*Put that model back") as caught:
        og.load(tmp_path / "saved", model, optimizer)
    assert not isinstance(caught.value, DamagedCheckpointError)
    assert_close(og.state_dict(model), before, rtol=0, atol=0)


def test_it_stands_alone_if_the_base_has_been_deleted_meanwhile(base, tmp_path):
    model, optimizer = start(base, host_cache=0)
    plain = with_lora(transformers.AutoModelForCausalLM.from_config(model.config))
    want = og.state_dict(model)
    shutil.rmtree(base)
    og.save(tmp_path / "saved", model, optimizer, standalone=False)
    og.load(tmp_path / "saved", plain)
    assert_close(og.state_dict(plain), want, rtol=0, atol=0)


def test_it_needs_weights_that_are_read_in_place(base, tmp_path):
    with pytest.raises(InputError, match="weights_in_place=True"):
        og.save(tmp_path / "saved", *start(base, weights_in_place=False), standalone=False)


@pytest.mark.parametrize("change", [{"files": []}, {"keys": [1]}, {"files": [{"name": "x", "bytes": 1}]}])
def test_a_malformed_base_is_damage(base, tmp_path, change):
    pair = start(base)
    og.save(tmp_path / "saved", *pair, standalone=False)
    found = {key: document(tmp_path / "saved")[key] for key in ("files", "state", "tensors", "base")}
    found["base"] |= change
    (tmp_path / "saved/manifest.json").write_bytes(manifest.dump(found))
    with pytest.raises(DamagedCheckpointError, match="base is malformed"):
        og.load(tmp_path / "saved", *pair)


def _across_stages(base, folder):
    for standalone in (False, True):
        want, losses = saved(base, folder / f"{standalone}", standalone, zero=3, quantize="nf4")
        for zero in (1, 3):
            model, optimizer = start(base, zero=zero, quantize="nf4")
            og.load(folder / f"{standalone}", model, optimizer)
            assert is_compact(model.get_parameter(UP))
            assert_close(train(model, optimizer), losses)
    return want


def test_ranks_save_it_and_one_process_loads_it(base, tmp_path):
    want = run(2, _across_stages, base, tmp_path)[0]
    for name in ("False", "True"):
        model, _ = start(base)
        og.load(tmp_path / name, model)
        assert_close(og.state_dict(model), want, rtol=0, atol=0)
