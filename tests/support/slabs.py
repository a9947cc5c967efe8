import gc

import pytest

from outgrow.planning import inputs as planning
from outgrow.planning import planner


@pytest.fixture(autouse=True)
def tiny_slabs(monkeypatch, tmp_path):
    """Cuts even the tests' small weights into several slabs, and spills into the test's own folder."""
    monkeypatch.setattr(planner, "SLAB_NUMEL", 256)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield
    # A failed test's traceback keeps its model alive, and with it a ceiling that later tests would inherit.
    if any(store.budgets for store in planning.stores.values()):
        planning.stores.clear()
        gc.collect()
