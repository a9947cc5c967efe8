"""How the bytes of one group's collectives travel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import torch

from outgrow.comm.failure import Diverged, wrong_size
from outgrow.comm.links import CPU, Links
from outgrow.comm.streams import Op, Stream, Tensors, combine, copy_bytes, count_bytes
from outgrow.comm.wire import Wire, rides_along

# Outside shared memory, one round takes at most this much from all ranks together, which bounds the temporaries.
STAGE_BYTES = 8 << 20
GPU_STAGE_BYTES = 64 << 20


class Route:
    """Shared memory to the ranks on this host and gloo to the rest, or NCCL to all.

    Every collective is one of two things: streams of bytes swapped between pairs, or such streams reduced in the order
    of the ranks. So the results have the same bits by any transport. Lists here hold one entry for each rank.
    """

    def __init__(self, links: Links, ranks: tuple[int, ...]) -> None:
        self._links, self._ranks, self._index = links, ranks, ranks.index(links.rank)
        near = links.meet(ranks)
        self._near = [i for i, rank in enumerate(ranks) if rank in near]
        self._far = [i for i, rank in enumerate(ranks) if rank not in near and i != self._index]
        self._near_ranks = [ranks[i] for i in self._near]
        self.local = not self._far

    @property
    def transports(self) -> tuple[str, ...]:
        return tuple(name for name, peers in (("shared memory", self._near), ("gloo", self._far)) if peers)

    @cached_property
    def has_nccl(self) -> bool:
        return len(self._ranks) > 1 and self._links.can_use_nccl(self._ranks)

    @cached_property
    def _gloo(self) -> Wire:
        return self._links.gloo(self._ranks)

    @cached_property
    def _nccl(self) -> Wire:
        return self._links.nccl(self._ranks)

    def move(self, call: bytes, sends: Sequence[Tensors], receives: Sequence[Tensors], nccl: bool) -> None:
        if nccl or self._far:
            sends, receives = self._agree(call, list(sends), list(receives), nccl)
        self._swap(call, sends, receives, nccl)

    def reduce(
        self, call: bytes, terms: Sequence[Tensors], out: Tensors, op: Op, dtype: torch.dtype, add: bool, nccl: bool
    ) -> None:
        shared = self._links.shared
        if shared and self._near and self.local and not nccl and shared.can_reduce(dtype):
            shared.reduce(call, self._ranks, terms, out, op, dtype, add, self._links.timeout)
            return
        sizes = [*map(count_bytes, terms)]
        # Not the wire's device: setting NCCL up waits for every rank, so it comes after the calls are compared.
        device = self._links.device if nccl else out[0].device if out and len(sizes) == 1 else CPU
        streams = {id(tensors): Stream(tensors, device) for tensors in {id(t): t for t in terms}.values()}
        result, out_dtype = Stream(out, device), out[0].dtype if out else dtype
        size, out_size, numel = dtype.itemsize, out_dtype.itemsize, sizes[self._index] // dtype.itemsize
        step = self._message_bytes(nccl) // size
        stage = torch.empty(len(sizes), min(step, numel), dtype=dtype, device=device)
        for start in range(0, max(*sizes, size) // size, step):
            rows = list(stage[:, : max(numel - start, 0)].unbind())
            windows = {key: stream.window(start * size, step * size) for key, stream in streams.items()}
            sends, receives = [windows[id(tensors)] for tensors in terms], [[row] for row in rows]
            if len(own := sends[self._index]) == 1:  # it can be read where it lies
                rows[self._index], receives[self._index] = own[0].view(dtype), own
            (self._swap if start else self.move)(call, sends, receives, nccl)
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
        links, calls = self._links, {self._links.rank: call}
        if links.shared and self._near:
            nothing: list[Tensors] = [()] * len(self._near)
            try:
                links.shared.swap(call, self._near_ranks, nothing, nothing, links.timeout)
                calls.update(dict.fromkeys(self._near_ranks, call))
            except Diverged as diverged:
                calls.update(diverged.calls)
                if not diverged.in_step or self.local:
                    raise
        # NCCL would hang on sizes that differ, so they are checked with the near ranks too.
        checked = self._far + self._near if nccl and len(set(calls.values())) == 1 else self._far
        plans = {self._ranks[i]: (sends[i], count_bytes(receives[i])) for i in checked}
        heard = self._gloo.greet(call, plans, not nccl, links.timeout) if plans else {}
        calls.update({peer: greeting.call for peer, greeting in heard.items()})
        if any(theirs != call for theirs in calls.values()):
            raise Diverged(calls)
        for i, (peer, greeting) in zip(checked, heard.items(), strict=True):
            if (greeting.expects, greeting.sends) != (count_bytes(sends[i]), count_bytes(receives[i])):
                raise wrong_size(links.rank, peer, call)
            if not nccl and rides_along(greeting.expects):
                sends[i] = ()
            if not nccl and rides_along(greeting.sends):
                copy_bytes(receives[i], [greeting.payload])
                receives[i] = ()
        return sends, receives

    def _swap(self, call: bytes, sends: Sequence[Tensors], receives: Sequence[Tensors], nccl: bool) -> None:
        links = self._links
        if links.shared and self._near and not nccl:
            near = self._near
            links.shared.swap(
                call, self._near_ranks, [sends[i] for i in near], [receives[i] for i in near], links.timeout
            )
        if far := self._far + self._near if nccl else self._far:
            peers, wire = [self._ranks[i] for i in far], self._nccl if nccl else self._gloo
            wire.swap(
                call,
                peers,
                [sends[i] for i in far],
                [receives[i] for i in far],
                self._message_bytes(nccl),
                links.timeout,
            )
        if sends[self._index] is not receives[self._index]:
            copy_bytes(receives[self._index], sends[self._index])
