"""Everything that the next step depends on: a tree of values, and this rank's shares of the tensors in it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from outgrow._nested import tensors_in
from outgrow.checkpoint.optimizers import Named
from outgrow.checkpoint.randomness import random_state
from outgrow.checkpoint.shares import Share, share_of
from outgrow.errors import InputError
from outgrow.formats import values
from outgrow.formats.describing import description_of
from outgrow.formats.manifest import checksum
from outgrow.formats.safetensors import DTYPE_NAMES
from outgrow.formats.values import Reference
from outgrow.formats.writing import Source, described


class Snapshot:
    """It copies nothing, so its sources are to be read before anything changes."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer | None, extra: Any, index: int) -> None:
        self._index = index
        self._optimizer = named = None if optimizer is None else Named("og.save()", model, optimizer)
        self._shares: dict[str, Share] = {}
        self._names: dict[int, tuple[str, Tensor]] = {}  # holds the tensor, so that its id stays its own
        if named and named.prepared and named.prepared.has_unused_gradients():
            raise InputError(
                "og.save(): there are gradients that no step has used yet, and a checkpoint holds none. Save after "
                "optimizer.step(), or drop them with optimizer.zero_grad()."
            )
        state = {"model": model.state_dict(keep_vars=True), "optimizer": None, "extra": extra}
        state["export"] = None if index else description_of(model, state["model"])
        if named:
            state["optimizer"] = named.captured(self._add) | {"outside": named.outside}
        self.state = {key: values.encode(value, key, self._keep) for key, value in state.items()}
        shared = set(self._shares)
        self.random = values.encode(random_state(), f"random/{index}", self._keep)
        if index:
            self._shares = {name: share for name, share in self._shares.items() if share.common or name not in shared}
        self._frozen = {
            self._names[id(p)][0] for p in model.parameters() if id(p) in self._names and not p.requires_grad
        }

    def _keep(self, tensor: Tensor, path: str) -> str:
        if id(tensor) not in self._names:
            if tensor.is_meta or nn.parameter.is_lazy(tensor):
                raise InputError(f"og.save(): {path} has no values yet. Pass weights= to og.prepare(), or run it once.")
            master = self._optimizer.master_of(tensor) if self._optimizer else None
            self._names[id(tensor)] = self._add(share_of(tensor, master), path).name, tensor
        return self._names[id(tensor)][0]

    def _add(self, share: Share, path: str) -> Reference:
        assert share.dtype in DTYPE_NAMES
        candidates = itertools.chain([path], (f"{path}#{number}" for number in itertools.count(2)))
        self._shares[name := next(name for name in candidates if name not in self._shares)] = share
        return Reference(name)

    @property
    def tensors(self) -> dict[str, Any]:
        return {name: described(share.dtype, share.shape) for name, share in self._shares.items()}

    @property
    def nbytes(self) -> int:
        return sum(math.prod(share.shape) * share.dtype.itemsize for share in self._shares.values())

    def holdings(self) -> dict[str, str]:
        """For each common tensor, a mark that is equal between the ranks that keep the same boxes of it."""
        common = ((name, share) for name, share in self._shares.items() if share.common)
        return {name: checksum(repr([part.box for part in share.parts]).encode())[:16] for name, share in common}

    def sources(self, holdings: Sequence[Mapping[str, str]]) -> tuple[list[Source], list[Source]]:
        """What this rank writes, of the frozen weights and of the rest. Ranks that keep the same boxes take turns."""
        frozen: list[tuple[int, int, Source]] = []
        others: list[tuple[int, int, Source]] = []
        places = self._places(holdings[0])
        for name, share in self._shares.items():
            mark = holdings[self._index].get(name)
            holders = [at for at, held in enumerate(holdings) if held.get(name) == mark] if mark else [self._index]
            for at, part in enumerate(share.parts):
                if holders[(places.get(name, 0) + at) % len(holders)] == self._index:
                    source = Source(name, share.dtype, part.box, part.read)
                    (frozen if name in self._frozen else others).append((places.get(name, 0), at, source))
        return [s for *_, s in frozen], [s for *_, s in sorted(others, key=lambda entry: entry[:2])]

    def _places(self, common: Mapping[str, str]) -> dict[str, int]:
        """A slab's state goes beside the slab: a deferred update has just brought them into memory together."""
        places = {name: place for place, name in enumerate(common)}
        for parameter, state in self._optimizer.inner.state.items() if self._optimizer else ():
            if (weight := self._names.get(id(parameter))) and weight[0] in places:
                for tensor in tensors_in(state):
                    if kept := self._names.get(id(tensor)):
                        places[kept[0]] = places[weight[0]]
        return places
