"""Text to token ids, a bounded piece at a time, with the result of tokenising it whole."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from outgrow.llm.data.examples import IGNORED, Tokens

# A tokenizer needs some 200 bytes of memory for each character of its input.
_PIECE_CHARS = 1 << 14
_CONTEXT_CHARS = 128
UNSETTLED_TOKENS = 64  # at the end of a text, which what follows may still change
_LAST_WORD = re.compile(r".*\S(?= \S)", re.DOTALL)


class TokenStream:
    """The tokens of a text that arrives in segments, of which some count in the loss.

    Each segment is tokenised behind the end of the one before, so that a tokenizer does not take it for the start of
    a text, and a token that spans the seam is found.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._context = ""
        self.input_ids: list[int] = []
        self.labels: list[int] = []

    def add_ids(self, ids: list[int], counts: bool) -> None:
        self.input_ids += ids
        self.labels += ids if counts else [IGNORED] * len(ids)

    def add(self, text: str, counts: bool, merge: bool = True) -> None:
        """With `merge`, a token may span the seam, and counts if either side does. Without, a new one starts there."""
        for context in (self._context, "\n", ""):
            before = self._encode(context)
            after = self._encode(context + text)
            shared = shared_length(before, after)
            undone = before[shared:]
            if not undone:
                break
            if merge and context == self._context and self.input_ids[-len(undone) :] == undone:
                spans = self.labels[-1] != IGNORED
                del self.input_ids[-len(undone) :], self.labels[-len(undone) :]
                self.add_ids(after[shared : shared + 1], counts or spans)
                shared += 1
                break
        self.add_ids(after[shared:], counts)
        self._context = (self._context + text)[-_CONTEXT_CHARS:]

    def take(self, keep: int = 0) -> Tokens:
        """Hands over all but the last `keep` tokens, which the next segment may still change."""
        count = max(0, len(self.input_ids) - keep)
        taken = Tokens(self.input_ids[:count], self.labels[:count])
        del self.input_ids[:count], self.labels[:count]
        return taken

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False)) if text else []


def pieces(texts: Iterable[str]) -> Iterator[str]:
    """The same text in pieces of bounded length, cut between words where it has any."""
    rest = ""
    for text in texts:
        rest += text
        start = 0
        while len(rest) - start > _PIECE_CHARS:
            word = _LAST_WORD.match(rest, start, start + _PIECE_CHARS)
            end = word.end() if word else start + _PIECE_CHARS
            yield rest[start:end]
            start = end
        rest = rest[start:]
    if rest:
        yield rest


def encode_bounded(tokenizer: Any, text: str, most_tokens: int | None, add_special_tokens: bool = False) -> list[int]:
    """The ids that `tokenizer.encode` gives, made in bounded memory. Stops soon after `most_tokens`."""
    if len(text) <= _PIECE_CHARS:
        return list(tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))
    stream = TokenStream(tokenizer)
    for piece in pieces([text]):
        stream.add(piece, counts=True)
        if most_tokens is not None and len(stream.input_ids) > most_tokens + UNSETTLED_TOKENS:
            break
    if not add_special_tokens:
        return stream.input_ids
    before, after = _special_ids(tokenizer)
    return before + stream.input_ids + after


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many items the two have in common at their start."""
    length = 0
    shortest = min(len(first), len(second))
    for step in (4096, 256, 16, 1):  # Slices are compared in C.
        while length + step <= shortest and first[length : length + step] == second[length : length + step]:
            length += step
    return length


def leading_ids(tokenizer: Any) -> list[int]:
    """The special tokens that the tokenizer puts before a text."""
    return _special_ids(tokenizer)[0]


def _special_ids(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before a text, and after it."""
    plain = tokenizer.encode("a", add_special_tokens=False)
    marked = list(tokenizer.encode("a"))
    start = marked.index(plain[0]) if plain else 0
    return marked[:start], marked[start + len(plain) :]
