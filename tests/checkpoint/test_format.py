"""Formats 1 and 2 open for ever, and are what docs/checkpoints.md says."""

import json

import pytest
import torch
import xxhash
from safetensors.torch import load_file
from torch.testing import assert_close

import outgrow as og
from tests.checkpoint import first_release, format_1, format_2
from tests.checkpoint.runs import assert_same, start, weights


def test_the_committed_checkpoint_of_format_1_opens():
    model, optimizer = og.prepare(*format_1.built(), precision="fp16")
    extra = og.load(format_1.FOLDER, model, optimizer)
    assert_same(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(5)))
    assert_same(extra.pop("tensor"), torch.arange(3))
    assert extra == format_1.EXTRA
    want = {name: format_1.value_of(p) for name, p in model.named_parameters(remove_duplicate=False)}
    want |= {name: value.half().float() for name, value in want.items() if "frozen" in name}
    assert_same(og.state_dict(model), want | {"count": torch.tensor(7)})
    saved = optimizer.state_dict()
    assert saved["loss_scale"] == [8, 1, 0]
    assert [(group["lr"], group["betas"]) for group in saved["param_groups"]] == [(0, (0.5, 0.75)), (0.25, (0.5, 0.75))]
    for at, parameter in enumerate((*model.wide.parameters(), *model.narrow.parameters())):
        gradient = format_1.gradient_of(parameter)
        want = {"step": torch.tensor(1.0), "exp_avg": gradient / 2, "exp_avg_sq": gradient.square() / 4}
        assert_same({key: value.clone() for key, value in saved["state"][at].items()}, want)


def test_a_new_checkpoint_can_be_read_from_the_specification_alone(ckpt):
    og.save(ckpt, *(pair := start(host_cache=0)))
    text = (ckpt / "manifest.json").read_bytes()
    manifest = json.loads(text)
    assert manifest["format"] == 1 and manifest["checksum"] == xxhash.xxh3_128_hexdigest(text.partition(b"\n")[2])
    files = [load_file(ckpt / file["name"]) for file in manifest["files"]]
    for key, want in weights(pair[0]).items():
        name = manifest["state"]["model"][key]["$tensor"]
        got = torch.empty(manifest["tensors"][name]["shape"])
        for file, start_at, shape, checksum in manifest["tensors"][name]["pieces"]:
            piece = files[file][f"{name}@{','.join(map(str, start_at))}"]
            assert xxhash.xxh3_128_hexdigest(piece.numpy().tobytes()) == checksum
            got[tuple(slice(at, at + n) for at, n in zip(start_at, shape, strict=True))] = piece
        assert_same(got, want)


@pytest.mark.parametrize("kind", ["full", "lora", "8-bit"])
def test_a_checkpoint_of_the_first_release_resumes_the_unbroken_run(kind):
    unbroken = first_release.built(kind)  # plain PyTorch, but for the 8-bit optimizer
    first_release.train(*unbroken, range(4))
    model, optimizer = og.prepare(*first_release.built(kind, phase=9), precision="fp32", host_cache=0)
    assert og.load(first_release.FOLDER / kind, model, optimizer) == {"step": 2}
    first_release.train(model, optimizer, range(2, 4))
    assert_close(weights(model), weights(unbroken[0]))


def test_the_committed_checkpoint_of_format_2_resumes_on_its_base():
    manifest = json.loads((format_2.FOLDER / "lora/manifest.json").read_bytes())
    assert manifest["format"] == 2 and all("lora_" in key for key in manifest["state"]["model"])
    unbroken = first_release.built("lora")
    first_release.train(*unbroken, range(4))
    model, optimizer = format_2.prepared(format_2.FOLDER, phase=9)
    assert og.load(format_2.FOLDER / "lora", model, optimizer) == {"step": 2}
    first_release.train(model, optimizer, range(2, 4))
    assert_close(weights(model), weights(unbroken[0]))
