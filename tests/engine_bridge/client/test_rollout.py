"""Rollouts over real engines."""

import threading
from contextlib import ExitStack

import pytest

from engine_bridge.client import rollout
from engine_bridge.client.engine import EngineClient
from engine_bridge.client.fleet import UrlFleet
from engine_bridge.client.http import NoAnswer
from engine_bridge.client.keys import Keys
from engine_bridge.client.rollout import SwitchMethod, roll_out
from tests.engine_bridge.calls import Caller
from tests.engine_bridge.client.balancer import balancer
from tests.engine_bridge.client.metrics_server import metrics_server

CHANGE = {"chunk": 64, "prefill_compute_share": 0.5}
IDLE_ONLY, LIVE = SwitchMethod(), SwitchMethod(live=True)


@pytest.fixture(scope="module")
def _shared(start_module_engine):
    urls = [start_module_engine(live_switch=True, step_ms=50, chunk=n) for n in (100, 200, 300)]
    return [Caller(server.url) for server in UrlFleet(urls).servers()]


@pytest.fixture
def engines(_shared):
    """In the order of their turns."""
    found = policies(_shared)
    yield _shared
    for engine, policy in zip(_shared, found, strict=True):
        engine.client.set_policy(policy, when_idle=30)


def policies(engines):
    return [engine.status().policy for engine in engines]


def roll(engines, method=IDLE_ONLY, change=CHANGE, also=(), before_last=None, **options):
    def on_switch(name):
        if before_last and engines[-1].url.endswith(name):
            before_last()

    fleet = UrlFleet([*(engine.url for engine in engines), *also])
    return roll_out(fleet, Keys(), change, method, on_switch=on_switch, **options)


def outcomes(result):
    return [server.outcome for server in result.servers]


def test_all_are_switched_and_a_repeat_leaves_even_a_busy_one_alone(engines):
    result = roll(engines)
    assert (result.is_done, outcomes(result)) == (True, ["switched"] * 3)
    assert all(p.items() >= (CHANGE | {"step_ms": None}).items() for p in policies(engines))
    with engines[0].open():
        engines[0].until(running=1)
        assert outcomes(roll(engines)) == ["unchanged"] * 3


def test_one_that_fails_the_check_keeps_all_from_being_switched(engines):
    versions = [engine.status().policy_version for engine in engines]

    def refusals(*arguments, **options):
        result = roll(engines, *arguments, **options)
        assert not result.is_done
        assert [engine.status().policy_version for engine in engines] == versions
        return " ".join(one.detail for one in result.servers if one.outcome == "refused")

    assert "nothing answers" in refusals(also=["127.0.0.1:1"])
    assert "the same server as" in refusals(also=[engines[0].url.replace("127.0.0.1", "localhost")])
    assert "beyond this engine's ceiling" in refusals(change={"max_num_seqs": 9999})
    assert "only on an idle engine" in refusals(LIVE, {"overlap": True})
    with metrics_server({}) as url:
        assert "has no policy" in refusals(also=[url])
    with balancer([engine.url for engine in engines]) as url:
        assert "load balancer" in refusals(also=[url])
    with engines[2].client.lease("a canary"):
        assert "a canary" in refusals(LIVE)
    with engines[2].open():
        engines[2].until(running=1)
        assert "busy (1 running" in refusals()


def test_each_gets_its_own_policy_back_when_one_fails(engines):
    found = policies(engines)
    with ExitStack() as requests:

        def make_busy():
            requests.enter_context(engines[2].open())
            engines[2].until(running=1)

        result = roll(engines, before_last=make_busy)
    assert outcomes(result) == ["rolled back", "rolled back", "failed"]
    assert policies(engines) == found


def test_a_rollback_spares_a_later_switch_and_never_goes_live_unasked(engines, monkeypatch):
    monkeypatch.setattr(rollout, "ROLLBACK_WAIT_S", 0.05)
    with ExitStack() as requests:

        def meddle():
            requests.enter_context(engines[1].open())
            engines[1].until(running=1)
            for engine in (engines[0], engines[2]):
                engine.client.set_policy({"chunk": 77})

        result = roll(engines, before_last=meddle)
    assert outcomes(result) == ["not rolled back", "not rolled back", "failed"]
    assert "step_ms=50" in result.servers[1].detail
    assert [policy["chunk"] for policy in policies(engines)] == [77, 64, 77]


@pytest.mark.parametrize("fault", [NoAnswer("lost"), KeyboardInterrupt()])
def test_a_switch_whose_reply_never_came_is_rolled_back_too(engines, monkeypatch, fault):
    found, set_policy = policies(engines), EngineClient.set_policy

    def lose_reply(client, change, *rest, **options):
        reply = set_policy(client, change, *rest, **options)
        if client.url == engines[1].url and change == CHANGE:
            raise fault
        return reply

    monkeypatch.setattr(EngineClient, "set_policy", lose_reply)
    assert outcomes(roll(engines, LIVE)) == ["rolled back", "rolled back", "not tried"]
    assert policies(engines) == found


def test_giving_up_switches_no_more(engines):
    (stop := threading.Event()).set()
    result = roll(engines, give_up=stop)
    assert (result.is_done, outcomes(result)) == (False, ["not tried"] * 3)
