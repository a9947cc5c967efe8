"""Checkpoints between world sizes, stages and tensor-parallel degrees."""

import errno
import functools
import json
import os
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import outgrow as og
from outgrow.errors import DiskError, InputError
from outgrow.formats import DamagedCheckpointError, checkpoint_reader, files, verify
from tests.checkpoint.runs import Net, assert_names_all_bytes, assert_same, on, start, train, weights
from tests.support.twins import adamw, sgd

STYLES = {"up": "column", "down": "row"}
OPTIMIZERS = {
    "sgd": sgd,
    "adamw": adamw,
    "8 bits": functools.partial(og.optim.AdamW, lr=0.01, state_bits=8),
    "rmsprop": functools.partial(torch.optim.RMSprop, lr=0.001, momentum=0.9, eps=1e-4),
}


def _start(optimizer, seed=0, tp=1, dropout=0.0, **options):
    mesh = og.Mesh({"dp": og.world_size() // tp, "tp": tp})
    options |= {"mesh": mesh, "tensor_parallel": STYLES} if tp > 1 else {}
    pair = start(OPTIMIZERS[optimizer], seed, functools.partial(Net, dropout), **options)
    return pair, {"rank": mesh.rank("dp"), "size": mesh.size("dp")}


def _resume_alike(path, optimizer, options):
    pair, share = _start(optimizer, dropout=0.3, **options)
    torch.manual_seed(share["rank"])
    train(*pair, range(2 if options.get("precision") == "fp16" else 1), shuffle=True, **share)
    saving = og.save(path, *pair, {"rank": og.rank(), "mine": torch.ones(og.rank() + 1)}, wait=False)
    want = train(*pair, range(2), shuffle=True, **share), weights(pair[0])
    saving.result()
    pair, _ = _start(optimizer, seed=1, dropout=0.3, **options)
    assert_same(og.load(path, *pair), {"rank": 0, "mine": torch.ones(1)})
    assert_same((train(*pair, range(2), shuffle=True, **share), weights(pair[0])), want)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        ("adamw", {"zero": 0, "precision": "bf16"}),
        ("8 bits", {"zero": 1, "precision": "bf16", "host_cache": 0}),
        ("rmsprop", {"zero": 2, "precision": "fp16"}),
        ("adamw", {"zero": 3, "host_cache": 0}),
        ("rmsprop", {"tp": 2}),
    ],
)
def test_resuming_a_background_save_on_two_ranks_is_bit_identical(ckpt, optimizer, options):
    on(2, _resume_alike, ckpt, optimizer, options)
    assert os.listdir(ckpt.parent) == ["ckpt"]


def _save(path, optimizer, options):
    pair, share = _start(optimizer, **options)
    train(*pair, range(2), **share)
    og.save(path, *pair)


def _go_on(path, optimizer, options):
    pair, share = _start(optimizer, seed=1, **options)
    og.load(path, *pair)
    train(*pair, range(2, 3), **share)
    return weights(pair[0])


@pytest.mark.parametrize(
    ("optimizer", "saved", "on_one", "on_two"),
    [
        ("sgd", {"zero": 3}, {"host_cache": 0}, {"tp": 2}),
        ("rmsprop", {"zero": 1, "tp": 2}, {"prepare": False}, {"zero": 2}),
    ],
)
def test_four_ranks_resume_on_one_two_and_three(ckpt, optimizer, saved, on_one, on_two):
    train(*(plain := start(OPTIMIZERS[optimizer], prepare=False)), range(3))
    on(4, _save, ckpt, optimizer, saved)
    results = [
        _go_on(ckpt, optimizer, on_one),
        *on(2, _go_on, ckpt, optimizer, on_two),
        *on(3, _go_on, ckpt, optimizer, {"zero": 3, "host_cache": 0 if optimizer == "sgd" else None}),
    ]
    for got in results:
        assert_close(got, weights(plain[0]), rtol=1e-4, atol=1e-5)


def _moments(path, optimizer, options):
    pair, _ = _start(optimizer, **options)
    og.load(path, *pair)
    state = pair[1].state_dict()["state"]
    return {(at, key): state[at][key].clone() for at in state for key in ("exp_avg", "exp_avg_sq")}


def test_8_bit_state_moves_between_layouts(ckpt):
    on(2, _save, ckpt, "8 bits", {"zero": 3})
    want = _moments(ckpt, "8 bits", {})
    assert_same(on(3, _moments, ckpt, "8 bits", {"zero": 1})[0], want)
    assert_same(on(2, _moments, ckpt, "adamw", {"tp": 2})[0], want)


