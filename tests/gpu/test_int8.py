"""Products in 8 bits on the GPU, against plain PyTorch on the rounded weights."""

import pytest
import torch

from outgrow.params import BlockCodec
from tests.gpu.test_features import options, token_loss  # noqa: F401
from tests.params.test_int8 import distance, prepared, rounded
from tests.support import quantised


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_adapter_gets_nearly_the_exact_gradient(options, precision, tmp_path, monkeypatch):  # noqa: F811
    want = quantised.with_lora(rounded(quantised.save(tmp_path))).cuda()
    model, _ = prepared(tmp_path, precision=precision, **options)
    monkeypatch.setattr(BlockCodec, "decode", lambda *_: pytest.fail("a weight was decoded"))
    losses, gradients = [], []
    for each in (model, want):
        losses.append(token_loss(each, 0))
        losses[-1].backward()
        gradients.append(torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad]))
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=5e-3)
    assert 1e-3 < distance(*gradients) < 0.05
