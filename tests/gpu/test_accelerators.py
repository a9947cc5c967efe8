"""The GPU as a `DeviceInterface`: through CUDA's class, and through the one for any `torch.accelerator`."""

import pytest
import torch

import outgrow as og
from outgrow import devices
from tests.devices.contract import *  # noqa: F403
from tests.gpu.small import HostTwins, deep, deep_loss, on_gpu


@pytest.fixture(params=[devices.Cuda, devices.Accelerator])
def interface(request):
    return request.param(torch.device("cuda", 0))


def test_budgets_on_another_accelerator_train_as_plain_pytorch(gpu, monkeypatch, tmp_path):
    accelerator = devices.Accelerator(torch.device("cuda", 0))
    monkeypatch.setattr(devices, "accelerator_for", lambda device: accelerator if devices.is_gpu(device) else None)
    with on_gpu(96) as (_, card), og.MemoryTracer() as tracer:
        twins = HostTwins(deep, **card, memory="64GiB", host_cache="16KiB", disk=tmp_path)
        twins.train(deep_loss)
    released = og.release(twins.model).state_dict()
    torch.testing.assert_close(released, twins.plain.state_dict(), check_device=False)
    assert tracer.peak("disk") > 0
