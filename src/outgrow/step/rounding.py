"""`master_bits=16`: bf16 weights that train without an fp32 master.

An update is computed in fp32 and rounded once, up or down at random, so that one far below a weight's last bit still
moves it on average. The random bits come from no generator. They are a function of the parameter's name, the
optimizer's step and the element's index, so they are the same however the weight is cut, and in a resumed run.
"""

from __future__ import annotations

import contextlib
import hashlib
import zlib
from collections.abc import Iterator, Sequence

import torch

from outgrow.memory import Access
from outgrow.optim import pieces
from outgrow.parallel import Replicated, Sharded, local_part
from outgrow.params import Encoded, Slabs, held_here, whole_source


def train_without_master(param: torch.Tensor, name: str) -> None:
    """Has the updates of `param` round stochastically, if it is a bf16 weight in the store."""
    weight = whole_source(local_part(param))
    if weight is None or weight.dtype is not torch.bfloat16:
        return
    if isinstance(weight, Encoded):
        weight.decode_for_good()
    held_here(weight).rounding_seed = zlib.crc32(name.encode())


class StochasticRounding:
    """One optimizer's random bits. `step` counts its updates, and is saved with it."""

    def __init__(self) -> None:
        self.step = 0

    def noises(self, weight: Slabs) -> Sequence[int | None]:
        """For each slab, the `noise` of the part that this rank updates. None for a weight that has a master."""
        indices = range(len(weight.geometry))
        if not weight.rounds_stochastically:
            return [None] * len(indices)
        first = self._first_counter(weight)
        if isinstance(weight, Sharded | Replicated) and weight.partition is not None:
            return [first + weight.partition.start(index) for index in indices]
        return [first + weight.geometry.bounds[index] for index in indices]

    def _first_counter(self, weight: Slabs) -> int:
        digest = hashlib.blake2b(f"{held_here(weight).rounding_seed} {self.step}".encode(), digest_size=4).digest()
        return int.from_bytes(digest, "little")

    @contextlib.contextmanager
    def lending_masters(self, params: Sequence[torch.Tensor]) -> Iterator[None]:
        """Inside, the weights have masters, so that an optimizer's own code may write to one often. Then they round."""
        sources = dict.fromkeys(whole_source(local_part(param)) for param in params)
        weights = [weight for weight in sources if weight is not None and weight.rounds_stochastically]
        try:
            for weight in weights:
                held_here(weight).add_master()  # blank, so the master equals the weight
            yield
            for weight in weights:
                self._round(weight)
                held_here(weight).master = None
        finally:
            for weight in weights:
                held_here(weight).master = None

    def _round(self, weight: Slabs) -> None:
        first = self._first_counter(weight)
        for index, start in enumerate(weight.geometry.bounds[:-1]):
            values = weight.exact.read(index)
            with weight.edit(index, Access.REPLACE) as slab:
                pieces.round_stochastically(values, slab, first + start)
