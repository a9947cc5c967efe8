"""The contract of every `DeviceInterface`."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import outgrow as og
from outgrow import devices
from outgrow.memory import MIB, trim_heap
from outgrow.memory.pool import Buffer
from tests.devices.test_device_tier import deep, deep_loss, on_gpu
from tests.memory.stand_in import StandIn


def played_by(gpu, monkeypatch):
    """The class for any accelerator, over a `torch.accelerator` that the stand-in answers for."""
    event = SimpleNamespace(query=lambda: True, synchronize=lambda: None)
    stream = SimpleNamespace(record_event=lambda: event, wait_event=lambda event: None)
    for name, answer in {
        "memory_allocated": gpu.used_bytes,
        "memory_reserved": gpu.used_bytes,
        "max_memory_allocated": gpu.peak_bytes,
        "get_memory_info": lambda: (gpu.free_bytes(), gpu.total_bytes()),
        "current_stream": lambda: stream,
        "synchronize": lambda: None,
    }.items():
        assert callable(getattr(torch.accelerator, name))
        monkeypatch.setattr(torch.accelerator, name, lambda device, answer=answer: answer())
    monkeypatch.setattr(torch.cpu, "init", lambda: None, raising=False)
    monkeypatch.setattr(torch.cpu, "default_generators", {"cpu": torch.default_generator}, raising=False)
    accelerator = devices.Accelerator(torch.device("cpu"))
    accelerator.allocate = gpu.allocate
    return accelerator


@pytest.fixture(params=["cpu", "stand-in", "any accelerator", "this machine's accelerator"])
def interface(request, monkeypatch):
    if request.param == "cpu":
        return devices.interface_for(torch.device("cpu"))
    if request.param == "stand-in":
        return StandIn()
    if request.param == "any accelerator":
        return played_by(StandIn(), monkeypatch)
    if devices.gpus():
        return devices.interface_for(devices.gpus()[0])
    if not torch.accelerator.is_available():
        pytest.skip("needs a GPU")
    return devices.interface_for(torch.accelerator.current_accelerator())


def test_it_describes_itself(interface):
    assert interface.name() and interface.fastest_precision() in ("fp32", "bf16", "fp16") and 0 <= interface.slack < 1


def test_counts_follow_an_allocation(interface):
    trim_heap()
    before = interface.used_bytes()
    tensor = interface.allocate(48 * MIB).fill_(1)
    interface.synchronize()
    during = interface.used_bytes()
    del tensor
    interface.release_idle()
    assert during - before >= 40 * MIB and during - interface.used_bytes() >= 40 * MIB
    assert interface.peak_bytes() >= during - MIB and 0 < interface.free_bytes() <= interface.total_bytes()
    assert interface.ceiling_bytes() is None or interface.ceiling_bytes() >= during


def test_a_limit_can_be_undone(interface):
    undo = interface.limit(interface.used_bytes() + MIB)
    undo()
    assert interface.allocate(32 * MIB).nbytes == 32 * MIB


def test_copies_keep_their_order_with_compute(interface):
    buffer = Buffer(MIB)
    buffer.pin(interface.pin)
    host = buffer.view(torch.float32, MIB // 4).fill_(1)
    there = interface.allocate(MIB).view(torch.float32)
    upload = interface.upload(there, host)
    upload.precede_compute()
    upload.synchronize()
    download = interface.download(host, there.add_(1))
    download.synchronize()
    assert upload.done() and download.done() and (host == 2).all()


def test_work_on_the_side_keeps_its_order_with_compute(interface):
    values = torch.ones(8, device=interface.device).add_(1)
    with ThreadPoolExecutor(1) as thread:
        finished = thread.submit(interface.run_aside, lambda: values.mul_(3), interface.record_event()).result()
    finished.precede_compute()
    assert values.tolist() == [6] * 8


def test_the_generator_is_the_default_one(interface):
    state = interface.generator().get_state()
    first = torch.rand(8, device=interface.device)
    interface.generator().set_state(state)
    assert torch.rand(8, device=interface.device).equal(first)


@pytest.mark.parametrize("kind", ["cuda", "xpu", "mps"])
def test_every_accelerator_gets_a_tier_of_its_own(kind):
    assert isinstance(devices.accelerator_for(torch.device(kind)), devices.Accelerator)
    assert devices.accelerator_for(torch.device("cpu")) is devices.accelerator_for(torch.device("meta")) is None


def test_only_the_devices_package_names_cuda():
    """Messages and comments may say the word. The switches in `torch.backends.cuda` hold on every device."""
    root = Path(og.__file__).parent
    in_code = re.compile(r"""(?<!backends)\.(is_)?cuda\b|["']cuda(:\d*)?["']|import cuda\b""")
    naming = [path.relative_to(root) for path in root.rglob("*.py") if in_code.search(path.read_text("utf-8"))]
    assert {path.parts[0] for path in naming} == {"devices"}, naming


def test_budgets_on_another_accelerator_train_as_plain_pytorch(monkeypatch, tmp_path):
    def train(**options):
        torch.manual_seed(0)
        model = deep()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        if options:
            model, optimizer = og.prepare(model, optimizer, **options)
        for step in range(3):
            deep_loss(model, step).backward()
            optimizer.step()
            optimizer.zero_grad()
        if options:
            og.release(model)
        return model.state_dict()

    want = train()
    with on_gpu(96) as (gpu, limit), monkeypatch.context() as patch, og.MemoryTracer() as tracer:
        accelerator = played_by(gpu, patch)
        patch.setattr(devices, "accelerator_for", lambda device: accelerator)
        torch.testing.assert_close(train(memory="64GiB", device_memory=limit, host_cache="16KiB", disk=tmp_path), want)
    assert tracer.peak("disk") > 0
