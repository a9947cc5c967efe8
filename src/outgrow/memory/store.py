"""Keeps each block in memory or on disk, evicting what is needed last and prefetching what is needed next."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path

import torch

from outgrow import system
from outgrow.devices.accelerator import Accelerator
from outgrow.memory.block import Access, Residency, StoreBlock
from outgrow.memory.budget import Budget
from outgrow.memory.heap import trim_heap
from outgrow.memory.ledger import Kind, Ledger, Tier
from outgrow.memory.order import NEVER, Order, Queue
from outgrow.memory.shelves import Shelves
from outgrow.memory.sizes import MIB

_IDLE_BUFFER_BYTES = 64 * MIB
IN_USE = "What is in use at once"


def _working_bytes(capacity_bytes: int) -> int:
    """How far to read ahead and write behind. What goes to that is lost to the cache, so it is kept small."""
    return min(max(capacity_bytes // 12, 64 * MIB), 512 * MIB)


class Store(Shelves):
    """`budget` bounds the whole process and `cache_bytes` the blocks in RAM. With neither, nothing is evicted.

    There is no pinning call: a block stays in place for as long as a tensor from `fetch` is alive.
    """

    accelerator: Accelerator | None = None
    device_budget: Budget | None = None

    def __init__(
        self,
        folder: Path | None = None,
        *,
        cache_bytes: int | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__(folder, device or torch.device("cpu"))
        self.device = self.pool.device
        self.budget: Budget | None = None
        self.cache_bytes = cache_bytes
        self._order = Order()
        self._bytes_since_work = 0
        self._lock = threading.RLock()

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
                self._order.note(block.key, block.page_bytes, locates=block.partner is None)
                block.partner = None
                self._resident.put(block, self._next_use(block))
                self._bytes_since_work += block.page_bytes
                self._work_ahead()
            return flat

    def fetch_to_host(self, block: StoreBlock, access: Access = Access.READ) -> torch.Tensor:
        """As `fetch`, for the host's kernels, wherever the model computes."""
        return self.fetch(block, access)

    def release(self, blocks: Iterable[StoreBlock]) -> None:
        """Gives blocks up for good. Safe in a destructor, since it only queues them."""
        self._released.extend(blocks)

    def begin(self, phase: Hashable) -> None:
        """Marks the start of a call that is expected to use blocks in the order of the last one named `phase`."""
        with self._lock:
            self._collect()
            self._order.begin(phase)
            for queue, next_use in self._queues():
                for _, block in list(queue.latest_first()):
                    queue.put(block, next_use(block))
            self.settle()

    def settle(self) -> None:
        """Measures the process, and evicts whatever no longer fits."""
        with self._lock:
            self._collect()
            self._make_space(0)
            if self.budget is not None and self.budget.surveying:
                self.make_room(self.budget.next_stride_bytes(), "What this call holds outside the store")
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
        """As `make_room`, in the tier that computes."""
        self.make_room(nbytes, what)

    @property
    def capacity_bytes(self) -> int:
        """How much the blocks may hold in memory now. Blocks in use stay regardless."""
        cache = NEVER if self.cache_bytes is None else self.cache_bytes
        return cache if self.budget is None else min(cache, self.budget.store_bytes)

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
        block.dirty |= blank or access is not Access.READ
        return flat

    def _queues(self) -> list[tuple[Queue[StoreBlock], Callable[[StoreBlock], int]]]:
        return [(self._resident, self._next_use), (self._spilled, self._next_use)]

    def _catch_up(self) -> None:
        """Requeues the blocks that were expected, and passed over."""
        for queue, next_use in self._queues():
            for block in queue.before(self._order.now):
                queue.put(block, next_use(block))

    def _next_use(self, block: StoreBlock) -> int:
        return self._order.next_use(block.key if block.partner is None else block.partner)

    def _pool_limit(self) -> int:
        limit = self._most_held_bytes + self._most_held_bytes // 8 + _IDLE_BUFFER_BYTES
        return limit if self.budget is None else min(limit, max(self.budget.store_bytes, self._held_bytes))

    def _make_space(self, nbytes: int, what: str = IN_USE) -> None:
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
        capacity, now = self.capacity_bytes, self._order.now
        ahead = min(capacity // 2, _working_bytes(capacity))
        # In bursts: each transfer that starts or ends alone stalls all of PyTorch's threads.
        if self._bytes_since_work < ahead // 3:
            return
        self._bytes_since_work = 0
        self._catch_up()
        horizon = now + ahead
        reserve = min(capacity // 3, _working_bytes(capacity))
        self._evict_down_to(capacity - reserve, after=horizon)
        while self._spilled and (first := self._spilled.soonest())[0] < horizon:
            if self._held_bytes + first[1].page_bytes > capacity - reserve // 4:
                break
            self._attach(first[1], read=True)

    def _evict_down_to(self, target_bytes: int, after: int) -> None:
        """Starts evictions, of blocks not needed until `after`, that will leave `target_bytes` once they end."""
        excess, victims = self._held_bytes - self._evicting_bytes - target_bytes, []
        for time, block in self._resident.latest_first():
            if excess <= 0 or time <= after:
                break
            assert block.buffer is not None
            if not block.buffer.in_use:
                victims.append(block)
                excess -= block.buffer.nbytes
        for block in victims:
            self._evict(block)
