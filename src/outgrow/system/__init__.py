"""Every call that differs between Linux, macOS and Windows, each beside its portable fallback."""

from outgrow.system.cores import CpuLoad, usable_cores
from outgrow.system.files import (
    LargeFile,
    ScratchFile,
    cache_folder,
    can_create,
    free_disk_bytes,
    is_ram_backed,
    retry_while_open,
)
from outgrow.system.pages import (
    HUGE_PAGE_BYTES,
    Pages,
    file_mappings,
    map_pages,
    map_zeros,
    page_out,
    prefer_huge_pages,
    small_heap,
    trim_heap,
)
from outgrow.system.platforms import LINUX, MACOS, WINDOWS
from outgrow.system.processes import keep_from_children, share_socket, shared_socket, shell_word, start_python
from outgrow.system.segments import Segment, host_identity
from outgrow.system.usage import (
    available_bytes,
    container_ceiling_bytes,
    container_limit_bytes,
    peak_resident_bytes,
    resident_bytes,
)

__all__ = [
    "HUGE_PAGE_BYTES",
    "LINUX",
    "MACOS",
    "WINDOWS",
    "CpuLoad",
    "LargeFile",
    "Pages",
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
    "keep_from_children",
    "map_pages",
    "map_zeros",
    "page_out",
    "peak_resident_bytes",
    "prefer_huge_pages",
    "resident_bytes",
    "retry_while_open",
    "share_socket",
    "shared_socket",
    "shell_word",
    "small_heap",
    "start_python",
    "trim_heap",
    "usable_cores",
]
