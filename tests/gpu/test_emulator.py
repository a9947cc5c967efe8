"""The emulated GPU itself: it must compute as the CPU does, catch each kind of missing wait, and keep time."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.support import emulator
from tests.support.twins import built, data

pytestmark = pytest.mark.usefixtures("gpu")
RATES = emulator.Rates(flops=2 * 64**3, bus_bytes_per_second=64 * 64 * 4, launch_seconds=0)  # a second for each


def on_card():
    return torch.ones(64, 64, device="cuda")


def pinned():
    return torch.ones(64, 64).pin_memory()


@pytest.mark.parametrize("mask", ["causal", "boolean"])
def test_attention_is_the_cpus_and_keeps_no_scores(gpu, mask):
    def results(device):
        query, key, value = (data(i, 1, heads, 256, 8).to(device).requires_grad_() for i, heads in enumerate((4, 2, 2)))
        options = {"is_causal": True} if mask == "causal" else {"attn_mask": data(3, 1, 256).to(device) > 0}
        out = F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)
        return out, *torch.autograd.grad(out.square().sum(), (query, key, value))

    assert_close(results("cuda"), results("cpu"), check_device=False)
    assert gpu.peak < 4 * 256 * 256 * 4


@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU])
def test_recurrent_layers_are_the_cpus(layer):
    model = built(lambda: layer(4, 6))
    want = model(data(0, 5, 3, 4))
    assert_close(model.cuda()(data(0, 5, 3, 4).cuda()), want, check_device=False)


def test_it_is_a_device_of_its_own():
    with pytest.raises(RuntimeError, match="same device"):
        on_card() + torch.ones(64)
    with pytest.raises(RuntimeError, match="generator"):
        on_card().normal_(generator=torch.Generator())
    with torch.autocast("cuda", torch.bfloat16):
        assert (on_card() @ on_card()).dtype is torch.bfloat16
    torch.manual_seed(0)
    on_host = torch.get_rng_state()
    dropped = F.dropout(on_card())
    assert torch.get_rng_state().equal(on_host)
    torch.manual_seed(0)
    assert F.dropout(on_card()).equal(dropped) and not F.dropout(on_card()).equal(dropped)


def test_memory_is_counted_and_capped():
    with emulator.card(capacity=1 << 20) as gpu:
        kept = torch.empty(1000, device="cuda")
        assert torch.cuda.memory_allocated() == torch.accelerator.memory_allocated() == 4096
        assert kept.cpu().isnan().all()
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1 << 18, device="cuda")
        torch.cuda.set_per_process_memory_fraction(1 / 128)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1025, device="cuda")
        kept.untyped_storage().resize_(0)
        assert gpu.used == 0


def test_operators_waits_and_bytes_are_counted(gpu):
    with emulator.census() as counts:
        values = data(0, 8, 8).cuda()
        torch._foreach_mul_([values[0], values[1]], 2)
        values.t().sum().item()
    assert counts.operators == {"_foreach_mul_": 1, "sum": 1, "_local_scalar_dense": 1}
    assert (gpu.operators, gpu.waits, counts.waits.total(), gpu.uploaded_bytes) == (3, 2, 2, 256)


@pytest.mark.parametrize("forgotten", [None, "before the copy", "before the use", "before the reuse"])
def test_a_missing_wait_between_streams_raises(forgotten):
    def run():
        compute, side = torch.cuda.current_stream(), torch.cuda.Stream()
        host, values = pinned(), on_card()
        if forgotten != "before the copy":
            side.wait_stream(compute)
        with torch.cuda.stream(side):
            values.copy_(host, non_blocking=True)
        if forgotten == "before the reuse":
            values = None
            values = on_card()
        if forgotten != "before the use":
            compute.wait_stream(side)
        return values.sum().item()

    if forgotten is None:
        assert run() == 64 * 64
    else:
        with pytest.raises(RuntimeError, match="a wait is missing"):
            run()
        assert emulator.take_faults()


def test_the_host_must_wait_for_its_side_of_a_copy():
    host = pinned()
    host.copy_(on_card() * 2, non_blocking=True)
    assert host.isnan().all()
    torch.cuda.current_stream().synchronize()
    assert (host == 2).all()
    host.cuda(non_blocking=True)
    host.zero_()
    torch.cuda.synchronize()
    assert emulator.take_faults() == ["host memory changed during an upload"]


@pytest.mark.parametrize(("streams", "seconds"), [("one", 3), ("three", 1)])
def test_the_clock_overlaps_what_is_on_other_streams(streams, seconds):
    hosts, values = [pinned(), pinned()], [on_card() for _ in range(3)]
    up, down = (torch.cuda.Stream() if streams == "three" else None for _ in range(2))
    with emulator.clock(RATES) as clock:
        start = clock.read()
        with torch.cuda.stream(up):
            values[0].copy_(hosts[0], non_blocking=True)
        with torch.cuda.stream(down):
            hosts[1].copy_(values[1], non_blocking=True)
        values[2] @ values[2]
        assert not torch.cuda.current_stream().query()
        took = clock.read() - start
    assert (took.seconds, took.compute_seconds, took.upload_seconds, took.download_seconds) == pytest.approx(
        (seconds, 1, 1, 1)
    )


def test_the_clock_charges_launches_to_the_host_in_both_passes():
    values = on_card().requires_grad_()
    with emulator.clock(emulator.Rates(launch_seconds=1)) as clock, emulator.census() as counts:
        start = clock.read()
        values.exp().sum().backward()
        assert (clock.read() - start).seconds == pytest.approx(counts.operators.total()) and values.grad is not None


def test_each_worker_thread_has_a_time_of_its_own():
    with emulator.clock(RATES) as clock, ThreadPoolExecutor(1) as worker:
        start = clock.read()
        first, second = (worker.submit(clock.spend, 2) for _ in range(2))
        clock.spend(3)
        assert first.done() and not second.done()
        second.result()
        assert (clock.read() - start).seconds == pytest.approx(4)
