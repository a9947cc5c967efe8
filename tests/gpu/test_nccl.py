"""Two ranks take the route between GPUs, each on an emulated one, which shows any wait that a stream lacks."""

import collections
import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import outgrow as og
from outgrow import _torch
from outgrow.comm.transports import NcclTransport, TorchTransport
from tests import ranks
from tests.comm.worlds import fresh_world
from tests.support import emulator
from tests.support.twins import built, data, sgd


@contextlib.contextmanager
def gloo_as_nccl(transports):
    """Each of NCCL's calls reads and writes on the current stream, and goes through gloo. Yields their counts."""
    calls = collections.Counter()

    def through_host(name):
        collective = getattr(_torch, name)

        def call(out, given, group):
            assert torch.cuda.current_stream() != torch.cuda.default_stream()
            calls[name] += 1
            collective(on_host := torch.empty_like(out, device="cpu"), given.cpu(), group=group)
            out.copy_(on_host, non_blocking=True)

        return mock.patch.object(_torch, name, call)

    def post(transport, call, sends, receives, timeout):
        on_host = {peer: torch.empty_like(tensor, device="cpu") for peer, tensor in receives.items()}
        TorchTransport._post(transport, call, {peer: t.cpu() for peer, t in sends.items()}, on_host, timeout)
        for peer, tensor in receives.items():
            tensor.copy_(on_host[peer], non_blocking=True)

    device = torch.device("cuda", 0)
    with (
        mock.patch.multiple(
            transports,
            device=device,
            can_use_nccl=lambda _: True,
            nccl=lambda _: NcclTransport(dist.group.WORLD, device),
        ),
        mock.patch.object(NcclTransport, "_post", post),
        through_host("all_gather_single"),
        through_host("reduce_scatter_single"),
    ):
        yield calls


def net():
    return nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 32))


def _train(zero, precision):
    with emulator.card(), fresh_world("gloo", timeout=300) as world, gloo_as_nccl(world.transports) as calls:
        plain, model = built(net).cuda(), built(net)
        plain_optimizer = sgd(plain.parameters())
        _, optimizer = og.prepare(
            model, sgd(model.parameters()), device="cuda", zero=zero, precision=precision, max_grad_norm=0.05
        )
        for step in range(3):
            batches = data(step, 2, 2, 8, 32).cuda()
            for batch in batches:
                (plain(batch) - batch).square().mean().backward()
                own = batch[og.rank()]
                optimizer.backward((model(own) - own).square().mean())
            nn.utils.clip_grad_norm_(plain.parameters(), 0.05)
            for each in (optimizer, plain_optimizer):
                each.step()
                each.zero_grad()
        assert_close(og.state_dict(model), plain.cpu().state_dict(), rtol=0, atol=1e-6 if precision == "fp32" else 5e-5)
        og.release(model)
    return set(calls)


@pytest.mark.parametrize(("zero", "precision"), [(0, "fp32"), (1, "bf16"), (2, "fp32"), (3, "bf16")])
def test_zero_stages_train_as_one_process_does(gpu, zero, precision):
    used = {"reduce_scatter_single", "all_gather_single"} if zero else {"reduce_scatter_single"}
    assert ranks.run(2, _train, zero, precision) == [used] * 2
