"""A chat trains as it will be served, in whichever dialect and file it came."""

import importlib.util
import io
import itertools
import json
import re
from pathlib import Path

import jinja2
import pyarrow
import pyarrow.parquet
import pytest

from outgrow.errors import InputError
from outgrow.llm.data.examples import IGNORED
from outgrow.llm.data.templates import template_text
from tests.support import tiny

TRL_FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
REAL = sorted(path.stem for path in TRL_FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
SPECIAL = re.compile(r"<[|\uff5c][^<>\s'\"]+>|<\w+\|>|<end_of_\w+>|</?think>|</?tool_call>|</assistant>|</s>")
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Its name."}}, "required": ["port"]}
SCHEMA = {"name": "tide", "description": "The next tide.", "parameters": PORT}
TOOLS = [{"type": "function", "function": SCHEMA}]


def tokenizer_with(template):
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = "<|user|>"
    tokenizer.add_tokens(sorted(set(SPECIAL.findall(template))), special_tokens=True)
    # The product fixes the date.
    tokenizer.chat_template = re.sub(r"strftime_now\([^)]*\)", "'1 January'", template)
    return tokenizer


def real(name):
    return tokenizer_with((TRL_FOLDER / f"{name}.jinja").read_text("utf-8"))


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def thinks(text):
    return dict.fromkeys(("reasoning_content", "thinking", "reasoning"), text)


def call(number, arguments):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": "tide", "arguments": arguments}}


def result(number):
    return say("tool", f"GIVEN{number + 2}", tool_call_id=f"call0000{number}", name="tide")


def chats(arguments=lambda port: {"port": port}):
    """Words that the model says begin with OWN, and all others with GIVEN."""
    opening = [say("user", "GIVEN1"), say("assistant", "OWN1", **thinks("OWN2")), say("user", "GIVEN2")]
    end = say("assistant", "OWN3", **thinks("OWN4"))
    one = [say("assistant", "OWN5", tool_calls=[call(1, arguments("OWN6"))]), result(1)]
    calls = [call(2, arguments("OWN7")), call(3, arguments("OWN8"))]
    two = [say("assistant", "", tool_calls=calls, **thinks("OWN9")), result(2), result(3)]
    system = say("system", "GIVEN0")
    return {
        "no system": [*opening, end],
        "system": [system, *opening, end],
        "one call": [system, *opening, *one, end],
        "parallel calls": [system, *opening, *one, *two, end],
        "ends in a call": [*opening, one[0] | {"content": ""}],
    }


def counted(tokens, tokenizer):
    runs = itertools.groupby(tokens.labels, lambda label: label != IGNORED)
    return [tokenizer.decode(list(run)) for counts, run in runs if counts]


def served(tokenizer, kind, tools):
    """The chat's text by transformers alone, with its arguments as objects or, if need be, as JSON. None if refused."""
    for arguments in (lambda port: {"port": port}, lambda port: json.dumps({"port": port})):
        try:
            return tokenizer.apply_chat_template(chats(arguments)[kind], tools, tokenize=False)
        except (jinja2.TemplateError, TypeError):
            continue
    return None


@pytest.mark.parametrize("name", REAL)
def test_real_templates_give_their_own_tokens_and_only_the_replies_count(read, remarks, name):
    tokenizer = real(name)
    for kind, messages in chats(lambda port: json.dumps({"port": port})).items():
        if name.startswith(("idefics", "smolvlm", "llava")) and "call" not in kind:  # They take only lists of parts.
            parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
            want = tokenizer.apply_chat_template(parts, tokenize=False)
        else:
            want = served(tokenizer, kind, TOOLS if "call" in kind else None)
        rows = [{"messages": messages, "tools": TOOLS if "call" in kind else None}]
        remarks.clear()
        if want is None or ("call" in kind and "OWN6" not in want):
            with pytest.raises(InputError, match=r"template refused the row|template does not support"):
                read(rows, tokenizer=tokenizer, seq_len=9999)
            continue
        (got,) = read(rows, tokenizer=tokenizer, seq_len=9999)
        ids = tokenizer.encode(want, add_special_tokens=False)
        assert got.input_ids in (ids, [*ids, tokenizer.eos_token_id]), kind
        spans = counted(got, tokenizer)
        assert re.findall(r"(?:OWN|GIVEN)\d", "".join(spans)) == re.findall(r"OWN\d", want), kind
        assert got.labels[0] == IGNORED and re.search(r">\s*$", spans[-1]), kind
        words = set(re.findall(r"(?:OWN|GIVEN)\d", json.dumps(messages)))
        lost = [remark for remark in remarks if "leaves out" in remark and "hold tools" not in remark]
        assert bool(lost) == any(word not in want for word in words), kind


TIDE = '{"name": "tide", "arguments": {"port": "OWN6"}}'
EXACT = {
    "llama3_1": ['{"name": "tide", "parameters": {"port": "OWN6"}}<|eot_id|>', "OWN3<|eot_id|>"],
    "qwen2_5": [f"OWN5\n<tool_call>\n{TIDE}\n</tool_call><|im_end|>", "OWN3<|im_end|>"],
    "qwen3": [
        f"OWN5\n<tool_call>\n{TIDE}\n</tool_call><|im_end|>",
        "<think>\nOWN4\n</think>\n\nOWN3<|im_end|>",
    ],
    "gptoss": [
        ' to=functions.tide<|channel|>commentary json<|message|>{"port": "OWN6"}<|call|>',
        "<|channel|>analysis<|message|>OWN4<|end|><|start|>assistant<|channel|>final<|message|>OWN3<|return|>",
    ],
    "glm4_7": [
        "</think>OWN5<tool_call>tide<arg_key>port</arg_key><arg_value>OWN6</arg_value></tool_call><|observation|>",
        "OWN4</think>OWN3<|eos|>",
    ],
    "gemma4_v10": [
        '<|tool_call>call:tide{port:<|"|>OWN6<|"|>}<tool_call|><|tool_response>',
        "OWN5<|channel>thought\nOWN4\n<channel|>OWN3<turn|>",
    ],
    "olmo3_instruct": ['OWN5<function_calls>tide(port="OWN6")</function_calls><|im_end|>', "OWN3<|eos|>"],
}


@pytest.mark.parametrize("name", EXACT)
def test_a_reply_counts_from_the_generation_prompt_to_its_end_token(read, name):
    tokenizer = real(name)
    (got,) = read([{"messages": chats()["one call"], "tools": TOOLS}], tokenizer=tokenizer, seq_len=9999)
    assert counted(got, tokenizer)[1:] == EXACT[name]


def test_results_inside_a_reply_do_not_count(read):
    tokenizer = real("gemma4")
    reply = chats()["one call"][4] | {"tool_responses": [{"name": "tide", "response": "GIVEN3"}]}
    (got,) = read([{"messages": [say("user", "a"), reply]}], tokenizer=tokenizer, seq_len=9999)
    assert "GIVEN3" in tokenizer.decode(got.input_ids)
    assert counted(got, tokenizer) == [EXACT["gemma4_v10"][0], "OWN5<turn|>"]


def test_all_of_the_end_tokens_that_close_a_reply_count(read):
    tokenizer = real("cohere2")
    (got,) = read([{"messages": [say("user", "a"), say("assistant", "b")]}], tokenizer=tokenizer, seq_len=9999)
    assert counted(got, tokenizer) == ["b<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"]


def test_ids_are_made_up_for_a_template_that_insists_on_them(read):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.id + c.function | tojson }}"
        "{% endfor %}{{ m.tool_call_id + m.name if m.role == 'tool' }}<|end|>{% endfor %}"
    )
    calls = [{"name": "a", "arguments": {}}, {"name": "b", "arguments": {}}]
    messages = [say("user", "?"), say("assistant", "", tool_calls=calls), say("tool", "1"), say("tool", "2")]
    (got,) = read([{"messages": messages}], tokenizer=tokenizer, seq_len=999)
    assert tokenizer.decode(got.input_ids).endswith("1call00001a<|end|>2call00002b<|end|>")


