import errno
import subprocess

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from outgrow.errors import DiskError, InputError
from outgrow.formats import export
from outgrow.formats.export import export_model
from outgrow.formats.tensors import LazyTensor, in_memory
from tests.support import tiny


def odd_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5))
    model[2].weight = model[0].weight
    model[1].running_mean.normal_()
    model.register_buffer("mask", torch.tensor([True, False, True]))
    model.register_buffer("nothing", torch.empty(0, 4))
    model.turned = nn.Parameter(torch.randn(7, 3, 5).transpose(0, 2))
    return model


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("name", ["folder", "new/w.safetensors"])
def test_a_plain_model_loads_strictly(tmp_path, monkeypatch, name, dtype):
    monkeypatch.setattr(export, "SCRATCH_BYTES", 16)
    model = odd_model()
    export_model(model, tmp_path / name, dtype, in_memory)
    got = load_file(tmp_path / name / "model.safetensors" if name == "folder" else tmp_path / name)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    want = {key: t.to(dtype) if dtype and key in parameters else t for key, t in model.state_dict().items()}
    assert_close(got, want, rtol=0, atol=0)


def test_masters_of_a_16_bit_model_keep_their_bits(tmp_path):
    model, master = nn.Linear(3, 5, bias=False).bfloat16(), torch.randn(5, 3)
    export_model(model, tmp_path, None, lambda _: in_memory(master))
    assert_close(load_file(tmp_path / "model.safetensors"), {"weight": master}, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_from_pretrained_opens_the_folder(tmp_path, family):
    model = tiny.model(family)
    tiny.model(family, initializer_range=1.0).save_pretrained(tmp_path, max_shard_size="10KB")
    export_model(model, tmp_path, torch.bfloat16, in_memory)
    assert sorted(p.name for p in tmp_path.iterdir()) == ["config.json", "generation_config.json", "model.safetensors"]
    assert ("lm_head.weight" in load_file(tmp_path / "model.safetensors")) != model.config.tie_word_embeddings
    loaded, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert_close(loaded.state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0)


def test_peft_opens_an_adapter(tmp_path):
    lora = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False)
    model = peft.get_peft_model(tiny.model(), lora)
    model.base_model.model.model.norm.modules_to_save["default"].weight.data.normal_()
    export_model(model, tmp_path, None, in_memory)
    assert not any("mlp" in key for key in load_file(tmp_path / "adapter_model.safetensors"))
    assert_close(peft.PeftModel.from_pretrained(tiny.model(), tmp_path).state_dict(), model.state_dict())


def test_a_failure_leaves_the_earlier_export_whole(tmp_path):
    def fail(box, out):
        raise OSError(errno.ENOSPC, "No space left on device")

    def failing(tensor):
        return in_memory(tensor) if tensor.ndim == 2 else LazyTensor(tuple(tensor.shape), tensor.dtype, fail)

    export_model(tiny.model(), tmp_path, None, in_memory)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(DiskError, match=rf"[\d,]+ bytes to {tmp_path}: No space"):
        export_model(tiny.model("gpt2"), tmp_path, None, failing)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_what_a_killed_export_left_is_removed(tmp_path):
    with subprocess.Popen(["true"]) as gone:
        (tmp_path / f".outgrow-partial-{gone.pid}-x").mkdir()
    export_model(nn.Linear(1, 1), tmp_path, None, in_memory)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


def test_bad_requests_are_refused(tmp_path):
    model = nn.Linear(1, 1)
    nn.init.constant_(model.weight, 1e6)
    (tmp_path / "file").write_text("mine")
    for call, message in [
        ((model, tmp_path, torch.float16), "beyond the range of fp16"),
        ((model, tmp_path, torch.int8), "dtype is torch.int8"),
        ((model, tmp_path / "file", None), "is a file"),
        ((nn.Linear(1, 1, device="meta"), tmp_path, None), "has no values"),
    ]:
        with pytest.raises(InputError, match=message):
            export_model(*call, in_memory)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
