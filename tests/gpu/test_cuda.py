"""Training in every tier at a size that suits a real GPU, and NCCL. On the emulated GPU all sizes shrink."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import outgrow as og
from outgrow import devices
from outgrow.activations import spill
from outgrow.memory import MIB, budget
from outgrow.memory.pool import Buffer
from outgrow.optim import fused
from outgrow.planning import planner
from outgrow.system import Pages
from tests.gpu.small import patched
from tests.support import emulator
from tests.support.twins import adamw, built, data, sgd

SHRINK = 16 if emulator.is_possible() else 1  # divides widths and rows, and its square divides bytes
WIDTH = 1024 // SHRINK
LIMIT = 384 * MIB // SHRINK**2
needs_nccl = pytest.mark.skipif(not dist.is_nccl_available(), reason="needs NCCL")


@pytest.fixture(autouse=True)
def shrunk_constants():
    sizes = {
        planner: ("_GPU_WORKSPACE_BYTES", "MARGIN_BYTES", "SLAB_NUMEL"),
        budget: ("MARGIN_BYTES", "_PROFILING_RESERVE_BYTES"),
        fused: ("_BATCH_NUMEL",),
        spill: ("_SMALLEST_BYTES",),
    }
    with patched(*((module, name, getattr(module, name) // SHRINK**2) for module in sizes for name in sizes[module])):
        yield


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, og.Block], ids=["tensor", "block"])
def test_counts_follow_moves_to_and_from_the_gpu(wrap):
    with og.MemoryTracer() as m:
        first, host = m.track(wrap(torch.ones(2, 3, device="cuda"))), wrap(torch.zeros(2, 3))
        half = wrap(torch.zeros(2, 3, device="cuda", dtype=torch.half))
        for action, counts in (
            (lambda: None, (24, 0)),
            (lambda: og.move(first, host), (0, 24)),
            (lambda: og.move(host, half), (12, 0)),
            (lambda: og.move_(half, "host"), (0, 12)),
            (lambda: og.move_(half, "device"), (12, 0)),
        ):
            action()
            assert (m.usage("device"), m.usage("host")) == counts
        block = half if isinstance(half, og.Block) else og.Block(half)
        assert og.move_(og.move_(block, "disk"), torch.device("cuda")).payload.sum() == 6


def test_a_pinned_buffer_is_copied_in_order_with_compute():
    gpu, buffer = devices.accelerator_for(torch.device("cuda", 0)), Buffer(Pages.map(32 * MIB))
    buffer.pin(gpu.pin)
    host, device = buffer.view(torch.float32, 8 * MIB).fill_(1), gpu.allocate(32 * MIB).view(torch.float32)
    torch.cuda._sleep(200_000_000)
    up = gpu.upload(device, host)
    assert host.is_pinned() and not up.done()
    up.precede_compute()
    gpu.download(host, device.add_(1)).synchronize()
    assert up.done() and (host == 2).all()


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def wide(layers=16):
    """1 GiB of training state."""
    return nn.Sequential(
        *(Residual(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)) for _ in range(layers))
    )


def train(model, optimizer, backward=torch.Tensor.backward, clip=False):
    losses = []
    for step, rows in enumerate((64, 64, 2048, 2048, 64)):
        for call in range(1 + step % 2):
            x = data(2 * step + call, rows // SHRINK, WIDTH).cuda()
            backward(loss := F.mse_loss(model(x), x))
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("make_optimizer", [sgd, adamw])
@pytest.mark.parametrize(
    "options",
    [{}, {"device_memory": LIMIT}, {"device_memory": LIMIT, "host_cache": LIMIT // 3, "activations": "spill"}],
    ids=["resident", "host", "disk"],
)
def test_offloaded_training_is_plain_pytorchs_within_the_limit(options, make_optimizer):
    plain = built(wide).cuda()
    want = train(plain, make_optimizer(plain.parameters()), clip=True)
    weights = plain.cpu().state_dict()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with og.MemoryTracer() as m:
        model = built(wide)
        model, optimizer = og.prepare(
            model, make_optimizer(model.parameters()), device="cuda", max_grad_norm=0.01, **options
        )
        assert train(model, optimizer, optimizer.backward) == pytest.approx(want, rel=1e-4)
    assert_close(og.state_dict(model), weights, rtol=1e-4, atol=1e-5)
    assert (torch.cuda.max_memory_reserved() <= LIMIT) == (m.peak("host", "state") > 0) == bool(options)
    assert (m.peak("disk") > 0) == ("host_cache" in options)


@pytest.mark.parametrize("options", [{}, {"device_memory": LIMIT}], ids=["resident", "offloaded"])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_16_bits_follow_fp32(precision, options):
    plain = built(wide).cuda()
    want = train(plain, sgd(plain.parameters()))
    weights, model = plain.cpu().state_dict(), built(wide)
    model, optimizer = og.prepare(model, sgd(model.parameters()), device="cuda", precision=precision, **options)
    assert train(model, optimizer, optimizer.backward) == pytest.approx(want, rel=2e-2)
    assert_close(og.state_dict(model), weights, rtol=1e-3, atol=1e-4 * SHRINK**0.5)  # as the weights grow


def _train_on_own_gpu(zero):
    total = torch.ones(1, device=og.device())
    dist.all_reduce(total)
    plain = built(lambda: wide(2)).cuda()
    model = copy.deepcopy(plain)
    model, optimizer = og.prepare(model, sgd(model.parameters()), zero=zero)
    want = train(plain, sgd(plain.parameters()))
    assert train(model, optimizer, optimizer.backward) == pytest.approx(want, rel=1e-4)
    return dist.get_backend_config(), og.device().index, total.item()


@needs_nccl
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a GPU for each of two ranks")
@pytest.mark.parametrize("zero", [1, 3])
def test_ranks_start_nccl_and_train(zero):
    for rank, (backend, index, total) in enumerate(og.spawn(_train_on_own_gpu, 2, zero)):
        assert "cuda:nccl" in backend and (index, total) == (rank, 2)


def _reduce_alone():
    total = torch.ones(1, device=og.device())
    dist.all_reduce(total, group=og.Mesh({"dp": 1}).group("dp"))
    return dist.get_backend_config(), total.item()


@needs_nccl
def test_one_rank_starts_nccl():
    ((backend, total),) = og.spawn(_reduce_alone, 1)
    assert "cuda:nccl" in backend and total == 1
