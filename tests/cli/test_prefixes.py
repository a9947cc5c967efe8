"""The command on rows that share a prefix."""

import json
import random

import pytest
import transformers
from torch.testing import assert_close

from outgrow.cli import main
from tests.cli.runs import PLAIN, finetune, plain_loss, plain_run
from tests.support import tiny


@pytest.fixture
def rows(tmp_path):
    """Eight rows of 32 tokens, of which they share 24."""
    tiny.save(tmp_path / "model")
    prefix = random.Random(0).choices(range(tiny.VOCAB), k=24)
    ids = [prefix + list(range(start, start + 8)) for start in range(8)]
    rows = [{"input_ids": row, "labels": [-100] * 16 + row[16:]} for row in ids]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


@pytest.fixture
def tokens_read(monkeypatch):
    """Of each call of the backbone with real weights or without."""
    counts = []

    def forward(self, input_ids=None, *args, real=transformers.LlamaModel.forward, **kwargs):
        counts.append(input_ids.numel())
        return real(self, input_ids, *args, **kwargs)

    monkeypatch.setattr(transformers.LlamaModel, "forward", forward)
    return counts


def test_steps_and_evaluation_read_the_prefix_once_as_the_plan_says(tmp_path, rows, tokens_read, capsys):
    flags = f"{PLAIN} --batch-size 4 --eval {tmp_path}/data.jsonl"
    got = finetune(tmp_path, flags)
    assert "Rows are packed; shared prefixes spare 56% of the tokens." in capsys.readouterr().out
    # After the dry run: the held-out rows in two passes, two steps, and the held-out rows again.
    assert tokens_read[1:7] == [24 + 5 * 8, 24 + 3 * 8, 24 + 4 * 8, 24 + 4 * 8, 24 + 5 * 8, 24 + 3 * 8]
    model, want = plain_run(tmp_path / "model", rows, 4)
    assert_close([(step["loss"], step["grad_norm"]) for step in got], want, rtol=1e-4, atol=0)
    assert got[-1]["eval_loss"] == pytest.approx(plain_loss(model, rows).item(), rel=1e-4)

    assert main(["plan", f"{tmp_path}/model", f"{tmp_path}/data.jsonl", *flags.split(), "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["packed"], plan["micro_batches"], plan["micro_batch_size"]) == (True, 1, 2)
    assert plan["computed_token_share"] == pytest.approx(56 / 128)


def test_the_plan_says_why_rows_stay_padded(tmp_path, rows, capsys):
    words = ["plan", f"{tmp_path}/model", f"{tmp_path}/data.jsonl", "--lora", "2", "--lora-dropout", "0.1"]
    assert main([*words, *PLAIN.split()]) == 0
    assert "padded, with no prefix shared, since the model has dropout" in capsys.readouterr().out
