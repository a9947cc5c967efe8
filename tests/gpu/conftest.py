"""These tests run on the machine's GPU, or else on the emulated one.

That device cannot be taken out of a process again. So where a run holds other tests too, these are handed one by one to
a second pytest, which sends its reports back.
"""

import functools
import gc
import os
import subprocess
import sys
import tempfile
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

import pytest
import torch

from tests.support import emulator

HERE = Path(__file__).parent
_CHANNEL = "OUTGROW_TEST_CHANNEL"  # the second pytest's end of the pipe


@pytest.fixture(autouse=True)
def _any_gpu(monkeypatch, tmp_path):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU, or Linux and a PyTorch without CUDA to emulate one")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    yield
    gc.collect()  # a model's limit on the allocator ends with the model
    assert not (emulator.is_installed() and emulator.take_faults())


@pytest.fixture
def gpu():
    """The emulated card, for a test that reads its counts or its clock."""
    if not emulator.is_installed():
        pytest.skip("needs the emulated GPU")
    with emulator.card() as card:
        yield card


def _name(item):
    return item.nodeid.removesuffix("@gpu")  # pytest-xdist adds the group


@functools.cache
def _log(config):
    return tempfile.TemporaryFile("w+", errors="replace")


@functools.cache
def _second_pytest(config):
    ours, theirs = Pipe()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
    process = subprocess.Popen(
        [sys.executable, "-m", "pytest", HERE, "-p", "no:cacheprovider", f"--tb={config.option.tbstyle}"],
        cwd=config.rootpath,
        env=environment | {_CHANNEL: str(theirs.fileno())},
        pass_fds=[theirs.fileno()],
        stdout=_log(config),
        stderr=subprocess.STDOUT,
    )
    theirs.close()
    config.add_cleanup(process.wait)
    config.add_cleanup(ours.close)
    return ours


def _reports_from_second_pytest(item):
    try:
        channel = _second_pytest(item.config)
        channel.send(_name(item))
        return [item.config.hook.pytest_report_from_serializable(config=item.config, data=d) for d in channel.recv()]
    except (EOFError, OSError):
        _second_pytest.cache_clear()
        _log(item.config).seek(0)
        reason = f"The process of the emulated GPU died:\n{_log(item.config).read()[-5000:]}"
        return [pytest.TestReport(item.nodeid, item.location, {}, "failed", reason, "call")]


@functools.cache
def _is_alone(session):
    return all(HERE in item.path.parents for item in session.items)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    if HERE not in item.path.parents or not emulator.is_possible():
        return None
    if _is_alone(item.session):
        emulator.install()
        return None
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in _reports_from_second_pytest(item):
        report.nodeid = item.nodeid
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


class _Recorder:
    def __init__(self):
        self.reports = []

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    """The second pytest's loop."""
    if _CHANNEL not in os.environ:
        return None
    config = session.config
    channel = Connection(int(os.environ.pop(_CHANNEL)))
    items = {_name(item): item for item in session.items}
    config.pluginmanager.register(recorder := _Recorder())
    reports = recorder.reports
    while True:
        try:
            item = items[channel.recv()]
        except EOFError:
            return True
        config.hook.pytest_runtest_protocol(item=item, nextitem=None)
        channel.send([config.hook.pytest_report_to_serializable(config=config, report=each) for each in reports])
        reports.clear()
