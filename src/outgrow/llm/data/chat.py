"""A chat as its template renders it, divided into the parts that count in the loss and those that do not."""

import datetime
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from outgrow.errors import InputError
from outgrow.llm.data.examples import Chat, Message
from outgrow.llm.data.files import Location, brief
from outgrow.llm.data.tokenising import shared_length

_MARK = "\ue000reply\ue001"
_TODAY = datetime.datetime(2026, 1, 1)  # A run that is resumed on another day must get the same tokens.
_CLOCK_READING = re.compile(r"""\bstrftime_now\(\s*("[^"]*"|'[^']*')\s*\)""")
_LONGEST_END_CHARS = 64
_MAX_TEMPLATE_BYTES = 1 << 18  # Jinja takes hundreds of bytes for each
_CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_PLAIN = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize + ':\\n' + m.content }}"
    "{{ (eos_token if m.role == 'assistant' else '') + '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
TEMPLATES = {"chatml": _CHATML, "plain": _PLAIN}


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


class ChatFormat:
    """Finds each reply by rendering the chat again with a mark in its place, so the template need mark nothing."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = [token for token in tokenizer.get_added_vocab() if token.strip()]
        # A template may end replies with <|a_word|> that this tokenizer spells in several tokens.
        enders = [*map(re.escape, sorted(added, key=len, reverse=True)), r"<\|\w+\|>"]
        self._end_token = re.compile(rf"\s*(?:{'|'.join(enders)})")

    def segments(self, chat: Chat, location: Location) -> Iterator[tuple[str, bool]]:
        """Consecutive parts of the rendered chat, each with whether it counts. Later ones cost only if asked for."""
        if not chat.messages:
            return
        whole = self._render(chat.messages, chat, location)
        done = 0
        for index, message in enumerate(chat.messages):
            said = message["content"].strip() or message.get("tool_calls")
            if message["role"] != "assistant" or message.get("weight") == 0 or not said:
                continue
            marked = [*chat.messages[:index], {"role": "assistant", "content": _MARK}, *chat.messages[index + 1 :]]
            before, mark, after = self._render(marked, chat, location).partition(_MARK)
            start = shared_length(whole, before)
            end = len(whole) - shared_length(whole[start:][::-1], after[::-1])
            if not mark or not done <= start < end:
                raise location.error(f"the chat template does not show message {index + 1} once. Pass --chat-template")
            ending = self._end_token.match(whole, end) or self._token_across(whole, start, end)
            yield whole[done:start], False
            done = ending.end() if ending else end
            yield whole[start:done], True
            if not ending and index == len(chat.messages) - 1 and self._tokenizer.eos_token:
                # Without an end token the model would never learn to stop.
                yield self._tokenizer.eos_token, True
                return
        yield whole[done:], False

    def last_id_of_reply(self) -> int | None:
        """The token with which the template ends a reply, unless it refuses the simplest chat."""
        chat = Chat([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
        try:
            reply = "".join(text for text, counts in self.segments(chat, Location(Path(), 0)) if counts)
        except InputError:
            return None
        return int(self._tokenizer.encode(reply, add_special_tokens=False)[-1])

    def _token_across(self, whole: str, start: int, end: int) -> re.Match[str] | None:
        """A tool call may end with another token than a reply does, whose last characters are the same."""
        near = self._end_token.finditer(whole, max(start, end - _LONGEST_END_CHARS), end + _LONGEST_END_CHARS)
        return next((token for token in near if token.start() < end < token.end()), None)

    def _render(self, messages: list[Message], chat: Chat, location: Location) -> str:
        if not self._tokenizer.chat_template:
            raise location.error("the model has no chat template for this chat. Pass --chat-template plain or a file")
        try:
            source = self._tokenizer.get_chat_template(tools=chat.tools)
            source = _CLOCK_READING.sub(lambda call: _TODAY.strftime(call[1]), source)
            text: str = self._tokenizer.apply_chat_template(messages, chat.tools, chat_template=source, tokenize=False)
            text.encode()
        except Exception as error:  # A template is a program, and can raise anything.
            raise location.error(f"the chat template refused the row ({error}). Mend one of the two") from None
        return text
