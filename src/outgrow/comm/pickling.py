"""Carrying a function and its arguments from a launcher to the ranks that it started.

Pickle names a function by its module. A new interpreter cannot import a script, or a module that was loaded from a
path, as pytest does. So each task says where the launcher's modules came from.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import io
import multiprocessing.spawn
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

from outgrow.errors import InputError

_importing_main = False


def dump_task(fn: Callable[..., object], args: tuple[object, ...], *, last: bool) -> bytes:
    if _importing_main:
        raise InputError(
            "spawn(): each rank imports the script, which then spawns again. "
            'Put the call under `if __name__ == "__main__":`.'
        )
    if not callable(fn):
        raise InputError(f"spawn(): got {fn!r} as the function. Call og.spawn(fn, world_size, *args).")
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    main = {"init_main_from_path": script} if os.path.isfile(script := files["__main__"] or "") else {}
    if spec is not None and not spec.name.endswith("__main__"):
        main = {"init_main_from_name": spec.name}
    try:
        return pickle.dumps((files, main, last, pickle.dumps((fn, args))))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            f"spawn(): cannot send the function or its arguments to the ranks: {error}. "
            "Define the function at the top level of a module or script, and pass arguments that pickle can hold."
        ) from error


def load_task(task: bytes) -> tuple[Callable[..., object], tuple[object, ...], bool]:
    """The function, its arguments, and whether the rank ends after it."""
    files, main, last, payload = pickle.loads(task)
    sys.meta_path[:] = [*(finder for finder in sys.meta_path if not isinstance(finder, _ByPath)), _ByPath(files)]
    fn, args = _TaskUnpickler(payload, main).load()
    return fn, args, last


class _ByPath:
    """Comes last among the finders, and offers the modules that the launcher has loaded."""

    def __init__(self, files: dict[str, str | None]) -> None:
        self._files = files

    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        file = self._files.get(name)
        if isinstance(file, str) and file.endswith(".py"):
            return importlib.util.spec_from_file_location(name, file)
        if file is None and any(other.startswith(f"{name}.") and found for other, found in self._files.items()):
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None


class _TaskUnpickler(pickle.Unpickler):
    """Imports the launcher's script only if the task refers to something in it."""

    def __init__(self, payload: bytes, main: dict[str, str]) -> None:
        super().__init__(io.BytesIO(payload))
        self._main = main

    def find_class(self, module: str, name: str) -> Any:
        global _importing_main
        if module not in ("__main__", "__mp_main__"):
            return super().find_class(module, name)
        if sys.modules["__main__"].__name__ != "__mp_main__":
            _importing_main = True
            try:
                multiprocessing.spawn.prepare(self._main)
            finally:
                _importing_main = False
        try:
            return super().find_class("__main__", name)
        except AttributeError:
            raise InputError(
                f"spawn(): the ranks cannot import {name!r}. Define it at the top level of a module or script, "
                'outside `if __name__ == "__main__":`; a notebook cell or a prompt is not enough.'
            ) from None
