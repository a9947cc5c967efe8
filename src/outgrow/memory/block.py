"""The unit that the store places: one box of one tensor. (`og.Block`, the user's holder, is in holding.py.)"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto

import torch

from outgrow.devices import Event
from outgrow.layout import Box
from outgrow.memory.ledger import Kind, Tier
from outgrow.memory.pool import Buffer, whole_pages

Home = Callable[[torch.Tensor], None]
"""Fills a flat tensor in RAM with a block's elements, from a file that has them already. Any thread may call it."""


class Residency(Enum):
    BLANK = auto()  # never written: every element is `fill`, and it takes no space
    RESIDENT = auto()  # the buffer is ready for compute
    EVICTING = auto()  # a write is in flight: the buffer may be read, but neither changed nor freed
    SPILLED = auto()  # only the disk has the data
    FETCHING = auto()  # a read is in flight: the buffer may be neither read nor freed
    ON_DEVICE = auto()  # only the device has the data; in the states above it may have a copy
    RELEASED = auto()


class Access(Enum):
    READ = auto()
    UPDATE = auto()  # reads and writes
    REPLACE = auto()  # writes every element, so the old ones need not be fetched


@dataclass(eq=False, slots=True)
class StoreBlock:
    """Only the store changes a block. `key` names its role in a step, which later steps fill with other blocks."""

    box: Box
    dtype: torch.dtype
    kind: Kind
    key: Hashable
    fill: float = 0.0
    residency: Residency = Residency.BLANK
    tier: Tier | None = None
    buffer: Buffer | None = None
    dirty: bool = False  # the buffer is newer than the disk
    offset: int | None = None  # of its extent on disk
    home: Home | None = None  # until the block is first written to, the spill file need not hold it
    transfer: Future[None] | None = None
    device_buffer: Buffer | None = None
    copy: Event | None = None  # the latest between host and device, while it may be in flight
    partner: Hashable = None  # the key of the block whose next use brings this one's about; its owner may set it
    numel: int = field(init=False)
    nbytes: int = field(init=False)
    page_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.numel = self.box.numel
        self.nbytes = self.numel * self.dtype.itemsize
        self.page_bytes = whole_pages(self.nbytes)
