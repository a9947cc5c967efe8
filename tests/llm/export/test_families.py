"""Today's families, as published, through `finetune` and `export`, against transformers and peft."""

import json
import logging
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import outgrow as og
from outgrow.cli import main
from outgrow.llm.export.tuned import export_tuned
from tests.cli.runs import PLAIN, finetune, plain_loss, write_rows
from tests.support import quantised, tiny

TEXT = tiny.FAMILIES["qwen2"] | {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}
SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
QWEN = TEXT | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
QWEN |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4}
QWEN_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
GEMMA_4 = (
    TEXT | SLIDING | {"global_head_dim": 8, "vocab_size_per_layer_input": tiny.VOCAB, "hidden_size_per_layer_input": 4}
)
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8, "shared_intermediate_size": 8}
FAMILIES = {
    "qwen3_5": {"text_config": QWEN, "vision_config": QWEN_VISION},
    "qwen3_5_moe": {
        "text_config": QWEN | QWEN_EXPERTS | {"shared_expert_intermediate_size": 8},
        "vision_config": QWEN_VISION,
    },
    "gemma3": {"text_config": TEXT | SLIDING, "vision_config": VISION, "mm_tokens_per_image": 4},
    "gemma4": {
        "text_config": GEMMA_4,
        "vision_config": VISION | {"num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4},
    },
    "mistral3": {
        "text_config": TEXT | {"model_type": "mistral"},
        "vision_config": VISION | {"model_type": "pixtral"},
        "image_token_index": 259,
    },
    "idefics3": {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VISION, "pad_token_id": 0},
    "smolvlm": {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VISION, "pad_token_id": 0},
    "gpt_oss": TEXT | SLIDING | EXPERTS,
    "granitemoe": TEXT | EXPERTS,
    "granitemoehybrid": TEXT | EXPERTS | MAMBA | {"layer_types": ["mamba", "attention"]},
    "qwen3_moe": TEXT | QWEN_EXPERTS,
}
IDS = torch.arange(5, 17)[None]


def save_source(folder, family):
    """Returns the model's class."""
    torch.manual_seed(0)
    sees = "vision_config" in FAMILIES[family]
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model = kind.from_config(transformers.AutoConfig.for_model(family, **json.loads(json.dumps(FAMILIES[family]))))
    model.save_pretrained(folder / "model")
    (folder / "model" / "preprocessor_config.json").write_text('{"size": 8}')
    return type(model)


def stored(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_is_source_with_new_values(folder, source, want):
    shapes = [{name: (t.shape, t.dtype) for name, t in stored(each).items()} for each in (folder, source)]
    assert shapes[0] == shapes[1]
    for name in ("config.json", "preprocessor_config.json"):
        assert json.loads((folder / name).read_text()) == json.loads((source / name).read_text())
    got, info = type(want).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fully_tuned_model_is_its_source_with_new_values(tmp_path, family):
    model = save_source(tmp_path, family).from_pretrained(tmp_path / "model").train()
    rows = write_rows(tmp_path / "data.jsonl", [12, 12], vocab=250)
    (step,) = finetune(tmp_path, f"{PLAIN} --weight-decay 0 --max-grad-norm 0 --save-every 1")
    loss = plain_loss(model, rows)
    loss.backward()
    assert step["loss"] == pytest.approx(loss.item(), rel=1e-4)
    torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0).step()
    # Adam's first step is the gradient's sign, which rounding decides where the gradient is next to nothing.
    tuned = dict(type(model).from_pretrained(tmp_path / "out").named_parameters())
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            parameter.data = torch.where(parameter.grad.abs() < 1e-6, tuned[name].data, parameter.data)
    assert_is_source_with_new_values(tmp_path / "out", tmp_path / "model", model)
    assert main(["export", str(tmp_path / "out"), str(tmp_path / "again")]) == 0
    for name in ("model.safetensors", "config.json", "preprocessor_config.json"):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / "out" / name).read_bytes()


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gemma4", "mistral3", "idefics3"])
def test_an_adapter_opens_in_peft_and_merges_whole(tmp_path, family):
    kind = save_source(tmp_path, family)
    write_rows(tmp_path / "data.jsonl", [12, 12], vocab=250)
    finetune(tmp_path, f"{PLAIN} --lora 2 --weight-decay 0 --lr 0.05 --save-every 0")
    base = kind.from_pretrained(tmp_path / "model")
    before = base(input_ids=IDS).logits
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "out")
    logits = adapted(input_ids=IDS).logits
    assert (logits - before).abs().max() > 0.01
    assert_close(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")(input_ids=IDS).logits, logits)
    assert main(["export", str(tmp_path / "out"), str(tmp_path / "merged"), "--merge"]) == 0
    assert_is_source_with_new_values(tmp_path / "merged", tmp_path / "model", adapted.merge_and_unload())


def test_what_the_class_leaves_out_is_kept_and_wider_tensors_stay_wide(tmp_path):
    save_source(tmp_path, "qwen3_5")
    tensors = {name: t if name.endswith("A_log") else t.bfloat16() for name, t in stored(tmp_path / "model").items()}
    tensors["mtp.fc.weight"] = torch.randn(3, 5).bfloat16()
    save_file(tensors, tmp_path / "model" / "model.safetensors", {"format": "pt"})
    write_rows(tmp_path / "data.jsonl", [12], vocab=250)
    finetune(tmp_path, PLAIN)
    got = stored(tmp_path / "out")
    assert {name: t.dtype for name, t in got.items()} == {name: t.dtype for name, t in tensors.items()}
    assert got["mtp.fc.weight"].equal(tensors["mtp.fc.weight"])


def test_a_tower_is_in_no_checkpoint_and_its_loss_is_reported(tmp_path, capsys):
    save_source(tmp_path, "gemma3")
    write_rows(tmp_path / "data.jsonl", [12], vocab=250)
    finetune(tmp_path, f"{PLAIN} --save-every 1")
    (tmp_path / "model").rename(tmp_path / "moved")
    assert main(["export", str(tmp_path / "out"), str(tmp_path / "again")]) == 0
    assert "without model.vision_tower" in capsys.readouterr().err
    text = {name: tensor for name, tensor in stored(tmp_path / "out").items() if "vision_tower" not in name}
    assert_close(stored(tmp_path / "again"), text, rtol=0, atol=0)


def test_weights_that_are_stored_apart_are_not_tied(tmp_path, caplog):
    tiny.model(tie_word_embeddings=False).save_pretrained(tmp_path / "model")
    tiny.config().save_pretrained(tmp_path / "model")
    rows = write_rows(tmp_path / "data.jsonl", [12])
    with caplog.at_level(logging.WARNING, "outgrow"):
        (step,) = finetune(tmp_path, PLAIN)
    assert "different values" in caplog.text
    want = plain_loss(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model"), rows)
    assert step["loss"] == pytest.approx(want.item(), rel=1e-5)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").tie_word_embeddings is False
    assert stored(tmp_path / "out").keys() == stored(tmp_path / "model").keys()


@pytest.mark.parametrize("scheme", [quantised.in_nf4, quantised.in_fp8, quantised.in_mxfp4])
def test_a_quantised_source_comes_out_in_16_bits_as_its_unquantised_form(tmp_path, scheme):
    source, decoded = scheme(tmp_path)
    source.rename(tmp_path / "model")
    write_rows(tmp_path / "data.jsonl", [12])
    finetune(tmp_path, PLAIN, "full")
    finetune(tmp_path, f"{PLAIN} --lora 2 --weight-decay 0 --lr 0.05 --save-every 1 --export-dtype fp32")
    assert main(["export", str(tmp_path / "out"), str(tmp_path / "exact"), "--merge"]) == 0
    shutil.rmtree(tmp_path / "out" / "checkpoints")
    assert main(["export", str(tmp_path / "out"), str(tmp_path / "merged"), "--merge"]) == 0
    for name in ("full", "merged"):
        got = {key: (tensor.shape, tensor.itemsize) for key, tensor in stored(tmp_path / name).items()}
        assert got == {key: (tensor.shape, 2) for key, tensor in stored(tmp_path / "original").items()}
        assert "quantization_config" not in (tmp_path / name / "config.json").read_text()
    want = peft.PeftModel.from_pretrained(decoded, tmp_path / "out").merge_and_unload().state_dict()
    assert_close(quantised.plain(tmp_path / "exact").state_dict(), want)
    assert_close(quantised.plain(tmp_path / "merged").state_dict(), want, rtol=2**-8, atol=1e-6)


def test_a_checkpoint_that_names_its_base_merges_into_what_it_trained_on(tmp_path):
    quantised.save(tmp_path / "model")
    model = quantised.with_lora(quantised.empty(transformers.AutoConfig.from_pretrained(tmp_path / "model")))
    og.prepare(model, quantised.sgd(model), weights=tmp_path / "model", weights_in_place=True, quantize="nf4")
    og.save(tmp_path / "checkpoint", model, None, standalone=False)
    export_tuned(model, str(tmp_path / "model"), tmp_path / "live", torch.float32, merge=True, files={})
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "merged"), "--merge"]) == 0
    assert_close(stored(tmp_path / "merged"), stored(tmp_path / "live"), rtol=0, atol=0)
    assert_close(quantised.plain(tmp_path / "merged")(IDS).logits, model(IDS).logits, rtol=1e-4, atol=1e-4)


