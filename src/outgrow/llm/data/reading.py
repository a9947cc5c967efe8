"""The one door through which data files are read. A CSV cell is always text: 007, 1.50 and NA stay as typed."""

import csv
import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from outgrow.errors import InputError
from outgrow.llm.data import files
from outgrow.llm.data.arrow_rows import ARROW_MAGIC, arrow_rows
from outgrow.llm.data.cells import canonical
from outgrow.llm.data.columns import Columns
from outgrow.llm.data.examples import Document, Example
from outgrow.llm.data.files import MAX_ROW_CHARS, TOO_LONG, Location, Notify, Remarks, Rows, brief
from outgrow.llm.data.json_rows import json_rows
from outgrow.llm.options import DataOptions, Format

_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\ud800"  # decoded text never holds a lone surrogate
_HEADER_WITHIN_LINES = 50
_MAX_HEADER_CHARS = 1 << 16
_MAX_CELLS = 1 << 16


def read_examples(
    paths: list[Path], options: DataOptions, columns: Columns, remarks: Remarks, memory_bytes: int | None = None
) -> Iterator[tuple[Location, Example]]:
    """Every example in the files, in order. A Document must be read before the next example is asked for."""
    for file in paths:
        rows_before = remarks.rows
        try:
            for location, row in _file_rows(file, options, columns, remarks.notify, memory_bytes):
                if example := columns.example(row, location, remarks):
                    yield location, example
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"Cannot read {file}: {getattr(error, 'strerror', None) or error}.") from None
        if remarks.rows == rows_before and len(paths) > 1:
            remarks.notify(f"{file} holds no rows.")


def _file_rows(file: Path, options: DataOptions, columns: Columns, notify: Notify, memory_bytes: int | None) -> Rows:
    format = options.format or files.named_format(file)
    with files.open_bytes(file) as stream:
        head = stream.read(4096)
    if format == "parquet" or head.startswith(ARROW_MAGIC) or (format is None and head.startswith(b"PAR1")):
        yield from arrow_rows(file, columns, memory_bytes)
        return
    with files.open_text(file, files.encoding_of(file, head, options.encoding, notify)) as text:
        if options.format is None and format in (None, "text"):
            found = _format_by_content(text, columns)
            if format and found != format:
                raise Location(file, 1).error(
                    f"this is named as text but looks like {found.upper()}. Pass --format {found} or text"
                )
            format = found
        if format == "text":
            yield Location(file, 1), Document(files.text_chunks(text))
        elif format == "json":
            yield from json_rows(text, Location(file, 1), columns.uses, columns.suffice)
        else:
            yield from _csv_rows(file, text, columns)


def _format_by_content(text: IO[str], columns: Columns) -> Format:
    start = text.tell()
    head = text.read(4096).lstrip()
    text.seek(start)
    if _JSON_START.match(head):
        return "json"
    separator = head and _header_separator(head.partition("\n")[0], columns)
    return "csv" if separator and separator in head else "text"


def _header_separator(line: str, columns: Columns) -> str | None:
    """The separator that makes `line` a header of usable columns, if one does."""
    cells = {s: next(csv.reader([line.rstrip("\n")], delimiter=s, skipinitialspace=True)) for s in _SEPARATORS}
    usable = [separator for separator, names in cells.items() if columns.suffice(names)]
    best = max(usable, key=lambda separator: len(cells[separator]), default=None)
    # A file of one column has no separator, and a spreadsheet may have left its commas unquoted.
    return _NO_SEPARATOR if best and len(cells[best]) == 1 else best


def _csv_rows(file: Path, text: IO[str], columns: Columns) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS + 1))
    header_line, header, separator = _find_header(file, text, columns)
    start = header_line
    row_chars = row_cells = 0
    cell_pattern = re.compile(f'(?: *"(?:[^"]++|"")*+"?|[^{separator}]*+)(?:[{separator}]|(?P<last>$))')

    def lines() -> Iterator[str]:
        nonlocal row_chars, row_cells
        yield header
        while line := text.readline(MAX_ROW_CHARS + 1):
            row_chars += len(line)
            if row_chars > MAX_ROW_CHARS:
                raise Location(file, start).error(f"a quote is never closed, or {TOO_LONG}")
            if row_chars > _MAX_CELLS:
                # The csv module would make them all, at 80 bytes each. A row's later lines begin inside quotes.
                cells = cell_pattern.finditer(line if row_chars == len(line) else f'"{line}')
                row_cells += sum(match["last"] is None for match in itertools.islice(cells, _MAX_CELLS + 1))
                if row_cells > _MAX_CELLS:
                    raise Location(file, start).error(f"the row has over {_MAX_CELLS:,} cells. Remove unused columns")
            # Outside a cell, these are the end-of-file mark of DOS and the end of a Markdown code block.
            if row_chars == len(line) < 16 and line.strip() in ("\x1a", "```"):
                line = "\n"
            yield line.removeprefix("\ufeff")

    padded = header.count(f"{separator} ") == header.count(separator) > 0
    reader = csv.reader(lines(), delimiter=separator, strict=True, skipinitialspace=padded)
    names: list[str] = []
    try:
        for cells in reader:
            location = Location(file, start)
            start = header_line + reader.line_num
            row_chars = row_cells = 0
            if not names:
                names = [canonical(cell) for cell in cells]
                if twice := next((n for n in names if n in columns.known and names.count(n) > 1), None):
                    raise location.error(f"two columns are called {twice}. Rename one")
            elif any(cell.strip() for cell in cells[len(names) :]):
                raise location.error(
                    f"the row has {len(cells)} cells and the header {len(names)}. "
                    f"Put quotes around cells that hold {separator!r}"
                )
            elif any(cell.strip() for cell in cells) and not _repeats_header(cells, names):
                yield location, dict(zip(names, cells, strict=False))
    except csv.Error as error:
        cause = "a quote is never closed" if "end of data" in str(error) else "text follows a closing quote"
        raise Location(file, start).error(f'{cause}. Inside a quoted cell, write a quote as ""') from None


def _repeats_header(cells: list[str], names: list[str]) -> bool:
    return len(cells) == len(names) > 1 and all(canonical(c[:256]) == n for c, n in zip(cells, names, strict=True))


def _find_header(file: Path, text: IO[str], columns: Columns) -> tuple[int, str, str]:
    first = None
    for number in range(1, _HEADER_WITHIN_LINES + 1):
        line = text.readline(_MAX_HEADER_CHARS)
        if line.strip():
            first = first or (number, line.strip())
            if separator := _header_separator(line, columns):
                if len(line) == _MAX_HEADER_CHARS:
                    raise Location(file, number).error(
                        f"the header is over the limit of {_MAX_HEADER_CHARS:,} characters. Remove unused columns"
                    )
                return number, line, separator
    if first is None:
        raise InputError(f"{file} is empty. Add a header and rows.")
    raise Location(file, first[0]).error(f"found {brief(first[1], 300)} and no header below it. {columns.advice}")
