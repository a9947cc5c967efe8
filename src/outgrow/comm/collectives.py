"""The collectives of one group of ranks."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from outgrow.comm.failure import Diverged, RankError, encode_call, group_key
from outgrow.comm.route import Route
from outgrow.comm.streams import COMBINE, ByteStream, Op, Tensors, count_bytes
from outgrow.comm.thread import Work
from outgrow.comm.transports import CPU
from outgrow.comm.world import World, world
from outgrow.errors import InputError
from outgrow.layout import chunk

Bucket = Tensor | Tensors
_PLAIN = (Tensor, torch.nn.Parameter)


class Communicator:
    """Collectives among `ranks`, in which this rank has position `index`.

    A *bucket* is a tensor or a list of tensors, taken end to end in row-major order; sender and receiver may cut the
    same bytes differently. Results go straight into the caller's tensors, outside autograd. Reductions run from the
    first rank to the last, in fp32 for 16-bit values, and give the same bits on every rank and by every transport.
    Only NCCL's own sums, of fp32 and fp64, have another order.

    The ranks compare each call, with its `tag`, before they use any payload, and all raise `RankError` if they differ.
    With `wait=False` a call may return early; wait on its `Work` before touching the tensors.
    """

    def __init__(self, home: World, ranks: tuple[int, ...]) -> None:
        if home.rank not in ranks or len(set(ranks)) != len(ranks) or not all(0 <= r < home.size for r in ranks):
            raise InputError(
                f"communicator(): got {ranks} on rank {home.rank} of {home.size}. "
                "Pass different ranks of the world, this one among them."
            )
        self.ranks = ranks
        self.size = len(ranks)
        self.index = ranks.index(home.rank)
        self._world = home
        self._transports = home.transports
        self._key = group_key(ranks)
        self._among = "" if ranks == tuple(range(home.size)) else f" among ranks {ranks}"

    @cached_property
    def _route(self) -> Route:
        return Route(self._transports, self.ranks)

    @property
    def transports(self) -> tuple[str, ...]:
        """What carries host tensors from this rank: "shared memory", "gloo", both or (alone) neither."""
        return self._route.transports

    def all_to_all(
        self, sends: Sequence[Bucket], receives: Sequence[Bucket], *, tag: str = "", wait: bool = True
    ) -> Work:
        """Send `sends[i]` to the rank at position `i`, and fill `receives[i]` from it."""
        outgoing = self._per_rank("all_to_all", sends)
        incoming = self._per_rank("all_to_all", receives)
        return self._move("all_to_all", outgoing, incoming, tag, wait)

    def all_gather(
        self, pieces: Sequence[Bucket], mine: Bucket | None = None, *, tag: str = "", wait: bool = True
    ) -> Work:
        """Fill `pieces[i]` from the rank at position `i`. This rank gives `mine`, or else its own entry in place."""
        incoming = self._per_rank("all_gather", pieces)
        own = incoming[self.index] if mine is None else _bucket("all_gather", mine)
        what = f"all_gather of {[*map(count_bytes, incoming)]} bytes{_of(incoming)}"
        self._check_own_room(what, own, incoming[self.index])

        def job(call: bytes, nccl: bool) -> None:
            self._route.gather(call, own, incoming, nccl)

        return self._start(what, job, [own, *incoming], count_bytes(own) * (self.size - 1), tag, wait)

    def broadcast(self, bucket: Bucket, src: int, *, tag: str = "", wait: bool = True) -> Work:
        """Give every rank the values of rank `src`, which is a rank of the world, not a position."""
        if src not in self.ranks:
            raise InputError(f"broadcast(): got src={src!r}. Pass one of the ranks {self.ranks}.")
        tensors = _bucket("broadcast", bucket)
        receives = [tensors if rank == src else () for rank in self.ranks]
        what = f"broadcast of {count_bytes(tensors)} bytes{_of([tensors])} from rank {src}"
        return self._move(what, [receives[self.index]] * self.size, receives, tag, wait)

    def reduce_scatter(
        self,
        terms: Sequence[Bucket],
        out: Bucket,
        op: Op = "sum",
        *,
        accumulate: bool = False,
        tag: str = "",
        wait: bool = True,
    ) -> Work:
        """Reduce every rank's `terms[i]` into the `out` of the rank at position `i`.

        `out` may be this rank's own entry of `terms`, or fp32 where they have 16 bits. With `accumulate`, the result
        is combined with what `out` holds.
        """
        buckets = self._per_rank("reduce_scatter", terms)
        result = _bucket("reduce_scatter", out)
        dtype = _reducible("reduce_scatter", buckets, op)
        numels = [count_bytes(tensors) // dtype.itemsize for tensors in buckets]
        allowed = (dtype, torch.float32) if dtype in (torch.float16, torch.bfloat16) else (dtype,)
        if sum([t.numel() for t in result]) != numels[self.index] or (
            numels[self.index] and _reducible("reduce_scatter", [result], op) not in allowed
        ):
            raise InputError(
                f"reduce_scatter(): `out` holds {[(t.numel(), t.dtype) for t in result]}. "
                f"Pass {numels[self.index]} values of {' or '.join(map(str, allowed))}."
            )

        def job(call: bytes, nccl: bool) -> None:
            self._route.reduce(call, buckets, result, op, dtype, accumulate, nccl)

        sent = (sum(numels) - numels[self.index]) * dtype.itemsize
        return self._start(f"reduce_scatter ({op}) of {numels} values of {dtype}", job, buckets, sent, tag, wait)

    def all_reduce(self, bucket: Bucket, op: Op = "sum", *, tag: str = "", wait: bool = True) -> Work:
        """Reduce over all ranks, in place."""
        tensors = _bucket("all_reduce", bucket)
        count = self.size
        dtype = _reducible("all_reduce", [tensors], op)
        nbytes = count_bytes(tensors)
        spans = [chunk(nbytes // dtype.itemsize, count, i) for i in range(count)]

        def job(call: bytes, nccl: bool) -> None:
            if count == 2:  # the same traffic in one pass
                self._route.reduce(call, [tensors] * count, tensors, op, dtype, False, nccl)
            elif count > 2:  # a reduce-scatter, then an all-gather
                stream = ByteStream(tensors, tensors[0].device if tensors else CPU)
                windows = (stream.window(start * dtype.itemsize, length * dtype.itemsize) for start, length in spans)
                parts = [[view.view(dtype) for view in window] for window in windows]
                self._route.reduce(call, parts, parts[self.index], op, dtype, False, nccl)
                self._route.gather(call, parts[self.index], parts, nccl)
                stream.write_back()

        sent = nbytes + (count - 2) * spans[self.index][1] * dtype.itemsize
        what = f"all_reduce ({op}) of {nbytes // dtype.itemsize} values of {dtype}"
        return self._start(what, job, [tensors], sent, tag, wait)

    def barrier(self, *, tag: str = "") -> None:
        """Wait for every rank, and for the collectives that this one has started."""
        self._move("barrier", [()] * self.size, [()] * self.size, tag, True)

    def gather_objects(self, value: object, *, tag: str = "") -> list[Any]:
        """Every rank's small JSON value, by position. They do not count as payload."""
        try:
            text = torch.frombuffer(bytearray(json.dumps(value), "ascii"), dtype=torch.uint8)
        except (TypeError, ValueError) as error:
            raise InputError(f"gather_objects(): {error}. Pass only what JSON can hold.") from None
        lengths = torch.full((self.size,), len(text), device=CPU)
        pieces: list[Tensors] = [[length] for length in lengths]
        self._move("gather_objects", [pieces[self.index]] * self.size, pieces, tag, True, counted=False)
        pieces = [[text.new_empty(length)] for length in lengths.tolist()]
        self._move("gather_objects", [[text]] * self.size, pieces, tag, True, counted=False)
        return [json.loads(piece.numpy().tobytes()) for (piece,) in pieces]

    def _per_rank(self, name: str, buckets: Sequence[Bucket]) -> list[Tensors]:
        if len(buckets) != self.size:
            raise InputError(f"{name}(): got {len(buckets)} entries. Pass one for each of the ranks {self.ranks}.")
        # A bucket that goes to several ranks stays one object, so that it is written once.
        known: dict[int, Tensors] = {}
        return [known.get(id(b)) or known.setdefault(id(b), _bucket(name, b)) for b in list(buckets)]

    def _move(
        self, what: str, sends: list[Tensors], receives: list[Tensors], tag: str, wait: bool, counted: bool = True
    ) -> Work:
        self._check_own_room(what, sends[self.index], receives[self.index])
        sizes = [*map(count_bytes, sends)]

        def job(call: bytes, nccl: bool) -> None:
            self._route.move(call, sends, receives, nccl)

        return self._start(what, job, sends + receives, (sum(sizes) - sizes[self.index]) * counted, tag, wait)

    @staticmethod
    def _check_own_room(what: str, given: Tensors, target: Tensors) -> None:
        if (nbytes := count_bytes(given)) != (room := count_bytes(target)):
            raise InputError(f"{what}: this rank gives itself {nbytes} bytes, but has room for {room}.")

    def _start(
        self, what: str, job: Callable[[bytes, bool], None], buckets: list[Tensors], sent: int, tag: str, wait: bool
    ) -> Work:
        transports = self._transports
        if os.getpid() != transports.pid and self.size > 1:
            raise InputError(
                f"{what}: a forked child of rank {transports.rank}, such as a DataLoader worker, is not a rank. "
                "Give it plain tensors, and leave collectives to the rank itself."
            )
        device = next((tensors[0].device for tensors in buckets if tensors and not tensors[0].is_cpu), CPU)
        nccl = self._route.uses_nccl(device)
        text = f"{tag}: {what}" if tag else what
        call = encode_call(self._key, f"{text}{self._among}{' on the GPU' if nccl else ''}")

        def guarded() -> None:
            if transports.failure is not None:
                raise transports.fail(transports.failure)
            try:
                job(call, nccl)
            except Diverged as diverged:
                error = RankError(str(diverged))
                raise (error if diverged.in_step else transports.fail(error)) from None
            except RankError as error:
                raise transports.fail(error) from error.__cause__
            except BaseException as error:  # the others are left in mid-collective
                transports.fail(RankError(f"rank {transports.rank} raised {error!r} during {text}.", transports.rank))
                raise

        self._world.bytes_sent += sent
        work = transports.thread.run(guarded, inline=self._route.local and device is CPU, device=device)
        if wait:
            work.wait()
        elif nccl:
            # NCCL can deadlock unless all ranks launch the kernels of all groups in one order. The program's own
            # collectives must therefore not overtake this one. Only the launch is awaited: the transfer still overlaps.
            work.wait_until_launched()
        return work


