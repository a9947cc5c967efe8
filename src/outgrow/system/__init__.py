"""Every call that only Linux has, each beside its portable fallback. Tests clear `LINUX` to force the fallbacks."""

import sys

from outgrow.system.files import LargeFile, ScratchFile, is_ram_backed
from outgrow.system.pages import file_mappings, keep_heap_small, map_pages, page_out, prefer_huge_pages, trim_heap
from outgrow.system.segments import Segment, host_identity
from outgrow.system.usage import (
    available_bytes,
    container_ceiling_bytes,
    container_limit_bytes,
    peak_resident_bytes,
    resident_bytes,
    usable_cores,
)

LINUX = sys.platform == "linux"

__all__ = [
    "LINUX",
    "LargeFile",
    "ScratchFile",
    "Segment",
    "available_bytes",
    "container_ceiling_bytes",
    "container_limit_bytes",
    "file_mappings",
    "host_identity",
    "is_ram_backed",
    "keep_heap_small",
    "map_pages",
    "page_out",
    "peak_resident_bytes",
    "prefer_huge_pages",
    "resident_bytes",
    "trim_heap",
    "usable_cores",
]
