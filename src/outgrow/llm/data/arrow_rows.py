"""Parquet, read by a process of its own under a memory limit.

A few kilobytes of Parquet can unpack to gigabytes, in one page or one list, and Arrow has no way to bound that. So this
module runs itself as a worker that the system refuses memory beyond the budget. The worker prints a line of JSON with
the file's columns, and then one for each row. A row therefore means what it would in a JSON file, and Arrow's libraries
leave memory with the worker.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

import psutil

from outgrow import system
from outgrow.errors import InputError
from outgrow.llm.data.examples import Columns, canonical
from outgrow.llm.data.files import MAX_ROW_CHARS, TOO_LONG, Location, Rows, brief
from outgrow.llm.data.json_rows import Number, json_value

_MIB = 1 << 20
_LEAST_ROOM_BYTES = 64 * _MIB  # enough for usual files, so that too small a budget is refused by the plan
_BATCH_ROWS = 16
# The worker's exit statuses. Any other is taken for a lack of memory, of which Arrow can die in many ways.
_DAMAGED = 3
_ROW_TOO_LONG = 4


def parquet_rows(file: Path, columns: Columns, memory_bytes: int | None) -> Rows:
    """The rows of `file`. `memory_bytes` is the budget of this process and the worker together."""
    room = system.available_bytes()
    if memory_bytes is not None:
        room = min(room, memory_bytes - system.resident_bytes())
    with closing(_worker_lines(file, columns, room)) as lines:
        names = json.loads(next(lines))
        if not columns.suffice(names):
            raise InputError(f"{file} has the columns {brief(names, 300)}. {columns.advice}.")
        for number, line in enumerate(lines, 1):
            location = Location(file, number, "row")
            row = json_value(line, location)
            # A stored fraction has no spelling, so it cannot stand for text.
            yield location, {name: float(cell) if isinstance(cell, Number) else cell for name, cell in row.items()}


def _worker_lines(file: Path, columns: Columns, room: int) -> Generator[str, None, None]:
    command = [sys.executable, "-P", "-m", __name__, str(file), str(room), *columns.known]
    # Arrow's own allocator and NumPy's threads reserve far more than they use, and the limit counts that.
    settings = {"ARROW_DEFAULT_MEMORY_POOL": "system", "OPENBLAS_NUM_THREADS": "1", "PYTHONUTF8": "1"}
    environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join(sys.path)}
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
        raise InputError(f"{file} is not a whole Parquet file ({cause}). Write it again.")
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
        table = pyarrow.parquet.ParquetFile(file, buffer_size=_MIB, pre_buffer=False)
        names = table.schema_arrow.names
        print(json.dumps(names), flush=True)
        used = [name for name in names if canonical(name) in wanted]
        for batch in table.iter_batches(_BATCH_ROWS, columns=used, use_threads=False):
            for index in range(len(batch)):
                row = batch.slice(index, 1)
                if row.nbytes > 4 * MAX_ROW_CHARS:
                    return _ROW_TOO_LONG
                line = json.dumps(row.to_pylist()[0], ensure_ascii=False, separators=(",", ":"), default=_described)
                if len(line) > MAX_ROW_CHARS:
                    return _ROW_TOO_LONG
                print(line)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        print(" ".join(str(error).split()), file=sys.stderr)
        lacks_memory = isinstance(error, MemoryError) or "alloc" in str(error).lower()
        return 1 if lacks_memory else _DAMAGED
    return 0


def _described(value: Any) -> dict[str, str]:
    """Bytes, a date or a decimal, in a form that cannot be taken for text."""
    return {type(value).__name__: str(value[:20] if isinstance(value, bytes) else value)}


if __name__ == "__main__":
    sys.exit(_work(sys.argv[1], int(sys.argv[2]), sys.argv[3:]))
