"""Which tokens a row becomes, and which of them count."""

import functools
import itertools
import json
import tracemalloc
from pydoc_data.topics import topics

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from outgrow.errors import InputError
from outgrow.llm.data import tokenising
from outgrow.llm.data.examples import IGNORED, Tokens
from outgrow.llm.data.sequences import Encoder
from outgrow.llm.data.templates import template_text
from outgrow.llm.options import DataOptions
from tests.support import tiny

PROSE = topics["with"] + topics["assignment"]
TURNS = [
    ("system", "Be brief."),
    ("user", "the name"),
    ("assistant", "the name"),
    ("user", "b"),
    ("assistant", "target "),
]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]


@functools.cache
def merging(style):
    """A tokenizer with words in its vocabulary, in GPT-2's style or in SentencePiece's, which starts texts with <s>."""
    core = Tokenizer(models.BPE())
    if style == "bytes":
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = decoders.Metaspace(prepend_scheme="first")
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet)
    core.train_from_iterator([PROSE], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


def counted(tokens, tokenizer=None):
    runs = itertools.groupby(tokens.labels, lambda label: label != IGNORED)
    return [(tokenizer or tiny.tokenizer()).decode(list(run)) for counts, run in runs if counts]


def test_text_is_packed_with_an_end_token_after_each_document(read):
    tokenizer = tiny.tokenizer()
    sequences = read([{"text": "first one"}, {"text": " "}, {"text": "second<|eos|>"}], seq_len=5)
    assert [len(tokens.input_ids) for tokens in sequences] == [5, 5, 5, 2]
    assert all(tokens.labels == tokens.input_ids for tokens in sequences)
    assert tokenizer.decode([i for tokens in sequences for i in tokens.input_ids]) == "first one<|eos|>second<|eos|>"


@given(st.sampled_from(["bytes", "pieces"]), st.integers(0, 9000), st.integers(3, 200))
def test_a_text_in_pieces_gets_the_tokens_of_the_whole(tmp_path_factory, style, start, piece_chars):
    tokenizer, text = merging(style), "A" + PROSE[start : start + 400] + "."
    (path := tmp_path_factory.getbasetemp() / "whole.txt").write_text(text, "utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenising, "_PIECE_CHARS", piece_chars)
        (got,) = Encoder(tokenizer, len(tokenizer), 1000).sequences(path, DataOptions(), print)
    assert got.input_ids == [*tokenizer.encode(text), tokenizer.eos_token_id]


@pytest.mark.parametrize("style", ["bytes", "pieces"])
@pytest.mark.parametrize(("prompt", "completion"), [("Say:", " the name"), ("Say: ", "the name"), ("the na", "me")])
def test_a_prompt_keeps_the_tokens_that_it_has_alone(read, style, prompt, completion):
    tokenizer = merging(style)
    (got,) = read([{"prompt": prompt, "completion": completion}], tokenizer=tokenizer)
    alone = tokenizer.encode(prompt)
    assert got.input_ids[: len(alone)] == alone
    assert got.labels == [IGNORED] * len(alone) + got.input_ids[len(alone) :]
    assert tokenizer.decode(got.input_ids) == f"{tokenizer.decode(alone)}{completion}</s>"


@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_a_long_prompt_is_tokenised_only_as_far_as_needed(monkeypatch, style):
    monkeypatch.setattr(tokenising, "_PIECE_CHARS", 100)
    tokenizer = merging(style)
    whole = tokenizer.encode(PROSE[:3000], add_special_tokens=False)
    assert tokenising.encode_bounded(tokenizer, PROSE[:3000], None) == whole
    start = tokenising.encode_bounded(tokenizer, PROSE[:3000], 50)
    assert start[:51] == whole[:51] and len(start) < 250 < len(whole)


def test_real_end_tokens_count_although_they_are_the_padding_id(read):
    (got,) = read([{"prompt": "a", "completion": "b<|eos|>c"}])
    assert tiny.tokenizer().pad_token_id == tiny.EOS and counted(got) == ["b<|eos|>c<|eos|>"]


@pytest.mark.parametrize(
    ("template", "replies"),
    [
        (tiny.CHAT_TEMPLATE, ["the name<|end|>", "target <|end|>"]),
        (template_text("chatml"), ["the name<|im_end|>", "target <|im_end|>"]),
        (template_text("plain"), ["the name</s>", "target </s>"]),
        (
            "<s>{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }} </s>"
            "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}",
            [" the name </s>", " target </s>"],
        ),
        (
            "{% for m in messages %}{{ m.role }}:{% if loop.last %}<think></think>{% endif %}"
            "{{ '\\n' + m.content }}</s>{% endfor %}",
            ["the name</s>", "target </s>"],
        ),
    ],
    ids=["own", "chatml", "plain", "trimming", "last-turn-differs"],
)
def test_only_replies_and_their_end_tokens_count(read, monkeypatch, template, replies):
    tokenizer = merging("bytes")
    monkeypatch.setattr(tokenizer, "chat_template", template)
    (got,) = read([{"messages": MESSAGES}], tokenizer=tokenizer, seq_len=256)
    assert got.input_ids == tokenizer.apply_chat_template(MESSAGES)["input_ids"]
    assert counted(got, tokenizer) == replies


def test_a_template_without_end_tokens_gets_one(read):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    assert counted(read([{"messages": MESSAGES}], tokenizer=tokenizer)[0]) == ["the name", "target <|eos|>"]


def test_a_tool_call_keeps_its_own_end_token(read):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ 'f()<|call|>' if m.tool_calls else m.content + '<|end|>' }}"
    tokenizer.chat_template += "{% endfor %}"
    call = [MESSAGES[1], {"role": "assistant", "tool_calls": [{"name": "f"}]}]
    assert counted(read([{"messages": call * 2}], tokenizer=tokenizer)[0]) == ["f()<|call|>"] * 2


