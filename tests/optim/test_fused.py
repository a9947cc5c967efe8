"""The GPU's update, on the CPU builds of the same fused kernels."""

import pytest
import torch
from torch.testing import assert_close

from outgrow.optim import fused, pieces


@pytest.mark.parametrize(
    ("dtype", "low"),
    [
        (torch.float32, None),
        (torch.bfloat16, torch.int16),
        (torch.bfloat16, torch.float32),
        (torch.float16, torch.float32),
    ],
)
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (torch.optim.SGD, {}),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "maximize": True}),
        (torch.optim.AdamW, {"maximize": True}),
        (torch.optim.Adam, {"amsgrad": True, "betas": (0.5, 0.6)}),
    ],
)
def test_fused_updates_match_torch_and_leave_gradients_alone(monkeypatch, kind, settings, dtype, low):
    monkeypatch.setattr(fused, "_BATCH_NUMEL", 16)
    monkeypatch.setattr(fused.general, "update", lambda others, _: others and pytest.fail("a piece was not fused"))
    torch.manual_seed(0)
    wanted = [torch.randn(()), torch.randn(7, 5).T, torch.randn(3), torch.randn(0)]
    optimizer = kind(wanted, lr=0.1, weight_decay=0.5, **settings)
    algorithm = pieces.algorithm_for(optimizer)
    snapshot = algorithm.settings(optimizer.param_groups[0])
    ours = []
    for want in wanted:
        param, master = torch.empty_like(want, dtype=dtype), low and torch.empty_like(want, dtype=low)
        pieces.split_master(want, param, master)
        state = {name: torch.zeros_like(want) for name in algorithm.state_specs(snapshot, 1)}
        ours.append(pieces.Piece(param, want, master, state, 0, snapshot))
    for step in (1, 2, 3):
        grads = [torch.randn_like(want) for want in wanted]
        for want, grad in zip(wanted, grads, strict=True):
            want.grad = grad / 4
        optimizer.step()
        fused.update([piece._replace(grad=g, step=step) for piece, g in zip(ours, grads, strict=True)], 0.25)
        assert all(grad.equal(4 * want.grad) for want, grad in zip(wanted, grads, strict=True))
    for piece, want in zip(ours, wanted, strict=True):
        pieces.join_master(piece.param, piece.master, got := torch.empty(want.shape))
        assert_close(got, want)
        assert piece.param.equal(got.to(dtype))
