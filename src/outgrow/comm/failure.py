"""What went wrong between ranks, and how the first cause reaches all of them."""

from __future__ import annotations

import threading
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from outgrow.errors import OutgrowError

if TYPE_CHECKING:
    from outgrow._torch import Store

CALL_BYTES = 496
_KEY_BYTES = 8


class RankError(OutgrowError, RuntimeError):
    """A rank died, raised, took too long or called another collective. `rank` is the culprit, where there is one."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank

    def encode(self) -> str:
        return f"{'' if self.rank is None else self.rank}:{self}".encode(errors="replace").decode()

    @classmethod
    def decode(cls, text: str) -> RankError:
        rank, _, message = text.partition(":")
        return cls(message, int(rank) if rank else None)


class Diverged(Exception):
    """The ranks of a collective describe it differently. Holds the description from each one that was heard."""

    def __init__(self, calls: Mapping[int, bytes]) -> None:
        self.calls = dict(calls)

    @property
    def in_step(self) -> bool:
        """Whether all named the same group: then every one of them knows, and they can carry on."""
        return len({call[:_KEY_BYTES] for call in self.calls.values()}) == 1

    def __str__(self) -> str:
        callers: dict[bytes, list[int]] = defaultdict(list)
        for rank, call in sorted(self.calls.items()):
            callers[call].append(rank)
        lines = [f"\n  {name_ranks(ranks)}: {readable(call)}" for call, ranks in callers.items()]
        return f"the ranks called different collectives. All must make the same calls in one order.{''.join(lines)}"


def group_key(ranks: Sequence[int]) -> bytes:
    return b"%08x" % zlib.crc32(repr(ranks).encode())


def encode_call(key: bytes, text: str) -> bytes:
    """The description of a collective that its ranks compare. One that is cut short keeps a checksum of the rest."""
    call = key + text.encode(errors="replace").replace(b"\0", b"\\0")
    return call if len(call) <= CALL_BYTES else b"%s...%08x" % (call[: CALL_BYTES - 11], zlib.crc32(call))


def readable(call: bytes) -> str:
    return call[_KEY_BYTES:].decode(errors="replace")


def name_ranks(ranks: Sequence[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks)


def too_late(ranks: Sequence[int], doing: str, timeout: float) -> RankError:
    return RankError(
        f"timed out after {timeout:g} s of waiting for {name_ranks(ranks)} in {doing}. "
        "If the wait is expected, pass a longer timeout to og.init().",
        ranks[0],
    )


def wrong_size(rank: int, peer: int, call: bytes) -> RankError:
    return RankError(f"rank {rank} and rank {peer} disagree on how many bytes pass between them in {readable(call)}.")


def first_failure(store: Store, error: RankError) -> RankError:
    """Offer `error` as the job's cause of failure, and return the one that was offered first.

    One failure brings down other ranks in turn, and those further off would otherwise blame the messenger.
    """
    first = [error]

    def offer() -> None:
        with suppress(RuntimeError):  # the store may have died with its host
            first[0] = RankError.decode(store.compare_set("failure", "", error.encode()).decode())

    # A store behind a dead network blocks for its own timeout.
    with suppress(RuntimeError):  # some Pythons refuse new threads at exit
        thread = threading.Thread(target=offer, daemon=True)
        thread.start()
        thread.join(2)
    return first[0]
