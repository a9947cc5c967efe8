"""Options, plans, and weights on their way in and out."""

import collections
import contextlib
import gc
import shutil
import tomllib
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

import outgrow as og
from outgrow import _torch, system
from outgrow._nested import map_tensors
from outgrow.memory import GIB, MIB
from outgrow.params import Handle
from tests.support import tiny, zoo
from tests.support.twins import TIERS, Twins, adamw, built, sgd


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memroy": 1}, "no option 'memroy'"),
        ({"memory": "lots"}, "not a size"),
        ({"host_cache": -1}, "not a size"),
        ({"precision": "fp8"}, "'fp32', 'bf16'"),
        ({"activations": "drop"}, "'recompute'"),
        ({"max_grad_norm": 0}, "positive"),
        ({"keep_fp32": ["nrom"], "precision": "bf16"}, "matches no parameter"),
        ({"device": "abacus"}, "abacus"),
        ({"scaler": 128}, "LossScaler"),
        ({"disk": __file__, "host_cache": 0}, "not a folder"),
        ({"weights": "./missing.safetensors"}, "missing.safetensors"),
        ({"memory": "20MiB"}, r"at least \d"),
    ],
)
def test_bad_options_are_refused_and_leave_the_model_alone(options, message):
    model = zoo.mlp()
    with pytest.raises(og.OutgrowError, match=message):
        og.prepare(model, adamw(model.parameters()), **options)
    assert all(type(p) is nn.Parameter and p.dtype == torch.float32 for p in model.parameters())


def test_bad_models_are_refused():
    with og.empty():
        hollow = zoo.mlp()
    cases = {"weights=": hollow, "Run one batch": nn.LazyLinear(3), "already": Twins(zoo.mlp).model, "Module": len}
    for message, model in cases.items():
        with pytest.raises(og.OutgrowError, match=message):
            og.prepare(model, None)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("tier", ["memory", "disk"])
@pytest.mark.parametrize("name", ["tied", "convolutional", "recurrent"])
def test_an_empty_model_is_filled_from_a_file(name, tier, precision, tmp_path):
    build, loss = zoo.ZOO[name]
    twins = Twins(build, precision=precision, **TIERS[tier])
    twins.optimizer.backward(loss(twins.model, 0))
    twins.step()
    og.export(twins.model, tmp_path / "saved.safetensors")
    with og.empty():
        model = build()
    assert all(p.is_meta for p in model.parameters()) and not any(b.is_meta for b in model.buffers())
    options = {"precision": precision, "weights": tmp_path / "saved.safetensors", **TIERS[tier]}
    model, _ = og.prepare(model, adamw(model.parameters()), **options)
    assert len(list(model.parameters())) == len(list(twins.plain.parameters()))
    assert_close(og.state_dict(model), og.state_dict(twins.model), rtol=0, atol=0)
    assert_close(loss(model.eval(), 1), loss(twins.model.eval(), 1), rtol=0, atol=0)
    assert not nn.Linear(2, 2).weight.is_meta


@pytest.mark.parametrize("tier", ["memory", "disk"])
@pytest.mark.parametrize("kind", [torch.optim.Adagrad, type("Own", (torch.optim.Adagrad,), {})])
@pytest.mark.parametrize("arrives", ["empty", "in bf16"])
def test_state_that_the_optimizer_makes_at_once_follows_its_parameter(arrives, kind, tier, tmp_path):
    twins = Twins(lambda: zoo.mlp().bfloat16().float(), lambda p: kind(p, lr=0.1, initial_accumulator_value=0.25))
    og.export(twins.plain, weights := tmp_path / "in.safetensors")
    with og.empty() if arrives == "empty" else contextlib.nullcontext():
        model = zoo.mlp() if arrives == "empty" else zoo.mlp().bfloat16()
    optimizer = kind(model.parameters(), lr=0.1, initial_accumulator_value=0.25)
    twins.model, twins.optimizer = og.prepare(model, optimizer, weights=weights, **TIERS[tier])
    twins.train(zoo.vector_loss)


def test_state_without_values_is_refused(tmp_path):
    og.export(zoo.mlp(), weights := tmp_path / "in.safetensors")
    with og.empty():
        model = zoo.mlp()
    optimizer = torch.optim.RMSprop(model.parameters())
    optimizer.state[model[0].bias]["start"] = model[0].bias.detach().clone()
    with pytest.raises(og.OutgrowError, match="RMSprop has made its 'start'"):
        og.prepare(model, optimizer, weights=weights)


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu():
    packed = nn.utils.rnn.pack_sequence([torch.ones(2, 4), torch.ones(3, 4)], enforce_sorted=False)
    moved = map_tensors(lambda tensor: tensor.to("meta"), packed)
    assert [tensor.is_meta for tensor in moved] == [True, False, True, True]


