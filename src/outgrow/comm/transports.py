"""The transports that carry bytes between ranks, and the choice of one for each pair.

Shared memory, in `shared.py`, serves the ranks of one host. `TorchTransport` serves the rest through gloo, and
`NcclTransport` GPUs. Each rank publishes where it is in the job's key-value store, and a pair settles its transport
when it first needs one. Nothing involves the whole world, so any group can form while other ranks do something else.
"""

from __future__ import annotations

import json
import os
import struct
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from outgrow import _torch, devices, system
from outgrow._torch import Store
from outgrow.comm.failure import CALL_BYTES, RankError, first_failure, readable, too_late
from outgrow.comm.shared import SharedMemory
from outgrow.comm.streams import ByteStream, Tensors, copy_bytes, count_bytes, streams_of
from outgrow.comm.thread import CommThread

CPU = torch.device("cpu")
MakeGroup = Callable[[tuple[int, ...], str | None], dist.ProcessGroup]
# A payload up to this size travels with the handshake, which saves a round trip. That needs gloo to accept a message
# that is shorter than the buffer for it, as only its transport for Linux does.
HANDSHAKE_BYTES = 128 << 10 if system.LINUX else 0
_HEADER = struct.Struct(f"<{CALL_BYTES}sqq")
# The default group is shared with the program, whose own sends and receives carry other tags.
_TAG = 0x6F67


class Handshake(NamedTuple):
    """What a peer sends first in a collective: which call it is in, and how many bytes it sends and expects."""

    call: bytes
    sends: int
    expects: int
    payload: Tensor  # meaningful only if it fits in the handshake


def fits_in_handshake(nbytes: int) -> bool:
    return nbytes <= HANDSHAKE_BYTES


