"""A chat as its template renders it, divided into the parts that count in the loss and those that do not.

The template need mark nothing. A reply is found by rendering the chat again with a mark in place of some text, and
comparing. The whole chat is rendered each time, because many templates change earlier turns as later ones are added.

A plain reply counts from its first character to its end token. One with reasoning or tool calls counts all that the
model writes when it is served: from the end of the generation prompt to where the chat would end if this reply were its
last. What a template puts between a call and the rest of the reply, as Gemma does the tool's result, does not count.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from outgrow.errors import InputError
from outgrow.llm.data.examples import Chat
from outgrow.llm.data.files import Location
from outgrow.llm.data.messages import REASONING_KEYS, Message
from outgrow.llm.data.templates import ASK, MARK, ChatTemplate, with_arguments
from outgrow.llm.data.tokenising import shared_length

_REPLY_MARK = "\ue000reply\ue001"  # No real reply begins or ends as this does.
_LONGEST_TOKEN_CHARS = 64
_SAMPLE_CHARS = 200
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_ONLY_CALLS = {"content": "", "tool_responses": None}  # Gemma's own dialect keeps the results in the reply.
_OTHER_CONTENT = ("images", "image", "audio", "videos", "function_calls", "functions", "tool_responses", "tools")
_NOWHERE = Location(Path(), 0)


class ChatFormat:
    """Finds the replies in chats that one tokenizer's template has rendered."""

    def __init__(self, tokenizer: Any) -> None:
        self.template = ChatTemplate(tokenizer)
        self._tokenizer = tokenizer
        added = [token for token in tokenizer.get_added_vocab() if token.strip()]
        # A template may end replies with <|a_word|> that this tokenizer spells in several tokens.
        enders = [*map(re.escape, sorted(added, key=len, reverse=True)), r"<\|\w+\|>"]
        self._end_token = re.compile(rf"\s*(?:{'|'.join(enders)})")

    def render(self, chat: Chat, location: Location) -> "RenderedChat":
        return RenderedChat(self.template, chat, location)

    def segments(self, rendered: "RenderedChat") -> Iterator[tuple[str, bool]]:
        """Consecutive parts of the chat's text, each with whether it counts. Later ones cost only if asked for."""
        whole = rendered.text
        messages = rendered.chat.messages
        done = 0
        for index, message in enumerate(messages):
            said = message["content"].strip() or message.get("tool_calls") or message.get("reasoning_content")
            if message["role"] != "assistant" or message.get("weight") == 0 or not said:
                continue
            has_end_token = True
            for start, end, has_end_token in self._spans(rendered, index, done):  # noqa: B007
                yield whole[done:start], False
                yield whole[start:end], True
                done = end
            if not has_end_token and index == len(messages) - 1 and self._tokenizer.eos_token:
                # Without an end token the model would never learn to stop.
                yield self._tokenizer.eos_token, True
                return
        yield whole[done:], False

    def last_id_of_reply(self) -> int | None:
        """The token with which the template ends a reply, unless it refuses the simplest chat."""
        try:
            rendered = self.render(Chat([ASK, {"role": "assistant", "content": "b"}]), _NOWHERE)
            reply = "".join(text for text, counts in self.segments(rendered) if counts)
        except InputError:
            return None
        return int(self._tokenizer.encode(reply, add_special_tokens=False)[-1])

    def _spans(self, rendered: "RenderedChat", index: int, done: int) -> list[tuple[int, int, bool]]:
        """Where the reply's own text starts and ends, at or after `done`, and whether it ends with an end token."""
        message = rendered.chat.messages[index]
        has_calls = bool(message.get("tool_calls"))
        is_plain = not (has_calls or message.get("reasoning_content") or "</think>" in message["content"])
        calls_end = self._calls_end(rendered, index) if has_calls else None
        content = None
        if calls_end is None:
            content = self._content_span(rendered, index, {"tool_calls": None})
            if has_calls and not (content and content[0] < content[1]):
                return []  # The template leaves it out, which `omissions` reports.
        elif message["content"].strip():
            content = self._content_span(rendered, index, {})

        spans = [content] if content else []
        if not is_plain:
            start = rendered.served_start(index, done)
            if content:
                start = min(start, content[0])
            if calls_end is not None:
                later = [span for span in spans if span[0] >= calls_end[0]]
                spans = [(start, *calls_end), *later]
            elif content:
                spans = [(start, *content[1:])]
        if not spans or not done <= spans[0][0] < spans[0][1]:
            raise rendered.location.error(
                f"the chat template does not show message {index + 1} once. Pass --chat-template"
            )
        return spans

    def _content_span(self, rendered: "RenderedChat", index: int, changes: Message) -> tuple[int, int, bool] | None:
        """The span that differs when the message, with `changes`, says something else."""
        whole = rendered.text
        before, mark, after = rendered.changed(index, changes | {"content": _REPLY_MARK}).partition(_REPLY_MARK)
        if not mark:
            return None
        start = shared_length(whole, before)
        end = len(whole) - shared_length(whole[start:][::-1], after[::-1])
        if self._reply_ending and whole.startswith(self._reply_ending, end):
            return start, end + len(self._reply_ending), True
        if self._reply_ending and (rendered.chat.messages[index] | changes).get("tool_calls"):
            return start, end, True  # The reply goes on.
        ending = self._end_token.match(whole, end) or _match_across(self._end_token, whole, start, end)
        return (start, ending.end(), True) if ending else (start, end, False)

    def _calls_end(self, rendered: "RenderedChat", index: int) -> tuple[int, bool] | None:
        """Where the calls end, and whether with an end token. None if the template does not show them."""
        marked = with_arguments(rendered.chat.messages[index], _marked_arguments)
        _, mark, after = rendered.changed(index, marked).rpartition(MARK)
        if not mark:
            return None
        closing = rendered.changed(index, marked | _ONLY_CALLS, is_last=True).rpartition(MARK)[2]
        own = after[: _shared_tags(after, closing)].rstrip()
        start = len(rendered.text) - len(after)
        if self._reply_ending and self._reply_ending in own:
            return start + own.index(self._reply_ending) + len(self._reply_ending), True
        end = start + len(own)
        if self._reply_ending and own == closing.rstrip():
            return end, True  # Calls have an end token of their own.
        # In OLMo's template the last reply ends otherwise than the rest. In GLM's, only the next header ends one.
        ending = self._end_token.match(rendered.text, end)
        return (ending.end(), True) if ending else (end, bool(self._reply_ending))

    @cached_property
    def _reply_ending(self) -> str:
        """The end token that the template puts after a plain reply, or the run of them that follows every reply."""
        reply = {"role": "assistant", "content": MARK}
        try:
            _, inner, last = self.template.render(Chat([ASK, reply, ASK, reply]), _NOWHERE).split(MARK)
        except ValueError:
            return ""
        last = last.rstrip()
        if inner.startswith(last) and not self._end_token.sub("", last):
            return last
        ending = self._end_token.match(last)
        return ending[0] if ending else ""


