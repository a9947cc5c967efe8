"""Refusals, and the data command."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
import typer

from outgrow.cli import main
from outgrow.cli.commands import app
from tests.support import tiny


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    tiny.save(folder / "model")
    for name in ("pickled", "cut", "bare", "quantised", "custom"):
        tiny.config().save_pretrained(folder / name)
    torch.save({}, folder / "pickled" / "pytorch_model.bin")
    (folder / "cut" / "model.safetensors").write_bytes((folder / "model" / "model.safetensors").read_bytes()[:-1])
    tiny.config(quantization_config={"quant_method": "awq"}).save_pretrained(folder / "quantised")
    (folder / "custom" / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}')
    (folder / "custom" / "mine.py").write_text("raise SystemExit('remote code ran')")
    transformers.BertConfig().save_pretrained(folder / "bert")
    (folder / "saved").mkdir()
    (folder / "saved" / "manifest.json").touch()
    (folder / "set").mkdir()
    (folder / "set" / "test.jsonl").symlink_to(folder / "ids.jsonl")
    shutil.copytree(folder / "model", folder / "finished")
    (folder / "finished" / "run.json").touch()
    (folder / "ids.jsonl").write_text('{"input_ids": [1, 2, 3]}\n')
    (folder / "[red]bad.jsonl").write_text('{"input_ids": [1, 2, 3]}\n{"text": 1, \n')
    (folder / "pair.csv").write_text("prompt,completion\n[bold]Hi\x1b[2J,there\n")
    return folder


@pytest.fixture(autouse=True)
def offline_among_the_inputs(inputs, monkeypatch, capsys):
    monkeypatch.chdir(inputs)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    capsys.readouterr()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("model absent.jsonl", "no data file or folder 'absent.jsonl'"),
        ("./absent ids.jsonl", "no model folder './absent'"),
        ("absent/absent ids.jsonl", "not in the local cache"),
        ("ids.jsonl model", "Name the model's folder or hub id first"),
        ("saved ids.jsonl", "is a checkpoint"),
        ("bert ids.jsonl", "not a causal language model"),
        ("quantised ids.jsonl", "is quantised"),
        ("custom ids.jsonl", "needs code of its own"),
        ("pickled ids.jsonl", "Pickled weights"),
        ("cut ids.jsonl", "not a whole safetensors file"),
        ("bare pair.csv", "the model has no tokenizer"),
        ("cut [red]bad.jsonl", "[red]bad.jsonl, line 2: the row is not valid JSON"),
        ("model ids.jsonl --memory lots", "not a size"),
        ("model ids.jsonl --memory 1MiB", "needs at least"),
        ("model ids.jsonl --batch-size 0", "--batch-size is 0"),
        ("model ids.jsonl --nproc 0", "--nproc is 0"),
        ("model ids.jsonl --nproc 100000", "at most 1,024"),
        ("model ids.jsonl --nproc 3 --tp 2", "--tp 2 does not divide"),
        ("model ids.jsonl --tp 2 --state-bits 8", "Pass one of them"),
        ("model ids.jsonl --zero 4", "'4' is not one of"),
        ("model ids.jsonl --timeout 0", "--timeout is 0"),
        ("model absent.jsonl --nproc 2", "no data file"),
        ("model ids.jsonl --lr nan", "--lr is nan"),
        ("model ids.jsonl --steps 1 --epochs 1", "Pass one of them"),
        ("model ids.jsonl --seq-len 129", "has 128 positions"),
        ("model ids.jsonl --schedule steep", "'steep' is not one of"),
        ("model ids.jsonl --learning-rate 1e-4", "no option --learning-rate. Did you mean --lr?"),
        ("model ids.jsonl --warmup_ratio=0.1", "Did you mean --warmup?"),
        ("model ids.jsonl --warmup soon", "a share such as 0.1 or 10%"),
        ("model ids.jsonl --warmup 1.5", "--warmup is 150% of the run"),
        ("model ids.jsonl --warmup -0.1", "at least 0"),
        ("model ids.jsonl --colour", "No such option"),
        ("model ids.jsonl --device abacus", "--device is 'abacus'"),
        ("model ids.jsonl --device cuda:99", "GPUs"),
        ("model ids.jsonl --disk ids.jsonl", "--disk 'ids.jsonl' is not a folder that can be written to"),
        ("model ids.jsonl --eval 1.5", "between 0 and 1"),
        ("model ids.jsonl --eval 150%", "--eval is 1.5"),
        ("model ids.jsonl --eval 0.1", "holds out none"),
        ("model set --eval set/test.jsonl", "held-out rows would be trained on"),
        ("model set/test.jsonl --eval set", "held-out rows would be trained on"),
        ("model set --out set/run", "--resume would read its files as data"),
        ("finished ids.jsonl --out finished --resume", "both MODEL and --out"),
        ("model ids.jsonl --encoding rot13", "--encoding rot13 is unknown"),
        ("model ids.jsonl --chat-template absent.jinja", "Pass a Jinja file"),
        ("model ids.jsonl --merge", "Pass --lora RANK too"),
        ("model ids.jsonl --lora 0", "--lora is 0"),
        ("model ids.jsonl --lora 2 --lora-alpha 0", "--lora-alpha is 0"),
        ("model ids.jsonl --lora 2 --lora-targets q_proj,vproj", "Did you mean v_proj?"),
        ("model ids.jsonl --out run.safetensors", "--out names a folder"),
        ("model ids.jsonl --out model", "already holds config.json"),
        ("model ids.jsonl --out ids.jsonl/run", "not a folder that can be written to"),
    ],
)
def test_a_refusal_is_one_line_and_status_2(capsys, command, message):
    assert main(["finetune", "--out", "out", *command.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("outgrow: ") and message in line
    assert not os.path.exists("out")


@pytest.mark.parametrize(("wanted", "found"), [("peft>=999", "0."), ("not-installed>=1", "none")])
def test_a_library_that_is_missing_or_too_old_is_named(capsys, monkeypatch, wanted, found):
    listed = ['not-installed; extra == "dev"', f'{wanted}; extra == "finetune"']
    monkeypatch.setattr("importlib.metadata.requires", lambda _: listed)
    assert main(["doctor"]) == 2 and f"needs {wanted}, and finds {found}" in capsys.readouterr().err


def test_nproc_is_refused_under_another_launcher(capsys, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["finetune", "model", "ids.jsonl", "--out", "out", "--nproc", "2"]) == 2
    assert "a launcher has started these" in capsys.readouterr().err


def test_a_disk_too_small_is_refused_with_the_space_that_works(capsys, monkeypatch, tmp_path):
    real, command = shutil.disk_usage(tmp_path), ["finetune", "model", "ids.jsonl", "--out", str(tmp_path)]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: real._replace(free=1000))
    assert main(command) == 2
    assert "needs at least 2MiB there, and 1000B is free" in capsys.readouterr().err
    monkeypatch.setattr(shutil, "disk_usage", lambda _: real._replace(free=2 << 20))
    assert main(command) == 0


def test_an_unexpanded_tilde_is_the_home_and_a_bypassed_template_is_remarked_on(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy("ids.jsonl", tmp_path)
    assert main(["finetune", "model", "pair.csv", "--out=~/run", "--eval=~/ids.jsonl", "--precision=fp32"]) == 0
    assert {"model.safetensors", "tokenizer.json"} <= set(os.listdir(tmp_path / "run")) and not os.path.exists("~")
    assert "--no-chat" in capsys.readouterr().out


def test_replies_that_would_never_end_and_steps_that_overflow_are_remarked_on(capsys, tmp_path):
    (tmp_path / "chat.jsonl").write_text('{"question": "a", "answer": "b"}')
    command = ["finetune", "model", f"{tmp_path}/chat.jsonl", "--device=cpu", "--out"]
    for out, flags in (("sound", "--precision=fp32"), ("unsound", "--precision=fp16 --chat-template=chatml")):
        assert main([*command, f"{tmp_path}/{out}", *flags.split()]) == 0
        output = capsys.readouterr().out
        assert ("they will run on" in output) == ("Step 1 changed no weight" in output) == (out == "unsound")


def test_exporting_a_run_without_a_checkpoint(capsys, tmp_path):
    shutil.copytree("finished", tmp_path / "run", ignore=shutil.ignore_patterns("*.safetensors"))
    assert main(["export", f"{tmp_path}/run", "out"]) == 2 and "has saved no checkpoint" in capsys.readouterr().err


def test_data_marks_what_counts_and_keeps_text_as_text(capsys):
    assert main(["data", "model", "pair.csv"]) == 0
    assert "[bold]Hi\\x1b[2J[[there<|eos|>]]" in capsys.readouterr().out


def test_data_as_json_reads_back_unchanged(capsys, tmp_path):
    assert main(["data", "model", "pair.csv", "--json", "--seq-len", "15"]) == 0
    lines, remark = capsys.readouterr()
    ids = tiny.tokenizer().encode("[bold]Hi\x1b[2Jthe")
    assert json.loads(lines) == {"input_ids": ids, "labels": [-100] * 12 + ids[12:]} and "were cut" in remark
    (tmp_path / "again.jsonl").write_text(lines)
    assert main(["data", "bare", str(tmp_path / "again.jsonl"), "--json", "--limit", "9" * 30]) == 0
    assert capsys.readouterr().out == lines


@pytest.mark.parametrize("name", ["finetune", "plan", "data", "generate", "export", "doctor"])
def test_help_gives_switches_no_type_and_has_examples_that_parse(capsys, monkeypatch, name):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 200)
    assert main(["--help"]) == main([name, "--help"]) == 0
    text = capsys.readouterr().out
    examples = [shlex.split(line) for line in text.partition("Examples:")[2].strip().splitlines()]
    assert "bool" not in text and examples
    for _, command, *words in examples:
        typer.main.get_command(app).commands[command].make_context(command, words)


def test_help_and_early_refusals_do_not_wait_for_pytorch():
    script = "import sys; from outgrow.cli import main; print(main([]), main(sys.argv[1:]), 'torch' in sys.modules)"
    command = [sys.executable, "-c", script, "finetune", "model", "absent.jsonl", "--out", "out"]
    assert subprocess.run(command, capture_output=True, text=True).stdout.endswith("0 2 False\n")
