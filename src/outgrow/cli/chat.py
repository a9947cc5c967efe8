"""`outgrow chat`: a line of standard input is a message, and standard output gets the replies alone."""

import sys
from collections.abc import Iterator
from typing import Any

from outgrow.cli.generate import MAX_PROMPT_BYTES, ReplyPrinter, check_length, typed_text
from outgrow.cli.text import say
from outgrow.errors import BudgetError, InputError
from outgrow.llm.data.messages import Message

_FIRST_MESSAGE_TOKENS = 128  # the budget that is quoted has room for these
_QUOTES = '"""'
_HELP = f"/reset forgets the conversation, /tool TEXT answers a call, /exit ends. {_QUOTES} goes around several lines."


def converse(model: str, **flags: Any) -> None:
    printer = ReplyPrinter(model, flags)
    generator = printer.generator
    if not generator.tokenizer.chat_template:
        raise InputError(f"{model} has no chat template. Use `outgrow generate`, which continues a text.")
    # A flag that the template refuses shows now, before the weights are read.
    greeting = generator.encode_chat([*printer.opening, {"role": "user", "content": "Hi"}], printer.tools)
    printer.load(len(greeting) + _FIRST_MESSAGE_TOKENS)
    is_typed = sys.stdin.isatty()
    if is_typed:
        say(_HELP)
    history = printer.opening
    for text in _entries(is_typed):
        if text.strip() == "/exit":
            return
        if text.strip() == "/reset":
            history = printer.opening
            continue
        asked = [*history, _message(text)]
        try:
            reply = printer.print_reply(generator.encode_chat(asked, printer.tools))
            history = [*asked, {"role": "assistant", "content": reply}]
        except (InputError, BudgetError, KeyboardInterrupt) as error:
            if not is_typed:  # A script's later messages may build on this one.
                raise
            if isinstance(error, KeyboardInterrupt):
                print()
            say(f"{str(error) or 'Stopped.'} The message is left out; /reset starts afresh.")


def _message(text: str) -> Message:
    if text.startswith("/tool "):
        return {"role": "tool", "content": text.removeprefix("/tool ")}
    return {"role": "user", "content": text}


def _entries(is_typed: bool) -> Iterator[str]:
    """Each line that is not blank, or all the lines between two of three quotes."""

    def next_line(prompt: str) -> bytes:
        if is_typed:
            print(prompt, end="", file=sys.stderr, flush=True)
        return sys.stdin.buffer.readline(MAX_PROMPT_BYTES + 1)

    while line := next_line("> "):
        text = typed_text(line)
        if text.strip() == _QUOTES:
            text = ""
            while (line := next_line("  ")) and typed_text(line).strip() != _QUOTES:
                text += typed_text(line) + "\n"
                check_length(text)
            text = text.removesuffix("\n")
        check_length(text)
        if text.strip():
            yield text
