"""The record of a run, which the first rank keeps: metrics.jsonl, and the report and the logs that show it."""

import dataclasses
import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from outgrow.errors import DiskError
from outgrow.llm.events import StepMetrics, Watcher
from outgrow.llm.options import METRICS_FILE, JobOptions
from outgrow.llm.report.card import write_card
from outgrow.llm.report.page import Report, Status
from outgrow.llm.report.trackers import Tracker

_FIELDS = {field.name for field in dataclasses.fields(StepMetrics)}
_LONGEST_LINE_BYTES = 1 << 16


class MetricsLog:
    """A failure to write the metrics ends the run. One to show them is only remarked on."""

    def __init__(self, report: Report, trackers: Sequence[Tracker], watch: Watcher, first_step: int = 0) -> None:
        """Keeps the lines of the steps before `first_step`, and drops the rest."""
        self.report = report
        self._trackers: list[Tracker] = []  # those that have started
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
        settings = {name.lstrip("-"): value for name, value in report.settings.items()}
        for tracker in trackers:
            with self._showing(f"to {tracker.name}"):
                tracker.start(first_step, settings)
                self._trackers.append(tracker)
        self.show("running")

    def add(self, step: StepMetrics) -> None:
        # JSON has no spelling for a value that is not finite.
        fields = {name: value if math.isfinite(value) else None for name, value in step.by_name().items()}
        with self._writing(), self._path.open("a") as metrics:
            metrics.write(json.dumps(fields) + "\n")
        for tracker in self._trackers:
            with self._showing(f"to {tracker.name}"):
                _track(tracker, step)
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
        while status != "running" and self._trackers:
            tracker = self._trackers.pop()
            with self._showing(f"to {tracker.name}"):
                tracker.finish(status)

    def write_card(self, options: JobOptions) -> None:
        with self._showing("the model card"):
            write_card(options, self.report)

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


def _track(tracker: Tracker, step: StepMetrics) -> None:
    values = step.by_name() | {"tokens_per_second": step.input_tokens / step.seconds}
    del values["step"]
    if (initial := values.pop("initial_eval_loss", None)) is not None:
        tracker.add(0, {_tag("eval_loss"): initial})
    tracker.add(step.step, {_tag(name): value for name, value in values.items()})


def _tag(name: str) -> str:
    group = "time" if name.endswith("seconds") else "memory" if name.endswith("bytes") else "training"
    return f"{group}/{name}"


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
