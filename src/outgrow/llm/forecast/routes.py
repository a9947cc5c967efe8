"""The routes on which micro-batches can take turns (`activations/turns.py`), and what one row of data costs on each.

The coarsest route stops at whole blocks. Each of the others splits the largest stops of the one before, so it needs
less cache. In return more waits between its stops, and less can be recomputed.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from outgrow.activations.turns import BlockRoute
from outgrow.planning.plans import Plan
from outgrow.planning.turns import turn_bytes

_MOST_ROUTES = 8


@dataclass(kw_only=True)
class ModuleCosts:
    """What a dry run has seen of one module, for the longest row."""

    waiting_bytes: int = 0  # all that is alive as it is entered, and not in the store
    input_bytes: int = 0
    output_bytes: int = 0
    saved_bytes: int = 0
    flops: float = 0
    row_bytes: int = 0  # of its operands and results, if it always runs on the rows of several micro-batches at once


@dataclass(frozen=True)
class StopBytes:
    """What a stop needs in the cache. With `row_bytes`, it runs on the rows of several micro-batches at once."""

    weights: int
    gradients: int
    row_bytes: int


@dataclass(frozen=True, kw_only=True)
class Route:
    cache_bytes: int  # with this as its limit, the runtime finds the same stops
    stops: Mapping[StopBytes, int]  # how many there are of each
    waiting_bytes: int
    dropped_bytes: tuple[int, ...]  # for each block, how much less it saves when it is recomputed
    repeated_flops: float  # when all are
    batches_layers: bool  # whether layers inside the blocks run on the rows of several micro-batches


def find_routes(
    model: nn.Module, plan: Plan, costs: Mapping[str, ModuleCosts], blocks: Sequence[str]
) -> tuple[Route, ...]:
    """From the coarsest to the finest. `blocks` are the names of those that run, and `plan` stores all that it can."""
    sizes = turn_bytes(model, plan)
    gradient_share = plan.totals.gradients / max(plan.totals.gradients + plan.totals.trained, 1)
    routes: list[Route] = []
    limit = math.inf
    while len(routes) < _MOST_ROUTES:
        routes.append(_route(BlockRoute(model, limit, sizes), limit, sizes, gradient_share, costs, blocks))
        if not routes[-1].cache_bytes:
            break
        limit = routes[-1].cache_bytes - 1
    return tuple(routes)


def _route(
    found: BlockRoute,
    limit: float,
    sizes: Mapping[Tensor, int],
    gradient_share: float,
    costs: Mapping[str, ModuleCosts],
    blocks: Sequence[str],
) -> Route:
    stops: Counter[StopBytes] = Counter()
    dropped = dict.fromkeys(blocks, 0)
    cache_bytes = waiting_bytes = 0
    repeated_flops = 0.0
    batches_layers = False
    for module, stop in found.stops.items():
        if (cost := costs.get(stop.name)) is None:  # It never runs, as a vision tower on text.
            continue
        nbytes = sum(sizes[parameter] for parameter in module.parameters())
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        gradients = int(gradient_share * sum(sizes[parameter] for parameter in trained))
        row_bytes = cost.row_bytes if stop.is_leaf else 0
        if not stop.cached:
            row_bytes = row_bytes or cost.input_bytes + cost.output_bytes
        stops[StopBytes(nbytes - gradients, gradients, row_bytes)] += 1
        waiting_bytes = max(waiting_bytes, cost.waiting_bytes)
        if not row_bytes and nbytes <= limit:
            cache_bytes = max(cache_bytes, nbytes)
        block = _block_of(stop.name, dropped)
        batches_layers |= block is not None and row_bytes > 0
        if block is not None and not stop.is_leaf:
            dropped[block] += max(0, cost.saved_bytes - cost.input_bytes)
            repeated_flops += cost.flops
    return Route(
        cache_bytes=cache_bytes,
        stops=stops,
        waiting_bytes=waiting_bytes,
        dropped_bytes=tuple(dropped.values()),
        repeated_flops=repeated_flops,
        batches_layers=batches_layers,
    )


def _block_of(name: str, blocks: Mapping[str, int]) -> str | None:
    while name and name not in blocks:
        name = name.rpartition(".")[0]
    return name or None
