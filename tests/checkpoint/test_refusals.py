"""What is damaged or does not match is refused by name, before anything changes."""

import copy
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import outgrow as og
from outgrow.errors import InputError
from outgrow.formats import DamagedCheckpointError, checkpoint_writer, manifest, read_extra, verify
from tests.checkpoint import format_1
from tests.checkpoint.runs import Net, assert_same, start, train, weights
from tests.support.twins import sgd


def everything(model, optimizer):
    state = copy.deepcopy(optimizer.state_dict()["state"])
    return weights(model), state, model.calls, optimizer.param_groups[0]["lr"], torch.get_rng_state()


def refused(ckpt, pair, kind, message):
    before = everything(*pair)
    with pytest.raises(kind, match=message) as caught:
        og.load(ckpt, *pair)
    assert type(caught.value) is kind
    assert_same(everything(*pair), before)


@pytest.fixture
def saved(ckpt):
    train(*(pair := start()), range(1))
    pair[1].param_groups[0]["lr"] = 0.5
    og.save(ckpt, *pair, {"tensor": torch.ones(3)})
    return ckpt


@pytest.mark.parametrize("steps", [0, 1])
def test_any_altered_or_cut_file_is_named(saved, steps):
    train(*(pair := start(seed=1)), range(steps))
    for file in saved.iterdir():
        whole = file.read_bytes()
        flips = [whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in range(0, len(whole), len(whole) // 5)]
        for spoilt in (*flips, whole[:-1] + b"?", whole[:-1], whole + b"\0", b"", None):
            file.unlink() if spoilt is None else file.write_bytes(spoilt)
            refused(saved, pair, DamagedCheckpointError, file.name)
        file.write_bytes(whole)
    verify(saved)


def rewrite(folder, change):
    """Edits the manifest, and gives it the right checksum."""
    document = json.loads((folder / "manifest.json").read_bytes())
    change(document)
    (folder / "manifest.json").write_bytes(manifest.dump({k: document[k] for k in ("files", "state", "tensors")}))


def test_a_newer_format_is_not_taken_for_damage(saved):
    document = json.loads((saved / "manifest.json").read_bytes())
    (saved / "manifest.json").write_text(json.dumps(document | {"format": 3}, indent=2))
    refused(saved, start(), InputError, r"manifest\.json has format 3.*Upgrade")


def test_a_manifest_cannot_lead_out_of_its_folder(saved):
    pair, name = start(), json.loads((saved / "manifest.json").read_bytes())["files"][0]["name"]
    outside = Path(shutil.move(saved / name, saved.parent))
    (saved / name).symlink_to(outside)
    refused(saved, pair, DamagedCheckpointError, "it is a link")
    (saved / name).unlink()
    os.mkfifo(saved / name)
    refused(saved, pair, DamagedCheckpointError, "not a regular file")
    for path in (f"../{name}", str(outside), f"..\\{name}"):
        rewrite(saved, lambda document, path=path: document["files"][0].update(name=path))
        refused(saved, pair, DamagedCheckpointError, "outside the folder")


def test_a_manifest_cannot_ask_for_more_memory_than_its_files_hold(saved):
    pair = start()
    rewrite(saved, lambda document: document["tensors"]["extra/tensor"].update(shape=[1 << 40]))
    refused(saved, pair, DamagedCheckpointError, "do not cover it")
    rewrite(saved, lambda document: document["tensors"]["extra/tensor"].update(shape=[0, 1 << 55, 1 << 55], pieces=[]))
    refused(saved, pair, DamagedCheckpointError, "malformed")
    os.truncate(saved / "manifest.json", 1 << 40)
    refused(saved, pair, DamagedCheckpointError, "longer than the limit")


def test_bytes_that_are_named_often_are_held_once(saved):
    rewrite(saved, lambda document: document["state"].update(extra=[{"$bytes": "model/up.weight"}] * 99))
    assert len(set(map(id, read_extra(saved)))) == 1


def test_a_generator_of_another_pytorch_costs_only_a_warning(ckpt, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(torch, "get_rng_state", lambda: torch.ones(7, dtype=torch.uint8))
        og.save(ckpt, first := nn.Linear(2, 2), None)
    og.load(ckpt, second := nn.Linear(2, 2), None)
    assert second.weight.equal(first.weight) and "dropout will differ" in caplog.text


def test_what_could_not_be_loaded_is_not_saved(saved, monkeypatch):
    monkeypatch.setattr(checkpoint_writer, "MAX_HEADER_BYTES", 1000)
    with pytest.raises(InputError, match="more than one file can list"):
        og.save(saved, *start())
    assert read_extra(saved)["tensor"].sum() == 3 and len(os.listdir(saved)) == 3


def changed(change):
    def build():
        change(model := Net())
        return model

    return {"build": build}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"build": lambda: Net(width=16)}, r"turned \(saved float32 \[24, 24\], expected float32 \[16, 16\]\)"),
        (changed(lambda model: model.add_module("more", nn.Linear(1, 1))), "lacks more.weight, more.bias"),
        (changed(lambda model: delattr(model, "gain")), "also has gain"),
        (changed(lambda model: setattr(model, "shift", model.shift.long())), "shift .*expected int64"),
        (changed(lambda model: setattr(model.frozen, "bias", model.down.bias)), "ties frozen.bias to down.bias"),
        (changed(lambda model: model.frozen.requires_grad_()), "group 0 lacks frozen.bias, frozen.weight"),
        ({"make_optimizer": sgd}, "state of AdamW, not of SGD"),
        ({"make_optimizer": lambda ps: torch.optim.AdamW([{"params": ps[:2]}, {"params": ps[2:]}])}, "1 parameter g"),
    ],
)
def test_a_mismatch_names_the_tensors(saved, options, message):
    refused(saved, start(seed=1, **options), InputError, message)


def test_what_is_no_checkpoint_is_told_from_damage(tmp_path):
    refused(tmp_path / "typo", pair := start(), InputError, "does not exist")
    og.export(nn.Linear(1, 1), tmp_path)
    refused(tmp_path, pair, InputError, "is not a checkpoint")


def places(node, path=()):
    yield path
    for key, item in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield from places(item, (*path, key))


DOCUMENT = json.loads((format_1.FOLDER / "manifest.json").read_bytes())
PLACES = [path for path in places(DOCUMENT) if path[1:]]
TAGS = ["$tensor", "$tuple", "$dict", "$bytes", "$sparse", "$quantized", "$float", "shape"]
LEAVES = st.none() | st.booleans() | st.sampled_from([-1, 0, 1, 7, 2**40, 2**70, 0.5, "", "F64", *DOCUMENT["tensors"]])
JSON = st.recursive(LEAVES, lambda v: st.lists(v, max_size=3) | st.dictionaries(st.sampled_from(TAGS), v, max_size=1))


@pytest.fixture(scope="module")
def copy_of_format_1(tmp_path_factory):
    return Path(shutil.copytree(format_1.FOLDER, tmp_path_factory.mktemp("format") / "ckpt"))


@given(st.sampled_from(PLACES), JSON)
@example(("state", "random"), [])
def test_any_manifest_loads_or_is_refused_before_a_change(copy_of_format_1, path, value):
    def change(document):
        document.update(copy.deepcopy(DOCUMENT))
        for key in path[:-1]:
            document = document[key]
        document[path[-1]] = value

    rewrite(copy_of_format_1, change)
    model, optimizer = format_1.built()
    before = copy.deepcopy(dict(model.named_parameters()))
    try:
        og.load(copy_of_format_1, model, optimizer)
    except InputError:
        assert_same(dict(model.named_parameters()), before)