def test_a_template_that_prints_the_date_gives_the_same_tokens_on_any_day(read):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%Y-%m-%d %f') if strftime_now is defined }}" + tiny.CHAT_TEMPLATE
    (got,) = read([{"messages": MESSAGES}], tokenizer=tokenizer)
    assert tokenizer.decode(got.input_ids).startswith("2026-01-01 000000<|user|>")
    assert counted(got) == ["the name<|end|>", "target <|end|>"]


def test_a_chat_needs_a_template_that_accepts_it(read):
    tokenizer = tiny.tokenizer()
    for template, message in [(None, "--chat-template"), ("{{ raise_exception('no system role') }}", "no system role")]:
        tokenizer.chat_template = template
        with pytest.raises(InputError, match=f"line 1: .*{message}"):
            read([{"messages": MESSAGES}], tokenizer=tokenizer)


def test_other_spellings_of_a_chat(read):
    user, reply = {"role": "user", "content": "Add\n\n1 2"}, {"role": "assistant", "content": "3"}
    rows = [
        {"conversations": [{"from": "human", "value": "Add\n\n1 2"}, {"from": "GPT", "value": 3}]},
        {"messages": json.dumps([user, reply | {"content": [{"type": "text", "text": "3"}]}])},
        {"prompt": [user], "completion": [reply]},
        {"instruction": "Add", "input": "1 2", "output": "3", "text": "### Add 1 2 ### 3"},
        {"instruction": "Add\n\n1 2", "input": "", "output": "3"},
        {"question": "Add\n\n1 2", "answer": "3"},
        [user, reply],
    ]
    assert read(rows) == read([{"messages": [user, reply]}]) * len(rows)


def test_without_a_template_an_instruction_is_a_prompt(read):
    tokenizer = merging("bytes")
    got = read([{"instruction": "Add", "input": "1 2", "output": "3"}], tokenizer=tokenizer)
    assert got == read([{"prompt": "Add\n\n1 2\n\n", "completion": "3"}], tokenizer=tokenizer)


def test_ids_are_used_as_they_are(read):
    rows = [{"input_ids": [5, 0, 7]}, {"input_ids": [0, 5, 6], "labels": [-100, -100, 6], "attention_mask": [0, 1, 1]}]
    assert read(rows) == [Tokens([5, 0, 7], [5, 0, 7]), Tokens([5, 6], [IGNORED, 6])]


def test_what_remains_of_a_cut_reply_counts_and_rows_without_targets_are_reported(read, remarks):
    rows = [
        {"prompt": "abc", "completion": "defghijk"},
        {"prompt": "a" * 100_000, "completion": "b"},
        {"prompt": "abc", "completion": ""},
        {"messages": MESSAGES[:2]},
        {"input_ids": [5]},
    ]
    assert [counted(tokens) for tokens in read(rows, seq_len=6)] == [["def"]]
    assert remarks[0].startswith("1 of 5 rows were cut") and remarks[0].endswith("line 1).")
    assert remarks[1].startswith("4 of 5 rows have no target") and remarks[1].endswith("line 2).")


@pytest.mark.parametrize("name", ["data.json", "data.csv", "data.txt"])
def test_five_times_the_data_takes_no_more_memory(tmp_path, monkeypatch, name):
    for size in ("files.CHUNK", "json_rows.CHUNK", "tokenising._PIECE_CHARS"):
        monkeypatch.setattr(f"outgrow.llm.data.{size}", 2048)
    line, tokenizer = "name " * 200, merging("bytes")
    peaks = []
    for rows in (20, 100):
        content = {
            "json": json.dumps([{"text": line}] * rows),
            "csv": "text\n" + f"{line}\n" * rows,
            "txt": line * rows,
        }
        (tmp_path / name).write_text(content[name.partition(".")[2]])
        tracemalloc.start()
        count = sum(1 for _ in Encoder(tokenizer, len(tokenizer), 100).sequences(tmp_path / name, DataOptions(), print))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert count >= 2 * rows
    assert peaks[1] < peaks[0] + 30_000
