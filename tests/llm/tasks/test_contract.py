"""What every task must do, and what a run does for any task."""

import random
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close

from outgrow.cli import main
from outgrow.integrations.causal_loss import CausalLoss
from outgrow.llm.data.examples import IGNORED, TokenPair, Tokens
from outgrow.llm.options import JobOptions
from outgrow.llm.run import job, loop
from outgrow.llm.tasks import TASKS
from outgrow.llm.tasks.supervised import Supervised
from tests import ranks
from tests.cli.runs import PLAIN, arguments, finetune, metrics, plain_loss, write_rows
from tests.support import tiny


class Gain(Supervised):
    """Uses the whole seam: a mean over rows, of how far each row's loss has moved since the run began."""

    reference_size = 1

    def weight(self, rows):
        return len(rows)

    def reference(self, model, rows):
        return torch.stack([model([row.input_ids], [row.labels]) for row in rows])[:, None]

    def loss(self, model, rows, reference):
        return (self.reference(model, rows) - reference).mean(), {"start": reference.mean().item()}


def sequence(length):
    ids = random.Random(length).choices(range(tiny.VOCAB), k=length)
    return Tokens(ids, [IGNORED, IGNORED, *ids[2:]])


def pair(length):
    return TokenPair(sequence(length), sequence(length + 3))


ROW_MAKERS = {"sft": sequence, "dpo": pair, "gain": sequence}


@pytest.mark.parametrize("name", [*TASKS, "gain"])
def test_any_split_into_micro_batches_gives_the_same_loss_metrics_and_gradients(name):
    task = Gain() if name == "gain" else TASKS[name](JobOptions(model="model", data=None, out=Path()))
    rows = [ROW_MAKERS[name](length) for length in (9, 4, 17)]
    model = tiny.model()
    loss_of = CausalLoss(model)
    with torch.no_grad():
        reference = task.reference(loss_of, rows)
        assert reference.shape == (3, task.reference_size)
        assert_close(task.reference(loss_of, rows[1:2]), reference[1:2])
        model.model.norm.weight.mul_(1.5)

    def step(*parts):
        total = {}
        for part in parts:
            loss, reported = task.loss(loss_of, rows[part], reference[part])
            gradients = torch.autograd.grad(loss, list(model.parameters()))
            for key, value in {"loss": loss, **reported, **dict(enumerate(gradients))}.items():
                total[key] = total.get(key, 0) + value * task.weight(rows[part]) / task.weight(rows)
        return total

    assert_close(step(slice(0, 1), slice(1, 3)), step(slice(0, 3)), rtol=1e-4, atol=1e-5)
    assert task.weight([]) == 0 and task.loss(loss_of, [task.filler], reference[:1])[0].isfinite()
    assert all(task.sequences(row)[0].targets for row in rows) and task.lr > 0 and task.lora_lr > 0


def _stopped_and_resumed(folder, flags):
    def interrupted(*args, train=loop.train):
        signal.raise_signal(signal.SIGINT)
        return train(*args)

    with mock.patch.object(job, "TASKS", {"sft": lambda options: Gain()}):
        with mock.patch.object(loop, "train", interrupted):
            assert main(arguments(folder, flags)) == 1
        with mock.patch("outgrow.llm.run.reference.compute_reference", side_effect=AssertionError):
            finetune(folder, f"{flags} --resume")


@pytest.mark.parametrize("count", [1, 2])
def test_a_run_computes_the_reference_once_keeps_it_and_logs_the_tasks_metrics(tmp_path, count):
    tiny.model(num_hidden_layers=1).save_pretrained(tmp_path / "model")
    rows = write_rows(tmp_path / "data.jsonl", [9, 4, 17])
    flags = f"{PLAIN} --zero 0 --batch-size 2 --epochs 2 --eval {tmp_path}/data.jsonl"
    if count == 1:
        _stopped_and_resumed(tmp_path, flags)
    else:
        ranks.run(count, _stopped_and_resumed, tmp_path, flags)
    before, after = (
        np.array([plain_loss(model, [row]).item() for row in rows])
        for model in map(transformers.AutoModelForCausalLM.from_pretrained, (tmp_path / "model", tmp_path / "out"))
    )
    steps = metrics(tmp_path / "out")
    assert [step["start"] for step in steps] == pytest.approx([before[:2].mean(), before[2]] * 2, rel=1e-5)
    assert steps[-1]["eval_start"] == pytest.approx(before.mean(), rel=1e-5)
    assert steps[-1]["eval_loss"] == pytest.approx((after - before).mean(), abs=1e-4)
    assert "<h2>Held-out start</h2>" in (tmp_path / "out" / "report.html").read_text()
