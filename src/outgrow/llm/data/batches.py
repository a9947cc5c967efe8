"""Which sequences a step takes, and how they are grouped. Pure functions: any step can be found without replay."""

import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from outgrow.llm.data.tokenising import shared_length

# One more micro-batch is one more pass over the weights. It is worth that if it saves this much padding.
_PASS_COST_TOKENS = 256
# A packed row is tried in so many of the latest micro-batches.
_OPEN_MICRO_BATCHES = 16


class HasLength(Protocol):
    @property
    def length(self) -> int: ...


RowT = TypeVar("RowT", bound=HasLength)


@dataclass(frozen=True, kw_only=True)
class BatchOrder:
    """The sequences of each step. An epoch takes every one once, so its last step may be short of `batch_size`."""

    count: int
    batch_size: int
    seed: int | None
    """None keeps the order of the files."""

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.count / self.batch_size)

    def steps_until(self, epochs: float, taken: int = 0) -> int:
        """The steps that are left when `taken` sequences are done, perhaps with another batch size."""
        epoch, offset = divmod(taken, self.count)
        behind = (epoch + 1) * self.steps_per_epoch + (offset - self.count) // self.batch_size
        return max(1, math.ceil(round(epochs * self.steps_per_epoch, 6))) - behind

    def batch_after(self, taken: int) -> list[int]:
        """The next step's sequences, when `taken` of them are done, over all epochs."""
        epoch, offset = divmod(taken, self.count)
        positions = range(offset, min(offset + self.batch_size, self.count))
        return [position if self.seed is None else self._shuffled(position, epoch) for position in positions]

    def _shuffled(self, position: int, epoch: int) -> int:
        # A Feistel network permutes the numbers below a power of four and needs no table. Applying it until the
        # result is below `count` permutes those.
        bits = max(3, ((self.count - 1).bit_length() + 1) // 2)
        while True:
            left, right = divmod(position, 1 << bits)
            for round_ in range(6):
                digest = hashlib.blake2b(f"{self.seed} {epoch} {round_} {right}".encode(), digest_size=8).digest()
                left, right = right, left ^ int.from_bytes(digest, "little") % (1 << bits)
            if (position := left << bits | right) < self.count:
                return position


@dataclass(frozen=True, kw_only=True)
class MicroBatching:
    """How a step's sequences are divided among ranks and forward passes."""

    rows: int
    width: int
    """The longest sequence of the data."""
    exact: bool = False
    """Take `rows` sequences in their order. Otherwise group by length, up to rows x width tokens with padding."""
    packs: Callable[[Any], Sequence[list[int]]] | None = None
    """If the model packs its rows: gives a row's sequences. Rows are then grouped by their prefixes, and padding and
    shared tokens take no room."""

    def deal(self, batch: Sequence[RowT], ranks: int) -> list[list[list[RowT]]]:
        """Each rank's micro-batches. Ranks may have to run in step, so one that is short gets empty ones."""
        if self.exact:
            groups = self.split(batch)
            hands = [groups[rank::ranks] for rank in range(ranks)]
        else:
            # Back and forth from the longest down, which gives every rank about as many tokens.
            seats = itertools.cycle([*range(ranks), *reversed(range(ranks))])
            seated = list(zip(sorted(batch, key=lambda tokens: -tokens.length), seats, strict=False))
            hands = [self.split([tokens for tokens, seat in seated if seat == rank]) for rank in range(ranks)]
        most = max(map(len, hands))
        return [hand + [[]] * (most - len(hand)) for hand in hands]

    def split(self, batch: Sequence[RowT]) -> list[list[RowT]]:
        if self.exact:
            return [list(batch[start : start + self.rows]) for start in range(0, len(batch), self.rows)]
        if self.packs is not None:
            return self._split_packed(batch, self.packs)
        groups: list[list[RowT]] = []
        room = width = 0
        for index, tokens in enumerate(sorted(batch, key=lambda tokens: -tokens.length)):
            if not room or (width - tokens.length) * min(room, len(batch) - index) > _PASS_COST_TOKENS:
                groups.append([])
                width = tokens.length
                room = self.rows * self.width // width
            groups[-1].append(tokens)
            room -= 1
        return groups

    def _split_packed(
        self, batch: Sequence[RowT], sequences_of: Callable[[RowT], Sequence[list[int]]]
    ) -> list[list[RowT]]:
        """In sorted order, each row joins the micro-batch to which it adds least, of those that have room."""
        groups: list[list[RowT]] = []
        sizes: list[int] = []
        for row in sorted(batch, key=lambda row: min(sequences_of(row))):
            sequences = sequences_of(row)
            room = self.rows * self.width * len(sequences)
            alone = packed_length(sequences)
            offers = []
            for index in range(len(groups))[-_OPEN_MICRO_BATCHES:]:
                added = alone - shared_length(min(sequences), min(sequences_of(groups[index][-1])))
                if sizes[index] + added <= room:
                    offers.append((added, index))
            added, index = min(offers, default=(alone, len(groups)))
            if index == len(groups):
                groups.append([])
                sizes.append(0)
            groups[index].append(row)
            sizes[index] += added
        return groups


def packed_length(sequences: Sequence[Any]) -> int:
    """How many tokens the sequences have, with each shared prefix counted once."""
    return sum(map(len, sequences)) - sum(itertools.starmap(shared_length, itertools.pairwise(sorted(sequences))))
