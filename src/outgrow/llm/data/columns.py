"""What a row means: its columns make it a document, a completion, a chat, a preference or token ids.

Each column is noted as it is used. One that is left over and looks like content is reported.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal

from outgrow.llm.data.cells import as_list, as_text, by_canonical_name, canonical, is_blank
from outgrow.llm.data.examples import IGNORED, Chat, Completion, Document, Example, Preference, TokenPair, Tokens
from outgrow.llm.data.files import Location, Remarks, brief
from outgrow.llm.data.messages import MAX_MESSAGES, REASONING_KEYS, Message, holds_messages, read_messages, read_tools
from outgrow.llm.data.tokenising import shared_length
from outgrow.llm.options import DataOptions

RowKind = Literal["text", "completion", "instruction", "chat", "ids"]
_CHATS = ("messages", "conversations", "conversation")
# The columns that make each kind of row. The last holds what is learnt.
_USUAL: dict[tuple[str, ...], RowKind] = {
    ("text",): "text",
    ("input_ids",): "ids",
    **{(name,): "chat" for name in _CHATS},
    ("prompt", "completion"): "completion",
    ("prompt", "response"): "completion",
    ("instruction", "output"): "instruction",
    ("instruction", "response"): "instruction",
    ("question", "answer"): "instruction",
    ("input", "output"): "instruction",
    ("question", "response"): "instruction",
}
_PAIR = ("chosen", "rejected")
_VERDICTS = ("label", "kto_tag", "desirable")
_BAD = ("false", "bad", "rejected", "undesirable")
_DOUBTS = ("correct", "is_correct", "is_good", "accepted")
_OPTIONAL_CONTENT = ("input", "context", "system", "system_prompt", "history", "tools", "functions", *_PAIR)
_OPTIONAL_IDS = ("labels", "attention_mask", "rejected_input_ids", "rejected_labels")
_OPTIONAL = (*_OPTIONAL_CONTENT, *_OPTIONAL_IDS, *_VERDICTS, *_DOUBTS, "chat_template_kwargs")
CONTENT_NAMES = frozenset(_OPTIONAL_CONTENT).union(
    *(names for names, kind in _USUAL.items() if kind != "ids"),
    REASONING_KEYS,
    ("rationale", "explanation", "solution", "reply", "documents", "tool_calls", "rejected_response"),
    ("image", "images", "audio", "video", "videos"),
)
_PROSE = re.compile(r"\s*(?:\S+\s+){7}\S|[^\0-\u0e00]{20}")  # eight words, or a run of a script without spaces
_FLAGS = "--text-column, --prompt-column and --completion-column, --messages-column or --input-ids-column"
_MOST_REMARKS = 20
UNREAD_CONTENT = object()  # stands for a cell that may be content, in a column too large to look into


class Columns:
    """Reads rows by the usual sets of columns, or by the one that the user's flags name."""

    def __init__(self, options: DataOptions) -> None:
        self.task = options.task  # None until the first row settles it
        self._task_given = options.task is not None
        self._kinds = _USUAL
        self.advice = (
            "A row needs text, prompt and completion, messages, chosen and rejected, or input_ids; "
            f"for other names, pass {_FLAGS}"
        )
        self._prompts: tuple[str, ...] = (*_CHATS, "prompt", "instruction", "question", "input")  # of a preference
        if options.prompt_column or options.completion_column:
            self._use_only("completion", options.prompt_column or "prompt", options.completion_column or "completion")
        elif options.text_column:
            self._use_only("text", options.text_column)
        elif options.messages_column:
            self._use_only("chat", options.messages_column)
        elif options.input_ids_column:
            self._use_only("ids", options.input_ids_column)
        self.known = set(_OPTIONAL).union(*self._kinds)

    def _use_only(self, kind: RowKind, *flagged: str) -> None:
        names = tuple(map(canonical, flagged))
        self._kinds = {names: kind}
        self._prompts = names[:1]
        self.advice = f"The flags ask for {' and '.join(names)}"

    def uses(self, name: str) -> bool:
        return canonical(name) in self.known

    def suffice(self, names: Iterable[str]) -> bool:
        present = {canonical(name) for name in names}
        return any(map(present.issuperset, (*self._kinds, _PAIR)))

    def example(self, value: Any, location: Location, remarks: Remarks) -> Example | None:
        """The example in a row as its file holds it. None if the row is blank, or its reply is labelled as bad."""
        if value is None or value == [] or (isinstance(value, dict) and all(map(is_blank, value.values()))):
            return None
        remarks.rows += 1
        example: Example | None
        if isinstance(value, Document):
            example = value
        elif isinstance(value, str):
            example = Document([as_text(value, location, "the row")])
        elif isinstance(value, list) and isinstance(value[0], dict):
            example = Chat(read_messages(value, location, "the row"))
        elif isinstance(value, dict):
            row = _RowFields(by_canonical_name(value, location), location)
            example = self._read(row, remarks)
            if isinstance(example, Completion | Chat) and row.is_labelled_bad(remarks):
                return None
            _report_unused(row, remarks)
        else:
            raise location.error(f"the row is {brief(value)}, not an object. {self.advice}")
        self._check_task(isinstance(example, Preference | TokenPair), location)
        return example

    def _check_task(self, is_pair: bool, location: Location) -> None:
        self.task = self.task or ("dpo" if is_pair else "sft")
        if self.task == "dpo" and not is_pair:
            raise location.error("DPO needs chosen and rejected, and this row lacks them. Mend it, or pass --task sft")
        if self.task == "sft" and is_pair:
            raise location.error(
                "this row is a preference, and those before it are not. Pass --task sft to learn its chosen reply"
            )

    def _read(self, row: "_RowFields", remarks: Remarks) -> Example:
        wants_chosen = self._task_given and self.task == "sft"
        present = [names for names in self._kinds if all(name in row.fields for name in names)]
        if all(name in row.fields for name in _PAIR) and any(map(row.has, _PAIR)):
            if self.task == "dpo" or not any(row.is_finished(names, self._kinds[names]) for names in present):
                preference = row.preference(self._prompts)
                return preference.chosen if wants_chosen else preference
            remarks.add("also hold chosen and rejected, which only --task dpo trains on", row.location)
            row.used.update(_PAIR)
        names = self._choose(present, row)
        match self._kinds[names]:
            case "text":
                return Document([row.text(names[0])])
            case "ids" if row.has("rejected_input_ids") and not wants_chosen:
                chosen = row.tokens(names[0], "labels", "attention_mask")
                return TokenPair(chosen, row.tokens("rejected_input_ids", "rejected_labels"))
            case "ids":
                return row.tokens(names[0], "labels", "attention_mask")
            case "chat":
                return row.chat(row.messages(names[0]))
            case "instruction":
                messages = row.instruction(names[0]) + row.turn(names[1], "assistant")
                return replace(row.chat(messages), is_instruction=True)
        prompt, reply = names
        cells = (row.fields[prompt], row.fields[reply])
        if any(isinstance(cell, list) for cell in cells) or all(map(holds_messages, cells)):
            return row.chat(_as_context(row.turns(prompt, "user")) + row.turns(reply, "assistant"))
        if holds_messages(cells[0]):
            remarks.add(f"have JSON messages in {prompt} but not in {reply}, and are learnt as text", row.location)
        return Completion(row.text(prompt), row.text(reply))

    def _choose(self, present: list[tuple[str, ...]], row: "_RowFields") -> tuple[str, ...]:
        """The one set of columns that this row fills."""
        if not present:
            raise row.location.error(f"the row has values only for {brief(list(row.fields), 300)}. {self.advice}")
        if len(present) > 1:
            present = [names for names in present if names != ("question", "response")]
        filled = [names for names in present if row.has(names[-1])] or present[:1]
        if alpaca := next((names for names in filled if names[0] == "instruction"), None):
            filled = [names for names in filled if names[0] != "input"]
            # Sets in Alpaca's layout often repeat each row as one formatted text.
            if ("text",) in filled and str(row.fields[alpaca[-1]]).strip() in str(row.fields["text"]):
                filled.remove(("text",))
                row.used.add("text")
        if len(filled) > 1:
            choices = " and also ".join(" with ".join(names) for names in filled)
            raise row.location.error(f"the row holds {choices}. Choose with {_FLAGS}")
        return filled[0]


