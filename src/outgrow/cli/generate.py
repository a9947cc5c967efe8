"""`outgrow generate`: the reply goes to standard output as it is made, and nothing else does."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from outgrow.cli.text import printable, say
from outgrow.errors import InputError
from outgrow.llm.data.files import Location
from outgrow.llm.data.json_rows import json_value
from outgrow.llm.data.messages import Message, read_tools
from outgrow.llm.inference.budget import InferenceBudget
from outgrow.llm.inference.replies import Replier
from outgrow.llm.models.generation import Generator, Sampling, end_ids, working_bytes

MAX_PROMPT_CHARS = 1 << 20
MAX_PROMPT_BYTES = 4 * MAX_PROMPT_CHARS


def print_reply(model: str, prompt: str, *, chat: bool, **flags: Any) -> None:
    printer = ReplyPrinter(model, flags)
    if prompt == "-":
        prompt = typed_text(sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1))
    check_length(prompt)
    generator = printer.generator
    if chat and generator.tokenizer.chat_template:
        ids = generator.encode_chat([*printer.opening, {"role": "user", "content": prompt}], printer.tools)
    elif printer.opening or printer.tools:
        flag = "--system" if printer.opening else "--tools"
        raise InputError(f"{flag} needs a chat template, and none is in use. Put its text in the prompt.")
    else:
        ids = generator.encode_text(prompt)
    printer.load(len(ids))
    printer.print_reply(ids)


def typed_text(data: bytes) -> str:
    return data.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")


def check_length(prompt: str) -> None:
    if len(prompt) > MAX_PROMPT_CHARS:
        raise InputError(f"The prompt is over the limit of {MAX_PROMPT_CHARS:,} characters. Cut it.")


class ReplyPrinter:
    """A model under the flags that `generate` and `chat` share."""

    def __init__(self, model: str, flags: Mapping[str, Any]) -> None:
        self._sampling = Sampling(**{name: flags[name] for name in ("sample", "temperature", "top_p", "seed")})
        self._max_new_tokens: int = flags["max_new_tokens"]
        self._budget = InferenceBudget(flags)
        self.tools = None if flags["tools"] is None else _read_tools(flags["tools"])
        system = flags["system"]
        self.opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.generator = Generator(model)

    def load(self, prompt_tokens: int) -> None:
        """Reads the weights, if the budget has room for a reply to such a prompt."""
        self._least_bytes = self._budget.plan(self.generator).min_memory_bytes
        self._check_room(prompt_tokens)
        self._budget.load(self.generator)
        self._replier = Replier(self.generator.model, self._sampling)
        if self._sampling.seed is not None and self._sampling.is_greedy:
            say("Replies are greedy, so --seed changes nothing. Pass --sample or --temperature to sample.")

    def print_reply(self, prompt: list[int]) -> str:
        """Prints the reply as it is made, and returns its text."""
        self._check_room(len(prompt))
        ends = end_ids(self.generator.model)
        # A tool call is often marked by special tokens.
        streamer = _Streamer(self.generator.tokenizer, ends, skip_special_tokens=not self.tools)
        reply = self._replier.reply(prompt, self._max_new_tokens, streamer)
        if reply[-1] not in ends:
            cause = "--max-new-tokens" if len(reply) == self._max_new_tokens else "the model's last position"
            say(f"The reply was cut after {len(reply):,} tokens, at {cause}.")
        spoken = [token for token in reply if token not in ends]
        return str(self.generator.tokenizer.decode(spoken, skip_special_tokens=not self.tools))

    def _check_room(self, prompt_tokens: int) -> None:
        needed = working_bytes(self.generator.config, prompt_tokens, self._max_new_tokens)
        self._budget.check(self._least_bytes, needed, "a smaller --max-new-tokens needs less")


def _read_tools(file: Path) -> list[Any]:
    try:
        with file.expanduser().open(encoding="utf-8-sig") as stream:
            text = stream.read(MAX_PROMPT_CHARS + 1)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read --tools {file} as UTF-8 text: {error}.") from None
    if len(text) > MAX_PROMPT_CHARS:
        raise InputError(f"--tools {file} is over the limit of {MAX_PROMPT_CHARS:,} characters. Check the path.")
    location = Location(file, 1)
    value = json_value(text, location)
    tools = read_tools(value.get("tools", value) if isinstance(value, dict) else value, location, "--tools")
    if not tools or not all(isinstance(tool, dict) and "type" in tool for tool in tools):
        raise InputError(f'--tools {file} must hold a JSON list of schemas, each with a "name" or a "function".')
    return tools


class _Streamer(transformers.TextStreamer):
    def __init__(self, tokenizer: Any, ends: list[int], *, skip_special_tokens: bool) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=skip_special_tokens)
        self._hidden = [] if skip_special_tokens else ends

    def put(self, value: torch.Tensor) -> None:
        if self.next_tokens_are_prompt or int(value) not in self._hidden:
            super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if sys.stdout.isatty():
            text = "\n".join(map(printable, text.split("\n")))
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="\n" * stream_end, flush=True)
