"""Sizes, extents and the pool."""

import ctypes
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from outgrow import system
from outgrow.memory import GIB, MIB, format_size, parse_size
from outgrow.memory.disk import Extents
from outgrow.memory.pool import PAGE_BYTES, Pool


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [("4GiB", 4 * GIB), ("4 GB", 4 * 10**9), ("4g", 4 * GIB), (" 1.5 gib", 3 * GIB // 2), ("12", 12), (1e3, 1000)],
)
def test_sizes(size, nbytes):
    assert parse_size(size) == nbytes


@pytest.mark.parametrize("size", ["", "GiB", "-1g", "4 GiBs", "1,5g", "1e9", "9" * 99, float("nan"), -1, True, None])
def test_what_is_no_size_is_refused(size):
    with pytest.raises(ValueError, match="'4GiB'"):
        parse_size(size)


@given(st.integers(0, 1 << 45))
def test_a_quoted_size_is_never_less_than_the_need(nbytes):
    assert nbytes <= parse_size(format_size(nbytes)) <= 2 * nbytes


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 20))))
def test_extents_never_overlap_and_all_come_back(turns):
    extents, taken = Extents(), []
    for nbytes, choice in turns:
        if choice < len(taken):
            extents.give(*taken.pop(choice))
        taken.append((extents.take(nbytes), nbytes))
        used = [byte for offset, size in taken for byte in range(offset, offset + size)]
        assert len(set(used)) == len(used) and max(used) == extents.end - 1
    for extent in taken:
        extents.give(*extent)
    assert extents.end == 0


def test_the_pool_counts_a_buffer_before_it_exists_and_not_if_it_fails():
    def allocate(nbytes):
        assert pool.nbytes == nbytes
        raise MemoryError

    pool = Pool(torch.device("cpu"), allocate)
    with pytest.raises(MemoryError):
        pool.take(MIB, GIB)
    assert pool.nbytes == pool.peak_bytes == 0


on_linux = pytest.mark.skipif(not system.LINUX, reason="only Linux gives back a part of a mapping")
PAGES = st.sampled_from([1, 3, 70, 300, 600])


def resident_bytes(mappings):
    """By the kernel's own record of each page."""
    total = 0
    for mapping in mappings:
        flags = ctypes.create_string_buffer(len(mapping) // PAGE_BYTES)
        start = ctypes.byref(ctypes.c_char.from_buffer(mapping))
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapping)), flags) == 0
        total += PAGE_BYTES * sum(flag & 1 for flag in flags.raw)
    return total


@on_linux
@given(st.lists(st.tuples(PAGES, st.integers(0, 6), st.booleans()), max_size=25), st.integers(0, 3000))
def test_buffers_never_overlap_and_the_pool_counts_the_pages_that_are_resident(turns, limit_pages):
    pool, limit, taken, mappings = Pool(torch.device("cpu")), limit_pages * PAGE_BYTES, [], set()
    for turn, (pages, choice, pinned) in enumerate(turns):
        if choice < len(taken):
            pool.give(taken.pop(choice)[0])
        before = pool.nbytes
        buffer = pool.take(pages * PAGE_BYTES, limit)
        if pinned:
            buffer.pin(lambda _: lambda: None)
        buffer.view(torch.uint8, buffer.nbytes).fill_(turn + 1)
        taken.append((buffer, turn + 1))
        mappings.add(buffer.run.mapping)
        assert all((each.view(torch.uint8, each.nbytes) == value).all() for each, value in taken)
        assert resident_bytes(mappings) == pool.nbytes <= max(limit, before, sum(each.nbytes for each, _ in taken))
    for buffer, _ in taken:
        pool.give(buffer)
    pool.trim(0)
    assert resident_bytes(mappings) == pool.nbytes == 0


@on_linux
def test_the_pages_of_idle_buffers_serve_other_sizes(monkeypatch):
    pool = Pool(torch.device("cpu"))
    pool.give(pool.take(12 * MIB, 12 * MIB))
    monkeypatch.setattr(system.Pages, "map", None)
    for sizes in ([5, 1, 6], [3, 3, 3, 3], [12]):
        buffers = [pool.take(size * MIB, 12 * MIB) for size in sizes]
        for buffer in buffers[::2] + buffers[1::2]:
            pool.give(buffer)
    assert pool.nbytes == pool.peak_bytes == 12 * MIB


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages")
def test_buffers_smaller_than_a_huge_page_lie_where_the_kernel_may_use_one():
    pool = Pool(torch.device("cpu"))
    addresses = [pool.take(MIB // 2, GIB).view(torch.uint8, 1) for _ in range(8)]
    areas = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.S | re.M)
    huge = [range(int(start, 16), int(end, 16)) for start, end, flags in areas if "hg" in flags.split()]
    for address in (each.data_ptr() for each in addresses):
        page = address - address % system.HUGE_PAGE_BYTES
        assert any(page in area and page + system.HUGE_PAGE_BYTES - 1 in area for area in huge)
