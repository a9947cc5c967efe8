"""--lora against peft on a plain model."""

import contextlib
import gc
import io

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch.testing import assert_close

import outgrow as og
from outgrow.cli import main
from tests.cli.runs import PLAIN, arguments, finetune, metrics, plain_run, write_rows
from tests.ranks import run
from tests.support import tiny
from tests.support.twins import sgd

FLAGS = f"{PLAIN} --lr 1e-3 --batch-size 4 --lora 4 --seed 5"
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def inputs(folder, family="llama", **changes):
    tiny.save(folder / "model", family, torch.bfloat16, **changes)
    return write_rows(folder / "data.jsonl", [30, 4, 17, 9, 2, 25, 25, 12, 7, 30, 3])


def with_peft(folder, rows, targets="all-linear", alpha=8):
    def adapt(model):
        torch.manual_seed(5)
        transposed = model.config.model_type == "gpt2"
        config = peft.LoraConfig(r=4, lora_alpha=alpha, target_modules=targets, fan_in_fan_out=transposed)
        return peft.get_peft_model(model, config)

    return plain_run(folder / "model", rows, 4, adapt)


def assert_same_steps(got, want, rtol=1e-4):
    assert_close([(step["loss"], step["grad_norm"]) for step in got], want, rtol=rtol, atol=0)


def assert_same_adapter(folder, model):
    saved = safetensors.torch.load_file(folder / "adapter_model.safetensors")
    assert_close(saved, peft.get_peft_model_state_dict(model), rtol=1e-3, atol=2e-5)


def assert_merged(folder, model):
    merged = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_close(merged.state_dict(), model.merge_and_unload().state_dict(), rtol=0, atol=2e-5)
    assert not (folder / "adapter_config.json").exists()


@pytest.mark.parametrize(
    ("family", "flags", "same"),
    [
        ("llama", "--activations recompute", {}),
        ("gemma2", "--lora-targets q_proj,mlp.up_proj --lora-alpha 3", {"targets": ["q_proj", "up_proj"], "alpha": 3}),
        ("mixtral", "", {"targets": ATTENTION}),
    ],
)
def test_the_adapter_is_pefts_and_opens_from_any_folder(tmp_path, monkeypatch, family, flags, same):
    rows = inputs(tmp_path, family)
    monkeypatch.chdir(tmp_path)
    assert main(["finetune", "model", "data.jsonl", "--out", "out", *FLAGS.split(), *flags.split()]) == 0
    model, want = with_peft(tmp_path, rows, **same)
    assert_same_steps(metrics(tmp_path / "out"), want)
    assert_same_adapter(tmp_path / "out", model)
    monkeypatch.chdir(tmp_path / "out")
    opened, ids = peft.AutoPeftModelForCausalLM.from_pretrained(".", dtype=torch.float32), torch.arange(9)[None]
    assert_close(opened(ids).logits, model(ids).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("family", "same"), [("llama", {}), ("gpt2", {}), ("qwen3_moe", {"targets": ATTENTION})])
def test_merging_gives_pefts_merged_model(tmp_path, monkeypatch, family, same):
    monkeypatch.setattr("outgrow.formats.export.SCRATCH_BYTES", 400)
    rows = inputs(tmp_path, family)
    finetune(tmp_path, f"{FLAGS} --merge --export-dtype fp32")
    assert_merged(tmp_path / "out", with_peft(tmp_path, rows, **same)[0])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bit_training_follows_peft_and_merges_in_the_sources_dtype(tmp_path, precision):
    rows = inputs(tmp_path)
    assert_same_steps(
        finetune(tmp_path, f"{FLAGS} --merge --precision {precision}"), with_peft(tmp_path, rows)[1], 0.05
    )
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.bfloat16


def _command(words):
    with contextlib.redirect_stdout(io.StringIO()):
        status = main(words)
    gc.collect()
    return status


@pytest.mark.parametrize("flags", ["--zero 0", "--zero 1", "--zero 2", "--zero 3", "--tp 2", "--zero 3 --merge"])
def test_ranks_train_the_same_adapter(tmp_path, flags):
    rows = inputs(tmp_path, num_key_value_heads=2)
    assert run(2, _command, arguments(tmp_path, f"{FLAGS} --export-dtype fp32 {flags}")) == [0, 0]
    model, want = with_peft(tmp_path, rows)
    assert_same_steps(metrics(tmp_path / "out"), want)
    (assert_merged if "merge" in flags else assert_same_adapter)(tmp_path / "out", model)


def _split_names():
    model = peft.get_peft_model(tiny.model(), peft.LoraConfig(r=2, target_modules=["up_proj", "down_proj"]))
    og.prepare(model, sgd(model.parameters()), mesh=og.Mesh({"tp": 2}), tensor_parallel="auto")
    return {name for name, p in model.model.model.layers[0].mlp.named_parameters() if isinstance(p, og.DTensor)}


def test_tensor_parallel_ranks_split_a_layer_and_the_factor_that_shares_its_dim():
    bases = {"gate_proj.weight", "up_proj.base_layer.weight", "down_proj.base_layer.weight"}
    assert run(2, _split_names)[0] == bases | {"up_proj.lora_B.default.weight", "down_proj.lora_A.default.weight"}


def test_adapters_larger_than_free_memory_are_refused_before_they_are_made(tmp_path, monkeypatch, capsys):
    inputs(tmp_path)
    monkeypatch.setattr("outgrow.system.available_bytes", lambda: 1 << 20)
    assert main(arguments(tmp_path, "--lora 1024")) == 2
    assert "Pass a smaller --lora" in capsys.readouterr().err


def test_adapters_get_a_higher_rate_by_default(tmp_path):
    inputs(tmp_path)
    flags = "--steps 1 --warmup 0 --schedule constant"
    assert [finetune(tmp_path, f"{flags} {more}", f"out{more[-1:]}")[0]["lr"] for more in ("", "--lora 2")] == [
        5e-5,
        3e-4,
    ]
