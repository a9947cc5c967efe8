"""Packed rows on the GPU, against plain transformers on the CPU."""

import pytest
import torch
from torch.testing import assert_close

import outgrow as og
from outgrow.integrations import attention
from outgrow.integrations.causal_loss import CausalLoss
from tests.integrations.test_packing import INPUT_IDS, LABELS, build, plain_log_probs


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_a_step_on_shared_prefixes_builds_no_dense_mask(family, monkeypatch):
    monkeypatch.setattr(attention._MaskSource, "dense", None)
    plain, model = build(family), build(family)
    attention.use_tiled_attention(model)
    loss = CausalLoss(model)
    assert loss.obstacle_to_packing() is None
    model, optimizer = og.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), device="cuda", precision="fp32")
    optimizer.backward(loss.log_probs(INPUT_IDS, LABELS).sum())
    optimizer.step()
    plain_log_probs(plain).sum().backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    assert_close(og.state_dict(model), plain.state_dict(), rtol=1e-4, atol=1e-4, check_device=False)
