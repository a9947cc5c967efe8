"""The classes as drop-in replacements: state dicts, hooks, and whatever a user may change between steps."""

import contextlib
import copy
import io
import math
import pickle
import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import outgrow as og
from outgrow.errors import InputError, OutgrowError
from outgrow.kernels.table import Table
from outgrow.optim import distributed
from tests.kernels.paths import needs_core
from tests.optim.twins import DTYPES, OPTIMIZERS, Twins, build

every_optimizer = pytest.mark.parametrize("kind", OPTIMIZERS)


def train(optimizer, steps):
    for step in steps:
        for param in optimizer.param_groups[0]["params"]:
            param.grad = torch.randn(param.shape, dtype=param.dtype, generator=torch.Generator().manual_seed(step))
        optimizer.step()


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@every_optimizer
def test_state_dicts_load_in_both_directions(kind):
    params, wants = ([torch.linspace(-1, 1, 12).view(3, 4).clone()] for _ in range(2))
    train(build(kind, wants, torch.optim), range(6))
    saved = None
    for namespace, steps in [(og.optim, (0, 1)), (torch.optim, (2, 3)), (og.optim, (4, 5))]:
        optimizer = build(kind, params, namespace, **({"lr": 9.0} if saved else {}))
        if saved:
            optimizer.load_state_dict(saved)
        train(optimizer, steps)
        saved = through_a_file(optimizer.state_dict())
    assert_close(params, wants)


@every_optimizer
@pytest.mark.parametrize("bits", [32, 8])
def test_resuming_is_exact(kind, bits):
    wants = [torch.randn(3, 100, dtype=dtype) for dtype in (*DTYPES, torch.complex64)]
    unbroken = build(kind, wants, state_bits=bits)
    train(unbroken, range(3))
    params = [torch.zeros_like(want) for want in wants]
    resumed = build(kind, params, state_bits=bits)
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    torch._foreach_copy_(params, wants)  # the model may load after the optimizer
    for optimizer in (unbroken, resumed):
        train(optimizer, range(3, 6))
    assert_close([params, resumed.state_dict()["state"]], [wants, unbroken.state_dict()["state"]], rtol=0, atol=0)


def test_8_bit_state_goes_to_torch_and_back():
    params = [torch.randn(600)]
    ours, theirs = og.optim.AdamW(params, state_bits=8), torch.optim.AdamW(params)
    train(ours, range(2))
    theirs.load_state_dict(ours.state_dict())
    assert theirs.state[params[0]].keys() == {"step", "exp_avg", "exp_avg_sq"}
    train(theirs, [2])
    ours.load_state_dict(theirs.state_dict())
    assert ours.state[params[0]]["exp_avg_sq"].dtype is torch.uint8
    assert_close(ours.state_dict()["state"][0]["exp_avg_sq"], theirs.state[params[0]]["exp_avg_sq"], rtol=0.07, atol=0)


def test_a_state_dict_that_does_not_fit_changes_nothing():
    twins = Twins("adamw", [torch.randn(2, 3)]).run(1)
    for kind, params, message in [
        ("adamw", [torch.ones(3, 2)], r"shape \(3, 2\)"),
        ("momentum", [torch.ones(2, 3)], "betas"),
        ("adamw", [torch.ones(2, 3), torch.ones(1)], "doesn't match"),
    ]:
        other = build(kind, params, torch.optim, lr=7.0)
        train(other, [0])
        with pytest.raises(ValueError, match=message):
            twins.ours.load_state_dict(other.state_dict())
    twins.run(1)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_continues_alone(duplicate):
    first = og.optim.AdamW([torch.randn(300).bfloat16()], max_grad_norm=0.5, state_bits=8)
    train(first, range(3))
    second = duplicate(first)
    for optimizer in (first, second):
        train(optimizer, range(3, 5))
    assert_close(first.state_dict()["state"], second.state_dict()["state"], rtol=0, atol=0)


