"""Every number of a policy, option or cost model is refused by name, or works."""

import pytest

from engine_bridge.core.engine import Engine
from engine_bridge.native.api_server.service import Service
from engine_bridge.native.engine_core.loop import longest_request
from engine_bridge.native.engine_core.wire import Codec
from engine_bridge.native.replicas import starting
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.simulator.cost import CostModel
from engine_bridge.simulator.executor import SimulatedExecutor
from engine_bridge.step.request import NewRequest
from engine_bridge.support.clocks import VirtualClock

USUAL = {
    Policy: {"decode_priority": "paced"},
    EngineOptions: {},
    ServerOptions: {},
    CostModel: {"base_ms": 1, "decode_ms": 0, "prefill_base_ms": 0, "prefill_token_ms": 0},
}
NUMBERS = [
    pytest.param(model, key, id=f"{model.__name__}.{key}")
    for model in USUAL
    for key, field in model.model_fields.items()
    if any(kind in str(field.annotation) for kind in ("int", "float", "ByteSize"))
]


def parsed(model, key, value):
    return (
        Policy(**USUAL[model]).merged({key: value})
        if model is Policy
        else model.parse(USUAL[model] | {key: value})
    )


@pytest.mark.parametrize(("model", "key"), NUMBERS)
def test_an_absurd_number_is_refused_by_name(model, key):
    for value in (10**30, 1e308, -1e308, "9" * 400, "9" * 400 + "GiB", float("inf"), True):
        with pytest.raises(BadInput, match=f"^{key}: .{{,200}}$"):
            parsed(model, key, value)


@pytest.mark.parametrize(("model", "key"), NUMBERS)
def test_an_extreme_number_that_passes_also_runs(model, key):
    for value in (5e-324, 1e-6, 1 - 1e-16, 86_400_000, 2**31 - 1, 2**63 - 1):
        try:
            given = {each: each.parse(usual) for each, usual in USUAL.items()}
            given[model] = parsed(model, key, value)
            policy, clock = given[Policy], VirtualClock()
            executor = SimulatedExecutor(given[CostModel], given[EngineOptions], policy, clock)
        except BadInput:
            continue
        engine, wire = Engine(executor, policy, clock), Codec(int, at_api_server=False)
        engine.add(NewRequest("first", [1], 4))
        engine.step()
        engine.add(NewRequest("second", [2] * 9, 2))
        endings = [ending for _ in range(8) for ending in engine.step().endings]
        assert [ending.outcome for ending in endings] == ["length"] * 2
        assert wire.encode(
            [given[model], engine.status(), engine.take_events(), longest_request(engine)]
        )


async def test_more_replicas_than_memory_holds_are_refused_before_any_starts(monkeypatch):
    monkeypatch.setattr(starting, "free_memory", lambda: 2**26)
    service = Service(EngineOptions(replicas=3), Policy(), ServerOptions(), print)
    with pytest.raises(BadInput, match="replicas: this machine has the memory for 2 at most"):
        async with starting.running(service.replica_set, 0.0, None):
            pass
