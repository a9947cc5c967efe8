"""Options from a TOML file."""

from pathlib import Path

import pytest

from outgrow.cli import commands, main
from outgrow.llm.options import DataOptions, JobOptions


@pytest.fixture
def launched(tmp_path, monkeypatch):
    (tmp_path / "job" / "model").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(commands, "launch", (seen := []).append)
    return seen


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_win_and_paths_start_at_the_file(launched, encoding):
    text = """
        model = "model"
        data = "rows.csv"
        out = "../run"
        eval = "held.csv"
        lr = 1
        epochs = 2
        zero = 3
        memory = 1073741824
        shuffle = false
        [adapters]
        lora = 8
        lora-targets = ["q_proj", "v_proj"]
        merge = true
        seq_len = 64
    """
    Path("job/run.toml").write_text(text, encoding, newline="\r\n")
    assert main(["finetune", "--config", "job/run.toml"]) == 0
    assert main(["finetune", "a/b", "c", "--steps", "3", "--config", "job/run.toml", "--lora", "4", "--shuffle"]) == 0
    same = {"out": Path("job/../run"), "eval": Path("job/held.csv"), "lr": 1.0, "zero": "3", "memory": "1073741824"}
    same |= {"lora_targets": "q_proj,v_proj", "merge": True, "reading": DataOptions(seq_len=64)}
    assert launched == [
        JobOptions(model="job/model", data=Path("job/rows.csv"), epochs=2, lora=8, shuffle=False, **same),
        JobOptions(model="a/b", data=Path("c"), steps=3, lora=4, **same),
    ]


@pytest.mark.parametrize(("given", "meant"), [("7", 7), ("0.1", 0.1), ("'10%'", 0.1)])
def test_warm_up_is_steps_or_a_share(launched, given, meant):
    Path("run.toml").write_text(f"warmup = {given}")
    for words in (["--config", "run.toml"], ["--warmup", given.strip("'")]):
        assert main(["finetune", "m", "d", "--out", "o", *words]) == 0
    assert [repr(options.warmup) for options in launched] == [repr(meant)] * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batch_sise = 4", "Did you mean batch_size?"),
        ("learning_rate = 1e-4", "Did you mean lr?"),
        ("steps = 1.5", "steps is 1.5. Write a whole number."),
        ("steps = true", "Write a whole number"),
        ("lr = '1e-4'", "Write a number without quotes"),
        ("out = 3", "Write text in quotes"),
        ("schedule = 'steep'", "one of 'constant', 'linear', 'cosine'"),
        ("seq-len = 4\nseq_len = 8", "sets seq_len twice"),
        ("steps = 1\nepochs = 1", "Pass one of them"),
        ("\nmemory = 4GiB", "at line 2"),
        ("a = " + "[" * 10_000, "not valid TOML"),
        ("#" * (1 << 21), "over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_one_line(launched, capsys, text, message):
    Path("run.toml").write_text(text)
    assert main(["finetune", "m", "d", "--out", "o", "--config", "run.toml"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not launched


def test_several_sources_and_hub_data_sets(launched):
    Path("job/run.toml").write_text("data = ['a.csv', 'hf:org/name:train']\neval = 'hf:org/name:test'")
    assert main(["finetune", "m", "--out", "o", "--config", "job/run.toml"]) == 0
    assert launched[0].sources == (Path("job/a.csv"), Path("hf:org/name:train"))
    assert launched[0].eval == Path("hf:org/name:test")
    Path("job/a.csv").touch()
    launched[0].check_paths(writes=True)
