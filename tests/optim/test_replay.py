"""A step over many tensors runs no Python for each, whichever of them have gradients."""

import os
import sys

import pytest
import torch
from torch.testing import assert_close

import outgrow as og
from tests.kernels.paths import needs_core


def give_gradients(params, step):
    """To another two thirds at every step, as a router does."""
    generator = torch.Generator().manual_seed(step)
    for param in params:
        grad = torch.randn(param.shape, generator=generator).to(param.dtype)
        param.grad = grad if not step or torch.rand((), generator=generator) < 2 / 3 else None


@pytest.mark.parametrize("name", ["AdamW", "Adagrad", "SGD"])
def test_a_changing_set_of_gradients_gives_the_numbers_of_torch_optim(name):
    ours = [torch.randn(3 + at).to(torch.bfloat16 if at % 3 else torch.float32) for at in range(12)]
    theirs = [param.float().clone() for param in ours]
    options = {"lr": 0.01, "weight_decay": 0.1} | ({"momentum": 0.9, "dampening": 0.5} if name == "SGD" else {})
    optimizer, peer = (
        getattr(module, name)([{"params": params[:5]}, {"params": params[5:], "lr": 0.03}], **options)
        for module, params in ((og.optim, ours), (torch.optim, theirs))
    )
    for step in (1, 2, 2, 3, 0, 4, 4, 5):
        give_gradients(ours, step)
        for param, twin in zip(ours, theirs, strict=True):
            twin.grad = None if param.grad is None else param.grad.float()
        optimizer.step()
        peer.step()
    assert_close(ours, theirs, rtol=2**-8, atol=1e-6, check_dtype=False)
    for param, twin in zip(ours, theirs, strict=True):
        assert_close({key: optimizer.state[param][key] for key in peer.state[twin]}, peer.state[twin])


@needs_core
def test_a_changing_set_of_gradients_calls_no_function_of_ours_for_each_tensor():
    def calls(count):
        params = [torch.ones(4) for _ in range(count)]
        optimizer = og.optim.AdamW(params)
        give_gradients(params, 0)
        optimizer.step()
        give_gradients(params, 1)
        files = []
        sys.setprofile(lambda frame, event, _: files.append(frame.f_code.co_filename) if event == "call" else None)
        try:
            optimizer.step()
        finally:
            sys.setprofile(None)
        return sum(file.startswith(os.path.dirname(og.__file__)) for file in files)

    assert 0 < calls(200) <= calls(20)
