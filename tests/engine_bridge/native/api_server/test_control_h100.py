"""The contract of the control routes, on steps shaped as a real GPU's are."""

import pytest

from engine_bridge.simulator.cost import load_cost
from tests.contract.suite import *  # noqa: F403
from tests.engine_bridge.calls import Caller

SPEED = 10  # times as fast as the card, or each model would take a minute


@pytest.fixture(scope="module", params=["h100-dense", "h100-experts", "h100-hybrid"])
def _shared(request, start_module_engine, tmp_path_factory):
    path = tmp_path_factory.mktemp("cost") / f"{request.param}.json"
    cost = load_cost(request.param).slowed(1 / SPEED)
    room = {"max_model_len": 2**17, "kv_tokens": 2**22}  # for the suite's endless requests
    path.write_text(cost.model_copy(update=room).model_dump_json())
    return Caller(
        start_module_engine(simulate=path, max_chunk=4096, max_seats=1024, live_switch=True)
    )
