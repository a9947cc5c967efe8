"""Options from a TOML file. They become the flags' defaults, so a flag wins."""

import difflib
import inspect
import os
import re
import tomllib
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from outgrow.cli.flags import OTHER_NAMES
from outgrow.errors import InputError

_MAX_BYTES = 1 << 20
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}
# Text that is a path only if the file has such a neighbour: the rest are hub ids, names and fractions.
_MAYBE_PATHS = ("model", "eval", "chat_template")


def read_config(path: Path, parameters: Mapping[str, inspect.Parameter]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in _entries(_parse(path)):
        name = key.lstrip("-").replace("-", "_").lower()
        if name == "no_shuffle" and isinstance(value, bool):
            name, value = "shuffle", not value
        if name not in parameters:
            close = difflib.get_close_matches(OTHER_NAMES.get(name, name), parameters, 1)
            advice = f"Did you mean {close[0]}?" if close else "The keys are the names of the flags."
            raise InputError(f"{path}: there is no option {key[:60]!r}. {advice}")
        if name in values:
            raise InputError(f"{path} sets {name} twice. Keep one.")
        if name == "data":
            values[name] = [
                _checked(path, name, each, Path) for each in (value if isinstance(value, list) else [value])
            ]
        else:
            values[name] = _checked(path, name, value, typing.get_args(parameters[name].annotation)[0])
    return values


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
        if len(raw) > _MAX_BYTES:
            raise InputError(f"--config {path} is over the limit of 1MiB. Pass a TOML file of options.")
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        return tomllib.loads(re.sub(r"\r\n?", "\n", text))
    except OSError as error:
        raise InputError(f"Cannot read --config {path}: {error.strerror}. Check the path.") from None
    except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Write lines such as memory = '4GiB'.") from None


def _entries(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Tables only group the keys."""
    for key, value in table.items():
        yield from value.items() if isinstance(value, dict) else [(key, value)]


def _checked(path: Path, name: str, value: Any, annotation: Any) -> Any:
    kinds = typing.get_args(annotation) or (annotation,)
    choices = [c for kind in kinds for c in ([kind] if isinstance(kind, str) else typing.get_args(kind))]
    if choices:
        if str(value) not in choices:
            raise InputError(f"{path}: {name} is {value!r:.60}. Write one of {', '.join(map(repr, choices))}.")
        return str(value)
    if name == "lora_targets" and isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ",".join(value)
    if type(value) in (int, float) and (name in ("eval", "warmup") or name.endswith("memory")):
        return str(value)
    wanted = str if kinds[0] is Path else kinds[0]
    if type(value) is not wanted and (type(value), wanted) != (int, float):
        quoted = " without quotes" * isinstance(value, str)
        raise InputError(f"{path}: {name} is {value!r:.60}. Write {_WORDS[wanted]}{quoted}.")
    if isinstance(value, str) and ("\0" in value or not value):
        raise InputError(f"{path}: {name} is {value!r:.60}. Give it a value, or remove the line.")
    if name in ("data", "eval") and value.startswith("hf:"):
        return value
    if kinds[0] is Path or name in _MAYBE_PATHS:
        beside = os.path.join(path.parent, os.path.expanduser(value))
        is_file_name = name == "eval" and not re.fullmatch(r"[\d.]+%?", value)
        if kinds[0] is Path or is_file_name or value.startswith(("./", "../")) or os.path.exists(beside):
            return beside
    return value