class _RowFields:
    """A row's cells by canonical name, with a note of those that have been used."""

    def __init__(self, fields: dict[str, Any], location: Location) -> None:
        self.fields = fields
        self.location = location
        self.used: set[str] = set()

    def has(self, name: str) -> bool:
        return not is_blank(self.fields.get(name))

    def take(self, name: str) -> Any:
        self.used.add(name)
        return self.fields.get(name, "")

    def text(self, name: str) -> str:
        return as_text(self.take(name), self.location, name)

    def messages(self, name: str) -> list[Message]:
        return read_messages(self.take(name), self.location, name)

    def turn(self, name: str, role: str) -> list[Message]:
        """A cell's text as one message, or as none if it is empty."""
        return [{"role": role, "content": text}] if (text := self.text(name)) else []

    def turns(self, name: str, role: str) -> list[Message]:
        """The messages in a cell, or its text as one message."""
        value = self.fields.get(name)
        return self.messages(name) if isinstance(value, list) or holds_messages(value) else self.turn(name, role)

    def instruction(self, name: str) -> list[Message]:
        """Alpaca's earlier turns, and then its request."""
        messages: list[Message] = []
        history = self.fields.get("history")
        if holds_messages(history):
            messages = self.messages("history")
        elif isinstance(history, list) or (isinstance(history, str) and re.match(r"\s*\[\s*\[", history)):
            exchanges = as_list(history, self.location, "history")
            if all(isinstance(exchange, list) and len(exchange) == 2 for exchange in exchanges):
                self.used.add("history")
                for role, said in zip(itertools.cycle(("user", "assistant")), itertools.chain(*exchanges)):
                    messages.append({"role": role, "content": as_text(said, self.location, "history")})
        if len(messages) > MAX_MESSAGES:
            raise self.location.error(f"history is over the limit of {MAX_MESSAGES:,} messages. Split the chat")
        parts = [self.text(part) for part in dict.fromkeys((name, "input", "context"))]
        if request := "\n\n".join(filter(str.strip, parts)):
            messages.append({"role": "user", "content": request})
        return messages

    def chat(self, messages: list[Message]) -> Chat:
        """The messages with the row's system prompt, tools and variables for the template."""
        if messages and messages[0]["role"] != "system":
            messages = self.turn("system" if self.has("system") else "system_prompt", "system") + messages
        name = "tools" if self.has("tools") else "functions"
        variables = as_list(self.take("chat_template_kwargs"), self.location, "chat_template_kwargs")
        if not all(isinstance(each, dict) for each in variables):
            raise self.location.error(f"chat_template_kwargs is {brief(variables)}. It must be an object")
        return Chat(messages, read_tools(self.take(name), self.location, name), variables[0] if variables else {})

    def is_finished(self, names: tuple[str, ...], kind: RowKind) -> bool:
        """Whether these columns hold something to learn, and are not just a prompt that waits for its reply."""
        if kind != "chat":
            return self.has(names[-1])
        messages = read_messages(self.fields[names[0]], self.location, names[0])
        return bool(messages) and messages[-1]["role"] == "assistant"

    def preference(self, prompts: tuple[str, ...]) -> Preference:
        """The chosen and rejected replies, after the prompt in one of `prompts` or the start that they share."""
        are_messages = all(holds_messages(self.fields[name]) for name in _PAIR)
        column = next((name for name in prompts if self.has(name)), None)
        is_instruction = column in ("instruction", "question", "input")
        if not (are_messages or is_instruction or (column and holds_messages(self.fields[column]))):
            return self._text_preference(column)
        chosen, rejected = (self.turns(name, "assistant") or [{"role": "assistant", "content": ""}] for name in _PAIR)
        if chosen[0]["role"] != "assistant" or column is None:
            shared = min(shared_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
            prompt = chosen[:shared]
            chosen = chosen[shared:]
            rejected = rejected[shared:]
            if column and holds_messages(self.fields[column]) and not prompt:
                prompt = self.messages(column)
        elif is_instruction and not holds_messages(self.fields[column]):
            prompt = self.instruction(column)
        else:
            prompt = self.turns(column, "user")
            if column in _CHATS and prompt[-1]["role"] == "assistant":  # A finished chat's reply gives way.
                prompt.pop()
        if not prompt:
            raise self.location.error("chosen and rejected begin with no message in common. Give the row a prompt")
        start = replace(self.chat(_as_context(prompt)), is_instruction=is_instruction and not are_messages)
        return Preference(
            replace(start, messages=start.messages + chosen),
            replace(start, messages=start.messages + rejected),
            len(start.messages),
        )

    def _text_preference(self, column: str | None) -> Preference:
        chosen, rejected = map(self.text, _PAIR)
        if column:
            prompt = self.text(column)
            return Preference(Completion(prompt, chosen), Completion(prompt, rejected))
        # As in TRL: the prompt is what they share, and a space at its end belongs to the replies.
        shared = shared_length(chosen, rejected)
        if shared == min(len(chosen), len(rejected)) or chosen[:shared].endswith(" "):
            shared = max(shared - 1, 0)
        prompt = chosen[:shared]
        return Preference(Completion(prompt, chosen[shared:]), Completion(prompt, rejected[shared:]))

    def tokens(self, ids_name: str, labels_name: str, mask_name: str = "") -> Tokens:
        ids = self._integers(ids_name)
        labels = self._integers(labels_name) or ids
        mask = self._integers(mask_name) if mask_name else []
        if len(labels) != len(ids) or len(mask) not in (0, len(ids)):
            raise self.location.error(
                f"{ids_name} has {len(ids)} values. Give labels and attention_mask as many, or leave them out"
            )
        if not all(mask):
            ids = list(itertools.compress(ids, mask))
            labels = list(itertools.compress(labels, mask))
        if any(label not in (token, IGNORED) for token, label in zip(ids, labels, strict=True)):
            raise self.location.error(f"each label must equal its id or be {IGNORED}. Do not shift the labels")
        return Tokens(ids, labels)

    def _integers(self, name: str) -> list[int]:
        values = as_list(self.take(name), self.location, name)
        if all(type(value) is int for value in values):
            return values
        for value in values:
            if type(value) is not int and not (isinstance(value, float) and value.is_integer()):
                raise self.location.error(f"{name} holds {brief(value)}. It must hold whole numbers only")
        return list(map(int, values))

    def is_labelled_bad(self, remarks: Remarks) -> bool:
        """Whether a column says that the reply is bad. One that may mean something else, such as 0, is reported."""
        for name in (*_VERDICTS, *_DOUBTS):
            if name in self.used or not isinstance(value := self.fields.get(name), str | int | float):
                continue
            verdict = str(value).strip().lower()
            if name in _VERDICTS and verdict in _BAD:
                remarks.add(f"have a reply that {name!r} marks as bad, and were skipped", self.location)
                return True
            if verdict in (*_BAD, "0", "0.0", "-1", "no"):
                remarks.add(f"have {name} {verdict} and are learnt; to skip a row, set label to false", self.location)
        return False

    def unused_content(self) -> Iterator[str]:
        """The columns that were not used, look like content, and do not just repeat a part of what was used."""
        for name in self.fields:
            if name in self.used or not self.has(name):
                continue
            value = self.fields[name]
            is_prose = isinstance(value, str) and _PROSE.match(value)
            if name in CONTENT_NAMES or value is UNREAD_CONTENT or is_prose or holds_messages(value):
                used = [self.fields.get(each) for each in self.used]
                repeats = value in used or (isinstance(value, str) and _mentions(used, value.strip()))
                if not repeats and value != "[]":
                    yield name


def _report_unused(row: _RowFields, remarks: Remarks) -> None:
    """Notes each column of content that was not used. Past a screenful of remarks, new ones go unnamed."""
    found = [f"have content in {brief(name)}, which is not used" for name in row.unused_content()]
    unnamed = False
    for remark in found:
        if remark in remarks or len(remarks) < _MOST_REMARKS:
            remarks.add(remark, row.location)
        else:
            unnamed = True
    if unnamed:
        remarks.add("have content in further columns that are not used", row.location)


def _as_context(messages: list[Message]) -> list[Message]:
    """Replies that are part of a prompt are not learnt."""
    return [message | {"weight": 0} for message in messages]


def _mentions(value: Any, text: str) -> bool:
    """Whether `text` is one of the strings in `value`, or, unless so short that it could be chance, a part of one."""
    if isinstance(value, str):
        return text in value if len(text) > 40 else text == value.strip()
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(_mentions(child, text) for child in children if not isinstance(child, int))
