"""`outgrow export`."""

import os
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import outgrow as og
from outgrow.cli import main
from tests.checkpoint.runs import assert_same
from tests.cli.runs import PLAIN, write_rows
from tests.support import tiny


def export(*arguments):
    return main(["export", *map(str, arguments)])


def test_it_writes_what_og_export_does(ckpt, tmp_path):
    model = tiny.model()
    model, optimizer = og.prepare(model, torch.optim.AdamW(model.parameters()), precision="bf16", host_cache=0)
    og.save(ckpt, model, optimizer, {"outgrow.export": {"files": {"vocab.txt": b"a\nb"}, "dtype": "fp16"}})
    for dtype, flags in (("fp16", []), ("fp32", ["--export-dtype", "fp32"])):
        og.export(model, tmp_path / "want", dtype)
        shutil.rmtree(tmp_path / "got", ignore_errors=True)
        assert export(ckpt, tmp_path / "got", *flags) == 0
        assert (tmp_path / "got" / "vocab.txt").read_bytes() == b"a\nb"
        assert_same(*(load_file(tmp_path / name / "model.safetensors") for name in ("got", "want")))
        got, want = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("got", "want"))
        assert_same(got.state_dict(), want.state_dict())


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["norm"], "use_rslora": True}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    ],
)
def test_an_adapter_comes_out_alone_or_merged(ckpt, tmp_path, family, options):
    model = peft.get_peft_model(tiny.model(family), peft.LoraConfig(r=3, **options))
    for parameter in model.parameters():
        parameter.requires_grad and nn.init.normal_(parameter)
    og.save(ckpt, model, None)
    assert export(ckpt, tmp_path / "adapter") == export(ckpt, tmp_path / "merged", "--merge") == 0
    assert export(ckpt, tmp_path / "adapter", "--merge") == export(ckpt, tmp_path / "merged") == 2
    with pytest.raises(og.OutgrowError, match="holds an adapter"):
        og.export(tiny.model(family), tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(tiny.model(family), tmp_path / "adapter")
    assert_same(adapted.state_dict(), model.state_dict())
    merged, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(info.values())
    assert_close(merged.state_dict(), model.merge_and_unload().state_dict())


@pytest.mark.parametrize(
    ("stored", "precision", "standalone"),
    [(torch.float32, "bf16", True), (torch.bfloat16, "fp32", True), (torch.float32, "bf16", False)],
)
def test_both_commands_merge_to_the_same_bytes_as_peft_would(
    tmp_path, capsys, monkeypatch, stored, precision, standalone
):
    save = og.save
    monkeypatch.setattr(og, "save", lambda *args, **_: save(*args, standalone=standalone))
    base, run = tmp_path / "model", tmp_path / "run"
    tiny.save(base, "llama", stored)
    write_rows(tmp_path / "data.jsonl", [9, 20])
    flags = f"{PLAIN} --lora 2 --merge --save-every 1 --export-dtype fp32 --precision {precision} --lr 0.01"
    assert main(["finetune", str(base), str(tmp_path / "data.jsonl"), "--out", str(run), *flags.split()]) == 0
    assert export(run, tmp_path / "merged") == export(run, tmp_path / "adapter", "--no-merge") == 0
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "merged" / name).read_bytes() == (run / name).read_bytes()
    plain, got = (transformers.AutoModelForCausalLM.from_pretrained(at, dtype=torch.float32) for at in (base, run))
    assert_close(
        got.state_dict(), peft.PeftModel.from_pretrained(plain, tmp_path / "adapter").merge_and_unload().state_dict()
    )

    # Where the base has changed since, the checkpoint's own copy of it is taken, if it has one.
    tiny.save(base, "llama", stored, initializer_range=1.0)
    if not standalone:
        assert export(run, tmp_path / "later") == 2 and "other contents" in capsys.readouterr().err
        return
    assert export(run, tmp_path / "later") == 0
    assert ("16-bit copy" in capsys.readouterr().err) == (precision == "bf16")
    later, first = (load_file(folder / "model.safetensors") for folder in (tmp_path / "later", run))
    assert_close(later, first, rtol=2**-7, atol=1e-3)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("options", [{"target_modules": ["q_proj"], "use_dora": True}, {"target_modules": ["lm_head"]}])
def test_dora_and_an_adapter_on_a_tied_weight_are_merged(ckpt, tmp_path, options):
    model = peft.get_peft_model(tiny.model(), peft.LoraConfig(init_lora_weights=False, **options))
    og.save(ckpt, model, None)
    assert export(ckpt, tmp_path / "merged", "--merge") == 0
    merged, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), torch.arange(9)[None]
    assert_close(merged(ids).logits, model(ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("config", [peft.IA3Config(), peft.LoraConfig(target_modules=["q_proj"], lora_bias=True)])
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_what_is_no_plain_sum_is_not_merged(ckpt, tmp_path, capsys, config):
    og.save(ckpt, peft.get_peft_model(tiny.model(), config), None)
    assert export(ckpt, tmp_path / "merged", "--merge") == 2
    assert "no LoRA adapter that can be merged" in capsys.readouterr().err


def test_of_a_run_the_newest_whole_checkpoint_is_taken(tmp_path, capsys):
    models = {step: nn.Linear(40, 90) for step in (9, 10, 11)}
    for step, model in models.items():
        og.save(tmp_path / "checkpoints" / f"step-{step}", model, None)
    og.save(tmp_path / "checkpoints" / "step-12.damaged", nn.Linear(40, 90), None)
    (file,) = (tmp_path / "checkpoints" / "step-11").glob("*.safetensors")
    file.write_bytes(file.read_bytes().replace(models[11].bias.detach().numpy().tobytes(), bytes(360)))
    assert export(tmp_path, tmp_path / "out") == 0
    assert file.name in capsys.readouterr().err
    assert_same(load_file(tmp_path / "out" / "model.safetensors"), dict(models[10].state_dict()))
    assert export(file.parent, tmp_path / "other") == export(tmp_path, file.parent) == 2
    assert not os.listdir(tmp_path / "other")


def test_a_checkpoint_cannot_write_outside_the_folder(ckpt, tmp_path, capsys):
    og.save(ckpt, nn.Linear(1, 1), None, {"outgrow.export": {"files": {"../../../escaped": b"x"}}})
    assert export(ckpt, tmp_path / "out") == 2
    assert "outside the folder" in capsys.readouterr().err and os.listdir(tmp_path) == ["saves"]
