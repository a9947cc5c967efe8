"""Token sequences on disk, read back by number. Memory use does not depend on how many there are."""

import struct
import tempfile
import zlib
from array import array
from contextlib import ExitStack, suppress
from pathlib import Path

from outgrow.errors import DiskError
from outgrow.llm.data.examples import IGNORED, Tokens

_SPAN = struct.Struct("qq")  # a sequence's first byte and its length in bytes


class TokenCache:
    """Four bytes a token: its id, complemented where it does not count. The files have no name to leave behind."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._count = self._nbytes = self._checksum = self.longest = self.targets = 0
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with ExitStack() as files:
                self._tokens, self._spans = (files.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(2))
                files.pop_all()
        except OSError as error:
            raise self._failure(error) from error

    def close(self) -> None:
        for file in (self._tokens, self._spans):
            with suppress(OSError):  # On a full disk, closing fails again to write what nobody will read.
                file.close()

    def __len__(self) -> int:
        return self._count

    @property
    def summary(self) -> str:
        """Equal for equal contents."""
        return f"{self._count:,} sequences with checksum {self._checksum:08x}"

    def append(self, tokens: Tokens) -> None:
        """All sequences are appended, and then flushed, before any is read."""
        pairs = zip(tokens.input_ids, tokens.labels, strict=True)
        data = array("i", [~token if label == IGNORED else token for token, label in pairs]).tobytes()
        try:
            self._tokens.write(data)
            self._spans.write(_SPAN.pack(self._nbytes, len(data)))
        except OSError as error:
            raise self._failure(error) from error
        self._checksum = zlib.crc32(_SPAN.pack(self._nbytes, len(data)) + data, self._checksum)
        self._count += 1
        self._nbytes += len(data)
        self.longest = max(self.longest, len(tokens.input_ids))
        self.targets += tokens.targets

    def flush(self) -> None:
        try:
            self._tokens.flush()
            self._spans.flush()
        except OSError as error:
            raise self._failure(error) from error

    def __getitem__(self, index: int) -> Tokens:
        if not 0 <= index < self._count:
            raise IndexError(index)
        self._spans.seek(index * _SPAN.size)
        start, nbytes = _SPAN.unpack(self._spans.read(_SPAN.size))
        self._tokens.seek(start)
        values = array("i", self._tokens.read(nbytes))
        return Tokens([max(value, ~value) for value in values], [value if value >= 0 else IGNORED for value in values])

    def _failure(self, error: OSError) -> DiskError:
        return DiskError(
            f"Cannot keep the tokenised data in {self._folder} (over {self._nbytes:,} bytes): {error.strerror}. "
            "Free some space or pass another --disk."
        )