class RenderedChat:
    """A chat with its text, which can be compared with the text of the chat a little changed."""

    def __init__(self, template: ChatTemplate, chat: Chat, location: Location) -> None:
        self._template = template
        self.chat = chat
        self.location = location
        self.text = template.render(chat, location) if chat.messages else ""

    def changed(self, index: int, changes: Message, is_last: bool = False, prompt: bool = False) -> str:
        """The text with `changes` made to one message; None removes a key. With `is_last`, the chat ends there."""
        messages = self.chat.messages[: index + 1 if is_last else None]
        messages[index] = {key: value for key, value in (messages[index] | changes).items() if value is not None}
        return self._render(replace(self.chat, messages=messages), prompt)

    def served_start(self, index: int, done: int) -> int:
        """Where a served model would begin to write this reply: after the generation prompt."""
        if index and self.chat.messages[index - 1]["role"] != "assistant":
            _, mark, after = self.changed(index - 1, {"content": MARK}).rpartition(MARK)
            prompt = self.changed(index - 1, {"content": MARK}, is_last=True, prompt=True)
            if prompt == self.changed(index - 1, {"content": MARK}, is_last=True):  # It has no generation prompt here.
                prompt = self._before_plain_reply([*self.chat.messages[: index - 1], self._marked(index - 1)])
            rest = after[_shared_tags(after, prompt.rpartition(MARK)[2]) :]
            if mark and self.text.endswith(rest):
                return len(self.text) - len(rest)
        return max(done, _shared_tags(self.text, self._before_plain_reply(self.chat.messages[:index])))

    def omissions(self) -> list[str]:
        """The kinds of thing that the template leaves out of this chat."""
        chat = self.chat
        found = []
        if chat.tools and self._render(replace(chat, tools=None)) == self.text:
            found.append("tools")
        for key in _OTHER_CONTENT:
            if any(message.get(key) for message in chat.messages):
                without = [{name: part for name, part in each.items() if name != key} for each in chat.messages]
                if self._render(replace(chat, messages=without)) == self.text:
                    found.append(f"a message with {key!r}")

        # Most text is there as it is. The rest may only be escaped, so it is replaced by marks, which are counted.
        doubts: list[str] = []

        def mark(what: str) -> str:
            doubts.append(what)
            return f"{MARK}{len(doubts) - 1}z"

        marked = []
        for message in chat.messages:
            what = "the text of a reply" if message["role"] == "assistant" else f"a {message['role']} message"
            text = message["content"]
            if message["role"] == "assistant":
                thought, _, text = text.rpartition("</think>")
                if not self._shows(thought.rpartition("<think>")[2]):
                    found.append("reasoning")
            if not self._shows(text):
                message = message | {"content": mark(what)}
            if not self._shows(message.get("reasoning_content", "")):
                message = message | dict.fromkeys(REASONING_KEYS, mark("reasoning"))
            if message.get("tool_calls"):
                message = with_arguments(message, lambda _: {"x": mark("a tool call")})
            marked.append(message)
        if doubts:
            shown = set(re.findall(rf"{MARK}(\d+)z", self._render(replace(chat, messages=marked))))
            found += [what for number, what in enumerate(doubts) if str(number) not in shown]
        return found

    def _shows(self, text: str) -> bool:
        return text[:_SAMPLE_CHARS].strip() in self.text

    def _render(self, chat: Chat, prompt: bool = False) -> str:
        return self._template.render(chat, self.location, prompt)

    def _marked(self, index: int) -> Message:
        return self.chat.messages[index] | {"content": MARK}

    def _before_plain_reply(self, messages: list[Message]) -> str:
        chat = replace(self.chat, messages=[*messages, {"role": "assistant", "content": _REPLY_MARK}])
        return self._render(chat).partition(_REPLY_MARK)[0]


def _marked_arguments(arguments: Any) -> Any:
    return arguments | {MARK: MARK} if isinstance(arguments, dict) else f"{arguments}{MARK}"


def _shared_tags(text: str, other: str) -> int:
    """The length of the start that the two share, without the "<t" that <think> shares with <tool_call>."""
    length = shared_length(text, other)
    tag = _match_across(_TAG, text, 0, length)
    return tag.start() if tag else length


def _match_across(pattern: re.Pattern[str], text: str, start: int, position: int) -> re.Match[str] | None:
    """A match at or after `start` that has `position` inside it."""
    near = pattern.finditer(text, max(start, position - _LONGEST_TOKEN_CHARS), position + _LONGEST_TOKEN_CHARS)
    return next((match for match in near if match.start() < position < match.end()), None)
