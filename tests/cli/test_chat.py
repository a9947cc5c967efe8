"""`outgrow chat` against transformers' `generate` on the whole conversation, turn by turn."""

import gc
import io
import sys

import pytest
import torch
import transformers

from outgrow.cli import main
from outgrow.llm.inference.replies import Replier
from outgrow.llm.models import generation
from tests.support import tiny


def user(text):
    return {"role": "user", "content": text}


def plain_chat(folder, messages, opening=(), **sampling):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    history = list(opening)
    torch.manual_seed(1)
    for message in messages:
        inputs = tokenizer.apply_chat_template([*history, message], add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=4, do_sample=bool(sampling), pad_token_id=0, **sampling)
        reply = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        history += [message, {"role": "assistant", "content": reply}]
    return "".join(f"{message['content']}\n" for message in history if message["role"] == "assistant")


@pytest.fixture
def chat(capsys, monkeypatch):
    def chat(folder, typed, *flags, status=0, terminal=False):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        for stream in (sys.stdin, sys.stdout):
            monkeypatch.setattr(stream, "isatty", lambda: terminal)
        capsys.readouterr()
        assert main(["chat", str(folder), "--max-new-tokens", "4", *flags]) == status
        gc.collect()
        return capsys.readouterr()

    return chat


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text"])
def test_replies_follow_the_whole_history(family, tmp_path, chat, monkeypatch):
    monkeypatch.setattr(generation, "PREFILL_TOKENS", 5)
    tiny.save(tmp_path, family, tie_word_embeddings=False)
    opening = [{"role": "system", "content": "Be"}]
    expected = plain_chat(tmp_path, [user("Why?"), user("A\n\nB"), user("/etc")], opening)
    expected += plain_chat(tmp_path, [user("How?")], opening)
    typed = 'Why?\r\n\n"""\nA\n\nB\n"""\n/etc\n/reset\nHow?\n/exit\nUnread\n'
    assert chat(tmp_path, typed, "--system", "Be").out == expected


def test_samples_and_takes_a_tools_result(tmp_path, chat):
    tiny.save(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE.replace("m.content", "m.content + m.role"))
    expected = plain_chat(tmp_path, [user("When?"), {"role": "tool", "content": "noon"}], temperature=0.8)
    assert chat(tmp_path, "When?\n/tool noon", "--temperature", "0.8", "--seed", "1").out == expected


def test_a_turn_reads_only_what_is_new():
    model = tiny.model(tie_word_embeddings=False)
    read = []
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: read.append(inputs[0].shape[1]))
    replier = Replier(model, generation.Sampling())
    first = list(range(10, 30))
    second = [*first, *replier.reply(first, 2), 7, 8]
    rewritten = [*first[:15], 5, 6]
    replies = [replier.reply(prompt, 2) for prompt in (second, rewritten)]
    assert read == [20, 1, 3, 1, 2, 1]
    for prompt, reply in zip((second, rewritten), replies, strict=True):
        assert reply == model.generate(torch.tensor([prompt]), max_new_tokens=2)[0, -2:].tolist()


def test_a_message_that_does_not_fit_ends_a_script_and_not_a_typed_conversation(tmp_path, chat):
    tiny.save(tmp_path)
    typed = f"{'a' * 200}\nWhy?\n"
    assert "has 128 positions" in chat(tmp_path, typed, status=2).err
    went_on = chat(tmp_path, typed, terminal=True)
    assert "left out" in went_on.err
    assert went_on.out == chat(tmp_path, "Why?\n", terminal=True).out != ""
    (tmp_path / "chat_template.jinja").unlink()
    assert "no chat template" in chat(tmp_path, "", status=2).err


def test_a_reply_cannot_steer_the_terminal(tmp_path, chat):
    tiny.save(tmp_path)
    (escape,) = tiny.tokenizer().encode("\x1b")
    transformers.GenerationConfig(sequence_bias=[[[escape], 100.0]]).save_pretrained(tmp_path)
    assert chat(tmp_path, "Why?\n", terminal=True).out == "\\x1b" * 4 + "\n"
