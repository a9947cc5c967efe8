"""Files as people save them give the result of a clean file, or an error that says where and why."""

import csv
import gzip
import io
import json
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outgrow.errors import InputError
from outgrow.llm.data import json_rows
from outgrow.llm.data.columns import Columns
from outgrow.llm.data.examples import Completion
from outgrow.llm.data.files import MAX_ROW_CHARS, Location, Remarks
from outgrow.llm.data.json_rows import MAX_DEPTH
from outgrow.llm.data.reading import read_examples
from outgrow.llm.options import DataOptions

PAIRS = [("Café; “5 €”?", 'It is "fine", really'), ("two\nlines", "00742"), ("price", "1.50"), ("missing", "NA")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=PAIRS, header=("prompt", "completion"), **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows([header, *rows])
    return out.getvalue()


def parquet(rows):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out, row_group_size=3)
    return out.getvalue()


def arrow(rows):
    out, table = io.BytesIO(), pyarrow.Table.from_pylist(rows)
    with pyarrow.ipc.new_file(out, table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    return out.getvalue()


def examples(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [example for _, example in read_examples([path], DataOptions(), Columns(DataOptions()), Remarks(print))]


SAVED = {
    "clean.jsonl": JSONL,
    "joined.jsonl": "\ufeff" + JSONL.replace("\n", "\n\n\ufeff", 1),
    "pasted.jsonl": f"```json\n// exported\n{JSONL}```",
    "keys.jsonl": JSONL.replace('"prompt"', '" Prompt"').replace('"1.50"', "1.50") + "{}\n",
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"data": ROWS}),
    "versioned.json": json.dumps({"version": 1, "about": {"a": [1]}, "Data": ROWS, "count": 4}, indent=1),
    "long-versioned.json.gz": gzip.compress(
        json.dumps({"note": "\\" * 99_999, "data": ROWS, "n": 4}).encode(), mtime=0
    ),
    "few-shot.jsonl": "".join(json.dumps({"id": 1, "examples": [ROWS[0]]} | row) + "\n" for row in ROWS),
    "wide.csv": table([(*[0] * 999, *pair) for pair in PAIRS], [*["a column"] * 999, "prompt", "completion"]),
    "packed.jsonl.gz": gzip.compress(JSONL.encode(), mtime=0),
    "no-suffix": JSONL,
    "rows.parquet": parquet([row | {"other": 1.5} for row in ROWS]),
    "rows.arrow": arrow(ROWS),
    "clean.csv": table(),
    "semicolons.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.TSV": table(delimiter="\t"),
    "bars.csv": table(delimiter="|", quoting=csv.QUOTE_ALL),
    "titled.csv": "My data,\n,\n" + table(header=(" PROMPT", "Completion ")) + ",\n\n",
    "indexed.csv": table([(i, *pair, "") for i, pair in enumerate(PAIRS)], ("", "prompt", "completion", "")),
    "joined.csv": table(PAIRS[:2]) + "\ufeff" + table(PAIRS[2:]),
    "old-mac.csv": table().replace("\n", "\r"),
    **{
        f"{encoding}.{suffix}": text.replace("\n", "\r\n").encode(encoding)
        for suffix, text in (("csv", table()), ("jsonl", JSONL))
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be", "cp1252")
    },
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name):
    assert examples(tmp_path / name, SAVED[name]) == [Completion(*pair) for pair in PAIRS]


CELL = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff"), max_size=20).filter(str.strip)


@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=5), st.sampled_from(",;\t|"), st.sampled_from([None, 1]))
def test_any_text_survives_csv_and_json(tmp_path_factory, pairs, separator, indent):
    folder, want = tmp_path_factory.getbasetemp(), [Completion(*pair) for pair in pairs]
    assert examples(folder / "any.csv", table(pairs, delimiter=separator)) == want
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "CHUNK", 3)
        patch.setattr(json_rows, "_LOOKAHEAD_CHARS", 30)
        assert examples(folder / "any.json", json.dumps(rows, indent=indent)) == want


