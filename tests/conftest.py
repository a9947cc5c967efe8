import gc
import os
import signal

import pytest
from hypothesis import settings

# Tests run side by side, where threads that spin for work would take the cores from each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
_ON_SHARED_RANKS = (
    "tests/tensor/",
    "tests/comm/",
    "/test_ranks.py",
    "/test_tensor_parallel.py",
    "/test_distributed.py",
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

# nohup and a shell's & leave these ignored, here and in every child, and the tests send them.
for _number, _handler in ((signal.SIGINT, signal.default_int_handler), (signal.SIGHUP, lambda *_: None)):
    if signal.getsignal(_number) == signal.SIG_IGN:
        signal.signal(_number, _handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Files that share ranks, or the GPU, go to one process, which starts those once. No other file is split."""
    for item in items:
        file = item.nodeid.partition("::")[0]
        group = "ranks" if any(part in file for part in _ON_SHARED_RANKS) else file
        item.add_marker(pytest.mark.xdist_group("gpu" if file.startswith("tests/gpu/") else group))


@pytest.fixture(autouse=True, scope="module")
def _cheap_collections():
    """A collection that walks all that was imported takes longer than a test's training, and many tests collect."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _no_earlier_models():
    """torch.compile's caches and frozen garbage keep other files' models alive, with their bytes and budgets."""
    from outgrow.engine import process
    from outgrow.memory import tracing

    for registry in (tracing.registry, process._engines):
        registry.clear()
