"""Saving, loading and exporting keep the budget, as the system measures it."""

import ctypes
import mmap

import torch
from torch import nn

import outgrow as og
from outgrow import system
from outgrow.formats.checkpoint_reader import Checkpoint
from outgrow.formats.export import checkpoint_folder

ROOM_BYTES = 176 << 20


def _round_trip(folder):
    def step():
        optimizer.backward(model(torch.tensor([[1, 19_999]])).square().sum())
        optimizer.step()
        optimizer.zero_grad()

    torch.optim.SGD([torch.zeros(1)])  # imports much
    budget = system.resident_bytes() + ROOM_BYTES
    model = nn.Embedding(20_000, 1024)
    model, optimizer = og.prepare(model, torch.optim.AdamW(model.parameters()), memory=budget, disk=folder)
    step()
    saving = og.save(folder / "ckpt", model, optimizer, wait=False)
    step()
    saving.result()
    want = model(torch.tensor([19_999]))
    og.load(folder / "ckpt", model, optimizer)
    step()
    with Checkpoint(folder / "ckpt") as checkpoint:
        checkpoint_folder(checkpoint, torch.bfloat16).write(folder / "model")
    assert model(torch.tensor([19_999])).equal(want)
    return system.peak_resident_bytes(), budget


def cached_bytes(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as pages:
        flags = (ctypes.c_ubyte * -(-len(pages) // mmap.PAGESIZE))()
        assert not ctypes.CDLL(None).mincore(ctypes.byref(ctypes.c_char.from_buffer(pages)), len(pages), flags)
    return sum(flag & 1 for flag in flags) * mmap.PAGESIZE


def test_a_state_larger_than_the_room_streams_past_memory_and_the_page_cache(tmp_path):
    ((peak, budget),) = og.spawn(_round_trip, 1, tmp_path)
    assert peak <= budget
    files = list(tmp_path.glob("*/*.safetensors"))
    assert max(file.stat().st_size for file in files) > 1.3 * ROOM_BYTES
    assert system.is_ram_backed(tmp_path) or sum(map(cached_bytes, files)) < 4 << 20
    for file in files:
        file.unlink()
