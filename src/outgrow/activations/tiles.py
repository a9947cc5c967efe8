"""Runs a norm or a feed-forward layer on a long sequence in tiles of tokens, each of which is recomputed by itself.

Only the layer's input is saved, and only one tile's activations are alive at a time. Every tile needs all of the
layer's weights, so those are held in memory from the first tile to the last, and in backward their gradients too.
Tiles are used only where that takes less than it saves.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from outgrow import _torch
from outgrow.activations.recompute import recompute_each
from outgrow.memory import MIB
from outgrow.params import Encoded, Handle, Slabs, gradient_dtype, whole_source
from outgrow.params.turns import GatheredWeights, ModuleTurn

_LONG_BYTES = 512 * MIB  # of a layer's activations, from which it is cut into tiles
_TILE_BYTES = 256 * MIB
# What a layer has alive at once, in backward: so many of its widest activation, or for a norm of its input in fp32.
_WIDEST_ALIVE = 5
_NORM_ALIVE = 4
_SHORT_NUMEL = 1 << 20  # an input below this is never long


def tile_rows(module: nn.Module, x: Any) -> int | None:
    """How many rows of `x` go into a tile, or None where tiles would not help. It depends on shapes alone."""
    if type(x) is not Tensor or x.is_nested or x.numel() < _SHORT_NUMEL or isinstance(module, nn.Linear):
        return None
    if x.dim() < 2 or not x.is_floating_point() or x.layout != torch.strided or not x.is_contiguous():
        return None
    parameters = list(module.parameters())
    # Ranks with other lengths would gather shared weights in another order.
    shared = (
        type(p) not in (nn.Parameter, Handle) or (isinstance(p, Handle) and p.source.collective) for p in parameters
    )
    if not parameters or hasattr(module, "base_layer") or any(shared):
        return None
    width = x.shape[-1]
    row_bytes = _NORM_ALIVE * width * 4
    if matrices := [p for p in parameters if p.dim() > 1]:
        row_bytes = _WIDEST_ALIVE * max(max(p.shape) for p in matrices) * matrices[0].dtype.itemsize
    rows = x.numel() // width
    if rows * row_bytes < max(_LONG_BYTES, 2 * held_bytes(module)):
        return None
    return math.ceil(rows / math.ceil(rows * row_bytes / _TILE_BYTES))


def held_bytes(module: nn.Module) -> int:
    """The most that a tiled module holds of its weights and their gradients."""
    return sum(
        p.numel() * (p.dtype.itemsize + p.requires_grad * gradient_dtype(p.dtype).itemsize) for p in module.parameters()
    )


def in_tiles(
    module: nn.Module, name: str, forward: Callable[..., Any], x: Tensor, rows: int, *, distributed: bool
) -> Tensor:
    """`forward(x)`, which runs `module`, `rows` at a time. The other arguments are those of `recompute`."""
    held = _HeldWeights(module)

    def run_tile(tile: Tensor) -> Any:
        held.hold_weights()  # not before the first tile: the second run of a block around this one ends sooner
        return forward(tile)

    # Copies, since a saved view would bring all of `x` back from the store for each tile.
    views = x.view(-1, x.shape[-1]).split(rows)
    tiles = [view.clone() for view in views]
    try:
        results = recompute_each(module, name, run_tile, tiles, distributed=distributed)
    finally:
        held.release()
    del tiles
    for result in results:
        if result.grad_fn is not None:
            result.grad_fn.register_prehook(lambda _: held.enter_backward())
    if views[0].grad_fn is not None:  # one node for all, which backward reaches after the last tile
        views[0].grad_fn.register_prehook(lambda _: held.release())
    return torch.cat(results).view(*x.shape[:-1], -1)


class _HeldWeights:
    """Keeps a module's stored weights in memory, and in backward one sum of each weight's gradients."""

    def __init__(self, module: nn.Module) -> None:
        self._weights = [weight for p in module.parameters() if (weight := whole_source(p)) is not None]
        self._slabs: dict[Slabs, list[Tensor]] = {}
        self._turn: ModuleTurn | None = None

    def _hold(self, slabs: Slabs) -> None:
        if slabs not in self._slabs:
            self._slabs[slabs] = [slabs.read(index) for index in range(len(slabs.geometry))]

    def hold_weights(self) -> None:
        for weight in self._weights:
            self._hold(weight.stored if isinstance(weight, Encoded) else weight)

    def enter_backward(self) -> None:
        """To be called as backward reaches each tile."""
        if self._turn is None:
            # The tiles take turns at the weights as micro-batches do, and so add their gradients to one sum.
            self._turn = ModuleTurn(GatheredWeights())
            for weight in self._weights:
                weight.turn = weight.turn or self._turn
            _torch.queue_callback(self.release)  # for an input that needs no gradient
        for weight in self._weights:
            if weight.turn is not None and (gradient := weight.turn.gradient_sums.get(weight.key)) is not None:
                self._hold(gradient)

    def release(self) -> None:
        self._slabs.clear()
        for weight in self._weights:
            if weight.turn is self._turn:
                weight.turn = None
        self._turn = None

    def __del__(self) -> None:
        self.release()  # after a backward pass that failed
