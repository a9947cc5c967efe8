"""Examples to the sequences that the model trains on. Text is packed; any other row is one sequence."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from outgrow.errors import InputError
from outgrow.llm.data.chat import ChatFormat
from outgrow.llm.data.examples import IGNORED, Chat, Completion, Document, Tokens
from outgrow.llm.data.files import Location, Notify
from outgrow.llm.data.reading import read_examples
from outgrow.llm.data.tokenising import UNSETTLED_TOKENS, TokenStream, leading_ids, pieces
from outgrow.llm.options import DataOptions

_CUT = "were cut to --seq-len {}; what remains of them counts"
_SKIPPED = "have no target within --seq-len {} and were skipped"


class Encoder:
    """Turns a data file into sequences of at most `seq_len` tokens. Without a tokenizer, it takes only input_ids."""

    def __init__(self, tokenizer: Any, vocab_size: int, seq_len: int) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.seq_len = seq_len
        self.memory_bytes: int | None = None  # the budget, for files that can unpack to any size
        self.bypassed_template = False  # whether a prompt and completion were read for a model that has one
        self.chat_format: ChatFormat | None = None  # set by the first chat that is read
        self._leading_ids = [] if tokenizer is None else leading_ids(tokenizer)

    def sequences(self, path: Path, options: DataOptions, notify: Notify) -> Iterator[Tokens]:
        """The sequences that have a target, in order. Rows that were cut or left out are reported at the end."""
        packed: list[int] = []
        rows = kept = 0
        remarks = Counter[str]()
        first: dict[str, Location] = {}
        for location, example in read_examples(path, options, notify, self.memory_bytes):
            rows += 1
            if self.tokenizer is None and not isinstance(example, Tokens):
                raise location.error("the row is text, and the model has no tokenizer. Add its files or give input_ids")
            if isinstance(example, Document):
                for ids in self._document(example):
                    packed += self._checked(ids, location)
                    while len(packed) >= self.seq_len:
                        kept += 1
                        yield Tokens(packed[: self.seq_len], packed[: self.seq_len])
                        del packed[: self.seq_len]
                continue
            tokens = self._row(example, location)
            fitted = Tokens(self._checked(tokens.input_ids, location)[: self.seq_len], tokens.labels[: self.seq_len])
            if not fitted.targets or fitted.targets < tokens.targets:
                remark = (_CUT if fitted.targets else _SKIPPED).format(self.seq_len)
                remarks[remark] += 1
                first.setdefault(remark, location)
            if fitted.targets:
                kept += 1
                yield fitted
        if len(packed) > 1:
            yield Tokens(packed, packed)
        elif not kept:
            advice = f"no row has a target within --seq-len {self.seq_len}" if remarks else "it holds no text"
            raise InputError(f"{path} gives nothing to learn from: {advice}.")
        for remark, count in remarks.items():
            notify(f"{count:,} of {rows:,} rows {remark} (first: {first[remark]}).")

    def _document(self, document: Document) -> Iterator[list[int]]:
        stream = TokenStream(self.tokenizer)
        started = False
        for piece in pieces(document.pieces):
            if not started and not piece.strip():
                continue
            stream.add(piece, True)
            if not started:
                yield self._lead(stream.input_ids)
                started = True
            yield stream.take(keep=UNSETTLED_TOKENS).input_ids
        if started:
            yield stream.input_ids + self._end(stream.input_ids)

    def _row(self, example: Completion | Chat | Tokens, location: Location) -> Tokens:
        if isinstance(example, Tokens):
            return example
        if isinstance(example, Chat):
            if self.tokenizer.chat_template or not example.is_instruction:
                self.chat_format = self.chat_format or ChatFormat(self.tokenizer)
                return self._segments(self.chat_format.segments(example, location), merge=True)
            turns = {message["role"]: message["content"] for message in example.messages}
            reply = turns.pop("assistant", "")
            example = Completion("".join(f"{said}\n\n" for said in turns.values()), reply)
        if not example.completion.strip():
            return Tokens([], [])
        self.bypassed_template = bool(self.tokenizer.chat_template)
        # The prompt keeps the tokens that it will have when the model is given it alone.
        body = self._segments([(example.prompt, False), (example.completion, True)], merge=False)
        lead = self._lead(body.input_ids)
        end = self._end(body.input_ids)
        return Tokens(lead + body.input_ids + end, [IGNORED] * len(lead) + body.labels + end)

    def _segments(self, segments: Iterable[tuple[str, bool]], merge: bool) -> Tokens:
        """The tokens of the segments, up to a little past `seq_len`, where one target stands for all the rest."""
        stream = TokenStream(self.tokenizer)
        for text, counts in segments:
            for index, piece in enumerate(pieces([text])):
                stream.add(piece, counts, merge or index > 0)
                if len(stream.input_ids) > self.seq_len + UNSETTLED_TOKENS:
                    stream.add_ids([0], True)
                    return stream.take()
        return stream.take()

    def _lead(self, ids: list[int]) -> list[int]:
        return [] if ids[: len(self._leading_ids)] == self._leading_ids else self._leading_ids

    def _end(self, ids: list[int]) -> list[int]:
        eos = self.tokenizer.eos_token_id
        return [] if eos is None or ids[-1:] == [eos] else [eos]

    def _checked(self, ids: list[int], location: Location) -> list[int]:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            stray = min(ids) if min(ids) < 0 else max(ids)
            raise location.error(
                f"the token id {stray} is outside the model's vocabulary of {self.vocab_size:,}. "
                "Use the tokenizer that the model was trained with"
            )
        return ids
