"""An adapter as MODEL, and adapters on more than linear layers, against peft on a plain model."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from outgrow.cli import main
from tests import ranks
from tests.cli.runs import PLAIN, arguments, finetune, metrics, plain_run, weights, write_pairs, write_rows
from tests.support import tiny

FLAGS = f"{PLAIN} --batch-size 4 --weight-decay 0"
LENGTHS = [30, 4, 17, 9, 2, 25, 12]
LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
pytestmark = pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`", "ignore:Model has `tie_word")


def save_adapter(folder, family="qwen2", **settings):
    """The base goes to `base`, and an adapter that peft has saved to `model`. It has no tokenizer."""
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny.save(folder / "base", family, num_key_value_heads=2))
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "up_proj"]} | settings))
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad * 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder / "model")


def assert_trained_as(out, model, history):
    assert_close([(step["loss"], step["grad_norm"]) for step in metrics(out)], history, rtol=1e-4, atol=0)
    saved = {name: tensor for name, tensor in weights(out).items() if not name.endswith("base_layer.weight")}
    assert_close(saved, peft.get_peft_model_state_dict(model, save_embedding_layers=False), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({"use_rslora": True, "rank_pattern": {"up_proj": 3}, "task_type": "CAUSAL_LM"}, "--lora 2"),
        ({"modules_to_save": ["lm_head"], "bias": "lora_only"}, "--activations recompute"),
        ({"modules_to_save": ["lm_head"]}, "--zero 3"),
        ({"target_modules": ["embed_tokens", "lm_head", "v_proj"]}, "--lora-targets embed_tokens,lm_head,v_proj"),
        ({"use_dora": True}, ""),
    ],
)
def test_any_lora_adapter_trains_on_as_in_peft_and_its_folder_stays(tmp_path, settings, flags):
    save_adapter(tmp_path, **settings)
    rows = write_rows(tmp_path / "data.jsonl", LENGTHS)
    before = {path: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    if "--zero" in flags:
        ranks.run(2, finetune, tmp_path, f"{FLAGS} {flags}")
    else:
        finetune(tmp_path, f"{FLAGS} {flags}")

    def adapt(base):
        return peft.PeftModel.from_pretrained(base, tmp_path / "model", is_trainable=True)

    assert_trained_as(tmp_path / "out", *plain_run(tmp_path / "base", rows, 4, adapt, weight_decay=0))
    assert before == {path: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    assert peft.PeftConfig.from_pretrained(tmp_path / "out").base_model_name_or_path == str(tmp_path / "base")


def test_dpo_starts_from_the_adapter_which_plan_and_data_take_too(tmp_path, capsys):
    save_adapter(tmp_path)
    write_pairs(tmp_path / "data.jsonl", LENGTHS)
    first, _ = finetune(tmp_path, f"{FLAGS} --merge --lr 0 --export-dtype fp32")
    assert abs(first["reward_margin"]) < 1e-6
    assert f"outgrow eval {tmp_path}/out HELD_OUT_DATA --baseline {tmp_path}/model\n" in capsys.readouterr().out
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    merged = peft.PeftModel.from_pretrained(base, tmp_path / "model").merge_and_unload()
    assert_close(weights(tmp_path / "out"), merged.state_dict(), check_dtype=False)
    assert main(["plan", f"{tmp_path}/model", f"{tmp_path}/data.jsonl", "--json", "--precision", "fp32"]) == 0
    trained = sum(tensor.numel() for tensor in weights(tmp_path / "model").values())
    assert json.loads(capsys.readouterr().out)["trained_parameters"] == trained
    assert main(["data", f"{tmp_path}/model", f"{tmp_path}/data.jsonl"]) == 0 and "7 pairs" in capsys.readouterr().out


def test_what_does_not_suit_the_adapter_is_refused(tmp_path, capsys):
    save_adapter(tmp_path, target_modules=["embed_tokens", "q_proj"])
    write_rows(tmp_path / "data.jsonl", [5])
    file = tmp_path / "model" / "adapter_model.safetensors"

    def assert_refused(flags, cause):
        assert main(arguments(tmp_path, f"{FLAGS} {flags}")) == 2 and cause in capsys.readouterr().err

    assert_refused("--lora 4", "is an adapter with --lora 2")
    assert_refused("--lora-targets q_proj", "adapts other layers")
    finetune(tmp_path, FLAGS)
    tensors = load_file(file)
    save_file({name: tensor + ("lora_" in name) for name, tensor in tensors.items()}, file)
    assert_refused("--resume --steps 2", "has other parameters")
    save_file({name: tensor + 1 for name, tensor in tensors.items()}, file)
    assert_refused("--resume", "replaces its base model's")
    (tmp_path / "base").rename(tmp_path / "moved")
    assert_refused("--resume", "needs its base model")


@pytest.mark.parametrize(
    ("family", "targets", "same"),
    [
        ("llama", "all,embed_tokens,lm_head", {"target_modules": [*LINEAR, "embed_tokens", "lm_head"]}),
        (
            "qwen3_moe",
            "q_proj,experts",
            {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]},
        ),
        ("mixtral", "experts", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
)
def test_embeddings_the_output_layer_and_experts_are_adapted_as_by_peft(tmp_path, family, targets, same):
    tiny.save(tmp_path / "model", family)
    rows = write_rows(tmp_path / "data.jsonl", LENGTHS)
    finetune(tmp_path, f"{FLAGS} --micro-batch-size 4 --lora 2 --lora-targets {targets}")

    def adapt(base):
        torch.manual_seed(0)
        return peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=4, **same))

    model, history = plain_run(tmp_path / "model", rows, 4, adapt, weight_decay=0)
    assert_trained_as(tmp_path / "out", model, history)
    opened = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_close(opened(torch.arange(9)[None]).logits, model(torch.arange(9)[None]).logits, rtol=0, atol=1e-3)


def test_dropout_is_pefts(tmp_path):
    tiny.save(tmp_path / "model", num_hidden_layers=1)
    rows = write_rows(tmp_path / "data.jsonl", [9, 9])
    finetune(tmp_path, f"{FLAGS} --batch-size 1 --lora 2 --lora-dropout 0.5")

    def adapt(base):
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=4, lora_dropout=0.5, target_modules=LINEAR))
        torch.manual_seed(0)
        return model

    assert_trained_as(tmp_path / "out", *plain_run(tmp_path / "model", rows, 1, adapt, weight_decay=0))


def test_a_run_says_when_it_cannot_learn_the_end_of_a_reply(tmp_path, capsys):
    chat = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "At six."}]
    (tmp_path / "data.jsonl").write_text(json.dumps({"messages": chat}))
    tiny.save(tmp_path / "model", "qwen2", num_hidden_layers=1)

    def says(flags, out):
        finetune(tmp_path, f"{FLAGS} {flags}", out)
        return "<|end|>, which is untrained in the base model" in capsys.readouterr().out

    assert not says("--lora 2", "trained")
    tensors = weights(tmp_path / "model")
    head = tensors["lm_head.weight"]
    head[[tiny.END, 200, 201]] = head.mean(0) + 1e-3 * torch.randn(3, 16)
    save_file(tensors, tmp_path / "model" / "model.safetensors", {"format": "pt"})
    assert says("--lora 2", "untrained") and not says("--lora 2 --lora-targets all,lm_head", "mended")
