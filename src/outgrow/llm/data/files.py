"""Finding data files, and opening them as text however they were saved."""

import codecs
import gzip
import io
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, cast

from outgrow.errors import InputError
from outgrow.llm.data.records import Place
from outgrow.llm.options import Format

CHUNK = 1 << 16
_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
# A data set's folder describes itself in these.
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict)(\.\w+)?|[.~].*|__macosx", re.IGNORECASE)
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[^\0-\x7f\udc80-\udcff]")
# Western European text has no such runs or bytes; other alphabets and other code pages do.
_NOT_WESTERN = re.compile("[\udc80-\udcff]{4}|[\udc81\udc8d\udc8f\udc90\udc9d]")

Notify = Callable[[str], None]


def data_files(path: Path, notify: Notify, any_name: bool = False) -> list[Path]:
    """The file itself, or the data files under a folder in the order of their names."""
    if os.path.isfile(path):
        return [path]
    if not os.path.isdir(path):
        if os.path.exists(path):
            raise InputError(f"{path} is not a regular file, and data is read more than once. Save it to a file.")
        raise InputError(f"There is no data file or folder {str(path)!r}. Check the path.")
    found = sorted(
        file
        for file in path.rglob("*")
        if file.is_file() and not any(map(_NOT_DATA.fullmatch, file.relative_to(path).parts))
    )
    files = [file for file in found if any_name or named_format(file)]
    if not files:
        raise InputError(f"{path} holds no {', '.join(_FORMATS)} files. For other names, pass --format.")
    if len(files) < len(found):
        example = next(file for file in found if not named_format(file))
        notify(f"Passed over {len(found) - len(files):,} files of unknown format in {path}, such as {example.name}.")
    return files


def named_format(file: Path) -> Format | None:
    return _FORMATS.get(Path(file.name.lower().removesuffix(".gz")).suffix)


def open_bytes(file: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(file)) if file.suffix.lower() == ".gz" else file.open("rb")


def open_text(file: Path, encoding: str, errors: str = "strict") -> IO[str]:
    """Every kind of line end reads as a newline."""
    text = io.TextIOWrapper(open_bytes(file), encoding, errors)
    if text.read(1) != "\ufeff":
        text.seek(0)
    return text


def encoding_of(file: Path, given: str | None, notify: Notify) -> str:
    """An encoding that decodes the whole file: the marked one, the given one, UTF-8, or else Windows-1252."""
    with open_bytes(file) as stream:
        head = stream.read(4096)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF-")):
        raise InputError(f"{file} is a spreadsheet, document or archive. Save its content as CSV or plain text.")
    encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), given)
    even, odd = head[::2].count(0), head[1::2].count(0)
    if encoding is None and max(even, odd) > len(head) // 16 + 4 * min(even, odd):
        encoding = "utf-16-be" if even > odd else "utf-16-le"
    if encoding is None and (place := _find(file, "utf-8", _UNDECODED)):
        if _find(file, "utf-8", _DECODED) or _find(file, "utf-8", _NOT_WESTERN):
            raise place.error("the text is not UTF-8. Save it as UTF-8, or pass --encoding (cp1251, shift_jis, ...)")
        notify(f"{file} is not UTF-8 and was read as Windows-1252. If that is wrong, pass --encoding.")
        encoding = "cp1252"
    encoding = encoding or "utf-8"
    if place := _find(file, encoding, re.compile("[\0\udc80-\udcff]")):
        raise place.error(f"a NUL or other bytes that are not {encoding} text. Remove them, or pass --encoding")
    return encoding


def _chunks(text: IO[str]) -> Iterator[str]:
    return iter(lambda: text.read(CHUNK), "")


def document(text: IO[str]) -> Iterator[str]:
    """A text file in chunks, less the blank lines at its end."""
    blank = ""
    for chunk in _chunks(text):
        chunk = blank + chunk
        body = chunk.rstrip() if len(blank) < CHUNK else chunk
        yield body
        blank = chunk[len(body) :]
    yield "".join(blank.partition("\n")[:2])


def _find(file: Path, encoding: str, pattern: re.Pattern[str]) -> Place | None:
    line = 1
    try:
        with open_text(file, encoding, "surrogateescape") as text:
            for chunk in _chunks(text):
                if match := pattern.search(chunk):
                    return Place(file, line + chunk.count("\n", 0, match.start()))
                line += chunk.count("\n")
    except UnicodeError:
        return Place(file, line, "at or after line")
    return None
