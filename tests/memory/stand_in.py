"""A GPU played by the CPU, as unforgiving as a real one may be.

Its memory is its own and has a hard capacity. A copy happens as late as the waits allow, and until then its target
holds NaNs, as freed memory does: whoever forgets a wait gets wrong numbers.
"""

import contextlib
import ctypes
import random
import weakref
from collections import deque
from unittest import mock

import torch

from outgrow import devices
from outgrow.memory import KIB, budget
from outgrow.optim import fused
from outgrow.optim.algorithms import Algorithm
from outgrow.planning import planner

_NAN = 0xFF


class LateCopy:
    def __init__(self, gpu, lane, target, source):
        assert target.nbytes == source.nbytes and target.is_contiguous() and source.is_contiguous()
        self.gpu, self.lane, self.nbytes = gpu, lane, source.nbytes
        self.target, self.source = target.data_ptr(), source.data_ptr()  # not the tensors, which would keep them alive
        self.in_transit, self.ended = None, False
        ctypes.memset(self.target, _NAN, self.nbytes)
        lane.append(self)

    def _up_to_here(self):
        return [] if self.ended else list(self.lane)[: self.lane.index(self) + 1]

    def precede_compute(self):
        self._end_on_device()

    def _end_on_device(self):
        """The device's side of the copy is over, but the host cannot know that of its own."""
        for copy in self._up_to_here():
            if copy.in_transit is None:
                copy.in_transit = ctypes.string_at(copy.source, copy.nbytes)
                if copy.lane is self.gpu.uploads:
                    ctypes.memmove(copy.target, copy.in_transit, copy.nbytes)

    def synchronize(self):
        self._end_on_device()
        for copy in self._up_to_here():
            self.lane.popleft().ended = True
            if copy.lane is self.gpu.downloads:
                ctypes.memmove(copy.target, copy.in_transit, copy.nbytes)
            elif ctypes.string_at(copy.source, copy.nbytes) != copy.in_transit:
                self.gpu.faults.append("host memory changed during an upload")

    def done(self):
        if self.gpu.random.random() < self.gpu.haste:
            self.synchronize()
        return self.ended


class StandIn(devices.DeviceInterface):
    device = torch.device("cpu")
    slack = 1 / 16

    def __init__(self, capacity=1 << 40, haste=0.02):
        self.capacity, self.haste, self.random = capacity, haste, random.Random(0)
        self.allowed, self.used, self.peak = capacity, 0, 0
        self.uploads, self.downloads, self.faults = deque(), deque(), []
        self.uploaded_bytes = self.downloaded_bytes = self.device_updates = self.host_updates = 0
        self._memory, self._free, self._pinned = {}, [], set()

    def used_bytes(self):
        return self.used

    def peak_bytes(self):
        return self.peak

    def free_bytes(self):
        return self.capacity - self.used

    def ceiling_bytes(self):
        return self.capacity

    def total_bytes(self):
        return self.capacity

    def name(self):
        return "stand-in"

    def fastest_precision(self):
        return "fp32"

    def generator(self):
        return torch.default_generator

    def limit(self, limit_bytes):
        self.allowed = min(limit_bytes, self.capacity)
        return lambda: setattr(self, "allowed", self.capacity)

    def allocate(self, nbytes):
        if self.used + nbytes > self.allowed:
            raise torch.OutOfMemoryError(f"{self.used} + {nbytes} bytes do not fit in {self.allowed}")
        # The memory that was freed last is the likeliest to have a copy in flight.
        address = next((each for each in reversed(self._free) if self._memory[each].nbytes == nbytes), None)
        if address is None:
            memory = torch.full((nbytes,), _NAN, dtype=torch.uint8)
            self._memory[address := memory.data_ptr()] = memory
        else:
            self._free.remove(address)
        self.used += nbytes
        self.peak = max(self.peak, self.used)
        tensor = torch.frombuffer(self._memory[address].numpy(), dtype=torch.uint8)
        weakref.finalize(tensor.untyped_storage(), self._release, address, nbytes)
        return tensor

    def _release(self, address, nbytes):
        ctypes.memset(address, _NAN, nbytes)
        self.used -= nbytes
        self._free.append(address)

    def holds(self, tensor):
        return tensor.untyped_storage().data_ptr() in self._memory

    def pin(self, host):
        address = host.data_ptr()
        assert address not in self._pinned, "pages are pinned twice"
        self._pinned.add(address)

        def unpin():
            for copy in [*self.uploads, *self.downloads]:
                if address in (copy.source, copy.target):
                    copy.synchronize()
            self._pinned.remove(address)

        return unpin

    def upload(self, target, source):
        assert not source.nbytes or (self.holds(target) and source.data_ptr() in self._pinned)
        self.uploaded_bytes += source.nbytes
        return LateCopy(self, self.uploads, target, source)

    def download(self, target, source):
        assert not source.nbytes or (self.holds(source) and target.data_ptr() in self._pinned)
        self.downloaded_bytes += source.nbytes
        return LateCopy(self, self.downloads, target, source)


@contextlib.contextmanager
def standing_in(gpu, workspace_bytes=None):
    """`og.prepare` takes `gpu` for the CPU's accelerator, and each update is checked for where its memory is.

    With `workspace_bytes` the margins shrink to suit a device of some KiB, and the plan counts that much as taken.
    """
    on_host, on_device = Algorithm.update, fused.update

    def host_update(algorithm, pieces, multiplier):
        assert not any(gpu.holds(t) for piece in pieces for t in (piece.param, piece.grad, *piece.state.values()))
        gpu.host_updates += len(pieces)
        return on_host(algorithm, pieces, multiplier)

    def device_update(pieces, multiplier):
        assert all(len({gpu.holds(t) for t in (p.param, p.grad, *p.state.values())}) == 1 for p in pieces)
        gpu.device_updates += sum(gpu.holds(piece.param) for piece in pieces)
        on_device(pieces, multiplier)

    patches = [(devices, "accelerator_for", lambda device: gpu)]
    patches += [(Algorithm, "update", host_update), (fused, "update", device_update)]
    if workspace_bytes is not None:
        patches += [(planner, "_GPU_WORKSPACE_BYTES", workspace_bytes), (planner, "MARGIN_BYTES", 0)]
        patches += [(budget, "MARGIN_BYTES", 4 * KIB), (budget, "_PROFILING_RESERVE_BYTES", 0)]
        patches += [(fused, "_BATCH_NUMEL", 128), (planner, "_LARGEST_SLAB_NUMEL", 256)]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield gpu
    assert not gpu.faults
