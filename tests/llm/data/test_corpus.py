"""Where data comes from, and the cache of its tokens."""

import json
import os
import threading
from contextlib import closing
from pathlib import Path

import datasets
import pytest

from outgrow import system
from outgrow.errors import InputError
from outgrow.llm.data import cache
from outgrow.llm.data.corpus import load_corpus
from outgrow.llm.data.sequences import Encoder
from outgrow.llm.options import DataOptions, JobOptions
from tests.support import tiny

ROWS = [{"prompt": f"{number} + 1?", "completion": str(number + 1), "reasoning": "Count."} for number in range(10)]


def write(path, rows=ROWS):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def sequences(*sources, notify=print):
    return list(Encoder(tiny.tokenizer(), tiny.VOCAB, 32).sequences(list(map(Path, sources)), DataOptions(), notify))


def test_several_sources_are_read_in_turn(tmp_path):
    parts = [write(tmp_path / "b.jsonl", ROWS[:3]), write(tmp_path / "a.jsonl", ROWS[3:])]
    assert sequences(*parts) == sequences(write(tmp_path / "all.jsonl"))


def test_a_saved_data_set_is_read_and_of_its_splits_only_train(tmp_path, remarks):
    train, test = datasets.Dataset.from_list(ROWS), datasets.Dataset.from_list(ROWS[:1])
    datasets.DatasetDict(test=test, train=train).save_to_disk(tmp_path / "set", num_shards={"train": 2, "test": 1})
    want = sequences(write(tmp_path / "all.jsonl"))
    assert sequences(tmp_path / "set", notify=remarks.append) == want and "only train is read" in remarks[0]
    assert sequences(tmp_path / "set" / "test") == want[:1]


def test_the_datasets_library_loads_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("HF_DATASETS_CACHE", raising=False)
    monkeypatch.chdir(tmp_path)
    Path("sums").mkdir()
    write(Path("sums/train.jsonl"))
    test = write(Path("sums/test.jsonl"), ROWS[:2])
    assert sequences("hf:sums:test") == sequences(test)


MOCK = """
import types
def load_dataset(name):
    if name != "owner/sums":
        raise FileNotFoundError(f"Dataset '{name}' doesn't exist on the Hub")
    return {split: types.SimpleNamespace(cache_files=[{"filename": f"{split}.jsonl"}]) for split in ("test", "train")}
"""


def test_a_hub_data_set_gives_its_split_or_a_reason(tmp_path, monkeypatch):
    (tmp_path / "datasets.py").write_text(MOCK)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    want = sequences(write(Path("train.jsonl")))
    assert sequences("hf:owner/sums") == want
    with pytest.raises(InputError, match=r"no split 'dev'. Name one of \['test', 'train'\]"):
        sequences("hf:owner/sums:dev")
    with pytest.raises(InputError, match="Cannot load hf:owner/none: Dataset 'owner/none' doesn't exist"):
        sequences("hf:owner/none")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install 'outgrow\[datasets\]'"):
        sequences("hf:owner/sums")


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads a corpus, and returns whether that took tokenising, its contents, and what was said."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("OUTGROW_DATA_CACHE_GIB", raising=False)
    monkeypatch.setattr(cache, "_LEAST_DATA_BYTES", 0)
    monkeypatch.setattr(system, "is_ram_backed", lambda _: False)

    def load(path, tokenizer=None, seq_len=32, eval=0.2, **reading):
        encoder = Encoder(tokenizer or tiny.tokenizer(), 300, seq_len)
        calls, said, encode = [], [], encoder.encode_files
        encoder.encode_files = lambda *arguments: calls.append(1) or encode(*arguments)
        options = JobOptions(model="m", data=path, out=tmp_path / "out", eval=eval, reading=DataOptions(**reading))
        with closing(load_corpus(options, encoder, tmp_path / "disk", said.append)) as corpus:
            parts = [(list(part), part.summary, part.targets) for part in (corpus.training, corpus.held_out)]
            return bool(calls), (parts, corpus.task, corpus.longest, corpus.mean_length, corpus.reply_end_id), said

    return load


def entries(tmp_path):
    return [path for path in (tmp_path / "cache" / "outgrow" / "tokens").iterdir() if path.is_dir()]


@pytest.mark.parametrize(
    "rows",
    [ROWS, [{"question": str(number), "chosen": "a", "rejected": "bb", "solution": "c"} for number in range(10)]],
    ids=["sft", "dpo"],
)
def test_the_same_content_under_another_name_is_not_tokenised_again(load, tmp_path, rows):
    tokenised, first, said = load(write(tmp_path / "a.jsonl", rows))
    assert tokenised and "a.jsonl, line 1" in said[0] and first[1] == ("sft" if rows is ROWS else "dpo")
    assert load(write(tmp_path / "b.jsonl", rows)) == (False, first, [s.replace("a.jsonl", "b.jsonl") for s in said])
    assert not list((tmp_path / "disk").iterdir())


def test_whatever_decides_the_tokens_is_in_the_key(load, tmp_path):
    path = write(tmp_path / "a.jsonl")
    load(path)
    larger, templated, ended = tiny.tokenizer(), tiny.tokenizer(), tiny.tokenizer()
    larger.add_tokens(["+ 1"])
    templated.chat_template += " "
    ended.eos_token = "<|end|>"
    changes = [{"tokenizer": each} for each in (larger, templated, ended)]
    for change in [*changes, {"seq_len": 8}, {"eval": 0.3}, {"eval": path}, {"completion_column": "reasoning"}]:
        assert load(path, **change)[0], change
    status = path.stat()
    path.write_text(path.read_text().replace("9", "8"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load(path)[0]


@pytest.mark.parametrize("name", ["training.tokens", "held_out.spans", "index.json"])
def test_a_damaged_entry_is_made_again(load, tmp_path, name):
    _, want, _ = load(path := write(tmp_path / "a.jsonl"))
    (entry,) = entries(tmp_path)
    (entry / name).write_bytes((entry / name).read_bytes().replace(b"\0", b"\1", 1).replace(b'"rows": 8', b'"rows": 7'))
    assert [load(path)[:2] for _ in range(2)] == [(True, want), (False, want)]


def test_the_cache_keeps_its_size_by_dropping_what_was_used_longest_ago(load, tmp_path, monkeypatch):
    a, b, c = (write(tmp_path / f"{number}.jsonl", ROWS[number:] + ROWS[:number]) for number in range(3))
    load(a)
    size = sum(file.stat().st_size for file in entries(tmp_path)[0].iterdir())
    monkeypatch.setenv("OUTGROW_DATA_CACHE_GIB", str(2.5 * size / 2**30))
    assert [load(path)[0] for path in (b, a, c, a, b)] == [True, False, True, False, True]
    assert len(entries(tmp_path)) == 2
    monkeypatch.setenv("OUTGROW_DATA_CACHE_GIB", "0")
    assert load(a)[0]


def test_a_cache_that_cannot_be_written_is_done_without(load, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert [load(write(tmp_path / "a.jsonl"))[0] for _ in range(2)] == [True, True]


def test_of_ranks_that_start_together_one_tokenises(load, tmp_path):
    path, results, start = write(tmp_path / "a.jsonl", ROWS * 20), [], threading.Barrier(3)

    def rank(tokenizer):
        start.wait()
        results.append(load(path, tokenizer))

    ranks = [threading.Thread(target=rank, args=[tiny.tokenizer()]) for _ in range(3)]
    for thread in ranks:
        thread.start()
    for thread in ranks:
        thread.join()
    assert sorted(result[0] for result in results) == [False, False, True]
    assert results[0][1:] == results[1][1:] == results[2][1:]
