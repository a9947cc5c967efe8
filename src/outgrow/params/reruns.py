"""Lets the second run of a recomputed block skip the layers whose results it does not need.

That run is only for what it saves. A block's last product feeds nothing but a sum, and so need not be made, nor its
weight read. The layers that can be skipped count themselves in both runs, and `activations/recompute.py` chooses.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from typing import Any

_run: ContextVar[tuple[list[Any], Collection[int]] | None] = ContextVar("run", default=None)


@contextlib.contextmanager
def skipping(numbers: Collection[int]) -> Iterator[list[Any]]:
    """Around one run. Yields a list that gets each such layer's autograd node, and skips those at `numbers` in it."""
    nodes: list[Any] = []
    token = _run.set((nodes, numbers))
    try:
        yield nodes
    finally:
        _run.reset(token)


def is_skipped(node: Any) -> bool:
    """For the `forward` of an autograd function, once it has saved its operands: whether zeros will do as a result."""
    if (run := _run.get()) is None:
        return False
    nodes, numbers = run
    nodes.append(node)
    return len(nodes) - 1 in numbers
