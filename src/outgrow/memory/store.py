"""Keeps each block in memory or on disk, evicting what is needed last and prefetching what is needed next.

A block that is in memory owns a buffer of the pool. `fetch` brings it there and notes the use in the access trace,
which predicts each block's next use from the last step. Blocks wait in two queues by that time, the resident and the
spilled ones. When memory runs short, or ahead of time in `_work_ahead`, the last of the first queue are written out and
the first of the second are read in. Those transfers run on the disk's threads; all else runs under one lock.

A frozen weight's block may have a home, which is its place in the model's own files. It is read from there and never
written out, until somebody changes it.
"""

from __future__ import annotations

import contextlib
import gc
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path

import torch

from outgrow import devices, system
from outgrow.devices.arena import trim_heap
from outgrow.memory.access_trace import NEVER, AccessTrace, Queue
from outgrow.memory.block import Access, Home, Residency, StoreBlock
from outgrow.memory.budget import Budget
from outgrow.memory.disk import Disk, wait_for
from outgrow.memory.ledger import Kind, Ledger, Tier
from outgrow.memory.pool import Pool
from outgrow.memory.sizes import MIB

_IDLE_BUFFER_BYTES = 64 * MIB
_WRITE_COST = 8  # how many times longer a gradient may idle in memory than a weight, which is only read again
_END = "released"  # with a block's key, that event in the access trace
IN_USE = "What is in use at once"


