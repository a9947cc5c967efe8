import gc
import itertools

import pytest
import torch
from torch import nn

import outgrow as og
from outgrow.errors import DiskError, InputError
from outgrow.memory import holding, tracing
from outgrow.memory.ledger import TIERS


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def m():
    with og.MemoryTracer() as tracer:
        yield tracer


def counts(tracer):
    return tuple(tracer.usage(tier) for tier in TIERS)


def test_counts_follow_a_tensor_through_dtypes_and_tiers(m):
    tensor, block = m.track(torch.full((2, 3), 2.0)), og.Block(torch.empty(2, 3, dtype=torch.half))
    assert counts(m) == (0, 24, 0)
    og.move(tensor, block)
    assert counts(m) == (0, 12, 0) and tensor.numel() == 0
    og.move_(block, "disk")
    assert counts(m) == (0, 0, 12) and block.payload.sum() == 12 and block.tier == "disk"
    og.move_(block, torch.device("cpu"))
    assert counts(m) == (0, 12, 0) and block.tier == "host"
    og.move(og.move_(block, "disk"), tensor)
    assert counts(m) == (0, 24, 0) and tensor.equal(torch.full((2, 3), 2.0)) and block.payload.numel() == 0
    assert (m.peak("host"), m.peak("disk")) == (24, 12) and m.disk_written_bytes > 0 and m.disk_read_bytes > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.bool, torch.complex64])
@pytest.mark.parametrize("shape", [(), (0, 3), (70, 30)])
def test_any_tensor_comes_back_from_the_disk(monkeypatch, dtype, shape):
    monkeypatch.setattr(holding, "_PIECE_BYTES", 1000)
    values = (3 * torch.randn(shape)).t().clone()
    target = og.move_(og.Block(torch.zeros_like(values, dtype=dtype)), "disk")
    og.move(og.move_(og.Block(values), "disk"), target)
    assert target.tier == "disk" and og.move_(target, "host").payload.equal(values.to(dtype))


def test_shared_storage_counts_once_and_freed_memory_not_at_all(m):
    base = torch.ones(10)
    view, block = m.track(base[2:4]), m.track(og.move_(og.Block(torch.ones(3)), "disk"))
    m.track(base, "weights")
    og.move(base, torch.empty(10, dtype=torch.uint8))
    assert counts(m) == (0, 40, 12) and view.sum() == 2
    del base, view, block
    assert counts(m) == (0, 0, 0) and m.peak("host") == 50


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: og.move(x[0], torch.zeros(3)), "view"),
        (lambda x: og.move(x.T, torch.zeros(3, 2)), "view"),
        (lambda x: og.move(torch.zeros(3), x[0]), "view"),
        (lambda x: og.move_(og.Block(x[0].detach()), "disk"), "view"),
        (lambda x: og.move(x, torch.zeros(3, 2)), "shape"),
        (lambda x: og.move(x, og.Block(x)), "same memory"),
        (lambda x: og.move(x, [1]), "list"),
        (lambda x: og.move(nn.Parameter(x) * 2, x), "graph"),
        (lambda x: og.move_(x, "disk"), "only a block"),
        (lambda x: og.move_(x, "tape"), "'tape'"),
        (lambda x: og.Block(x.to_sparse()), "dense"),
        (lambda x: og.MemoryTracer().usage("gpu"), "'device'"),
        (lambda x: og.MemoryTracer().track(x), "not open"),
    ],
)
def test_a_refused_move_loses_nothing(action, message):
    x = torch.ones(2, 3)
    with pytest.raises(InputError, match=message):
        action(x)
    assert x.equal(torch.ones(2, 3))


def test_a_full_disk_leaves_the_block_in_memory(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("outgrow.system.ScratchFile.write", full)
    block = og.Block(torch.ones(5))
    with pytest.raises(DiskError):
        og.move_(block, "disk")
    assert block.tier == "host" and block.payload.sum() == 5


def test_a_graph_notices_that_its_tensor_was_moved():
    x = torch.ones(3)
    loss = (nn.Parameter(torch.ones(3)) * x).sum()
    og.move(x, torch.empty(3))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize("options", [{}, {"host_cache": 0}, {"host_cache": "20KiB"}])
def test_prepared_models_are_counted_by_themselves(m, options):
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32))
    size = sum(p.nbytes for p in model.parameters())
    model, optimizer = og.prepare(model, torch.optim.AdamW(model.parameters()), **options)

    def everywhere(tracer):
        return [sum(tracer.usage(tier, kind) for tier in TIERS) for kind in ("weights", "gradients", "state")]

    assert everywhere(m) == [size, 0, 0]
    for _ in range(2):
        optimizer.backward(model(torch.ones(8, 32)).sum())
        optimizer.step()
        optimizer.zero_grad()
    og.state_dict(model)
    with og.MemoryTracer() as later:
        assert everywhere(m) == everywhere(later) == [size, 0, 2 * size]
    assert m.peak("host", "gradients") > 0 and (m.disk_wait_seconds > 0) == (m.peak("disk") > 0) == bool(options)
    assert options or m.peak("host") == 4 * size
    for tier in TIERS:
        assert max(sum(sample.bytes[tier].values()) for sample in m.timeline()) == m.peak(tier)
    del model, optimizer
    gc.collect()
    assert counts(m) == (0, 0, 0) and everywhere(later) == [size, 0, 2 * size]


def test_days_of_tracing_stay_small_and_keep_the_peak(monkeypatch):
    clock = itertools.count(step=40.0)
    monkeypatch.setattr(tracing, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with og.MemoryTracer() as m:
        for turn in range(3000):
            m.track(torch.empty(999 if turn == 77 else 10, dtype=torch.uint8))
        assert len(m._entries) <= 1
    samples = m.timeline()
    assert 256 < len(samples) <= tracing.MOST_SAMPLES and samples[-1].seconds > 2 * 86400
    assert max(sample.bytes["host"]["other"] for sample in samples) == 999


def test_a_removed_model_stops_counting_and_keeps_no_hook():
    model = torch.nn.Linear(4, 4, bias=False)
    with og.MemoryTracer() as m:
        before = m.usage("host")
        tracing.registry.add_model(model, [])
        assert m.usage("host") == before + 64
        tracing.registry.remove_model(model)
        model(torch.ones(4)).sum().backward()
        assert m.usage("host") == before and not model.weight._post_accumulate_grad_hooks
