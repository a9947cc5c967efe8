"""Tiled attention against transformers' eager attention."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import outgrow as og
from outgrow._torch import TorchDispatchMode, pytree
from outgrow.fused import attention as tiles
from outgrow.fused import operators
from outgrow.integrations import attention
from outgrow.integrations.attention import use_tiled_attention
from outgrow.kernels import attention as native
from outgrow.kernels.library import library
from tests.support import tiny
from tests.support.twins import Twins, ids

LENGTH = 37  # no other dim has this size
SHAPE = tiny.FAMILIES["qwen3"] | {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "mistral": {"sliding_window": 11},
    "gemma2": MIXED | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 2},
    "gemma3_text": MIXED,
    "gemma4_text": MIXED
    | {"num_hidden_layers": 4, "layer_types": MIXED["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {"initializer_range": 0.05}  # its scores are not scaled down
    | {"global_head_dim": 8, "hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": tiny.VOCAB},
    "gpt_oss": MIXED | {"num_local_experts": 3, "num_experts_per_tok": 2},
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": {},
}


def build(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(SHAPE | FAMILIES[family] | changes))
    return transformers.AutoModelForCausalLM.from_config(config)


def switched(family, **changes):
    use_tiled_attention(model := build(family, **changes))
    return model


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    for name in ("_MOST_QUERIES", "_MOST_MASKED_QUERIES", "_FEWEST_QUERIES", "_FEWEST_WINDOW_QUERIES"):
        monkeypatch.setattr(tiles, name, 4)


class Squares(TorchDispatchMode):
    """Counts the tensors that have a row and a column for each token."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.count += sum(type(x) is torch.Tensor and x.shape.count(LENGTH) > 1 for x in pytree.tree_leaves(result))
        return result


def batch(padding=None):
    input_ids = ids(0, tiny.VOCAB, 3, LENGTH)
    if padding is None:
        return {"input_ids": input_ids, "labels": input_ids}
    mask = torch.arange(LENGTH) < torch.tensor([[LENGTH], [30], [9]])
    mask = mask if padding == "right" else mask.flip(1)
    return {"input_ids": input_ids, "labels": input_ids.masked_fill(~mask, -100), "attention_mask": mask.long()}


def loss_and_gradients(model, inputs):
    torch.manual_seed(1)
    loss = model(**inputs).loss
    return loss, torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)


def check(model, plain, inputs):
    """Returns how many dense masks and score matrices `model` made."""
    with Squares() as squares:
        got = loss_and_gradients(model, inputs)
    assert_close(got, loss_and_gradients(plain, inputs), rtol=1e-4, atol=1e-5)
    return squares.count


@pytest.mark.parametrize("padding", [None, "right"])
@pytest.mark.parametrize("family", FAMILIES)
def test_eager_attentions_numbers_without_a_dense_mask_or_scores(family, padding):
    assert check(switched(family), build(family, attn_implementation="eager"), batch(padding)) == 0


@pytest.mark.parametrize("family", ["mistral", "gpt_oss", "gemma2"])
def test_padding_on_the_left_gets_what_the_models_own_attention_gives_it(family):
    squares = check(switched(family), build(family), batch("left"))
    assert bool(squares) == (family == "gemma2")


@pytest.mark.parametrize("family", ["mistral", "gpt_oss"])
def test_the_operators_that_serve_a_gpu(family, monkeypatch):
    monkeypatch.setattr(tiles, "_FlashKernel", lambda scale: tiles._OperatorKernel(scale, None))
    assert check(switched(family), build(family), batch("left")) == 0


@pytest.mark.parametrize("family", ["mistral", "gpt_oss"])
def test_dropout_packed_rows_and_custom_masks_get_the_models_own_attention(family):
    assert check(switched(family, attention_dropout=0.3), build(family, attention_dropout=0.3), batch())
    model, plain = switched(family), build(family)
    check(model, plain, batch() | {"position_ids": torch.arange(LENGTH)[None] % 20, "use_cache": False})
    check(model, plain, batch() | {"attention_mask": torch.randn(3, 1, LENGTH, LENGTH)})


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss"])
def test_generation_with_a_cache(family):
    inputs = {name: value for name, value in batch("left").items() if name != "labels"}
    settings = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    got, want = (model.eval().generate(**inputs, **settings).logits for model in (switched(family), build(family)))
    assert_close(got, want, rtol=1e-4, atol=1e-5)


def test_attention_weights_on_request():
    models = (switched("gpt_oss"), build("gpt_oss"))
    got, want = (model(**batch(), output_attentions=True).attentions for model in models)
    assert len(got) == 2
    assert_close(got, want)


def test_a_mask_that_the_model_edits_counts_as_edited():
    def hide_a_key(module, args, kwargs):
        kwargs["attention_mask"][:, :, 5:, 3] = False

    models = (switched("mistral"), build("mistral"))
    for model in models:
        model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    assert check(*models, batch("right") | {"attention_mask": torch.ones(3, LENGTH).tril(30)})


def test_long_plain_attention_in_16_bits_runs_a_tile_at_a_time(monkeypatch):
    model, plain = switched("qwen3").bfloat16(), build("qwen3").bfloat16()
    want = loss_and_gradients(plain, batch())
    assert_close(loss_and_gradients(model, batch()), want, rtol=0, atol=0)  # short: the very same kernel
    monkeypatch.setattr(tiles, "_LARGEST_16_BIT_NUMEL", 0)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", None)
    for got, expected in zip(loss_and_gradients(model, batch())[1], want[1], strict=True):
        assert (got - expected).float().norm() < 0.05 * expected.float().norm()


@pytest.mark.parametrize("family", ["mistral", "gpt_oss"])
def test_recomputed_blocks_on_disk(family, monkeypatch):
    twins = Twins(lambda: build(family), host_cache=0, activations="recompute")
    use_tiled_attention(twins.model)
    monkeypatch.setattr(attention._MaskSource, "dense", None)
    twins.train(lambda model, step: model(**batch("right")).loss, steps=2)


@pytest.mark.skipif(library() is None, reason="needs the native core")
@pytest.mark.parametrize("family", ["mistral", "gpt_oss"])
def test_tiles_on_the_native_kernel(family, monkeypatch):
    calls = []
    monkeypatch.setattr(operators, "_FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(native, "supports", lambda *operands: calls.append(operands[3]) or native._fit(*operands))
    want = loss_and_gradients(build(family), batch("left"))
    model = switched(family)
    og.prepare(model, torch.optim.SGD(model.parameters()))
    try:
        assert_close(loss_and_gradients(model, batch("left")), want, rtol=1e-4, atol=1e-5)
    finally:
        og.release(model)
    assert any(mask is not None for mask in calls)


def test_a_saved_config_does_not_name_us_and_a_copy_of_the_model_works(tmp_path):
    model = switched("gpt_oss")
    model.save_pretrained(tmp_path)
    assert "outgrow" not in (tmp_path / "config.json").read_text()
    assert check(copy.deepcopy(model), build("gpt_oss"), batch()) == 0


def test_attention_that_the_user_chose_stays():
    assert check(switched("mistral", attn_implementation="eager"), build("mistral"), batch())
