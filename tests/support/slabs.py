import gc

import pytest

from outgrow.engine import process
from outgrow.planning import planner


def forget_models():
    """Has later models start a budget of their own, whatever still refers to the earlier ones."""
    process._engines.clear()


@pytest.fixture(autouse=True)
def tiny_slabs(monkeypatch, tmp_path):
    """Cuts even the tests' small weights into several slabs, and spills into the test's own folder."""
    monkeypatch.setattr(planner, "SLAB_NUMEL", 256)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield
    # A failed test's traceback keeps its model alive, and with it a ceiling that later tests would inherit.
    if any(engine.store.budgets for engine in process.engines()):
        forget_models()
        gc.collect()
