"""The transport between the ranks of one host, through a small segment of shared memory that each of them owns.

The native core moves the bytes, and counts for each pair how many slots a rank has *posted*. It returns to Python
only when a peer keeps it waiting, and the code here then looks for the reason: a rank that is gone, ranks that wait
for each other in a circle, or the timeout.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from outgrow import system
from outgrow.comm.failure import Diverged, RankError, readable, too_late, wrong_size
from outgrow.comm.streams import Op, Tensors
from outgrow.kernels.comm import REDUCIBLE, Endpoint, Job, Status
from outgrow.kernels.library import library

# Two slots a rank. They stay in the cache between the write and the read, and larger ones measure no faster.
SLOT_BYTES = 256 << 10
_SPIN_NS = 1_000_000
_CROWDED_SPIN_NS = 2_000
_GOODBYE = b"left"


class SharedMemory:
    """This rank's segment and those of the peers that it has attached."""

    def __init__(self, rank: int, world_size: int, folder: Path) -> None:
        self._rank = rank
        self._endpoint = Endpoint(rank, world_size, SLOT_BYTES)
        own = system.Segment.create(folder, self._endpoint.segment_bytes)
        self._segments = {rank: own}
        self._departed = False
        self._endpoint.attach(rank, own.pages, 0)
        self.address = own.address

    @classmethod
    def create(cls, rank: int, world_size: int) -> SharedMemory | None:
        """None where there is no native core, or no room in a shared-memory mount."""
        folder = os.environ.get("OUTGROW_SHM", "/dev/shm")
        if folder == "off" or library() is None:
            return None
        try:
            return cls(rank, world_size, Path(folder))
        except OSError:
            return None

    def attach(self, peer: int, address: Sequence[int]) -> bool:
        try:
            segment = system.Segment.open(address, self._endpoint.segment_bytes)
        except OSError:
            return False
        self._segments[peer] = segment
        crowded = len(self._segments) > system.usable_cores()
        self._endpoint.attach(peer, segment.pages, _CROWDED_SPIN_NS if crowded else _SPIN_NS)
        return True

    def has_lost(self, peer: int) -> bool:
        return peer in self._segments and not self._segments[peer].owner_lives()

    def can_reduce(self, dtype: torch.dtype) -> bool:
        return dtype in REDUCIBLE

    def swap(
        self, call: bytes, peers: Sequence[int], sends: Sequence[Tensors], receives: Sequence[Tensors], timeout: float
    ) -> None:
        job = Job(len(peers))
        for peer, send, receive in zip(peers, sends, receives, strict=True):
            job.add_member(peer, send, receive)
        self._run(job, call, peers, timeout)

    def reduce(
        self,
        call: bytes,
        ranks: Sequence[int],
        terms: Sequence[Tensors],
        out: Tensors,
        op: Op,
        dtype: torch.dtype,
        accumulate: bool,
        timeout: float,
    ) -> None:
        job = Job(len(ranks), self._endpoint.reduction(op, dtype, out[0].dtype if out else dtype, accumulate))
        for rank, term in zip(ranks, terms, strict=True):
            job.add_member(rank, term, out if rank == self._rank else ())
        self._run(job, call, ranks, timeout)

    def depart(self, cause: RankError | None) -> None:
        """Leave word for the ranks that wait for this one, now or later."""
        if not self._departed:
            self._departed = True
            self._endpoint.write_note(_GOODBYE if cause is None else cause.encode().encode())

    def _run(self, job: Job, call: bytes, members: Sequence[int], timeout: float) -> None:
        status = self._endpoint.start(job, call)
        if status == Status.WAITING:
            status = self._keep_waiting(call, [rank for rank in members if rank != self._rank], timeout)
        if status == Status.DIVERGED:
            raise Diverged({self._rank: call} | {rank: self._endpoint.heard(i) for i, rank in enumerate(members)})
        if status == Status.WRONG_SIZE:
            raise wrong_size(self._rank, self._endpoint.culprit(), call)
        job.write_back()

    def _keep_waiting(self, call: bytes, peers: Sequence[int], timeout: float) -> int:
        status = int(Status.WAITING)
        last_posted = -1
        last_circle = None
        deadline = 0.0
        while status == Status.WAITING:
            posted = sum(self._endpoint.posted(self._rank, peer) for peer in peers)
            if posted != last_posted:
                last_posted = posted
                deadline = time.monotonic() + timeout
            # Who is gone is read first: a rank that leaves has by then posted all that it ever will.
            gone = {peer: loss for peer in {*peers, self._endpoint.culprit()} if (loss := self._loss(peer, call))}
            if (status := self._endpoint.resume()) != Status.WAITING:
                break
            late = [peer for peer in peers if self._awaits(self._rank, peer)] or [self._endpoint.culprit()]
            if lost := [gone[peer] for peer in late if peer in gone]:
                raise lost[0]
            # Counters are read one by one, so a circle counts only once it has stood still.
            circle = self._find_circle()
            if circle and circle == last_circle:
                raise Diverged({rank: self._endpoint.latest_call(rank) for rank, _ in circle})
            last_circle = circle
            if time.monotonic() > deadline:
                raise too_late(late, readable(call), timeout)
        return status

    def _loss(self, peer: int, call: bytes) -> RankError | None:
        alive = self._segments[peer].owner_lives()
        note = self._endpoint.read_note(peer)
        if note == _GOODBYE:
            return RankError(f"rank {peer} left the job without joining {readable(call)}.", peer)
        if note:
            return RankError.decode(note.decode(errors="replace"))
        return None if alive else RankError(f"rank {peer} died before the end of {readable(call)}.", peer)

    def _awaits(self, rank: int, peer: int) -> bool:
        return self._endpoint.posted(rank, peer) > self._endpoint.posted(peer, rank)

    def _find_circle(self) -> list[tuple[int, int]] | None:
        """Ranks that wait for each other in different groups, this one among them, each with its count of rounds."""
        paths = [[self._rank]]
        seen = {self._rank}
        for path in paths:
            for peer in self._segments:
                if self._awaits(path[-1], peer):
                    if peer == self._rank:
                        return [(a, self._endpoint.posted(a, b)) for a, b in zip(path, [*path[1:], peer], strict=True)]
                    if peer not in seen:
                        seen.add(peer)
                        paths.append([*path, peer])
        return None