def communicator(ranks: Sequence[int] | None = None) -> Communicator:
    """The collectives among `ranks` (default: all), in that order. No other rank is involved."""
    home = world()
    members = tuple(range(home.size) if ranks is None else ranks)
    if members not in home.communicators:
        home.communicators[members] = Communicator(home, members)
    return home.communicators[members]  # type: ignore[no-any-return]


def bytes_sent() -> int:
    """The payload that this rank has sent so far, counted once for each receiver, whatever the transport."""
    return world().bytes_sent


def _bucket(name: str, bucket: Bucket) -> Tensors:
    tensors = [bucket] if isinstance(bucket, Tensor) else list(bucket)
    for tensor in tensors:
        # Native code takes their addresses, and a subclass or a meta tensor may have no memory behind one.
        if type(tensor) not in _PLAIN or tensor.layout is not torch.strided or tensor.is_meta:
            kind = f"{tensor.layout} {type(tensor).__name__} on {tensor.device}" if torch.is_tensor(tensor) else tensor
            raise InputError(f"{name}(): got a {kind}. Pass plain, dense tensors that hold data.")
    return tensors


def _of(buckets: Sequence[Tensors]) -> str:
    dtypes = {str(tensor.dtype) for tensors in buckets for tensor in tensors if tensor.numel()}
    return f" of {', '.join(sorted(dtypes))}" if dtypes else ""


def _reducible(name: str, buckets: Sequence[Tensors], op: str) -> torch.dtype:
    if op not in COMBINE:
        raise InputError(f"{name}(): got op={op!r}. Pass one of {tuple(COMBINE)}.")
    dtypes = {tensor.dtype for tensors in buckets for tensor in tensors}
    if len(dtypes) > 1:
        raise InputError(f"{name}(): got {sorted(map(str, dtypes))} in one bucket. Reduce each dtype on its own.")
    dtype = dtypes.pop() if dtypes else torch.float32
    if dtype.is_complex and op != "sum":
        raise InputError(f"{name}(): complex numbers have no {op}. Reduce their parts or their magnitudes.")
    return dtype
