"""How the bytes of one group's collectives travel.

Every collective is one of two things: streams of bytes swapped between pairs (`move`), or such streams reduced in the
order of the ranks (`reduce`). So the results have the same bits by any transport. Both begin by comparing the ranks'
descriptions of the *call*. A peer is *near* if it shares memory with this rank, and else *far*.

Between GPUs, gathers and sums of *regular* pieces, which are about equal, are NCCL's own collectives instead. Those
follow the machine's links, and add in an order of their own.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import torch

from outgrow.comm.failure import Diverged, wrong_size
from outgrow.comm.streams import ByteStream, Op, Tensors, combine, copy_bytes, count_bytes, streams_of
from outgrow.comm.transports import CPU, NcclTransport, TorchTransport, Transports, fits_in_handshake

# Outside shared memory, one round takes at most this much from all ranks together, which bounds the temporaries.
STAGE_BYTES = 8 << 20
GPU_STAGE_BYTES = 64 << 20
_MOST_PADDING = 1 / 4  # of the payload, to make pieces equal
# NCCL would round a sum of 16-bit values at each rank. Sent in pairs they take as few bytes, and are added in fp32.
_SUMMED_BY_NCCL = (torch.float32, torch.float64)


class Route:
    """Shared memory to the near ranks and gloo to the far ones, or NCCL to all. Lists hold an entry for each rank."""

    def __init__(self, transports: Transports, ranks: tuple[int, ...]) -> None:
        self._transports = transports
        self._ranks = ranks
        self._index = ranks.index(transports.rank)
        near = transports.meet(ranks)
        self._near = [i for i, rank in enumerate(ranks) if rank in near]
        self._far = [i for i, rank in enumerate(ranks) if rank not in near and i != self._index]
        self._near_ranks = [ranks[i] for i in self._near]
        self.local = not self._far

    @property
    def transports(self) -> tuple[str, ...]:
        return tuple(name for name, peers in (("shared memory", self._near), ("gloo", self._far)) if peers)

    def uses_nccl(self, device: torch.device) -> bool:
        return device.type != "cpu" and self._has_nccl

    @cached_property
    def _has_nccl(self) -> bool:
        return len(self._ranks) > 1 and self._transports.can_use_nccl(self._ranks)

    @cached_property
    def _gloo(self) -> TorchTransport:
        return self._transports.gloo(self._ranks)

    @cached_property
    def _nccl(self) -> NcclTransport:
        return self._transports.nccl(self._ranks)

    def move(self, call: bytes, sends: Sequence[Tensors], receives: Sequence[Tensors], nccl: bool) -> None:
        if nccl or self._far:
            sends, receives = self._agree(call, list(sends), list(receives), nccl)
        self._swap(call, sends, receives, nccl)

    def gather(self, call: bytes, mine: Tensors, pieces: Sequence[Tensors], nccl: bool) -> None:
        sends = [mine] * len(pieces)
        if nccl and _are_regular(pieces):
            self._agree(call, sends, list(pieces), nccl)
            self._nccl.all_gather(mine, pieces, self._message_bytes(nccl))
        else:
            self.move(call, sends, pieces, nccl)

    def reduce(
        self, call: bytes, terms: Sequence[Tensors], out: Tensors, op: Op, dtype: torch.dtype, add: bool, nccl: bool
    ) -> None:
        shared = self._transports.shared
        if shared and self._near and self.local and not nccl and shared.can_reduce(dtype):
            shared.reduce(call, self._ranks, terms, out, op, dtype, add, self._transports.timeout)
            return
        if nccl and op == "sum" and dtype in _SUMMED_BY_NCCL and _are_regular(terms):
            self._agree(call, list(terms), [out] * len(terms), nccl)
            self._nccl.reduce_scatter(terms, out, dtype, add, self._message_bytes(nccl))
            return
        sizes = [*map(count_bytes, terms)]
        device = out[0].device if out and len(sizes) == 1 else CPU
        if nccl:
            # Not `self._nccl.device`: setting NCCL up waits for every rank, so it comes after the calls are compared.
            device = self._transports.device
        streams = streams_of(terms, device)
        result = ByteStream(out, device)
        out_dtype = out[0].dtype if out else dtype
        size, out_size = dtype.itemsize, out_dtype.itemsize
        numel = sizes[self._index] // size
        step = self._message_bytes(nccl) // size
        stage = torch.empty(len(sizes), min(step, numel), dtype=dtype, device=device)
        for start in range(0, max(*sizes, size) // size, step):
            rows = list(stage[:, : max(numel - start, 0)].unbind())
            windows = {key: stream.window(start * size, step * size) for key, stream in streams.items()}
            sends = [windows[id(tensors)] for tensors in terms]
            receives = [[row] for row in rows]
            if len(own := sends[self._index]) == 1:  # it can be read where it lies
                rows[self._index] = own[0].view(dtype)
                receives[self._index] = own
            transfer = self._swap if start else self.move  # the calls are compared once
            transfer(call, sends, receives, nccl)
            if views := [view.view(out_dtype) for view in result.window(start * out_size, step * out_size)]:
                lengths = [len(view) for view in views]
                for view, *parts in zip(views, *(row.split(lengths) for row in rows), strict=True):
                    combine(parts, op, view, add)
        result.write_back()

    def _message_bytes(self, nccl: bool) -> int:
        return max((GPU_STAGE_BYTES if nccl else STAGE_BYTES) // len(self._ranks) // 64, 1) * 64

    def _agree(
        self, call: bytes, sends: list[Tensors], receives: list[Tensors], nccl: bool
    ) -> tuple[list[Tensors], list[Tensors]]:
        """Compare calls with every rank before any result is written, and return what is still to be moved."""
        transports = self._transports
        calls = {transports.rank: call}
        if transports.shared and self._near:
            nothing: list[Tensors] = [()] * len(self._near)
            try:
                transports.shared.swap(call, self._near_ranks, nothing, nothing, transports.timeout)
                calls.update(dict.fromkeys(self._near_ranks, call))
            except Diverged as diverged:
                calls.update(diverged.calls)
                if not diverged.in_step or self.local:
                    raise
        # NCCL would hang on sizes that differ, so they are checked with the near ranks too.
        checked = self._far + self._near if nccl and len(set(calls.values())) == 1 else self._far
        plans = {self._ranks[i]: (sends[i], count_bytes(receives[i])) for i in checked}
        heard = self._gloo.handshake(call, plans, not nccl, transports.timeout) if plans else {}
        calls.update({peer: handshake.call for peer, handshake in heard.items()})
        if any(theirs != call for theirs in calls.values()):
            raise Diverged(calls)
        for i, (peer, handshake) in zip(checked, heard.items(), strict=True):
            if (handshake.expects, handshake.sends) != (count_bytes(sends[i]), count_bytes(receives[i])):
                raise wrong_size(transports.rank, peer, call)
            if not nccl and fits_in_handshake(handshake.expects):
                sends[i] = ()
            if not nccl and fits_in_handshake(handshake.sends):
                copy_bytes(receives[i], [handshake.payload])
                receives[i] = ()
        return sends, receives

    def _swap(self, call: bytes, sends: Sequence[Tensors], receives: Sequence[Tensors], nccl: bool) -> None:
        transports = self._transports
        if transports.shared and self._near and not nccl:
            transports.shared.swap(call, *self._select(self._near, sends, receives), transports.timeout)
        if far := self._far + self._near if nccl else self._far:
            transport = self._nccl if nccl else self._gloo
            transport.swap(call, *self._select(far, sends, receives), self._message_bytes(nccl), transports.timeout)
        if sends[self._index] is not receives[self._index]:
            copy_bytes(receives[self._index], sends[self._index])

    def _select(
        self, positions: list[int], sends: Sequence[Tensors], receives: Sequence[Tensors]
    ) -> tuple[list[int], list[Tensors], list[Tensors]]:
        return [self._ranks[i] for i in positions], [sends[i] for i in positions], [receives[i] for i in positions]


def _are_regular(buckets: Sequence[Tensors]) -> bool:
    """The sizes are part of the call, so all ranks that agree on that answer alike."""
    sizes = [*map(count_bytes, buckets)]
    return 0 < max(sizes) * len(sizes) <= (1 + _MOST_PADDING) * sum(sizes)
