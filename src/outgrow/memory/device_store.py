"""The store with a third tier on top: blocks are fetched to a GPU, and evicted from there to host memory."""

from __future__ import annotations

import contextlib
import gc
import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from outgrow.devices import DeviceInterface, Event
from outgrow.memory.access_trace import NEVER, Queue
from outgrow.memory.block import Access, Residency, StoreBlock
from outgrow.memory.budget import Budget
from outgrow.memory.ledger import Tier
from outgrow.memory.pool import Pool
from outgrow.memory.store import IN_USE, Store

_WORKING_SHARE = 8  # one part in so many is copied ahead, and one behind
_HOST_BOUND = 2 * NEVER  # from here on, a block's place in the queue says that the host needs it first
_InFlight = deque[tuple[Event, StoreBlock, torch.Tensor]]


class _HostJob(Event):
    """Work on the store's thread. Its error is for whoever started it."""

    def __init__(self, future: Future[None]) -> None:
        self._future = future

    def done(self) -> bool:
        return self._future.done()

    def synchronize(self) -> None:
        self._future.exception()


class Copies:
    """The copies that are in flight between host and device, and the jobs that the host runs beside them.

    Two rules keep them safe. Before a block's device memory is used or freed, its copy is made to precede compute,
    which costs the host nothing. Before its host memory is touched, the host waits for the copy; until then a view of
    that memory keeps the tiers below from moving it. A job counts as a copy.
    """

    def __init__(self, accelerator: DeviceInterface) -> None:
        self._accelerator = accelerator
        self._uploads: _InFlight = deque()
        self._downloads: _InFlight = deque()
        self._jobs: _InFlight = deque()

    def upload(self, block: StoreBlock) -> None:
        host, device = self._ends(block)
        block.copy = self._accelerator.upload(device, host)
        self._uploads.append((block.copy, block, host))

    def download(self, block: StoreBlock) -> None:
        host, device = self._ends(block)
        block.copy = self._accelerator.download(host, device)
        self._downloads.append((block.copy, block, host))

    def add_job(self, job: _HostJob, block: StoreBlock) -> None:
        assert block.buffer is not None
        block.copy = job
        self._jobs.append((job, block, block.buffer.view(block.dtype, block.numel)))

    def _ends(self, block: StoreBlock) -> tuple[torch.Tensor, torch.Tensor]:
        assert block.buffer is not None and block.device_buffer is not None
        block.buffer.pin(self._accelerator.pin)
        return block.buffer.view(block.dtype, block.numel), block.device_buffer.view(block.dtype, block.numel)

    def precede_compute(self, block: StoreBlock) -> None:
        if block.copy is not None:
            block.copy.precede_compute()

    def wait_for(self, block: StoreBlock) -> None:
        if block.copy is not None:
            block.copy.synchronize()
            self.reap()

    def wait_for_one(self) -> bool:
        """Waits for the oldest download, or else upload or job. False if none is in flight."""
        copies = self._downloads or self._uploads or self._jobs
        if not copies:
            return False
        copies[0][0].synchronize()
        self.reap()
        return True

    def reap(self) -> None:
        """Lets go of the host memory of those that have ended."""
        for copies in (self._uploads, self._downloads, self._jobs):
            while copies and copies[0][0].done():
                copy, block, _ = copies.popleft()
                if block.copy is copy:
                    block.copy = None


