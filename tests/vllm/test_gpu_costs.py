"""The contract on the costs that an H100 showed for an expert and a hybrid model. test_default.py
runs it on the dense one."""

import pytest

from tests.contract.suite import *  # noqa: F403

SLOWED = 0.2  # the same curves, in a fifth of the time


@pytest.fixture(scope="module", params=["h100-experts", "h100-hybrid"])
def cost(request):
    return request.param


@pytest.fixture(scope="module")
def _shared(start_vllm, cost):
    settings = {"max_chunk": 4096, "max_seats": 1024, "max_model_len": 131_072, "live_switch": True}
    with start_vllm(cost=cost, slowed=SLOWED, **settings) as engine:
        yield engine, engine.status().policy


@pytest.fixture
def engine(_shared):
    engine, found = _shared
    yield engine
    engine.until(idle=True)
    engine.client.set_policy(found)
