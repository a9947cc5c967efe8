"""Keeps a measured choice in the user's cache, so that every rank and every later run on this machine makes it too."""

import contextlib
import hashlib
import os
import platform
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import torch

Choice = TypeVar("Choice", bound=str)


def cache_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    return Path(cache, "outgrow").absolute()


def remembered(topic: str, options: Sequence[Choice], measure: Callable[[], Choice]) -> Choice | None:
    """What the first process to measure found, for this CPU and PyTorch. None where the cache cannot keep it."""
    path = cache_folder() / "choices" / f"{topic}-{_machine_key()}"
    with contextlib.suppress(OSError):
        if (known := _read(path, options)) is not None:
            return known
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, "draft")
            draft.write_text(measure())
            try:
                os.link(draft, path)  # unlike a rename, it fails if another process was first
            except FileExistsError:
                if _read(path, options) is None:
                    draft.replace(path)
        return _read(path, options)
    return None


def _read(path: Path, options: Sequence[Choice]) -> Choice | None:
    try:
        stored = path.read_bytes()
    except FileNotFoundError:
        return None
    return next((option for option in options if option.encode() == stored.strip()), None)


def _machine_key() -> str:
    """Machines of different kinds may share a home folder."""
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    facts = (platform.machine(), capabilities.get("cpu_name"), str(torch.__version__))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
