"""Each tracker's own library reads back a run that was resumed. Nothing here uses a network."""

import sys
from pathlib import Path

import pytest

from outgrow.errors import InputError
from outgrow.llm.events import StepMetrics
from outgrow.llm.options import JobOptions
from outgrow.llm.report.log import MetricsLog
from outgrow.llm.report.page import Report
from outgrow.llm.report.trackers import trackers_for


def trackers(folder, name):
    return trackers_for(JobOptions(model="model", data=None, out=folder, report_to=name))


def stop_and_resume(folder, name):
    def step(number, loss, **more):
        fields = {"grad_norm": 1.0, "lr": 1e-3, "tokens": 5, "seconds": 2.0, "input_tokens": 10}
        return StepMetrics(step=number, loss=loss, peak_memory_bytes=300 << 20, **fields | more)

    remarks = []
    for first, steps, status in (
        (0, [step(1, 3.0, initial_eval_loss=4.0), step(2, 99.0)], "stopped"),
        (2, [step(2, 1.5), step(3, 1.0)], "finished"),
    ):
        sizes = {"steps": 3, "memory_bytes": 1 << 30, "device_memory_bytes": None}
        report = Report(folder=folder, title="run", settings={"--lr": "0.001", "the training data": "8"}, **sizes)
        log = MetricsLog(report, trackers(folder, name), remarks.append, first)
        for each in steps:
            log.add(each)
        log.show(status)
    assert not remarks


def test_tensorboard_reads_a_resumed_run_once(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    stop_and_resume(tmp_path, "tensorboard")
    logs = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in logs.Scalars("training/loss")] == [(1, 3), (2, 1.5), (3, 1)]
    assert [(event.step, event.value) for event in logs.Scalars("training/eval_loss")] == [(0, 4)]


def test_mlflow_keeps_one_run(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    for name in ("MLFLOW_ALLOW_FILE_STORE", "MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK"):
        monkeypatch.setenv(name, "true")
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME", raising=False)
    client = pytest.importorskip("mlflow").MlflowClient()
    stop_and_resume(tmp_path, "mlflow")
    (run,) = client.search_runs([client.get_experiment_by_name("outgrow").experiment_id])
    assert run.info.status == "FINISHED" and run.data.params["lr"] == "0.001"
    losses = {each.step: each.value for each in client.get_metric_history(run.info.run_id, "training/loss")}
    assert losses == {1: 3, 2: 1.5, 3: 1}


def test_wandb_keeps_one_run(tmp_path, monkeypatch):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "DISABLE_GIT": "true"}
    settings |= {"X_DISABLE_STATS": "true", "X_DISABLE_META": "true", "X_DISABLE_MACHINE_INFO": "true"}
    settings |= dict.fromkeys(["DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"], str(tmp_path))
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    wandb = pytest.importorskip("wandb")
    finish = wandb.Run.finish
    seen = []

    def note_and_finish(run, **given):
        seen.append((run.id, run.config["lr"], run.summary["step"], run.summary["training/loss"], given["exit_code"]))
        finish(run, **given)

    monkeypatch.setattr(wandb.Run, "finish", note_and_finish)
    try:
        stop_and_resume(tmp_path, "wandb")
    finally:
        wandb.teardown()
    assert seen == [(seen[0][0], "0.001", 2, 99, 1), (seen[0][0], "0.001", 3, 1, 0)]
    assert all(b"training/loss" in file.read_bytes() for file in tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert any(tmp_path.glob("wandb/offline-run-*/*.wandb"))


@pytest.mark.parametrize("name", ["tensorboard", "wandb", "mlflow"])
def test_a_tracker_that_is_not_installed_is_refused(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match=f"needs the {name} package"):
        trackers(Path(), name)
