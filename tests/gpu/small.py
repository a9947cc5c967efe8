"""An emulated card of some KiB, on which even a tiny model needs all three tiers."""

import contextlib
import functools
from collections import Counter
from unittest import mock

import torch
from torch import nn

from outgrow.memory import GIB, KIB, budget
from outgrow.optim import fused
from outgrow.optim.algorithms import Algorithm
from outgrow.planning import inputs, planner
from tests.support import emulator
from tests.support.twins import Twins, data, sgd

BELOW = {"host": {}, "disk": {"host_cache": "16KiB"}}


@contextlib.contextmanager
def patched(*patches):
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield


def small_margins(workspace_bytes=0):
    """The plan counts `workspace_bytes` of the device as taken."""
    return patched(
        (planner, "_GPU_WORKSPACE_BYTES", workspace_bytes),
        (planner, "MARGIN_BYTES", 0),
        (planner, "SLAB_NUMEL", 256),
        (planner, "_LARGEST_SLAB_NUMEL", 256),
        (budget, "MARGIN_BYTES", 4 * KIB),
        (budget, "_PROFILING_RESERVE_BYTES", 0),
        (fused, "_BATCH_NUMEL", 128),
    )


@contextlib.contextmanager
def counted_updates():
    """Counts the pieces that are updated on the "host" and on the "device", each with all its memory there."""
    counts = Counter()
    on_host, on_device = Algorithm.update, fused.update

    def places(piece):
        return {tensor.is_cuda for tensor in (piece.param, piece.grad, *piece.state.values()) if tensor.dim()}

    def host_update(algorithm, pieces, *args, **kwargs):
        assert all(places(piece) == {False} for piece in pieces)
        counts["host"] += len(pieces)
        return on_host(algorithm, pieces, *args, **kwargs)

    def device_update(pieces, *args, **kwargs):
        assert all(len(places(piece)) == 1 for piece in pieces)
        counts["device"] += sum(piece.param.is_cuda for piece in pieces)
        return on_device(pieces, *args, **kwargs)

    with patched((Algorithm, "update", host_update), (fused, "update", device_update)):
        yield counts


@contextlib.contextmanager
def on_gpu(kib):
    """Gives the card and the options for `prepare`. The plan finds most of it taken, so models go to the store."""
    with emulator.card() as gpu, small_margins(kib * KIB * 15 // 16 - 28 * KIB):
        yield gpu, {"device": "cuda", "device_memory": kib * KIB}
    assert 0 < gpu.peak <= kib * KIB


@contextlib.contextmanager
def cramped():
    """Options for `prepare` under which the store gets 48 KiB of the GPU, and other tensors all that they need.

    Unlike `on_gpu` this suits a real GPU, whose libraries take megabytes.
    """
    store_bytes = budget.Budget.store_bytes.fget
    room = property(lambda self: store_bytes(self) if self._is_host else min(store_bytes(self), 48 * KIB))

    with patched(
        (budget.Budget, "store_bytes", room),
        (planner, "_SMALL_BYTES", KIB),
        (inputs, "make_plan", functools.partial(planner.make_plan, store_all=True)),
        (planner, "SLAB_NUMEL", 256),
        (planner, "_LARGEST_SLAB_NUMEL", 256),
    ):
        yield {"device": "cuda", "device_memory": 2 * GIB}


class HostTwins(Twins):
    """The plain twin stays on the CPU, where it takes none of the card's memory, and draws the same random numbers."""

    def __init__(self, build, make_optimizer=sgd, **options):
        super().__init__(build, make_optimizer, **options)
        self.tolerance["check_device"] = False

    def both(self, action):
        def seeded(model):
            torch.cuda.set_rng_state(torch.get_rng_state())
            return action(model)

        return super().both(seeded)


def deep():
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 48), nn.GELU(), nn.Linear(48, 16)) for _ in range(3)))


def deep_loss(model, step):
    return model(data(step, 5, 16)).square().mean()