SCALARS = st.none() | st.booleans() | st.integers(-999, 999) | st.floats(allow_nan=False, allow_infinity=False) | CELL
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(CELL, inner), max_leaves=20)


@given(VALUES, st.sampled_from([None, 1]), st.booleans(), st.integers(1, 50), st.integers(0, 400))
def test_a_value_read_in_pieces_is_the_standard_librarys(value, indent, escaped, chunk, cut):
    text, location = json.dumps([value], indent=indent, ensure_ascii=escaped), Location(Path("a"), 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "CHUNK", chunk)
        patch.setattr(json_rows, "_LOOKAHEAD_CHARS", 30)
        assert json_rows.json_value(text, location) == [value]
        with pytest.raises(InputError, match="line 1: the row is not valid JSON"):
            json_rows.json_value(text[: cut % len(text)], location)


def test_a_chat_in_a_cell_may_be_spelt_as_pandas_saves_it(read):
    turns = [{"role": "user", "content": 'It\'s "on"\n'}, {"role": "assistant", "content": "é", "name": None}]
    cell = repr(turns).replace('"', '""')
    assert read(f'messages\n"{cell}"', "a.csv") == read([{"messages": turns}])
    for bad in ("[{'role': open('x')}]", "[{'a': b''}]", "[{'a': " * 5000):
        with pytest.raises(InputError, match="line 2: messages must be a JSON list"):
            read(f'messages\n"{bad}"', "b.csv")


def test_text_files_lose_only_their_marks_and_last_blank_lines(read):
    clean = read("Café\n\n  two\n", "a.txt")
    assert read("Café\r\n\r\n  two\r\n \r\n\r\n".encode("utf-16"), "b.txt") == clean
    assert read('text\n"Café\n\n  two\n"', "c.csv") == clean
    assert read("text\none, two\n", "d.csv") == read("one, two", "d.txt")


@pytest.mark.parametrize("text", ["a", "£5" * 300, "“a”", "Жизнь, да, 1 2 3 4 5 6 7 8 9", "\x1b[31mred\x01", "2 ÷ 1"])
def test_short_and_odd_texts_that_mislead_detectors_are_read(read, text):
    clean = read([{"text": text}])
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32", *["cp1252"] * ("Ж" not in text)):
        assert read(text.encode(encoding), "a.txt") == clean, encoding


def test_a_number_in_place_of_text_keeps_its_spelling(read):
    for number in ("1.50", "1e400", "1E5", "0.0000001", "-0.0", "123456789012345678901234567890"):
        assert read(f'{{"text": {number}, "score": NaN}}') == read([{"text": number}])


def test_another_code_page_is_named_or_asked_for(read, remarks):
    with pytest.raises(InputError, match=r"line 2: the text is not UTF-8.*--encoding"):
        read("text\nЖизнь\n".encode("cp1251"), "a.csv")
    assert read(None, "a.csv", encoding="cp1251") == read("Жизнь", "b.txt")
    read("Café".encode("cp1252"), "c.txt")
    assert "read as Windows-1252" in remarks[0]


def test_a_folder_is_read_in_the_order_of_its_names(read, tmp_path, remarks):
    (tmp_path / "set" / "more").mkdir(parents=True)
    files = {
        "more/b.csv": table(PAIRS[1:]),
        "a.json": json.dumps(ROWS[:1]),
        "README.md": "x",
        ".x.txt": "x",
        "p.png": "",
    }
    for name, content in files.items():
        (tmp_path / "set" / name).write_text(content, "utf-8")
    assert read(None, "set") == read(ROWS)
    assert "p.png" in remarks[0]


def test_flags_name_columns(read):
    content = table([(*pair, "decoy") for pair in PAIRS], ("The Question", "gold", "text"))
    assert read(content, "a.csv", prompt_column="the question", completion_column="Gold") == read(ROWS)
    assert read([{"body": "hello", "text": "decoy"}], text_column="body") == read("hello", "b.txt")


