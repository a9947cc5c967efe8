"""Pairwise transfers over `torch.distributed`: gloo for host memory, NCCL for GPUs."""

from __future__ import annotations

import struct
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from outgrow.comm.failure import CALL_BYTES, RankError, readable, too_late
from outgrow.comm.streams import Stream, Tensors, copy_bytes, count_bytes

# A payload up to this size travels with the greeting, which saves a round trip.
GREETING_BYTES = 128 << 10
_HEADER = struct.Struct(f"<{CALL_BYTES}sqq")
# The default group is shared with the program, whose own sends and receives carry other tags.
_TAG = 0x6F67


class Greeting(NamedTuple):
    """What a peer says first in a collective."""

    call: bytes
    sends: int
    expects: int
    payload: Tensor  # meaningful only if it rode along


def rides_along(nbytes: int) -> bool:
    return nbytes <= GREETING_BYTES


class Wire:
    """Moves streams of bytes between this rank and others of one process group.

    NCCL needs each round's transfers `batched`, or a send would wait for a receive that is queued behind it.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device, *, batched: bool = False) -> None:
        self._batched = batched
        self._group: Any = group
        self._index = {rank: index for index, rank in enumerate(dist.get_process_group_ranks(group))}
        self.device = device

    def greet(
        self, call: bytes, plans: Mapping[int, tuple[Tensors, int]], carry: bool, timeout: float
    ) -> dict[int, Greeting]:
        """Exchange greetings. `plans` holds what goes to each peer and how many bytes it should send back."""
        said = {}
        for peer, (tensors, expected) in plans.items():
            nbytes = count_bytes(tensors)
            header = torch.frombuffer(bytearray(_HEADER.pack(call, nbytes, expected)), dtype=torch.uint8)
            payload = Stream(tensors, self.device).window(0, nbytes) if carry and rides_along(nbytes) else []
            said[peer] = torch.cat([header, *payload])
        # gloo accepts a message that is shorter than the buffer for it.
        heard = {peer: said[peer].new_empty(_HEADER.size + GREETING_BYTES) for peer in plans}
        self._post(call, said, heard, timeout)
        greetings = {}
        for peer, message in heard.items():
            text, sends, expects = _HEADER.unpack_from(message.numpy().data)
            greetings[peer] = Greeting(text.rstrip(b"\0"), sends, expects, message[_HEADER.size :][:sends])
        return greetings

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
        streams = {id(tensors): Stream(tensors, self.device) for tensors in {id(t): t for t in sends}.values()}
        incoming = {peer: Stream(tensors, self.device) for peer, tensors in zip(peers, receives, strict=True)}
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
        if self._batched:
            ops = [dist.P2POp(dist.irecv, tensor, peer, self._group) for peer, tensor in receives.items()]
            ops += [dist.P2POp(dist.isend, tensor, peer, self._group) for peer, tensor in sends.items()]
            for work in dist.batch_isend_irecv(ops):
                work.wait()
            return
        deadline, works, peer = time.monotonic() + timeout, [], -1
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
