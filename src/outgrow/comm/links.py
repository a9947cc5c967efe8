"""This rank's connections to the others: who is reached through shared memory, and who over the network."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from outgrow import system
from outgrow.comm.failure import RankError, first_failure, too_late
from outgrow.comm.lane import Lane
from outgrow.comm.shared import SharedMemory
from outgrow.comm.wire import Wire

CPU = torch.device("cpu")
MakeGroup = Callable[[tuple[int, ...], str | None], dist.ProcessGroup]


class Links:
    """Each rank leaves a card in the store, and each pair settles its transport when it first needs one.

    Nothing here involves the whole world, so any group can form while the other ranks do something else.
    """

    def __init__(
        self, rank: int, size: int, device: torch.device, store: Store | None, group: MakeGroup, timeout: float
    ) -> None:
        self.rank, self.size, self.timeout, self.pid = rank, size, timeout, os.getpid()
        self.lane = Lane()
        self.failure: RankError | None = None
        self.shared: SharedMemory | None = None
        self.device, self._store, self._group = device, store, group
        self._cards: dict[int, dict[str, Any]] = {}
        self._near: dict[int, bool] = {}
        if store is not None:
            self.shared = SharedMemory.create(rank, size)
            self._cards[rank] = {
                "host": system.host_identity(),
                "segment": self.shared.address if self.shared else None,
                "gpu": str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None,
            }
            store.set(f"card/{rank}", json.dumps(self._cards[rank]))

    def meet(self, ranks: Sequence[int]) -> tuple[int, ...]:
        """The other ranks among `ranks` that share memory with this one."""
        strangers = [peer for peer in ranks if peer != self.rank and peer not in self._near]
        offered = {}
        for peer in strangers:
            mine, theirs = self._cards[self.rank], self._card(peer)
            if self.shared and theirs["segment"] and theirs["host"] == mine["host"]:
                offered[peer] = self.shared.attach(peer, theirs["segment"])
                self._tell(f"pair/{self.rank}/{peer}", offered[peer])
        for peer in strangers:
            self._near[peer] = offered.get(peer, False) and self._hear(f"pair/{peer}/{self.rank}", peer)
        return tuple(peer for peer in ranks if self._near.get(peer))

    def meet_all(self) -> None:
        """Settle every pair now. Rank 0 may serve the store, so it stays until the others are done with it."""
        self.meet(range(self.size))
        if self.rank != 0:
            self._tell(f"met/{self.rank}", True)
            return
        for peer in range(1, self.size):
            self._hear(f"met/{peer}", peer)

    def host_of(self, rank: int) -> object:
        """A value that is equal for the ranks of one machine."""
        return None if self._store is None else self._card(rank)["host"]

    def count_local_ranks(self) -> int:
        return sum(self.host_of(peer) == self.host_of(self.rank) for peer in range(self.size))

    def gloo(self, ranks: tuple[int, ...]) -> Wire:
        everyone = "gloo" in dist.get_backend_config()
        return Wire(self._group(tuple(range(self.size)), None) if everyone else self._group(ranks, "gloo"), CPU)

    def can_use_nccl(self, ranks: Sequence[int]) -> bool:
        """NCCL needs a GPU of its own under every rank."""
        gpus = {self._card(peer)["gpu"] for peer in ranks}
        return None not in gpus and len(gpus) == len(ranks) and dist.is_nccl_available()

    def nccl(self, ranks: tuple[int, ...]) -> Wire:
        group = self._group(ranks, "nccl")
        # The first operation sets NCCL up and needs every member, which a pairwise one would not bring.
        dist.all_reduce(torch.zeros(1, device=self.device), group=group)
        return Wire(group, self.device, batched=True)

    def fail(self, error: RankError) -> RankError:
        """Give up on collectives for good, let the others know, and return the job's first cause of failure."""
        if self.failure is None:
            self.failure = error if self._store is None else first_failure(self._store, error)
            if self.shared:
                self.shared.depart(self.failure)
        return RankError(str(self.failure), self.failure.rank)

    def close(self, error: BaseException | None) -> bool:
        """Leave the job. Returns whether no collective has failed or is still running."""
        if error is not None:
            self.fail(RankError(f"rank {self.rank} raised {type(error).__name__}: {error}", self.rank))
        elif self.shared and self.failure is None:
            self.shared.depart(None)
        self.lane.close()
        return self.failure is None and self.lane.idle

    def _card(self, peer: int) -> dict[str, Any]:
        if peer not in self._cards:
            self._cards[peer] = self._hear(f"card/{peer}", peer)
        return self._cards[peer]

    def _tell(self, key: str, value: object) -> None:
        assert self._store is not None
        with suppress(RuntimeError):  # the read that follows reports a lost store
            self._store.set(key, json.dumps(value))

    def _hear(self, key: str, peer: int) -> Any:
        """Poll, because a blocking read of the store sees neither Ctrl-C nor the peer's death."""
        assert self._store is not None
        deadline, pause = time.monotonic() + self.timeout, 0.0005
        try:
            while True:
                lost = self.shared is not None and self.shared.has_lost(peer)
                if self._store.check([key]):
                    return json.loads(self._store.get(key))
                if lost or self._store.check(["failure"]):
                    raise self.fail(RankError(f"rank {peer} died or left the job before its first collective.", peer))
                if time.monotonic() > deadline:
                    raise self.fail(too_late([peer], "its first collective", self.timeout))
                time.sleep(pause := min(pause * 2, 0.05))
        except dist.DistError as error:
            raise self.fail(RankError("rank 0 or the launcher died or left: its store does not answer.", 0)) from error