def test_a_run_merges_where_its_base_has_moved_to_and_only_into_that_base(tmp_path, capsys):
    tiny.save(tmp_path / "model")
    write_rows(tmp_path / "data.jsonl", [12])
    finetune(tmp_path, f"{PLAIN} --lora 2 --save-every 1")
    merge = ["export", str(tmp_path / "out"), "--merge"]
    assert main([*merge, str(tmp_path / "before")]) == 0
    (tmp_path / "model").rename(tmp_path / "moved")
    assert main([*merge, str(tmp_path / "after")]) == 2
    assert "base_model_name_or_path" in capsys.readouterr().err
    file = tmp_path / "out" / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": str(tmp_path / "moved")}))
    assert main([*merge, str(tmp_path / "after")]) == 0
    assert_close(stored(tmp_path / "after"), stored(tmp_path / "before"), rtol=0, atol=0)
    tiny.save(tmp_path / "moved", initializer_range=1.0)
    assert main([*merge, str(tmp_path / "other")]) == 2
    assert "other contents" in capsys.readouterr().err


@pytest.mark.parametrize(("family", "flags"), [("qwen3_5", ""), ("qwen3_5", "--lora 2 --merge"), ("gemma3", "")])
def test_a_run_on_the_text_class_or_with_its_tower_resumes_and_comes_out_whole(tmp_path, monkeypatch, family, flags):
    """The first release built every model with `AutoModelForCausalLM`."""
    save_source(tmp_path, family)
    write_rows(tmp_path / "data.jsonl", [12], vocab=250)
    with monkeypatch.context() as patch:
        patch.setattr("outgrow.llm.models.pretrained._has_towers", lambda config: False)
        finetune(tmp_path, f"{PLAIN} {flags} --save-every 1 --steps 1")
    assert len(finetune(tmp_path, f"{PLAIN} {flags} --save-every 1 --steps 2 --resume")) == 2
    assert stored(tmp_path / "out").keys() == stored(tmp_path / "model").keys()
