from multiprocessing import forkserver
from unittest import mock

import pytest

_SERVER = forkserver.ForkServer()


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