def _bytes_read(path, zero):
    def fetch(self, piece, buffer, real=checkpoint_reader.PieceReader._fetch):
        read.append((piece, (data := real(self, piece, buffer)).nbytes))
        return data

    (pair, _), read = _start("adamw", zero=zero), []
    with mock.patch.object(checkpoint_reader.PieceReader, "_fetch", fetch):
        og.load(path, *pair)
    return sum(dict(read).values())  # weights that are not kept are read twice


@pytest.mark.parametrize("zero", [0, 1, 3])
def test_each_rank_writes_and_reads_its_share(ckpt, zero):
    on(2, _save, ckpt, "adamw", {"zero": zero})
    listed = json.loads((ckpt / "manifest.json").read_text())["files"]
    sizes = [sum(file["bytes"] for file in listed if f"rank{rank}" in file["name"]) for rank in range(2)]
    assert max(sizes) < 0.65 * sum(sizes)
    assert not zero or max(on(2, _bytes_read, ckpt, zero)) < 0.65 * sum(sizes)


def _distributed_by_hand(path):
    def built(seed):
        torch.manual_seed(seed)
        model = torch.nn.Linear(32, 32)
        model.weight = torch.nn.Parameter(og.distribute(model.weight.detach(), og.Layout(mesh, {0: "tp"})))
        return model, og.optim.AdamW(model.parameters(), state_bits=8)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(3, 32)).square().sum().backward()
        optimizer.step()
        return og.state_dict(model)

    mesh = og.Mesh({"tp": 2})
    step(*(first := built(0)))
    og.save(path, *first)
    og.load(path, *(second := built(1)))
    assert_same(step(*second), step(*first))


def test_an_unprepared_model_of_distributed_tensors_resumes(ckpt):
    on(2, _distributed_by_hand, ckpt)


def _refuse(path, kind, message):
    pair, _ = _start("adamw", seed=1, zero=3)
    before = weights(pair[0])
    with pytest.raises(kind, match=message):
        og.load(path, *pair)
    assert_same(weights(pair[0]), before)
    assert not pair[1].state


def test_damage_that_one_rank_finds_is_refused_on_all(ckpt):
    on(2, _save, ckpt, "adamw", {"zero": 3})
    (file,) = ckpt.glob("*rank1.safetensors")
    spoilt = bytearray(file.read_bytes())
    spoilt[len(spoilt) // 2] ^= 1
    file.write_bytes(spoilt)
    on(2, _refuse, ckpt, DamagedCheckpointError, file.name)


def _fail_on_one(path, rank, method, wait):
    pair, share = _start("adamw", zero=3)
    train(*pair, range(1), **share)
    full = mock.patch.object(files.PagedFile, method, side_effect=OSError(errno.ENOSPC, "No space left on device"))
    if og.rank() == rank:
        full.start()
    try:
        with pytest.raises(DiskError, match=rf"[\d,]+ bytes to {path}: No space") as caught:
            saving = og.save(path, *pair, wait=wait)
            saving.result()
    finally:
        mock.patch.stopall()
    train(*pair, range(1), **share)
    return str(caught.value)


@pytest.mark.parametrize(("rank", "method", "wait"), [(1, "write", True), (0, "seal", False), (1, "seal", False)])
def test_a_full_disk_on_one_rank_fails_all_and_leaves_the_last_checkpoint(ckpt, rank, method, wait):
    on(2, _save, ckpt, "adamw", {})
    before = sorted(os.listdir(ckpt))
    for message in on(2, _fail_on_one, ckpt, rank, method, wait):
        assert_names_all_bytes(message, ckpt)
    assert sorted(os.listdir(ckpt)) == before
    verify(ckpt)


def _save_apart(folder):
    with pytest.raises(InputError, match="file system that all of them share"):
        og.save(folder / str(og.rank()) / "ckpt", *_start("adamw")[0])


def test_ranks_that_see_different_folders_are_told(tmp_path):
    on(2, _save_apart, tmp_path)
    assert not list(tmp_path.glob("*/*"))


def _adapted():
    import peft  # slow, and most ranks need none of it

    model = Net(width=160)
    config = peft.LoraConfig(r=128, target_modules=["frozen"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def _export_adapter(folder):
    model, optimizer = start(sgd, build=_adapted, zero=3)
    assert all(p.source.collective for p in model.parameters() if p.requires_grad)
    train(model, optimizer, range(2), og.rank(), 2)
    og.export(model, folder)


def test_adapters_trained_at_stage_3_are_exported_whole(tmp_path):
    on(2, _export_adapter, tmp_path)
    train(*(plain := start(sgd, build=_adapted, prepare=False)), range(2))
    want = {name.replace(".default", ""): value for name, value in weights(plain[0]).items() if "lora_" in name}
    assert_close(load_file(tmp_path / "adapter_model.safetensors"), want)
