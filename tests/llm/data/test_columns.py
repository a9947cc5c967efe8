"""Nothing in a row is dropped in silence, and preferences become the pairs that TRL makes."""

import io
import json
import re
import types
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest
import trl

from outgrow.cli.preview import print_json, print_marked
from outgrow.errors import InputError
from outgrow.llm.data.examples import IGNORED, TokenPair, Tokens
from outgrow.llm.data.templates import template_text
from tests.llm.data.test_sequences import PROSE, counted, merging
from tests.support import tiny

ASK = {"role": "user", "content": "the name"}
GOOD = {"role": "assistant", "content": "the target"}
BAD = {"role": "assistant", "content": "the object"}
SENTENCE = "The tide is high when the moon is full."


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"messages": [ASK, GOOD], "reasoning": "Hm."}, "reasoning"),
        ({"messages": [ASK, GOOD], "Notes": SENTENCE}, "notes"),
        ({"messages": [ASK, GOOD], "draft": [ASK, BAD]}, "draft"),
        ({"messages": [ASK, GOOD], "images": ["a.png"]}, "images"),
        ({"prompt": "a", "completion": "b", "system": "Be brief."}, "system"),
        ({"text": "a", "context": "b"}, "context"),
    ],
)
def test_content_that_is_not_used_is_reported_with_its_count_and_place(read, remarks, row, name):
    read([{"text": "a"}, row, row])
    assert len(remarks) == 1
    assert re.fullmatch(rf"2 of 3 rows have content in '{name}', which is not used \(first: .*line 2\)\.", remarks[0])


def test_ids_scores_and_repeats_are_not_content(read, remarks):
    row = {"id": "a-1", "score": 0.5, "embedding": [0.5], "source": "a web page", "system": "", "tools": "[]"}
    read([row | {"messages": [ASK, GOOD], "prompt": ASK["content"]}, row | {"prompt": "a", "completion": "b"}])
    assert remarks == []


def test_a_prompt_that_is_json_stays_text(read, remarks):
    prompts = ['{"role": "engineer", "content": "CV"}', f"{json.dumps([ASK])} Sum this up.", json.dumps([ASK])]
    got = read([{"prompt": prompt, "completion": "b"} for prompt in prompts])
    assert [tiny.tokenizer().decode(tokens.input_ids) for tokens in got] == [f"{each}b<|eos|>" for each in prompts]
    assert len(remarks) == 1 and remarks[0].startswith("1 of 3 rows have JSON messages in prompt")


def test_an_image_beside_a_message_is_reported_and_one_among_its_parts_refused(read, remarks):
    read([{"messages": [ASK | {"images": ["a.png"]}, GOOD]}])
    assert "hold a message with 'images' that the chat template leaves out" in remarks[0]
    with pytest.raises(InputError, match=r"message 1 of messages is .*image_url.*not text"):
        read([{"messages": [ASK | {"content": [{"type": "image_url", "image_url": "a.png"}]}, GOOD]}])


def test_parquet_reports_unused_content_too(read, remarks):
    rows = [{"text": "a", "id": "a-1", "notes": SENTENCE, "image": b"\xff", "book": "a" * 9_000_000}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO(), compression="zstd")
    read(file.getvalue(), "a.parquet")
    assert [remark.split("'")[1] for remark in remarks] == ["notes", "image", "book"]


def test_replies_labelled_as_bad_are_not_learnt(read, remarks):
    rows = [{"prompt": [ASK], "completion": [reply], "label": reply is GOOD} for reply in (GOOD, BAD)]
    assert read(rows) == read([{"messages": [ASK, GOOD]}])
    assert remarks[0].startswith("1 of 2 rows have a reply that 'label' marks as bad, and were skipped")
    assert read("prompt,completion,label\na,b,True\na,c,FALSE", "a.csv") == read([{"prompt": "a", "completion": "b"}])
    assert counted(read([{"messages": [ASK, BAD | {"train": False}, ASK, GOOD]}])[0]) == ["the target<|end|>"]


def test_a_label_of_zero_may_be_a_class_so_it_is_only_reported(read, remarks):
    assert len(read([{"prompt": "a", "completion": "negative", "label": 0}, {"text": "ab", "label": False}])) == 2
    assert len(remarks) == 1 and remarks[0].startswith("1 of 2 rows have label 0 and are learnt")


def test_a_refusal_names_the_length_that_the_rows_need(read):
    rows = [{"prompt": "a" * length, "completion": "b"} for length in (500, 200, 20_000)]
    with pytest.raises(InputError, match=r"needs --seq-len 201 or more, and the longest 20001\."):
        read(rows, seq_len=100)
    assert len(read(rows, seq_len=201)) == 1
    with pytest.raises(InputError, match="needs a reply"):
        read([{"messages": [ASK]}])


