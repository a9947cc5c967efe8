import pytest

from tests.checkpoint.runs import small_pieces


@pytest.fixture
def ckpt(tmp_path, monkeypatch):
    """The path of a checkpoint that is cut into small pieces, alone in its parent folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with small_pieces():
        yield tmp_path / "saves" / "ckpt"
