import collections
import dataclasses
from types import SimpleNamespace

import torch

from outgrow._nested import map_tensors, tensors_in


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


class Own(tuple):
    pass


WRAPPERS = [
    *(lambda x, kind=kind: kind([x, "text"]) for kind in (list, tuple, Own, collections.deque)),
    *(lambda x, kind=kind: kind(key=x) for kind in (dict, collections.UserDict, SimpleNamespace)),
    collections.namedtuple("One", "value"),
    Frozen,
]


def test_every_container_in_every_other_is_opened_and_left_as_it_was():
    tensor = torch.zeros(1)
    for outer in WRAPPERS:
        for inner in WRAPPERS:
            value = outer(inner(tensor))
            assert repr(map_tensors(lambda x: x + 1, value)) == repr(outer(inner(tensor + 1)))
            assert map_tensors(lambda x: x, value) is value
            assert [found is tensor for found in tensors_in(value)] == [True]


def test_a_container_may_hold_itself():
    value = [torch.zeros(1)]
    value.append(value)
    assert map_tensors(lambda x: x + 1, value)[0] == 1