def trl_pairs(rows, tokenizer, seq_len, folder):
    """What DPOTrainer trains on: its own preparation and collator, without a model."""
    config = trl.DPOConfig(folder, max_length=seq_len, use_cpu=True, bf16=False)
    trainer = types.SimpleNamespace(_tokenizer=tokenizer)
    prepared = trl.DPOTrainer._prepare_dataset(trainer, datasets.Dataset.from_list(rows), tokenizer, config, "train")
    collate = trl.trainer.dpo_trainer.DataCollatorForPreference(pad_token_id=0, max_length=seq_len)
    for row in prepared:
        batch = collate([row])
        labels = batch["input_ids"].where(batch["completion_mask"].bool(), IGNORED)
        sides = zip(batch["input_ids"], labels, batch["attention_mask"].bool(), strict=True)
        yield TokenPair(*(Tokens(ids[real].tolist(), labels[real].tolist()) for ids, labels, real in sides))


PREFERENCES = {
    "text": [
        {"prompt": "Say the", "chosen": " name", "rejected": " target of it</s>"},
        {"prompt": "the na", "chosen": "me", "rejected": "ked"},
        {"prompt": PROSE[:60], "chosen": PROSE[60:20_000], "rejected": "."},
        {"prompt": PROSE[:900], "chosen": " a", "rejected": " b"},
    ],
    "text with the prompt inside": [
        {"chosen": "Q: it? A: the name", "rejected": "Q: it? A: a target"},
        {"chosen": "Q: it? A: names", "rejected": "Q: it? A: named"},
        {"chosen": "Q: it? A: the name", "rejected": "Q: it? A: the name of it"},
    ],
    "messages": [
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": [ASK, BAD, ASK], "chosen": [GOOD], "rejected": [BAD | {"content": PROSE[:900]}]},
    ],
    "messages with the prompt inside": [
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"chosen": [ASK, BAD, ASK, GOOD], "rejected": [ASK, BAD, ASK, BAD]},
    ],
}


@pytest.mark.parametrize("style", ["bytes", "pieces"])
@pytest.mark.parametrize("kind", PREFERENCES)
def test_pairs_have_the_tokens_and_labels_of_trl(read, monkeypatch, tmp_path, style, kind):
    tokenizer = merging(style)
    monkeypatch.setattr(tokenizer, "chat_template", tiny.CHAT_TEMPLATE)
    want = list(trl_pairs(PREFERENCES[kind], tokenizer, 128, tmp_path))
    assert len(want) >= 2 and read(PREFERENCES[kind], tokenizer=tokenizer) == want


def test_other_spellings_of_a_preference(read, remarks):
    sharegpt = [{"from": "human", "value": "the name"}, *({"from": "gpt", "value": m["content"]} for m in (GOOD, BAD))]
    rows = [
        {"conversations": sharegpt[:1], "chosen": sharegpt[1], "rejected": sharegpt[2]},
        {"prompt": "the name", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "the name", "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": [ASK], "chosen": "the target", "rejected": "the object"},
        {"system": "", "question": "the name", "chosen": "the target", "rejected": "the object"},
        {"chosen": json.dumps([ASK, GOOD]), "rejected": json.dumps([ASK, BAD])},
    ]
    assert read(rows) == read(PREFERENCES["messages"][:1]) * len(rows) and not remarks
    assert read(rows, task="sft") == read([{"messages": [ASK, GOOD]}]) * len(rows)


def test_a_row_that_also_holds_a_finished_chat_trains_on_that_unless_dpo_is_asked_for(read, remarks):
    pair = {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]}
    row = pair | {"messages": [ASK, GOOD], "prompt": "the name"}
    assert read([row]) == read([row], task="sft") == read([{"messages": [ASK, GOOD]}])
    assert "--task dpo" in remarks[0]
    assert read([row], task="dpo") == read([pair])


def test_preferences_and_other_rows_do_not_mix_in_silence(read):
    pair, plain = PREFERENCES["text"][0], {"text": "a"}
    for rows, task, line in [([pair, plain], None, 2), ([plain, pair], None, 2), ([plain], "dpo", 1)]:
        with pytest.raises(InputError, match=f"line {line}: .*--task sft"):
            read(rows, task=task)


def test_the_manuals_examples_are_read_without_a_remark(read, remarks):
    page = (Path(__file__).parents[3] / "docs" / "data.md").read_text("utf-8")
    rows = re.findall(r"\| `(\{.*?\})` \|", page) + re.findall(r"```json\n(.*?)```", page, re.DOTALL)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template_text("plain")
    assert [len(read(row, tokenizer=tokenizer, seq_len=999)) for row in rows] == [1] * 8 and not remarks


def test_pairs_are_shown_and_read_back(read, capsys):
    pairs = read(PREFERENCES["messages"][:1])
    print_marked(pairs, 5, tiny.tokenizer())
    assert re.search(r"chosen.*\[\[the target.*rejected.*\[\[the object.*1 pairs", capsys.readouterr().out, re.DOTALL)
    print_json(pairs, None)
    assert read(capsys.readouterr().out) == pairs
