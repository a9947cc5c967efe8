"""Packed rows with shared prefixes, against plain transformers on one sequence at a time."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import outgrow as og
from outgrow.integrations import attention, packing
from outgrow.integrations.attention import use_tiled_attention
from outgrow.integrations.causal_loss import CausalLoss
from tests.llm.export import test_families
from tests.support import tiny

PROMPT = [5, 9, 3, 7, 8, 2, 6]
# A prefix of four, a branch within a branch, a twin, a row that is all prefix, and one that shares nothing.
INPUT_IDS = [[*PROMPT, 4, 11, 12, 13], [21, 22, 23], [*PROMPT, 14, 15], PROMPT[:4], [*PROMPT, 4, 11, 16], PROMPT[:4]]
LABELS = [[*row[:2], -100, *row[3:]] if number % 2 else row for number, row in enumerate(INPUT_IDS)]
PACKED_TOKENS = 17
PADDED_TOKENS = 66
SIZES = tiny.FAMILIES["qwen3"] | {"num_key_value_heads": 2, "max_position_embeddings": 12, "initializer_range": 0.1}
SIZES |= {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
# Each of these is set in the families that have it.
SMALL = {"sliding_window": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "n_group": 1, "topk_group": 1}
SMALL |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 3)
SMALL |= dict.fromkeys(["kv_lora_rank", "q_lora_rank", "v_head_dim", "shared_expert_intermediate_size", "ffn_dim"], 8)
SMALL |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "first_k_dense_replace": 1, "global_head_dim": 8}
SMALL |= {"vocab_size_per_layer_input": tiny.VOCAB, "hidden_size_per_layer_input": 4, "word_embed_proj_dim": 16}


def noises(family):
    defaults = transformers.AutoConfig.for_model(family).to_dict()
    return [name for name in defaults if re.search("drop|jitter|noise", name)]


def build(family, **changes):
    defaults = transformers.AutoConfig.for_model(family).to_dict()
    settings = SIZES | {name: size for name, size in SMALL.items() if name in defaults}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def plain_log_probs(model):
    logits = (model(input_ids=torch.tensor([row]), use_cache=False).logits[0, :-1] for row in INPUT_IDS)
    losses = (
        F.cross_entropy(own, torch.tensor(row[1:]), reduction="sum") for own, row in zip(logits, LABELS, strict=True)
    )
    return -torch.stack(list(losses))


def with_gradients(value, model):
    weights = torch.linspace(1, 2, value.numel()).view(value.shape)
    trained = [p for p in model.parameters() if p.requires_grad]
    return value, torch.autograd.grad(value, trained, weights, materialize_grads=True, retain_graph=True)


def check(model, tokens=PACKED_TOKENS):
    """Compares both forms of the loss, and checks that the model read so many `tokens` for each."""
    log_probs = plain_log_probs(model)
    mean = -log_probs.sum() / sum(label != -100 for row in LABELS for label in row[1:])
    want = [with_gradients(value, model) for value in (log_probs, mean)]
    use_tiled_attention(model)
    loss = CausalLoss(model)
    read = []
    model.register_forward_pre_hook(lambda _, args, kwargs: read.append(kwargs["input_ids"].numel()), with_kwargs=True)
    got = [with_gradients(form(INPUT_IDS, LABELS), model) for form in (loss.log_probs, loss)]
    assert read == [tokens, tokens], loss.obstacle_to_packing()
    for found, expected in zip(tree_leaves(got), tree_leaves(want), strict=True):
        # A sum's rounding error follows its largest terms, and Gemma 4's gradients reach far beyond 1.
        assert_close(found, expected, rtol=1e-4, atol=1e-4 + 2e-5 * expected.abs().max().item())


@pytest.fixture
def no_dense_mask(monkeypatch):
    monkeypatch.setattr(attention._MaskSource, "dense", None)


@pytest.mark.parametrize("family", sorted(packing.FAMILIES))
def test_each_family_reads_a_prefix_once_and_gives_plain_numbers(family, no_dense_mask):
    check(build(family, **dict.fromkeys(noises(family), 0.0)).train())


def test_each_rate_that_makes_a_family_draw_random_numbers_is_noticed():
    for family in packing.FAMILIES:
        for name in noises(family):
            model = build(family, **dict.fromkeys(noises(family), 0.0) | {name: 0.5}).train()
            if not packing.has_dropout(model):
                assert torch.equal(plain_log_probs(model), plain_log_probs(model)), (family, name)


@pytest.mark.parametrize("family", sorted(packing.WITH_TOWERS))
def test_the_text_of_a_model_with_towers(family, no_dense_mask):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(test_families.FAMILIES[family]))
    if family == "gemma4":
        config.text_config.use_bidirectional_attention = "vision"
    check(transformers.AutoModelForImageTextToText.from_config(config).train())


@pytest.mark.parametrize("family", ["mistral", "gpt_oss"])
def test_attention_that_tiles_do_not_cover_gets_the_forests_dense_mask(family, monkeypatch):
    monkeypatch.setattr(attention, "_tiles_cover", lambda *_: False)
    check(build(family))


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("bloom", {}, "not known"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "running state"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rotary"),
        ("llama", {"attn_implementation": "eager"}, "own attention"),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.0}, "experts"),
    ],
)
def test_rows_stay_padded_where_packing_would_not_be_exact(family, changes, cause):
    check(model := build(family, **changes), PADDED_TOKENS)
    assert cause in CausalLoss(model).obstacle_to_packing()


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"attention_dropout": 0.1}), ("gpt2", {}), ("mixtral", {"router_jitter_noise": 0.1})],
)
def test_dropout_stops_packing_in_training_only(family, changes):
    plain, model = build(family, **changes).train(), build(family, **changes).train()
    use_tiled_attention(model)
    losses = []
    for each in (model, plain):
        torch.manual_seed(1)
        losses.append(CausalLoss(each)(INPUT_IDS, LABELS))
    assert_close(*losses)
    assert CausalLoss(model).obstacle_to_packing() and not CausalLoss(model.eval()).obstacle_to_packing()


@pytest.mark.filterwarnings("error:optimizer.accumulate")
def test_packed_micro_batches_take_turns_and_are_recomputed(no_dense_mask):
    plain, model = build("mistral"), build("mistral")
    use_tiled_attention(model)
    loss = CausalLoss(model)
    options = {"host_cache": 0, "precision": "fp32", "activations": "recompute"}
    model, optimizer = og.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), **options)
    with loss.without_logits():
        parts = (slice(3), slice(3, None))
        optimizer.accumulate(lambda part: loss.log_probs(INPUT_IDS[part], LABELS[part]).sum(), parts)
    optimizer.step()
    plain_log_probs(plain).sum().backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    og.release(model)
    assert_close(model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)
