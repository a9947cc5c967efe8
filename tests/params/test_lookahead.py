"""The micro-batches' turns at a block share the deferred updates of the next."""

import collections

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import outgrow as og
from outgrow.params import lookahead
from outgrow.planning import planner
from outgrow.step.slab_updates import SlabUpdate
from tests.support.twins import adamw, built, data

BLOCKS = 8
BATCHES = 4
WIDTH = 64


class Block(nn.Module):
    def __init__(self, on_call):
        super().__init__()
        self.on_call = on_call
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)))

    def forward(self, x):
        self.on_call()
        return x + self.layers(x)


def train(monkeypatch):
    """The weights, the last step's bytes written, and the bytes that updates touch in each turn of that step."""
    turns = []
    model = built(lambda: nn.Sequential(*(Block(lambda at=at: turns.append(at)) for at in range(BLOCKS))))
    model, optimizer = og.prepare(model, adamw(model.parameters()), host_cache="320KiB")
    touched = collections.Counter()
    run_update = SlabUpdate._run

    def counted(update):
        touched[len(turns) - 1] += update.extra_bytes
        run_update(update)

    with monkeypatch.context() as patch:
        patch.setattr(SlabUpdate, "_run", counted)
        for step in range(4):
            turns.clear()
            touched.clear()
            with og.MemoryTracer() as tracer:
                optimizer.accumulate(lambda x: model(x).square().mean(), data(step, BATCHES, 1, WIDTH))
                optimizer.step()
                optimizer.zero_grad()
    assert turns[: BLOCKS * BATCHES] == torch.arange(BLOCKS).repeat_interleave(BATCHES).tolist()
    return og.state_dict(model), tracer.disk_written_bytes, [touched[turn] for turn in range(BLOCKS * BATCHES)]


def test_the_updates_are_spread_and_nothing_else_changes(monkeypatch):
    monkeypatch.setattr(planner, "SLAB_NUMEL", 1024)
    weights, written, touched = train(monkeypatch)
    monkeypatch.setattr(lookahead, "_deferred_slabs", lambda weights, numel: ())
    unspread_weights, unspread_written, unspread = train(monkeypatch)
    block_bytes = 4 * WIDTH**2 * 12  # the gradient and two moments
    assert max(unspread[1:]) == block_bytes
    assert max(touched[1:]) == block_bytes / BATCHES  # no turn comes before the first
    assert sum(touched) == sum(unspread)
    assert written == pytest.approx(unspread_written, rel=0.03)
    assert_close(weights, unspread_weights, rtol=0, atol=0)
