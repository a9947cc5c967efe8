"""A group's ranks agree on values and on failures."""

import pytest
import torch

import outgrow as og
from outgrow import comm
from outgrow.errors import BudgetError, DiskError, InputError, OutgrowError
from tests.comm.worlds import run_over
from tests.ranks import run


def _raised(group, error, on=(1,), depth=1):
    def body(depth):
        with group.together():
            if depth > 1:
                body(depth - 1)
            elif og.rank() in on:
                raise error

    with pytest.raises(Exception) as caught:
        body(depth)
    assert group.all_know(caught.value)
    return caught.value


def _failures(depth):
    group = comm.Group()
    bug = _raised(group, KeyError("layer"), depth=depth)
    if og.rank() == 1:
        assert type(bug) is KeyError
    else:
        assert (type(bug), str(bug), bug.rank) == (og.RankError, "rank 1: KeyError: 'layer'", 1)
    denied = _raised(group, PermissionError("locked"), depth=depth)
    assert type(denied) is (PermissionError if og.rank() == 1 else DiskError) and "locked" in str(denied)
    budget = _raised(group, BudgetError("too small", 7), depth=depth)
    assert (type(budget), str(budget), budget.min_memory_bytes) == (BudgetError, "rank 1: too small", 7)
    everywhere = InputError("the same")
    assert _raised(group, everywhere, on=range(3), depth=depth) is everywhere
    explaining = comm.Group(explain=lambda error: OutgrowError(f"told {error}"))
    told = _raised(explaining, MemoryError("so"))
    assert (type(told), str(told)) == (OutgrowError, "rank 1: told so")
    with group.together():
        return group.gather(og.rank())


@pytest.mark.parametrize("depth", [1, 2])
def test_what_fails_on_one_rank_raises_on_all_and_a_bug_is_no_input_error(depth):
    assert run(3, _failures, depth) == [[0, 1, 2]] * 3


def _values():
    group = comm.Group([2, 0, 1], name="og.save()")
    group.check_same({"the seed": "0"})
    with pytest.raises(InputError, match=r"^og\.save\(\): the ranks differ in the seed: None on rank 2, 0 on rank 1"):
        group.check_same({"the seed": "0"} if og.rank() == 1 else {})
    weight = torch.nn.Parameter(torch.tensor([float(og.rank())]))
    group.broadcast([weight])
    return weight.item(), group.local_size, group.gather_on_machine(og.rank())


def test_ranks_compare_and_share_values():
    assert run_over("two hosts", 3, _values) == [(2, 2, [0, 1]), (2, 2, [0, 1]), (2, 1, [2])]


def test_a_group_of_one_takes_the_same_path():
    group = comm.Group.alone()
    assert group.gather((1, 2)) == group.gather_on_machine((1, 2)) == [[1, 2]]
    assert (group.size, group.index, group.local_size) == (1, 0, 1)
    error = KeyError("layer")
    with pytest.raises(KeyError) as caught, group.together():
        raise error
    assert caught.value is error
