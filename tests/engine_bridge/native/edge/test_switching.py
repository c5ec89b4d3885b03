import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine_bridge.protocol.errors import Busy
from engine_bridge.protocol.events import PolicyEvent, StepEvent
from engine_bridge.protocol.policy import RETIRED
from tests.engine_bridge.calls import eventually, finish, refusal, stream_events


def test_a_switch_merges_reaches_the_steps_and_is_recorded(engine):
    before = engine.client.set_policy({"prefill_schedule_interval": 4})
    reply = engine.post("/policy", json={"chunk": 8, "decode_priority": "auto"}).json()
    changed = {"chunk": 8, "decode_priority": "auto", "prefill_schedule_interval": 1}
    version = before.policy_version + 1
    assert reply == {"applied": True, "config": before.config | changed, "policy_version": version}
    assert engine.get("/policy").json() == reply | {"applied": False}
    event = engine.events(PolicyEvent)[-1]
    assert (event.before, event.after) == (before.config, reply["config"])
    engine.complete([3] * 20, max_tokens=1)
    steps = engine.events(StepEvent, after=event.seq)
    assert [(s.prefill_tokens, s.policy_version) for s in steps] == [
        (n, version) for n in (8, 8, 4)
    ]


@pytest.mark.parametrize("path", ["/policy", "/prefill_fairness"])
def test_a_switch_while_busy_gets_409_and_changes_nothing(engine, path):
    before, switches = engine.client.policy(), len(engine.events(PolicyEvent))
    with engine.open():
        assert engine.until(running=1).drain_estimate_s > 0
        message = refusal(engine.post(path, json={"prefill_compute_share": 0.5}), 409)["message"]
        assert "1 running, 0 waiting" in message
        assert "they need up to about" in message
        assert engine.complete().status_code == 200
        refusal(engine.post(path, json={"prefill_compute_share": 2}), 422)
    assert (engine.client.policy(), len(engine.events(PolicyEvent))) == (before, switches)


def test_a_switch_straight_after_the_last_reply_passes_even_under_overlap(engine):
    for chunk in range(100, 130):
        assert engine.client.set_policy({"chunk": chunk, "overlap": True}).applied
        engine.complete(stop_after=2)


INVALID = [
    ("/policy", {"chunks": 1}, "did you mean 'chunk'"),
    ("/policy", {"chunk": 4097}, "the largest that fits is 4096"),
    ("/policy", {"max_num_seqs": 1025}, "the largest that fits is 1024"),
    ("/policy", {"decode_priority": "fast"}, "unknown decode_priority"),
    ("/policy", {"prefill_compute_share": 0.5, "prefill_schedule_interval": 2}, "on together"),
    ("/policy", [1], "JSON object"),
    ("/policy?drain=-1", {}, "drain"),
    ("/policy?drain=nan", {}, "drain"),
    ("/policy?drian=1", {}, "did you mean 'drain'"),
    ("/prefill_fairness", {"chunk": 8}, "takes only prefill_compute_share"),
    *(
        (path, body, cause)
        for path in ("/policy", "/prefill_fairness")
        for body, cause in [
            *(({name: 1}, f"{name} is retired") for name in RETIRED),
            *(
                ({"prefill_compute_share": value}, "prefill_compute_share: must be strictly")
                for value in (0, 1, True, float("nan"))
            ),
        ]
    ),
]


def test_each_invalid_switch_gets_422_and_changes_nothing(engine):
    before = engine.client.policy()
    for path, body, cause in INVALID:
        headers = {"Content-Type": "application/json"}
        reply = engine.post(path, content=json.dumps(body), headers=headers)
        assert cause in refusal(reply, 422)["message"]
    assert engine.client.policy() == before


def test_of_racing_switches_on_one_version_exactly_one_wins(engine):
    version = engine.client.policy().policy_version

    def switch(chunk):
        return engine.post(f"/policy?if_version={version}", json={"chunk": chunk}).status_code

    with ThreadPoolExecutor(8) as pool:
        codes = list(pool.map(switch, range(1, 9)))
    assert sorted(codes) == [200] + [409] * 7
    assert engine.client.policy().config["chunk"] == codes.index(200) + 1


