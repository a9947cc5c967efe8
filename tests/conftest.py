import gc

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def _cheap_collections():
    """A collection that walks all that was imported takes longer than a test's training, and many tests collect."""
    gc.collect()
    gc.freeze()
