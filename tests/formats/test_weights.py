import json
import os
import re

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

import outgrow as og
from outgrow.errors import DiskError, InputError
from outgrow.formats import open_weights, weight_file
from outgrow.formats.tensors import in_memory
from outgrow.layout import Box
from tests.support import tiny


def holder(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


def streamed(source, model):
    state = {key: torch.empty(t.shape, dtype=t.dtype) for key, t in model.state_dict().items()}
    with open_weights(source) as weights:
        readers = weights.bind(model)
        for key, read in readers.items():
            read(Box.whole(state[key].shape), state[key])
    return {key: state[key] for key in readers}


def empty(config, kind=transformers.AutoModelForCausalLM):
    with torch.device("meta"):
        return kind.from_config(config)


@st.composite
def boxes(draw, shape):
    start = [draw(st.integers(0, n)) for n in shape]
    return Box(tuple(start), tuple(draw(st.integers(0, n - s)) for n, s in zip(shape, start, strict=True)))


@given(st.data(), st.lists(st.integers(0, 6), max_size=4), st.sampled_from([8, 64, 4096]), st.booleans())
def test_any_box_reaches_any_output(tmp_path_factory, data, shape, scratch_bytes, strided):
    dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.int16])
    whole = (torch.randn(shape) * 100).to(data.draw(dtypes))
    path = tmp_path_factory.getbasetemp() / "box.safetensors"
    save_file({"w": whole, "other": (other := torch.ones(3, dtype=torch.float64))}, path)
    box = data.draw(boxes(shape))
    room = torch.full((*box.shape, 1 + strided), 7, dtype=data.draw(dtypes))
    with pytest.MonkeyPatch.context() as patch, open_weights(path) as weights:
        patch.setattr(weight_file, "SCRATCH_BYTES", scratch_bytes)
        weights.bind(holder(w=whole, other=other))["w"](box, room[..., 0])
    assert room[..., 0].equal(whole[box.slices()].to(room.dtype))
    assert (room[..., 1:] == 7).all()


@given(st.data(), st.integers(-3, 2), st.integers(-2, 1))
def test_rearranged_tensors_read_like_real_ones(data, stack_dim, cat_dim):
    def rearrange(a, b, c):
        joined = torch.stack([torch.cat([a, b], dim=cat_dim), torch.cat([c, a], dim=cat_dim)], dim=stack_dim)
        return torch.split(torch.chunk(torch.transpose(joined, dim0=0, dim1=2), 2, dim=1)[-1], 1, dim=0)[1]

    real = [torch.randn(3, 4) for _ in range(3)]
    lazy = map(in_memory, real)
    want, got = rearrange(*real), rearrange(*lazy)
    box = data.draw(boxes(want.shape))
    got.read(box, out := torch.empty(box.shape))
    assert got.shape == want.shape and out.equal(want[box.slices()])


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "qwen3_moe"])
def test_sharded_folders_load_as_in_transformers(tmp_path, family):
    model = tiny.model(family).bfloat16()
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    want = {key: tensor.float() for key, tensor in model.state_dict().items()}
    torch.testing.assert_close(streamed(tmp_path, empty(tiny.config(family))), want, rtol=0, atol=0)
    with open_weights(tmp_path) as weights:
        assert weights.dtype == torch.bfloat16


def test_the_base_model_prefix_is_added_or_dropped(tmp_path):
    model = tiny.model("gpt2")
    model.transformer.save_pretrained(tmp_path / "base")
    model.save_pretrained(tmp_path / "full")
    torch.testing.assert_close(streamed(tmp_path / "base", empty(model.config)), model.state_dict())
    base = empty(model.config, transformers.AutoModel)
    torch.testing.assert_close(streamed(tmp_path / "full", base), model.transformer.state_dict())


def test_a_peft_wrapper_gets_its_base_weights(tmp_path):
    tiny.save(tmp_path, "qwen2")
    lora = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"])
    model = peft.get_peft_model(tiny.model("qwen2"), lora)
    want = {key: tensor for key, tensor in model.state_dict().items() if "lora_" not in key}
    torch.testing.assert_close(streamed(tmp_path, model), want)


@pytest.mark.parametrize("name", ["0.weight", "1.weight"])
def test_a_tied_weight_may_be_stored_under_either_name(tmp_path, name):
    model = nn.Sequential(nn.Embedding(5, 3, device="meta"), nn.Linear(3, 5, bias=False, device="meta"))
    model[1].weight = model[0].weight
    save_file({name: (weight := torch.randn(5, 3))}, tmp_path / "w.safetensors")
    torch.testing.assert_close(streamed(tmp_path, model), {"0.weight": weight, "1.weight": weight})
    save_file({"0.weight": weight, "1.weight": weight + 1}, tmp_path / "w.safetensors")
    with pytest.raises(InputError, match="stored with different values"):
        streamed(tmp_path, model)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"weight": torch.ones(2, 3)}, "lacks bias"),
        ({"weight": torch.ones(3, 2), "bias": torch.ones(2)}, r"weight \(stored \[3, 2\], expected \[2, 3\]\)"),
        ({"weight": torch.ones(2, 3, dtype=torch.int8), "bias": torch.ones(2)}, "weight in quantised form"),
    ],
)
def test_weights_of_another_model_are_refused(tmp_path, tensors, message):
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=message):
        streamed(tmp_path, nn.Linear(3, 2, device="meta"))


