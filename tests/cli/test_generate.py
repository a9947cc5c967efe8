"""`outgrow generate` against transformers' greedy text."""

import gc
import io
import json

import peft
import pytest
import torch
import transformers

from outgrow.cli import main
from outgrow.finetune import generation
from tests.cli.runs import finetune
from tests.finetune import tiny

ASKED = "<|user|>Why?<|end|>\n<|reply|>"


def plain_reply(model, prompt, count=12):
    tokenizer = tiny.tokenizer()
    inputs = tokenizer(prompt, return_tensors="pt")
    output = model.eval().generate(**inputs, max_new_tokens=count, do_sample=False, pad_token_id=0)
    return tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True) + "\n"


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture
def generate(capsys):
    def generate(*words, status=0):
        capsys.readouterr()
        assert main(["generate", "--max-new-tokens", "12", *map(str, words)]) == status
        gc.collect()
        return capsys.readouterr()

    return generate


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "mixtral"])
def test_a_reply_is_transformers_own(tmp_path, generate, monkeypatch, family):
    monkeypatch.setattr(generation, "_PREFILL_TOKENS", 5)
    tiny.save(tmp_path, family, torch.bfloat16, tie_word_embeddings=False)
    assert generate(tmp_path, "Why?").out == plain_reply(load(tmp_path), ASKED)


def test_plain_prompts_standard_input_and_the_models_last_position(tmp_path, generate, monkeypatch):
    model = load(tiny.save(tmp_path, "gpt2", n_positions=10, tie_word_embeddings=False))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Once\r\n")))
    reply = generate(tmp_path, "-", "--no-chat")
    assert reply.out == plain_reply(model, "Once", 6) and "cut after 6 tokens" in reply.err
    assert "has 10 positions" in generate(tmp_path, "Once upon a time", status=2).err
    assert "prompt is empty" in generate(tmp_path, "", "--no-chat", status=2).err
    assert "needs at least" in generate(tmp_path, "a", "--memory", "1MiB", status=2).err


def test_an_adapter_is_put_on_its_base(tmp_path, generate):
    base = load(tiny.save(tmp_path / "base", "qwen2"))
    unadapted = plain_reply(base, ASKED)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, modules_to_save=["lm_head"])
    adapted = peft.get_peft_model(base, config)
    adapted.save_pretrained(tmp_path / "adapter")
    assert generate(tmp_path / "adapter", "Why?").out == plain_reply(adapted, ASKED) != unadapted
    (tmp_path / "base").rename(tmp_path / "moved")
    assert "needs its base model" in generate(tmp_path / "adapter", "Why?", status=2).err


def test_the_token_that_ends_replies_in_training_stops_generation(tmp_path, generate):
    tiny.save(tmp_path / "model", "qwen2")
    (tmp_path / "data.jsonl").write_text(json.dumps({"question": "Why?", "answer": "So"}))
    finetune(tmp_path, "--steps 15 --lr 3e-2 --schedule constant --precision fp32")
    assert generate(tmp_path / "out", "Why?") == ("So\n", "")
    assert plain_reply(load(tmp_path / "out"), ASKED) == "So\n"
