"""The record of a run, which the first rank keeps: metrics.jsonl, and the report and logs that show it."""

import dataclasses
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from outgrow.errors import DiskError
from outgrow.llm.events import Step, Watcher
from outgrow.llm.options import METRICS_FILE
from outgrow.llm.report import Board, Report
from outgrow.llm.report.page import Status

_FIELDS = {field.name for field in dataclasses.fields(Step)}
_LONGEST_LINE_BYTES = 1 << 16


class Journal:
    """A failure to write the metrics ends the run. One to show them is only remarked on."""

    def __init__(self, folder: Path, report: Report, board: Board | None, watch: Watcher) -> None:
        self.report, self._board, self._watch = report, board, watch
        self._path = folder / METRICS_FILE
        self._failed: set[str] = set()

    def start(self, step: int) -> None:
        """Keeps the lines of the steps before this one, and drops the rest."""
        with self._writing(), self._path.open("a+b") as metrics:
            metrics.seek(0)
            end = 0
            while line := metrics.readline(_LONGEST_LINE_BYTES):
                if (earlier := _parse(line)) is not None:
                    if earlier.step >= step:
                        break
                    self.report.history.add(earlier)
                    end = metrics.tell()
            metrics.truncate(end)
        if self._board:
            with self._showing("TensorBoard's log"):
                self._board.start(step)
        self.show("running")

    def add(self, step: Step) -> None:
        # JSON has no spelling for a value that is not finite.
        fields = {name: _finite(value) for name, value in vars(step).items() if value is not None}
        with self._writing(), self._path.open("a") as metrics:
            metrics.write(json.dumps(fields) + "\n")
        if self._board:
            with self._showing("TensorBoard's log"):
                self._board.add(step)
        self.report.history.add(step)
        with self._showing("the report"):
            self.report.write("running") if step.step == 1 else self.report.refresh()

    def sync(self) -> None:
        """Whatever survives a power cut with a checkpoint must hold the steps before it."""
        with self._writing(), self._path.open("a") as metrics:
            os.fsync(metrics.fileno())

    def show(self, status: Status, message: str = "") -> None:
        with self._showing("the report"):
            self.report.write(status, message)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DiskError(f"Cannot write to {self._path}: {error.strerror}. Free some space.") from error

    @contextmanager
    def _showing(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if what not in self._failed:
                self._failed.add(what)
                self._watch(f"Cannot write {what}, and the run goes on: {error}")


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _parse(line: bytes) -> Step | None:
    """None for a line that a kill has cut short, or that is none of ours."""
    try:
        fields: dict[str, Any] = {name: value for name, value in json.loads(line).items() if name in _FIELDS}
        if line.endswith(b"\n") and all(value is None or isinstance(value, int | float) for value in fields.values()):
            fields |= {name: math.nan for name, value in fields.items() if value is None}
            return Step(**fields)
    except (ValueError, TypeError, AttributeError, RecursionError):
        pass
    return None
