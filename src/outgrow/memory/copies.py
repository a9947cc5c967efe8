"""The copies that are in flight between host and device.

Two rules keep them safe. Before a block's device memory is used or freed, its copy is made to precede compute, which
costs the host nothing. Before its host memory is touched, the host waits for the copy; until then a view of that memory
keeps the tiers below from moving it.
"""

from __future__ import annotations

from collections import deque

import torch

from outgrow.devices.accelerator import Accelerator, Copy
from outgrow.memory.block import StoreBlock

_Lane = deque[tuple[Copy, StoreBlock, torch.Tensor]]


class Copies:
    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._uploads: _Lane = deque()
        self._downloads: _Lane = deque()

    def upload(self, block: StoreBlock) -> None:
        host, device = self._ends(block)
        block.copy = self._accelerator.upload(device, host)
        self._uploads.append((block.copy, block, host))

    def download(self, block: StoreBlock) -> None:
        host, device = self._ends(block)
        block.copy = self._accelerator.download(host, device)
        self._downloads.append((block.copy, block, host))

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
        """False if none is in flight."""
        if not (lane := self._downloads or self._uploads):
            return False
        lane[0][0].synchronize()
        self.reap()
        return True

    def reap(self) -> None:
        """Lets go of the host memory of those that have ended."""
        for lane in (self._uploads, self._downloads):
            while lane and lane[0][0].done():
                copy, block, _ = lane.popleft()
                if block.copy is copy:
                    block.copy = None
