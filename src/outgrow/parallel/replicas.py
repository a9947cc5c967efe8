"""The data-parallel ranks, and how a weight travels between them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

import torch

from outgrow.comm import Communicator, RankError, Work
from outgrow.memory import MIB

BUCKET_BYTES = 8 * MIB


class AllGather(NamedTuple):
    """The all-gather of one slab, which may still be running."""

    work: Work
    output: torch.Tensor
    input: torch.Tensor  # keeps this rank's part in memory meanwhile


def same_on_all_ranks(communicator: Communicator, tensors: Iterable[torch.Tensor], tag: str) -> bool:
    """Whether all ranks hold the same values, as far as three sums can tell. Machines may round differently."""
    if communicator.size == 1:
        return True
    sums = torch.zeros(3, dtype=torch.float64, device="cpu")
    for tensor in tensors:
        values = tensor.detach().to_dense().flatten()
        if values.is_complex():
            values = values.abs()
        values = values.to(torch.promote_types(values.dtype, torch.float32)).nan_to_num(0, 0, 0)
        sums += torch.stack([values.abs().sum(), values.clamp(min=0).sum(), values[::3].abs().sum()]).cpu()
    extremes = torch.cat([sums, -sums])  # one reduction then gives each sum's maximum and minimum
    communicator.all_reduce(extremes, "max", tag=tag)
    spreads = extremes[:3] + extremes[3:]
    return not (spreads > 1e-6 * extremes[0]).any()


class Replicas:
    """The ranks along "dp", as one model's weights use them.

    `overlaps` says whether collectives can run behind compute. In shared memory they are CPU work themselves.
    """

    def __init__(self, communicator: Communicator, *, overlaps: bool) -> None:
        self.communicator = communicator
        self.overlaps = overlaps
        self._trusted = False
        # The last two slabs that were gathered, since one would not tell forward from backward.
        self._history: tuple[Hashable, Hashable] = (None, None)
        self._successors: dict[tuple[Hashable, Hashable], tuple[Hashable, Callable[[], AllGather]]] = {}
        self._prefetched: dict[Hashable, AllGather] = {}  # one at most

    def gather(self, key: Hashable, start: Callable[[], AllGather]) -> torch.Tensor:
        """The whole slab that `start` gathers. The one that followed it last time is prefetched.

        That guess depends only on the order so far, which the ranks share, so they all make the same one.
        """
        prefetched = self._prefetched.get(key)
        self.drop_prefetched()
        all_gather = prefetched or start()
        all_gather.work.wait()
        if self.overlaps:
            self._successors[self._history] = (key, start)
            self._history = (self._history[1], key)
            if self._history in self._successors:
                next_key, start_next = self._successors[self._history]
                self._prefetched[next_key] = start_next()
        return all_gather.output

    def drop_prefetched(self) -> None:
        """Wait for the prefetched slab and forget it. To be called before weights change."""
        if self._prefetched:
            _, all_gather = self._prefetched.popitem()
            all_gather.work.wait()

    def forget_order(self) -> None:
        """Start guessing afresh, after a pass in which the ranks got unequally far."""
        self._history = (None, None)
        self._successors.clear()
        with contextlib.suppress(RankError):
            self.drop_prefetched()

    @contextlib.contextmanager
    def trusting(self) -> Iterator[None]:
        """Turns `check_write` off, for writes that are known to be the same on every rank."""
        before = self._trusted
        self._trusted = True
        try:
            yield
        finally:
            self._trusted = before

    def check_write(self, name: str, written: torch.Tensor) -> None:
        """Raise on every rank unless all have written the same values, since they hold one tensor between them."""
        if not self._trusted and not same_on_all_ranks(self.communicator, [written], f"writing to {name}"):
            raise RankError(
                f"The ranks wrote different values to {name}, which they share. Make the same edit on every rank "
                "(seed a random one alike), or make it before og.prepare(), which keeps rank 0's weights."
            )

    def exchange(self, slabs: Iterable[list[torch.Tensor]], tag: str) -> None:
        """All-gather, in buckets, slabs of which each rank has filled its own part. Each is a list of the parts."""
        bucket: list[list[torch.Tensor]] = []
        nbytes = 0
        for parts in slabs:
            bucket.append(parts)
            nbytes += sum(part.nbytes for part in parts)
            if nbytes >= BUCKET_BYTES:
                self.communicator.all_gather(list(zip(*bucket, strict=True)), tag=tag)
                bucket = []
                nbytes = 0
        if bucket:
            self.communicator.all_gather(list(zip(*bucket, strict=True)), tag=tag)
