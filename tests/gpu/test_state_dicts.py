"""An optimizer's state dict, where the state is several times what the GPU holds."""

import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import outgrow as og
from tests.gpu.small import BELOW, on_gpu
from tests.support.twins import built, data

pytestmark = pytest.mark.usefixtures("gpu")


def started(bits, **options):
    model = built(lambda: nn.Sequential(*(nn.Linear(48, 48, bias=False) for _ in range(6))))
    return og.prepare(model, og.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4, state_bits=bits), **options)


def train(model, optimizer, step):
    optimizer.backward(model(data(step, 4, 48)).square().mean())
    optimizer.step()
    optimizer.zero_grad()


def pickled(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize(
    ("bits", "precision", "below"), [(8, "fp32", "host"), (8, "bf16", "disk"), (32, "fp32", "host")]
)
def test_it_is_saved_and_loaded_within_the_budget(bits, precision, below):
    with on_gpu(64) as (_, card):
        model, optimizer = started(bits, precision=precision, **card, **BELOW[below])
        train(model, optimizer, 0)
        weights = pickled(model.state_dict())
        saved = pickled(optimizer.state_dict())
        train(model, optimizer, 1)
        unbroken = og.state_dict(model)

        model.load_state_dict(weights)
        optimizer.load_state_dict(saved)
        assert_close(pickled(optimizer.state_dict())["state"], saved["state"], rtol=0, atol=0)
        train(model, optimizer, 1)
        assert_close(og.state_dict(model), unbroken, rtol=0, atol=1e-6)

    if precision == "fp32":
        plain = built(lambda: nn.Sequential(*(nn.Linear(48, 48, bias=False) for _ in range(6))))
        adamw = torch.optim.AdamW(plain.parameters())
        plain(data(0, 4, 48)).square().mean().backward()
        adamw.step()
        for at, state in adamw.state_dict()["state"].items():
            largest = float(state["exp_avg"].abs().max())
            assert_close(saved["state"][at]["exp_avg"], state["exp_avg"], rtol=0.13, atol=1e-4 * largest)