GOOD = '{"text": "fine"}\n'
BAD = {
    "line 2: the row is not valid JSON": ("a.jsonl", GOOD + '{"text": "cut"\n' + GOOD),
    "line 3: the row has values only for ['prompt']": ("a.jsonl", GOOD + '\n{"prompt": "a", "completion": null}'),
    "line 1: the row holds text and also prompt": ("a.jsonl", '{"text": "a", "prompt": "b", "completion": "c"}'),
    "line 1: the key 'text' has two values": ("a.jsonl", '{"text": "a", "text": "b"}'),
    "line 1: two keys spell 'text'": ("a.jsonl", '{"text": "a", "Text": "b"}'),
    "line 1: text is True, not text": ("a.jsonl", '{"text": true}'),
    "line 1: text holds half of a character": ("a.jsonl", '{"text": "\\ud83d"}'),
    "line 1: input_ids holds 1.5": ("a.jsonl", '{"input_ids": [1, 1.5]}'),
    "line 1: the token id 260 is outside": ("a.jsonl", '{"input_ids": [1, 260]}'),
    "line 1: the token id -1 is outside": ("a.jsonl", '{"input_ids": [1, -1]}'),
    "line 1: each label must equal its id": ("a.jsonl", '{"input_ids": [1, 2], "labels": [2, -100]}'),
    "line 1: message 1 of messages has the role 'me'": ("a.jsonl", '{"messages": [{"role": "me", "content": "a"}]}'),
    "line 3: the row is not valid JSON (": ("a.json", '{"v": 1, "data": [\n' + GOOD + '{"text" "a"}]}'),
    "line 1: the object holds the lists ['train', 'test']": ("a.json", json.dumps({"train": ROWS, "test": ROWS})),
    "line 1: messages has 4,097 messages": ("a.jsonl", json.dumps({"messages": [{}] * 4097})),
    "line 1: the header is over the limit": ("a.csv", "text" + ",a" * 40_000 + "\nb\n"),
    "row 1: text is 1.5, not text": ("a.parquet", parquet([{"text": 1.5}])),
    "line 2: the file ends before its closing ]": ("a.json", "[" + GOOD),
    "line 2: the row is longer than": ("a.jsonl", GOOD + '{"text": "' + "a" * (2 * MAX_ROW_CHARS)),
    "line 1: the row is nested deeper": ("a.jsonl", '{"text": "a", "x": ' + "[" * MAX_DEPTH + "]" * MAX_DEPTH + "}"),
    "line 2: the row is nested deeper": ("a.jsonl", GOOD + '{"x": ' + "[" * 100_000),
    "line 2: the text is not UTF-8": ("a.txt", "é\n".encode() + "é".encode("cp1252")),
    "line 1: a NUL": ("a.txt", "a long enough line\0"),
    "line 1: this is named as text but looks like JSON": ("a.txt", GOOD),
    "line 5: the row has 3 cells and the header 2": ("a.csv", 'title\nprompt,completion\n"a\nb",c\nd,e,f\n'),
    "line 3: a quote is never closed": ("a.csv", 'text\na\n"b\nc\n'),
    "line 2: a quote is never closed, or the row is longer": ("a.csv", "text\n" + "a" * (MAX_ROW_CHARS + 1)),
    "line 1: two columns are called text": ("a.csv", "text,Text\na,b\n"),
    "line 1: found 'a,b' and no header": ("a.csv", "a,b\nc,d\n"),
    "line 2: messages must be a JSON list": ("a.csv", "messages\n[{'role': 'user'}\n"),
    "row 2: the row has values only": ("a.parquet", parquet([ROWS[0], {"prompt": "a"}])),
    "not a whole Parquet file": ("a.parquet", parquet(ROWS)[:-9]),
    "is a spreadsheet": ("a.xlsx", b"PK\x03\x04"),
    "Compressed file ended": ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9]),
    "nothing to learn from": ("a.jsonl", "\n"),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_row_is_reported_with_its_place_and_cause(read, message):
    name, content = BAD[message]
    with pytest.raises(InputError, match=f"{re.escape(name)}.*{re.escape(message)}"):
        read(content, name)
