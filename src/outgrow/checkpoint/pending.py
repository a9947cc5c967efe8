"""Saves that are still running in the background, and what earlier ones have written."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable
from concurrent import futures
from pathlib import Path

from torch import nn

from outgrow.formats.writing import Written

_running: list[Pending] = []
_frozen_files: weakref.WeakKeyDictionary[nn.Module, list[Written]] = weakref.WeakKeyDictionary()


class Pending(futures.Future[None]):
    """Runs `work` on a thread that the interpreter waits for before it exits. It cannot be cancelled."""

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__()
        self._seen = False
        self.set_running_or_notify_cancel()
        threading.Thread(target=self._run, args=(work,), name="outgrow-save", daemon=False).start()
        _running.append(self)

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            # The process may end without asking, or saving again.
            logging.getLogger("outgrow").error("A save in the background has failed: %s", error)
            self.set_exception(error)
        else:
            self.set_result(None)

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._seen = True
        return error


def finish_earlier_saves() -> None:
    """Raises a failure that nobody has asked about."""
    while _running:
        futures.wait(_running[:1])
        if not (pending := _running.pop(0))._seen and (error := pending.exception()):
            error.add_note("This is the failure of an earlier og.save(wait=False). The present call has done nothing.")
            raise error


def note_frozen_file(model: nn.Module, written: Written) -> None:
    earlier = [file for file in _frozen_files.get(model, []) if file.path.parent != written.path.parent]
    _frozen_files[model] = [*earlier[-1:], written]


def frozen_file_to_share(model: nn.Module, folder: Path) -> Written | None:
    """Never the last checkpoint's, unless this replaces it: damage to one file must not cost both of the last two."""
    earlier = _frozen_files.get(model, [])
    if earlier and earlier[-1].path.parent == folder:
        return earlier[-1]
    return earlier[0] if len(earlier) == 2 else None
