from tests.support.slabs import tiny_slabs  # noqa: F401
