"""JSON Lines and JSON arrays, read as one thing: a stream of values, with or without brackets around it.

The standard library parses each value, and this module only finds where the next begins. ijson cannot take that over:
it refuses the NaN that Python writes, turns half a surrogate pair into "?", and respells 1e5 and 0.0000001.
"""

import ast
import json
import re
import warnings
from pathlib import Path
from typing import IO, Any

from outgrow.llm.data.files import CHUNK, MAX_ROW_CHARS, TOO_LONG, Location, Rows, brief

MAX_DEPTH = 64
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it"
# Between rows: separators, the byte-order marks of joined files, comment lines, and Markdown's code fences.
_GAP = re.compile(r"[\s,\ufeff\x1a\x1e]+|(//|#).*\n|```\w*")
_WRAPPER = re.compile(r'\{\s*"(data|rows|records|examples|items|train)"\s*:\s*\[(?=\s*\{)', re.IGNORECASE)
_CHAT = re.compile(r'\[\s*\{\s*"(role|from)"')
_MAX_PYTHON_CELL_CHARS = 1 << 17  # Python's parser takes hundreds of bytes a character


class Number(float):
    """A JSON fraction that remembers its spelling, so that 1.50 in a text column stays 1.50."""

    __slots__ = ("spelling",)  # A __dict__ would add 350 bytes to each.

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) != value:
            raise ValueError(f"the key {brief(key)} has two values")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=Number, parse_constant=lambda _: None)


def json_rows(file: Path, text: IO[str]) -> Rows:
    stream = _JsonScanner(file, text)
    closers = ""  # the brackets that must still come
    while first := stream.next_character():
        if closers and first == closers[0]:
            stream.advance(1)
            closers = closers[1:]
        elif not closers and first == "[" and not stream.match(_CHAT):
            stream.advance(1)
            closers = "]"
        elif not closers and (length := stream.match(_WRAPPER)):
            stream.advance(length)
            closers = "]}"
        elif closers == "}":
            raise stream.location.error("more keys follow the list of rows. Keep only the list")
        else:
            yield stream.location, stream.value()
    if closers:
        raise stream.location.error(f"the file ends before its closing {closers[0]}. It may have been cut short")


def json_cell(cell: str, location: Location, column: str) -> Any:
    """A list that a table keeps in one cell: as JSON, or as Python prints it, which is how pandas saves one."""
    try:
        return _check_depth(_DECODER.decode(cell), location)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and (value := _python_list(cell)) is not None:
            return _check_depth(value, location)
        raise location.error(f"{column} must be a JSON list, and {brief(cell)} is not ({error})") from None


def _python_list(cell: str) -> list[Any] | None:
    if len(cell) > _MAX_PYTHON_CELL_CHARS or not cell.lstrip().startswith("[{'"):
        return None
    try:
        with warnings.catch_warnings(action="error"):
            value = ast.literal_eval(cell.strip())
        # Through JSON, so that it holds nothing that a JSON cell could not.
        return list(_DECODER.decode(json.dumps(value))) if isinstance(value, list) else None
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None


class _JsonScanner:
    def __init__(self, file: Path, text: IO[str]) -> None:
        self.location = Location(file, 1)
        self._text = text
        self._buffer = ""
        self._at = 0

    def next_character(self) -> str:
        while True:
            if len(self._buffer) - self._at < 1024:
                self._read_more()
            if not (gap := self.match(_GAP)):
                return self._buffer[self._at : self._at + 1]
            self.advance(gap)

    def match(self, pattern: re.Pattern[str]) -> int:
        found = pattern.match(self._buffer, self._at)
        return found.end() - self._at if found else 0

    def advance(self, length: int) -> None:
        if lines := self._buffer.count("\n", self._at, self._at + length):
            self.location = Location(self.location.file, self.location.number + lines)
        self._at += length

    def value(self) -> Any:
        location = self.location
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
                break
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if cut and len(self._buffer) - self._at > MAX_ROW_CHARS:
                    raise location.error(TOO_LONG) from None
                near = self._buffer[error.pos : error.pos + 20]
                if not (cut and self._read_more()):
                    cause = f"{error.msg.removesuffix(' at')} at {brief(near) if near else 'the end of the file'}"
                    raise location.error(f"the row is not valid JSON ({cause}). Mend or remove it") from None
            except RecursionError:
                raise location.error(_TOO_DEEP) from None
            except ValueError as error:
                raise location.error(f"{str(error).partition(';')[0]}. Mend or remove the row") from None
        if end - self._at > MAX_ROW_CHARS:
            raise location.error(TOO_LONG)
        self.advance(end - self._at)
        return _check_depth(value, location)

    def _read_more(self) -> bool:
        # Doubling keeps the repeated parsing of a long row linear.
        rest = self._buffer[self._at :]
        more = self._text.read(max(CHUNK, min(len(rest), MAX_ROW_CHARS + 1 - len(rest))))
        self._buffer = rest + more
        self._at = 0
        return bool(more)


def _check_depth(value: Any, location: Location) -> Any:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, (dict, list))]):
            return value
    raise location.error(_TOO_DEEP)
