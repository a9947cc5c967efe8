import collections
import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import outgrow as og
from outgrow import devices
from outgrow.step.optimizer import MOST_HOPELESS_SKIPS
from tests.support import tiny, zoo
from tests.support.twins import TIERS, Twins, adamw, built, data, ids

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Narrow(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.inner, self.outer, self.use = nn.Linear(5, 5), nn.Linear(5, 2), use

    def forward(self, x):
        return self.outer(self.use(self.inner, x))


USES = {
    "twice": lambda layer, x: layer(layer(x)),
    "lent": lambda layer, x: nn.functional.linear(layer(x), layer.weight),
    "checkpointed": lambda layer, x: checkpoint(lambda h: layer(layer(h)), x, use_reentrant=False),
    "reentrant": lambda layer, x: checkpoint(layer, layer(x), use_reentrant=True),
}


@pytest.mark.parametrize("tier", ["memory", "disk"])
@pytest.mark.parametrize("scale", [1, 1024])
@pytest.mark.parametrize("use", USES)
def test_fp16_matches_its_fp32_twin(use, scale, tier):
    options = {"precision": "fp16", "scaler": og.LossScaler(initial_scale=scale), **TIERS[tier]}
    twins = Twins(lambda: Narrow(USES[use]), lambda p: torch.optim.Adam(p, lr=0.01), **options)
    twins.tolerance = close = {"rtol": 1e-3, "atol": 1e-3}
    assert_close(*twins.both(lambda model: model(data(0, 16, 5))), **close)
    twins.backward(lambda model: model(data(0, 16, 5)).mean())
    assert_close(*twins.both(lambda model: [p.grad.float() for p in model.parameters()]), **close)
    twins.step()
    assert_close(*twins.both(lambda model: [p.detach().float() for p in model.parameters()]), **close)
    assert {p.dtype for p in twins.model.parameters()} == {torch.float16}


def _change(model, start):
    return torch.cat([(value - start[name]).flatten() for name, value in og.state_dict(model).items()])


MODELS = {name: zoo.ZOO[name] for name in zoo.ZOO.keys() - {"rrelu", "reparametrised"}}
MODELS["llama"] = tiny.model, lambda model, step: model(ids(step, 90, 2, 9), labels=ids(step, 90, 2, 9)).loss


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("name", sorted(MODELS))
def test_any_model_trains_in_16_bits_and_the_tier_changes_nothing(name, precision):
    build, loss = MODELS[name]
    options, start = {"precision": precision, "scaler": og.LossScaler(initial_scale=8)}, built(build).state_dict()
    results = []
    for tier in ("memory", "disk"):
        twins = Twins(build, lambda p: torch.optim.SGD(p, lr=1e-3), **options, **TIERS[tier])
        twins.tolerance = {"rtol": 0.03, "atol": 0.01}
        twins.backward(lambda model: loss(model, 0))
        twins.step()
        results.append(_change(twins.model, start))
    want = _change(twins.plain, start)
    assert all((got - want).norm() < {"bf16": 0.1, "fp16": 0.03}[precision] * want.norm() for got in results)
    assert (results[0] - results[1]).norm() < 0.02 * want.norm()


@pytest.mark.parametrize("tier", ["memory", "disk"])
@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("make", [torch.optim.SGD, type("Own", (torch.optim.SGD,), {})])
def test_small_gradients_and_small_updates_are_not_lost(precision, tier, make):
    model = nn.Linear(4, 1, bias=False)
    nn.init.ones_(model.weight)
    scaler = og.LossScaler(initial_scale=4096) if precision == "fp16" else None
    model, optimizer = og.prepare(
        model, make(model.parameters(), 2**-14), precision=precision, scaler=scaler, **TIERS[tier]
    )
    for size in (1.0, *[2.0**-14] * 16):
        optimizer.backward(model(torch.ones(1, 4)).sum() * size)
    assert model.weight.grad.tolist() == [[1 + 2**-10] * 4]
    optimizer.step()
    assert og.state_dict(model)["weight"].tolist() == [[1 - 2**-14 - 2**-24] * 4]
    assert model.weight.tolist() == [[1.0] * 4]


def test_the_scale_keeps_fp16_gradients_from_underflowing_and_shows_nowhere():
    twins, seen = Twins(zoo.mlp, precision="fp16", scaler=og.LossScaler(initial_scale=2**24)), []
    twins.model[0].bias.register_hook(seen.append)
    inputs = [data(0, 5, 16).requires_grad_() for _ in range(2)]
    twins.optimizer.backward(twins.model(inputs[0]).square().mean() * 1e-7)
    (twins.plain(inputs[1]).square().mean() * 1e-7).backward()
    twins.tolerance = {"rtol": 0.01, "atol": 1e-11}
    twins.check_gradients()
    assert_close([inputs[0].grad, *seen], [inputs[1].grad, twins.plain[0].bias.grad], **twins.tolerance)
    with pytest.raises(og.OutgrowError, match=r"optimizer\.backward\(loss\)"):
        twins.model(inputs[0]).sum().backward()


def _attempt(twins, finite):
    twins.optimizer.backward(zoo.vector_loss(twins.model, 0) * (1 if finite else torch.inf))
    twins.optimizer.step()
    twins.optimizer.zero_grad()
    assert twins.optimizer.skipped != finite
    return twins.optimizer.loss_scale


def test_the_scale_backs_off_with_hysteresis_and_grows():
    scaler = og.LossScaler(initial_scale=16, growth_factor=4, growth_interval=2, min_scale=3)
    twins = Twins(zoo.mlp, precision="fp16", scaler=scaler)
    scales = [_attempt(twins, bool(finite)) for finite in (0, 0, 0, 0, 1, 0, 1, 1, 0, 1, 0)]
    assert scales == [16, 8, 4, 3, 3, 3, 3, 12, 12, 12, 6]
    fixed = Twins(zoo.mlp, precision="fp16", scaler=dataclasses.replace(scaler, dynamic=False))
    assert {_attempt(fixed, bool(finite)) for finite in (0, 0, 0, 1, 1, 1)} == {16}
    assert [Twins(zoo.mlp, precision=p).optimizer.loss_scale for p in ("fp32", "bf16", "fp16")] == [1, 1, 65536]


def test_a_real_overflow_lowers_the_scale_until_steps_go_through():
    twins = Twins(zoo.mlp, precision="fp16", scaler=og.LossScaler(initial_scale=2**30))
    skipped = []
    for _ in range(20):
        twins.optimizer.backward(zoo.vector_loss(twins.model, 0))
        twins.step()
        skipped.append(twins.optimizer.skipped)
    assert skipped[0] and not skipped[-1] and 2**10 < twins.optimizer.loss_scale < 2**25


@pytest.mark.parametrize("tier", ["memory", "disk"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("make", [adamw, torch.optim.RMSprop])
def test_a_skipped_step_changes_nothing(make, precision, tier):
    twins = Twins(zoo.mlp, make, precision=precision, scaler=og.LossScaler(initial_scale=2), **TIERS[tier])

    def everything():
        state = twins.optimizer.state_dict()["state"]
        return og.state_dict(twins.model), [{k: v.clone() for k, v in each.items()} for each in state.values()]

    _attempt(twins, True)
    before = everything()
    _attempt(twins, False)
    assert_close(everything(), before, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_endless_skipping_names_the_first_bad_parameter(precision):
    twins = Twins(zoo.mlp, precision=precision, scaler=og.LossScaler(initial_scale=4) if precision == "fp16" else None)
    for parameter in (twins.model[3].weight, twins.model[2].bias):
        parameter.register_hook(lambda grad: grad * torch.nan)
    with pytest.raises(og.OutgrowError, match=r"first in 2\.bias"):
        for _ in range(MOST_HOPELESS_SKIPS + 3):
            twins.optimizer.backward(zoo.vector_loss(twins.model, 0))
            twins.step()


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Batch:
    features: dict
    count: torch.Tensor


def test_inputs_keep_their_dtype_and_outputs_are_fp32_wherever_they_sit():
    class Echo(nn.Linear):
        def forward(self, batch, *, extra):
            assert batch.features["x"][0].left is extra[0]
            self.seen = [batch.features["x"][0].left.dtype, batch.features["x"][0].right.dtype, batch.count.dtype]
            return {"out": (super().forward(extra[0]), batch)}

    model, _ = og.prepare(Echo(3, 2), None, precision="bf16")
    x = data(0, 3)
    batch = Batch({"x": [Pair(x, x.double())]}, torch.tensor(3))
    out, echoed = model(batch, extra=(x,))["out"]
    assert model.seen == [torch.float32, torch.float64, torch.int64]
    assert out.dtype == echoed.features["x"][0].right.dtype == torch.float32
    assert batch.features["x"][0].left is x


@pytest.mark.parametrize("precision", DTYPES)
def test_buffers_keep_their_dtype_and_bits(precision):
    twins = Twins(tiny.model, precision=precision)
    assert_close(*twins.both(lambda model: dict(model.named_buffers())), rtol=0, atol=0)
    twins = Twins(zoo.convolutional, precision=precision)
    twins.both(lambda model: zoo.image_loss(model, 0))
    assert_close(*twins.both(lambda model: dict(model.named_buffers())), rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("tier", ["memory", "disk"])
@pytest.mark.parametrize(
    ("patterns", "kept"),
    [(["3.*"], {"3.weight", "3.bias"}), ("2", {"2.weight", "2.bias"}), (["bias"], {"0.bias", "2.bias", "3.bias"})],
)
def test_keep_fp32(patterns, kept, tier):
    twins = Twins(zoo.mlp, precision="bf16", keep_fp32=patterns, **TIERS[tier])
    assert {name for name, p in twins.model.named_parameters() if p.dtype == torch.float32} == kept
    twins.tolerance = {"rtol": 0.02, "atol": 0.01}
    twins.train(zoo.vector_loss)


def test_a_module_kept_in_fp32_computes_in_fp32():
    twins, seen = Twins(zoo.mlp, precision="bf16", keep_fp32=["3.*"]), []
    twins.model[3].register_forward_hook(lambda _, inputs, out: seen.extend([inputs[0].float(), out]))
    twins.model(data(0, 5, 16))
    assert_close(seen[1], twins.plain[3](seen[0]))


@pytest.mark.parametrize("precision", DTYPES)
def test_load_state_dict_reaches_the_masters(precision):
    twins, other = Twins(zoo.mlp, precision=precision), zoo.mlp().state_dict()
    twins.model.load_state_dict(other)
    assert_close(og.state_dict(twins.model), dict(other), rtol=0, atol=0)


@pytest.mark.parametrize("precision", DTYPES)
def test_a_checkpoint_around_the_whole_model(precision):
    twins = Twins(zoo.mlp, precision=precision, host_cache=0, scaler=og.LossScaler(initial_scale=8))
    twins.tolerance = {"rtol": 0.02, "atol": 0.01}
    twins.train(lambda model, step: checkpoint(lambda x: model(x).sin(), data(step, 5, 16), use_reentrant=False).mean())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_copy_that_is_prepared_again_keeps_its_masters(precision):
    twins = Twins(zoo.mlp, precision="bf16")
    twin = copy.deepcopy(twins.model)
    og.prepare(twin, adamw(twin.parameters()), precision=precision)
    assert_close(og.state_dict(twin), dict(twins.plain.state_dict()), rtol=0, atol=0)
    assert_close(twin(data(0, 16)), twins.plain(data(0, 16)), rtol=0.03, atol=0.01)


def test_a_model_that_arrives_in_16_bits_trains_in_fp32():
    twins = Twins(lambda: zoo.convolutional().bfloat16())
    twins.plain.float()
    twins.train(zoo.image_loss)


def test_a_frozen_model_has_no_masters_and_auto_picks_a_real_precision():
    model, _ = og.prepare(zoo.mlp(), None, precision="bf16")
    store = model[0].weight.source.store
    assert store.usage("host") == store.usage("host", "weights") == 2 * sum(p.numel() for p in model.parameters())
    assert (
        og.plan(zoo.mlp(), precision="auto").precision == devices.interface_for(torch.device("cpu")).fastest_precision()
    )


@pytest.mark.parametrize(
    "bad", [{"initial_scale": 0}, {"backoff_factor": 1}, {"growth_factor": 0.5}, {"hysteresis": 0}]
)
def test_a_bad_scaler_is_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        og.LossScaler(**bad)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_what_forward_writes_to_its_arguments_reaches_the_caller(mode, precision):
    class Writes(nn.Linear):
        def forward(self, x, state, history, cache):
            state["h"], cache[0] = state["h"] + 1, 7
            history.append(x)

    model, _ = og.prepare(Writes(2, 2).bfloat16(), None, precision=precision)  # in fp32 it gets copies
    x, kept = data(0, 2).half(), data(1, 2).half()
    state, history, cache = {"h": torch.zeros(2).half(), "kept": kept}, [kept], torch.zeros(2).half()
    with mode():
        model(x, state, history, cache)
    assert state["h"].tolist() == [1, 1] and cache.tolist() == [7, 0]
    assert state["kept"] is history[0] is kept and history[1] is x


def test_a_weight_used_outside_forward():
    twins = Twins(zoo.mlp, precision="bf16")
    twins.tolerance = {"rtol": 0.02, "atol": 0.01}
    twins.train(lambda model, step: (model(data(step, 5, 16)) @ model[0].weight.T).float().square().mean())


@pytest.mark.parametrize("precision", DTYPES)
def test_masters_and_the_scale_survive_state_dicts_and_a_backup(precision, tmp_path):
    first, second = (Twins(zoo.mlp, adamw, precision=precision, host_cache=0) for _ in range(2))
    for finite in (False, False, False, True):
        _attempt(first, finite)
    want = og.state_dict(first.model)
    for parameter in first.model.parameters():
        parameter.data.copy_(parameter.data.clone())
    torch.save([first.model.state_dict(), first.optimizer.state_dict()], tmp_path / "saved.pt")
    for target, saved in zip((second.model, second.optimizer), torch.load(tmp_path / "saved.pt"), strict=True):
        target.load_state_dict(saved)
    assert_close(og.state_dict(second.model), want, rtol=0, atol=0)
    assert second.optimizer.loss_scale == first.optimizer.loss_scale