class TorchTransport:
    """Moves streams of bytes between this rank and others of one process group."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group: Any = group
        self._index = {rank: index for index, rank in enumerate(dist.get_process_group_ranks(group))}
        self.device = device

    def handshake(
        self, call: bytes, plans: Mapping[int, tuple[Tensors, int]], carry: bool, timeout: float
    ) -> dict[int, Handshake]:
        """Exchange handshakes. `plans` holds what goes to each peer and how many bytes it should send back."""
        said = {}
        for peer, (tensors, expected) in plans.items():
            nbytes = count_bytes(tensors)
            header = torch.frombuffer(bytearray(_HEADER.pack(call, nbytes, expected)), dtype=torch.uint8)
            payload = ByteStream(tensors, self.device).window(0, nbytes) if carry and fits_in_handshake(nbytes) else []
            said[peer] = torch.cat([header, *payload])
        # gloo accepts a message that is shorter than the buffer for it.
        heard = {peer: said[peer].new_empty(_HEADER.size + HANDSHAKE_BYTES) for peer in plans}
        self._post(call, said, heard, timeout)
        handshakes = {}
        for peer, message in heard.items():
            text, sends, expects = _HEADER.unpack_from(message.numpy().data)
            handshakes[peer] = Handshake(text.rstrip(b"\0"), sends, expects, message[_HEADER.size :][:sends])
        return handshakes

    def swap(
        self,
        call: bytes,
        peers: Sequence[int],
        sends: Sequence[Tensors],
        receives: Sequence[Tensors],
        message_bytes: int,
        timeout: float,
    ) -> None:
        """Both ends of a pair cut their streams into messages of `message_bytes`, packing small tensors together."""
        streams = streams_of(sends, self.device)
        incoming = {peer: ByteStream(tensors, self.device) for peer, tensors in zip(peers, receives, strict=True)}
        longest = max((stream.nbytes for stream in (*streams.values(), *incoming.values())), default=0)
        for start in range(0, longest, message_bytes):
            packed = {
                key: views[0] if len(views) == 1 else torch.cat(views)
                for key, stream in streams.items()
                if (views := stream.window(start, message_bytes))
            }
            windows = {peer: views for peer, s in incoming.items() if (views := s.window(start, message_bytes))}
            landing = {
                peer: views[0] if len(views) == 1 else views[0].new_empty(sum(map(len, views)))
                for peer, views in windows.items()
            }
            leaving = {peer: packed[id(t)] for peer, t in zip(peers, sends, strict=True) if id(t) in packed}
            self._post(call, leaving, landing, timeout)
            for peer, views in windows.items():
                if len(views) > 1:
                    copy_bytes(views, landing[peer].split([len(view) for view in views]))
        for stream in incoming.values():
            stream.write_back()

    def _post(self, call: bytes, sends: dict[int, Tensor], receives: dict[int, Tensor], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        works = []
        peer = -1
        try:
            for peer, tensor in sends.items():
                works.append((peer, self._group.send([tensor], self._index[peer], _TAG)))
            for peer, tensor in receives.items():
                works.append((peer, self._group.recv([tensor], self._index[peer], _TAG)))
            for peer, work in works:  # noqa: B007 - the handler names the peer
                work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0) + 0.01))
        except RuntimeError as error:
            if time.monotonic() >= deadline:
                raise too_late([peer], readable(call), timeout) from None
            raise RankError(
                f"rank {peer} died or left the job: its connection closed during {readable(call)}. "
                "Its own output says why.",
                peer,
            ) from error


class NcclTransport(TorchTransport):
    """Between GPUs. Its calls queue kernels on the current stream, and every rank of the group must make them.

    NCCL's collectives take one tensor with a row of equal length for each rank. So buckets pass through such a tensor,
    `message_bytes` of each at a time, and a shorter bucket leaves the end of its row unused.
    """

    def all_gather(self, mine: Tensors, pieces: Sequence[Tensors], message_bytes: int) -> None:
        own = ByteStream(mine, self.device)
        streams = [ByteStream(tensors, self.device) for tensors in pieces]
        for start, rows in self._stages(streams, message_bytes):
            own_row = rows[self._group.rank()]
            if views := own.window(start, message_bytes):
                _torch.foreach_copy_(_cut_like(own_row, views), views)
            _torch.all_gather_single(rows.view(-1), own_row, group=self._group)
            views, in_rows = _beside_rows(streams, start, rows)
            _torch.foreach_copy_(views, in_rows)
        for stream in streams:
            stream.write_back()

    def reduce_scatter(
        self, terms: Sequence[Tensors], out: Tensors, dtype: torch.dtype, accumulate: bool, message_bytes: int
    ) -> None:
        """Sums in `dtype`, which is also that of `out`."""
        streams = [ByteStream(tensors, self.device) for tensors in terms]
        result = ByteStream(out, self.device)
        for start, rows in self._stages(streams, message_bytes):
            views, in_rows = _beside_rows(streams, start, rows)
            _torch.foreach_copy_(in_rows, views)
            total = rows[self._group.rank()].view(dtype)
            _torch.reduce_scatter_single(total, rows.view(-1).view(dtype), group=self._group)
            if views := [view.view(dtype) for view in result.window(start, message_bytes)]:
                (_torch.foreach_add_ if accumulate else _torch.foreach_copy_)(views, _cut_like(total, views))
        result.write_back()

    def _stages(self, streams: Sequence[ByteStream], message_bytes: int) -> Iterator[tuple[int, Tensor]]:
        """For each round, where in the streams it starts, and memory for a row of each."""
        longest = max(stream.nbytes for stream in streams)
        memory = torch.empty(len(streams) * min(longest, message_bytes), dtype=torch.uint8, device=self.device)
        for start in range(0, longest, message_bytes):
            length = min(longest - start, message_bytes)
            yield start, memory[: len(streams) * length].view(len(streams), length)

    def _post(self, call: bytes, sends: dict[int, Tensor], receives: dict[int, Tensor], timeout: float) -> None:
        # In one batch, or a send would wait for a receive that is queued behind it.
        ops = [dist.P2POp(dist.irecv, tensor, peer, self._group) for peer, tensor in receives.items()]
        ops += [dist.P2POp(dist.isend, tensor, peer, self._group) for peer, tensor in sends.items()]
        for work in dist.batch_isend_irecv(ops):
            work.wait()


def _cut_like(row: Tensor, views: Tensors) -> list[Tensor]:
    """The start of `row`, in parts of the lengths of `views`."""
    lengths = [len(view) for view in views]
    return list(row[: sum(lengths)].split(lengths))


def _beside_rows(streams: Sequence[ByteStream], start: int, rows: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Views of each stream from `start` on, and the places in that stream's row that go with them."""
    views: list[Tensor] = []
    in_rows: list[Tensor] = []
    for stream, row in zip(streams, rows, strict=True):
        if window := stream.window(start, len(row)):
            views += window
            in_rows += _cut_like(row, window)
    return views, in_rows


