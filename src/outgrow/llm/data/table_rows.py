"""CSV and Parquet. A CSV cell is always text: 007, 1.50, NA and dates stay as they were typed."""

import csv
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from outgrow.errors import InputError
from outgrow.llm.data.columns import Columns, canonical
from outgrow.llm.data.records import MAX_ROW_CHARS, TOO_LONG, Place, Record, brief

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\ud800"  # decoded text never holds a lone surrogate
_HEADER_WITHIN_LINES = 50


def header_separator(line: str, columns: Columns) -> str | None:
    """The separator that makes `line` a header of usable columns, if one does."""
    cells = {s: next(csv.reader([line[:4096].rstrip("\n")], delimiter=s, skipinitialspace=True)) for s in _SEPARATORS}
    usable = [separator for separator, names in cells.items() if columns.suffice(names)]
    best = max(usable, key=lambda separator: len(cells[separator]), default=None)
    # A file of one column has no separator, and a spreadsheet may have left its commas unquoted.
    return _NO_SEPARATOR if best and len(cells[best]) == 1 else best


def csv_records(file: Path, text: IO[str], columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS + 1))
    header_line, header, separator = _find_header(file, text, columns)
    start, row_chars = header_line, 0

    def lines() -> Iterator[str]:
        nonlocal row_chars
        yield header
        while line := text.readline(MAX_ROW_CHARS + 1):
            row_chars += len(line)
            if row_chars > MAX_ROW_CHARS:
                raise Place(file, start).error(f"a quote is never closed, or {TOO_LONG}")
            # Outside a cell, these are the end-of-file mark of DOS and the end of a Markdown code block.
            if row_chars == len(line) and line.strip() in ("\x1a", "```"):
                yield "\n"
            else:
                yield line.removeprefix("\ufeff")

    padded = header.count(f"{separator} ") == header.count(separator) > 0
    reader = csv.reader(lines(), delimiter=separator, strict=True, skipinitialspace=padded)
    names: list[str] = []
    try:
        for cells in reader:
            place, start, row_chars = Place(file, start), header_line + reader.line_num, 0
            if not names:
                names = [canonical(cell) for cell in cells]
                if twice := next((n for n in names if n in columns.known and names.count(n) > 1), None):
                    raise place.error(f"two columns are called {twice}. Rename one")
            elif any(cell.strip() for cell in cells[len(names) :]):
                raise place.error(
                    f"the row has {len(cells)} cells and the header {len(names)}. "
                    f"Put quotes around cells that hold {separator!r}"
                )
            elif any(cell.strip() for cell in cells) and not _repeats_header(cells, names):
                yield Record(place, dict(zip(names, cells, strict=False)))
    except csv.Error as error:
        cause = "a quote is never closed" if "end of data" in str(error) else "text follows a closing quote"
        raise Place(file, start).error(f'{cause}. Inside a quoted cell, write a quote as ""') from None


def _repeats_header(cells: list[str], names: list[str]) -> bool:
    return len(cells) == len(names) > 1 and all(canonical(c[:256]) == n for c, n in zip(cells, names, strict=True))


def _find_header(file: Path, text: IO[str], columns: Columns) -> tuple[int, str, str]:
    first = None
    for number, line in enumerate(itertools.islice(iter(lambda: text.readline(1 << 16), ""), _HEADER_WITHIN_LINES), 1):
        if line.strip():
            first = first or (number, line.strip())
            if separator := header_separator(line, columns):
                return number, line, separator
    if first is None:
        raise InputError(f"{file} is empty. Add a header and rows.")
    raise Place(file, first[0]).error(f"found {brief(first[1])} and no header below it. {columns.advice}")


def parquet_records(file: Path, columns: Columns) -> Iterator[Record]:
    # Imported on demand: it adds some 30 MiB to the process, and its own allocator would keep 20 more.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    import pyarrow  # type: ignore[import-untyped]
    import pyarrow.parquet  # type: ignore[import-untyped]

    try:
        with pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
            names = table.schema_arrow.names
            if not columns.suffice(names):
                raise InputError(f"{file} has the columns {brief(names)}. {columns.advice}.")
            wanted = [name for name in names if canonical(name) in columns.known]
            batches = table.iter_batches(batch_size=16, columns=wanted, use_threads=False)
            rows = (batch.slice(index, 1) for batch in batches for index in range(len(batch)))
            for number, row in enumerate(rows, 1):
                place = Place(file, number, "row")
                if row.nbytes > 4 * MAX_ROW_CHARS:
                    raise place.error(TOO_LONG)
                yield Record(place, row.to_pylist()[0])
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise InputError(f"{file} is not a whole Parquet file ({error}). Write it again.") from None
    finally:
        pyarrow.default_memory_pool().release_unused()
