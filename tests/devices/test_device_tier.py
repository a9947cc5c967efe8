"""Training on three tiers, with the CPU standing in for the GPU. tests/gpu/ does it on a real one."""

import contextlib

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import outgrow as og
from outgrow.errors import BudgetError
from outgrow.memory import KIB
from outgrow.planning import planner
from tests import ranks
from tests.memory.stand_in import StandIn, standing_in
from tests.support import zoo
from tests.support.twins import Twins, adamw, data, sgd

BELOW = {"host": {}, "disk": {"host_cache": "16KiB"}}


@contextlib.contextmanager
def on_gpu(kib):
    """The plan finds most of the device taken, so that even a tiny model goes into the store."""
    with standing_in(StandIn(), kib * KIB * 15 // 16 - 28 * KIB) as gpu:
        yield gpu, kib * KIB
    assert 0 < gpu.peak <= kib * KIB


def deep():
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 48), nn.GELU(), nn.Linear(48, 16)) for _ in range(3)))


def deep_loss(model, step):
    return model(data(step, 5, 16)).square().mean()


@pytest.mark.parametrize(
    ("name", "below"),
    [
        ("convolutional", "disk"),
        ("recurrent", "host"),
        ("transformer", "disk"),
        ("tied", "host"),
    ],
)
def test_any_model_trains_as_in_plain_pytorch(name, below):
    build, loss = zoo.ZOO[name]
    with on_gpu(96) as (gpu, limit):
        Twins(build, device_memory=limit, **BELOW[below], max_grad_norm=0.5).train(loss, steps=4)
    assert gpu.host_updates and gpu.uploaded_bytes


OPTIMIZERS = {
    "sgd": sgd,
    "adamw": adamw,
    "adagrad": lambda p: torch.optim.Adagrad(p, lr=0.01, eps=1e-4),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_stays_on_the_gpu_as_far_as_it_fits_and_the_host_updates_the_rest(name):
    with on_gpu(160) as (gpu, limit):
        twins = Twins(deep, OPTIMIZERS[name], device_memory=limit, max_grad_norm=0.01)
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
    assert gpu.device_updates and gpu.host_updates


def test_any_other_optimizer_runs_on_the_gpu_slab_by_slab():
    with on_gpu(80) as (gpu, limit):
        Twins(deep, lambda p: torch.optim.RMSprop(p, lr=1e-3, eps=1e-3), device_memory=limit).train(deep_loss)
    assert gpu.downloaded_bytes


@pytest.mark.parametrize(("precision", "bits"), [("bf16", 32), ("fp16", 8)])
def test_16_bit_training_is_the_same_wherever_the_state_is(precision, bits):
    def trained(**options):
        twins = Twins(deep, lambda p: og.optim.SGD(p, lr=0.1, momentum=0.9, state_bits=bits), **options)
        for step in range(4):
            twins.optimizer.backward(deep_loss(twins.model, step))
            twins.optimizer.step()
            twins.optimizer.zero_grad()
        return og.state_dict(twins.model)

    want = trained(precision=precision, host_cache=0)
    with on_gpu(160) as (gpu, limit):
        assert_close(trained(precision=precision, device_memory=limit), want, rtol=1e-4, atol=2e-5)
    assert gpu.device_updates and gpu.host_updates


def test_a_model_with_room_stays_on_the_gpu_once_it_is_measured():
    with on_gpu(1100) as (gpu, limit):
        twins = Twins(deep, adamw, device_memory=limit)
        twins.train(lambda model, step: model(data(step, 300, 16)).square().mean(), steps=2)
        traffic = gpu.uploaded_bytes, gpu.downloaded_bytes
        twins.train(deep_loss)
    assert all(traffic) and traffic == (gpu.uploaded_bytes, gpu.downloaded_bytes)
    assert not twins.model[0][0].weight.source.store.has_evicted


@pytest.mark.parametrize("below", BELOW)
def test_activations_leave_the_gpu_and_the_tracer_sees_every_tier(monkeypatch, below):
    monkeypatch.setattr("outgrow.activations.spill._SMALLEST_BYTES", 1)
    with on_gpu(128) as (_, limit), og.MemoryTracer() as m:
        twins = Twins(deep, adamw, device_memory=limit, activations="spill", **BELOW[below])
        twins.train(lambda model, step: model(data(step, 100, 16)).square().mean())
        assert 0 < m.peak("device") <= limit and m.peak("device", "activations") and m.peak(below, "activations")
        assert (m.peak("disk") > 0) == (below == "disk")
        with pytest.raises(BudgetError, match=r"device_memory=128KiB\. Raise it"):
            twins.model(data(0, 1000, 16))


def test_a_checkpoint_holds_the_moment_of_the_call_wherever_the_state_is(tmp_path):
    with on_gpu(160) as (_, limit):
        twins = Twins(deep, adamw, device_memory=limit, activations="recompute", **BELOW["disk"])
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


def _train_on_ranks(zero):
    with pytest.MonkeyPatch.context() as patch, on_gpu(160) as (gpu, limit):
        patch.setattr(planner, "SLAB_NUMEL", 256)
        twins = Twins(deep, adamw, device_memory=limit, zero=zero, max_grad_norm=0.5)
        twins.train(deep_loss)
        del twins
    return gpu.host_updates


@pytest.mark.parametrize("zero", [1, 3])
def test_ranks_offload_their_shards(zero):
    assert all(ranks.run(2, _train_on_ranks, zero))
