"""Small training runs, and what the checkpoint tests compare of them."""

import contextlib
import random
import re
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.testing import assert_close

import outgrow as og
from outgrow.formats import checkpoint_writer, files
from outgrow.planning import planner
from tests.ranks import run
from tests.support.slabs import forget_models
from tests.support.twins import adamw, data, ids


class Net(nn.Module):
    """Tied, frozen, transposed, 0-d and empty weights, buffers and extra state."""

    def __init__(self, dropout=0.0, width=24):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, width), nn.Linear(width, 50)
        self.up, self.down, self.frozen = nn.Linear(width, 64), nn.Linear(64, width), nn.Linear(width, width)
        self.head.weight = self.embed.weight
        self.frozen.requires_grad_(False)
        self.turned = nn.Parameter(torch.randn(width, width).T / 8)
        self.gain, self.nothing = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.zeros(0, 3))
        self.register_buffer("shift", torch.randn(width))
        self.drop, self.calls = nn.Dropout(dropout), 0

    def forward(self, tokens):
        self.calls += 1
        hidden = self.frozen(self.embed(tokens)) @ self.turned + self.shift
        return self.head(self.down(self.drop(self.up(hidden).tanh())) * self.gain)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def start(make_optimizer=adamw, seed=0, build=Net, prepare=True, **options):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    model = build()
    optimizer = make_optimizer([p for p in model.parameters() if p.requires_grad])
    return og.prepare(model, optimizer, **options) if prepare else (model, optimizer)


def train(model, optimizer, steps, rank=0, size=1, shuffle=False):
    """Twelve rows a step, divided among the ranks. With `shuffle`, all three global generators choose them."""
    losses = []
    for step in steps:
        seed = random.randrange(99) + np.random.randint(99) + int(torch.randint(99, ())) if shuffle else step
        tokens, target = ids(seed, 50, 12, 3).chunk(size)[rank], data(seed, 12, 3, 50).chunk(size)[rank]

        def closure(tokens=tokens, target=target):
            optimizer.zero_grad()
            loss = (model(tokens).float() - target).square().mean()
            optimizer.backward(loss) if hasattr(optimizer, "backward") else loss.backward()
            return loss.detach()

        if isinstance(getattr(optimizer, "inner", optimizer), torch.optim.LBFGS):
            losses.append(float(optimizer.step(closure)))
        else:
            losses.append(float(closure()))
            optimizer.step()
    return losses


def weights(model):
    return {name: value for name, value in og.state_dict(model).items() if isinstance(value, torch.Tensor)}


def assert_same(got, want):
    assert_close(got, want, rtol=0, atol=0)


def assert_names_all_bytes(message, folder):
    named = int(re.search(r"([\d,]+) bytes to", message)[1].replace(",", ""))
    written = sum(path.stat().st_size for path in folder.iterdir())
    assert written <= named < 3 * written


@contextlib.contextmanager
def small_pieces():
    """Even these models then have several slabs a tensor, pieces a slab and buffers a file."""
    with (
        mock.patch.object(planner, "SLAB_NUMEL", 512),
        mock.patch.object(checkpoint_writer, "MAX_PIECE_BYTES", 1500),
        mock.patch.object(files, "CHUNK_BYTES", 16384),
    ):
        yield


def _in_small_pieces(fn, args):
    try:
        with small_pieces():
            return fn(*args)
    finally:
        forget_models()


def on(world, fn, *args):
    return run(world, _in_small_pieces, fn, args)
