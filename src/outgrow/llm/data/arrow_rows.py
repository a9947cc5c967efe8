"""Parquet and Arrow files, read by a process of its own under a memory limit.

A few kilobytes of Parquet can unpack to gigabytes, in one page or one list, and Arrow has no way to bound that. So this
module runs itself as a worker that the system refuses memory beyond the budget. The worker prints a line of JSON with
the file's columns, and then one for each row. A row therefore means what it would in a JSON file, and Arrow's libraries
leave memory with the worker.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import psutil

from outgrow import system
from outgrow.errors import InputError
from outgrow.llm.data.cells import canonical, is_blank
from outgrow.llm.data.columns import CONTENT_NAMES, UNREAD_CONTENT, Columns
from outgrow.llm.data.files import MAX_ROW_CHARS, TOO_LONG, Location, Rows, brief
from outgrow.llm.data.json_rows import Number, json_value
from outgrow.llm.data.sources import python_environment

ARROW_MAGIC = (b"ARROW1\0\0", b"\xff\xff\xff\xff")  # of a file, and of a stream, which `datasets` writes
_MIB = 1 << 20
_LEAST_ROOM_BYTES = 64 * _MIB  # enough for usual files, so that too small a budget is refused by the plan
_BATCH_ROWS = 16
# A column of text that is not in use is looked into only to see whether it is content.
_MOST_GLANCED_BYTES = 8 * _MIB  # in a row group
_GLANCED_CHARS = 1000
# The worker's exit statuses. Any other is taken for a lack of memory, of which Arrow can die in many ways.
_DAMAGED = 3
_ROW_TOO_LONG = 4


def arrow_rows(file: Path, columns: Columns, memory_bytes: int | None) -> Rows:
    """The rows of `file`. `memory_bytes` is the budget of this process and the worker together."""
    room = system.available_bytes()
    if memory_bytes is not None:
        room = min(room, memory_bytes - system.resident_bytes())
    with closing(_worker_lines(file, columns, room)) as lines:
        names, unread = json.loads(next(lines))
        if not columns.suffice(names):
            raise InputError(f"{file} has the columns {brief(names, 300)}. {columns.advice}.")
        for number, line in enumerate(lines, 1):
            location = Location(file, number, "row")
            row = json_value(line, location)
            if all(is_blank(cell) for name, cell in row.items() if columns.uses(name)):
                continue
            # A stored fraction has no spelling, so it cannot stand for text.
            row = {name: float(cell) if isinstance(cell, Number) else cell for name, cell in row.items()}
            yield location, row | dict.fromkeys(unread, UNREAD_CONTENT)


def _worker_lines(file: Path, columns: Columns, room: int) -> Generator[str, None, None]:
    command = [sys.executable, "-P", "-m", __name__, str(file), str(room), *columns.known]
    # Arrow's own allocator and NumPy's threads reserve far more than they use, and the limit counts that.
    environment = python_environment() | {"ARROW_DEFAULT_MEMORY_POOL": "system", "OPENBLAS_NUM_THREADS": "1"}
    number = 0
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, encoding="utf-8", env=environment) as worker,
    ):
        try:
            for line in worker.stdout or ():
                if line.endswith("\n"):
                    yield line
                    number += 1
            status = worker.wait()
        finally:
            worker.kill()
        errors.seek(0)
        cause = errors.read().strip().rpartition("\n")[2][:300]
    location = Location(file, max(number, 1), "row")
    if status == _DAMAGED:
        raise InputError(f"{file} is not a whole Parquet file or Arrow file ({cause}). Write it again.")
    if status == _ROW_TOO_LONG:
        raise location.error(TOO_LONG)
    if status:
        raise location._replace(unit="at or after row").error(
            f"the file unpacks to more than the {max(room, 0) // _MIB:,} MiB that memory leaves ({cause}). If no row "
            f"is over the limit of {MAX_ROW_CHARS:,} characters, write smaller row groups, or pass a larger --memory"
        )


def _work(file: str, room: int, wanted: list[str]) -> int:
    import pyarrow  # type: ignore[import-untyped]
    import pyarrow.parquet  # type: ignore[import-untyped]

    if sys.platform == "linux":
        import resource

        # A quarter is left to the parent, for the rows that it is given.
        allowed = max((room - system.resident_bytes()) * 3 // 4, _LEAST_ROOM_BYTES)
        limit = psutil.Process().memory_info().data + allowed
        if resource.getrlimit(resource.RLIMIT_DATA)[0] not in range(limit):
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        batches, used, glanced = _open(file, wanted)
        for batch in batches:
            for index in range(len(batch)):
                row = batch.slice(index, 1)
                if row.select(used).nbytes > 4 * MAX_ROW_CHARS:
                    return _ROW_TOO_LONG
                cells = _plain(row.select(used + glanced).to_pylist()[0])
                cells |= {name: cells[name][:_GLANCED_CHARS] for name in glanced if name in cells}
                line = json.dumps(cells, ensure_ascii=False, separators=(",", ":"))
                if len(line) > MAX_ROW_CHARS:
                    return _ROW_TOO_LONG
                print(line)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        print(" ".join(str(error).split()), file=sys.stderr)
        lacks_memory = isinstance(error, MemoryError) or "alloc" in str(error).lower()
        return 1 if lacks_memory else _DAMAGED
    return 0


def _open(file: str, wanted: list[str]) -> tuple[Iterable[Any], list[str], list[str]]:
    """The file's batches, its columns in use, and its other columns of text. Prints the first line."""
    import pyarrow
    import pyarrow.ipc  # type: ignore[import-untyped]
    import pyarrow.parquet

    with open(file, "rb") as stream:
        head = stream.read(8)
    large = set()
    if head.startswith(ARROW_MAGIC[0]):
        reader = pyarrow.ipc.open_file(pyarrow.OSFile(file))
        batches = map(reader.get_batch, range(reader.num_record_batches))
        schema = reader.schema
    elif head.startswith(ARROW_MAGIC[1]):
        batches = reader = pyarrow.ipc.open_stream(pyarrow.OSFile(file))
        schema = reader.schema
    else:
        reader = pyarrow.parquet.ParquetFile(file, buffer_size=_MIB, pre_buffer=False)
        schema = reader.schema_arrow
        for group in map(reader.metadata.row_group, range(reader.num_row_groups)):
            for chunk in map(group.column, range(group.num_columns)):
                if chunk.total_uncompressed_size > _MOST_GLANCED_BYTES:
                    large.add(chunk.path_in_schema)
    used = [name for name in schema.names if canonical(name) in wanted]
    others = [field for field in schema if field.name not in used]
    texts = [field.name for field in others if field.type in (pyarrow.string(), pyarrow.large_string())]
    glanced = [name for name in texts if name not in large]
    unread = [
        field.name
        for field in others
        if field.name not in glanced
        if field.name in texts or canonical(field.name) in CONTENT_NAMES or "role: " in str(field.type)
    ]
    print(json.dumps([schema.names, unread]), flush=True)
    if not head.startswith(ARROW_MAGIC):
        batches = reader.iter_batches(_BATCH_ROWS, columns=used + glanced, use_threads=False)
    return batches, used, glanced


def _plain(value: Any) -> Any:
    """The value as JSON would hold it. Arrow gives each object every key of its column, with null where it had none."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # a map
        return {str(key): _plain(item) for key, item in value}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [item if type(item) is int else _plain(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    # Bytes, a date or a decimal, in a form that cannot be taken for text.
    return {type(value).__name__: str(value[:20] if isinstance(value, bytes) else value)}


if __name__ == "__main__":
    sys.exit(_work(sys.argv[1], int(sys.argv[2]), sys.argv[3:]))
