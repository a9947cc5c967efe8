"""Blocks, the tiers that hold them, and the budget over both."""

from outgrow.devices.arena import trim_heap
from outgrow.memory.block import Access, Home, Residency, StoreBlock
from outgrow.memory.budget import MARGIN_BYTES, SWING_SHARE, Budget
from outgrow.memory.device_store import DeviceStore
from outgrow.memory.disk import spill_folder
from outgrow.memory.ledger import Kind
from outgrow.memory.pool import storage_users
from outgrow.memory.sizes import GIB, KIB, MIB, format_size, parse_size
from outgrow.memory.store import Store, in_flight_bytes

__all__ = [
    "GIB",
    "KIB",
    "MARGIN_BYTES",
    "MIB",
    "SWING_SHARE",
    "Access",
    "Budget",
    "DeviceStore",
    "Home",
    "Kind",
    "Residency",
    "Store",
    "StoreBlock",
    "format_size",
    "in_flight_bytes",
    "parse_size",
    "spill_folder",
    "storage_users",
    "trim_heap",
]
