"""Tensor parallelism, alone and beside ZeRO, and Hugging Face models on several ranks."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import outgrow as og
from tests.parallel.test_ranks import STAGES, Team, on
from tests.step.test_parity import OPTIMIZERS
from tests.support import zoo
from tests.support.twins import TIERS, adamw, built, data, ids

SPLIT = {"0": "column", "2": "row"}


def _mlp():
    return nn.Sequential(nn.Linear(16, 101), nn.GELU(), nn.Linear(101, 16), nn.LayerNorm(16))


def _mesh(tp):
    return og.Mesh({"dp": og.world_size() // tp, "tp": tp})


def _parity(tp, zero, tier):
    team = Team(_mlp, adamw, mesh=_mesh(tp), tensor_parallel=SPLIT, zero=zero, max_grad_norm=0.1, **TIERS[tier])
    assert [p.to_local().numel() < p.numel() for p in (team.model[0].weight, team.model[2].weight)] == [True, True]
    team.train(zoo.vector_loss, weights=[[1, 0, 3], [2, 5, 1]][: team.size])
    assert type(team.model[0](data(0, 16))) is torch.Tensor


@pytest.mark.parametrize("tier", ["memory", "disk"])
@pytest.mark.parametrize(("world", "tp", "zero"), [(2, 2, 0), (3, 3, 3), *((4, 2, zero) for zero in STAGES)])
def test_columns_and_rows(world, tp, zero, tier):
    on(world, _parity, tp, zero, tier)


def _variants(zero):
    mesh = _mesh(2)
    for name in ("rmsprop", "adafactor", "muon", "damped sgd"):
        team = Team(_mlp, OPTIMIZERS[name], mesh=mesh, tensor_parallel=SPLIT, zero=zero, host_cache=0)
        team.tolerance["atol"] = 5e-4 if name == "muon" else 1e-5
        team.train(zoo.vector_loss, steps=1 if name == "muon" else 2)
        team.optimizer.load_state_dict(copy.deepcopy(team.plain_optimizer.state_dict()))
        assert_close(team.optimizer.state_dict()["state"], team.plain_optimizer.state_dict()["state"])
        team.train(zoo.vector_loss, steps=name != "muon")
    for precision in ("bf16", "fp16"):
        options = {"precision": precision, "scaler": og.LossScaler(initial_scale=16)}
        team = Team(_mlp, mesh=mesh, tensor_parallel=SPLIT, zero=zero, **options)
        team.tolerance = {"rtol": 0.03, "atol": 0.01}
        team.train(zoo.vector_loss)
        team.model.load_state_dict(team.plain.state_dict())
        assert_close(og.state_dict(team.model), dict(team.plain.state_dict()), rtol=0, atol=0)
    layouts = {"position": og.Layout(mesh, {1: "tp"}), "embed": "row", "mix.weight": og.Layout(mesh, {-1: "tp"})}
    Team(zoo.Tied, mesh=mesh, tensor_parallel=layouts, zero=zero, host_cache=0).train(zoo.token_loss)


@pytest.mark.parametrize("zero", [0, 3])
def test_other_optimizers_precisions_and_layouts(zero):
    on(4, _variants, zero)


def _dropout():
    model = built(lambda: nn.Sequential(nn.Linear(16, 8), nn.Dropout(), nn.Linear(8, 16), nn.Dropout()))
    model, _ = og.prepare(model, None, mesh=_mesh(2), tensor_parallel=SPLIT)
    torch.manual_seed(og.rank() % 2)
    return model(data(0, 4, 16)).tolist()


def test_dropout_agrees_along_tp_and_differs_along_dp():
    first, same, other, same_as_other = on(4, _dropout)
    assert first == same != other == same_as_other


def _activations_spill():
    team = Team(_mlp, mesh=_mesh(2), tensor_parallel=SPLIT, host_cache=0)
    loss, store = zoo.vector_loss(team.model, 0), team.model[3].weight.source.store
    store.settle()
    assert loss.requires_grad and store.usage("disk", "activations") >= 2 * 5 * 50 * 4


def test_distributed_activations_spill_too():
    on(2, _activations_spill)


def _refused():
    mesh = _mesh(2)
    cases = {
        "Pass tensor_parallel=": {"mesh": mesh},
        "needs a mesh": {"tensor_parallel": SPLIT},
        "no plan of its own": {"mesh": mesh, "tensor_parallel": "auto"},
        "'up' matches": {"mesh": mesh, "tensor_parallel": {"up": "row"}},
        "'diagonal'": {"mesh": mesh, "tensor_parallel": {"0": "diagonal"}},
        "'tp' alone": {"mesh": mesh, "tensor_parallel": {"0.weight": og.Layout(mesh, {0: "dp"})}},
        "8-bit": {"mesh": mesh, "tensor_parallel": SPLIT},
    }
    for message, options in cases.items():
        with pytest.raises(og.OutgrowError, match=message):
            og.prepare(model := _mlp(), og.optim.AdamW(model.parameters(), state_bits=8), **options)


def test_bad_plans_are_refused():
    on(2, _refused)


def _llama(options, folder):
    import transformers

    from tests.support import tiny

    def loss_of(model, seed):
        tokens = ids(seed, 90, 2, 9)
        if seed % 2:
            return model(tokens, labels=tokens).loss
        hidden, weight = model.model(tokens).last_hidden_state.flatten(0, 1), model.lm_head.weight
        if model is team.plain:
            return F.cross_entropy(hidden @ weight.T, tokens.flatten() * 2)
        return og.linear_cross_entropy(hidden, weight, tokens.flatten() * 2)

    options = options | ({"mesh": _mesh(2)} if "tensor_parallel" in options else {})
    team = Team(lambda: tiny.model(num_key_value_heads=2), host_cache="64KiB", max_grad_norm=1.0, **options)
    with og.strict():
        team.train(loss_of, steps=2, weights=[[1, 2], [0, 4]][: team.size])
    assert isinstance(team.model.model.layers[0].mlp.up_proj.weight, og.DTensor) == ("mesh" in options)
    lengths = {"max_new_tokens": 3 + (team.rank if options["zero"] < 3 else 0), "min_new_tokens": 3}
    assert_close(*team.both(lambda m: m.eval().generate(ids(team.rank, 90, 1, 4), do_sample=False, **lengths)))
    og.export(team.model, folder)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_close(dict(loaded.state_dict()), dict(team.plain.state_dict()), **team.tolerance)
    if options["zero"] == 3 and "mesh" not in options:
        with pytest.raises(og.RankError, match=r"embed_tokens\.weight"):
            team.model.generate(ids(0, 90, 1, 4), max_new_tokens=2 + team.rank, min_new_tokens=2 + team.rank)
            team.optimizer.step()


@pytest.mark.parametrize("options", [{"zero": 2}, {"zero": 3}, {"zero": 3, "tensor_parallel": "auto"}], ids=str)
def test_a_llama_trains_generates_and_exports(options, tmp_path):
    on(4 if "tensor_parallel" in options else 2, _llama, options, tmp_path)


def _adapters(folder):
    import peft

    from tests.step.test_parity import FAMILIES
    from tests.support import tiny

    team = Team(FAMILIES["lora"], zero=3)
    team.train(lambda model, seed: model(ids(seed, 90, 2, 9), labels=ids(seed, 90, 2, 9)).loss, steps=2)
    og.export(team.model, folder)
    loaded = peft.PeftModel.from_pretrained(tiny.model(), folder)
    assert_close(dict(loaded.state_dict()), dict(team.plain.state_dict()), **team.tolerance)


def test_adapters_trained_at_stage_3_are_exported_whole(tmp_path):
    on(2, _adapters, tmp_path)


def _slips():
    team = Team(_mlp, mesh=_mesh(2), tensor_parallel=SPLIT)
    team.accumulate(zoo.vector_loss, 0)
    assert_close(copy.deepcopy(team.model)(data(0, 16)), team.plain(data(0, 16)))
    with pytest.raises(og.RankError, match=r"mesh\.rank\('dp'\)"):
        team.model(data(og.rank(), 16))
    team.optimizer.param_groups[0]["lr"] *= 1 + og.rank()
    with pytest.raises(og.RankError, match="settings have diverged"):
        team.optimizer.step()


def test_a_copy_works_and_different_batches_or_rates_along_tp_raise():
    on(2, _slips)


def _uneven_heads():
    from tests.support import tiny

    sizes = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 36, "head_dim": 4}
    team = Team(lambda: tiny.model(**sizes), mesh=_mesh(2), tensor_parallel="auto")
    team.train(lambda model, seed: model(ids(seed, 90, 2, 9), labels=ids(seed, 90, 2, 9)).loss, 2, [[3, 0, 2]])


def test_heads_that_do_not_divide_by_the_ranks():
    on(2, _uneven_heads)
