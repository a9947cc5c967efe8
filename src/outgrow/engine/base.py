"""The files that a model's frozen weights are read from in place, and which weights still are as they have them."""

from __future__ import annotations

import weakref
from collections.abc import Mapping

from torch import Tensor, nn

from outgrow.formats.quantising import with_quantised
from outgrow.formats.tensors import LazyTensor
from outgrow.formats.weights import PretrainedWeights
from outgrow.parallel import local_part
from outgrow.params import BlockCodec, Encoded, Slabs, Stored, whole_source
from outgrow.planning.plans import Plan


class BaseWeights:
    """Made right after a model is loaded. `sources` has the values that each parameter got, by its first name."""

    def __init__(
        self, weights: PretrainedWeights, sources: Mapping[str, LazyTensor], model: nn.Module, plan: Plan
    ) -> None:
        self.weights = weights
        names = (name for entry in plan.inventory.entries if entry.quantized for name in entry.names)
        self.quantized = dict.fromkeys(names, plan.options.quantize)
        sources = with_quantised(sources, model, self.quantized, plan.options.quantize)
        self.sources: dict[str, LazyTensor] = {}
        self._loaded: dict[str, weakref.ref[Slabs]] = {}
        for name, parameter in model.named_parameters():
            if (source := sources.get(name)) is None:
                continue
            self.sources[name] = source
            if (slabs := whole_source(local_part(parameter))) is not None:
                self._loaded[name] = weakref.ref(slabs)

    def is_unedited(self, name: str, tensor: Tensor) -> bool:
        """Whether this rank's part is known to have the values of `sources`, without reading either."""
        slabs = whole_source(local_part(tensor))
        return slabs is not None and name in self._loaded and self._loaded[name]() is slabs and is_compact(tensor)


def is_compact(tensor: Tensor) -> bool:
    """Whether the weight is quantised or read in place. Writing to it ends either, whatever the values."""
    slabs = whole_source(local_part(tensor))
    if isinstance(slabs, Encoded):
        if isinstance(slabs.codec, BlockCodec):
            return True
        slabs = slabs.stored
    if slabs is None or tensor.requires_grad:
        return False
    held = slabs.owned if slabs.collective else slabs
    return isinstance(held, Stored) and all(block.home is not None for block in held.blocks)
