"""Options as typed values: from a TOML file, where they become the flags' defaults, or as keywords of a call."""

import difflib
import inspect
import os
import re
import tomllib
import typing
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from outgrow.cli.flags import FINETUNE, OTHER_NAMES
from outgrow.errors import InputError

_MAX_BYTES = 1 << 20
_CALL = "og.finetune()"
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
            raise _unknown(path, key, name, parameters)
        if name in values:
            raise InputError(f"{path} sets {name} twice. Keep one.")
        if name == "data":
            sources = value if isinstance(value, list) else [value]
            values[name] = [_located(path, name, _checked(path, name, each, Path), Path) for each in sources]
        else:
            kind = _kind(parameters[name])
            values[name] = _located(path, name, _checked(path, name, value, kind), kind)
    return values


def read_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Every flag of `finetune` as the command would receive it, given these keywords. None stands for the default."""
    values = {name: parameter.default for name, parameter in FINETUNE.items()}
    for name, value in keywords.items():
        if name not in FINETUNE:
            raise _unknown(_CALL, name, name, FINETUNE)
        if value is not None:
            kind = _kind(FINETUNE[name])
            value = _checked(_CALL, name, os.fspath(value) if isinstance(value, os.PathLike) else value, kind)
            if Path in typing.get_args(kind):
                value = Path(os.path.expanduser(value))
            elif float in (kind, *typing.get_args(kind)):
                value = float(value)
            values[name] = value
    return values


def _kind(parameter: inspect.Parameter) -> Any:
    return typing.get_args(parameter.annotation)[0]


def _unknown(where: object, key: str, name: str, known: Iterable[str]) -> InputError:
    close = difflib.get_close_matches(OTHER_NAMES.get(name, name), known, 1)
    advice = f"Did you mean {close[0]}?" if close else "The keys are the names of the flags."
    return InputError(f"{where}: there is no option {key[:60]!r}. {advice}")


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


def _checked(where: object, name: str, value: Any, annotation: Any) -> Any:
    kinds = typing.get_args(annotation) or (annotation,)
    choices = [c for kind in kinds for c in ([kind] if isinstance(kind, str) else typing.get_args(kind))]
    if choices:
        if str(value) not in choices:
            raise InputError(f"{where}: {name} is {value!r:.60}. Write one of {', '.join(map(repr, choices))}.")
        return str(value)
    is_names = isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
    if is_names and name in ("lora_targets", "report_to"):
        return ",".join(value)
    if isinstance(value, float):
        value = float(value)  # NumPy's is a subclass.
    if type(value) in (int, float) and name in ("eval", "warmup", "memory", "device_memory", "disk_writes"):
        return str(value)
    wanted = str if kinds[0] is Path else kinds[0]
    if type(value) is not wanted and (type(value), wanted) != (int, float):
        quoted = " without quotes" * isinstance(value, str)
        raise InputError(f"{where}: {name} is {value!r:.60}. Write {_WORDS[wanted]}{quoted}.")
    if isinstance(value, str) and ("\0" in value or not value):
        raise InputError(f"{where}: {name} is {value!r:.60}. Give it a value, or leave it out.")
    return value


def _located(path: Path, name: str, value: Any, annotation: Any) -> Any:
    """A path in the file at `path` starts at that file's folder."""
    is_path = Path in (annotation, *typing.get_args(annotation))
    if not (is_path or name in _MAYBE_PATHS) or (name in ("data", "eval") and value.startswith("hf:")):
        return value
    beside = os.path.join(path.parent, os.path.expanduser(value))
    is_file_name = name == "eval" and not re.fullmatch(r"[\d.]+%?", value)
    if is_path or is_file_name or value.startswith(("./", "../")) or os.path.exists(beside):
        return beside
    return value
