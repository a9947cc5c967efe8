"""`save_pretrained` and `og.export` of a prepared model, against the plain model's `save_pretrained`."""

import copy

import peft
import pytest
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import outgrow as og
from outgrow.cli import main
from outgrow.errors import InputError
from tests.ranks import run
from tests.support import tiny
from tests.support.twins import sgd


def stored(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def adapted():
    return peft.get_peft_model(tiny.model(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))


@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen3_moe"])
def test_a_spilled_model_is_saved_as_the_plain_one_is(tmp_path, family):
    model = tiny.model(family)
    copy.deepcopy(model).save_pretrained(tmp_path / "plain")
    og.prepare(model, sgd(model.parameters()), host_cache=0)
    model.save_pretrained(tmp_path / "saved", max_shard_size="10KB")
    og.export(model, tmp_path / "exported")
    og.save(tmp_path / "checkpoint", model, None)
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "converted")]) == 0
    for name in ("saved", "exported", "converted"):
        assert_close(stored(tmp_path / name), stored(tmp_path / "plain"), rtol=0, atol=0)
    assert len(list((tmp_path / "saved").glob("*.safetensors"))) > 1
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert_close(loaded.state_dict(), og.state_dict(model), rtol=0, atol=0)
    with pytest.raises(InputError, match="variant="):
        model.save_pretrained(tmp_path / "other", variant="fp16")
    og.release(model)
    assert not any("save_pretrained" in vars(module) for module in model.modules())


def _save_adapter(folder):
    model = adapted()
    og.prepare(model, sgd([p for p in model.parameters() if p.requires_grad]), zero=3, host_cache=0)
    model.save_pretrained(folder, is_main_process=og.rank() == 0)


def test_an_adapter_is_saved_whole_from_several_ranks(tmp_path):
    adapted().save_pretrained(tmp_path / "plain")
    run(2, _save_adapter, tmp_path / "saved")
    assert_close(stored(tmp_path / "saved"), stored(tmp_path / "plain"), rtol=0, atol=0)
    assert {path.name for path in (tmp_path / "saved").iterdir()} == {p.name for p in (tmp_path / "plain").iterdir()}
