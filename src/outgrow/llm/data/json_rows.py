"""JSON Lines and JSON arrays, read as one thing: a stream of rows, with or without a list or an object around them.

The standard library parses every value that fits in the buffer, and this module finds where the next begins. A longer
list or object is entered and read member by member, so that a column that is not in use is never built in memory.

ijson cannot take this over: it refuses the NaN that Python writes, turns half a surrogate pair into "?", and respells
1e5 and 0.0000001, which a text column must keep as typed.
"""

import ast
import io
import json
import re
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import IO, Any

from outgrow.errors import InputError
from outgrow.llm.data.files import CHUNK, MAX_ROW_CHARS, TOO_LONG, Location, Rows, brief

MAX_DEPTH = 64
# Each takes up to 200 bytes. Whole numbers take about 40, so MAX_ROW_CHARS is limit enough for them.
MAX_VALUES = 250_000
_MAX_PYTHON_CELL_CHARS = 1 << 17  # Python's parser takes hundreds of bytes a character
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it"
_TOO_MANY = f"the row holds more than the limit of {MAX_VALUES:,} values other than whole numbers. Split it"
_LOOKAHEAD_CHARS = 1024
_WRAPPER_KEYS = ("data", "rows", "records", "examples", "items", "train")

_SPACE = re.compile(r"[ \t\r\n]+")
# Between rows: separators, the byte-order marks of joined files, comment lines, and Markdown's code fences.
_GAP = re.compile(r"[\s,\ufeff\x1a\x1e]+|(//|#).*\n|```\w*")
_CHAT = re.compile(r'\[\s*\{\s*"(role|from)"')
_LIST_OF_OBJECTS = re.compile(r"\[\s*\{")
_NUMBERS = re.compile(r"[-+.,\w \t\r\n]*\w(?=\s*,)")
_STRING_BODY = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)


class Number(float):
    """A JSON fraction that remembers its spelling, so that 1.50 in a text column stays 1.50."""

    __slots__ = ("spelling",)  # A __dict__ would add 350 bytes to each.

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def _object(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) != value:
            raise ValueError(f"the key {brief(key)} has two values")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=Number, parse_constant=lambda _: None)


def json_rows(text: IO[str], start: Location, uses: Callable[[str], bool], is_row: Callable[[Any], bool]) -> Rows:
    """The rows of a file. `uses` says whether a column is needed, and `is_row` whether some columns make a row."""
    scanner = _JsonScanner(text, start, uses)
    while first := scanner.peek(_GAP):
        if first == "[" and not scanner.match(_CHAT):
            yield from _listed_rows(scanner)
            continue
        location = scanner.location
        mark = scanner.mark()
        try:
            row = scanner.row()
        except InputError:
            # What is too long or broken as one row may be an object around many.
            scanner.rewind(mark)
            if first != "{" or not (yield from _wrapped_rows(scanner, is_row)):
                raise
            continue
        if isinstance(row, dict) and any(key.lower() in _WRAPPER_KEYS for key in row) and not is_row(row):
            scanner.rewind(mark)
            if (yield from _wrapped_rows(scanner, is_row)):
                continue
        yield location, row


def _listed_rows(scanner: "_JsonScanner") -> Rows:
    scanner.advance(1)
    while (first := scanner.peek(_GAP)) != "]":
        if not first:
            raise scanner.location.error("the file ends before its closing ]. It may have been cut short")
        yield scanner.location, scanner.row()
    scanner.advance(1)


def _wrapped_rows(
    scanner: "_JsonScanner", is_row: Callable[[Any], bool]
) -> Generator[tuple[Location, Any], None, bool]:
    """The rows in an object such as {"version": 1, "data": [...]}. Returns whether the object was of that kind."""
    location = scanner.location
    keys: list[str] = []
    lists: list[str] = []
    found = False
    scanner.begin_row()
    for key in scanner.members():
        keys.append(key)
        if scanner.match(_LIST_OF_OBJECTS):
            lists.append(key)
        holds_rows = lists[-1:] == [key] and key.lower() in _WRAPPER_KEYS
        if holds_rows and is_row(keys):
            return False
        if len(lists) > 1 and (found or holds_rows):
            raise location.error(f"the object holds the lists {brief(lists)}. Save the one to learn from by itself")
        if holds_rows:
            yield from _listed_rows(scanner)
            scanner.begin_row()
            found = True
        else:
            scanner.value(depth=1, keep=False)
    return found and not is_row(keys)


