"""A checksum tells apart what differs in any bit or in order."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from outgrow.activations.saved import checksum, checksum_by_operators
from tests.support.twins import data


@pytest.mark.parametrize("function", [checksum, checksum_by_operators])
@given(
    st.sampled_from([torch.bool, torch.bfloat16, torch.float32, torch.float64, torch.complex128]),
    st.sampled_from([2, 7, 1021, 2042, 5000]),
    st.sampled_from([1, 2, 1021, 1022]),
    st.integers(0, 5000),
)
def test_a_swap_or_a_change_shows(function, dtype, length, distance, start):
    values = data(0, length).relu().to(dtype)
    pair = [start % length, (start + distance) % length]
    swapped = values.clone()
    swapped[pair] = values[pair[::-1]]
    changed = values.clone()
    changed[pair[0]] = not values[pair[0]]
    for other in (values.clone(), swapped, changed, values.flip(0)):
        assert bool(function(other) == function(values)) == other.equal(values)


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[1].expand(4, -1), lambda x: x[:, 2], lambda x: x[1, 2]]
)
def test_a_view_counts_its_own_elements_and_no_others(view):
    values = data(0, 5, 6)
    alone = torch.zeros(5, 6).index_put_(torch.unravel_index(view(torch.arange(30).view(5, 6)), (5, 6)), view(values))
    assert checksum(view(alone)) == checksum(view(values))
    alone[1, 2] += 1
    assert checksum(view(alone)) != checksum(view(values))
