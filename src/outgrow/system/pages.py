"""Taking pages from the system, and giving them back."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from outgrow.system import platforms

HUGE_PAGE_BYTES = 2 << 20
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MAP_NORESERVE = 0x4000
_MADV_COLD = 20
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


def map_pages(nbytes: int) -> memoryview:
    """Private, page-aligned memory that returns to the system as soon as it is dropped."""
    return Pages.map(nbytes).view()


class Pages(NamedTuple):
    """A run of resident pages. Runs that are cut from one mapping keep its addresses until the last is dropped."""

    mapping: mmap.mmap
    start: int
    nbytes: int

    @classmethod
    def map(cls, nbytes: int) -> Pages:
        """On Linux as many of them as can be are huge, which halves what a transfer to the disk costs the CPU."""
        if sys.platform == "win32":
            return cls(mmap.mmap(-1, nbytes), 0, nbytes)
        if not platforms.LINUX:
            return cls(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), 0, nbytes)
        huge_bytes = nbytes - nbytes % HUGE_PAGE_BYTES
        mapping = mmap.mmap(-1, nbytes + HUGE_PAGE_BYTES * bool(huge_bytes), flags=mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        start = -address % HUGE_PAGE_BYTES if huge_bytes else 0
        _advise(address, len(mapping), mmap.MADV_NOHUGEPAGE)
        _advise(address + start, huge_bytes, mmap.MADV_HUGEPAGE)
        _advise(address + start, nbytes, _MADV_POPULATE_WRITE)  # cheaper than a fault for each page, from Linux 5.14
        return cls(mapping, start, nbytes)

    @property
    def end(self) -> int:
        return self.start + self.nbytes

    def view(self) -> memoryview:
        return memoryview(self.mapping)[self.start : self.end]

    def release(self) -> None:
        """Gives the pages back now, even if other runs keep their mapping. Only Linux can."""
        if not platforms.LINUX:
            return
        address = ctypes.addressof(ctypes.c_char.from_buffer(self.mapping))
        _advise(address, len(self.mapping), mmap.MADV_NOHUGEPAGE)  # or khugepaged would fill the hole again
        # A huge page stays allocated until all of it is free, unless this advice has split it.
        for edge, page in ((self.start, self.start), (self.end, self.end - mmap.PAGESIZE)):
            if (address + edge) % HUGE_PAGE_BYTES:
                _advise(address + page, mmap.PAGESIZE, _MADV_COLD)
        _advise(address + self.start, self.nbytes, mmap.MADV_DONTNEED)


def _advise(address: int, nbytes: int, advice: int) -> None:
    """Linux may not know the advice, which does no harm. `mmap.madvise` would keep other threads from running."""
    platforms.libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), advice)


def map_zeros(nbytes: int) -> mmap.mmap:
    """Zeros that take no memory, and may together be larger than RAM. They must not be written to."""
    if sys.platform == "win32":
        # Windows sets room aside in its page file for all memory, touched or not. Mappings of one name share theirs.
        return mmap.mmap(-1, nbytes, tagname=f"outgrow-zeros-{os.getpid()}-{nbytes}")
    return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | (_MAP_NORESERVE if platforms.LINUX else 0))


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """Makes the first touch of freshly allocated memory cheaper: one fault for 2 MiB instead of 512."""
    start = -(-address // HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES
    end = (address + nbytes) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES
    if platforms.LINUX and start < end:
        _advise(start, end - start, mmap.MADV_HUGEPAGE)


def file_mappings() -> list[range]:
    """The addresses at which files are mapped, as far as that can be known."""
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines() if platforms.LINUX else []
    fields = (line.split() for line in lines)
    return [range(*(int(edge, 16) for edge in each[0].split("-"))) for each in fields if each[4] != "0"]


def page_out(address: int, nbytes: int) -> None:
    """Drops pages of a mapped file from resident memory. They come back when they are next read."""
    if platforms.LINUX:
        start = address - address % mmap.PAGESIZE
        _advise(start, address + nbytes - start, _MADV_PAGEOUT)
