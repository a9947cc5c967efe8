"""Reading stays in bounded memory as the kernel measures it, also on the way to a refusal."""

import gzip
import json
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the limit on the Parquet worker is Linux's")
MIB = 2**20
ROOM = 200 * MIB
READ = f"""
import json, pathlib, resource, sys
from outgrow import system
from outgrow.llm.data.columns import Columns
from outgrow.llm.data.files import Remarks
from outgrow.llm.data.reading import read_examples
from outgrow.llm.options import DataOptions
options = DataOptions()
before = system.resident_bytes()
try:
    rows = read_examples([pathlib.Path(sys.argv[1])], options, Columns(options), Remarks(print), before + {ROOM})
    result = f"{{sum(1 for _ in rows)}} rows"
except ValueError as error:
    result = str(error)
worker = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
print(json.dumps([result, system.peak_resident_bytes() - before + worker]))
"""


def read_in_a_process(path):
    result = json.loads(subprocess.check_output([sys.executable, "-c", READ, path]))
    path.unlink()
    return result


ROW = json.dumps({"text": "a" * 5000})
TEXTS = {
    "numbers.jsonl": (lambda: '{"text": "a", "embedding": [' + "0.5," * 2_000_000 + "1]}", "1 rows", 20),
    "boxes.jsonl": (lambda: '{"text": "a", "boxes": [' + "[[[[[[1]]]]]]," * 70_000 + "1]}", "1 rows", 20),
    "wrapped.json": (lambda: '{"version": 1, "data": [' + f"{ROW}," * 5000 + ROW + "]}", "5001 rows", 20),
    "tools.jsonl": (lambda: '{"text": "a", "tools": [' + "0.5," * 2_000_000 + "1]}", "250,000 values", 60),
    "cell.csv": (lambda: 'messages\n"[' + "0.5," * 1_000_000 + '1]"', "250,000 values", 100),
    "wide.csv": (lambda: "text,b\n" + "Ж," * 4_000_000, "over 65,536 cells", 60),
    "packed.jsonl.gz": (lambda: '{"text": "' + "a" * 40_000_000, "longer than the limit", 20),
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_huge_row_is_read_or_refused_in_little_memory(tmp_path, name):
    make, outcome, most_mib = TEXTS[name]
    content = make().encode()
    (tmp_path / name).write_bytes(gzip.compress(content, 1) if name.endswith(".gz") else content)
    result, peak = read_in_a_process(tmp_path / name)
    assert outcome in result and peak < most_mib * MIB


TABLES = {
    "cell": lambda: {"text": ["a" * 100_000_000]},
    "repeated-cell": lambda: {"text": pyarrow.DictionaryArray.from_arrays([0] * 16, ["a" * 20_000_000])},
}


@pytest.mark.parametrize("name", TABLES)
def test_parquet_that_unpacks_past_the_budget_is_refused_within_it(tmp_path, name):
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table(TABLES[name]()), path, compression="zstd", store_schema=False)
    result, peak = read_in_a_process(path)
    assert "row 1: the file unpacks to more than" in result and peak < ROOM