def test_a_hugging_face_model_goes_in_and_out(tmp_path):
    tiny.save(tmp_path / "in")
    with og.empty():
        model = tiny.model()
    model, _ = og.prepare(model, None, weights=tmp_path / "in", host_cache=0)
    og.export(model, tmp_path / "out", "bf16")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_close(dict(loaded.state_dict()), {k: v.bfloat16() for k, v in tiny.model().state_dict().items()})
    assert "lm_head.weight" not in safetensors.torch.load_file(tmp_path / "out" / "model.safetensors")


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_state_dict_and_gradients_are_plain_copies(tier):
    twins = Twins(zoo.Branches, **TIERS[tier])
    twins.backward(lambda model: zoo.vector_loss(model, 0))
    for read in (og.state_dict, og.gradients):
        (name, tensor), *rest = read(twins.model, ["a.weight"]).items()
        assert (name, type(tensor), tensor.requires_grad, rest) == ("a.weight", torch.Tensor, False, [])
        tensor.zero_()
        with pytest.raises(ValueError, match=r"no 'a\.wieght'"):
            read(twins.model, ["a.wieght"])
    assert og.gradients(twins.model, ["never.bias"]) == {}
    twins.check_gradients()
    twins.check_weights()


@pytest.mark.parametrize(
    ("precision", "state_bits", "bytes_each"),
    [("fp32", 32, 16), ("bf16", 32, 16), ("fp16", 32, 18), ("fp32", 8, 10.03)],
)
def test_the_plan_counts_what_the_store_then_holds(precision, state_bits, bytes_each):
    model = nn.Linear(256, 256)
    optimizer = og.optim.AdamW(model.parameters(), state_bits=state_bits)
    options = {"precision": precision, "host_cache": 0, "scaler": og.LossScaler(initial_scale=1)}
    plan = og.plan(model, optimizer, **options)
    assert type(model.weight) is nn.Parameter and "else on disk" in str(plan)
    model, optimizer = og.prepare(model, optimizer, **options)
    optimizer.backward(model(torch.ones(256)).sum())
    optimizer.step()
    og.state_dict(model)
    (store := model.weight.source.store).settle()
    assert store.usage("disk") == plan.disk_bytes == pytest.approx(bytes_each * 257 * 256, rel=1e-3)
    assert optimizer.plan.placements == plan.placements


def test_a_plan_for_a_model_far_past_the_budget_and_the_disk(monkeypatch):
    from outgrow.planning import planner

    monkeypatch.setattr(planner, "SLAB_NUMEL", 2 << 20)
    usage = collections.namedtuple("usage", "free")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(10 * GIB))
    model = nn.Embedding(1 << 20, 1 << 10, device="meta")
    budget = system.resident_bytes() + 300 * MIB
    plan = og.plan(model, adamw(model.parameters()), memory=budget)
    assert plan.min_memory_bytes < budget and plan.disk_bytes == 16 * GIB and not plan.fits
    with pytest.raises(ValueError, match="10GiB free, and the model needs at least 16GiB"):
        og.prepare(model, adamw(model.parameters()), memory=budget)
    assert not og.plan(model, None, memory=1).fits and og.plan(model, None, memory=budget).fits


def test_later_models_share_the_budget_while_the_first_lives():
    budget = system.resident_bytes() + 2 * GIB
    first, second = Twins(zoo.mlp, memory=budget, host_cache=0), Twins(zoo.Lends, host_cache=0)
    assert second.optimizer.plan.memory_bytes == budget
    assert first.model[0].weight.source.store is second.model.a.weight.source.store
    for twins in (first, second):
        twins.train(zoo.vector_loss)
    with pytest.raises(ValueError, match="already runs under memory="):
        og.prepare(built(zoo.mlp), None, memory=budget + GIB)
    del first, second, twins
    gc.collect()
    assert Twins(zoo.mlp, memory=budget + GIB).optimizer.plan.memory_bytes == budget + GIB


def test_global_hooks_and_the_profiler_see_a_step():
    optimizer, seen = Twins(zoo.mlp).optimizer, []
    with register_optimizer_step_pre_hook(lambda stepped, *_: seen.append(stepped)):
        optimizer.step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert seen == [optimizer]
    assert any(event.name.startswith("Optimizer.step#") for event in profile.events())


@pytest.mark.parametrize("options", [{}, {"host_cache": 0, "activations": "recompute", "max_grad_norm": 0.1}])
def test_a_given_plan_is_the_one_that_runs(options):
    twins = Twins(zoo.mlp, **options)
    model = built(zoo.mlp)
    optimizer = sgd(model.parameters())
    plan = og.plan(model, optimizer, **options)
    twins.model, twins.optimizer = og.prepare(model, optimizer, plan=plan)
    assert twins.optimizer.plan is plan
    assert [isinstance(p, Handle) for p in model.parameters()] == [p.geometry is not None for p in plan.placements]
    twins.train(zoo.vector_loss)


def test_a_plan_for_something_else_is_refused():
    model, other = zoo.mlp(), zoo.Lends()
    plan = og.plan(model, None, precision="bf16")
    with pytest.raises(og.OutgrowError, match="another model"):
        og.prepare(other, None, plan=plan)
    with pytest.raises(og.OutgrowError, match="precision='fp16'"):
        og.prepare(model, None, plan=plan, precision="fp16")
    og.prepare(other, None, memory=system.resident_bytes() + 2 * GIB)
    with pytest.raises(og.OutgrowError, match="under a budget"):
        og.prepare(model, None, plan=plan)


def test_a_private_name_that_pytorch_lacks_is_named():
    with pytest.raises(og.OutgrowError, match=r"torch:_C\._gone, which PyTorch 2\.\d+.* pip install 'torch>="):
        _torch.find("torch:_C._gone")
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert f"torch{_torch.SUPPORTED_VERSIONS}" in project["dependencies"]
