"""The classes for Apple's and Intel's GPUs, with the emulated card behind PyTorch's own `torch.mps` and `torch.xpu`."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import outgrow as og
from outgrow import _torch, devices, system
from outgrow.checkpoint.randomness import random_state, set_random_state
from outgrow.devices import discovery
from outgrow.devices.mps import Mps
from outgrow.devices.xpu import Xpu
from outgrow.errors import BudgetError, InputError
from outgrow.llm.models.trainable import choose_device
from outgrow.memory import GIB, MIB
from outgrow.memory.budget import Budget
from tests.devices.contract import *  # noqa: F403
from tests.gpu.small import HostTwins, deep, deep_loss, on_gpu
from tests.support.twins import adamw

CARD = torch.device("cuda", 0)


def bind(monkeypatch, owner, **functions):
    for name, function in functions.items():
        monkeypatch.setattr(owner, name, function, raising=False)


@pytest.fixture
def apple(gpu, monkeypatch):
    generator = torch.cuda.default_generators[0]
    bind(
        monkeypatch,
        torch._C,
        _has_mps=True,
        _mps_is_available=lambda: True,
        _mps_currentAllocatedMemory=lambda: gpu.used,
        _mps_driverAllocatedMemory=lambda: gpu.used,
        _mps_recommendedMaxMemory=lambda: gpu.capacity,
        _mps_setMemoryFraction=lambda fraction: setattr(gpu, "allowed", round(min(fraction, 1) * gpu.capacity)),
        _mps_emptyCache=lambda: None,
        _mps_deviceSynchronize=torch.cuda.synchronize,
        _mps_get_name=lambda: "Apple",
        _mps_is_on_macos_or_newer=lambda major, minor: True,
    )
    monkeypatch.setattr(torch.mps, "_default_mps_generator", generator)
    assert _torch.get_default_mps_generator() is generator
    yield Mps(CARD)
    torch.backends.mps.is_available.cache_clear()


@pytest.fixture
def intel(gpu, monkeypatch):
    def unknown(device):
        raise RuntimeError("The device doesn't support querying the available free memory.")

    card = SimpleNamespace(name="Intel", total_memory=gpu.capacity, has_bfloat16_conversions=True)
    bind(monkeypatch, torch.xpu, is_available=lambda: True, get_device_properties=lambda device=None: card)
    monkeypatch.setattr(torch.accelerator, "get_memory_info", unknown)
    return Xpu(CARD)


@pytest.fixture(params=["apple", "intel"])
def interface(request, monkeypatch):
    interface = request.getfixturevalue(request.param)
    monkeypatch.setattr(discovery, "_interfaces", {CARD: interface})
    return interface


class NoFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        assert not any(tensor.is_cuda and tensor.dtype is torch.float64 for tensor in tensors), func
        return result


def test_training_under_a_budget_needs_no_float64(interface):
    with on_gpu(160) as (gpu, card), NoFloat64():
        HostTwins(deep, adamw, **card, max_grad_norm=0.01, activations="recompute").train(deep_loss, steps=2)
    assert gpu.downloaded_bytes


def test_recomputing_holds_the_budget_when_the_samples_miss_every_peak(apple, monkeypatch):
    monkeypatch.setattr(discovery, "_interfaces", {CARD: apple})
    monkeypatch.setattr(Budget, "_sample", staticmethod(lambda reference, stop: None))
    with on_gpu(160) as (_, card):
        HostTwins(deep, adamw, **card, activations="recompute").train(deep_loss, steps=2)


def test_on_unified_memory_the_gpu_and_ram_share_the_budget(apple, monkeypatch):
    monkeypatch.setattr(discovery, "_interfaces", {CARD: apple})
    monkeypatch.setattr(system, "available_bytes", lambda: 6 * GIB)
    with og.empty():
        model = nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(8)))
    optimizer = adamw(model.parameters())
    memory = system.resident_bytes() + 2 * GIB
    for options in ({"memory": memory}, {"memory": memory, "device_memory": "64GiB"}, {"device_memory": "1GiB"}, {}):
        plan = og.plan(model, optimizer, device="cuda", **options)
        assert plan.memory_bytes <= options.get("memory", system.resident_bytes() + 6 * GIB)
        assert plan.process_bytes + plan.device_memory_bytes + plan.host_cache_bytes <= plan.memory_bytes
        assert plan.device_memory_bytes >= GIB and plan.host_cache_bytes > 0 and plan.disk_bytes
    plan = og.plan(model, optimizer, device="cuda", memory=system.resident_bytes() + 220 * MIB)
    assert isinstance(plan.refusal, BudgetError) and "part of memory=" in str(plan.refusal)


def test_the_command_takes_a_gpu_that_is_there_and_refuses_one_that_is_not(apple):
    assert choose_device("mps") == torch.device("mps")
    with pytest.raises(InputError, match="finds 0"):
        choose_device("xpu")
    with pytest.raises(InputError, match="one process"):
        choose_device("mps", local_ranks=2)


def test_a_checkpoint_has_the_random_state_of_the_gpu_in_use(apple, monkeypatch):
    monkeypatch.setattr(discovery, "_interfaces", {})
    assert "mps" not in random_state()
    devices.interface_for(torch.device("mps"))
    state = random_state()
    del state["cuda"]
    first = torch.rand(8, device=CARD)
    set_random_state(state)
    assert torch.rand(8, device=CARD).equal(first)
