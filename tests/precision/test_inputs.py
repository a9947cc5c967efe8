"""An input loses precision only where autocast would round it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import outgrow as og
from tests.support.twins import Twins, data, ids, sgd


class Uses(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.layer, self.use = nn.Linear(8, 8), use

    def forward(self, *inputs):
        return self.use(self.layer, *inputs)


WIDE = torch.tensor([998.0, 2027.0, 1e-9, 70001.0])
KEEPS_BITS = {
    "timestep": lambda layer, x, t: layer(x + (t[:, None] * torch.logspace(0, -3, 8)).sin()),
    "label": lambda layer, x, y: F.mse_loss(layer(x)[:, 0], y, reduction="none"),
    "comparison": lambda layer, x, t: layer(x) * (t % 2 == 1)[:, None],
    "residual": lambda layer, x, t: (t[:, None] + layer(x)) - t[:, None],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("precision", "half"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@pytest.mark.parametrize("use", KEEPS_BITS)
def test_the_result_is_autocasts(use, precision, half, dtype):
    twins = Twins(lambda: Uses(KEEPS_BITS[use]), precision=precision)
    wide = WIDE if use == "timestep" else WIDE.to(dtype)
    with torch.autocast("cpu", half):
        want = twins.plain(data(0, 4, 8), wide)
    assert_close(twins.model(data(0, 4, 8), wide), want.float(), rtol=1e-4, atol=0.01)


def _assign(layer, x):
    h = layer(x).clone()
    h[ids(0, 4, 1)] = x[:1]
    return h


def _without_autocast(layer, x):
    h = layer(x)
    with torch.autocast("cpu", enabled=False):
        return h @ x.T @ x / 8


def _mix(layer, x):
    return torch.zeros_like(x).index_add_(0, ids(0, 4, 4), layer(x))


# Under autocast each of these raises. They work where the input has the dtype of the weights.
NEEDS_ONE_DTYPE = {
    "in place": _mix,
    "out of place": lambda layer, x: x.masked_scatter(x > 0, layer(x)),
    "assignment": _assign,
    "without autocast": _without_autocast,
    "float64": lambda layer, x: layer(x.double() if layer.weight.dtype != torch.float32 else x),
    "reentrant checkpoint": lambda layer, x: checkpoint(_mix, layer, x, use_reentrant=True),
}


@pytest.mark.parametrize("activations", ["keep", "recompute"])
@pytest.mark.parametrize("use", NEEDS_ONE_DTYPE)
def test_a_model_that_counts_on_16_bit_inputs_still_trains(use, activations):
    def build():
        return nn.Sequential(Uses(NEEDS_ONE_DTYPE[use]), nn.Linear(8, 2))

    twins = Twins(build, precision="bf16", activations=activations)
    twins.tolerance = {"rtol": 0.03, "atol": 0.02}
    twins.train(lambda model, step: model(data(step, 4, 8).requires_grad_()).square().mean(), steps=1)


def test_a_models_own_error_is_raised_as_it_is():
    model = Uses(lambda layer, x: layer(x) + x[:, :3])
    model, _ = og.prepare(model, sgd(model.parameters()), precision="bf16")
    with pytest.raises(RuntimeError, match="must match the size"):
        model(data(0, 4, 8))
    assert not torch.overrides.has_torch_function((data(0, 1),))
