import pytest

from engine_bridge.protocol.policy import Policy
from tests.engine_bridge.calls import Caller


@pytest.fixture(scope="module")
def _shared(start_module_engine, fast_cost):
    return Caller(
        start_module_engine(simulate=fast_cost, max_chunk=4096, max_seats=1024, live_switch=True)
    )


@pytest.fixture
def engine(_shared):
    """A simulated engine, idle and on the default policy, that a module's tests share."""
    yield _shared
    _shared.until(idle=True)
    _shared.client.set_policy(Policy().model_dump())
