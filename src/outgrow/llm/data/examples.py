"""What a row means: its columns make it a document, a prompt and its completion, a chat, or token ids."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress
from typing import Any, Literal

from outgrow.llm.data.files import MAX_ROW_CHARS, TOO_LONG, Location, brief
from outgrow.llm.data.json_rows import Number, json_cell
from outgrow.llm.options import DataOptions

IGNORED = -100
MAX_MESSAGES = 4096
Message = dict[str, Any]
RowKind = Literal["text", "completion", "instruction", "chat", "ids"]
# The columns that make each kind of row. The last holds what is learnt.
_USUAL_COLUMNS: dict[tuple[str, ...], RowKind] = {
    ("text",): "text",
    ("input_ids",): "ids",
    **dict.fromkeys([("messages",), ("conversations",), ("conversation",)], "chat"),
    **dict.fromkeys([("prompt", "completion"), ("prompt", "response")], "completion"),
    **dict.fromkeys([("instruction", "output"), ("instruction", "response")], "instruction"),
    **dict.fromkeys([("question", "answer"), ("input", "output")], "instruction"),
}
_OPTIONAL_COLUMNS = ("input", "context", "system", "tools", "labels", "attention_mask")
_FLAGS = "--text-column, --prompt-column and --completion-column, --messages-column or --input-ids-column"
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "bot", "model", "ai", "chatgpt"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython"), "tool"),
}
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Document:
    """Running text, in pieces, since a text file can be of any length."""

    pieces: Iterable[str]


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: Any = None
    is_instruction: bool = False
    """One turn, which a model without a chat template learns as a prompt and a completion."""


@dataclass(frozen=True)
class Tokens:
    input_ids: list[int]
    labels: list[int]
    """Unshifted: the id, or IGNORED where a token does not count."""

    @property
    def length(self) -> int:
        return len(self.input_ids)

    @property
    def targets(self) -> int:
        """How many tokens count in the loss. Nothing predicts the first, so it never does."""
        return len(self.labels) - self.labels.count(IGNORED) - sum(label != IGNORED for label in self.labels[:1])


Example = Document | Completion | Chat | Tokens


def canonical(name: str) -> str:
    """A column's name in lower case, with underscores between its words."""
    return _canonical(name) if len(name) <= 256 else name  # The cache must not hold on to long ones.


@lru_cache(maxsize=256)
def _canonical(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip(" \t\n\xa0\ufeff\u200b").casefold())


class Columns:
    """The sets of columns that make a row: the usual ones, or the one that the user's flags name."""

    def __init__(self, options: DataOptions) -> None:
        self.kinds = _USUAL_COLUMNS
        self.advice = f"A row needs text, prompt and completion, messages, or input_ids; for other names, pass {_FLAGS}"
        if options.prompt_column or options.completion_column:
            self._use_only("completion", options.prompt_column or "prompt", options.completion_column or "completion")
        elif options.text_column:
            self._use_only("text", options.text_column)
        elif options.messages_column:
            self._use_only("chat", options.messages_column)
        elif options.input_ids_column:
            self._use_only("ids", options.input_ids_column)
        self.known = set(_OPTIONAL_COLUMNS).union(*self.kinds)

    def _use_only(self, kind: RowKind, *names: str) -> None:
        self.kinds = {tuple(map(canonical, names)): kind}
        self.advice = f"The flags ask for {' and '.join(map(canonical, names))}"

    def uses(self, name: str) -> bool:
        return canonical(name) in self.known

    def suffice(self, names: Iterable[str]) -> bool:
        return any(map({canonical(name) for name in names}.issuperset, self.kinds))

    def choose(self, fields: dict[str, Any], location: Location) -> tuple[str, ...]:
        """The one set of columns that this row fills."""
        present = [names for names in self.kinds if all(name in fields for name in names)]
        if not present:
            raise location.error(f"the row has values only for {brief(list(fields))}. {self.advice}")
        filled = [names for names in present if not _blank(fields[names[-1]])] or present[:1]
        if alpaca := next((names for names in filled if names[0] == "instruction"), None):
            # Sets in Alpaca's layout often repeat each row as one formatted text.
            repeats = str(fields[alpaca[-1]]).strip() in str(fields.get("text"))
            filled = [names for names in filled if names[0] != "input" and not (names == ("text",) and repeats)]
        if len(filled) > 1:
            choices = " and also ".join(" with ".join(names) for names in filled)
            raise location.error(f"the row holds {choices}. Choose with {_FLAGS}")
        return filled[0]