class DeviceStore(Store):
    """`budget`, `pool` and `cache_bytes` are the host's. The access trace tells the host's uses from the device's."""

    accelerator: DeviceInterface

    def __init__(self, accelerator: DeviceInterface, folder: Path | None = None) -> None:
        super().__init__(folder)
        self.accelerator = accelerator
        self.device = accelerator.device
        self.device_pool = Pool(self.device, accelerator.allocate)
        self._on_device: Queue[StoreBlock] = Queue()
        self._off_device: Queue[StoreBlock] = Queue()  # blank blocks are in neither
        self._copies = Copies(accelerator)
        # Each thread has its own count of OpenMP threads, which PyTorch sets when it is first asked for it.
        self._thread = ThreadPoolExecutor(1, "outgrow-update", initializer=torch.get_num_threads)
        self._prefetched: set[StoreBlock] = set()  # uploaded ahead, and not used since
        self._ahead_bytes = self._device_bytes_since_work = self._most_activation_bytes = 0
        self._has_offloaded = False  # in this phase
        self._follows_trace = False  # whether the last fetch was expected
        self._device_limit = self._allocator_patches.enter_context(contextlib.ExitStack())

    def limit_device(self, limit_bytes: int) -> Budget:
        """Measures the device afresh. The limit binds PyTorch's allocator too, until `lift_limits`."""
        self._device_limit.close()
        self.device_budget = Budget(limit_bytes, self.device_pool, self.accelerator)
        self.settle()
        self._device_limit.callback(self.accelerator.limit(limit_bytes))
        return self.device_budget

    @property
    def spare_bytes(self) -> int:
        return self._device_capacity() - self.device_pool.nbytes

    @property
    def update_room_bytes(self) -> int:
        """What weights, activations and copies in flight leave on the device, for gradients and optimizer state."""
        capacity = self._device_capacity()
        return capacity - 2 * capacity // _WORKING_SHARE - self.usage(None, "weights") - self._most_activation_bytes

    def fetch(self, block: StoreBlock, access: Access = Access.READ, what: str = IN_USE) -> torch.Tensor:
        with self._lock:
            self._collect()
            blank = block.residency is Residency.BLANK
            self._follows_trace = self._trace.expects(block.key)
            if block.device_buffer is None:
                self._make_device_space(block.page_bytes, what)
                self._onload(block, copy=not blank and access is not Access.REPLACE)
            assert block.device_buffer is not None
            self._prefetched.discard(block)
            self._copies.precede_compute(block)
            flat = block.device_buffer.view(block.dtype, block.numel)
            if blank and access is not Access.REPLACE:
                flat.fill_(block.fill)
            if blank or access is not Access.READ:
                block.home = None
                if block.residency is not Residency.ON_DEVICE:
                    self._abandon(block, Residency.ON_DEVICE)
            if blank and block.kind == "activations":
                self._most_activation_bytes = max(self._most_activation_bytes, self.ledger.total(None, "activations"))
            self._note(block, block.key)
            return flat

    def fetch_to_host(self, block: StoreBlock, access: Access = Access.READ) -> torch.Tensor:
        with self._lock:
            self._collect()
            if access is not Access.REPLACE:
                self._download(block)
            self._copies.wait_for(block)
            flat = self._in_memory(block, access, IN_USE)
            if access is not Access.READ:
                self._drop(block)
            self._note(block, (block.key, "host"))
            return flat

    def run_on_host(self, job: Callable[[], None], blocks: Sequence[StoreBlock]) -> Future[None]:
        """Runs `job` on the store's thread, after the earlier ones. It holds what `fetch_to_host` gave for `blocks`.

        Until it ends they stay in RAM, and an upload or a fetch of one waits.
        """
        with self._lock:
            future = self._thread.submit(job)
            for block in blocks:
                self._copies.add_job(_HostJob(future), block)
            return future

    def next_read(self, block: StoreBlock) -> int:
        """When the device is expected to use the block next. Only the order of such times means anything."""
        return self._trace.next_use(block.key)

    def begin(self, phase: Hashable) -> None:
        with self._lock:
            self._collect()
            # A model that only gave way while the device was being measured stops paying for it.
            self.has_evicted = self._has_offloaded or bool(self._off_device)
            self._has_offloaded = False
            self._prefetched.clear()
            super().begin(phase)

    def close(self) -> None:
        self._thread.shutdown()
        super().close()

    def settle(self) -> None:
        with self._lock:
            self._collect()
            self._follows_trace = False
            self._make_device_space(0, IN_USE)
            super().settle()

    def make_compute_room(self, nbytes: int, what: str) -> None:
        if self.device_budget is not None and not (self._repeats_a_call and nbytes <= self._ahead_bytes):
            self._make_measured_room(self.device_budget, nbytes, what)

    @property
    def _repeats_a_call(self) -> bool:
        """Whether the budget knows the peak of what is running. The allocator's statistics are slow to read."""
        return self._follows_trace and self.device_budget is not None and not self.device_budget.profiling

    def _make_measured_room(self, budget: Budget, nbytes: int, what: str) -> None:
        with self._lock:
            self._collect()
            if (spare_bytes := budget.spare_bytes()) >= nbytes:
                return
            self._offload_down_to(self.device_pool.nbytes + spare_bytes - nbytes)
            if not budget.holds(nbytes):
                gc.collect()
                self._collect()
            if not budget.holds(nbytes):
                raise budget.refusal(what, self.accelerator.used_bytes() + nbytes)

    def _device_capacity(self) -> int:
        return NEVER // 4 if self.device_budget is None else self.device_budget.store_bytes

    def _host_use(self, block: StoreBlock) -> int:
        if block.partner is None:
            return self._trace.next_use((block.key, "host"))
        return min(self._trace.next_use(block.partner), self._trace.next_use((block.partner, "host")))

    def _device_use(self, block: StoreBlock) -> int:
        """When the device needs the block next. Those that the host needs first come after all others."""
        host = self._host_use(block)
        device = self._trace.next_use(block.key)
        is_host_first = block.partner is not None or host < min(device, NEVER // 2)
        return _HOST_BOUND + host if is_host_first else device

    def _next_use(self, block: StoreBlock) -> int:
        """When the block's host memory is needed next: by the host itself, or for an upload."""
        if block.device_buffer is not None:
            return self._host_use(block)
        return min(self._host_use(block), max(self._trace.now, self._device_use(block) - self._ahead_bytes))

    def _queues(self) -> list[tuple[Queue[StoreBlock], Callable[[StoreBlock], int]]]:
        return [*super()._queues(), (self._on_device, self._device_use), (self._off_device, self._device_use)]

    def _requeue(self, block: StoreBlock) -> None:
        device_queue = self._off_device if block.device_buffer is None else self._on_device
        device_queue.put(block, self._device_use(block))
        if block.residency in (Residency.RESIDENT, Residency.SPILLED):
            host_queue = self._spilled if block.buffer is None else self._resident
            host_queue.put(block, self._next_use(block))

    def _note(self, block: StoreBlock, key: Hashable) -> None:
        if self.spills:
            self._trace.note(key, block.page_bytes, locates=block.partner is None)
            block.partner = None
            self._requeue(block)
            self._bytes_since_work += block.page_bytes
            self._device_bytes_since_work += block.page_bytes
            self._copy_ahead()
            self._work_ahead()

    def _copy_ahead(self) -> None:
        """Downloads what the host needs or what is next to go, and uploads what is due soon."""
        capacity = self._device_capacity()
        self._ahead_bytes = ahead = 0 if self.device_budget is None else capacity // _WORKING_SHARE
        if not self.has_evicted or self._device_bytes_since_work < ahead // 4:
            return
        self._device_bytes_since_work = 0
        self._catch_up()
        horizon = self._trace.now + ahead
        excess = self.device_pool.nbytes + 2 * ahead - capacity
        for block in sorted(self._leaving(excess, horizon, anyway_from=_HOST_BOUND), key=self._host_use):
            self._download(block)
        for time, block in self._due(ahead - sum(block.page_bytes for block in self._prefetched)):
            if isinstance(block.copy, _HostJob):  # the GPU has what was queued before to go on with
                self._copies.wait_for(block)
            # Host memory that is in use is being copied, or is about to be written.
            if block.residency is Residency.RESIDENT and block.buffer is not None and not block.buffer.in_use:
                self._offload_down_to(capacity - block.page_bytes, after=max(time, horizon))
                if self.device_pool.nbytes + block.page_bytes > capacity:
                    break
                if block.residency is Residency.RESIDENT:  # making room may have sent it to disk
                    self._onload(block, copy=True)
                    self._prefetched.add(block)

    def _due(self, nbytes: int) -> list[tuple[int, StoreBlock]]:
        """The next `nbytes` that will have to be uploaded, with their times.

        The bus is slow by the byte, so the uses of what is on the device do not count, however many they are.
        """
        due = []
        for time, block in self._off_device.soonest_first():
            if nbytes <= 0 or time >= NEVER // 2:
                break
            due.append((time, block))
            nbytes -= block.page_bytes
        return due

    def _make_device_space(self, nbytes: int, what: str) -> None:
        if self.device_budget is not None:
            if not self._repeats_a_call:
                self.device_budget.measure()
            self._offload_down_to(self.device_budget.store_bytes - nbytes)
            if self.device_pool.nbytes + nbytes > self.device_budget.store_bytes:
                self._make_measured_room(self.device_budget, nbytes, what)

    def _offload_down_to(self, target_bytes: int, after: int = -1) -> None:
        """Evicts blocks that are not needed until `after`."""
        for block in self._leaving(self.device_pool.nbytes - target_bytes, after):
            self.has_evicted = self._has_offloaded = True
            self._download(block)
            self._drop(block)

    def _leaving(self, excess: int, after: int, anyway_from: float = math.inf) -> list[StoreBlock]:
        """Idle blocks that free `excess` bytes, those needed last first, and all that are needed from `anyway_from`."""
        leaving = []
        for time, block in self._on_device.latest_first():
            if time <= after or (excess <= 0 and time < anyway_from):
                break
            if block.device_buffer is not None and not block.device_buffer.in_use:
                leaving.append(block)
                excess -= block.page_bytes
        return leaving

    def _onload(self, block: StoreBlock, *, copy: bool) -> None:
        """Gives the block device memory and, if `copy`, starts to upload its data."""
        source = None  # holds the host's copy in place while room is made
        if copy:
            self._copies.wait_for(block)
            source = self._in_memory(block, Access.READ, IN_USE)
        try:
            buffer = self.device_pool.take(block.nbytes, 0)
        except torch.OutOfMemoryError:  # there was room, but not in one piece
            self._offload_down_to(0)
            buffer = self.device_pool.take(block.nbytes, 0)
        block.device_buffer = buffer
        if source is not None:
            self._copies.upload(block)
        self._count(block, "device")
        self._off_device.discard(block)
        self._requeue(block)

    def _download(self, block: StoreBlock) -> None:
        """Starts to copy the block to the host, if only the device has its data."""
        if block.residency is Residency.ON_DEVICE:
            self._make_space(block.page_bytes)
        if block.residency is Residency.ON_DEVICE:  # else it was released meanwhile
            self._attach(block, read=False)
            block.dirty = self.has_evicted = self._has_offloaded = True
            self._copies.download(block)
            self._requeue(block)

    def _drop(self, block: StoreBlock) -> None:
        """Frees the block's device memory. The tiers below have its data, or will once its copy ends."""
        if block.device_buffer is None:
            return
        self._copies.precede_compute(block)
        self.device_pool.give(block.device_buffer)
        block.device_buffer = None
        self.device_pool.trim(0)  # PyTorch's allocator keeps it, for activations too
        self._on_device.discard(block)
        self._prefetched.discard(block)
        if block.residency is not Residency.RELEASED:
            self._count(block, "disk" if block.buffer is None else "host")
            self._requeue(block)

    def _abandon(self, block: StoreBlock, residency: Residency) -> None:
        if self.disk is not None:  # a buffer that only a copy holds would escape the host's budget
            self._copies.wait_for(block)
        super()._abandon(block, residency)
        if residency is Residency.RELEASED:
            self._drop(block)
            self._off_device.discard(block)
            self._count(block, None)

    def _shrink(self, target_bytes: int) -> None:
        super()._shrink(target_bytes)
        while self._held_bytes > target_bytes and self._copies.wait_for_one():
            super()._shrink(target_bytes)

    def _collect(self) -> None:
        self._copies.reap()
        super()._collect()
        self.device_pool.trim(0)

    def _count(self, block: StoreBlock, tier: Tier | None) -> None:
        if block.device_buffer is not None:
            tier = "device"
        if tier != block.tier:
            super()._count(block, tier)
