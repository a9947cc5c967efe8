"""Taking pages from the system, and giving them back."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from outgrow.system import platforms

_HUGE_PAGE_BYTES = 2 << 20
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MAP_NORESERVE = 0x4000
_MADV_PAGEOUT = 21
_MADV_POPULATE_WRITE = 23


def trim_heap() -> None:
    """Hands the C allocator's free pages back to the system. Other allocators do so by themselves."""
    if platforms.LINUX and (trim := getattr(platforms.libc(), "malloc_trim", None)):
        trim(0)
    elif platforms.MACOS:
        platforms.libc().malloc_zone_pressure_relief(None, ctypes.c_size_t(0))  # of every zone, as much as there is


@contextlib.contextmanager
def small_heap() -> Iterator[None]:
    """Has glibc map large tensors one by one: slow, but in its heap it seldom reuses their holes."""
    _set_malloc_option(_M_MMAP_THRESHOLD, 256 << 10)
    _set_malloc_option(_M_TRIM_THRESHOLD, 128 << 10)
    try:
        yield
    finally:
        # glibc cannot be told to adapt its thresholds again, so they get the values that adapting ends at.
        _set_malloc_option(_M_MMAP_THRESHOLD, 32 << 20)
        _set_malloc_option(_M_TRIM_THRESHOLD, 64 << 20)


def _set_malloc_option(option: int, value: int) -> None:
    if platforms.LINUX and (mallopt := getattr(platforms.libc(), "mallopt", None)):
        mallopt(option, value)


def map_pages(nbytes: int, spare: mmap.mmap | None = None) -> mmap.mmap:
    """Private, page-aligned memory that returns to the system as soon as it is dropped. It may take over `spare`."""
    if sys.platform == "win32":
        return mmap.mmap(-1, nbytes)
    pages = None
    if platforms.LINUX and spare is not None:
        with contextlib.suppress(BufferError):  # a thread has not yet let go of it
            spare.resize(nbytes)
            pages = spare
    pages = pages or mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    if platforms.LINUX:
        with contextlib.suppress(OSError):  # a kernel without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE if nbytes >= _HUGE_PAGE_BYTES else mmap.MADV_NOHUGEPAGE)
        # Cheaper than a fault for each page, from Linux 5.14. `pages.madvise` would keep other threads from running.
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        platforms.libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), _MADV_POPULATE_WRITE)
    return pages


def map_zeros(nbytes: int) -> mmap.mmap:
    """Zeros that take no memory, and may together be larger than RAM. They must not be written to."""
    if sys.platform == "win32":
        # Windows sets room aside in its page file for all memory, touched or not. Mappings of one name share theirs.
        return mmap.mmap(-1, nbytes, tagname=f"outgrow-zeros-{os.getpid()}-{nbytes}")
    return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | (_MAP_NORESERVE if platforms.LINUX else 0))


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """Makes the first touch of freshly allocated memory cheaper: one fault for 2 MiB instead of 512."""
    start = -(-address // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES
    end = (address + nbytes) // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES
    if platforms.LINUX and start < end:
        platforms.libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_HUGEPAGE)


def file_mappings() -> list[range]:
    """The addresses at which files are mapped, as far as that can be known."""
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines() if platforms.LINUX else []
    fields = (line.split() for line in lines)
    return [range(*(int(edge, 16) for edge in each[0].split("-"))) for each in fields if each[4] != "0"]


def page_out(address: int, nbytes: int) -> None:
    """Drops pages of a mapped file from resident memory. They come back when they are next read."""
    if platforms.LINUX:
        start = address - address % mmap.PAGESIZE
        platforms.libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + nbytes - start), _MADV_PAGEOUT)