def test_prefill_fairness_replaces_its_one_setting(engine):
    def share():
        fairness = engine.get("/prefill_fairness").json()
        return fairness["prefill_compute_share"], fairness["effective_prefill_compute_share"]

    assert engine.post("/prefill_fairness", json={"prefill_compute_share": "auto"}).json()[
        "applied"
    ]
    assert share() == ("auto", 0.4)
    assert engine.post("/prefill_fairness", json={}).json()["applied"]
    assert share() == (None, None)
    engine.client.set_policy({"decode_priority": "paced"})
    reply = engine.post("/prefill_fairness", json={"prefill_compute_share": 0.3})
    assert "while decode_priority is paced" in refusal(reply, 422)["message"]


def held_request(engine):
    """A request that a drain, which may not have begun yet, holds at the edge."""

    def attempt():
        start = engine.status().last_seq
        connection = engine.open("held", max_tokens=3)
        eventually(lambda: engine.status().held or engine.endings(start))
        return connection if engine.status().held else connection.close()

    return eventually(attempt)


def test_a_drain_holds_newcomers_then_runs_them_under_the_new_policy(engine):
    with engine.open("first"):
        engine.until(running=1)
        switch = engine.send("/policy?drain=60", {"chunk": 2})
        held = held_request(engine)
        with engine.open("gives up"):
            assert engine.until(held=2).waiting == 0
        engine.until(held=1)
        with pytest.raises(Busy, match="another switch is in progress"):
            engine.client.set_policy({"chunk": 3})
    assert finish(switch)[0] == 200
    assert len(stream_events(finish(held)[1])) == 3
    event = engine.events(PolicyEvent)[-1]
    assert {s.policy_version for s in engine.events(StepEvent, event.seq)} == {event.policy_version}
    assert [(end.client_id, end.outcome) for end in engine.endings()[-3:]] == [
        ("gives up", "cancelled"),
        ("first", "cancelled"),
        ("held", "length"),
    ]


def test_a_drain_that_runs_out_answers_409_and_opens_the_door(engine):
    before = engine.client.policy()
    with engine.open():
        engine.until(running=1)
        switch = engine.send("/policy?drain=0.3", {"chunk": 2})
        assert engine.complete().status_code == 200
        code, body = finish(switch)
        assert code == 409
        assert "still busy after draining for 0.3 s" in body
        assert engine.complete().status_code == 200
    assert engine.client.policy() == before


def test_a_drain_whose_caller_leaves_opens_the_door(engine):
    before = engine.client.policy()
    with engine.open():
        engine.until(running=1)
        with engine.send("/policy?drain=600", {"chunk": 2}):
            held = held_request(engine)
        assert finish(held)[0] == 200
    engine.until(idle=True)
    assert engine.client.policy() == before


def test_no_request_spans_a_switch_under_steady_load(engine):
    start, done = engine.status().last_seq, threading.Event()

    def load():
        while not done.is_set():
            assert engine.complete(max_tokens=8).status_code == 200

    with ThreadPoolExecutor(4) as pool:
        loads = [pool.submit(load) for _ in range(4)]
        try:
            for chunk in range(1, 21):
                engine.until(idle=False)
                engine.client.set_policy({"chunk": chunk}, drain=60)
        finally:
            done.set()
    assert [each.result() for each in loads] == [None] * 4
    inside, switches = set(), 0
    for event in engine.events(after=start):
        if isinstance(event, PolicyEvent):
            switches += 1
            assert not inside
        elif not isinstance(event, StepEvent):
            (inside.remove if event.phase == "end" else inside.add)(event.request_id)
    assert switches == 20


def test_a_lease_keeps_a_second_runner_out(engine):
    with engine.client.lease("first") as lease:
        assert engine.status().lease == lease
        with pytest.raises(Busy, match=r"another runner .* first"), engine.client.lease("second"):
            pass
    assert engine.status().lease is None


def test_a_dead_runners_policy_is_noticed_and_can_be_restored(engine):
    found = engine.client.policy().config

    def die_after_switching():
        engine.post("/lease", json={"holder": "dead", "ttl_s": 60})
        engine.client.set_policy({"chunk": 5})
        engine.post("/lease", json={"holder": "dead", "ttl_s": 0.01})
        eventually(lambda: engine.status().lease.expired)

    die_after_switching()
    engine.client.set_policy(engine.status().lease.restore)
    assert (engine.status().lease, engine.status().policy) == (None, found)
    die_after_switching()
    with engine.client.lease("next") as lease:
        assert (lease.inherited_from, lease.restore) == ("dead", found)
