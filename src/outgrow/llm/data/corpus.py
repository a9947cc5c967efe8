"""A job's token sequences, kept on disk and read back by number. Memory use does not depend on how many there are."""

import math
import struct
import tempfile
import time
import zlib
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from outgrow.errors import DiskError, InputError
from outgrow.llm.data.examples import IGNORED, Tokens
from outgrow.llm.data.files import Notify
from outgrow.llm.data.sequences import Encoder
from outgrow.llm.options import JobOptions

_SPAN = struct.Struct("qq")  # a sequence's first byte and its length in bytes
_QUIET_SECONDS = 15
_FEW_STEPS = 20


class TokenCache:
    """A list of sequences in two nameless files. A token is 4 bytes: its id, complemented where it does not count."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._count = self._nbytes = self._checksum = self.longest = self.targets = 0
        with self._writing():
            folder.mkdir(parents=True, exist_ok=True)
            self._tokens = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            self._spans = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def close(self) -> None:
        for file in (self._tokens, self._spans):
            with suppress(OSError):  # On a full disk, closing fails again to write what nobody will read.
                file.close()

    def __len__(self) -> int:
        return self._count

    @property
    def summary(self) -> str:
        """A description that is equal for equal contents. Checkpoints store it."""
        return f"{self._count:,} sequences with checksum {self._checksum:08x}"

    def append(self, tokens: Tokens) -> None:
        """Adds a sequence. All are appended, and then flushed, before any is read."""
        pairs = zip(tokens.input_ids, tokens.labels, strict=True)
        data = array("i", [~token if label == IGNORED else token for token, label in pairs]).tobytes()
        with self._writing():
            self._tokens.write(data)
            self._spans.write(_SPAN.pack(self._nbytes, len(data)))
        self._checksum = zlib.crc32(_SPAN.pack(self._nbytes, len(data)) + data, self._checksum)
        self._count += 1
        self._nbytes += len(data)
        self.longest = max(self.longest, tokens.length)
        self.targets += tokens.targets

    def flush(self) -> None:
        with self._writing():
            self._tokens.flush()
            self._spans.flush()

    def __getitem__(self, index: int) -> Tokens:
        if not 0 <= index < self._count:
            raise IndexError(index)
        self._spans.seek(index * _SPAN.size)
        start, nbytes = _SPAN.unpack(self._spans.read(_SPAN.size))
        self._tokens.seek(start)
        values = array("i", self._tokens.read(nbytes))
        return Tokens([max(value, ~value) for value in values], [value if value >= 0 else IGNORED for value in values])

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DiskError(
                f"Cannot keep the tokenised data in {self._folder} (over {self._nbytes:,} bytes): {error.strerror}. "
                "Free some space or pass another --disk."
            ) from error


class Corpus:
    """The sequences to train on and those held out, with what a plan and a model need to know of them."""

    def __init__(self, folder: Path) -> None:
        self.training = TokenCache(folder)
        self.held_out = TokenCache(folder)
        self.longest = 0
        self.mean_length = 0.0
        self.reply_end_id: int | None = None
        """The special token that ends a reply, if the data holds a chat and its template has one."""

    def close(self) -> None:
        self.training.close()
        self.held_out.close()


def load_corpus(
    options: JobOptions, encoder: Encoder, folder: Path, notify: Notify, memory_bytes: int | None = None
) -> Corpus:
    """Tokenises the data into `folder`, and says what a user should know of it. `memory_bytes` is the budget."""
    assert options.data is not None
    encoder.memory_bytes = memory_bytes
    corpus = Corpus(folder)
    training, held_out = corpus.training, corpus.held_out
    share = options.eval if isinstance(options.eval, float) else 0.0
    spoke = time.monotonic()
    for seen, tokens in enumerate(encoder.sequences(options.data, options.reading, notify), 1):
        corpus.mean_length += (tokens.length - corpus.mean_length) / seen
        if time.monotonic() > spoke + _QUIET_SECONDS:
            notify(f"Tokenising: {seen:,} sequences so far.")
            spoke = time.monotonic()
        # Evenly spaced, so that a sorted file is sampled throughout.
        is_held_out = len(held_out) + 1 <= seen * share + 1e-9 < seen
        (held_out if is_held_out else training).append(tokens)
    if isinstance(options.eval, Path):
        for tokens in encoder.sequences(options.eval, options.reading, notify):
            held_out.append(tokens)
    if share and not held_out:
        raise InputError(f"--eval {share:g} holds out none of the {len(training):,} sequences. Pass a larger fraction.")
    training.flush()
    held_out.flush()
    corpus.longest = max(training.longest, held_out.longest)

    aside = f", and {len(held_out):,} held out" if held_out else ""
    notify(f"{len(training):,} sequences with {training.targets:,} target tokens{aside}.")
    if encoder.bypassed_template:
        notify("Prompts and completions are used without the chat template. Try the result with `generate --no-chat`.")
    last_id = encoder.chat_format.last_id_of_reply() if encoder.chat_format else None
    if last_id is not None and last_id in encoder.tokenizer.get_added_vocab().values():
        corpus.reply_end_id = last_id
    elif last_id is not None:
        notify("Replies end with no special token of this tokenizer, so they will run on. Try --chat-template plain.")
    steps = math.ceil(len(training) / options.batch_size)
    if steps < _FEW_STEPS and options.steps is None and options.epochs is None:
        notify(f"One epoch of this data is {steps} step{'s' * (steps > 1)}, which teaches little. Try --epochs 3.")
    return corpus
