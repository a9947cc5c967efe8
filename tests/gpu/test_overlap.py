"""The host's updates and the copies run beside the GPU's work. benchmarks/offload.py says how well at the full size."""

import threading

import pytest
from torch import nn
from torch.testing import assert_close

import outgrow as og
from outgrow.errors import InputError
from outgrow.optim.algorithms import Algorithm
from tests.gpu.small import BELOW, HostTwins, deep, deep_loss, on_gpu, patched
from tests.support import emulator
from tests.support.twins import adamw, built, data

pytestmark = pytest.mark.usefixtures("gpu")


def around_host_updates(before):
    update = Algorithm.update

    def wrapped(*args):
        before()
        update(*args)

    return patched((Algorithm, "update", wrapped))


def test_a_step_returns_before_the_hosts_updates_end_and_a_read_waits_for_them():
    may_go_on = threading.Event()
    threads = set()

    def hold_back():
        threads.add(threading.current_thread())
        assert may_go_on.wait(60)

    with on_gpu(96) as (_, card), around_host_updates(hold_back):
        twins = HostTwins(deep, adamw, **card)
        twins.backward(lambda model: deep_loss(model, 0))
        twins.step()
        threading.Timer(0.05, may_go_on.set).start()
        twins.check_weights()
        twins.train(deep_loss)
    assert len(threads) == 1 and threading.current_thread() not in threads


@pytest.mark.parametrize("below", BELOW)
def test_an_error_in_an_update_is_raised_and_a_checkpoint_mends_it(tmp_path, below):
    def fail():
        raise ZeroDivisionError

    with on_gpu(96) as (_, card):
        twins = HostTwins(deep, adamw, **card, **BELOW[below])
        twins.train(deep_loss, steps=1)
        og.save(tmp_path / "good", twins.model, twins.optimizer)
        with around_host_updates(fail):
            twins.optimizer.backward(deep_loss(twins.model, 1))
            twins.optimizer.step()
            twins.optimizer.zero_grad()
            with pytest.raises(ZeroDivisionError):
                deep_loss(twins.model, 2)
            with pytest.raises(InputError, match="half-way"):
                og.save(tmp_path / "torn", twins.model, twins.optimizer)
            og.load(tmp_path / "good", twins.model, twins.optimizer)
        twins.train(deep_loss, steps=2)


@pytest.mark.parametrize("below", BELOW)
def test_a_layer_that_is_passed_over_still_takes_each_update_once(below):
    def loss(model, step):
        inputs = data(step, 5, 16).to(next(model.parameters()).device)
        return (model[2](model[0](inputs)) if step % 3 else model(inputs)).square().mean()

    with on_gpu(96) as (_, card):
        HostTwins(deep, adamw, **card, **BELOW[below]).train(loss, steps=5)


def test_the_gpu_computes_while_the_host_updates_and_the_bus_carries():
    """On the virtual clock a value takes 3 s in products, 0.67 s in its update, and up to 0.75 s on the bus."""
    rows, layers = 2, 32
    rates = emulator.Rates(flops=2 * rows, host_values_per_second=1.5, bus_bytes_per_second=16, launch_seconds=0)
    with on_gpu(192) as (gpu, card), emulator.clock(rates) as clock:
        model = built(lambda: nn.Sequential(*(nn.Linear(48, 48, bias=False) for _ in range(layers))))
        model, optimizer = og.prepare(model, adamw(model.parameters()), **card)
        for step in range(3):
            start, reads = clock.read(), gpu.statistics_calls
            optimizer.backward(model(data(step, rows, 48)).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        took = clock.read() - start
    assert took.upload_seconds > 0.05 * took.seconds and took.busy > 0.9
    assert gpu.statistics_calls - reads < 8


def test_quantised_weights_cross_the_bus_quantised():
    def frozen(**options):
        model = built(lambda: nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(24))))
        return og.prepare(model, None, quantize="nf4", **options)[0]

    inputs = data(0, 2, 64)
    want = frozen()(inputs)
    with on_gpu(64) as (gpu, card):
        model = frozen(**card)
        model(inputs)
        before = gpu.uploaded_bytes
        assert_close(model(inputs).cpu(), want, rtol=1e-2, atol=0)
    assert 0 < gpu.uploaded_bytes - before - inputs.nbytes <= 24 * 64 * 64 * 9 / 16  # 4 bits, and a scale for 64
