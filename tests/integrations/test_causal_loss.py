"""`CausalLoss` against the logits of plain transformers."""

import pytest
import torch
from torch.testing import assert_close

import outgrow as og
from outgrow.integrations.causal_loss import CausalLoss
from tests.support import tiny

INPUT_IDS = [[5, 9, 3, 7, 8, 2], [4, 6, 11], [7, 7]]
LABELS = [[-100, -100, 3, 7, -100, 2], [4, 6, 11], [-100, -100]]


def plain_log_probs(model):
    sums = []
    for row, labels in zip(INPUT_IDS, LABELS, strict=True):
        log_probs = model(torch.tensor([row])).logits[0].log_softmax(-1)
        sums.append(
            sum((log_probs[at, label] for at, label in enumerate(labels[1:]) if label != -100), torch.zeros(()))
        )
    return torch.stack(sums)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_log_probabilities_of_sequences_and_their_gradients(family):
    model = tiny.model(family)
    got, want = CausalLoss(model).log_probs(INPUT_IDS, LABELS), plain_log_probs(model)
    assert_close(got, want)
    gradients = (torch.autograd.grad(each, list(model.parameters()), torch.arange(1.0, 4)) for each in (got, want))
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("error:optimizer.accumulate")
def test_micro_batches_take_turns_inside_one_use_of_without_logits():
    plain, model = tiny.model("llama"), tiny.model("llama")
    loss = CausalLoss(model)
    model, optimizer = og.prepare(model, og.optim.AdamW(model.parameters()), host_cache=0, precision="fp32")
    events = []

    def loss_fn(by_sequence):
        events.append("began")
        value = loss.log_probs(INPUT_IDS, LABELS).sum() if by_sequence else loss(INPUT_IDS, LABELS)
        events.append("ended")
        return value

    with loss.without_logits():
        got = optimizer.accumulate(loss_fn, [True, False])
    total = plain_log_probs(plain).sum().item()
    assert got == pytest.approx([total, -total / 5], rel=1e-5)
    assert events == ["began", "began", "ended", "ended"]
    ids = torch.tensor(INPUT_IDS[:1])
    assert_close(model(ids).logits, plain(ids).logits)
