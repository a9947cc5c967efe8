"""Training on three tiers, on an emulated card of some KiB. test_cuda.py does it at a size that suits a real one."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import outgrow as og
from outgrow.errors import BudgetError
from outgrow.memory import KIB
from tests import ranks
from tests.checkpoint import runs
from tests.gpu.small import BELOW, HostTwins, counted_updates, deep, deep_loss, on_gpu
from tests.support import quantised, zoo
from tests.support.twins import adamw, data, sgd

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.fixture
def updates():
    with counted_updates() as counts:
        yield counts


@pytest.mark.parametrize(
    ("name", "below"),
    [
        ("convolutional", "disk"),
        ("recurrent", "host"),
        ("transformer", "disk"),
        ("tied", "host"),
    ],
)
def test_any_model_trains_as_in_plain_pytorch(updates, name, below):
    build, loss = zoo.ZOO[name]

    def loss_on_host(model, step):
        return loss(lambda inputs: model(inputs).cpu(), step)

    with on_gpu(224 if name == "recurrent" else 96) as (gpu, card):
        HostTwins(build, **card, **BELOW[below], max_grad_norm=0.5).train(loss_on_host, steps=4)
    assert updates["host"] and pinned_traffic(gpu)


OPTIMIZERS = {
    "sgd": sgd,
    "adamw": adamw,
    "adagrad": lambda p: torch.optim.Adagrad(p, lr=0.01, eps=1e-4),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_stays_on_the_gpu_as_far_as_it_fits_and_the_host_updates_the_rest(updates, name):
    with on_gpu(160) as (_, card):
        twins = HostTwins(deep, OPTIMIZERS[name], **card, max_grad_norm=0.01)
        for calls in (1, 4, 2, 1):
            for call in range(calls):
                twins.backward(lambda model, call=call: deep_loss(model, call))
            before = og.gradients(twins.model)
            torch.nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.01)
            for optimizer in (twins.optimizer, twins.plain_optimizer):
                optimizer.step()
            if calls == 2:
                assert_close(og.gradients(twins.model), before, rtol=0, atol=0)
            twins.optimizer.zero_grad()
            twins.plain_optimizer.zero_grad()
        twins.check_weights()
    assert updates["device"] and updates["host"]


def test_any_other_optimizer_runs_on_the_gpu_slab_by_slab():
    with on_gpu(80) as (gpu, card):
        HostTwins(deep, lambda p: torch.optim.RMSprop(p, lr=1e-3, eps=1e-3), **card).train(deep_loss)
    assert pinned_traffic(gpu)


@pytest.mark.parametrize(("precision", "bits"), [("bf16", 32), ("fp16", 8)])
def test_16_bit_training_is_the_same_wherever_the_state_is(updates, precision, bits):
    def trained(**options):
        twins = HostTwins(deep, lambda p: og.optim.SGD(p, lr=0.1, momentum=0.9, state_bits=bits), **options)
        for step in range(4):
            twins.optimizer.backward(deep_loss(twins.model, step))
            twins.optimizer.step()
            twins.optimizer.zero_grad()
        return og.state_dict(twins.model)

    want = trained(precision=precision, host_cache=0)
    with on_gpu(160) as (_, card):
        assert_close(trained(precision=precision, **card), want, rtol=1e-4, atol=2e-5)
    assert updates["device"] and updates["host"]


def pinned_traffic(gpu):
    """The store's copies. Inputs, and what a test reads back, are pageable."""
    return gpu.uploaded_bytes + gpu.downloaded_bytes - gpu.pageable_bytes


def test_a_model_with_room_stays_on_the_gpu_once_it_is_measured():
    with on_gpu(1100) as (gpu, card):
        twins = HostTwins(deep, adamw, **card)
        twins.train(lambda model, step: model(data(step, 300, 16)).square().mean(), steps=2)
        traffic = pinned_traffic(gpu)
        twins.train(deep_loss)
    assert 0 < traffic == pinned_traffic(gpu)
    assert not twins.model[0][0].weight.source.store.has_evicted


