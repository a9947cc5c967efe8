"""The count of bytes by tier and kind, which stores keep and tracers follow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

Tier = Literal["device", "host", "disk"]
Kind = Literal["weights", "gradients", "state", "activations", "other"]
TIERS: tuple[Tier, ...] = get_args(Tier)
KINDS: tuple[Kind, ...] = get_args(Kind)
Follower = Callable[[Kind, int, Tier | None, Tier | None], None]


class Ledger:
    """Each of `followers` hears of every entry."""

    def __init__(self) -> None:
        self.bytes: dict[Tier, dict[Kind, int]] = {tier: dict.fromkeys(KINDS, 0) for tier in TIERS}
        self.followers: tuple[Follower, ...] = ()

    def enter(self, kind: Kind, nbytes: int, source: Tier | None, target: Tier | None) -> None:
        """Records a move. Bytes come into being from None, and are freed to None."""
        if source is not None:
            self.bytes[source][kind] -= nbytes
        if target is not None:
            self.bytes[target][kind] += nbytes
        for follower in self.followers:
            follower(kind, nbytes, source, target)

    def close(self) -> None:
        """Tells the followers that all is freed, and nothing after that."""
        for tier, row in self.bytes.items():
            for kind, nbytes in row.items():
                self.enter(kind, nbytes, tier, None)
        self.followers = ()

    def total(self, tier: Tier | None = None, kind: Kind | None = None) -> int:
        rows = self.bytes.values() if tier is None else [self.bytes[tier]]
        return sum(sum(row.values()) if kind is None else row[kind] for row in rows)


@dataclass
class Traffic:
    """Between memory and spill files. `waited_seconds` is the part of it that compute did not hide."""

    read_bytes: int = 0
    written_bytes: int = 0
    waited_seconds: float = 0.0


traffic = Traffic()  # of the whole process
