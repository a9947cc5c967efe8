"""Every dialect of chat, brought to the one form that transformers' templates take.

A message is a dict with `role` (system, developer, user, assistant or tool) and `content`, which is always text. A
reply may have `tool_calls`, each {"type": "function", "function": {"name": ..., "arguments": {...}}}, and reasoning,
which is kept under all of `REASONING_KEYS`, as templates differ in the one that they read. One that must not be learnt
has `"weight": 0`. Other keys are passed on as they are.
"""

import json
import re
from contextlib import suppress
from typing import Any

from outgrow.errors import InputError
from outgrow.llm.data.cells import as_list, as_text, by_canonical_name, canonical, is_blank
from outgrow.llm.data.files import Location, brief
from outgrow.llm.data.json_rows import json_cell

Message = dict[str, Any]
MAX_MESSAGES = 4096
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CALL_ROLE = "function_call"  # ShareGPT's turn whose text is a call, or a list of them
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "bot", "model", "ai", "chatgpt"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), _CALL_ROLE),
}
# Text that is JSON may be a prompt as well as a chat, so a chat must show all three of these signs.
_BRACKETED = re.compile(r"""\s*\[?\s*\{\s*["'].*\}\s*\]?\s*""", re.DOTALL)
_ROLE_KEY = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.IGNORECASE)
_CONTENT_KEY = re.compile(r"""["'](content|value|tool_calls)["']\s*:""")


def holds_messages(value: Any) -> bool:
    """Whether a cell is a message or a list of them, also as JSON text, and not plain text."""
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, str):
        return bool(_BRACKETED.fullmatch(first) and _ROLE_KEY.search(first) and _CONTENT_KEY.search(first))
    return isinstance(first, dict) and any(canonical(key) in ("role", "from") for key in first)


def read_messages(value: Any, location: Location, name: str) -> list[Message]:
    """The messages in a cell called `name`."""
    turns = as_list(value, location, name)
    if len(turns) > MAX_MESSAGES:
        raise location.error(f"{name} has {len(turns):,} messages, over the limit of {MAX_MESSAGES:,}. Split the chat")
    messages: list[Message] = []
    for number, turn in enumerate(turns, 1):
        for message in _read_turn(turn, location, f"message {number} of {name}"):
            if message["role"] != _CALL_ROLE:
                messages.append(message)
            elif messages and messages[-1]["role"] == "assistant":  # It is one reply, which ShareGPT gives in parts.
                messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
            else:
                messages.append(message | {"role": "assistant"})
    return messages


def read_tools(value: Any, location: Location, name: str) -> list[Any] | None:
    """The tools that a chat offers, each as {"type": "function", "function": ...}."""
    tools = []
    for tool in as_list(value, location, name):
        if isinstance(tool, dict) and "name" in tool and tool.get("type", "function") == "function":
            schema = {"parameters" if key == "input_schema" else key: part for key, part in tool.items()}
            schema.pop("type", None)
            tool = {"type": "function", "function": schema}
        tools.append(tool)
    return tools or None


def _read_turn(turn: Any, location: Location, name: str) -> list[Message]:
    """One message, after any tool results that were among its parts."""
    fields = by_canonical_name(turn, location) if isinstance(turn, dict) else {}
    role = fields.pop("role", None) or fields.pop("from", None)
    content = fields.pop("content", fields.pop("value", fields.get("refusal")))
    calls = as_list(fields.pop("tool_calls", None) or fields.pop("function_call", None), location, f"a call in {name}")
    reasoning = next((fields[key] for key in REASONING_KEYS if not is_blank(fields.get(key))), "")
    if role is None or (content is None and not calls and not reasoning):
        raise location.error(f"{name} is {brief(turn)}. It needs role and content, or from and value")
    if not isinstance(role, str) or canonical(role) not in _ROLES:
        raise location.error(f"{name} has the role {brief(role)}. Use system, user, assistant or tool")
    role = _ROLES[canonical(role)]
    reasoning = as_text(reasoning, location, f"the reasoning of {name}")

    texts: list[str] = []
    results: list[Message] = []
    if role == _CALL_ROLE:
        calls = calls or as_list(content, location, name)
    elif role == "tool":
        texts.append(_result_text(content, location, name))
    elif content is not None:
        for part in content if isinstance(content, list) else [content]:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind == "tool_use":
                calls.append(part)
            elif kind == "tool_result":
                result = _result_text(part.get("content", ""), location, name)
                results.append({"role": "tool", "content": result, "tool_call_id": part.get("tool_use_id")})
            elif kind in ("thinking", "reasoning"):
                reasoning += as_text(part.get(kind) or _text_of_part(part), location, name)
            else:
                texts.append(as_text(_text_of_part(part), location, name))
    if results and not texts:
        return results

    message = fields | {"role": role, "content": "".join(texts)}
    if calls or role == _CALL_ROLE:
        message["tool_calls"] = [_read_call(call, location, name) for call in calls]
    if reasoning:
        message |= dict.fromkeys(REASONING_KEYS, reasoning)
    if fields.get("label") is False or any(fields.get(key) in (0, "0") for key in ("weight", "train", "training")):
        message["weight"] = 0
    return [*results, message]


def _text_of_part(part: Any) -> Any:
    """The text of a part of a message's content. Any other part, such as an image, is returned as it is."""
    if not isinstance(part, dict):
        return part
    keys = ("text", "value", "content", "refusal") if part.get("type") in ("text", "refusal") else ("text",)
    return next((part[key] for key in keys if part.get(key) is not None), part)


def _result_text(content: Any, location: Location, name: str) -> str:
    """A tool's result. Data that is not text becomes JSON, as a client would send it."""
    parts = content if isinstance(content, list) else [content]
    if parts and all(isinstance(part, dict) and part.keys() <= {"type", "text", "value"} for part in parts):
        texts = [_text_of_part(part) for part in parts]
        if all(isinstance(text, str) for text in texts):
            content = "".join(texts)
    if isinstance(content, dict | list | bool):
        content = json.dumps(content, ensure_ascii=False)
    return as_text(content, location, name)


def _read_call(call: Any, location: Location, name: str) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise location.error(f"{name} has the tool call {brief(call)}. It needs a name and arguments")
    keys = ("arguments", "parameters", "input", "args")
    arguments: Any = next((function[key] for key in keys if not is_blank(function.get(key))), {})
    with suppress(InputError):  # Text that is not JSON stays text, and the chat's reader reports it.
        for _ in range(2):  # Some sets were encoded twice.
            if isinstance(arguments, str):
                arguments = json_cell(arguments, location, name)
    read = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": call["id"], **read} if call.get("id") is not None else read
