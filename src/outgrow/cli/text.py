"""Users' text stays text: nothing in a file or its name may steer the terminal."""

import sys

from outgrow.finetune.wording import in_flags


def printable(text: str) -> str:
    """Control characters but the tab, and whatever the output's encoding lacks, as escapes."""
    shown = "".join(c if c.isprintable() or c in "\t\xa0" else c.encode("unicode_escape").decode() for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def say(message: str) -> None:
    print(f"outgrow: {printable(in_flags(' '.join(message.splitlines())))}", file=sys.stderr)
