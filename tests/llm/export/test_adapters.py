"""`outgrow export` of adapters that peft saved, and of models, against peft's own merge."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from outgrow.cli import main
from tests.llm.export.test_families import IDS, save_source, stored
from tests.support import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def export(*arguments):
    return main(["export", *map(str, arguments)])


def save_adapter(folder, kind=transformers.AutoModelForCausalLM, **options):
    model = peft.get_peft_model(kind.from_pretrained(folder / "model"), peft.LoraConfig(r=2, **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter")
    return model.eval()


def assert_merges(folder, adapted, kind=transformers.AutoModelForCausalLM):
    assert export(folder / "adapter", folder / "merged", "--merge") == 0
    merged, info = kind.from_pretrained(folder / "merged", output_loading_info=True)
    assert not any(info.values())
    assert_close(merged(input_ids=IDS).logits, adapted(input_ids=IDS).logits, rtol=1e-4, atol=1e-4)
    return merged


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"target_modules": "all-linear", "rank_pattern": {"q_proj": 3}, "alpha_pattern": {"v_proj": 1}}),
        ("qwen2", {"target_modules": ["q_proj", "down_proj", "embed_tokens"], "use_dora": True}),
        ("qwen2", {"target_modules": ["q_proj"], "lora_bias": True}),
        ("qwen2", {"target_modules": ["q_proj"], "bias": "all", "modules_to_save": ["norm", "lm_head"]}),
        ("llama", {"target_modules": ["q_proj"], "trainable_token_indices": [6, 200, 9]}),
        ("llama", {"target_modules": ["lm_head"]}),
        ("llama", {"target_modules": ["embed_tokens"]}),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "use_dora": True}),
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": STACKS}),
    ],
)
def test_any_lora_adapter_merges(tmp_path, monkeypatch, family, options):
    monkeypatch.setattr("outgrow.formats.export.SCRATCH_BYTES", 400)
    tiny.save(tmp_path / "model", family)
    assert_merges(tmp_path, save_adapter(tmp_path, **options))
    assert stored(tmp_path / "merged").keys() - {"lm_head.weight"} == stored(tmp_path / "model").keys() - {
        "lm_head.weight"
    }
    assert (tmp_path / "merged" / "chat_template.jinja").read_text() == tiny.CHAT_TEMPLATE


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_an_adapter_for_the_text_model_alone_or_for_the_tower_too_merges_whole(tmp_path, family):
    kind = save_source(tmp_path, family)
    adapted = save_adapter(tmp_path, target_modules=["q_proj"])
    merged = assert_merges(tmp_path, adapted, kind)
    assert stored(tmp_path / "merged").keys() == stored(tmp_path / "model").keys()
    if family == "gemma3":
        assert_close(merged.state_dict(), adapted.merge_and_unload().state_dict())


def test_an_adapter_under_the_names_of_transformers_4_merges(tmp_path):
    kind = save_source(tmp_path, "gemma3")
    adapted = save_adapter(tmp_path, target_modules=r".*language_model.*q_proj")
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file(
        {n.replace("model.language_model.", "language_model.model."): t for n, t in load_file(file).items()}, file
    )
    assert_merges(tmp_path, adapted, kind)


def test_an_adapters_own_tokenizer_wins(tmp_path):
    tiny.save(tmp_path / "model")
    save_adapter(tmp_path, target_modules=["q_proj"])
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}!"
    tokenizer.save_pretrained(tmp_path / "adapter", save_jinja_files=False)
    assert export(tmp_path / "adapter", tmp_path / "merged", "--merge") == 0
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == tokenizer.chat_template


def test_an_adapter_or_a_model_comes_out_in_another_dtype_and_in_shards(tmp_path, monkeypatch):
    monkeypatch.setattr("outgrow.formats.export.SHARD_BYTES", 6000)
    tiny.save(tmp_path / "model", "qwen3_moe")
    save_adapter(tmp_path, target_modules=["q_proj"])
    for name in ("model", "adapter"):
        assert export(tmp_path / name, tmp_path / f"{name}-16", "--export-dtype", "bf16") == 0
        want = {key: tensor.bfloat16() for key, tensor in stored(tmp_path / name).items()}
        assert_close(stored(tmp_path / f"{name}-16"), want, rtol=0, atol=0)
    index = json.loads((tmp_path / "model-16" / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    got, want = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("model-16", "model"))
    assert_close(got.state_dict(), {key: tensor.bfloat16() for key, tensor in want.state_dict().items()})


def test_what_cannot_be_exported_is_named(tmp_path, capsys):
    tiny.save(tmp_path / "model")
    save_adapter(tmp_path, target_modules=["q_proj"])
    tiny.save(tmp_path / "model", hidden_size=32)
    (tmp_path / "empty").mkdir()
    for source, message in [("adapter", "does not fit its base model"), ("empty", "not a checkpoint, a run")]:
        assert export(tmp_path / source, tmp_path / "out", "--merge") == 2
        assert message in capsys.readouterr().err
    (tmp_path / "model").rename(tmp_path / "moved")
    assert export(tmp_path / "adapter", tmp_path / "out", "--merge") == 2
    assert "needs its base model" in capsys.readouterr().err and not (tmp_path / "out").exists()
