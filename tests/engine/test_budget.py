"""The ceiling as the kernel measures it. Each job has a fresh process, because a process's peak never comes down."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import outgrow as og
from outgrow import system
from outgrow.errors import BudgetError
from outgrow.memory import MIB
from tests.support.twins import built, data, ids


def _fresh(job, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, *args).result()


def _ceiling(room_mib):
    torch.optim.SGD([torch.zeros(1)])  # imports much of PyTorch
    return system.resident_bytes() + room_mib * MIB


class Huge(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.embed, self.mix = nn.Embedding(rows, 128), nn.Linear(128, 128)

    def forward(self, tokens):
        return self.mix(self.embed(tokens)) / 16


def _train_huge(model, optimizer, rows, cross_entropy):
    losses = []
    for _ in range(2):
        loss = cross_entropy(model(ids(0, rows, 8)), model.embed.weight, ids(1, rows, 8))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def _huge_job(folder, rows, memory):
    with og.empty():
        model = Huge(rows)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    model, optimizer = og.prepare(model, optimizer, memory=memory, weights=folder / "in.safetensors", disk=folder)
    losses = _train_huge(model, optimizer, rows, og.linear_cross_entropy)
    og.export(model, folder / "out.safetensors")
    with pytest.raises(BudgetError, match="names="):
        og.state_dict(model)
    return losses, system.peak_resident_bytes()


def test_an_embedding_larger_than_the_budget_loads_trains_and_exports(tmp_path):
    memory = _fresh(_ceiling, 140)
    rows = memory // 512 + 1000
    plain = built(lambda: Huge(rows))
    safetensors.torch.save_file(plain.state_dict(), tmp_path / "in.safetensors")
    losses, peak = _fresh(_huge_job, tmp_path, rows, memory)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.5)
    want = _train_huge(plain, optimizer, rows, lambda h, w, labels: F.cross_entropy(h @ w.T, labels))
    assert peak <= memory < plain.embed.weight.nbytes
    assert losses == pytest.approx(want, rel=1e-4)
    assert safetensors.torch.load_file(tmp_path / "out.safetensors")["embed.weight"].allclose(
        plain.embed.weight, atol=1e-5
    )
    for file in tmp_path.glob("*.safetensors"):
        file.unlink()


def _deep():
    return nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.LayerNorm(32)) for _ in range(24)))


def _train_deep(model, optimizer):
    losses = []
    for rows in (2_000, 2_000, 20_000, 20_000, 26_000, 40_000):
        (loss := (model(data(0, rows, 32)) - 1).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def _deep_job(folder):
    memory, model = _ceiling(200), built(_deep)
    model, optimizer = og.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01), memory=memory, disk=folder)
    losses, peak = _train_deep(model, optimizer), system.peak_resident_bytes()
    with pytest.raises(BudgetError, match=r"Raise it to at least \d"):
        model(data(0, 700_000, 32))
    return losses, peak, memory


def test_activations_spill_as_batches_grow_and_an_impossible_one_is_named(tmp_path):
    losses, peak, memory = _fresh(_deep_job, tmp_path)
    plain = built(_deep)
    assert peak <= memory  # the last batch saves 350 MiB
    assert losses == pytest.approx(_train_deep(plain, torch.optim.SGD(plain.parameters(), lr=0.01)), rel=1e-4)


def _mapped_job(folder):
    with og.empty():
        model = Huge(400_000)
    memory = _ceiling(150)
    model.load_state_dict(safetensors.torch.load_file(folder / "in.safetensors"), assign=True)
    model, _ = og.prepare(model, None, memory=memory, disk=folder)
    with torch.no_grad():
        out, peak = model(ids(0, 400_000, 8)), system.peak_resident_bytes()
        with pytest.raises(BudgetError, match="abs"):
            model.embed.weight.abs()
        torch.ones(memory // 4)
        with pytest.raises(BudgetError, match="has just run"):
            model(ids(0, 400_000, 8))
    return out.tolist(), peak <= memory


@pytest.mark.skipif(not system.LINUX, reason="only Linux can drop a mapped file's pages")
def test_weights_in_a_mapped_file_fit_and_a_broken_ceiling_is_reported(tmp_path):
    plain = built(lambda: Huge(400_000))
    safetensors.torch.save_file(plain.state_dict(), tmp_path / "in.safetensors")
    out, held = _fresh(_mapped_job, tmp_path)
    (tmp_path / "in.safetensors").unlink()
    assert held and torch.tensor(out).allclose(plain(ids(0, 400_000, 8)), atol=1e-6)
