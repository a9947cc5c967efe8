"""`outgrow generate` against transformers' greedy text."""

import gc
import io
import json
import subprocess
import sys

import peft
import pytest
import safetensors.torch
import torch
import transformers

from outgrow.cli import main
from outgrow.llm.models import generation
from tests.cli.runs import finetune
from tests.support import tiny

ASKED = "<|user|>Why?<|end|>\n<|reply|>"


def plain_reply(model, prompt, count=12, **sampling):
    tokenizer = tiny.tokenizer()
    inputs = tokenizer(prompt, return_tensors="pt")
    output = model.eval().generate(**inputs, max_new_tokens=count, do_sample=bool(sampling), pad_token_id=0, **sampling)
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


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "mixtral"])
def test_a_reply_is_transformers_own(tmp_path, generate, monkeypatch, family):
    monkeypatch.setattr(generation, "PREFILL_TOKENS", 5)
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
    assert "--device-memory needs a GPU" in generate(tmp_path, "a", "--device=cpu", "--device-memory=1g", status=2).err
    tiny.config(vocab_size=50).save_pretrained(tmp_path)
    assert "'z' is outside the model's vocabulary" in generate(tmp_path, "z", "--no-chat", status=2).err


def test_sampling_is_transformers_own_and_only_on_request(tmp_path, generate):
    model = load(tiny.save(tmp_path))
    model.generation_config.update(do_sample=True, temperature=3.0, top_k=5)
    model.generation_config.save_pretrained(tmp_path)
    greedy = plain_reply(model, ASKED)
    assert generate(tmp_path, "Why?").out == generate(tmp_path, "Why?", "--sample", "--temperature=0").out == greedy
    replies = {greedy}
    asked = {"--sample": {"top_k": 5}, "--temperature=0.3": {"temperature": 0.3}, "--top-p=0.5": {"top_p": 0.5}}
    for flag, settings in asked.items():
        torch.manual_seed(7)
        replies.add(expected := plain_reply(model, ASKED, **settings))
        assert generate(tmp_path, "Why?", flag, "--seed", 7).out == expected
    assert len(replies) == 4
    assert generate(tmp_path, "Why?", "--sample").out != generate(tmp_path, "Why?", "--sample").out
    for flag in ("--temperature=-1", "--temperature=nan", "--top-p=0", "--top-p=1.5", "--seed=-1"):
        assert flag.partition("=")[0] in generate(tmp_path, "Why?", flag, status=2).err


def test_tools_reach_the_template_or_are_refused(tmp_path, generate):
    model = load(tiny.save(tmp_path, tie_word_embeddings=False))
    (file := tmp_path / "tools.json").write_text('[\n{"name": "clock"}\n]\n', encoding="utf-8-sig")
    assert "no place for tools" in generate(tmp_path, "Why?", "--tools", file, status=2).err
    assert "needs a chat template" in generate(tmp_path, "Why?", "--tools", file, "--no-chat", status=2).err
    (tmp_path / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE + "{{ tools[0].function.name if tools }}")
    assert generate(tmp_path, "Why?", "--tools", file).out == plain_reply(model, ASKED + "clock")
    for text, cause in (("[{", "tools.json, line 1"), ("[]", "list of schemas"), ('{"a": 1}', "list of schemas")):
        file.write_text(text)
        assert cause in generate(tmp_path, "Why?", "--tools", file, status=2).err
    assert "Cannot read --tools" in generate(tmp_path, "Why?", "--tools", tmp_path / "none", status=2).err


def test_the_gpu_that_is_named_becomes_the_current_one(tmp_path, generate, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", (current := []).append)
    assert "no config.json" in generate(tmp_path, "Why?", "--device", "cuda:1", status=2).err
    assert current == [torch.device("cuda:1")]


def test_an_adapter_is_put_on_its_base(tmp_path, generate):
    base = load(tiny.save(tmp_path / "base", "qwen2"))
    unadapted = plain_reply(base, ASKED)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, modules_to_save=["lm_head"])
    adapted = peft.get_peft_model(base, config)
    adapted.save_pretrained(tmp_path / "adapter")
    assert generate(tmp_path / "adapter", "Why?").out == plain_reply(adapted, ASKED) != unadapted
    tensors = safetensors.torch.load((file := tmp_path / "adapter" / "adapter_model.safetensors").read_bytes())
    stray = {"base_model.model.model.layers.9.mlp.up_proj.lora_A.weight": torch.ones(2, 16)}
    file.write_bytes(safetensors.torch.save(tensors | stray))
    assert "holds base_model.model.model.layers.9." in generate(tmp_path / "adapter", "Why?", status=2).err
    del tensors[max(tensors)]
    file.write_bytes(safetensors.torch.save(tensors))
    assert "lacks" in generate(tmp_path / "adapter", "Why?", status=2).err
    (tmp_path / "base").rename(tmp_path / "moved")
    assert "needs its base model" in generate(tmp_path / "adapter", "Why?", status=2).err


def test_the_token_that_ends_replies_in_training_stops_generation(tmp_path, generate):
    tiny.save(tmp_path / "model", "qwen2")
    (tmp_path / "data.jsonl").write_text(json.dumps({"question": "Why?", "answer": "So"}))
    finetune(tmp_path, "--steps 15 --lr 3e-2 --schedule constant --precision fp32")
    assert generate(tmp_path / "out", "Why?") == ("So\n", "")
    assert plain_reply(load(tmp_path / "out"), ASKED) == "So\n"


WITHIN_THE_QUOTE = """
import contextlib, io, re, sys
from outgrow import system
from outgrow.cli import main
words = ["generate", sys.argv[1], "Why?", "--max-new-tokens", "2", "--device", "cpu", "--disk", sys.argv[1], "--memory"]
with contextlib.redirect_stderr(io.StringIO()) as refusal:
    assert main([*words, "1MiB"]) == 2
least = int(re.search(r"at least (\\d+)MiB", refusal.getvalue())[1])
assert main([*words, f"{least}MiB"]) == 0
sys.stdin = io.TextIOWrapper(io.BytesIO(b"a b " * 250_000))
assert main([*words[:2], "-", *words[3:], f"{least}MiB"]) == 2
assert system.peak_resident_bytes() <= least << 20

words = ["eval", words[1], f"{words[1]}/data.jsonl", "--generate", "--baseline", words[1], *words[3:]]
with contextlib.redirect_stderr(io.StringIO()) as refusal:
    assert main([*words, "1MiB"]) == 2
least = int(re.search(r"at least (\\d+)MiB", refusal.getvalue())[1])
assert main([*words, f"{least}MiB"]) == 0
assert system.peak_resident_bytes() <= least << 20
"""


def test_the_quoted_budget_holds_for_a_model_that_does_not_fit_it_and_a_prompt_that_is_refused(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 10_000, "num_hidden_layers": 4}
    with torch.device("meta"):
        model = tiny.model("qwen2", **sizes)
    zeros = {name: torch.zeros(value.shape, dtype=torch.bfloat16) for name, value in model.state_dict().items()}
    safetensors.torch.save_file(zeros, tmp_path / "model.safetensors")
    model.config.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    (tmp_path / "data.jsonl").write_text('{"question": "Why?", "answer": "So"}\n' * 3)
    subprocess.run([sys.executable, "-c", WITHIN_THE_QUOTE, tmp_path], check=True)
    (tmp_path / "model.safetensors").unlink()
