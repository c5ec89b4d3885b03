"""One vLLM as it starts by default, with asynchronous scheduling."""

import pytest

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import PolicyEvent
from tests.console.app.conftest import console, db  # noqa: F401
from tests.contract.suite import *  # noqa: F403
from tests.contract.traffic import assert_a_slow_step_shows_while_it_runs, steps_beside_a_decode


@pytest.fixture(scope="module")
def _shared(start_vllm):
    settings = {"max_chunk": 4096, "max_seats": 1024, "max_model_len": 131_072, "live_switch": True}
    with start_vllm(cost="h100-dense", slowed=0.3, stretch=2, **settings) as engine:
        yield engine, engine.status().policy


@pytest.fixture
def engine(_shared):
    engine, found = _shared
    yield engine
    engine.until(idle=True)
    engine.client.set_policy(found)


def test_the_status_says_what_vllm_can_do(engine):
    status = engine.status()
    assert (status.engine, status.kernels, status.notices) == ("vllm", "vLLM 0.36.0", [])
    can = status.capabilities
    assert set(can.fixed_keys) == {"overlap", "prefix_caching", "admission"}
    assert (can.stop_after, can.step_time, status.kv_block_bytes) == (False, "host", None)
    assert status.policy | {"chunk": 4096, "overlap": True, "stretch": 2} == status.policy


@pytest.mark.parametrize(
    "change", [{"overlap": False}, {"prefix_caching": False}, {"admission": "reserve"}]
)
def test_a_fixed_key_is_refused_by_name(engine, change):
    with pytest.raises(BadInput, match=f"{min(change)} is fixed"):
        engine.client.set_policy(change)


async def test_the_form_switches_vllm_and_says_why_a_key_is_fixed(engine, console):  # noqa: F811
    async with console(engine.url) as operator:
        await operator.press("4", then=r"vllm · cpu[\s\S]*prefix_caching +on +fixed")
        await operator.press("end", "right", then="Fixed: .*prefix-caching")
        assert "→ off" not in operator.text
        await operator.press("home", "enter", "ctrl+u", *"256", "enter", "a", then="Applied")
    assert engine.status().policy["chunk"] == 256


def test_the_status_tells_of_a_step_in_progress(engine):
    assert_a_slow_step_shows_while_it_runs(engine, [1001] * 40)  # the stand-in's slow token


def test_a_third_partys_rule_runs(engine):
    engine.client.set_policy({"decode_priority": "sixteen"})
    steps = steps_beside_a_decode(engine, prompt_tokens=160)
    assert [(step.prefill_tokens, step.reason) for step in steps] == [(16, "sixteen")] * 10


def test_a_rule_that_raises_falls_back_to_stock_and_loses_no_request(engine):
    version = engine.client.set_policy({"decode_priority": "raises", "chunk": 8}).policy_version
    assert [step.prefill_tokens for step in steps_beside_a_decode(engine, 160)] == [160]
    status = engine.until(policy_version=version + 1)
    assert (status.policy["decode_priority"], status.policy["chunk"]) == ("off", 4096)
    assert "a planted fault" in status.notices[0]
    assert engine.events(PolicyEvent)[-1].after == status.policy
    engine.client.set_policy({"chunk": 64})
    assert engine.status().notices == []
