"""`outgrow eval` against transformers' own loss and `generate`, row by row."""

import gc
import json
import math
import runpy
import subprocess
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers

from outgrow.cli import main
from outgrow.llm.inference import scores
from tests.cli.runs import plain_loss, write_rows
from tests.support import tiny


@pytest.fixture
def evaluate(capsys, tmp_path):
    def evaluate(model, *words, status=0):
        capsys.readouterr()
        assert main(["eval", str(model), str(tmp_path / "data.jsonl"), *map(str, words)]) == status
        gc.collect()
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in words else printed

    return evaluate


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def write(folder, rows):
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(("family", "flags"), [("gemma2", []), ("phi", ["--micro-batch-size", 2]), ("mixtral", [])])
def test_the_loss_is_the_mean_over_all_targets(family, flags, tmp_path, evaluate, monkeypatch):
    monkeypatch.setattr(scores, "_WINDOW_ROWS", 3)
    tiny.model(family).save_pretrained(tmp_path / "model")
    rows = write_rows(tmp_path / "data.jsonl", [9, 30, 4, 17, 12])
    model = load(tmp_path / "model")
    model.config.output_router_logits = False
    loss = plain_loss(model, rows).item()
    expected = {"loss": loss, "perplexity": math.exp(loss), "tokens": 37}
    result = evaluate(tmp_path / "model", "--json", *flags)
    assert result.pop("model") == str(tmp_path / "model")
    assert result == pytest.approx(expected, rel=1e-4)


def test_an_adapter_stands_beside_its_baseline(tmp_path, evaluate):
    base = load(tiny.save(tmp_path / "base", "qwen2"))
    rows = write_rows(tmp_path / "data.jsonl", [9, 14])
    before = plain_loss(base, rows).item()
    whole = {"modules_to_save": ["lm_head"], "bias": "all"}
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules="all-linear", **whole))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(tmp_path / "adapter")
    after = plain_loss(adapted, rows).item()
    result = evaluate(tmp_path / "adapter", "--baseline", tmp_path / "base", "--json")
    assert (result["loss"], result["baseline"]["loss"]) == pytest.approx((after, before), rel=1e-5)
    table = evaluate(tmp_path / "adapter", "--baseline", tmp_path / "base").out.splitlines()
    assert [float(cell) for cell in table[1].split()[1:]] == pytest.approx([after, before], abs=1e-4)


def test_a_quantised_model_has_the_loss_of_bitsandbytes_values(tmp_path, evaluate):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model = load(tiny.save(tmp_path / "model"))
    rows = write_rows(tmp_path / "data.jsonl", [9, 14])
    exact = plain_loss(model, rows).item()
    for weight in (parameter for parameter in model.model.layers.parameters() if parameter.ndim == 2):
        weight.data = dequantize_4bit(*quantize_4bit(weight.data, quant_type="nf4", compress_statistics=True))
    loss = evaluate(tmp_path / "model", "--quantize", "nf4", "--json")["loss"]
    assert loss == pytest.approx(plain_loss(model, rows).item(), rel=1e-4)
    assert loss != pytest.approx(exact, rel=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text"])
def test_replies_are_transformers_own_and_share_their_passes(family, tmp_path, evaluate, monkeypatch):
    model = load(tiny.save(tmp_path / "model", family, tie_word_embeddings=False))
    prompts = [list(range(10, 10 + length)) for length in (7, 2, 125, 12, 4)]
    ends = [tiny.EOS, model.generate(torch.tensor(prompts[:1]), max_new_tokens=2)[0, -1].item()]
    model.generation_config.update(eos_token_id=ends, repetition_penalty=1.3)
    model.generation_config.save_pretrained(tmp_path / "model")
    replies = [model.generate(torch.tensor([p]), max_new_tokens=min(5, 128 - len(p)))[0, len(p) :] for p in prompts]
    replies = [reply.tolist() for reply in replies]
    pairs = zip(prompts, [*replies[:3], [40, 41], [42]], strict=True)
    write(tmp_path, [{"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply} for prompt, reply in pairs])
    groups = []
    together = scores.greedy_together
    monkeypatch.setattr(scores, "greedy_together", lambda *args: groups.append(len(args[1])) or together(*args))
    result = evaluate(tmp_path / "model", "--generate", "--max-new-tokens", 5, "--json")
    texts = [text.strip() for text in tiny.tokenizer().batch_decode(replies, skip_special_tokens=True)]
    assert [row["reply"] for row in result["replies"]] == texts
    assert [row["match"] for row in result["replies"]] == [True, True, True, False, False]
    assert (result["exact_match"], groups) == (0.6, [4, 1])


def test_a_chats_last_reply_is_asked_for_and_shown_as_text(tmp_path, evaluate):
    tiny.save(tmp_path / "model")
    turns = zip(["user", "assistant"] * 2, ["A", "B", "C", "\x1b[2J"], strict=True)
    write(tmp_path, [{"messages": [{"role": role, "content": text} for role, text in turns]}])
    printed = evaluate(tmp_path / "model", "--generate").out
    assert "<|reply|>B<|end|>\\n<|user|>C<|end|>\\n<|reply|>\nexpected  \\x1b[2J\n" in printed
    assert "\x1b" not in printed


def test_refusals_name_the_way_out(tmp_path, evaluate):
    model = tiny.save(tmp_path / "model")
    assert "no data file" in evaluate(model, status=2).err
    write(tmp_path, [{"text": "Running text."}])
    assert "--generate needs prompts" in evaluate(model, "--generate", status=2).err
    assert "Pass --generate too" in evaluate(model, "--max-new-tokens", 3, status=2).err
    assert "needs at least" in evaluate(model, "--memory", "1MiB", status=2).err
    assert "no config.json" in evaluate(model, "--baseline", tmp_path, status=2).err


def test_the_demo_trains_and_compares(tmp_path, monkeypatch, capsys):
    def run_here(words, stdout):
        status = main(words[3:-2])  # The suite's own process may be past the demo's budget.
        gc.collect()
        return subprocess.CompletedProcess(words, status, capsys.readouterr().out.splitlines()[-1] if stdout else None)

    tiny.save(tmp_path / "model")
    demo = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "demo.py"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(demo["outgrow"].__globals__, "subprocess", mock.Mock(run=run_here))
    monkeypatch.setattr("sys.argv", ["demo", "--model", "model", "--rows", "8", "--tests", "2"])
    demo["main"]()
    printed = capsys.readouterr().out
    assert printed.count("before  wrong") == printed.count("after   wrong") == 2
    assert "before  0%" in printed
