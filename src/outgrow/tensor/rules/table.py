"""The table from operators to rules."""

from collections.abc import Callable
from typing import Any

from outgrow._torch import OpOverload
from outgrow.tensor.call import OpCall, Plan
from outgrow.tensor.row import Row

Rule = Callable[[OpCall], Row | Plan]
"""Gives a row, or a plan of its own, for a call. Raises `NoRule` for one that it does not cover."""

# By "name" or "name.overload", so that a name which this PyTorch lacks does no harm.
BUILT_IN: dict[str, Rule] = {}
REGISTERED: dict[OpOverload, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Enters a rule under each of the names, which are separated by spaces."""

    def enter(function: Rule) -> Rule:
        BUILT_IN.update(dict.fromkeys(" ".join(names).split(), function))
        return function

    return enter


def composed(function: Callable[..., Any]) -> Plan:
    """The plan that calls `function`, written in terms of other operators, on the distributed tensors themselves."""
    return lambda args, kwargs, _: function(*args, **kwargs)


def without(dims: str, dropped: "set[int] | list[int]", keepdim: bool = False) -> str:
    """The factors of the result of reducing `dropped`."""
    return "".join(("_" if keepdim else "") if i in dropped else factor for i, factor in enumerate(dims))


def tail(dims: str, count: int) -> str:
    """The factors of an operand with `count` dims that broadcasts against `dims`."""
    return dims[len(dims) - count :]
