"""A parameter that is on disk behaves as one that is not."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import outgrow as og
from outgrow.params import Geometry, Handle
from outgrow.params.geometry import ALIGNMENT
from tests.support import zoo
from tests.support.twins import TIERS, Twins, adamw, data


@pytest.fixture
def twins():
    """One step in, so that every slab has a deferred update that the test's first touch must run."""
    twins = Twins(zoo.mlp, adamw, host_cache=0)
    twins.backward(lambda model: zoo.vector_loss(model, 0))
    twins.step()
    assert len(twins.model[0].weight.source.deferred) == 3
    return twins


@given(st.lists(st.integers(0, 70), max_size=3), st.integers(1, 3000), st.randoms(use_true_random=False))
def test_slabs_tile_the_tensor(shape, slab_numel, random):
    order = random.sample(range(len(shape)), len(shape))
    tensor = torch.arange(float(torch.Size(shape).numel())).view(shape).permute(order)
    geometry, flat = Geometry.of(tensor, slab_numel), tensor.as_strided((tensor.numel(),), (1,))
    assert geometry.numel == tensor.numel() == sum(box.numel for box in geometry.boxes)
    for index, box in enumerate(geometry.boxes):
        first, end = geometry.bounds[index : index + 2]
        assert first % ALIGNMENT == 0 and geometry.shaped(index, flat[first:end]).equal(tensor[box.slices()])
        assert geometry.covering(first, end) == range(index, index + 1)


def test_the_model_keeps_its_class_parameters_and_keys():
    model = zoo.Tied()
    before, keys = list(model.parameters()), list(model.state_dict())
    model.mix.weight.note = "kept"
    prepared, _ = og.prepare(model, adamw(model.parameters()), host_cache=0)
    assert prepared is model and type(model) is zoo.Tied and list(model.state_dict()) == keys
    assert all(a is b and isinstance(a, nn.Parameter) for a, b in zip(before, model.parameters(), strict=True))
    assert model.head.weight is model.embed.weight and model.mix.weight.note == "kept"


def test_a_model_that_fits_is_left_plain():
    model = Twins(zoo.mlp).model
    assert {type(p) for p in model.parameters()} == {nn.Parameter}
    assert not any("forward" in vars(module) for module in model.modules())


def _set_data(weight):
    weight.data = weight.data * 0.5 + 1


def _swap_and_restore(weight):
    backup = weight.data
    weight.data = torch.zeros(weight.shape)
    assert not weight.any()
    weight.data = backup


def _assign(weight):
    weight[10:20, 3] = 7
    weight[torch.tensor([1, 40])] = 2.0


