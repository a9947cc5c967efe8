"""The experiment trackers of --report-to. Only the first rank has them.

They are made before the model is planned, so that their imports count in the budget. Each library finds its server or
its offline mode as it always does, by its own environment variables.
"""

import importlib
import importlib.util
import os
import secrets
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from outgrow.errors import InputError
from outgrow.llm.options import JobOptions
from outgrow.llm.report.page import Status


class Tracker(Protocol):
    name: str

    def start(self, step: int, settings: Mapping[str, str]) -> None:
        """Begins or resumes the record. The steps from this one on will come again."""

    def add(self, step: int, values: Mapping[str, float]) -> None: ...

    def finish(self, status: Status) -> None: ...


class TensorBoard:
    """TensorBoard's own writers import TensorFlow wherever that is installed, which no small budget holds."""

    name = "TensorBoard"

    def __init__(self, out: Path) -> None:
        self._protos = _library("tensorboard.compat.proto.event_pb2")
        self._records = _library("tensorboard.summary.writer.record_writer")
        self._path = out / "tensorboard" / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"

    def start(self, step: int, settings: Mapping[str, str]) -> None:
        self._path.parent.mkdir(exist_ok=True)
        self._write(file_version="brain.Event:2")
        # TensorBoard then drops what earlier files hold from this step on.
        self._write(step=step, session_log={"status": self._protos.SessionLog.START})

    def add(self, step: int, values: Mapping[str, float]) -> None:
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._write(step=step, summary={"value": scalars})

    def finish(self, status: Status) -> None:
        """The file is closed after every event."""

    def _write(self, **fields: Any) -> None:
        event = self._protos.Event(wall_time=time.time(), **fields)
        with self._path.open("ab") as file:
            self._records.RecordWriter(file).write(event.SerializeToString())


class WeightsAndBiases:
    name = "Weights & Biases"

    def __init__(self, out: Path) -> None:
        self._wandb = _library("wandb")
        self._out = out.absolute()

    def start(self, step: int, settings: Mapping[str, str]) -> None:
        id_file = self._out / ".wandb-run"
        if not id_file.exists():
            id_file.write_text(secrets.token_hex(8))
        self._run = self._wandb.init(
            id=id_file.read_text(),
            resume="allow",
            reinit="create_new",  # A notebook may have a run of its own open.
            project=os.environ.get("WANDB_PROJECT", "outgrow"),
            name=os.environ.get("WANDB_NAME", self._out.name),
            dir=os.environ.get("WANDB_DIR", self._out),
            settings={"console": "off"},  # It would take the terminal from the progress bar.
        )
        self._run.config.update(dict(settings), allow_val_change=True)
        # Its own step count cannot go back, as a resumed run's does.
        self._run.define_metric("*", step_metric="step")

    def add(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def finish(self, status: Status) -> None:
        self._run.finish(exit_code=int(status != "finished"))


class MLflow:
    name = "MLflow"

    def __init__(self, out: Path) -> None:
        self._mlflow = _library("mlflow")
        self._out = out.absolute()

    def start(self, step: int, settings: Mapping[str, str]) -> None:
        client = self._client = self._mlflow.MlflowClient()
        id_file = self._out / ".mlflow-run"
        if id_file.exists():
            self._id = id_file.read_text()
            client.update_run(self._id, status="RUNNING")
            return
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "outgrow")
        experiment = client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        self._id = client.create_run(experiment_id, run_name=self._out.name).info.run_id
        id_file.write_text(self._id)
        client.log_batch(self._id, params=[self._mlflow.entities.Param(*setting) for setting in settings.items()])

    def add(self, step: int, values: Mapping[str, float]) -> None:
        now = int(1000 * time.time())
        metrics = [self._mlflow.entities.Metric(name, float(value), now, step) for name, value in values.items()]
        self._client.log_batch(self._id, metrics=metrics)

    def finish(self, status: Status) -> None:
        self._client.set_terminated(self._id, {"finished": "FINISHED", "stopped": "KILLED"}.get(status, "FAILED"))


def trackers_for(options: JobOptions) -> list[Tracker]:
    kinds: dict[str, Callable[[Path], Tracker]]
    kinds = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases, "mlflow": MLflow}
    return [kinds[name](options.out) for name in options.trackers]


def _library(module: str) -> Any:
    package = module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        raise InputError(f"Reporting to {package} needs the {package} package. Install it, or leave the flag out.")
    return importlib.import_module(module)
