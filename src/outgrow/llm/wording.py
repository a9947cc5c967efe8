"""The library's messages name its calls and options. A user of the command has flags instead."""

import re

from outgrow.errors import OutgrowError
from outgrow.llm.options import flag

_OUT_OF_MEMORY = "The system ran out of memory. Pass a smaller --memory."
# PyTorch says so by a RuntimeError, of which only the text arrives from another rank.
_ALLOCATORS = {
    "DefaultCPUAllocator: ": _OUT_OF_MEMORY,
    "CUDA out of memory": "The GPU ran out of memory. Pass a smaller --micro-batch-size or --seq-len.",
}
_PHRASES = {
    "smaller batches, og.linear_cross_entropy() for a large output layer, names= in og.state_dict().": (
        "shorter sequences, or a smaller --micro-batch-size."
    ),
    "timeout to og.init()": "--timeout",
    "device_memory needs a GPU": "--device-memory needs a GPU",
    "Use memory alone": "Use --memory alone",
    "Pass a folder that og.save() wrote; og.prepare(weights=) reads others.": "Name a checkpoint or a run.",
}
_CALL = re.compile(r"(?:^|(?<=[.:] ))(?:og\.\w+|init|export)\(\): ")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ufffe\uffff]")
# Quoted text is a user's, and stays. So does a path such as runs/memory=1GiB, by what is around it.
_OPTION = re.compile(
    r"""(?<![\w=])(?:'[^']*'|"[^"]*")(?!\w)"""
    r"|(?<!\S)(?P<name>memory|device_memory|disk|precision)="
    r"(?:(?=[.,](?: |$))|(?P<value>(?=['\"]|[\d.]+\w*B(?:\. | is ))))"
)


def in_flags(message: str) -> str:
    for phrase, replacement in _PHRASES.items():
        message = message.replace(phrase, replacement)
    return _OPTION.sub(_as_flag, _CALL.sub("", message))


def label(metric: str) -> str:
    """A task's metric in words: `eval_reward_margin` is the held-out reward margin."""
    return re.sub("^eval ", "held-out ", metric.replace("_", " "))


def without_controls(text: str) -> str:
    """Shows as escapes the characters that steer a display: controls but tab and newline, and changes of direction."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def as_share(message: str, whole: str) -> str:
    """A rank's `memory` is only its share of --memory. `whole` is the value of the flag that gives it what it needs."""
    shown, found = re.subn(r"(?<!\S)memory=(\S+B)", r"its share of --memory (\1)", message)
    return f"{shown} For a share that large, pass --memory {whole}." if found else message


def mendable(error: BaseException) -> str | None:
    """What to tell the user of a failure that is no bug. None for a bug."""
    if isinstance(error, OutgrowError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return _OUT_OF_MEMORY
    if isinstance(error, RuntimeError):
        return next((message for sign, message in _ALLOCATORS.items() if sign in str(error)), None)
    return None


def _as_flag(match: re.Match[str]) -> str:
    if match["name"] is None:
        return match[0]
    return flag(match["name"]) + " " * (match["value"] is not None)
