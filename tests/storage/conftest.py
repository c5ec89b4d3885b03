import pytest

from storage.history import History


@pytest.fixture
def history(tmp_path):
    with History(tmp_path / "history.db") as opened:
        yield opened


@pytest.fixture
def small_blocks(monkeypatch):
    """So that a short run has whole blocks, and edges beside them."""
    monkeypatch.setattr("storage.db.blocks.BLOCK_EVENTS", 64)