@pytest.mark.parametrize("below", BELOW)
def test_activations_leave_the_gpu_and_the_tracer_sees_every_tier(monkeypatch, below):
    monkeypatch.setattr("outgrow.activations.spill._SMALLEST_BYTES", 1)
    with on_gpu(128) as (gpu, card), og.MemoryTracer() as m:
        twins = HostTwins(deep, adamw, **card, activations="spill", **BELOW[below])
        twins.train(lambda model, step: model(data(step, 100, 16)).square().mean())
        assert 0 < m.peak("device") <= 128 * KIB and m.peak("device", "activations") and m.peak(below, "activations")
        assert (m.peak("disk") > 0) == (below == "disk")
        with pytest.raises(torch.OutOfMemoryError):
            twins.model(data(0, 1000, 16))
        assert gpu.peak <= 128 * KIB
        gpu.allowed = gpu.capacity  # as on a device whose allocator cannot be bound
        with pytest.raises(BudgetError, match=r"device_memory=128KiB\. Raise it"):
            twins.model(data(0, 1000, 16))
        gpu.peak = 128 * KIB


def test_a_checkpoint_holds_the_moment_of_the_call_wherever_the_state_is(tmp_path):
    with on_gpu(160) as (_, card):
        twins = HostTwins(deep, adamw, **card, activations="recompute", **BELOW["disk"])
        twins.train(deep_loss, steps=1)
        twins.backward(lambda model: deep_loss(model, 1))
        twins.step()
        saving = og.save(tmp_path / "saved", twins.model, twins.optimizer, wait=False)
        twins.optimizer.backward(deep_loss(twins.model, 2))
        twins.optimizer.step()
        twins.optimizer.zero_grad()
        saving.result()
        og.load(tmp_path / "saved", twins.model, twins.optimizer)
        twins.train(deep_loss, steps=2)


def test_a_resumed_run_is_the_unbroken_one(tmp_path):
    def build():
        model = nn.Sequential(nn.Embedding(50, 16), deep(), nn.Linear(16, 50))
        model.register_forward_hook(lambda module, inputs, out: out.cpu())
        return model

    def run(resumes):
        with on_gpu(160) as (gpu, card), runs.small_pieces():
            pair = runs.start(seed=resumes, build=build, **card, **BELOW["disk"])
            if resumes:
                og.load(tmp_path / "saved", *pair)
            else:
                runs.train(*pair, range(2))
                og.save(tmp_path / "saved", *pair, wait=False).result()
            result = runs.train(*pair, range(2, 4)), runs.weights(pair[0])
        assert pinned_traffic(gpu)
        return result

    runs.assert_same(run(False), run(True))


@pytest.mark.parametrize("below", BELOW)
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_weights_in_place_pass_through_the_gpu_and_keep_an_edit_made_there(tmp_path, below, quantize):
    def build():
        model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(12)))
        model[1:].requires_grad_(False)
        return model

    want = build()
    save_file(want.state_dict(), tmp_path / "model.safetensors")
    for layer in want[1:] if quantize else ():
        layer.weight.data = quantised.through_nf4(layer.weight.data)
    with on_gpu(128) as (_, card):
        with og.empty():
            model = build()
        options = {"weights": tmp_path, "weights_in_place": True, "quantize": quantize} | card
        model, optimizer = og.prepare(model, quantised.sgd(model), **options, **BELOW[below])
        for each, stepper in ((model, optimizer), (want, quantised.sgd(want))):
            for turn in range(3):
                each(data(turn, 2, 64)).sum().backward()
                stepper.step()
                stepper.zero_grad()
                each[5].weight[turn].add_(1)
        for name, values in want.state_dict().items():
            assert_close(og.state_dict(model, name)[name].cpu(), values)


def _train_on_ranks(zero):
    with on_gpu(192) as (_, card), counted_updates() as updates:
        twins = HostTwins(deep, adamw, **card, zero=zero, max_grad_norm=0.5)
        twins.train(deep_loss)
        del twins
    return updates["host"]


@pytest.mark.parametrize("zero", [1, 3])
def test_ranks_offload_their_shards(zero):
    assert all(ranks.run(2, _train_on_ranks, zero))
