import pytest

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import PolicyEvent, StepEvent
from tests.engine_bridge import faulty
from tests.engine_bridge.calls import (
    Caller,
    engine_cores,
    eventually,
    finish,
    refusal,
    stream_events,
)


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def _shared(start_module_engine, fast_cost, faults):
    with pytest.MonkeyPatch.context() as monkeypatch:
        scheduler = faulty.install(monkeypatch, faults)
        return Caller(
            start_module_engine(
                simulate=fast_cost, replicas=2, scheduler_cls=scheduler, live_switch=True
            )
        )


@pytest.fixture
def pair(_shared, faults):
    (faults / "taken").unlink(missing_ok=True)
    _shared.until(idle=True)
    _shared.client.set_policy({"chunk": 1024})
    return _shared


def served(engine, prompt=(1, 2, 3)):
    """The replica and the policy version that serve one request."""
    start = engine.status().last_seq
    name = engine.complete(prompt).json()["id"]
    steps = engine.events(StepEvent, start)
    step = next(s for s in steps if any(span.request_id == name for span in s.prefills))
    return step.replica, step.policy_version


def versions(engine):
    return [replica.policy_version for replica in engine.status().replicas]


def test_requests_follow_their_prefix(pair):
    homes = [served(pair, [n] * 100)[0] for n in (1, 2)]
    assert sorted(homes) == [0, 1]
    assert [served(pair, [n] * 101)[0] for n in (2, 2, 1, 1)] == [homes[n] for n in (1, 1, 0, 0)]


def test_one_busy_replica_refuses_the_switch_for_all(pair):
    before = versions(pair)
    with pair.open():
        pair.until(running=1)
        refusal(pair.post("/policy", json={"chunk": 64}), 409)
    assert versions(pair) == before
    assert {served(pair)[1], served(pair)[1]} == set(before)


def test_a_switch_that_one_replica_refuses_reaches_none(pair):
    before, start = pair.client.policy(), pair.status().last_seq
    with pytest.raises(BadInput, match=r"replica \d: the scheduler failed: FileExistsError"):
        pair.client.set_policy({"chunk": faulty.ONE_REPLICA_ONLY})
    assert pair.client.policy() == before
    assert {served(pair, [n] * 20) for n in (5, 6)} == {(r, before.policy_version) for r in (0, 1)}
    assert {step.prefill_tokens for step in pair.events(StepEvent, start)} == {0, 20}
    assert pair.events(PolicyEvent, start) == []


def test_a_live_switch_reaches_every_busy_replica_or_none(pair):
    with pair.open(), pair.open():
        pair.until(running=2)
        before = pair.client.set_policy({"chunk": 16}, live=True)
        with pytest.raises(BadInput, match="the scheduler failed"):
            pair.client.set_policy({"chunk": faulty.ONE_REPLICA_ONLY}, live=True)
        assert pair.client.policy().config == before.config
        assert {served(pair, [n] * 20) for n in (7, 8)} == {
            (replica, before.policy_version) for replica in (0, 1)
        }
        assert pair.client.set_policy({}, live=True).policy_version == before.policy_version + 2


def start_rolling(engine):
    """Switch the first of two busy replicas. Gives the switch, and what keeps the second busy."""
    old = engine.client.policy().policy_version
    streams = {name: engine.open(name) for name in ("a", "b")}
    assert [replica.running for replica in engine.until(running=2).replicas] == [1, 1]
    name_on = {
        event.replica: event.client_id
        for event in engine.events()
        if getattr(event, "client_id", None) in streams
    }
    switch = engine.send("/policy?drain=600", {"chunk": 64})
    # Equals take turns, until one of them is closed.
    serving = eventually(lambda: len(took := {served(engine) for _ in range(4)}) == 1 and took)
    [(second, version)] = serving
    assert version == old
    streams[name_on[1 - second]].close()
    new = eventually(lambda: versions(engine)[1 - second] > old and versions(engine)[1 - second])
    assert served(engine) == (1 - second, new)
    assert engine.client.policy().policy_version == old
    return switch, streams[name_on[second]], second


def test_a_drain_takes_one_replica_at_a_time_while_the_other_serves(pair):
    switch, stream, _ = start_rolling(pair)
    stream.close()
    assert finish(switch)[0] == 200
    policy = pair.client.policy()
    assert (policy.config["chunk"], versions(pair)) == (64, [policy.policy_version] * 2)


def test_an_abandoned_drain_rolls_back_and_its_version_is_never_used_again(pair):
    before = pair.client.policy()
    switch, stream, _ = start_rolling(pair)
    switch.close()
    eventually(lambda: versions(pair) == [before.policy_version] * 2)
    stream.close()
    pair.until(idle=True)
    assert {served(pair)[1], served(pair)[1]} == {before.policy_version}
    forth, back = pair.events(PolicyEvent)[-2:]
    assert (forth.after["chunk"], back.before, back.after) == (64, forth.after, before.config)
    assert pair.client.set_policy({}).policy_version > forth.policy_version


def test_a_replica_that_dies_fails_its_own_requests_and_the_switch(launch_engine, fast_cost):
    local = launch_engine(simulate=fast_cost, replicas=2)
    engine = Caller(local.url)
    switch, stream, second = start_rolling(engine)
    processes = engine_cores(local)
    assert not any("torch" in part.path for part in processes[0].memory_maps())
    with engine.open("survivor"):
        engine.until(running=2)
        processes[second].kill()
        error = stream_events(finish(stream)[1])[-1]["error"]
        assert error["message"] == f"replica {second} is down: its process died"
        code, body = finish(switch)
        assert (code, "switched replicas go back once idle" in body) == (409, True)
        status = engine.until(running=1)
    assert [replica.up for replica in status.replicas] == [second != 0, second != 1]
    assert engine.get("/health").json() == {"status": "degraded"}
    assert {served(engine), served(engine)} == {(1 - second, 0)}
    assert engine.client.set_policy({"chunk": 32}).applied
    assert [end.replica for end in engine.endings() if end.outcome == "failed"] == [second]
