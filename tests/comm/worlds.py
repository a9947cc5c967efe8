"""Gives the shared workers a fresh set of transports for one test, so that it can pick a transport or break them."""

import contextlib
import os
from unittest import mock

import torch.distributed as dist

import outgrow as og
from outgrow import system
from outgrow.comm import route, shared, transports
from outgrow.comm import world as world_module
from outgrow.kernels.library import library
from tests.ranks import run

HAS_SHARED_MEMORY = system.LINUX and library() is not None and os.access("/dev/shm", os.W_OK)
# On "two hosts", the last rank has one to itself.
TRANSPORTS = ["shared memory", "gloo", "two hosts"] if HAS_SHARED_MEMORY else ["gloo"]


@contextlib.contextmanager
def fresh_world(transport="shared memory", timeout=60, env=None):
    """The buffers are tiny, so that small tensors take many rounds."""
    away = transport == "two hosts" and og.rank() == og.world_size() - 1
    with contextlib.ExitStack() as stack:
        for patch in (
            mock.patch.dict(os.environ, ({"OUTGROW_SHM": "off"} if transport == "gloo" else {}) | (env or {})),
            mock.patch.object(system, "host_identity", lambda: "away" if away else "home"),
            mock.patch.object(shared, "SLOT_BYTES", 4096),
            mock.patch.object(transports, "HANDSHAKE_BYTES", 2048),
            mock.patch.object(route, "STAGE_BYTES", 32768),
            mock.patch.object(route, "GPU_STAGE_BYTES", 32768),
        ):
            stack.enter_context(patch)
        world = stack.enter_context(mock.patch.object(world_module, "_world", world_module.World(timeout)))
        world.transports.meet(range(world.size))
        dist.barrier()  # or a rank that the test makes fail may do so while two others are still meeting
        yield world
        world.transports.thread.close()
        dist.barrier()


def _in_fresh_world(transport, fn, args):
    with fresh_world(transport):
        return fn(*args)


def run_over(transport, world_size, fn, *args):
    return run(world_size, _in_fresh_world, transport, fn, args)