class Transports:
    """This rank's transports. `failure` is set once they are of no more use."""

    def __init__(
        self, rank: int, size: int, device: torch.device, store: Store | None, group: MakeGroup, timeout: float
    ) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        self.timeout = timeout
        self.pid = os.getpid()
        self.thread = CommThread()
        self.failure: RankError | None = None
        self.shared: SharedMemory | None = None
        self._store = store
        self._group = group
        self._addresses: dict[int, dict[str, Any]] = {}
        self._near: dict[int, bool] = {}
        if store is not None:
            self.shared = SharedMemory.create(rank, size)
            self._addresses[rank] = {
                "host": system.host_identity(),
                "segment": self.shared.address if self.shared else None,
                "gpu": devices.interface_for(device).uuid(),
            }
            store.set(f"address/{rank}", json.dumps(self._addresses[rank]))

    def meet(self, ranks: Sequence[int]) -> tuple[int, ...]:
        """The other ranks among `ranks` that share memory with this one."""
        strangers = [peer for peer in ranks if peer != self.rank and peer not in self._near]
        offered = {}
        for peer in strangers:
            theirs = self._address(peer)
            if self.shared and theirs["segment"] and self.is_local(peer):
                offered[peer] = self.shared.attach(peer, theirs["segment"])
                self._publish(f"pair/{self.rank}/{peer}", offered[peer])
        for peer in strangers:
            self._near[peer] = offered.get(peer, False) and self._wait_for(f"pair/{peer}/{self.rank}", peer)
        return tuple(peer for peer in ranks if self._near.get(peer))

    def meet_all(self) -> None:
        """Settle every pair now. Rank 0 may serve the store, so it stays until the others are done with it."""
        self.meet(range(self.size))
        if self.rank != 0:
            self._publish(f"met/{self.rank}", True)
            return
        for peer in range(1, self.size):
            self._wait_for(f"met/{peer}", peer)

    def is_local(self, peer: int) -> bool:
        return peer == self.rank or self._address(peer)["host"] == self._address(self.rank)["host"]

    def gloo(self, ranks: tuple[int, ...]) -> TorchTransport:
        if "gloo" in dist.get_backend_config():  # the default group serves every pair
            return TorchTransport(self._group(tuple(range(self.size)), None), CPU)
        return TorchTransport(self._group(ranks, "gloo"), CPU)

    def can_use_nccl(self, ranks: Sequence[int]) -> bool:
        """NCCL needs a GPU of its own under every rank."""
        gpus = {self._address(peer)["gpu"] for peer in ranks}
        return None not in gpus and len(gpus) == len(ranks) and dist.is_nccl_available()

    def nccl(self, ranks: tuple[int, ...]) -> NcclTransport:
        group = self._group(ranks, "nccl")
        # The first operation sets NCCL up and needs every member, which a pairwise one would not bring.
        dist.all_reduce(torch.zeros(1, device=self.device), group=group)
        return NcclTransport(group, self.device)

    def fail(self, error: RankError) -> RankError:
        """Give up on collectives for good, let the others know, and return the job's first cause of failure."""
        if self.failure is None:
            self.failure = error if self._store is None else first_failure(self._store, error)
            if self.shared:
                self.shared.depart(self.failure)
        return RankError(str(self.failure), self.failure.rank)

    def abort(self, error: BaseException) -> None:
        self.fail(RankError(f"rank {self.rank} raised {type(error).__name__}: {error}", self.rank))

    def close(self, error: BaseException | None) -> bool:
        """Leave the job. Returns whether no collective has failed or is still running."""
        if error is not None:
            self.abort(error)
        elif self.shared and self.failure is None:
            self.shared.depart(None)
        self.thread.close()
        return self.failure is None and self.thread.idle

    def _address(self, peer: int) -> dict[str, Any]:
        if peer not in self._addresses:
            self._addresses[peer] = self._wait_for(f"address/{peer}", peer)
        return self._addresses[peer]

    def _publish(self, key: str, value: object) -> None:
        assert self._store is not None
        with suppress(RuntimeError):  # the read that follows reports a lost store
            self._store.set(key, json.dumps(value))

    def _wait_for(self, key: str, peer: int) -> Any:
        """The value that `peer` publishes. It polls: a blocking read sees neither Ctrl-C nor the peer's death."""
        assert self._store is not None
        deadline = time.monotonic() + self.timeout
        pause = 0.0005
        try:
            while True:
                lost = self.shared is not None and self.shared.has_lost(peer)
                if self._store.check([key]):
                    return json.loads(self._store.get(key))
                if lost or self._store.check(["failure"]):
                    raise self.fail(RankError(f"rank {peer} died or left the job before its first collective.", peer))
                if time.monotonic() > deadline:
                    raise self.fail(too_late([peer], "its first collective", self.timeout))
                pause = min(pause * 2, 0.05)
                time.sleep(pause)
        except dist.DistError as error:
            raise self.fail(RankError("rank 0 or the launcher died or left: its store does not answer.", 0)) from error