def _working_bytes(capacity_bytes: int) -> int:
    """How far to read ahead and write behind. What goes to that is lost to the cache, so it is kept small."""
    return min(max(capacity_bytes // 12, 64 * MIB), 512 * MIB)


def in_flight_bytes(capacity_bytes: int) -> int:
    """The part of a store's capacity that is kept free for transfers, once it spills."""
    return min(capacity_bytes // 3, _working_bytes(capacity_bytes))


class Store:
    """`budget` bounds the whole process and `cache_bytes` the blocks in RAM. With neither, nothing is evicted.

    There is no pinning call: a block stays in place for as long as a tensor from `fetch` is alive.
    """

    accelerator: devices.DeviceInterface | None = None
    device_budget: Budget | None = None

    def __init__(
        self, folder: Path | None = None, *, cache_bytes: int | None = None, device: torch.device | None = None
    ) -> None:
        self.device = device or torch.device("cpu")
        self.pool = Pool(self.device)
        self.ledger = Ledger()
        self.disk = None if folder is None else Disk(folder, self.ledger)
        self.budget: Budget | None = None
        self.cache_bytes = cache_bytes
        self.has_evicted = False
        self._compute_tier: Tier = "host" if self.device.type == "cpu" else "device"
        self._trace = AccessTrace()
        self._resident: Queue[StoreBlock] = Queue()
        self._spilled: Queue[StoreBlock] = Queue()
        self._moving: dict[StoreBlock, None] = {}  # oldest transfer first
        self._released: deque[StoreBlock] = deque()
        self._held_bytes = 0  # of the buffers that blocks own
        self._most_held_bytes = 0
        self._most_wanted_bytes = 0  # of all blocks, in any tier
        self._evicting_bytes = 0
        self._bytes_since_work = 0
        self._lock = threading.RLock()
        self._allocator_patches = contextlib.ExitStack()
        # A store that is dropped unclosed also ends its patches, and takes its blocks out of what tracers count.
        weakref.finalize(self, self._allocator_patches.close).atexit = False
        weakref.finalize(self, self.ledger.close).atexit = False

    def spill_to(self, folder: Path, planned_bytes: int) -> None:
        """Adds a disk tier, unless there is one. `planned_bytes` count towards the need that a full disk names."""
        self.disk = self.disk or Disk(folder, self.ledger)
        self.disk.planned_bytes += planned_bytes

    def limit_host(self, limit_bytes: int) -> None:
        """Measures the process afresh, and bounds it. Until `lift_limits`, freed tensors leave no holes."""
        if self._allocator_patches.enter_context(devices.tensor_arena()) is None:
            self._allocator_patches.enter_context(system.small_heap())
        self.budget = Budget(limit_bytes, self.pool)

    def lift_limits(self) -> None:
        """Ends the budgets, and what they changed in the allocators. The cache in RAM grows no further."""
        with self._lock:
            if self.budget is not None:
                self.cache_bytes = self.capacity_bytes
            for budget in self.budgets:
                budget.stop_sampling()
            self.budget = self.device_budget = None
            self._allocator_patches.close()

    @contextlib.contextmanager
    def without_cache(self) -> Iterator[None]:
        """Keeps only the blocks that are in use, to try again what has raised a `BudgetError`.

        The budgets measure the new try, so the cache that returns afterwards leaves room for its like.
        """
        gc.collect()  # the failed try's graph
        with contextlib.ExitStack() as stack:
            for budget in self.budgets:
                stack.enter_context(budget.without_cache())
            self.settle()
            yield

    def close(self) -> None:
        """Ends the threads, the spill file and the budgets. Blocks that are only on disk are lost.

        It waits for transfers, so it must not be called from a finalizer. A store that is dropped needs no call.
        """
        with self._lock:
            for block in list(self._moving):
                with contextlib.suppress(OSError):
                    self._finish(block, keep=True)
            self._collect()
            if self.disk is not None:
                self.disk.close()
            self.lift_limits()
            self.cache_bytes = None
            self.has_evicted = False
            self.pool.trim(0)
            self.ledger.close()

    def usage(self, tier: Tier | None, kind: Kind | None = None) -> int:
        """Bytes of the blocks in `tier`, or in all. A block counts once, in the fastest tier that has it."""
        with self.quiet() as ledger:
            return ledger.total(tier, kind)

    @contextlib.contextmanager
    def quiet(self) -> Iterator[Ledger]:
        """The ledger, up to date and at rest."""
        with self._lock:
            self._collect()
            yield self.ledger

    def collect(self) -> None:
        """Takes back the blocks that were released."""
        if self._released:
            with self._lock:
                self._collect()

    @property
    def budgets(self) -> list[Budget]:
        return [budget for budget in (self.budget, self.device_budget) if budget is not None]

    @property
    def spills(self) -> bool:
        """Whether a block may ever have to leave the tier that computes."""
        return self.disk is not None or self.device_budget is not None

    @property
    def spare_bytes(self) -> int:
        """How much more the tier that computes could hold."""
        return self.capacity_bytes - self.pool.nbytes

    def fetch(self, block: StoreBlock, access: Access = Access.READ, what: str = IN_USE) -> torch.Tensor:
        """The block's elements, flat. Write to them only if `access` says so. An error names the need as `what`."""
        with self._lock:
            self._collect()
            flat = self._in_memory(block, access, what)
            if self.disk is not None:
                self._trace.note(block.key, block.page_bytes, locates=block.partner is None)
                block.partner = None
                self._resident.put(block, self._next_use(block))
                self._bytes_since_work += block.page_bytes
                self._work_ahead()
            return flat

    def fetch_to_host(self, block: StoreBlock, access: Access = Access.READ) -> torch.Tensor:
        """The block's elements in RAM, for the host's kernels, wherever the model computes."""
        return self.fetch(block, access)

    def set_home(self, block: StoreBlock, home: Home) -> None:
        """Says where the block's elements can always be read. A blank block takes them, and needs a disk tier."""
        with self._lock:
            block.home = home
            if block.residency is Residency.BLANK:
                assert self.disk is not None
                self._detach(block, Residency.SPILLED)
                self.has_evicted |= self.ledger.total() > self.capacity_bytes  # as if it had been loaded

    def release(self, blocks: Iterable[StoreBlock]) -> None:
        """Gives blocks up for good. Safe in a destructor, since it only queues them."""
        self._released.extend(blocks)

    def begin(self, phase: Hashable) -> None:
        """Marks the start of a call that is expected to use blocks in the order of the last one named `phase`."""
        with self._lock:
            self._collect()
            self._trace.begin(phase)
            for queue, next_use in self._queues():
                for _, block in list(queue.latest_first()):
                    queue.put(block, next_use(block))
            self.settle()

    def settle(self) -> None:
        """Measures the process, and evicts whatever no longer fits."""
        with self._lock:
            self._collect()
            self._make_space(0)
            if self.budget is not None and self.budget.profiling:
                self.make_room(self.budget.next_layer_bytes(), "What this call holds outside the store")
            self.pool.trim(self._pool_limit())

    def make_room(self, nbytes: int, what: str) -> None:
        """Frees memory for `nbytes` that the caller is about to allocate, or raises if the budget cannot hold them."""
        if self.budget is None or self.budget.can_spare(nbytes):
            return
        with self._lock:
            self._collect()
            target = self.pool.nbytes + self.budget.spare_bytes() - nbytes
            self._shrink(target)
            self.pool.trim(target)
            if not self.budget.holds(nbytes):
                gc.collect()
                self._collect()
                self.pool.trim(0)
                trim_heap()
            if not self.budget.holds(nbytes):
                raise self.budget.refusal(what, system.resident_bytes() + nbytes)

    def drop_idle_buffers(self) -> None:
        with self._lock:
            self._collect()
            self.pool.trim(0)

    def make_compute_room(self, nbytes: int, what: str) -> None:
        """Frees memory for `nbytes` in the tier that computes, or raises if its budget cannot hold them."""
        self.make_room(nbytes, what)

    @property
    def capacity_bytes(self) -> int:
        """How much the blocks may hold in memory now. Blocks in use stay regardless."""
        cache = NEVER if self.cache_bytes is None else self.cache_bytes
        if self.budget is None:
            return cache
        # A buffer that was given up while in use, as scratch is, belongs to no block but still takes the pool's room.
        return min(cache, max(0, self.budget.store_bytes - self.pool.lent_bytes()))

    def _in_memory(self, block: StoreBlock, access: Access, what: str) -> torch.Tensor:
        if block.residency is Residency.EVICTING:
            self._finish(block, keep=True)
        blank = block.residency is Residency.BLANK
        if block.buffer is None:
            self._make_space(block.page_bytes, what)
            self._attach(block, read=not blank and access is not Access.REPLACE)
        if block.residency is Residency.FETCHING:
            self._finish(block)
        assert block.residency is Residency.RESIDENT and block.buffer is not None
        flat = block.buffer.view(block.dtype, block.numel)
        if blank and access is not Access.REPLACE:
            flat.fill_(block.fill)
        if blank or access is not Access.READ:
            block.dirty = True
            block.home = None
        return flat

    def _queues(self) -> list[tuple[Queue[StoreBlock], Callable[[StoreBlock], int]]]:
        return [(self._resident, self._next_use), (self._spilled, self._next_use)]

    def _catch_up(self) -> None:
        """Requeues the blocks that were expected, and passed over."""
        for queue, next_use in self._queues():
            for block in queue.before(self._trace.now):
                queue.put(block, next_use(block))

    def _next_use(self, block: StoreBlock) -> int:
        """When the block is needed next. A gradient that is soon added to counts as sooner, since it costs a write."""
        time = self._trace.next_use(block.key if block.partner is None else block.partner)
        if block.kind != "gradients" or block.buffer is None or block.partner is not None:
            return time
        if block.dirty:  # One that is about to be released is not worth a write at all.
            time = min(time, self._trace.next_use((block.key, _END)))
        wait = time - self._trace.now
        return self._trace.now + 1 + wait // _WRITE_COST if 0 < wait < _WRITE_COST * self._most_held_bytes else time

    def _pool_limit(self) -> int:
        limit = self._most_held_bytes + self._most_held_bytes // 8 + _IDLE_BUFFER_BYTES
        return limit if self.budget is None else min(limit, max(self.budget.store_bytes, self._held_bytes))

    def _make_space(self, nbytes: int, what: str = IN_USE) -> None:
        """Evicts until a block of `nbytes` fits in the cache or, failing that, in the budget."""
        if self.budget is not None:
            self.budget.measure()
        capacity = self.capacity_bytes
        if self._held_bytes + nbytes > capacity:
            self._shrink(capacity - nbytes)
        if self._held_bytes + nbytes > capacity:
            self.make_room(nbytes, what)

    def _shrink(self, target_bytes: int) -> None:
        """Evicts, and waits for it, until the blocks hold `target_bytes` or all that remain are in use."""
        while self._held_bytes > target_bytes:
            self._evict_down_to(target_bytes, after=-1)
            if self._held_bytes <= target_bytes or not self._moving:
                return
            writes = (block for block in self._moving if block.residency is Residency.EVICTING)
            self._finish(next(writes, next(iter(self._moving))))

    def _work_ahead(self) -> None:
        """Starts the reads that are due soon, and the writes that will make room for what comes after."""
        if not self.has_evicted:
            return
        capacity = self.capacity_bytes
        ahead = min(capacity // 2, _working_bytes(capacity))
        # In bursts: each transfer that starts or ends alone stalls all of PyTorch's threads.
        if self._bytes_since_work < ahead // 3:
            return
        self._bytes_since_work = 0
        self._catch_up()
        horizon = self._trace.now + ahead
        # Blocks that only gave way while the budget was being measured may all come back.
        self._most_wanted_bytes = max(self._most_wanted_bytes, self.ledger.total())
        reserve = in_flight_bytes(capacity) if self._most_wanted_bytes > capacity else 0
        self._evict_down_to(capacity - reserve, after=horizon)
        for block in self._spilled.before(horizon):
            if self._held_bytes + block.page_bytes > capacity - reserve // 4:
                break
            self._attach(block, read=True)

    def _evict_down_to(self, target_bytes: int, after: int) -> None:
        """Starts evictions, of blocks not needed until `after`, that will leave `target_bytes` once they end."""
        excess = self._held_bytes - self._evicting_bytes - target_bytes
        victims = []
        for time, block in self._resident.latest_first():
            if excess <= 0 or time <= after:
                break
            assert block.buffer is not None
            if not block.buffer.in_use:
                victims.append(block)
                excess -= block.buffer.nbytes
        for block in victims:
            self._evict(block)

    # A block's steps between memory and disk. The methods above decide when it takes them.

    def _evict(self, block: StoreBlock) -> None:
        """Frees the block's buffer at once if the disk has its data, and else starts the write."""
        assert block.residency is Residency.RESIDENT and block.buffer is not None and self.disk is not None
        self.has_evicted = True
        if not block.dirty or block.home is not None:
            self._detach(block, Residency.SPILLED)
            return
        if block.offset is None:
            block.offset = self.disk.allocate(block.page_bytes)
        block.transfer = self.disk.write(block.buffer.pages[: block.page_bytes], block.offset)
        block.residency = Residency.EVICTING
        self._moving[block] = None
        self._evicting_bytes += block.buffer.nbytes
        self._resident.discard(block)

    def _attach(self, block: StoreBlock, *, read: bool) -> None:
        """Gives the block a buffer and, if `read`, starts to fill it from the disk."""
        buffer = self.pool.take(block.nbytes, self._pool_limit())
        if read:
            assert self.disk is not None
            if block.home is not None:
                block.transfer = self.disk.read_home(block.home, buffer, block.dtype, block.numel)
            else:
                assert block.offset is not None
                block.transfer = self.disk.read(buffer.pages[: block.page_bytes], block.offset)
            self._moving[block] = None
        block.buffer = buffer
        block.residency = Residency.FETCHING if read else Residency.RESIDENT
        self._held_bytes += buffer.nbytes
        self._most_held_bytes = max(self._most_held_bytes, self._held_bytes)
        self._spilled.discard(block)
        self._count(block, self._compute_tier)

    def _detach(self, block: StoreBlock, residency: Residency) -> None:
        if block.buffer is not None:
            self._held_bytes -= block.buffer.nbytes
            self.pool.give(block.buffer)
        block.buffer = None
        block.residency = residency
        self._resident.discard(block)
        if residency is Residency.SPILLED:
            self._spilled.put(block, self._next_use(block))
        self._count(block, "disk" if residency is Residency.SPILLED else None)

    def _finish(self, block: StoreBlock, *, keep: bool = False) -> None:
        """Ends the block's transfer. If that failed, the block is left where its data is whole, and this raises.

        `keep` leaves an evicted block in memory after all.
        """
        assert block.transfer is not None and block.buffer is not None
        cancelled = keep and block.transfer.cancel()
        error = None if cancelled else wait_for(block.transfer)
        succeeded = not cancelled and error is None
        block.transfer = None
        del self._moving[block]
        if block.residency is Residency.EVICTING:
            self._evicting_bytes -= block.buffer.nbytes
            block.dirty = not succeeded
            stays = keep or block.dirty
        else:
            stays = succeeded
        if stays:
            block.residency = Residency.RESIDENT
            self._resident.put(block, self._next_use(block))
        else:
            self._detach(block, Residency.SPILLED)
        if error is not None:
            raise error

    def _abandon(self, block: StoreBlock, residency: Residency) -> None:
        """Gives up what memory and disk hold of the block."""
        if block.transfer is not None:
            assert block.buffer is not None
            if not block.transfer.cancel():
                wait_for(block.transfer)
            block.transfer = None
            del self._moving[block]
            if block.residency is Residency.EVICTING:
                self._evicting_bytes -= block.buffer.nbytes
        self._detach(block, residency)
        self._spilled.discard(block)

    def _collect(self) -> None:
        """Takes back released blocks, and ends the transfers that are done."""
        while self._released:
            block = self._released.popleft()
            if block.kind == "gradients" and self.disk is not None:
                self._trace.note((block.key, _END), 0, locates=False)
            self._abandon(block, Residency.RELEASED)
            if block.offset is not None and self.disk is not None:
                self.disk.free(block.offset, block.page_bytes)
        for block in [block for block in self._moving if block.transfer is not None and block.transfer.done()]:
            self._finish(block)

    def _count(self, block: StoreBlock, tier: Tier | None) -> None:
        self.ledger.enter(block.kind, block.nbytes, block.tier, tier)
        block.tier = tier
