"""Opening data files as text however they were saved, and telling the user about places in them."""

import gzip
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from outgrow.errors import InputError
from outgrow.llm.options import Format

MAX_ROW_CHARS = 8 << 20
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters. Split it, or put long text in a .txt"
CHUNK = 1 << 16
FORMATS: dict[str, Format] = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
# With errors="surrogateescape", a byte that cannot be decoded becomes one of U+DC80 to U+DCFF.
_UNDECODED = re.compile("[\udc80-\udcff]")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
# Read as UTF-8, Windows-1252 has no valid letter beyond ASCII, no run of four bad bytes, and none of these five.
_NOT_WESTERN = re.compile("[^\0-\x7f\udc80-\udcff]|[\udc80-\udcff]{4}|[\udc81\udc8d\udc8f\udc90\udc9d]")


class Location(NamedTuple):
    file: Path
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"

    def error(self, cause: str) -> InputError:
        return InputError(f"{self}: {cause}.")


Notify = Callable[[str], None]
Rows = Iterator[tuple[Location, Any]]


class Remarks:
    """What a user should know of the rows: for each remark, how many rows it applies to and where the first is."""

    def __init__(self, notify: Notify) -> None:
        self.notify = notify
        self.rows = 0
        self._counts = Counter[str]()
        self._first: dict[str, Location] = {}

    def add(self, remark: str, location: Location) -> None:
        """Notes one more row of which `remark` is true. It goes on from "3 of 10 rows"."""
        self._counts[remark] += 1
        self._first.setdefault(remark, location)

    def __len__(self) -> int:
        return len(self._counts)

    def __contains__(self, remark: str) -> bool:
        return remark in self._counts

    def lines(self) -> list[str]:
        return [
            f"{count:,} of {self.rows:,} rows {remark} (first: {self._first[remark]})."
            for remark, count in self._counts.items()
        ]


def brief(value: object, most_chars: int = 60) -> str:
    """A user's value, short enough for a message."""
    text = repr(value[:most_chars] if isinstance(value, str | list) else value)
    return text if len(text) <= most_chars else text[: most_chars - 3] + "..."


def named_format(file: Path) -> Format | None:
    return FORMATS.get(Path(file.name.lower().removesuffix(".gz")).suffix)


def open_bytes(file: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(file)) if file.suffix.lower() == ".gz" else file.open("rb")


def open_text(file: Path, encoding: str, errors: str = "strict") -> IO[str]:
    """The file as text, without a byte-order mark, and with every kind of line end as a newline."""
    text = io.TextIOWrapper(open_bytes(file), encoding, errors)
    if text.read(1) != "\ufeff":
        text.seek(0)
    return text


def encoding_of(file: Path, head: bytes, given: str | None, notify: Notify) -> str:
    """An encoding that decodes the whole file, which begins with `head`. A byte-order mark overrules `given`."""
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF-")):
        raise InputError(f"{file} is a spreadsheet, document or archive. Save its content as CSV or plain text.")
    encoding: str = json.detect_encoding(head)  # It looks at the first four bytes, and suits any text.
    if encoding in ("utf-8", "utf-16-le", "utf-16-be"):  # Without a byte-order mark, these are only guesses.
        encoding = given or _unmarked_encoding(file, head, notify)
    if location := _find(file, encoding, _NOT_TEXT):
        raise location.error(f"a NUL or other bytes that are not {encoding} text. Remove them, or pass --encoding")
    return encoding


def _unmarked_encoding(file: Path, head: bytes, notify: Notify) -> str:
    # No library does this part rightly. Of 496 small files that it reads, json.detect_encoding misread or refused 44,
    # charset-normalizer 28 and chardet 24, even when told the candidates: short UTF-16, UTF-8 with control characters,
    # Windows-1252 with few accents. The last two also take Cyrillic for Windows-1252, and chardet needs 34 MiB.
    even_nuls = head[::2].count(0)
    odd_nuls = head[1::2].count(0)
    if max(even_nuls, odd_nuls) > len(head) // 16 + 4 * min(even_nuls, odd_nuls):
        return "utf-16-be" if even_nuls > odd_nuls else "utf-16-le"
    if not (location := _find(file, "utf-8", _UNDECODED)):
        return "utf-8"
    if _find(file, "utf-8", _NOT_WESTERN):
        raise location.error("the text is not UTF-8. Save it as UTF-8, or pass --encoding (cp1251, shift_jis, ...)")
    notify(f"{file} is not UTF-8 and was read as Windows-1252. If that is wrong, pass --encoding.")
    return "cp1252"


def text_chunks(text: IO[str]) -> Iterator[str]:
    """A text file in chunks, less the blank lines at its end."""
    blank = ""
    while chunk := text.read(CHUNK):
        chunk = blank + chunk
        body = chunk.rstrip() if len(blank) < CHUNK else chunk
        yield body
        blank = chunk[len(body) :]
    yield "".join(blank.partition("\n")[:2])


def _find(file: Path, encoding: str, pattern: re.Pattern[str]) -> Location | None:
    line = 1
    try:
        with open_text(file, encoding, "surrogateescape") as text:
            while chunk := text.read(CHUNK):
                if match := pattern.search(chunk):
                    return Location(file, line + chunk.count("\n", 0, match.start()))
                line += chunk.count("\n")
    except UnicodeError:
        return Location(file, line, "at or after line")
    return None
