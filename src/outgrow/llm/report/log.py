"""The record of a run, which the first rank keeps: metrics.jsonl, and the report and the logs that show it."""

import dataclasses
import importlib.util
import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from outgrow.errors import DiskError, InputError
from outgrow.llm.events import StepMetrics, Watcher
from outgrow.llm.options import METRICS_FILE
from outgrow.llm.report.page import Report, Status

_FIELDS = {field.name for field in dataclasses.fields(StepMetrics)}
_LONGEST_LINE_BYTES = 1 << 16


class Tracker:
    """Writes TensorBoard's events. Made before the model is planned, so that its imports count in the budget.

    TensorBoard's own writers import TensorFlow wherever that is installed, which no small budget holds.
    """

    def __init__(self, folder: Path) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise InputError("--tensorboard needs the tensorboard package. Install it, or leave the flag out.")
        self._protos = importlib.import_module("tensorboard.compat.proto.event_pb2")
        self._records = importlib.import_module("tensorboard.summary.writer.record_writer")
        self._path = folder / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"

    def start(self, step: int) -> None:
        """Opens the log. TensorBoard drops what earlier files hold from this step on."""
        self._path.parent.mkdir(exist_ok=True)
        self._write(file_version="brain.Event:2")
        self._write(step=step, session_log={"status": self._protos.SessionLog.START})

    def add(self, step: StepMetrics) -> None:
        values: dict[str, Any] = step.by_name() | {"tokens_per_second": step.input_tokens / step.seconds}
        if (initial := values.pop("initial_eval_loss", None)) is not None:
            self._write_scalars(0, {"eval_loss": initial})
        self._write_scalars(values.pop("step"), values)

    def _write_scalars(self, step: int, values: dict[str, Any]) -> None:
        scalars = [{"tag": _tag(name), "simple_value": value} for name, value in values.items()]
        self._write(step=step, summary={"value": scalars})

    def _write(self, **fields: Any) -> None:
        event = self._protos.Event(wall_time=time.time(), **fields)
        with self._path.open("ab") as file:
            self._records.RecordWriter(file).write(event.SerializeToString())


def _tag(name: str) -> str:
    group = "time" if name.endswith("seconds") else "memory" if name.endswith("bytes") else "training"
    return f"{group}/{name}"


class MetricsLog:
    """A failure to write the metrics ends the run. One to show them is only remarked on."""

    def __init__(self, report: Report, tracker: Tracker | None, watch: Watcher, first_step: int = 0) -> None:
        """Keeps the lines of the steps before `first_step`, and drops the rest."""
        self.report = report
        self._tracker = tracker
        self._watch = watch
        self._path = report.folder / METRICS_FILE
        self._failed: set[str] = set()
        with self._writing(), self._path.open("a+b") as metrics:
            metrics.seek(0)
            end = 0
            while line := metrics.readline(_LONGEST_LINE_BYTES):
                if (earlier := _parse(line)) is not None:
                    if earlier.step >= first_step:
                        break
                    self.report.history.add(earlier)
                    end = metrics.tell()
            metrics.truncate(end)
        if self._tracker:
            with self._showing("TensorBoard's log"):
                self._tracker.start(first_step)
        self.show("running")

    def add(self, step: StepMetrics) -> None:
        # JSON has no spelling for a value that is not finite.
        fields = {name: value if math.isfinite(value) else None for name, value in step.by_name().items()}
        with self._writing(), self._path.open("a") as metrics:
            metrics.write(json.dumps(fields) + "\n")
        if self._tracker:
            with self._showing("TensorBoard's log"):
                self._tracker.add(step)
        self.report.history.add(step)
        with self._showing("the report"):
            self.report.write("running") if step.step == 1 else self.report.refresh()

    def sync(self) -> None:
        """Flushes the metrics to disk: a checkpoint that survives a power cut needs the steps before it."""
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


def _parse(line: bytes) -> StepMetrics | None:
    """None for a line that a kill has cut short, or that is none of ours."""
    try:
        values = {name: math.nan if value is None else value for name, value in json.loads(line).items()}
        if line.endswith(b"\n") and all(isinstance(values[name], int | float) for name in values.keys() & _FIELDS):
            own: dict[str, Any] = {name: values.pop(name) for name in values.keys() & _FIELDS}
            return StepMetrics(**own, task_metrics={name: v for name, v in values.items() if isinstance(v, float)})
    except (ValueError, TypeError, AttributeError, RecursionError):
        pass
    return None
