"""DPO through the command, against TRL's DPOTrainer."""

import json
from unittest import mock

import datasets
import peft
import pytest
import torch
import transformers
import trl
from torch.testing import assert_close

from outgrow.cli import main
from outgrow.integrations.causal_loss import CausalLoss
from outgrow.llm.data.examples import IGNORED, TokenPair, Tokens
from outgrow.llm.run import reference
from outgrow.llm.tasks.preference import DirectPreference
from tests import ranks
from tests.cli.runs import PLAIN, arguments, assert_same_run, finetune, metrics, spill_in_turns, weights, write_pairs
from tests.support import tiny

FLAGS = f"{PLAIN} --weight-decay 0 --batch-size 3 --beta 0.3 --seed 5 --export-dtype fp32"
WORDS = ["tide", "moon and sun", "a", "salt marsh", "gull", "low water", "sand", "ebb"]
ROWS = [
    {
        "prompt": [{"role": "user", "content": word}],
        "chosen": [{"role": "assistant", "content": word.upper()}],
        "rejected": [{"role": "assistant", "content": other}],
    }
    for word, other in zip(WORDS, WORDS[::-1], strict=True)
]


def trainer_for(model, folder):
    settings = {"beta": 0.3, "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    data = datasets.Dataset.from_list(ROWS)
    config = trl.DPOConfig(str(folder / "trl"), **settings)
    return trl.DPOTrainer(model, args=config, train_dataset=data, processing_class=tiny.tokenizer())


def trl_run(folder, adapt=lambda model: model):
    """The trained model, and each step's loss, gradient norm and margin."""
    trainer = trainer_for(adapt(transformers.AutoModelForCausalLM.from_pretrained(folder / "model")), folder)
    model = trainer.model.train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0)
    history = []
    for start in range(0, len(ROWS), 3):
        loss = trainer.compute_loss(model, trainer.data_collator(trainer.train_dataset.to_list()[start : start + 3]))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        logged = trainer._metrics["train"]
        history.append((loss.item(), norm.item(), logged["rewards/margins"][-1], logged["rewards/accuracies"][-1]))
        optimizer.step()
        optimizer.zero_grad()
    return model, history


def assert_follows(out, history):
    got = [(s["loss"], s["grad_norm"], s["reward_margin"], s["reward_accuracy"]) for s in metrics(out)]
    assert_close(got[0][:3], history[0][:3], rtol=1e-3, atol=2e-5)  # where all margins are 0, rounding sets their signs
    assert_close(got[1:], history[1:], rtol=1e-3, atol=2e-5)


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dpo")
    tiny.save(folder / "model", num_key_value_heads=2)
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return folder


@pytest.fixture(scope="module")
def full(place):
    return trl_run(place)


@pytest.mark.parametrize("family", ["mixtral", "gemma2", "phi"])
def test_loss_and_gradients_are_trls(tmp_path, family):
    tiny.save(tmp_path / "model", family)
    theirs, ours = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model") for _ in range(2))
    trainer = trainer_for(theirs, tmp_path)
    examples = trainer.train_dataset.to_list()

    def tokens(example, side):
        prompt, reply = example["prompt_ids"], example[f"{side}_ids"]
        return Tokens(prompt + reply, [IGNORED] * len(prompt) + reply)

    rows = [TokenPair(tokens(example, "chosen"), tokens(example, "rejected")) for example in examples]
    task = DirectPreference(0.3)
    with torch.no_grad():
        before = task.reference(CausalLoss(ours), rows)
        for model in (theirs, ours):
            model.get_input_embeddings().weight.mul_(1.2)
    got, reported = task.loss(CausalLoss(ours), rows, before)
    want = trainer.compute_loss(theirs.train(), trainer.data_collator(examples))
    assert_close(got, want, rtol=1e-4, atol=0)
    assert reported["reward_accuracy"] == trainer._metrics["train"]["rewards/accuracies"][-1]
    gradients = (torch.autograd.grad(loss, list(model.parameters())) for loss, model in ((got, ours), (want, theirs)))
    assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("spills", [False, True])
def test_a_full_run_is_trls(place, full, spills, monkeypatch, capsys):
    if spills:
        spill_in_turns(monkeypatch)
    steps = finetune(place, f"{FLAGS} --micro-batch-size 2 --eval {place}/data.jsonl", f"full{spills}")
    assert_follows(place / f"full{spills}", full[1])
    assert bool(steps[-1]["peak_disk_bytes"]) == spills
    assert steps[0]["initial_eval_loss"] == pytest.approx(0.693147, abs=1e-5) and steps[-1]["eval_reward_margin"] > 0
    assert f"reward accuracy {steps[-1]['eval_reward_accuracy']:.4f}" in capsys.readouterr().out
    assert "<h2>Held-out reward accuracy</h2>" in (place / f"full{spills}" / "report.html").read_text()


def test_so_is_a_new_adapter(place):
    def adapt(model):
        torch.manual_seed(5)
        return peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))

    finetune(place, f"{FLAGS} --lora 4", "lora")
    model, history = trl_run(place, adapt)
    assert_follows(place / "lora", history)
    assert_close(weights(place / "lora"), peft.get_peft_model_state_dict(model), rtol=1e-3, atol=5e-5)


@pytest.mark.parametrize("flags", ["--zero 3 --micro-batch-size 1", "--tp 2"])
def test_so_are_ranks(place, full, flags):
    ranks.run(2, finetune, place, f"{FLAGS} {flags}", f"ranks{flags[2]}")
    assert_follows(place / f"ranks{flags[2]}", full[1])


def test_a_run_scores_only_the_rows_that_it_takes_and_each_once(tmp_path, capsys):
    tiny.model("gpt2", n_layer=1, resid_pdrop=0.5).save_pretrained(tmp_path / "model")
    write_pairs(tmp_path / "data.jsonl", range(4, 11))
    flags = "--precision fp32 --device cpu --schedule constant --warmup 0 --batch-size 2 --save-every 9 --resume"
    first, *_ = finetune(tmp_path, f"{flags} --steps 5", "unbroken")
    assert first["lr"] == 1e-6 and abs(first["reward_margin"]) < 1e-6  # so dropout is off
    scored = []

    def note(job, data, numbers, real=reference.compute_reference):
        scored.extend(numbers)
        return real(job, data, numbers)

    with mock.patch.object(reference, "compute_reference", note):
        finetune(tmp_path, f"{flags} --steps 2")
        assert len(scored) == 4
        finetune(tmp_path, f"{flags} --steps 5")
    assert sorted(scored) == list(range(7))
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")
    assert main(arguments(tmp_path, f"{flags} --steps 6 --task sft")) == 2
    assert "holds another run: --task was dpo and is sft" in capsys.readouterr().err
    assert main(arguments(tmp_path, "--task sft --beta 0.2", "other")) == 2
    assert "--beta is for DPO" in capsys.readouterr().err
