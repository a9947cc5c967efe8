"""`og.finetune` against the command, and what a run leaves beside its model."""

import json

import datasets
import pytest
from huggingface_hub import ModelCard

import outgrow as og
from outgrow.cli.function import finetune as og_finetune
from outgrow.errors import InputError
from tests.cli.runs import finetune, numbers
from tests.support import tiny

ROWS = [{"prompt": word, "completion": word.upper()} for word in ("tide", "moon", "salt marsh")] + [{"text": "ebb"}]
FLAGS = {"precision": "fp32", "device": "cpu", "batch_size": 2, "lora": 2, "lora_targets": ["q_proj"], "lr": 1}


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    folder = tmp_path_factory.mktemp("function")
    tiny.save(folder / "model", num_hidden_layers=1)
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return folder


@pytest.fixture(scope="module")
def by_command(place):
    flags = "--precision fp32 --device cpu --batch-size 2 --lora 2 --lora-targets q_proj --lr 1"
    return finetune(place, f"{flags} --eval {place}/data.jsonl")


@pytest.mark.parametrize("kind", ["path", "rows", "dataset"])
def test_it_is_the_command_on_a_path_on_rows_or_on_a_data_set(place, by_command, kind):
    columns = {name: [row.get(name) for row in ROWS] for name in ("prompt", "completion", "text")}
    data = {"path": place / "data.jsonl", "rows": ROWS, "dataset": datasets.Dataset.from_dict(columns)}[kind]
    result = og_finetune(place / "model", data, out=place / kind, eval=ROWS, **FLAGS)
    assert result.path == place / kind and numbers(result.metrics) == numbers(by_command)


def test_errors_are_raised_and_leave_the_process_free_for_the_next_run(place, tmp_path, monkeypatch, capsys):
    for data, flags, cause in [
        (ROWS, {"learning_rate": 1}, "Did you mean lr"),
        (ROWS, {"steps": "3"}, "a whole number"),
        (ROWS, {"report_to": "comet"}, "Pass any of tensorboard"),
        ({"train": ROWS}, {}, "one split"),
        ([{"text": b"ebb"}], {}, "row 0"),
    ]:
        with pytest.raises(InputError, match=cause):
            og_finetune(place / "model", data, tmp_path / "refused", **flags)
    with pytest.raises(og.OutgrowError, match="The loss is") as kept:
        og_finetune(place / "model", ROWS, tmp_path / "diverged", steps=9, lr=1e18, precision="fp32", memory="60GiB")
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    capsys.readouterr()
    assert len(og_finetune(place / "model", ROWS, tmp_path / "next", memory="61GiB", **FLAGS).metrics) == 2 and kept
    shown = capsys.readouterr().out
    assert "\r2/2 " in shown and "step 2/2" not in shown  # A notebook gets one bar, and no line for each step.


def test_the_model_card_is_the_hubs_kind_names_no_folder_and_replaces_nobody_elses(place, by_command, tmp_path):
    card = ModelCard.load(place / "out" / "README.md")
    assert card.data.library_name == "peft" and card.data.tags == ["outgrow", "sft", "lora"]
    assert f"{by_command[-1]['eval_loss']:.4f} at last" in card.text and str(place) not in card.content
    (tmp_path / "README.md").write_text("Mine.")
    og_finetune(place / "model", ROWS, tmp_path, **FLAGS)
    assert (tmp_path / "README.md").read_text() == "Mine."
