"""Chat templates: the built-in ones, and rendering a chat in the form that a model's own expects."""

import datetime
import inspect
import json
import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from outgrow.errors import InputError
from outgrow.llm.data.examples import Chat
from outgrow.llm.data.files import Location, brief
from outgrow.llm.data.messages import Message

MARK = "zzOutgrowMarkzz"  # stands in for a text, to see where a template puts it. No filter changes it.
_TODAY = datetime.datetime(2026, 1, 1)  # A run that is resumed on another day must get the same tokens.
_CLOCK_READING = re.compile(r"""\bstrftime_now\(\s*("[^"]*"|'[^']*')\s*\)""")
_MAX_TEMPLATE_BYTES = 1 << 18  # Jinja takes hundreds of bytes for each

_TOOLS = "{% for tool in tools %}{{ '\\n' + tool | tojson }}{% endfor %}"
_BODY = (
    "{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n' if m.reasoning_content }}{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}{{ '\\n' if m.content or not loop.first }}"
    "{{ '<tool_call>' + {'name': call.function.name, 'arguments': call.function.arguments} | tojson + '</tool_call>' }}"
    "{% endfor %}"
)
_CHATML = (
    "{% if tools %}{{ '<|im_start|>system\\nYou can call these tools:' }}" + _TOOLS + "{{ '<|im_end|>\\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}" + _BODY + "{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_PLAIN = (
    "{{ bos_token or '' }}{% if tools %}Tools:" + _TOOLS + "{{ '\\n\\n' }}{% endif %}"
    "{% for m in messages %}{{ m.role | capitalize + ':\\n' }}" + _BODY + "{{ eos_token if m.role == 'assistant' }}"
    "{{ '\\n\\n' }}{% endfor %}{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
TEMPLATES = {"chatml": _CHATML, "plain": _PLAIN}

ASK: Message = {"role": "user", "content": "a"}
_TOOL = {
    "name": "f",
    "description": "d",
    "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "d"}}, "required": ["x"]},
}


def template_text(flag: str) -> str:
    """What --chat-template names: a built-in template, a Jinja file, or Jinja source."""
    if os.path.isfile(flag):
        if os.path.getsize(flag) > _MAX_TEMPLATE_BYTES:
            raise InputError(f"--chat-template {flag} is over {_MAX_TEMPLATE_BYTES:,} bytes. Check the path.")
        try:
            return Path(flag).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"Cannot read --chat-template {flag} as UTF-8 text: {error}.") from None
    if flag not in TEMPLATES and "{{" not in flag:
        raise InputError(f"--chat-template is {brief(flag)}. Pass a Jinja file, {' or '.join(TEMPLATES)}.")
    return TEMPLATES.get(flag, flag)


def with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    """The message with `change` applied to the arguments of each of its calls."""
    calls = []
    for call in message["tool_calls"]:
        function = call["function"] | {"arguments": change(call["function"]["arguments"])}
        calls.append(call | {"function": function})
    return message | {"tool_calls": calls}


class ChatTemplate:
    """A tokenizer's template. Templates differ in the form of message that they take, which small trials find out."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._reserved = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"documents"}

    def render(self, chat: Chat, location: Location, prompt: bool = False) -> str:
        """The chat as text. With `prompt`, it ends with the start of the next reply, as when the model is served."""
        if not self._tokenizer.chat_template:
            raise location.error("the model has no chat template for this chat. Pass --chat-template plain or a file")
        if reserved := self._reserved & chat.template_variables.keys():
            raise location.error(f"chat_template_kwargs sets {min(reserved)}, which is no variable. Remove it")
        chat = replace(chat, messages=[self._adapted(message) for message in chat.messages])
        try:
            try:
                return self._apply(chat, prompt)
            except Exception:  # Some insist on ids and names that tie each result to its call.
                return self._apply(_with_call_ids(chat), prompt)
        except Exception as error:  # A template is a program, and can raise anything.
            cause = brief(str(error), 300)[1:-1]
            raise location.error(f"the chat template refused the row ({cause}). Mend one of the two") from None

    @property
    def takes_calls(self) -> bool:
        return self._call_form is not None

    def _adapted(self, message: Message) -> Message:
        if message["role"] == "developer" and not self._takes_developer:
            message = message | {"role": "system"}
        message = self._with_content_form(message)
        return self._call_form(message) if message.get("tool_calls") and self._call_form else message

    def _with_content_form(self, message: Message) -> Message:
        return _in_parts(message) if self._needs_parts else message

    @cached_property
    def _needs_parts(self) -> bool:
        ask = ASK | {"content": MARK}
        return MARK not in self._trial([ask]) and MARK in self._trial([_in_parts(ask)])

    @cached_property
    def _takes_developer(self) -> bool:
        messages = [{"role": "developer", "content": MARK}, ASK]
        return MARK in self._trial(list(map(self._with_content_form, messages)))

    @cached_property
    def _call_form(self) -> Callable[[Message], Message] | None:
        """What turns a message with calls into one that the template shows. None if it has no place for calls."""
        call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"x": MARK}}}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        for form in (_as_it_is, _with_json_arguments):
            messages = [self._with_content_form(ASK), form(self._with_content_form(reply))]
            text = self._trial(messages, [{"type": "function", "function": _TOOL}])
            if MARK in text and str({"x": MARK}) not in text:  # Python's spelling comes of printing what is not text.
                return form
        # One that shows calls without their arguments, or refuses these trials, gets them as they are.
        chats = [[ASK, reply | {"content": "b"}], [ASK, {"role": "assistant", "content": "b"}]]
        with_call, without = (self._trial(list(map(self._with_content_form, chat))) for chat in chats)
        return None if with_call and with_call == without else _as_it_is

    def _trial(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        try:
            return self._apply(Chat(messages, tools), prompt=False)
        except Exception:
            return ""

    def _apply(self, chat: Chat, prompt: bool) -> str:
        source = self._tokenizer.get_chat_template(tools=chat.tools)
        source = _CLOCK_READING.sub(lambda call: _TODAY.strftime(call[1]), source)
        settings = {"chat_template": source, "tokenize": False, "add_generation_prompt": prompt}
        text: str = self._tokenizer.apply_chat_template(
            chat.messages, chat.tools, **settings, **chat.template_variables
        )
        text.encode()  # It raises for half of a character.
        return text


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _as_it_is(message: Message) -> Message:
    return message


def _with_json_arguments(message: Message) -> Message:
    return with_arguments(message, lambda each: each if isinstance(each, str) else json.dumps(each, ensure_ascii=False))


def _with_call_ids(chat: Chat) -> Chat:
    """Gives each call an id of nine characters, as Mistral demands, and each result its call's id and name."""
    messages = []
    unanswered: list[tuple[Any, dict[str, Any]]] = []  # each call's id in the data, and the call with its new one
    count = 0
    for message in chat.messages:
        if message.get("tool_calls"):
            unanswered = []
            for call in message["tool_calls"]:
                count += 1
                unanswered.append((call.get("id"), call | {"id": f"call{count:05}"}))
            message = message | {"tool_calls": [call for _, call in unanswered]}
        elif message["role"] == "tool" and unanswered:
            given_ids = [given for given, _ in unanswered]
            answered = message.get("tool_call_id")
            _, call = unanswered.pop(given_ids.index(answered) if answered in given_ids else 0)
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        messages.append(message)
    return replace(chat, messages=messages)
