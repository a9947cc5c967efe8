"""The command against a plain PyTorch loop."""

import gc
import json
import os
import pty
import random
import re
import signal
import subprocess
import sys
import time

import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from outgrow.cli import main
from outgrow.finetune.loss import CausalLoss
from outgrow.memory import MIB, parse_size
from tests.finetune import tiny

PLAIN = "--precision fp32 --device cpu --no-shuffle --schedule constant --warmup 0 --lr 1e-3 --weight-decay 20"


def write_rows(path, lengths, vocab=tiny.VOCAB):
    """The first half of each row is a prompt."""
    generator, rows = random.Random(0), []
    for length in lengths:
        ids = [generator.randrange(vocab) for _ in range(length)]
        rows.append({"input_ids": ids, "labels": [-100] * (length // 2) + ids[length // 2 :]})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def plain_loss(model, rows):
    def padded(values, filler):
        return pad_sequence([torch.tensor(value) for value in values], batch_first=True, padding_value=filler)

    ids, labels = padded([row["input_ids"] for row in rows], 0), padded([row["labels"] for row in rows], -100)
    mask = padded([[1] * len(row["input_ids"]) for row in rows], 0)
    return model(input_ids=ids, labels=labels, attention_mask=mask).loss


def plain_run(folder, rows, batch_size):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    decayed, spared = ([p for p in model.parameters() if (p.ndim > 1) == matrix] for matrix in (True, False))
    optimizer = torch.optim.AdamW([{"params": decayed}, {"params": spared, "weight_decay": 0}], 1e-3, weight_decay=20)
    history = []
    for start in range(0, len(rows), batch_size):
        loss = plain_loss(model, rows[start : start + batch_size])
        loss.backward()
        history.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()))
        optimizer.step()
        optimizer.zero_grad()
    return model, history


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def arguments(folder, flags, out="out"):
    return ["finetune", f"{folder}/model", f"{folder}/data.jsonl", "--out", f"{folder}/{out}", *flags.split()]


def finetune(folder, flags, out="out"):
    status = main(arguments(folder, flags, out))
    gc.collect()  # A process has one budget for as long as a model lives.
    assert status == 0
    return metrics(folder / out)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_trains_as_in_plain_pytorch(tmp_path, family):
    tiny.save(tmp_path / "model", family)
    rows = write_rows(tmp_path / "data.jsonl", [30, 4, 17, 9, 2, 25, 25, 12, 7, 30, 3])
    # A router's balance is not a mean over tokens, so it depends on the micro-batches.
    got = finetune(tmp_path, f"{PLAIN} --batch-size 4 --micro-batch-size {4 if family == 'mixtral' else 3}")
    model, want = plain_run(tmp_path / "model", rows, 4)
    assert_close([(step["loss"], step["grad_norm"]) for step in got], want, rtol=1e-4, atol=0)
    assert [(step["step"], step["tokens"], step["lr"]) for step in got] == [(1, 31, 1e-3), (2, 33, 1e-3), (3, 21, 1e-3)]
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_close(plain_loss(exported, rows), plain_loss(model, rows), rtol=1e-4, atol=0)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logits_are_held_only_where_the_model_needs_them(family):
    with torch.device("meta"):
        model = tiny.model(family)
    assert CausalLoss(model).chunked == (family not in ("gemma2", "phi"))


def test_text_with_evaluation_epochs_and_an_export_in_the_sources_dtype(tmp_path, capsys):
    tiny.save(tmp_path / "model", dtype=torch.bfloat16)
    (tmp_path / "data.jsonl").write_text(3 * (json.dumps({"text": "abc" * 42 + "a"}) + "\n"))
    flags = "--seq-len 32 --batch-size 4 --epochs 2 --lr 1e-2 --eval 0.25 --precision fp32"
    got = finetune(tmp_path, flags)
    assert [step["tokens"] for step in got] == [124, 124, 31] * 2
    assert [step["step"] for step in got if "eval_loss" in step] == [3, 6]
    assert got[-1]["eval_loss"] < got[0]["initial_eval_loss"] - 0.5
    assert re.search(
        r"^step 6/6  loss [\d.]+  [\d,]+ tokens/s  memory \S+  0:00:00 left$", capsys.readouterr().out, re.M
    )
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.bfloat16
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tiny.CHAT_TEMPLATE


def test_held_out_loss_is_the_mean_over_its_targets_without_dropout(tmp_path):
    tiny.model("gpt2", resid_pdrop=0.5).save_pretrained(tmp_path / "model")  # and no tokenizer
    rows = write_rows(tmp_path / "data.jsonl", [30, 4, 17, 9, 20])
    flags = f"{PLAIN} --steps 2 --micro-batch-size 2 --eval {tmp_path}/data.jsonl --export-dtype fp32"
    got = finetune(tmp_path, flags)
    models = [transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("model", "out")]
    want = [plain_loss(model, rows).item() for model in models]
    assert [got[0]["initial_eval_loss"], got[1]["eval_loss"]] == pytest.approx(want, rel=1e-4)
    again, reseeded = finetune(tmp_path, flags, "again"), finetune(tmp_path, f"{flags} --seed 1", "reseeded")
    assert got[1]["loss"] == again[1]["loss"] != reseeded[1]["loss"]


@pytest.mark.parametrize(
    "flags",
    ["--precision bf16", "--precision fp16 --max-grad-norm 0", "--precision auto --state-bits 8 --export-dtype fp16"],
)
def test_fewer_bits_follow_fp32(tmp_path, flags):
    tiny.save(tmp_path / "model")
    rows = write_rows(tmp_path / "data.jsonl", [30] * 12)
    got = finetune(tmp_path, f"{PLAIN} --batch-size 4 {flags}")
    assert_close(
        [(s["loss"], s["grad_norm"]) for s in got], plain_run(tmp_path / "model", rows, 4)[1], rtol=0.05, atol=0
    )


def test_a_loss_that_is_not_finite_stops_the_run(tmp_path, capsys):
    model = tiny.model()
    model.model.norm.weight.data[0] = torch.nan
    model.save_pretrained(tmp_path / "model")
    write_rows(tmp_path / "data.jsonl", [8])
    assert main(arguments(tmp_path, PLAIN)) == 1
    assert "The loss is nan at step 1" in capsys.readouterr().err
    assert not (tmp_path / "out" / "model.safetensors").exists()


def test_ctrl_c_is_one_line_and_keeps_the_metrics(tmp_path, capsys, monkeypatch):
    tiny.model().save_pretrained(tmp_path / "model")
    write_rows(tmp_path / "data.jsonl", [8])
    monkeypatch.setattr("outgrow.export", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    assert main(arguments(tmp_path, PLAIN)) == 1
    assert capsys.readouterr().err.endswith("outgrow: Interrupted.\n") and len(metrics(tmp_path / "out")) == 1


def run_measured(command):
    """On a terminal. Returns status, output, and the last peak that the kernel reported."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen(
        [sys.executable, "-m", "outgrow", *command], stdout=theirs, stderr=theirs, env=environment
    )
    os.set_blocking(ours, False)
    peak, output = 0, b""
    with open(ours, "rb", 0) as terminal, open(theirs, "wb"):
        while process.poll() is None:
            with open(f"/proc/{process.pid}/status") as status:
                peak = max([peak, *(int(kib) << 10 for kib in re.findall(r"VmHWM:\s*(\d+)", status.read()))])
            output += terminal.read(1 << 16) or b""
            time.sleep(0.01)
        output += terminal.read(1 << 16) or b""
    return process.returncode, output.decode(), peak


@pytest.mark.skipif(sys.platform != "linux", reason="reads VmHWM")
def test_the_least_budget_that_a_refusal_names_works(tmp_path):
    sizes = {
        "vocab_size": 40_000,
        "hidden_size": 384,
        "intermediate_size": 1024,
        "head_dim": 64,
        "num_hidden_layers": 4,
    }
    tiny.save(tmp_path / "model", initializer_range=0.02, **sizes)  # 21M parameters: 320 MiB with gradients and state
    rows = write_rows(tmp_path / "data.jsonl", [128] * 4, sizes["vocab_size"])
    flags = f"{PLAIN} --batch-size 2 --disk {tmp_path}/spill --memory"
    status, output, start_peak = run_measured(arguments(tmp_path, f"{flags} 64MiB"))
    assert status == 2 and not (tmp_path / "out").exists()
    least = re.search(r"at least (\S+B)", output)[1]
    assert parse_size(least) < start_peak + 320 * MIB

    status, output, peak = run_measured(arguments(tmp_path, f"{flags} {least}"))
    assert status == 0, output
    assert start_peak < peak <= parse_size(least)
    assert "━" in output and "tokens/s" in output and "step 1/2" not in output
    assert not list((tmp_path / "spill").iterdir())
    got = [(step["loss"], step["grad_norm"]) for step in metrics(tmp_path / "out")]
    assert_close(got, plain_run(tmp_path / "model", rows, 2)[1], rtol=1e-3, atol=0)
