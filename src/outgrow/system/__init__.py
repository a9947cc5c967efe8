"""Every call that only Linux has, each beside its portable fallback."""

from outgrow.system.cores import CpuLoad, usable_cores
from outgrow.system.files import LargeFile, ScratchFile, cache_folder, can_create, free_disk_bytes, is_ram_backed
from outgrow.system.pages import file_mappings, map_pages, page_out, prefer_huge_pages, small_heap, trim_heap
from outgrow.system.platforms import LINUX
from outgrow.system.segments import Segment, host_identity
from outgrow.system.usage import (
    available_bytes,
    container_ceiling_bytes,
    container_limit_bytes,
    peak_resident_bytes,
    resident_bytes,
)

__all__ = [
    "LINUX",
    "CpuLoad",
    "LargeFile",
    "ScratchFile",
    "Segment",
    "available_bytes",
    "cache_folder",
    "can_create",
    "container_ceiling_bytes",
    "container_limit_bytes",
    "file_mappings",
    "free_disk_bytes",
    "host_identity",
    "is_ram_backed",
    "map_pages",
    "page_out",
    "peak_resident_bytes",
    "prefer_huge_pages",
    "resident_bytes",
    "small_heap",
    "trim_heap",
    "usable_cores",
]
