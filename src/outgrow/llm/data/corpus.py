"""A job's token sequences, kept on disk and read back by number. Memory use does not depend on how many there are."""

import math
import re
import struct
import tempfile
import time
import zlib
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, Any, Literal

from outgrow.errors import DiskError, InputError
from outgrow.llm.data.cache import CacheEntry
from outgrow.llm.data.examples import IGNORED, TokenPair, TokenRow, Tokens, sequences_of
from outgrow.llm.data.files import Notify
from outgrow.llm.data.sequences import Encoder
from outgrow.llm.data.sources import data_files
from outgrow.llm.options import JobOptions

_SPAN = struct.Struct("qq")  # a sequence's first byte and its length in bytes
_PARTS = ("training", "held_out")
_QUIET_SECONDS = 15
_FEW_STEPS = 20


@dataclass
class TokenCounts:
    rows: int = 0
    sequences: int = 0
    tokens: int = 0
    targets: int = 0
    longest: int = 0
    checksum: int = 0


class TokenCache:
    """A list of sequences, or of pairs of them, in two files: their tokens, and where each sequence lies.

    A token is 4 bytes: its id, complemented where it does not count.
    """

    def __init__(self, tokens: IO[bytes], spans: IO[bytes], counts: TokenCounts) -> None:
        self.tokens_file = tokens
        self.spans_file = spans
        self.counts = counts

    @classmethod
    def empty(cls, folder: Path) -> "TokenCache":
        """A new one, in files that have no name to leave behind."""
        folder.mkdir(parents=True, exist_ok=True)
        return cls(tempfile.TemporaryFile(dir=folder), tempfile.TemporaryFile(dir=folder), TokenCounts())

    def close(self) -> None:
        for file in (self.tokens_file, self.spans_file):
            with suppress(OSError):  # On a full disk, closing fails again to write what nobody will read.
                file.close()

    def __len__(self) -> int:
        return self.counts.rows

    @property
    def longest(self) -> int:
        return self.counts.longest

    @property
    def targets(self) -> int:
        return self.counts.targets

    @property
    def holds_pairs(self) -> bool:
        return self.counts.sequences > self.counts.rows

    @property
    def summary(self) -> str:
        """A description that is equal for equal contents. Checkpoints store it."""
        return f"{len(self):,} {'pairs' if self.holds_pairs else 'sequences'} with checksum {self.counts.checksum:08x}"

    def append(self, row: TokenRow) -> None:
        """Adds a row. All are appended, and then flushed, before any is read."""
        counts = self.counts
        for tokens in sequences_of(row):
            pairs = zip(tokens.input_ids, tokens.labels, strict=True)
            data = array("i", [~token if label == IGNORED else token for token, label in pairs]).tobytes()
            span = _SPAN.pack(4 * counts.tokens, len(data))
            self.tokens_file.write(data)
            self.spans_file.write(span)
            counts.checksum = zlib.crc32(span + data, counts.checksum)
            counts.sequences += 1
            counts.tokens += tokens.length
        counts.rows += 1
        counts.targets += row.targets
        counts.longest = max(counts.longest, row.length)

    def flush(self) -> None:
        self.tokens_file.flush()
        self.spans_file.flush()

    def __getitem__(self, index: int) -> TokenRow:
        if not 0 <= index < len(self):
            raise IndexError(index)
        if self.holds_pairs:
            return TokenPair(self._sequence(2 * index), self._sequence(2 * index + 1))
        return self._sequence(index)

    def _sequence(self, index: int) -> Tokens:
        self.spans_file.seek(index * _SPAN.size)
        start, nbytes = _SPAN.unpack(self.spans_file.read(_SPAN.size))
        self.tokens_file.seek(start)
        values = array("i", self.tokens_file.read(nbytes))
        return Tokens([max(value, ~value) for value in values], [value if value >= 0 else IGNORED for value in values])


@dataclass
class Corpus:
    """The rows to train on and those held out, with what a plan and a model need to know of them."""

    training: TokenCache
    held_out: TokenCache
    reply_end_id: int | None = None
    """The special token that ends a reply, if the data holds a chat and its template has one."""

    @property
    def task(self) -> Literal["sft", "dpo"]:
        return "dpo" if self.training.holds_pairs else "sft"

    @property
    def longest(self) -> int:
        return max(self.training.longest, self.held_out.longest)

    @property
    def mean_length(self) -> float:
        parts = (self.training.counts, self.held_out.counts)
        return sum(part.tokens for part in parts) / sum(part.sequences for part in parts)

    def close(self) -> None:
        self.training.close()
        self.held_out.close()


