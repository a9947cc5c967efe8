"""The one door through which data files are read."""

import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from outgrow.errors import InputError
from outgrow.llm.data.columns import Columns
from outgrow.llm.data.examples import Example, Text, example_of
from outgrow.llm.data.files import Notify, data_files, document, encoding_of, named_format, open_bytes, open_text
from outgrow.llm.data.json_rows import json_records
from outgrow.llm.data.records import Place, Record
from outgrow.llm.data.table_rows import csv_records, header_separator, parquet_records
from outgrow.llm.options import DataOptions, Format

_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def read_examples(path: Path, options: DataOptions, notify: Notify) -> Iterator[tuple[Place, Example]]:
    """Every example under `path`, in order. A Text must be read before the next example is asked for."""
    columns = Columns(options)
    for file in data_files(path, notify, any_name=options.format is not None):
        try:
            yield from _file_examples(file, options, columns, notify)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"Cannot read {file}: {getattr(error, 'strerror', None) or error}.") from None


def _file_examples(
    file: Path, options: DataOptions, columns: Columns, notify: Notify
) -> Iterator[tuple[Place, Example]]:
    with open_bytes(file) as stream:
        magic = stream.read(4)
    format = options.format or named_format(file) or ("parquet" if magic == b"PAR1" else None)
    if format == "parquet":
        yield from _examples(parquet_records(file, columns), columns)
        return
    encoding = encoding_of(file, options.encoding, notify)
    if options.format is None and format in (None, "text"):
        format = _format_by_content(file, encoding, format, columns)
    with open_text(file, encoding) as text:
        if format == "text":
            yield Place(file, 1), Text(document(text))
        else:
            records = json_records(file, text) if format == "json" else csv_records(file, text, columns)
            yield from _examples(records, columns)


def _examples(records: Iterator[Record], columns: Columns) -> Iterator[tuple[Place, Example]]:
    return ((record.place, example) for record in records if (example := example_of(record, columns)))


def _format_by_content(file: Path, encoding: str, named: Format | None, columns: Columns) -> Format:
    with open_text(file, encoding) as text:
        head = text.read(4096).lstrip()
    separator = header_separator(head.partition("\n")[0], columns) if head else None
    rows: Format | None = "json" if _JSON_START.match(head) else "csv" if separator and separator in head else None
    if rows and named:
        raise Place(file, 1).error(f"this is named as text but looks like {rows.upper()}. Pass --format {rows} or text")
    return rows or "text"
