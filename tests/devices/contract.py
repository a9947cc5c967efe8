"""The contract of every `DeviceInterface`. A module that imports these tests gives them the fixture `interface`."""

from concurrent.futures import ThreadPoolExecutor

import torch

from outgrow.memory import MIB, trim_heap
from outgrow.memory.pool import Buffer
from outgrow.system import Pages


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
    buffer = Buffer(Pages.map(MIB))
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
