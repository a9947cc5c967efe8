"""What a record means: text, a prompt and its completion, a chat, or token ids."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from outgrow.llm.data.columns import Columns, Spelling, canonical
from outgrow.llm.data.json_rows import Number, json_cell
from outgrow.llm.data.records import MAX_ROW_CHARS, TOO_LONG, Place, Record, brief

IGNORED = -100
Message = dict[str, Any]
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "bot", "model", "ai", "chatgpt"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython"), "tool"),
}
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Text:
    """One document, in pieces, since a text file can be of any length."""

    pieces: Iterable[str]


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Instruction:
    """A chat of one turn where the model has a template, else a prompt and a completion."""

    system: str
    request: str
    reply: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: Any = None


@dataclass(frozen=True)
class Tokens:
    input_ids: list[int]
    labels: list[int]
    """Unshifted: the id, or IGNORED where a token does not count."""

    @property
    def targets(self) -> int:
        """Nothing predicts the first token, so its label never counts."""
        return sum(label != IGNORED for label in self.labels[1:])


Example = Text | Pair | Instruction | Chat | Tokens


def example_of(record: Record, columns: Columns) -> Example | None:
    """None for a blank row."""
    value, place = record.value, record.place
    if value is None or value == []:
        return None
    if isinstance(value, str):
        return Text([_text(value, place, "the row")])
    if isinstance(value, list) and isinstance(value[0], dict):
        return Chat(_messages(value, place, "the row"))
    if not isinstance(value, dict):
        raise place.error(f"the row is {brief(value)}, not an object. {columns.advice}")
    if all(map(_blank, value.values())):
        return None
    fields = _by_canonical_name(value, place)
    spelling = _spelling(fields, columns, place)
    first, last = spelling.names[0], spelling.names[-1]

    def text(name: str) -> str:
        return _text(fields.get(name, ""), place, name)

    match spelling.kind:
        case "text":
            return Text([text(first)])
        case "ids":
            return _tokens(fields, first, place)
        case "instruction":
            parts = [text(name) for name in dict.fromkeys((first, "input", "context"))]
            return Instruction(text("system"), "\n\n".join(part for part in parts if part.strip()), text(last))
        case "pair" if not (isinstance(fields[first], list) and isinstance(fields[last], list)):
            return Pair(text(first), text(last))
    # Replies that are part of a prompt are context.
    context = [m | {"weight": 0} for m in _messages(fields[first], place, first)] if first != last else []
    messages = context + _messages(fields[last], place, last)
    if text("system") and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": text("system")})
    return Chat(messages, _list(fields.get("tools", ""), place, "tools") or None)


def _blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _by_canonical_name(value: dict[str, Any], place: Place) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, field in value.items():
        if field is not None and fields.setdefault(canonical(name), field) != field:
            raise place.error(f"two keys spell {brief(canonical(name))} and differ in value. Keep one")
    return fields


def _spelling(fields: dict[str, Any], columns: Columns, place: Place) -> Spelling:
    present = [spelling for spelling in columns.spellings if all(name in fields for name in spelling.names)]
    if not present:
        raise place.error(f"the row has values only for {brief(list(fields))}. {columns.advice}")
    filled = [spelling for spelling in present if not _blank(fields[spelling.names[-1]])] or present[:1]
    if full := next((spelling for spelling in filled if spelling.names[0] == "instruction"), None):
        # Sets in Alpaca's layout often repeat each row as one formatted text.
        repeats = str(fields[full.names[-1]]).strip() in str(fields.get("text"))
        filled = [s for s in filled if s.names[0] != "input" and not (s.kind == "text" and repeats)]
    if len(filled) > 1:
        choices = " and also ".join(" with ".join(spelling.names) for spelling in filled)
        raise place.error(
            f"the row holds {choices}. Choose with --text-column, --prompt-column and --completion-column, "
            "--messages-column or --input-ids-column"
        )
    return filled[0]


def _text(value: Any, place: Place, name: str) -> str:
    if isinstance(value, Number):
        return value.spelling
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise place.error(f"{name} is {brief(value)}, not text. Store it as a string")
    if len(value) > MAX_ROW_CHARS:
        raise place.error(TOO_LONG)
    if half := _SURROGATE.search(value):
        raise place.error(f"{name} holds half of a character, {half[0]!r}. Remove it")
    return value


def _list(value: Any, place: Place, name: str) -> list[Any]:
    if isinstance(value, str):
        value = json_cell(value, place, name) if value.strip() else []
    if not isinstance(value, list):
        raise place.error(f"{name} is {brief(value)}. It must be a list")
    return value


def _messages(value: Any, place: Place, name: str) -> list[Message]:
    return [_message(turn, place, f"message {n} of {name}") for n, turn in enumerate(_list(value, place, name), 1)]


def _message(turn: Any, place: Place, name: str) -> Message:
    fields = _by_canonical_name(turn, place) if isinstance(turn, dict) else {}
    role = fields.pop("role", None) or fields.pop("from", None)
    content = fields.pop("content", fields.pop("value", "" if fields.get("tool_calls") else None))
    if role is None or content is None:
        raise place.error(f"{name} is {brief(turn)}. It needs role and content, or from and value")
    if not isinstance(role, str) or canonical(role) not in _ROLES:
        raise place.error(f"{name} has the role {brief(role)}. Use system, user, assistant or tool")
    parts = content if isinstance(content, list) else [content]
    text = "".join(_text(part.get("text", part) if isinstance(part, dict) else part, place, name) for part in parts)
    return fields | {"role": _ROLES[canonical(role)], "content": text}


def _tokens(fields: dict[str, Any], name: str, place: Place) -> Tokens:
    def integers(column: str) -> list[int]:
        values = _list(fields.get(column, []), place, column)
        for value in values:
            if type(value) is not int and not (isinstance(value, float) and value.is_integer()):
                raise place.error(f"{column} holds {brief(value)}. It must hold whole numbers only")
        return list(map(int, values))

    ids = integers(name)
    labels, mask = integers("labels") or ids, integers("attention_mask") or [1] * len(ids)
    if not len(ids) == len(labels) == len(mask):
        raise place.error(f"{name} has {len(ids)} values. Give labels and attention_mask as many, or leave them out")
    kept = [index for index, attends in enumerate(mask) if attends]
    if any(labels[index] not in (ids[index], IGNORED) for index in kept):
        raise place.error(f"each label must equal its id or be {IGNORED}. Do not shift the labels")
    return Tokens([ids[index] for index in kept], [labels[index] for index in kept])
