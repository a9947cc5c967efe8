"""Examples to the sequences that the model trains on. Text is packed; any other row is one sequence."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from outgrow.errors import InputError
from outgrow.llm.data.chat import ChatFormat
from outgrow.llm.data.examples import IGNORED, Chat, Instruction, Pair, Text, Tokens
from outgrow.llm.data.files import Notify
from outgrow.llm.data.reading import read_examples
from outgrow.llm.data.records import Place
from outgrow.llm.data.tokenising import TokenStream, leading_ids, pieces
from outgrow.llm.options import DataOptions

_UNSETTLED_TOKENS = 64


@dataclass
class Encoder:
    tokenizer: Any
    """None for a model without one, which still trains on input_ids."""
    vocab_size: int
    seq_len: int
    bypassed_template: bool = field(default=False, init=False)
    """Whether a prompt and completion were read for a model that has a chat template."""

    def sequences(self, path: Path, options: DataOptions, notify: Notify) -> Iterator[Tokens]:
        """Each has at most `seq_len` tokens and at least one target. Rows that were cut or left out are reported."""
        packed: list[int] = []
        rows = kept = 0
        cut, targetless = _Tally(), _Tally()
        for place, example in read_examples(path, options, notify):
            rows += 1
            if self.tokenizer is None and not isinstance(example, Tokens):
                raise place.error("the row is text, and the model has no tokenizer. Add its files, or give input_ids")
            if isinstance(example, Text):
                for ids in self._document(example):
                    packed += self._checked(ids, place)
                    whole = len(packed) - len(packed) % self.seq_len
                    for start in range(0, whole, self.seq_len):
                        kept += 1
                        yield Tokens(block := packed[start : start + self.seq_len], block)
                    del packed[:whole]
                continue
            tokens = example if isinstance(example, Tokens) else self._row(example, place)
            fitted = Tokens(self._checked(tokens.input_ids, place)[: self.seq_len], tokens.labels[: self.seq_len])
            if not fitted.targets:
                targetless.add(place)
                continue
            if tokens.targets > fitted.targets:
                cut.add(place)
            kept += 1
            yield fitted
        if len(packed) > 1:
            yield Tokens(packed, packed)
        elif not kept:
            advice = f"no row has a target within --seq-len {self.seq_len}" if targetless.count else "it holds no text"
            raise InputError(f"{path} gives nothing to learn from: {advice}.")
        cut.report(f"of {rows:,} rows were cut to --seq-len {self.seq_len}; what remains of them counts", notify)
        targetless.report(f"of {rows:,} rows have no target within --seq-len {self.seq_len} and were skipped", notify)

    def reply_end_id(self) -> int | None:
        """The special token that ends a reply, if any chat has been read and the template has one."""
        last = self._last_of_reply()
        return last if last is not None and last in self.tokenizer.get_added_vocab().values() else None

    @property
    def ends_replies_in_text(self) -> bool:
        """Whether chats were read whose replies end in ordinary tokens, at which no generation stops."""
        return self._last_of_reply() is not None and self.reply_end_id() is None

    def _last_of_reply(self) -> int | None:
        if "_chat_format" not in vars(self):
            return None
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        try:
            parts = [text for text, counts in self._chat_format.segments(Chat(turns), Place(Path(), 0)) if counts]
        except InputError:
            return None
        ids = self.tokenizer.encode("".join(parts), add_special_tokens=False)
        return int(ids[-1]) if ids else None

    def _document(self, text: Text) -> Iterator[list[int]]:
        stream, started = TokenStream(self.tokenizer), False
        for piece in pieces(text.pieces):
            if not started and not piece.strip():
                continue
            stream.add(piece, True)
            if not started:
                yield self._lead(stream.input_ids)
                started = True
            yield stream.take(keep=_UNSETTLED_TOKENS).input_ids
        if started:
            yield stream.input_ids + self._end(stream.input_ids)

    def _row(self, example: Pair | Instruction | Chat, place: Place) -> Tokens:
        if isinstance(example, Instruction):
            turns = {"system": example.system, "user": example.request, "assistant": example.reply}
            if self.tokenizer.chat_template:
                example = Chat([{"role": role, "content": content} for role, content in turns.items() if content])
            else:
                example = Pair("".join(f"{t}\n\n" for t in (example.system, example.request) if t), example.reply)
        if isinstance(example, Chat):
            return self._segments(self._chat_format.segments(example, place), merge=True)
        if not example.completion.strip():
            return Tokens([], [])
        self.bypassed_template = bool(self.tokenizer.chat_template)
        # The prompt keeps the tokens that it will have when the model is given it alone.
        body = self._segments([(example.prompt, False), (example.completion, True)], merge=False)
        lead, end = self._lead(body.input_ids), self._end(body.input_ids)
        return Tokens(lead + body.input_ids + end, [IGNORED] * len(lead) + body.labels + end)

    def _segments(self, segments: Iterable[tuple[str, bool]], merge: bool) -> Tokens:
        """Stops well past the length limit, where one target stands for all that was not tokenised."""
        stream = TokenStream(self.tokenizer)
        for text, counts in segments:
            for index, piece in enumerate(pieces([text])):
                stream.add(piece, counts, merge or index > 0)
                if len(stream.input_ids) > self.seq_len + _UNSETTLED_TOKENS:
                    stream.add_ids([0], True)
                    return stream.take()
        return stream.take()

    def _lead(self, ids: list[int]) -> list[int]:
        return [] if ids[: len(self._leading_ids)] == self._leading_ids else self._leading_ids

    def _end(self, ids: list[int]) -> list[int]:
        eos = self.tokenizer.eos_token_id
        return [] if eos is None or ids[-1:] == [eos] else [eos]

    def _checked(self, ids: list[int], place: Place) -> list[int]:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            stray = min(ids) if min(ids) < 0 else max(ids)
            raise place.error(
                f"the token id {stray} is outside the model's vocabulary of {self.vocab_size:,}. "
                "Use the tokenizer that the model was trained with"
            )
        return ids

    @cached_property
    def _leading_ids(self) -> list[int]:
        return leading_ids(self.tokenizer)

    @cached_property
    def _chat_format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer)


@dataclass
class _Tally:
    count: int = 0
    first: Place | None = None

    def add(self, place: Place) -> None:
        self.count += 1
        self.first = self.first or place

    def report(self, what: str, notify: Notify) -> None:
        if self.first:
            notify(f"{self.count:,} {what} (first: {self.first}).")
