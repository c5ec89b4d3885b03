import math

import pytest

from recipes.judge import gates


@pytest.fixture(autouse=True)
def on_any_machine(monkeypatch):
    """A busy test machine makes the load generator late. That gate is tested on made-up times."""
    monkeypatch.setattr(gates, "_LATE_MS", math.inf)