def saved_with(folder, model, more):
    model.save_pretrained(folder)
    file = folder / "model.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(file).items()} | more, file)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "model.layers.0.self_attn.q_proj.bias"),
        ("llama", "model.layers.2.mlp.up_proj.weight"),
        ("llama", "v_head.weight"),
        ("gpt2", "transformer.h.2.mlp.c_fc.bias"),
        ("mixtral", "model.layers.2.block_sparse_moe.experts.0.w1.weight"),
    ],
)
def test_a_weight_that_has_no_place_is_refused_by_name(tmp_path, family, name):
    saved_with(tmp_path, model := tiny.model(family), {name: torch.ones(2)})
    adapted = peft.get_peft_model(empty(model.config), peft.LoraConfig(target_modules=["lm_head"], r=1))
    for target in (empty(model.config), adapted.to_empty(device="cpu")):
        with pytest.raises(InputError, match=f"holds {re.escape(name)}, which the model has no place for"):
            og.prepare(target, None, weights=tmp_path)


def test_a_plain_model_has_a_place_for_all_but_the_buffers_that_it_computes(tmp_path):
    model = nn.Linear(3, 2, bias=False, device="meta")
    model.register_buffer("table", torch.ones(2), persistent=False)
    save_file(stored := {"weight": torch.ones(2, 3), "table": torch.ones(2)}, tmp_path / "model.safetensors")
    assert list(streamed(tmp_path, model)) == ["weight"]
    save_file(stored | {"bias": torch.ones(2)}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="holds bias, which"):
        streamed(tmp_path, model)


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("llama", ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.rotary_emb.inv_freq"]),
        ("gpt2", ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias"]),
    ],
)
def test_old_buffers_pass_without_a_word(tmp_path, caplog, family, names):
    saved_with(tmp_path, model := tiny.model(family), {name: torch.ones(4) for name in names})
    torch.testing.assert_close(streamed(tmp_path, empty(model.config)), model.state_dict())
    assert "also holds" not in caplog.text


def test_parts_that_a_class_leaves_out_by_design_are_named_once(tmp_path, caplog):
    saved_with(tmp_path, model := tiny.model("qwen2"), {"mtp.weight": torch.ones(2)})
    body, ignoring = empty(model.config, transformers.AutoModel), empty(model.config)
    ignoring._keys_to_ignore_on_load_unexpected = {r"^mtp\."}
    for target, want in ((body, model.model), (body, model.model), (ignoring, model)):
        torch.testing.assert_close(streamed(tmp_path, target), want.state_dict())
    remarks = [message.partition(" also holds ")[2] for message in caplog.messages if "also holds" in message]
    assert [remark.partition(", which")[0] for remark in remarks] == ["lm_head.weight, mtp.weight", "mtp.weight"]


def with_header(table, data=bytes(8)):
    text = json.dumps(table).encode()
    return len(text).to_bytes(8, "little") + text + data


GOOD = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "does not begin with a header"),
        (b"PK\x03\x04" + bytes(20), "is a pickle"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ((2**60).to_bytes(8, "little") + b"{}", "header claims"),
        ((2).to_bytes(8, "little") + b"{]", "not JSON"),
        (with_header({"w": GOOD}, bytes(7)), "header describes"),
        (with_header({"w": GOOD, "v": GOOD}), "does not begin where"),
        (with_header({"w": GOOD | {"shape": [3]}}), "has 8 bytes"),
        (with_header({"w": GOOD | {"shape": [-1, -2]}}), "malformed"),
        (with_header({"w": GOOD | {"dtype": "Q4"}}), "unknown dtype"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_files_are_refused_at_the_door(tmp_path, content, message):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_weights(tmp_path)


@pytest.mark.parametrize(
    ("shard", "message"), [("../w.safetensors", "outside"), ("/w.safetensors", "outside"), ("gone", "lacks gone")]
)
def test_an_index_names_shards_beside_it(tmp_path, shard, message):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": shard}}))
    with pytest.raises(InputError, match=message):
        open_weights(tmp_path)


def test_missing_and_pickled_sources_are_refused(tmp_path):
    with pytest.raises(InputError, match="no file or folder"):
        open_weights(str(tmp_path / "absent"))
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="save_pretrained"):
        open_weights(tmp_path)


def test_a_hub_id_opens_offline_from_the_cache(tmp_path, monkeypatch):
    repo, commit = tmp_path / "models--some--model", "a" * 40
    tiny.model().save_pretrained(repo / "snapshots" / commit, max_shard_size="10KB")
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    torch.testing.assert_close(streamed("some/model", empty(tiny.config())), tiny.model().state_dict())
    with pytest.raises(InputError, match="not in the local cache"):
        open_weights("some/other")


def test_a_file_cut_after_opening_gives_no_partial_data(tmp_path):
    save_file({"w": torch.ones(100)}, path := tmp_path / "w.safetensors")
    with open_weights(path) as weights:
        read = weights.bind(holder(w=torch.ones(100)))["w"]
        os.truncate(path, path.stat().st_size - 40)
        with pytest.raises(DiskError, match="40 bytes are missing"):
            read(Box.whole([100]), torch.empty(100))
