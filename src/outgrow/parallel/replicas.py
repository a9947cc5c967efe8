"""The data-parallel ranks, and how a weight travels between them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass

import torch

from outgrow.comm import Communicator, Pending, RankError
from outgrow.memory import MIB

BUCKET_BYTES = 8 * MIB


@dataclass(frozen=True)
class Gathering:
    """A slab on its way. `sent` keeps this rank's part in memory until then."""

    flat: torch.Tensor
    sent: torch.Tensor
    pending: Pending


def alike(communicator: Communicator, tensors: Iterable[torch.Tensor], tag: str) -> bool:
    """Whether all ranks hold the same values, as far as three sums can tell. Machines may round differently."""
    if communicator.size == 1:
        return True
    marks = torch.zeros(3, dtype=torch.float64, device="cpu")
    for tensor in tensors:
        values = tensor.detach().to_dense().flatten()
        values = values.abs() if values.is_complex() else values
        values = values.to(torch.promote_types(values.dtype, torch.float32)).nan_to_num(0, 0, 0)
        marks += torch.stack([values.abs().sum(), values.clamp(min=0).sum(), values[::3].abs().sum()]).cpu()
    extremes = torch.cat([marks, -marks])
    communicator.all_reduce(extremes, "max", tag=tag)
    return not ((extremes[:3] + extremes[3:]) > 1e-6 * extremes[0]).any()


class Replicas:
    """`overlaps` says whether collectives can run behind compute. On shared memory they are the compute."""

    def __init__(self, communicator: Communicator) -> None:
        self.communicator, self.overlaps = communicator, False
        self._trusted = False
        self._history: tuple[Hashable, Hashable] = (None, None)
        self._successors: dict[tuple[Hashable, Hashable], tuple[Hashable, Callable[[], Gathering]]] = {}
        self._ahead: tuple[Hashable, Gathering] | None = None

    def gather(self, key: Hashable, start: Callable[[], Gathering]) -> torch.Tensor:
        """The slab of a weight, while the one that followed it last time sets out.

        The guess depends only on the order so far, which the ranks share, so they all make the same one.
        """
        ahead, self._ahead = self._ahead, None
        if ahead is not None:
            ahead[1].pending.wait()
        gathering = ahead[1] if ahead is not None and ahead[0] == key else start()
        gathering.pending.wait()
        if self.overlaps:
            # The last two slabs, not one, tell forward from backward.
            self._successors[self._history] = key, start
            self._history = self._history[1], key
            if following := self._successors.get(self._history):
                self._ahead = following[0], following[1]()
        return gathering.flat

    def drop_prefetched(self) -> None:
        """To be called before weights change."""
        ahead, self._ahead = self._ahead, None
        if ahead is not None:
            ahead[1].pending.wait()

    @contextlib.contextmanager
    def trusting(self) -> Iterator[None]:
        """For writes that are known to be the same on every rank."""
        before, self._trusted = self._trusted, True
        try:
            yield
        finally:
            self._trusted = before

    def check_alike(self, name: str, written: torch.Tensor) -> None:
        """Raises on every rank unless all have written the same values, since they hold one tensor between them."""
        if not self._trusted and not alike(self.communicator, [written], f"writing to {name}"):
            raise RankError(
                f"The ranks wrote different values to {name}, which they share. Make the same edit on every rank "
                "(seed a random one alike), or make it before og.prepare(), which keeps rank 0's weights."
            )

    def exchange(self, slabs: Iterable[list[torch.Tensor]], tag: str) -> None:
        """Completes slabs of which each rank has filled its own part. Each is a list of the parts."""
        bucket: list[list[torch.Tensor]] = []
        nbytes = 0
        for parts in slabs:
            bucket.append(parts)
            nbytes += sum(part.nbytes for part in parts)
            if nbytes >= BUCKET_BYTES:
                self.communicator.all_gather(list(zip(*bucket, strict=True)), tag=tag)
                bucket, nbytes = [], 0
        if bucket:
            self.communicator.all_gather(list(zip(*bucket, strict=True)), tag=tag)
