"""Examples to the sequences that the model trains on. Text is packed; any other row is one sequence, or a pair."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from outgrow.errors import InputError
from outgrow.llm.data.chat import ChatFormat, RenderedChat
from outgrow.llm.data.columns import Columns
from outgrow.llm.data.examples import (
    IGNORED,
    Chat,
    Completion,
    Document,
    Preference,
    TokenPair,
    TokenRow,
    Tokens,
    sequences_of,
)
from outgrow.llm.data.files import Location, Notify, Remarks
from outgrow.llm.data.reading import read_examples
from outgrow.llm.data.sources import data_files
from outgrow.llm.data.tokenising import (
    UNSETTLED_TOKENS,
    TokenStream,
    encode_bounded,
    leading_ids,
    pieces,
    shared_length,
)
from outgrow.llm.options import DataOptions

_LONGEST_MEASURED_PROMPT = 1 << 18  # tokens. A prompt past --seq-len is tokenised this far, to say what it needs.
_NO_TOOLS = (
    "call tools, which the chat template does not support (--chat-template chatml and plain do), and were skipped"
)


class Encoder:
    """Turns data files into sequences of at most `seq_len` tokens. Without a tokenizer, it takes only input_ids."""

    def __init__(self, tokenizer: Any, vocab_size: int, seq_len: int) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.seq_len = seq_len
        self.memory_bytes: int | None = None  # the budget, for files that can unpack to any size
        self.bypassed_template = False  # whether a prompt and completion were read for a model that has one
        self.chat_format: ChatFormat | None = None  # set by the first chat that is read
        self._leading_ids = [] if tokenizer is None else leading_ids(tokenizer)

    def sequences(self, sources: Path | Sequence[Path], options: DataOptions, notify: Notify) -> Iterator[TokenRow]:
        """The sequences that have a target, in order; for DPO, pairs of them. What was left out is reported last."""
        sources = [sources] if isinstance(sources, Path) else sources
        files = data_files(sources, options, notify)
        yield from self.encode_files(files, ", ".join(map(str, sources)), options, notify)

    def encode_files(self, files: list[Path], name: str, options: DataOptions, notify: Notify) -> Iterator[TokenRow]:
        """Like `sequences`, for files that have been found. `name` is what the user called them."""
        remarks = Remarks(notify)
        columns = Columns(options)
        packed: list[int] = []
        kept = 0
        needed_lengths: set[int] = set()  # the least and the most that skipped rows need
        for location, example in read_examples(files, options, columns, remarks, self.memory_bytes):
            if self.tokenizer is None and not isinstance(example, Tokens | TokenPair):
                raise location.error("the row is text, and the model has no tokenizer. Add its files or give input_ids")
            if isinstance(example, Document):
                for ids in self._document(example):
                    packed += self._checked(ids, location)
                    while len(packed) >= self.seq_len:
                        kept += 1
                        yield Tokens(packed[: self.seq_len], packed[: self.seq_len])
                        del packed[: self.seq_len]
                continue
            row = self._row(example, location, remarks)
            if row is None:
                continue
            fitted = [self._fitted(tokens, location) for tokens in sequences_of(row)]
            if not all(tokens.targets for tokens in fitted):
                remarks.add(f"have no target within --seq-len {self.seq_len} and were skipped", location)
                if all(tokens.targets for tokens in sequences_of(row)):
                    needed_lengths.add(max(map(_length_with_a_target, sequences_of(row))))
                    needed_lengths = {min(needed_lengths), max(needed_lengths)}
                continue
            if sum(tokens.targets for tokens in fitted) < row.targets:
                remarks.add(f"were cut to --seq-len {self.seq_len}; what remains of them counts", location)
            kept += 1
            yield TokenPair(*fitted) if isinstance(row, TokenPair) else fitted[0]

        lines = remarks.lines()
        if needed_lengths:
            lines.append(
                f"To reach its first target, the shortest of the skipped rows needs --seq-len {min(needed_lengths)} "
                f"or more, and the longest {max(needed_lengths)}."
            )
        if len(packed) > 1:
            yield Tokens(packed, packed)
        elif not kept:
            cause = " ".join(lines) or "it holds no text."
            if lines and not needed_lengths and "no target" in cause:
                cause += " A row needs a reply that is not empty."
            raise InputError(f"{name} gives nothing to learn from: {cause}")
        for line in lines:
            notify(line)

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

    def _row(
        self, example: Completion | Chat | Preference | TokenRow, location: Location, remarks: Remarks
    ) -> TokenRow | None:
        """The row's tokens, not yet cut to length. None if it must be skipped, which has been noted."""
        if isinstance(example, Tokens | TokenPair):
            return example
        if isinstance(example, Preference):
            return self._pair(example, location, remarks)
        example = self._as_learnt(example)
        if isinstance(example, Chat):
            rendered = self._render([example], location, remarks)
            return self._segments(self._chats().segments(rendered[0]), merge=True) if rendered else None
        if not example.completion.strip():
            return Tokens([], [])
        self.bypassed_template = bool(self.tokenizer.chat_template)
        # The prompt keeps the tokens that it will have when the model is given it alone.
        body = self._segments([(example.prompt, False), (example.completion, True)], merge=False)
        lead = self._lead(body.input_ids)
        end = self._end(body.input_ids)
        return Tokens(lead + body.input_ids + end, [IGNORED] * len(lead) + body.labels + end)

    def _pair(self, preference: Preference, location: Location, remarks: Remarks) -> TokenPair | None:
        """As TRL's DPOTrainer makes it: all counts from where either sequence parts from the prompt's own tokens."""
        if preference.chosen == preference.rejected:
            remarks.add("have the same reply as chosen and rejected, which teaches nothing", location)
        chosen = self._as_learnt(preference.chosen)
        rejected = self._as_learnt(preference.rejected)
        if isinstance(chosen, Chat) and isinstance(rejected, Chat):
            if not (rendered := self._render([chosen, rejected], location, remarks)):
                return None
            start = replace(chosen, messages=chosen.messages[: preference.shared_messages])
            prompt = self._chats().template.render(start, location, prompt=True)
            texts = [each.text for each in rendered]
        else:
            assert isinstance(chosen, Completion) and isinstance(rejected, Completion)
            self.bypassed_template = bool(self.tokenizer.chat_template)
            eos = self.tokenizer.eos_token or ""
            prompt = chosen.prompt
            texts = [prompt + each.completion.removesuffix(eos) + eos for each in (chosen, rejected)]
        specials = isinstance(chosen, Completion)
        prompt_ids = encode_bounded(self.tokenizer, prompt, _LONGEST_MEASURED_PROMPT, specials)
        most = max(self.seq_len, len(prompt_ids))
        sequences = [encode_bounded(self.tokenizer, text, most, specials) for text in texts]
        shared = min(shared_length(prompt_ids, ids) for ids in sequences)
        return TokenPair(*(Tokens(ids, [IGNORED] * shared + ids[shared:]) for ids in sequences))

    def _as_learnt(self, example: Completion | Chat) -> Completion | Chat:
        """Without a template, an instruction is a prompt with a blank line after each part, and a completion."""
        if isinstance(example, Completion) or not example.is_instruction or self.tokenizer.chat_template:
            return example
        texts = [message["content"] for message in example.messages]
        reply = texts.pop() if texts and example.messages[-1]["role"] == "assistant" else ""
        return Completion("".join(f"{text}\n\n" for text in texts), reply)

    def _chats(self) -> ChatFormat:
        self.chat_format = self.chat_format or ChatFormat(self.tokenizer)
        return self.chat_format

    def _render(self, chats: list[Chat], location: Location, remarks: Remarks) -> list[RenderedChat]:
        """A row's chats with their texts, or none if the template cannot show them. Notes all that it leaves out."""
        calls = [call for chat in chats for message in chat.messages for call in message.get("tool_calls", [])]
        if calls and self.tokenizer.chat_template and not self._chats().template.takes_calls:
            remarks.add(_NO_TOOLS, location)
            return []
        if not all(isinstance(call["function"]["arguments"], dict) for call in calls):
            remarks.add("have a tool call whose arguments are not a JSON object, and are learnt so", location)
        rendered = [self._chats().render(chat, location) for chat in chats]
        for what in dict.fromkeys(what for each in rendered for what in each.omissions()):
            remarks.add(f"hold {what} that the chat template leaves out", location)
        return rendered

    def _segments(self, segments: Iterable[tuple[str, bool]], merge: bool) -> Tokens:
        """The tokens of the segments, up to a target past `seq_len`. There, one more stands for all the rest."""
        stream = TokenStream(self.tokenizer)
        most = max(self.seq_len, _LONGEST_MEASURED_PROMPT)
        for text, counts in segments:
            for index, piece in enumerate(pieces([text])):
                stream.add(piece, counts, merge or index > 0)
                if counts:
                    most = self.seq_len
                if len(stream.input_ids) > most + UNSETTLED_TOKENS:
                    stream.add_ids([0], True)
                    return stream.take()
        return stream.take()

    def _lead(self, ids: list[int]) -> list[int]:
        return [] if ids[: len(self._leading_ids)] == self._leading_ids else self._leading_ids

    def _end(self, ids: list[int]) -> list[int]:
        eos = self.tokenizer.eos_token_id
        return [] if eos is None or ids[-1:] == [eos] else [eos]

    def _fitted(self, tokens: Tokens, location: Location) -> Tokens:
        return Tokens(self._checked(tokens.input_ids, location)[: self.seq_len], tokens.labels[: self.seq_len])

    def _checked(self, ids: list[int], location: Location) -> list[int]:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            stray = min(ids) if min(ids) < 0 else max(ids)
            raise location.error(
                f"the token id {stray} is outside the model's vocabulary of {self.vocab_size:,}. "
                "Use the tokenizer that the model was trained with"
            )
        return ids


def _length_with_a_target(tokens: Tokens) -> int:
    return next(length for length, label in enumerate(tokens.labels, 1) if length > 1 and label != IGNORED)
