"""The names and values in a row, read as the text or list that they should be, whatever file they came from."""

import re
from functools import lru_cache
from typing import Any

from outgrow.llm.data.files import MAX_ROW_CHARS, TOO_LONG, Location, brief
from outgrow.llm.data.json_rows import Number, json_cell

_SURROGATE = re.compile("[\ud800-\udfff]")


def canonical(name: str) -> str:
    """A column's name in lower case, with underscores between its words."""
    return _canonical(name) if len(name) <= 256 else name  # The cache must not hold on to long ones.


@lru_cache(maxsize=256)
def _canonical(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip(" \t\n\xa0\ufeff\u200b").casefold())


def by_canonical_name(value: dict[str, Any], location: Location) -> dict[str, Any]:
    """An object's fields under their canonical names, without those that are null."""
    fields: dict[str, Any] = {}
    for name, field in value.items():
        if field is not None and fields.setdefault(canonical(name), field) != field:
            raise location.error(f"two keys spell {brief(canonical(name))} and differ in value. Keep one")
    return fields


def is_blank(value: Any) -> bool:
    return value in (None, [], "") or (isinstance(value, str) and value.isspace())


def as_text(value: Any, location: Location, name: str) -> str:
    """A string, or a number as it was typed. `name` says in an error what the value is."""
    if isinstance(value, Number):
        return value.spelling
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise location.error(f"{name} is {brief(value)}, not text. Store it as a string")
    if len(value) > MAX_ROW_CHARS:
        raise location.error(TOO_LONG)
    if half := _SURROGATE.search(value):
        raise location.error(f"{name} holds half of a character, {half[0]!r}. Remove it")
    return value


def as_list(value: Any, location: Location, name: str) -> list[Any]:
    """A list, which may be kept as JSON text, as may the objects in it. One object stands for a list of one."""
    if is_blank(value):
        return []
    if isinstance(value, str):
        value = json_cell(value, location, name)
    if isinstance(value, dict):
        return [value]
    if not isinstance(value, list):
        raise location.error(f"{name} is {brief(value)}. It must be a list")
    if value and all(isinstance(item, str) and item.startswith("{") for item in value):
        return as_list(f"[{','.join(value)}]", location, name)
    return value