def shift(optimizer, name):
    state = optimizer.state[optimizer.param_groups[0]["params"][0]]
    state[name] = state[name] + 1


def transpose_in_place(tensor):
    tensor.data = tensor.data.T


CHANGES = {
    "rate": lambda o, p: o.param_groups[0].update(lr=torch.tensor(0.2), betas=(0.5, 0.6)),
    "new data": lambda o, p: setattr(p, "data", p.data * 2),
    "same address, other strides": lambda o, p: transpose_in_place(p),
    "new moment": lambda o, p: shift(o, "exp_avg"),
    "new moment data": lambda o, p: setattr(o.state[p]["exp_avg"], "data", o.state[p]["exp_avg"] * 3),
    "new counter": lambda o, p: shift(o, "step"),
    "counter reset": lambda o, p: o.state[p]["step"].zero_(),
    "state dropped": lambda o, p: o.state.pop(p),
    "reloaded": lambda o, p: o.load_state_dict(o.state_dict()),
    "order": lambda o, p: o.param_groups[0]["params"].reverse(),
    "regrouped": lambda o, p: o.add_param_group({"params": [o.param_groups[0]["params"].pop()], "lr": 0.3}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_between_steps_count(change):
    twins = Twins("adamw", [torch.randn(4, 4), torch.randn(4, 4)]).run(3)
    twins.compare = lambda: assert_close(twins.params, [want.float() for want in twins.wants])
    CHANGES[change](twins.ours, twins.params[0])
    CHANGES[change](twins.theirs, twins.wants[0])
    twins.run(3)


@needs_core
@pytest.mark.parametrize("start", [0, 1, 8, 15, 16])
def test_a_steady_step_is_repeated_unless_a_gradient_meets_what_it_writes(monkeypatch, start):
    monkeypatch.setenv("OUTGROW_ISA", "scalar")
    memory = torch.ones(24)
    train(optimizer := og.optim.AdamW([torch.ones(5), param := memory[8:16]]), range(2))
    built, update = [], distributed.update
    monkeypatch.setattr(distributed, "update", lambda *args, **kwargs: built.append(1) or update(*args, **kwargs))
    param.grad, apart = memory[start : start + 8], start in (0, 16)
    with contextlib.nullcontext() if apart else pytest.raises(InputError, match="overlap"):
        optimizer.step()
    assert (len(built), optimizer.state[param]["step"]) == ((0, 3) if apart else (1, 2))


def test_momentum_may_be_turned_on_later():
    twins = Twins("sgd", [torch.randn(9)]).run(2)
    for optimizer in (twins.ours, twins.theirs):
        optimizer.param_groups[0].update(momentum=0.9, dampening=0.5)
    twins.run(3)


def test_a_parameter_may_be_cast_between_steps():
    param = torch.ones(40)
    optimizer = og.optim.SGD([param], lr=0.125)
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float32):
        param.grad, param.data = None, param.data.to(dtype)
        param.grad = torch.ones_like(param)
        optimizer.step()
        optimizer.step()
    assert param.tolist() == [0] * 40


def test_a_parameter_that_shrank_is_refused():
    twins = Twins("adamw", [torch.randn(40)]).run(2)
    param = twins.params[0]
    param.grad, param.data = None, param.data[:5]
    param.grad = torch.ones(5)
    with pytest.raises(InputError, match="exp_avg has 40 elements"):
        twins.ours.step()


@needs_core
def test_a_step_is_one_native_call_and_keeps_no_tensor(monkeypatch):
    monkeypatch.setenv("OUTGROW_ISA", "scalar")
    calls, run = [], Table.run
    monkeypatch.setattr(Table, "run", lambda table, name, values: calls.append(name) or run(table, name, values))
    params = [torch.randn(2, 3, 4, 5).to(dtype) for dtype in DTYPES]
    for group in (params, [param.contiguous(memory_format=torch.channels_last) for param in params]):
        optimizer = og.optim.AdamW([{"params": group[:1], "lr": 0.1}, {"params": group[1:]}], max_grad_norm=1.0)
        for param in group:
            param.grad = torch.ones_like(param)
        optimizer.step()
        optimizer.step()
        held = [weakref.ref(group[0].grad), weakref.ref(optimizer.state[group[0]]["exp_avg"])]
        optimizer.zero_grad()
        optimizer.state.clear()
        assert [reference() for reference in held] == [None, None]
    assert calls == ["sum_squares", "update"] * 4


def test_a_step_before_backward_is_noticed():
    param = torch.randn(5, requires_grad=True)
    param.grad = torch.ones(5)
    optimizer = og.optim.Adam([param])
    for _ in range(3):
        loss = param.square().sum()
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_non_finite_gradient_skips_the_step(bad):
    twins = Twins("adamw", [torch.randn(9), torch.randn(9).half()], max_grad_norm=1.0).run(2)
    twins.params[1].grad[4] = bad
    twins.ours.step()
    assert twins.ours.skipped and not math.isfinite(twins.ours.grad_norm)
    twins.compare()
    assert not twins.run(1).ours.skipped


def test_endless_skipping_names_the_parameter():
    layer = torch.nn.Linear(2, 2)
    layer.weight.grad, layer.bias.grad = torch.ones(2, 2), torch.tensor([1.0, math.nan])
    optimizer = og.optim.SGD(layer.named_parameters(), max_grad_norm=1.0)
    with pytest.raises(OutgrowError, match="parameter 'bias'"):
        for _ in range(100):
            optimizer.step()


def test_schedulers_closures_hooks_and_scalers():
    def run(namespace):
        param, events = torch.linspace(1, 2, 5).requires_grad_(), []
        optimizer, scaler = namespace.AdamW([param]), torch.amp.GradScaler("cpu")
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=9)
        optimizer.register_step_post_hook(lambda *_: events.append(param[0].item()))
        for _ in range(3):
            optimizer.zero_grad()
            events.append(optimizer.step(lambda: param.sin().sum().backward() or 7.0))
            optimizer.zero_grad()
            scaler.scale(param.sin().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        return events

    assert run(og.optim) == pytest.approx(run(torch.optim))


@every_optimizer
def test_complex_parameters(kind):
    Twins(kind, [torch.randn(3, 4, dtype=torch.complex64)], max_grad_norm=1.0).run(3)


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients(name):
    def run(namespace):
        table = torch.nn.Embedding.from_pretrained(torch.linspace(1, 2, 20).view(5, 4), freeze=False, sparse=True)
        optimizer = getattr(namespace, name)(table.parameters(), lr=0.1)
        for ids in ([0, 0, 3], [3, 4]):
            optimizer.zero_grad()
            table(torch.tensor(ids)).square().sum().backward()
            optimizer.step()
        return table.weight

    assert_close(run(og.optim), run(torch.optim))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tensor_subclass_goes_through_operators(dtype):
    plain = torch.randn(30).to(dtype)
    wrapped = TwoTensor(plain.clone(), plain.clone())
    plain.grad = torch.randn_like(plain)
    wrapped.grad = TwoTensor(plain.grad.clone(), plain.grad.clone())
    optimizer = og.optim.AdamW([plain, wrapped], lr=0.1)
    optimizer.step()
    optimizer.step()
    assert_close([wrapped.a, wrapped.b], [plain, plain])


def test_parameters_that_share_memory_are_updated_in_turn():
    def run(namespace):
        memory = torch.linspace(1, 2, 40)
        train(namespace.AdamW([memory[:30], memory[10:]], lr=0.1, weight_decay=0.5), range(3))
        return memory

    assert_close(run(og.optim), run(torch.optim))


@pytest.mark.parametrize(
    "options", [{"lr": -1}, {"state_bits": 4}, {"max_grad_norm": 0}, {"differentiable": True}, {"capturable": True}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}|learning rate"):
        og.optim.Adam([torch.ones(1)], **options)
