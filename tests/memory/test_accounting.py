"""Sizes, extents and the pool."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from outgrow.memory import GIB, MIB, format_size, parse_size
from outgrow.memory.disk import Extents
from outgrow.memory.pool import Pool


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