EDITS = {
    "kaiming": nn.init.kaiming_uniform_,
    "normal": nn.init.normal_,
    "truncated normal": nn.init.trunc_normal_,
    "orthogonal": nn.init.orthogonal_,
    "clamp": lambda w: w.data.clamp_(-0.1, 0.1),
    "broadcast": lambda w: w.mul_(data(0, 16)).add_(data(1, 48, 1)),
    "itself": lambda w: w.copy_(w).add_(w).lerp_(w.flip(0), 0.3),
    "views": lambda w: (w.T[2:5, 14:40].zero_(), w.view(-1)[250:260].fill_(3), w.chunk(2, 1)[1].neg_()),
    "out": lambda w: torch.mm(data(0, 48, 3), data(1, 3, 16), out=w.data),
    "foreach": lambda w: torch._foreach_mul_([w[:5], w[5:]], [2.0, 3.0]),
    "assignment": _assign,
    "set data": _set_data,
    "swap data": _swap_and_restore,
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits_in_place(twins, edit):
    with torch.no_grad():
        twins.both(lambda model: EDITS[edit](model[0].weight))
    twins.train(zoo.vector_loss, steps=2)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("edit", ["normal", "clamp", "broadcast", "views", "foreach", "swap data"])
def test_edits_reach_the_master_at_full_precision(edit, precision):
    twins = Twins(zoo.mlp, precision=precision, host_cache=0)
    with torch.no_grad():
        twins.both(lambda model: EDITS[edit](model[0].weight))
    twins.tolerance = {"rtol": 0, "atol": 0}
    twins.check_weights()
    assert_close(twins.model[0].weight.float(), twins.plain[0].weight, rtol=2**-8, atol=1e-6)


def test_a_refused_edit_loses_nothing(twins):
    with torch.no_grad(), pytest.raises(RuntimeError):
        twins.model[0].weight.copy_(torch.zeros(3, 3))
    for change in (lambda w: w.t_(), lambda w: setattr(w, "data", torch.zeros(3))):
        with torch.no_grad(), pytest.raises(og.OutgrowError, match=r"before og\.prepare"):
            change(twins.model[0].weight)
    twins.check_weights()


def test_reading(twins):
    reads = (
        lambda w: w.tolist(),
        lambda w: torch.from_numpy(w.detach().numpy().copy()),
        lambda w: [w.norm(), w.norm(1), w.norm(torch.inf), w.norm(dim=1), w[47, 3].item(), w[5:5].sum()],
        lambda w: torch.cat([w, w.T.reshape(48, 16)]),
        lambda w: w.detach().view(torch.int32)[20:].sum(1) != 0,
        lambda w: float(f"{w[0, 0]:.3f}"),
    )
    for read in reads:
        assert_close(*twins.both(lambda model, read=read: read(model[0].weight)), **twins.tolerance)
    assert "(48, 16)" in repr(twins.model[0].weight)


def test_hooks_from_before_and_after_prepare():
    def build():
        model = zoo.Tied()
        model.embed.weight.register_hook(lambda grad: grad * 2 + 0.01)
        model.mix.weight.register_post_accumulate_grad_hook(lambda p: p.grad.clamp_(-0.01, 0.01) is None or None)
        return model

    twins, seen = Twins(build, host_cache=0), []
    twins.both(lambda model: model.mix.weight.register_hook(seen.append))
    twins.train(zoo.token_loss)
    assert_close(seen[0::2], seen[1::2], **twins.tolerance)


def test_autograd_grad_is_not_changed_by_what_follows(twins):
    def gradients(model):
        x = data(0, 5, 16)
        found = torch.autograd.grad(model(x).sum(), list(model.parameters()))
        x.zero_()
        return found

    assert_close(*twins.both(gradients), **twins.tolerance)
    assert og.gradients(twins.model) == {}


def test_second_derivatives():
    def penalty(model, step):
        found = torch.autograd.grad(zoo.token_loss(model, step), list(model.parameters()), create_graph=True)
        return sum(grad.square().sum() for grad in found)

    Twins(zoo.Tied, host_cache=0).train(penalty, steps=2)


def test_torch_func(twins):
    def per_row(model):
        return torch.func.vmap(torch.func.grad(lambda x: model(x).square().sum()))(data(0, 3, 16))

    assert_close(*twins.both(per_row), **twins.tolerance)


def test_backward_twice_through_one_graph(twins):
    for loss in twins.both(lambda model: zoo.vector_loss(model, 1)):
        loss.backward(retain_graph=True)
        loss.backward()
    twins.check_gradients()


@pytest.mark.parametrize("changed", ["weight", "view", "activation", "step"])
def test_a_change_before_backward_raises(twins, changed):
    twins.backward(lambda model: zoo.vector_loss(model, 0))
    for model, optimizer in ((twins.plain, twins.plain_optimizer), (twins.model, twins.optimizer)):
        x = data(0, 5, 16)
        loss = model(x).sum()
        with torch.no_grad():
            changes = {"weight": model[3].weight.neg_, "view": model[3].weight[0].neg_, "activation": x.neg_}
            changes.get(changed, optimizer.step)()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_saved_activations_leave_memory(twins):
    store = twins.model[0].weight.source.store
    loss = zoo.vector_loss(twins.model, 0)
    store.settle()
    assert store.usage("disk", "activations") >= 2 * (5 * 48 * 4) and store.usage("host") == 0
    loss.backward()
    assert store.usage("disk", "activations") == 0


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_gradient_edits_reach_the_step(tier, precision):
    twins = Twins(zoo.mlp, **TIERS[tier], precision=precision)
    twins.tolerance = twins.tolerance if precision == "fp32" else {"rtol": 0.02, "atol": 0.01}
    twins.backward(lambda model: zoo.vector_loss(model, 0))
    assert_close(*twins.both(lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.01)), **twins.tolerance)
    for model in (twins.model, twins.plain):
        model[0].weight.grad[3:30] = 1
        model[3].weight.grad = torch.full_like(model[3].weight, 2)
        model[3].bias.grad = None
    twins.step()
    assert twins.optimizer.grad_norm == pytest.approx((27 * 16 + 4 * 768) ** 0.5, rel=1e-4)
    twins.tolerance = {"rtol": 1e-4, "atol": 1e-4}
    twins.check_weights()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_deep_copy_is_a_model_of_its_own(precision):
    twins = Twins(zoo.Tied, host_cache=0, precision=precision)
    twin, before = copy.deepcopy(twins.model), og.state_dict(twins.model)
    want = zoo.token_loss(twins.model, 0)
    twins.optimizer.backward(want)
    twins.optimizer.step()
    assert_close(og.state_dict(twin), before, rtol=0, atol=0)
    assert isinstance(twin.head.weight, Handle) and twin.head.weight is twin.embed.weight
    (got := zoo.token_loss(twin, 0)).backward()
    assert_close([got, og.gradients(twin)], [want, og.gradients(twins.model)], rtol=0, atol=0)


