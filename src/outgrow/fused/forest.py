"""Sequences packed into one row, in which each prefix that several of them have stands once.

The sequences form a forest: a token's parent is the token before it. In sorted order, each sequence adds to the row
what it does not share with the one before, so a token's descendants follow it without a gap. One number for each token
therefore says all that attention needs: query i sees key j if j <= i < ends[j].

    sequences   a b c | a b d e | f g
    tokens      a b c d e f g
    positions   0 1 2 2 3 0 1
    ends        5 5 3 5 5 7 7
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outgrow.params.layers import upload_indices

Integers = NDArray[np.int64]


class Forest:
    """The packed row. `paths` has, for each of the sequences in their given order, its tokens' places in the row."""

    def __init__(self, sequences: Sequence[list[int]]) -> None:
        room = sum(map(len, sequences))
        tokens, positions, ends = np.empty((3, room), dtype=np.int64)
        path = np.empty(0, dtype=np.int64)
        self.paths: list[Integers] = [path] * len(sequences)
        size = 0
        for number in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence = np.array(sequences[number], dtype=np.int64)
            agrees = tokens[path[: len(sequence)]] == sequence[: len(path)]
            shared = int(agrees.cumprod().sum())
            added = np.arange(size, size + len(sequence) - shared)
            size += len(added)
            tokens[added] = sequence[shared:]
            positions[added] = np.arange(shared, len(sequence))
            path = self.paths[number] = np.concatenate([path[:shared], added])
            ends[path] = size
        self.tokens: Integers = tokens[:size]
        self.positions: Integers = positions[:size]
        self.ends: Integers = ends[:size]
        self.longest = max(map(len, sequences))

    def __len__(self) -> int:
        return len(self.tokens)

    def ancestors(self, place: int) -> Integers:
        """The places of the tokens that come before the one at `place` in its sequences."""
        return np.flatnonzero(self.ends[:place] > place)


def on_device(values: Integers, device: torch.device) -> Tensor:
    """The values as a tensor. The host does not wait for a GPU."""
    return upload_indices(torch.from_numpy(values), device)
