"""Frozen 16-bit weights under fp32 compute."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import outgrow as og
from outgrow.params import Encoded
from tests.ranks import run
from tests.support.twins import data, sgd

WIDTH = 256


def twins(dtype=torch.bfloat16, **options):
    """Only the last layer trains."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1)).to(dtype)
    model[:2].requires_grad_(False)
    plain = copy.deepcopy(model).float()
    model, optimizer = og.prepare(model, sgd(model[3].parameters()), **options)
    return (model, optimizer), (plain, sgd(plain[3].parameters()))


def train_alike(*pairs, steps=2):
    for model, optimizer in pairs:
        for step in range(steps):
            model(data(step, 4, 8).requires_grad_()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(og.state_dict(pairs[0][0]), dict(pairs[1][0].state_dict()), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_they_reach_the_disk_once_in_16_bits(monkeypatch, dtype):
    monkeypatch.setattr("outgrow.planning.planner.SLAB_NUMEL", WIDTH * WIDTH // 2)
    frozen_bytes = 2 * WIDTH * WIDTH
    with og.MemoryTracer() as loading:
        pairs = twins(dtype, host_cache=0, activations="keep")
        train_alike(*pairs, steps=1)
    with og.MemoryTracer() as training:
        train_alike(*pairs, steps=1)
    assert frozen_bytes <= loading.disk_written_bytes < 1.5 * frozen_bytes
    assert training.disk_written_bytes < frozen_bytes / 4 and training.disk_read_bytes >= frozen_bytes


def _edit_and_unfreeze(**options):
    pairs = (model, _), (plain, _) = twins(**options)
    view, twin = model[1].weight.detach()[3], copy.deepcopy(model[1].weight)
    model.load_state_dict(plain.state_dict())
    train_alike(*pairs)
    assert all(isinstance(weight.source, Encoded) for weight in (model[0].weight, model[1].weight, twin))
    before = plain[1].weight.clone()
    for each, optimizer in pairs:
        each[1].weight.add_(1e-4)  # which 16 bits cannot hold
        optimizer.add_param_group({"params": [each[0].weight.requires_grad_()]})
    assert view.clone().equal(plain[1].weight[3]) and twin.clone().equal(before)
    train_alike(*pairs)


def test_an_edit_or_an_optimizer_gets_all_32_bits():
    _edit_and_unfreeze(host_cache=0)


def _at_every_stage():
    for zero in range(4):
        _edit_and_unfreeze(zero=zero)


def test_the_same_on_ranks():
    run(2, _at_every_stage)
