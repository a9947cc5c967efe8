"""Labelled lines, for the commands that answer a question."""

from collections.abc import Sequence

from outgrow.cli.text import printable


def print_rows(rows: Sequence[tuple[str, str]]) -> None:
    """A label that repeats is shown once."""
    width, previous = max(len(label) for label, _ in rows), None
    for label, text in rows:
        print(f"{'' if label == previous else label:<{width}}  {printable(text)}")
        previous = label
