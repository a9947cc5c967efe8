"""A distributed tensor's own memory, for the kernels that update it and the store that keeps it."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from outgrow.errors import InputError
from outgrow.tensor.dtensor import DTensor, wrap
from outgrow.tensor.state import State


def has_piece(x: DTensor) -> bool:
    """Whether `piece(x)` can answer without moving anything."""
    return x._state.spec.is_regular and x._state.resident() is not None


def piece(x: DTensor) -> Tensor:
    """The memory that `x` owns on this rank, for a kernel to update in place."""
    local = x._state.resident() if x._state.spec.is_regular or x._state.parent is None else None
    if local is None:
        raise InputError("this DTensor is a view that is assembled on demand and has no memory to update. Clone it.")
    return local if x._state.spec.is_regular else piece(x.redistribute_(x.dist_layout))


def taken_apart(x: DTensor) -> tuple[DTensor, Tensor, Callable[[Tensor], DTensor]] | None:
    """For keeping `x` elsewhere: an alias with its version counter and no data, its piece, and the way back.

    None for a view that is assembled on demand, and for a piece that is kept elsewhere already.
    """
    spec, local, device = x._state.spec, x._state.resident(), x.device
    if type(local) is not Tensor:
        return None
    shell = x.detach()
    assert isinstance(shell, DTensor)
    shell._state = State(spec, None)
    return shell, local, lambda restored: wrap(State(spec, restored), device)
