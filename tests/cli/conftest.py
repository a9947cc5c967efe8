from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import pytest

from outgrow.llm.forecast import speeds

_SERVER = forkserver.ForkServer()
_RATES = {}


@pytest.fixture(autouse=True, scope="module")
def _own_fork_server():
    """A process has one server, with the imports and the environment of whichever test started it."""
    calls = {name: getattr(_SERVER, name) for name in ("connect_to_new_process", "set_forkserver_preload")}
    with mock.patch.multiple(forkserver, **calls):
        yield


@pytest.fixture(autouse=True, scope="module")
def _time_for_samples():
    """On a crowded machine their deadline would cut them short."""
    with mock.patch("outgrow.llm.run.samples._LEAST_SECONDS", 600):
        yield


@pytest.fixture(autouse=True, scope="module")
def _speeds_measured_once():
    """A machine that runs tests is too busy for its speeds to be kept, so each run that spills would measure them."""

    def once(probe):
        def remembered(*args):
            key = (probe, *(arg for arg in args if not isinstance(arg, Path)))  # All folders are on one disk.
            if key not in _RATES:
                _RATES[key] = probe(*args)
            return _RATES[key]

        return remembered

    probes = {name: once(getattr(speeds, name)) for name in ("matmul_flops", "memory_rate", "disk_rates")}
    with mock.patch.multiple(speeds, **probes):
        yield