BREST = {"name": "tide", "arguments": {"port": "Brest"}}
BREST_AS_TEXT = {"name": "tide", "arguments": '{"port":"Brest"}'}
CLEAN = [
    say("system", "Be brief."),
    say("user", "When?"),
    say("assistant", "Wait.", tool_calls=[{"type": "function", "function": BREST}]),
    say("tool", '{"hour": 6}'),
    say("assistant", "Six.", reasoning_content="It said 6."),
]
SHAREGPT = [("human", "When?"), ("gpt", "Wait."), ("function_call", json.dumps(BREST)), ("observation", '{"hour": 6}')]
DIALECTS = {
    "OpenAI": {
        "messages": [
            say("developer", [{"type": "input_text", "text": "Be brief."}]),
            say("user", [{"type": "text", "value": "Wh"}, {"type": "text", "text": "en?"}]),
            say("assistant", "Wait.", tool_calls=[{"id": "c", "type": "function", "function": BREST_AS_TEXT}]),
            say("tool", {"hour": 6}, tool_call_id="c"),
            say("assistant", "Six.", reasoning="It said 6.", tool_calls=[], refusal=None),
        ],
        "tools": json.dumps(TOOLS),
    },
    "older OpenAI": {
        "messages": [
            *CLEAN[:2],
            say("assistant", "Wait.", function_call=BREST_AS_TEXT),
            say("function", '{"hour": 6}', name="tide"),
            say("assistant", "Six.", thinking="It said 6."),
        ],
        "functions": [SCHEMA],
    },
    "ShareGPT": {
        "system": "Be brief.",
        "conversations": [
            *({"from": role, "value": text} for role, text in SHAREGPT),
            {"from": "gpt", "value": "<think>\nIt said 6.\n</think>\n\nSix."},
        ],
        "tools": json.dumps([SCHEMA]),
    },
    "blocks": {
        "system_prompt": "Be brief.",
        "messages": [
            CLEAN[1],
            say("assistant", ["Wait.", {"type": "tool_use", "id": "c", "name": "tide", "input": {"port": "Brest"}}]),
            say("user", [{"type": "tool_result", "tool_use_id": "c", "content": '{"hour": 6}'}]),
            say("assistant", [{"type": "thinking", "thinking": "It said 6."}, {"type": "text", "text": "Six."}]),
        ],
        "tools": [{"name": "tide", "description": "The next tide.", "input_schema": PORT}],
    },
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_gives_the_tokens_of_the_clean_chat(read, remarks, dialect):
    tokenizer = real("qwen3")
    (got,) = read([DIALECTS[dialect]], tokenizer=tokenizer, seq_len=9999)
    assert got.input_ids == tokenizer.apply_chat_template(CLEAN, TOOLS)["input_ids"] and not remarks
    assert [got] == read([{"messages": CLEAN, "tools": TOOLS}], tokenizer=tokenizer, seq_len=9999)


def test_a_chat_means_the_same_in_json_csv_and_parquet(read):
    other = [
        CLEAN[1],
        say("assistant", "", tool_calls=[{"type": "function", "function": BREST | {"arguments": {"n": 1}}}]),
    ]
    rows = [{"prompt": chat[:-1], "completion": chat[-1:], "tools": TOOLS} for chat in (CLEAN, other)]
    settings = {"tokenizer": real("qwen3"), "seq_len": 9999}
    want = read(rows, **settings)
    for spell in (json.dumps, repr):
        cells = [",".join('"' + spell(cell).replace('"', '""') + '"' for cell in row.values()) for row in rows]
        assert read("\n".join(["prompt,completion,tools", *cells]), "a.csv", **settings) == want
    # Arrow gives every call the arguments of all the others, as nulls.
    whole = [{"messages": chat, "tools": TOOLS} for chat in (CLEAN, other)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(whole), file := io.BytesIO())
    assert read(file.getvalue(), "a.parquet", **settings) == read(whole, **settings)


def test_alpacas_history_is_the_earlier_turns(read):
    chat = [say("user", "a"), say("assistant", "b"), say("user", "c"), say("assistant", "d")]
    want = read([{"messages": chat}])
    assert read([{"instruction": "c", "output": "d", "history": [["a", "b"]]}]) == want
    assert read("instruction,output,history\nc,d,\"[['a', 'b']]\"", "a.csv") == want


def test_a_row_may_set_the_templates_variables(read):
    tokenizer = real("gptoss")
    row = {"messages": [CLEAN[1], CLEAN[-1]], "chat_template_kwargs": {"reasoning_effort": "high"}}
    assert "Reasoning: high" in tokenizer.decode(read([row], tokenizer=tokenizer, seq_len=999)[0].input_ids)
    with pytest.raises(InputError, match="line 1: chat_template_kwargs sets chat_template"):
        read([row | {"chat_template_kwargs": {"chat_template": "x"}}], tokenizer=tokenizer)


@pytest.mark.parametrize(("name", "end"), [("chatml", "<|im_end|>"), ("plain", "<|eos|>")])
def test_the_built_in_templates_show_tools_and_reasoning(read, remarks, name, end):
    tokenizer = tokenizer_with(template_text(name))
    (got,) = read([{"messages": CLEAN, "tools": TOOLS}], tokenizer=tokenizer, seq_len=999)
    replies = [f"Wait.\n<tool_call>{json.dumps(BREST)}</tool_call>{end}", f"<think>\nIt said 6.\n</think>\nSix.{end}"]
    assert counted(got, tokenizer) == replies and not remarks
    assert json.dumps(TOOLS[0]) in tokenizer.decode(got.input_ids)


def test_calls_are_not_learnt_with_a_template_that_has_no_tools(read, remarks):
    plain = {"messages": [CLEAN[1], say("assistant", "Six.")]}
    assert read([plain, {"messages": CLEAN}, plain]) == read([plain]) * 2
    assert re.fullmatch(r"1 of 3 rows call tools, which the chat template does not support.*line 2\)\.", remarks[0])
