"""A block's steps between memory and disk, and the count of what is where. The store decides when to take them."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections import deque
from pathlib import Path

import torch

from outgrow.memory.block import Residency, StoreBlock
from outgrow.memory.disk import Disk, outcome
from outgrow.memory.ledger import Ledger, Tier
from outgrow.memory.order import Queue
from outgrow.memory.pool import Pool


class Shelves(ABC):
    def __init__(self, folder: Path | None, device: torch.device) -> None:
        self.pool = Pool(device)
        self.disk = None if folder is None else Disk(folder)
        self.ledger = Ledger()
        self.has_evicted = False
        self._home: Tier = "host" if device.type == "cpu" else "device"
        self._resident: Queue[StoreBlock] = Queue()
        self._spilled: Queue[StoreBlock] = Queue()
        self._moving: dict[StoreBlock, None] = {}  # oldest transfer first
        self._held_bytes = 0  # of the buffers that blocks own
        self._most_held_bytes = 0
        self._evicting_bytes = 0
        self._released: deque[StoreBlock] = deque()
        # A store that dies takes its blocks out of what tracers count.
        weakref.finalize(self, self.ledger.close).atexit = False

    @abstractmethod
    def _next_use(self, block: StoreBlock) -> int: ...

    @abstractmethod
    def _pool_limit(self) -> int: ...

    def _evict(self, block: StoreBlock) -> None:
        assert block.residency is Residency.RESIDENT and block.buffer is not None and self.disk is not None
        self.has_evicted = True
        if not block.dirty:
            self._detach(block, Residency.SPILLED)
            return
        if block.offset is None:
            block.offset = self.disk.allocate(block.page_bytes)
        block.transfer = self.disk.write(block.buffer.pages[: block.page_bytes], block.offset)
        block.residency, self._moving[block] = Residency.EVICTING, None
        self._evicting_bytes += block.buffer.nbytes
        self._resident.discard(block)

    def _attach(self, block: StoreBlock, *, read: bool) -> None:
        buffer = self.pool.take(block.nbytes, self._pool_limit())
        if read:
            assert self.disk is not None and block.offset is not None
            block.transfer = self.disk.read(buffer.pages[: block.page_bytes], block.offset)
            self._moving[block] = None
        block.buffer, block.residency = buffer, Residency.FETCHING if read else Residency.RESIDENT
        self._held_bytes += buffer.nbytes
        self._most_held_bytes = max(self._most_held_bytes, self._held_bytes)
        self._spilled.discard(block)
        self._count(block, self._home)

    def _detach(self, block: StoreBlock, residency: Residency) -> None:
        if block.buffer is not None:
            self._held_bytes -= block.buffer.nbytes
            self.pool.give(block.buffer)
        block.buffer, block.residency = None, residency
        self._resident.discard(block)
        if residency is Residency.SPILLED:
            self._spilled.put(block, self._next_use(block))
        self._count(block, "disk" if residency is Residency.SPILLED else None)

    def _finish(self, block: StoreBlock, *, keep: bool = False) -> None:
        """Ends the block's transfer. If that failed, the block is left where its data is whole, and this raises.

        `keep` leaves an evicted block in memory after all.
        """
        transfer, written = block.transfer, block.residency is Residency.EVICTING
        assert transfer is not None and block.buffer is not None
        cancelled = keep and transfer.cancel()
        error = None if cancelled else outcome(transfer)
        block.transfer = None
        del self._moving[block]
        if written:
            self._evicting_bytes -= block.buffer.nbytes
            block.dirty = cancelled or error is not None
        if (not block.dirty and not keep) if written else error is not None:
            self._detach(block, Residency.SPILLED)
        else:
            block.residency = Residency.RESIDENT
            self._resident.put(block, self._next_use(block))
        if error is not None:
            raise error

    def _abandon(self, block: StoreBlock, residency: Residency) -> None:
        """Gives up what memory and disk hold of the block."""
        if block.transfer is not None:
            assert block.buffer is not None
            if not block.transfer.cancel():
                outcome(block.transfer)
            block.transfer = None
            del self._moving[block]
            self._evicting_bytes -= block.buffer.nbytes if block.residency is Residency.EVICTING else 0
        self._detach(block, residency)
        self._spilled.discard(block)

    def _collect(self) -> None:
        """Takes back released blocks, and ends the transfers that are done."""
        while self._released:
            self._abandon(block := self._released.popleft(), Residency.RELEASED)
            if block.offset is not None and self.disk is not None:
                self.disk.free(block.offset, block.page_bytes)
        for block in [block for block in self._moving if block.transfer is not None and block.transfer.done()]:
            self._finish(block)

    def _count(self, block: StoreBlock, tier: Tier | None) -> None:
        self.ledger.enter(block.kind, block.nbytes, block.tier, tier)
        block.tier = tier