def load_corpus(
    options: JobOptions, encoder: Encoder, folder: Path, notify: Notify, memory_bytes: int | None = None
) -> Corpus:
    """Takes the data from the cache, or tokenises it into `folder`, and says what a user should know of it.

    `memory_bytes` is this process's budget.
    """
    assert options.data
    encoder.memory_bytes = memory_bytes
    sources = [options.data] if isinstance(options.data, Path) else options.data
    files = data_files(sources, options.reading, notify)
    eval_files = data_files([options.eval], options.reading, notify) if isinstance(options.eval, Path) else []
    share = options.eval if isinstance(options.eval, float) else 0.0
    entry = CacheEntry.of(files + eval_files, encoder, options.reading, (len(files), share))
    remarks: list[str] = []

    def remember(remark: str) -> None:
        remarks.append(remark)
        notify(remark)

    with entry.turn() if entry else nullcontext():
        if entry and (saved := entry.load()):
            corpus = _restore(*saved, files + eval_files, notify)
        else:
            with ExitStack() as on_error, _naming_disk_errors(folder):
                training = on_error.enter_context(closing(TokenCache.empty(folder)))
                corpus = Corpus(training, on_error.enter_context(closing(TokenCache.empty(folder))))
                rows = encoder.encode_files(files, ", ".join(map(str, sources)), options.reading, remember)
                _divide(rows, corpus, share, notify)
                if eval_files:
                    reading = options.reading if corpus.task == "sft" else replace(options.reading, task="dpo")
                    _hold_out(encoder.encode_files(eval_files, str(options.eval), reading, remember), corpus)
                corpus.training.flush()
                corpus.held_out.flush()
                on_error.pop_all()
            _check_reply_format(encoder, corpus, remember)
            if entry:
                _store(entry, corpus, remarks, files + eval_files)
    _describe(corpus, options, notify)
    return corpus


def _divide(rows: Iterator[TokenRow], corpus: Corpus, share: float, notify: Notify) -> None:
    """Holds out `share` of the rows, evenly spaced, so that a sorted file is sampled throughout."""
    spoke = time.monotonic()
    for seen, row in enumerate(rows, 1):
        if time.monotonic() > spoke + _QUIET_SECONDS:
            notify(f"Tokenising: {seen:,} sequences so far.")
            spoke = time.monotonic()
        is_held_out = len(corpus.held_out) + 1 <= seen * share + 1e-9 < seen
        (corpus.held_out if is_held_out else corpus.training).append(row)
    if share and not corpus.held_out:
        count = len(corpus.training)
        raise InputError(f"--eval {share:g} holds out none of the {count:,} sequences. Pass a larger fraction.")


def _hold_out(rows: Iterator[TokenRow], corpus: Corpus) -> None:
    for row in rows:
        if isinstance(row, TokenPair) and corpus.task == "sft":
            raise InputError(
                "--eval holds preferences, and DATA does not. Pass --task sft to use their chosen replies."
            )
        corpus.held_out.append(row)


@contextmanager
def _naming_disk_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DiskError(
            f"Cannot keep the tokenised data, of 4 bytes a token, in {folder}: {error.strerror}. "
            "Free some space or pass another --disk."
        ) from error


def _check_reply_format(encoder: Encoder, corpus: Corpus, notify: Notify) -> None:
    """Finds the token that ends a reply, and says where the model will not reply as a chat model does."""
    if encoder.bypassed_template:
        notify("Prompts and completions are used without the chat template. Try the result with `generate --no-chat`.")
    last_id = encoder.chat_format.last_id_of_reply() if encoder.chat_format else None
    if last_id is None:
        return
    if last_id in encoder.tokenizer.get_added_vocab().values():
        corpus.reply_end_id = last_id
    else:
        notify("Replies end with no special token of this tokenizer, so they will run on. Try --chat-template plain.")


def _describe(corpus: Corpus, options: JobOptions, notify: Notify) -> None:
    training = corpus.training
    rows = "pairs" if corpus.task == "dpo" else "sequences"
    aside = f", and {len(corpus.held_out):,} held out" if corpus.held_out else ""
    notify(f"{len(training):,} {rows} with {training.targets:,} target tokens{aside}.")
    steps = math.ceil(len(training) / options.batch_size)
    if steps < _FEW_STEPS and options.steps is None and options.epochs is None:
        notify(f"One epoch of this data is {steps} step{'s' * (steps > 1)}, which teaches little. Try --epochs 3.")


def _store(entry: CacheEntry, corpus: Corpus, remarks: list[str], sources: list[Path]) -> None:
    # The same content may come under another name next time, so a remark names its file by number.
    for number, source in enumerate(sources):
        name = re.compile(rf"(?:^|(?<=first: )){re.escape(str(source))}(?=,? )")
        remarks = [name.sub(f"\0{number}\0", remark) for remark in remarks]
    files = {}
    facts: dict[str, Any] = {"remarks": remarks, "reply_end_id": corpus.reply_end_id}
    for part, cache in zip(_PARTS, (corpus.training, corpus.held_out), strict=True):
        files[f"{part}.tokens"] = cache.tokens_file
        files[f"{part}.spans"] = cache.spans_file
        facts[part] = asdict(cache.counts)
    entry.save(files, facts)


def _restore(files: dict[str, IO[bytes]], facts: Any, sources: list[Path], notify: Notify) -> Corpus:
    for remark in facts["remarks"]:
        notify(re.sub("\0(\\d+)\0", lambda number: str(sources[int(number[1])]), remark))
    training, held_out = (
        TokenCache(files[f"{part}.tokens"], files[f"{part}.spans"], TokenCounts(**facts[part])) for part in _PARTS
    )
    return Corpus(training, held_out, facts["reply_end_id"])
