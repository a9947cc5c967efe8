"""`CausalLoss` against the logits of plain transformers."""

import peft
import pytest
import torch
from torch.testing import assert_close

import outgrow as og
from outgrow.integrations.causal_loss import CausalLoss
from tests.support import tiny
from tests.support.slabs import tiny_slabs  # noqa: F401
from tests.support.twins import TIERS, Twins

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


@pytest.mark.parametrize("chunked", [True, False])
def test_a_routers_loss_comes_apart_from_the_log_probabilities(chunked):
    model = tiny.model("mixtral")
    loss = CausalLoss(model)
    loss.chunked = chunked
    input_ids = torch.tensor([row + [0] * (6 - len(row)) for row in INPUT_IDS])
    want = plain_log_probs(model), 0.5 * model(input_ids, attention_mask=input_ids != 0).aux_loss
    assert_close(loss.log_probs_and_router_loss(INPUT_IDS, LABELS), want)


@pytest.mark.parametrize("tier", ["memory", "disk"])
@pytest.mark.parametrize("family", ["granite", "gemma2"])
def test_an_adapter_on_the_output_layer_needs_no_logits(family, tier):
    def build():
        config = peft.LoraConfig(r=3, target_modules=["lm_head", "q_proj"], init_lora_weights=False)
        model = peft.get_peft_model(tiny.model(family, tie_word_embeddings=False), config)
        losses[model] = CausalLoss(model.get_base_model())
        return model

    def total(model):
        return (losses[model].log_probs(INPUT_IDS, LABELS) if model is twins.model else plain_log_probs(model)).sum()

    losses = {}
    twins = Twins(build, **TIERS[tier])
    assert losses[twins.model].chunked
    twins.backward(total)
    twins.check_gradients()
    with twins.model.disable_adapter(), twins.plain.disable_adapter():
        assert_close(*twins.both(total))
