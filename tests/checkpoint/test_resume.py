"""A resumed run is the unbroken one, in one process."""

import functools
import math
import random
import threading
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import outgrow as og
from outgrow import devices
from outgrow.checkpoint import context, moments
from outgrow.errors import InputError
from outgrow.formats import checkpoint_reader, files, read_extra
from outgrow.kernels import choices
from tests.checkpoint.runs import Net, assert_same, start, train, weights
from tests.support import zoo
from tests.support.twins import adamw, sgd


def ours(bits=32):
    return functools.partial(og.optim.AdamW, lr=0.01, weight_decay=0.5, eps=1e-4, state_bits=bits)


class Counting(torch.optim.Optimizer):
    """Keeps what PyTorch's own `load_state_dict` would spoil or lose."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": torch.tensor(0.01), "limits": (-math.inf, math.inf)})
        self.steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            state = self.state[p] = self.state[p] or {"signs": torch.zeros(p.shape, dtype=torch.int8), "how": "sign"}
            state["signs"] += p.grad.sign().to(torch.int8)
            assert state["signs"].dtype == torch.int8 and state["how"] == "sign"
            p.sub_(state["signs"] * self.param_groups[0]["lr"] / self.steps)

    def state_dict(self):
        return super().state_dict() | {"steps": self.steps}

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.steps = saved["steps"]


def in_bf16():
    return Net(0.3).bfloat16()


def without_transposes():
    model = Net()
    model.turned.data = model.turned.data.contiguous()
    return model


SCALER = og.LossScaler(initial_scale=2.0**20, growth_interval=2)
SETUPS = {
    "in memory": (adamw, {}),
    "spilled": (sgd, {"host_cache": 0}),
    "bf16, spilled": (adamw, {"precision": "bf16", "host_cache": "24KiB"}),
    "fp16": (adamw, {"precision": "fp16", "scaler": SCALER}),
    "8 bits": (ours(8), {}),
    "8 bits, spilled": (ours(8), {"precision": "bf16", "host_cache": 0}),
    "adagrad": (torch.optim.Adagrad, {"host_cache": "1MiB"}),
    "nadam": (torch.optim.NAdam, {"precision": "bf16", "host_cache": "1MiB"}),
    "adafactor": (lambda ps: torch.optim.Adafactor([p for p in ps if p.numel()]), {"host_cache": 0}),
    "lbfgs": (functools.partial(torch.optim.LBFGS, lr=0.1, max_iter=2), {"build": without_transposes}),
    "custom": (Counting, {}),
    "unprepared": (adamw, {"prepare": False}),
    "unprepared nadam in bf16": (torch.optim.NAdam, {"prepare": False, "build": in_bf16}),
    "unprepared masters": (ours(8), {"prepare": False, "build": in_bf16}),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_resuming_is_bit_identical_with_shuffling_and_dropout(ckpt, setup):
    make_optimizer, options = SETUPS[setup]
    options = {"build": functools.partial(Net, 0.3)} | options
    model, optimizer = start(make_optimizer, **options)
    train(model, optimizer, range(3), shuffle=True)
    optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"] / 2
    og.save(ckpt, model, optimizer, {"step": 3})
    want = train(model, optimizer, range(3, 5), shuffle=True), weights(model)
    scale, calls = getattr(optimizer, "loss_scale", None), model.calls

    # Into a new pair, and back in time in the one that has gone on.
    for resumed, again in (start(make_optimizer, seed=1, **options), (model, optimizer)):
        assert og.load(ckpt, resumed, again) == {"step": 3}
        assert_same((train(resumed, again, range(3, 5), shuffle=True), weights(resumed)), want)
        assert (getattr(again, "loss_scale", None), resumed.calls) == (scale, calls)


def test_the_choices_of_kernels_come_back_with_a_run_but_not_with_its_weights(ckpt, monkeypatch):
    def choose(answer):
        devices.set_choices(devices.get_choices() | {"a race": answer})

    monkeypatch.setattr(choices, "made", dict(choices.made))
    pair = start(prepare=False)
    choose("then")
    og.save(ckpt, *pair)
    choose("now")
    og.load(ckpt, pair[0], None)
    assert devices.get_choices()["a race"] == "now"
    og.load(ckpt, *pair)
    assert devices.get_choices()["a race"] == "then"


def test_saving_does_not_change_the_run(ckpt):
    results = []
    for saves in (False, True):
        model, optimizer = start(build=functools.partial(Net, 0.3), host_cache=0)
        for step in range(2):
            train(model, optimizer, [step], shuffle=True)
            saves and og.save(ckpt, model, optimizer)
        results.append(weights(model))
    assert_same(*results)


@pytest.mark.parametrize("name", ["channels last", "recurrent", "reparametrised", "odd strides"])
def test_unusual_models_resume(ckpt, name):
    def steps(model, optimizer):
        optimizer.zero_grad()
        optimizer.backward(loss_of(model, 0))
        optimizer.step()
        return weights(model)

    build, loss_of = zoo.ZOO[name]
    steps(*(pair := start(build=build, host_cache=0)))
    og.save(ckpt, *pair)
    want = steps(*pair)
    og.load(ckpt, *(pair := start(build=build, seed=1, host_cache=0)))
    assert_same(steps(*pair), want)


def moments_of(optimizer):
    state = optimizer.state_dict()["state"]
    return {(at, key): state[at][key].clone() for at in state for key in ("exp_avg", "exp_avg_sq", "step")}


@pytest.mark.parametrize("saved", [{"precision": "bf16", "host_cache": 0}, {"prepare": False}])
@pytest.mark.parametrize("loaded", [{"precision": "fp16"}, {"host_cache": 0}, {"prepare": False}])
def test_masters_and_moments_keep_their_bits_in_any_precision(ckpt, saved, loaded):
    train(*(first := start(**saved)), range(2))
    og.save(ckpt, *first)
    og.load(ckpt, *(second := start(seed=1, **loaded)))
    trained = [name for name, parameter in first[0].named_parameters() if parameter.requires_grad]
    assert_same(*((og.state_dict(model, trained), moments_of(optimizer)) for model, optimizer in (second, first)))


@pytest.mark.parametrize("options", [{}, {"host_cache": 0}])
@pytest.mark.parametrize(("saved", "loaded"), [(ours(8), adamw), (adamw, ours(8))])
def test_state_changes_its_width_as_in_a_state_dict(ckpt, monkeypatch, saved, loaded, options):
    monkeypatch.setattr(moments, "_RUN_NUMEL", 256)
    train(*(first := start(saved)), range(2))
    og.save(ckpt, *first)
    og.load(ckpt, *(second := start(loaded, **options)))
    _, reference = start(loaded, prepare=False)
    reference.load_state_dict(first[1].state_dict())
    assert_same(moments_of(second[1]), moments_of(reference))


def test_weights_alone_load_without_touching_the_rest(ckpt):
    train(*(first := start()), range(1))
    og.save(ckpt, *first)
    model, optimizer = start(seed=1, precision="bf16")
    before = torch.get_rng_state()
    og.load(ckpt, model, None)
    assert_same(weights(model)["up.weight"], weights(first[0])["up.weight"])
    assert not optimizer.state and torch.get_rng_state().equal(before)
    og.save(ckpt, model, None)
    with pytest.raises(InputError, match="saved without an optimizer"):
        og.load(ckpt, model, optimizer)


def test_a_model_built_empty_takes_its_weights_from_a_checkpoint(ckpt):
    og.save(ckpt, *(first := start(host_cache=0)))
    with og.empty():
        model = Net()
    with pytest.raises(InputError, match="no memory yet"):
        og.load(ckpt, model, None)
    assert_same(weights(og.prepare(model, None, weights=ckpt)[0]), weights(first[0]))


def test_a_wrapper_does_not_change_the_names(ckpt):
    og.save(ckpt, nn.DataParallel(first := nn.Linear(2, 2)), None)
    og.load(ckpt, torch.compile(second := nn.Linear(2, 2), backend="eager"), None)
    assert_same(second.state_dict(), first.state_dict())


def test_a_tensor_outside_the_model_and_sparse_state_are_kept(ckpt):
    def built(seed):
        torch.manual_seed(seed)
        model, temperature = nn.Embedding(9, 2, sparse=True), torch.randn(2, requires_grad=True)
        return model, temperature, torch.optim.SGD([model.weight, temperature], lr=0.1, momentum=0.9)

    def step(model, temperature, optimizer):
        optimizer.zero_grad()
        (model(torch.tensor([1, 4, 4])) * temperature).square().sum().backward()
        optimizer.step()
        return model.weight.detach().clone(), temperature.detach().clone()

    step(*(first := built(0)))
    og.save(ckpt, first[0], first[2])
    og.load(ckpt, (second := built(1))[0], second[2])
    assert_same(step(*second), step(*first))


def test_extra_comes_back_as_it_was(ckpt):
    plain = {
        "numbers": (1, 2**70, -0.0, 1e-320, math.inf, -math.inf, True, None),
        "text": ["", "é\ud800\n", b"\0\xff", b""],
        "keys": {1: "a", (2, "b"): {3}, "$tensor": "c"},
        "$": torch.bfloat16,
    }
    tensors = {"a/b": torch.randn(5, 200).T, "a": {"b": torch.tensor(3)}, "none": torch.zeros(0, 2, dtype=torch.bool)}
    others = [math.nan, np.float32(0.5), np.arange(6, dtype=np.uint32).reshape(2, 3).T, Counter([4, 4])]
    og.save(ckpt, model := nn.Linear(1, 1), None, [plain, tensors, others])
    for got in (og.load(ckpt, model, None), read_extra(ckpt)):
        assert repr(got[0]) == repr(plain)
        assert_same(got[1], tensors)
        assert math.isnan(got[2][0]) and got[2][1] == 0.5 and [*got[2][3].elements()] == [4, 4]
        assert got[2][2].dtype == np.uint32 and (got[2][2] == others[2]).all()


def test_a_schedule_resumes_across_a_change_of_scheduler(ckpt):
    def built():
        optimizer, schedulers = torch.optim.SGD(model.parameters(), lr=1), torch.optim.lr_scheduler
        parts = [schedulers.LinearLR(optimizer), schedulers.MultiStepLR(optimizer, [1, 2])]
        return optimizer, schedulers.SequentialLR(optimizer, parts, [2])

    def rates(optimizer, scheduler, count):
        return [(optimizer.step(), scheduler.step(), optimizer.param_groups[0]["lr"])[2] for _ in range(count)]

    model = nn.Linear(1, 1)
    rates(*(first := built()), 1)
    og.save(ckpt, model, first[0], first[1].state_dict())
    optimizer, scheduler = built()
    scheduler.load_state_dict(og.load(ckpt, model, optimizer))
    assert rates(optimizer, scheduler, 4) == rates(*first, 4)


@pytest.mark.parametrize("memory", ["fast", "slow", "scarce"])
def test_checked_weights_are_kept_as_far_as_memory_comes_in_time(ckpt, monkeypatch, memory):
    def borrow(_, nbytes):
        borrowed.append(nbytes)
        if memory == "slow":
            go.set()
            assert all_read.wait(60)
        return files.aligned_bytes(nbytes)

    def fetch(self, piece, buffer, real=checkpoint_reader.PieceReader._fetch):
        if piece.name == "model/weight":
            assert go.wait(60)
            reads.append(piece)
            len(reads) >= count and all_read.set()
        return real(self, piece, buffer)

    def find_homes(*args, real=checkpoint_reader.PieceReader._find_homes):
        real(*args)
        go.set()

    og.save(ckpt, first := nn.Embedding(60, 375), None)  # a row is a piece
    count, reads, borrowed, go, all_read = 60, [], [], threading.Event(), threading.Event()
    monkeypatch.setattr(checkpoint_reader, "_RUN_BYTES", 32768)
    monkeypatch.setattr(checkpoint_reader.PieceReader, "_fetch", fetch)
    monkeypatch.setattr(checkpoint_reader.PieceReader, "_find_homes", find_homes)
    monkeypatch.setattr(context.BufferMemory, "borrow", borrow)
    monkeypatch.setattr(context.BufferMemory, "spare_bytes", lambda _: 65536 if memory == "scarce" else 1 << 30)
    og.load(ckpt, second := nn.Embedding(60, 375), None)
    assert_same(second.weight, first.weight)
    kept = 2 * count - len(reads)
    assert {"fast": kept > 40, "slow": (kept, len(borrowed)) == (0, 1), "scarce": 8 <= kept <= 16}[memory]


def test_room_is_made_for_all_ordinary_state_at_once(ckpt, monkeypatch):
    train(*(first := start()), range(1))
    og.save(ckpt, *first)
    asked = []
    monkeypatch.setattr(context.BufferMemory, "make_room", lambda _, nbytes: asked.append(nbytes))
    og.load(ckpt, *start(seed=1))
    assert 2 * sum(p.nbytes for p in first[0].parameters() if p.requires_grad) in asked


def test_what_only_pickle_could_hold_is_refused_by_name(ckpt):
    loop = []
    loop.append(loop)
    for extra, message in [({"rng": [random.Random()]}, "extra/rng/0 is a Random"), (loop, "holds itself")]:
        with pytest.raises(InputError, match=message):
            og.save(ckpt, nn.Linear(1, 1), None, extra)
    assert not ckpt.parent.exists()


@pytest.mark.parametrize("options", [{}, {"host_cache": 0}])
def test_gradients_that_no_step_has_used_are_refused(ckpt, options):
    model, optimizer = start(**options)
    train(model, optimizer, range(1))
    og.save(ckpt, model, optimizer)
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(InputError, match="gradients that no step has used"):
        og.save(ckpt, model, optimizer)
    model.zero_grad(set_to_none=False)
    og.save(ckpt, model, optimizer.inner)
    model(torch.tensor([1])).sum().backward()
    og.load(ckpt, model, optimizer)
    assert not og.gradients(model)


def test_half_a_step_is_not_saved_and_a_load_mends_it(ckpt):
    def fails_at_last(parameters):
        class Failing(torch.optim.SGD):
            def step(self):
                super().step()
                if failing:
                    raise RuntimeError("half-way")

        return Failing(parameters, lr=0.1)

    failing = False
    og.save(ckpt, *(pair := start(fails_at_last, host_cache=0)))
    failing = True
    with pytest.raises(RuntimeError, match="half-way"):
        train(*pair, range(1))
    with pytest.raises(InputError, match="a step failed half-way"):
        og.save(ckpt, *pair)
    og.load(ckpt, *pair)
    og.save(ckpt, *pair)


def test_frozen_16_bit_weights_stay_narrow_or_widen_as_the_values_need(ckpt):
    def narrow():
        model = Net()
        model.frozen.bfloat16()
        return model

    for build in (narrow, Net):
        og.save(ckpt, *(first := start(build=build, host_cache=0)))
        og.load(ckpt, *(second := start(build=narrow, seed=1, host_cache=0)))
        assert_same(weights(second[0]), weights(first[0]))
        assert_close(train(*second, range(1)), train(*first, range(1)))
