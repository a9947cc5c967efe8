"""A record is a row as its file holds it, with its place there."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outgrow.errors import InputError

MAX_ROW_CHARS = 8 << 20
MAX_DEPTH = 64
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters. Split it, or put long text in a .txt"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it"


@dataclass(frozen=True, slots=True)
class Place:
    file: Path
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"

    def error(self, cause: str) -> InputError:
        return InputError(f"{self}: {cause}.")


@dataclass(frozen=True, slots=True)
class Record:
    place: Place
    value: Any


def brief(value: object) -> str:
    """A user's value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
