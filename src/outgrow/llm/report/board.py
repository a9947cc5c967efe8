"""Logs for TensorBoard.

Its own writers import TensorFlow wherever that is installed, which no small budget holds. Its records do not.
"""

import dataclasses
import importlib.util
import os
import time
from pathlib import Path
from typing import Any

from outgrow.errors import InputError
from outgrow.llm.events import Step


class Board:
    """Made before the model is planned, so that its imports count against the budget."""

    def __init__(self, folder: Path) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise InputError("--tensorboard needs the tensorboard package. Install it, or leave the flag out.")
        self._protos = importlib.import_module("tensorboard.compat.proto.event_pb2")
        self._records = importlib.import_module("tensorboard.summary.writer.record_writer")
        self._path = folder / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"

    def start(self, step: int) -> None:
        """TensorBoard drops what earlier files hold from this step on."""
        self._path.parent.mkdir(exist_ok=True)
        self._write(file_version="brain.Event:2")
        self._write(step=step, session_log={"status": self._protos.SessionLog.START})

    def add(self, step: Step) -> None:
        values: dict[str, Any] = dataclasses.asdict(step) | {"tokens_per_second": step.input_tokens / step.seconds}
        if (initial := values.pop("initial_eval_loss")) is not None:
            self._write_scalars(0, {"eval_loss": initial})
        self._write_scalars(values.pop("step"), values)

    def _write_scalars(self, step: int, values: dict[str, Any]) -> None:
        scalars = [{"tag": _tag(name), "simple_value": value} for name, value in values.items() if value is not None]
        self._write(step=step, summary={"value": scalars})

    def _write(self, **fields: Any) -> None:
        event = self._protos.Event(wall_time=time.time(), **fields)
        with self._path.open("ab") as file:
            self._records.RecordWriter(file).write(event.SerializeToString())


def _tag(name: str) -> str:
    group = "time" if name.endswith("seconds") else "memory" if name.endswith("bytes") else "training"
    return f"{group}/{name}"
