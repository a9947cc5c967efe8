"""The command against a plain PyTorch loop."""

import json
import re
import signal

import pytest
import torch
import transformers
from torch.testing import assert_close

from outgrow.cli import main
from outgrow.integrations.causal_loss import CausalLoss
from tests.cli.runs import PLAIN, arguments, finetune, metrics, plain_loss, plain_run, write_rows
from tests.support import tiny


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
def test_each_familys_own_gradients_with_logits_held_only_where_it_needs_them(tmp_path, family):
    plain, model, rows = tiny.model(family), tiny.model(family), write_rows(tmp_path / "data.jsonl", [30, 4, 17])
    loss = CausalLoss(model)
    assert loss.chunked == (family != "phi")
    got, want = loss([row["input_ids"] for row in rows], [row["labels"] for row in rows]), plain_loss(plain, rows)
    assert_close(got, want)
    gradients = (torch.autograd.grad(each, list(of.parameters())) for each, of in ((got, model), (want, plain)))
    assert_close(*gradients, rtol=1e-4, atol=1e-5)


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
    assert capsys.readouterr().err.endswith("nan at step 1. No weight has changed yet, so check the model's files.\n")
    assert not (tmp_path / "out" / "model.safetensors").exists()


@pytest.mark.parametrize(("precision", "more"), [("fp32", ""), ("bf16", ", or pass --precision fp32")])
def test_a_run_that_diverges_is_advised_only_what_it_has_not_tried(tmp_path, capsys, precision, more):
    tiny.model(num_hidden_layers=1).save_pretrained(tmp_path / "model")
    write_rows(tmp_path / "data.jsonl", [8])
    assert main(arguments(tmp_path, f"{PLAIN} --lr 1e18 --steps 9 --precision {precision}")) == 1
    assert capsys.readouterr().err.endswith(f". Try a lower --lr{more}.\n")


def test_a_run_that_ends_far_worse_says_so(tmp_path, capsys):
    tiny.model(num_hidden_layers=1).save_pretrained(tmp_path / "model")
    write_rows(tmp_path / "data.jsonl", [8, 8])
    first, last = finetune(tmp_path, f"{PLAIN} --lr 1 --weight-decay 0 --steps 2 --eval 0.5")
    warning = f"The held-out loss rose from {first['initial_eval_loss']:.4f} to {last['eval_loss']:.4f}"
    assert warning in capsys.readouterr().out and warning in (tmp_path / "out" / "report.html").read_text()


def test_ctrl_c_is_one_line_and_keeps_the_metrics(tmp_path, capsys, monkeypatch):
    tiny.model().save_pretrained(tmp_path / "model")
    write_rows(tmp_path / "data.jsonl", [8])
    monkeypatch.setattr(
        "outgrow.llm.run.job.export_tuned", lambda *_, **__: signal.default_int_handler(signal.SIGINT, None)
    )
    assert main(arguments(tmp_path, PLAIN)) == 1
    assert capsys.readouterr().err.endswith("outgrow: Interrupted.\n") and len(metrics(tmp_path / "out")) == 1


def test_two_sources_train_as_one_file_and_a_resumed_run_keeps_its_task(tmp_path):
    tiny.save(tmp_path / "model", num_hidden_layers=1)
    rows = [{"prompt": word, "chosen": word * 2, "rejected": "no"} for word in ("one", "three")]
    lines = [json.dumps({"prompt": row["prompt"], "completion": row["chosen"]}) for row in rows]
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    for name, row in zip("ab", rows, strict=True):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps(row))
    flags = f"{PLAIN} --batch-size 1 --save-every 1 --resume"
    words = ["finetune", *(f"{tmp_path}/{name}" for name in ("model", "a.jsonl", "b.jsonl")), f"--out={tmp_path}/two"]
    for more in ("--task sft --steps 1", "--steps 2"):
        assert main([*words, *flags.split(), *more.split()]) == 0
    assert [step["loss"] for step in metrics(tmp_path / "two")] == [step["loss"] for step in finetune(tmp_path, flags)]