def json_cell(cell: str, location: Location, name: str) -> Any:
    """A list or object kept as text: as JSON, or as Python prints it, which is how pandas saves one in a cell."""
    if len(cell) <= _MAX_PYTHON_CELL_CHARS and re.match(r"\s*(\[?\{|\[\[)'", cell):
        cell = _python_as_json(cell)
    try:
        return json_value(cell, location)
    except InputError as error:
        cause = str(error).removeprefix(f"{location}: ").removeprefix("the row is ").partition(". ")[0]
        raise location.error(f"{name} must be a JSON list, and {brief(cell)} is not: {cause}") from None


def json_value(text: str, location: Location) -> Any:
    """The one value in `text`, within the limits of a row."""
    scanner = _JsonScanner(io.StringIO(text), location, lambda _: True)
    value = scanner.row()
    if scanner.peek():
        raise scanner.invalid("Extra data")
    return value


def _python_as_json(cell: str) -> str:
    try:
        with warnings.catch_warnings(action="error"):
            return json.dumps(ast.literal_eval(cell.strip()))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return cell


class _JsonScanner:
    """A position in a JSON text, with a bounded buffer of what follows, and the limits of the row being read."""

    def __init__(self, text: IO[str], start: Location, uses: Callable[[str], bool]) -> None:
        self.location = start
        self._text = text
        self._uses = uses
        self._buffer = ""
        self._at = 0
        self._buffer_end = text.tell()
        self._row: Location | None = None
        self._row_chars = self._row_values = 0

    def peek(self, gap: re.Pattern[str] = _SPACE) -> str:
        """Moves past any gap, and returns the next character, or "" at the end."""
        while True:
            while len(self._buffer) - self._at < _LOOKAHEAD_CHARS and self._read_more():
                pass
            if not (length := self.match(gap)):
                return self._buffer[self._at : self._at + 1]
            self.advance(length)

    def match(self, pattern: re.Pattern[str]) -> int:
        """The length of what `pattern` matches here."""
        found = pattern.match(self._buffer, self._at)
        return found.end() - self._at if found else 0

    def advance(self, length: int) -> str:
        """Moves on, and returns the text that was passed."""
        passed = self._buffer[self._at : self._at + length]
        self._at += length
        if lines := passed.count("\n"):
            self.location = Location(self.location.file, self.location.number + lines, self.location.unit)
        self._row_chars += length
        if self._row and self._row_chars > MAX_ROW_CHARS:
            raise self._error(TOO_LONG)
        return passed

    def mark(self) -> tuple[str, int, int, Location]:
        return self._buffer, self._at, self._buffer_end, self.location

    def rewind(self, mark: tuple[str, int, int, Location]) -> None:
        end = self._buffer_end
        self._buffer, self._at, self._buffer_end, self.location = mark
        self._row = None
        if end != self._buffer_end:
            self._text.seek(self._buffer_end)

    def begin_row(self) -> None:
        self._row = self.location
        self._row_chars = self._row_values = 0

    def row(self) -> Any:
        self.begin_row()
        value = self.value(depth=0, keep=True)
        self._row = None
        return value

    def value(self, depth: int, keep: bool) -> Any:
        """The next value, which lies `depth` levels inside its row. Without `keep`, it is checked and gives `...`."""
        first = self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
                self.advance(end - self._at)
                self._count(value, depth, keep)
                break
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if is_cut and first in '"[{' and len(self._buffer) - self._at >= CHUNK:
                    value = self._long_value(first, depth, keep)
                    break
                if not (is_cut and self._read_more()):
                    raise self.invalid(error.msg, error.doc[error.pos : error.pos + 20]) from None
            except (ValueError, RecursionError) as error:
                raise self._refusal(error) from None
        return value if keep else ...

    def members(self) -> Iterator[str]:
        """Enters a list or object, and stops at the start of each value, with its key. The caller reads the value."""
        closer = "]" if self.advance(1) == "[" else "}"
        if self.peek() == closer:
            self.advance(1)
            return
        while True:
            key = ""
            if closer == "}":
                if self.peek() != '"':
                    raise self.invalid("Expecting property name enclosed in double quotes")
                key = self.value(depth=0, keep=True)
                self._expect(":")
            self.peek()
            yield key
            if self._expect("," + closer) == closer:
                return

    def invalid(self, cause: str, near: str | None = None) -> InputError:
        near = self._buffer[self._at : self._at + 20] if near is None else near
        where = brief(near) if near else "the end of the file"
        return self._error(f"the row is not valid JSON ({cause.removesuffix(' at')} at {where}). Mend or remove it")

    def _long_value(self, first: str, depth: int, keep: bool) -> Any:
        self._count("" if first == '"' else [], depth, keep)
        try:
            if first == '"':
                return self._long_string()
            if first == "[":
                return self._long_list(depth, keep)
            # Of a row's columns that are not in use, only lists and objects are worth leaving out.
            wanted = ((key, depth or self._uses(key) or self.peek() not in "[{") for key in self.members())
            return _object((key, self.value(depth + 1, keep and bool(is_wanted))) for key, is_wanted in wanted)
        except ValueError as error:
            raise self._refusal(error) from None

    def _long_string(self) -> Any:
        parts = [self.advance(1)]
        while True:
            parts.append(self.advance(self.match(_STRING_BODY)))
            if self._buffer.startswith('"', self._at):
                break
            if not self._read_more():
                raise self.invalid("Unterminated string", "")
        text = "".join([*parts, self.advance(1)])
        del parts
        return _DECODER.decode(text)

    def _long_list(self, depth: int, keep: bool) -> list[Any]:
        items: list[Any] = []
        for _ in self.members():
            length = self.match(_NUMBERS)  # These are parsed a buffer at a time, for speed.
            if length and keep:
                numbers = _DECODER.decode(f"[{self.advance(length)}]")
                self._count(numbers, depth, keep)
                items += numbers
            elif length:
                json.loads(f"[{self.advance(length)}]")
            elif keep:
                items.append(self.value(depth + 1, keep))
            else:
                self.value(depth + 1, keep)
        return items

    def _count(self, value: Any, depth: int, keep: bool) -> None:
        """Holds a parsed value to the limits of its row."""
        level = [value]
        while level:
            self._row_values += len(level) if keep else 0
            containers = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
            depth += 1
            if containers and depth > MAX_DEPTH:
                raise self._error(_TOO_DEEP)
            level = [item for container in containers for item in container if type(item) is not int]
        if self._row_values > MAX_VALUES:
            raise self._error(_TOO_MANY)

    def _expect(self, characters: str) -> str:
        if self.peek() not in tuple(characters):
            raise self.invalid(f"Expecting {characters[0]!r} delimiter")
        return self.advance(1)

    def _refusal(self, error: Exception) -> InputError:
        if isinstance(error, InputError):
            return error
        if isinstance(error, json.JSONDecodeError):
            return self.invalid(error.msg, error.doc[error.pos : error.pos + 20])
        if isinstance(error, RecursionError):
            return self._error(_TOO_DEEP)
        return self._error(f"{str(error).partition(';')[0]}. Mend or remove the row")

    def _error(self, cause: str) -> InputError:
        return (self._row or self.location).error(cause)

    def _read_more(self) -> bool:
        if more := self._text.read(CHUNK):
            self._buffer = self._buffer[self._at :] + more
            self._at = 0
            self._buffer_end = self._text.tell()
        return bool(more)