def test_conversions_are_harmless_or_refused(twins):
    twins.model.to("cpu").float().cpu()
    for convert in (twins.model.half, twins.model.double, lambda: twins.model.to("meta")):
        with pytest.raises(og.OutgrowError, match=r"precision= or device="):
            convert()
    for prepared in (twins.model, twins.optimizer):
        with pytest.raises(og.OutgrowError, match="state_dict"):
            pickle.dumps(prepared)
    twins.train(zoo.vector_loss)


def test_safetensors_gets_the_values_or_the_way_out(twins, tmp_path):
    with pytest.raises(og.OutgrowError, match=r"og\.export"):
        safetensors.torch.save_file(twins.model.state_dict(), tmp_path / "direct.safetensors")
    og.export(twins.model, tmp_path / "model.safetensors")
    assert_close(safetensors.torch.load_file(tmp_path / "model.safetensors"), dict(twins.plain.state_dict()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_compile(tier):
    twins = Twins(zoo.mlp, **TIERS[tier])
    loss = torch.compile(lambda model, x: model(x).square().mean() + model[0].weight.sum(), backend="aot_eager")
    twins.train(lambda model, step: loss(model, data(step, 5, 16)), steps=2)


def test_the_users_own_autocast(twins):
    twins.tolerance = {"rtol": 0.02, "atol": 0.01}
    twins.train(torch.autocast("cpu")(zoo.vector_loss), steps=1)


def test_bad_input_raises_as_in_pytorch():
    model = Twins(zoo.Tied, host_cache=0).model
    for tokens in ([[90]], [[-1]]):
        with pytest.raises(IndexError):
            model(torch.tensor(tokens))
    with pytest.raises(RuntimeError):
        F.linear(torch.zeros(2, 5), model.mix.weight)


def test_calls_that_need_memory_of_its_own_are_refused(twins):
    for call in (twins.model.share_memory, lambda: torch.from_dlpack(twins.model[0].weight.detach())):
        with pytest.raises(og.OutgrowError, match=r"\.clone\(\)"):
            call()
    assert str(twins.model[3].bias.detach().clone()) in repr(twins.model[3].bias)