def example_of(row: Any, location: Location, columns: Columns) -> Example | None:
    """The example in a row as its file holds it, or None if the row is blank."""
    if row is None or row == [] or (isinstance(row, dict) and all(map(_blank, row.values()))):
        return None
    if isinstance(row, Document):
        return row
    if isinstance(row, str):
        return Document([_text(row, location, "the row")])
    if isinstance(row, list) and isinstance(row[0], dict):
        return Chat(_messages(row, location, "the row"))
    if not isinstance(row, dict):
        raise location.error(f"the row is {brief(row)}, not an object. {columns.advice}")
    fields = _by_canonical_name(row, location)
    names = columns.choose(fields, location)
    first, last = names[0], names[-1]

    def text(name: str) -> str:
        return _text(fields.get(name, ""), location, name)

    match columns.kinds[names]:
        case "text":
            return Document([text(first)])
        case "ids":
            return _tokens(fields, first, location)
        case "instruction":
            parts = [text(name) for name in dict.fromkeys((first, "input", "context"))]
            turns = {"system": text("system"), "user": "\n\n".join(filter(str.strip, parts)), "assistant": text(last)}
            return Chat([{"role": role, "content": said} for role, said in turns.items() if said], is_instruction=True)
        case "completion" if not (isinstance(fields[first], list) and isinstance(fields[last], list)):
            return Completion(text(first), text(last))
    messages = _messages(fields[last], location, last)
    if first != last:  # Replies that are part of a prompt are only context.
        messages[:0] = [message | {"weight": 0} for message in _messages(fields[first], location, first)]
    if text("system") and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": text("system")})
    return Chat(messages, _list(fields.get("tools", ""), location, "tools") or None)


def _blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and (not value or value.isspace()))


def _by_canonical_name(value: dict[str, Any], location: Location) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, field in value.items():
        if field is not None and fields.setdefault(canonical(name), field) != field:
            raise location.error(f"two keys spell {brief(canonical(name))} and differ in value. Keep one")
    return fields


def _text(value: Any, location: Location, name: str) -> str:
    if isinstance(value, Number):
        return value.spelling
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise location.error(f"{name} is {brief(value)}, not text. Store it as a string")
    if len(value) > MAX_ROW_CHARS:
        raise location.error(TOO_LONG)
    if half := _SURROGATE.search(value):
        raise location.error(f"{name} holds half of a character, {half[0]!r}. Remove it")
    return value


def _list(value: Any, location: Location, name: str) -> list[Any]:
    if isinstance(value, str):
        value = json_cell(value, location, name) if not _blank(value) else []
    if not isinstance(value, list):
        raise location.error(f"{name} is {brief(value)}. It must be a list")
    return value


def _messages(value: Any, location: Location, name: str) -> list[Message]:
    turns = _list(value, location, name)
    if len(turns) > MAX_MESSAGES:
        raise location.error(f"{name} has {len(turns):,} messages, over the limit of {MAX_MESSAGES:,}. Split the chat")
    return [_message(turn, location, f"message {number} of {name}") for number, turn in enumerate(turns, 1)]


def _message(turn: Any, location: Location, name: str) -> Message:
    fields = _by_canonical_name(turn, location) if isinstance(turn, dict) else {}
    role = fields.pop("role", None) or fields.pop("from", None)
    content = fields.pop("content", fields.pop("value", "" if fields.get("tool_calls") else None))
    if role is None or content is None:
        raise location.error(f"{name} is {brief(turn)}. It needs role and content, or from and value")
    if not isinstance(role, str) or canonical(role) not in _ROLES:
        raise location.error(f"{name} has the role {brief(role)}. Use system, user, assistant or tool")
    parts = content if isinstance(content, list) else [content]
    text = "".join(_text(part.get("text", part) if isinstance(part, dict) else part, location, name) for part in parts)
    return fields | {"role": _ROLES[canonical(role)], "content": text}


def _tokens(fields: dict[str, Any], name: str, location: Location) -> Tokens:
    def integers(column: str) -> list[int]:
        values = _list(fields.get(column, []), location, column)
        for value in values:
            if type(value) is not int and not (isinstance(value, float) and value.is_integer()):
                raise location.error(f"{column} holds {brief(value)}. It must hold whole numbers only")
        return values if all(type(value) is int for value in values) else list(map(int, values))

    ids = integers(name)
    labels = integers("labels") or ids
    mask = integers("attention_mask")
    if len(labels) != len(ids) or len(mask) not in (0, len(ids)):
        raise location.error(f"{name} has {len(ids)} values. Give labels and attention_mask as many, or leave them out")
    tokens = Tokens(ids, labels) if all(mask) else Tokens(list(compress(ids, mask)), list(compress(labels, mask)))
    if any(label not in (token, IGNORED) for token, label in zip(tokens.input_ids, tokens.labels, strict=True)):
        raise location.error(f"each label must equal its id or be {IGNORED}. Do not shift the labels")
    return tokens
