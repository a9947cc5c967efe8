"""A frozen base under the command: quantised or not, it is never copied, and every run keeps a checkpoint."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from outgrow.cli import main
from tests.cli.runs import PLAIN, arguments, assert_same_run, finetune, kept, plain_run, write_pairs, write_rows
from tests.support import quantised

FLAGS = f"{PLAIN} --batch-size 2 --lora 2 --lora-targets q_proj,up_proj"


def adapt(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj", "up_proj"]))


def losses_and_norms(steps):
    return [(step["loss"], step["grad_norm"]) for step in steps]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """One model three times: as it was, in bitsandbytes' NF4, and decoded from that."""
    folder = tmp_path_factory.mktemp("bases")
    quantised.in_nf4(folder)[1].save_pretrained(folder / "decoded")
    return folder


def place_with(base, folder, write=write_rows):
    folder.mkdir()
    (folder / "model").symlink_to(base)
    return folder, write(folder / "data.jsonl", [9, 4, 17, 12])


@pytest.mark.parametrize(("base", "flags"), [("original", "--quantize nf4"), ("nf4", "")])
def test_an_adapter_trains_on_the_values_that_bitsandbytes_decodes(bases, tmp_path, base, flags):
    place, rows = place_with(bases / base, tmp_path / "sft")
    want = plain_run(bases / "decoded", rows, 2, adapt)[1]
    assert_close(losses_and_norms(finetune(place, f"{FLAGS} {flags}")), want, rtol=1e-3, atol=0)


def test_so_does_dpo(bases, tmp_path):
    got, want = (
        losses_and_norms(finetune(place_with(bases / base, tmp_path / base, write_pairs)[0], f"{FLAGS} {flags}"))
        for base, flags in (("original", "--quantize nf4"), ("decoded", ""))
    )
    assert_close(got, want, rtol=1e-3, atol=0)


def test_full_tuning_says_that_it_starts_from_decoded_values(bases, tmp_path, capsys):
    place, rows = place_with(bases / "nf4", tmp_path / "full")
    assert main(arguments(place, "--quantize nf4")) == 2 and "Pass --lora RANK too" in capsys.readouterr().err
    got = finetune(place, f"{PLAIN} --batch-size 2")
    assert_close(losses_and_norms(got), plain_run(bases / "decoded", rows, 2)[1], rtol=1e-3, atol=0)
    assert "is stored in NF4. Full tuning starts from its decoded values" in capsys.readouterr().out


def test_every_lora_run_can_be_made_longer_from_a_small_checkpoint(bases, tmp_path, capsys):
    place, _ = place_with(bases / "original", tmp_path / "longer")
    flags = f"{FLAGS} --quantize nf4"
    finetune(place, f"{flags} --steps 1")
    assert kept(place / "out") == ["step-000001"]
    saved = [name for file in place.glob("out/checkpoints/*/*.safetensors") for name in load_file(file)]
    assert any("lora_A" in name for name in saved) and not any("down_proj" in name for name in saved)
    assert main(arguments(place, f"{FLAGS} --steps 2 --resume")) == 2
    assert "holds another run: --quantize was nf4" in capsys.readouterr().err
    finetune(place, f"{flags} --steps 2 --resume")
    finetune(place, f"{flags} --steps 2 --save-every 0", "unbroken")
    assert_same_run(place / "out", place / "unbroken")
    assert not (place / "unbroken" / "checkpoints").exists()


def test_int8_trains_resumes_merges_and_scores(tmp_path, capsys):
    source = quantised.tiny.save(tmp_path / "source", **quantised.WIDE, tie_word_embeddings=True)
    place, rows = place_with(source, tmp_path / "sft")
    flags = f"{FLAGS} --quantize int8"
    got = finetune(place, f"{flags} --steps 2 --merge", "unbroken")
    assert_close(losses_and_norms(got), plain_run(source, rows, 2, adapt)[1], rtol=0.03, atol=0)
    finetune(place, f"{flags} --steps 1")
    finetune(place, f"{flags} --steps 2 --resume")
    assert main(["export", str(place / "out/checkpoints/step-000002"), str(place / "merged"), "--merge"]) == 0
    merged = load_file(place / "merged/model.safetensors")
    assert_close(merged, load_file(place / "unbroken/model.safetensors"), rtol=0, atol=0)
    original = load_file(source / "model.safetensors")
    for name in ("model.embed_tokens.weight", "model.layers.0.mlp.down_proj.weight"):
        assert merged[name].equal(quantised.through_int8(original[name]).to(merged[name].dtype))
    losses = []
    for model in ([place / "out", "--quantize", "int8"], [place / "merged"]):
        capsys.readouterr()
        assert main(["eval", str(model[0]), str(place / "data.jsonl"), *model[1:], "--json"]) == 0
        losses.append(json.loads(capsys.readouterr().out)["loss"])
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=5e-3)
