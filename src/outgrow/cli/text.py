"""Lines for the terminal, which nothing in a user's file or its name may steer."""

import sys
from collections.abc import Sequence

from outgrow.llm.wording import in_flags


def printable(text: str) -> str:
    """Control characters but the tab, and whatever the output's encoding lacks, as escapes."""
    shown = "".join(c if c.isprintable() or c in "\t\xa0" else c.encode("unicode_escape").decode() for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def say(message: str) -> None:
    print(f"outgrow: {printable(in_flags(' '.join(message.splitlines())))}", file=sys.stderr)


def print_rows(rows: Sequence[tuple[str, str]]) -> None:
    """A label that repeats is shown once."""
    width, previous = max(len(label) for label, _ in rows), None
    for label, text in rows:
        print(f"{'' if label == previous else label:<{width}}  {printable(text)}")
        previous = label
