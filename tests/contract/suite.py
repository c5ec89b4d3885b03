"""What every engine must do on its control routes. Each engine's tests import all of it.

They give an `engine` fixture: idle, with ceilings of 4,096 and 1,024 and live switching, and
put back afterwards.
"""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import pytest

from engine_bridge.protocol.errors import Busy
from engine_bridge.protocol.events import PolicyEvent, RequestEvent, StepEvent
from engine_bridge.protocol.other_names import RETIRED
from tests.contract.traffic import assert_steps_account_for, mixed_load, steps_beside_a_decode
from tests.engine_bridge.calls import eventually, finish, refusal, stream_events

JSON = {"Content-Type": "application/json"}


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
    engine.until(idle=True)
    steps = engine.events(StepEvent, after=event.seq)
    assert [(s.prefill_tokens, s.policy_version) for s in steps] == [
        (n, version) for n in (8, 8, 4)
    ]


@pytest.mark.parametrize("path", ["/policy", "/prefill_fairness"])
def test_a_switch_while_busy_gets_409_and_changes_nothing(engine, path):
    before, switches = engine.client.policy(), len(engine.events(PolicyEvent))
    with engine.open():
        eventually(lambda: engine.until(running=1).drain_estimate_s)  # vLLM learns its costs live
        message = refusal(engine.post(path, json={"prefill_compute_share": 0.5}), 409)["message"]
        assert "1 running, 0 waiting" in message
        assert "they need up to about" in message
        assert engine.complete().status_code == 200
        refusal(engine.post(path, json={"prefill_compute_share": 2}), 422)
    assert (engine.client.policy(), len(engine.events(PolicyEvent))) == (before, switches)


def test_a_switch_straight_after_the_last_reply_passes_even_under_overlap(engine):
    last = engine.tokens([1, 2, 3], max_tokens=2)[-1]
    for chunk in range(100, 130):
        assert engine.client.set_policy({"chunk": chunk, "overlap": True}).applied
        engine.complete(stop_token_ids=[last], temperature=0)


INVALID = [
    ("/policy", {"chunks": 1}, "did you mean 'chunk'"),
    ("/policy", {"chunk": 4097}, "the largest that fits is 4096"),
    ("/policy", {"max_num_seqs": 1025}, "the largest that fits is 1024"),
    ("/policy", {"decode_priority": "fast"}, "unknown decode_priority"),
    ("/policy", {"prefill_compute_share": 0.5, "prefill_schedule_interval": 2}, "on together"),
    ("/policy", [1], "JSON object"),
    ("/policy", {"prefill_schedule_interval": 10**30}, "prefill_schedule_interval: "),
    ("/policy?drain=1e308", {}, "drain"),
    ("/policy?drain=-1", {}, "drain"),
    ("/policy?drain=nan", {}, "drain"),
    ("/policy?drian=1", {}, "did you mean 'drain'"),
    ("/policy?live=true&drain=1", {}, "drain and live are different ways"),
    ("/policy?live=true", {"chunk": 4097}, "the largest that fits is 4096"),
    ("/policy?when_idle=60", {"chunks": 1}, "did you mean 'chunk'"),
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
    """A request that a drain, which may not have begun yet, holds at the API server."""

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
    assert stream_events(finish(held)[1])[-1]["choices"][0]["finish_reason"] == "length"
    engine.until(idle=True)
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
            assert engine.complete(max_tokens=3).status_code == 200

    with ThreadPoolExecutor(4) as pool:
        loads = [pool.submit(load) for _ in range(4)]
        try:
            for chunk in range(1, 51):
                engine.until(idle=False)
                engine.client.set_policy({"chunk": chunk}, drain=60)
        finally:
            done.set()
    assert [each.result() for each in loads] == [None] * 4
    engine.until(idle=True)
    inside, switches = set(), 0
    for event in engine.events(after=start):
        if isinstance(event, PolicyEvent):
            switches += 1
            assert not inside
        elif not isinstance(event, StepEvent):
            (inside.remove if event.phase == "end" else inside.add)(event.request_id)
    assert switches == 50


def test_when_idle_holds_nobody_and_switches_at_the_first_idle_moment(engine):
    before = engine.client.policy()
    with engine.open():
        engine.until(running=1)
        with pytest.raises(Busy, match=r"no idle moment in 0.05 s \(1 running, 0 waiting\)"):
            engine.client.set_policy({"chunk": 2}, when_idle=0.05)
        switch = engine.send("/policy?when_idle=600", {"chunk": 3})
        assert [engine.complete().status_code for _ in range(3)] == [200] * 3
        assert engine.client.policy() == before
    assert finish(switch)[0] == 200
    assert engine.client.policy().config["chunk"] == 3


def test_a_live_switch_reaches_the_next_steps_and_fewer_slots_evict_nobody(engine):
    assert engine.status().capabilities.live_switch
    with engine.open(), engine.open():
        start = engine.until(running=2).last_seq
        version = engine.client.set_policy({"max_num_seqs": 1}, live=True).policy_version
        waiter = engine.open(prompt=[11] * 20, max_tokens=1)
        eventually(lambda: [s for s in engine.events(StepEvent, start) if s.reason == "no_seat"])
        engine.client.set_policy({"max_num_seqs": 3, "chunk": 8}, live=True)
        assert finish(waiter)[0] == 200
        steps = eventually(lambda: engine.endings(start) and engine.events(StepEvent, start))
    assert {(step.decode_reqs, step.retracted) for step in steps[-3:]} == {(2, 0)}
    assert {s.running for s in steps if s.policy_version == version} == {2}
    chunks = [(s.prefill_tokens, s.policy_version) for s in steps if s.policy_version >= version]
    assert [each for each in chunks if each[0]][-3:] == [(n, version + 1) for n in (8, 8, 4)]


def test_a_key_that_touches_memory_is_not_switched_live(engine):
    before = engine.client.policy()
    change = {"chunk": 8, "prefix_caching": False}
    message = refusal(engine.post("/policy?live=true", json=change), 409)["message"]
    assert message.startswith("prefix_caching can change only on an idle engine")
    assert engine.client.policy() == before


def test_live_switches_under_load_lose_no_token(engine):
    found, start = engine.client.policy().config, engine.status().last_seq
    changes = cycle(
        [
            {"chunk": 48, "max_num_seqs": 2, "prefill_schedule_interval": 3},
            {"max_num_seqs": 6, "prefill_compute_share": 0.5},
            found | {"chunk": 48, "max_num_seqs": 6},
            {"chunk": 16, "decode_priority": "paced"},
        ]
    )
    engine.client.set_policy(next(changes))
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(mixed_load, engine, requests=12)
        while not load.done():
            engine.client.set_policy(next(changes), live=True)
    events = engine.events(after=start)
    assert len({event.policy_version for event in events if isinstance(event, StepEvent)}) > 4
    assert_steps_account_for(load.result(), events, chunk=48, slots=6)


def test_a_query_parameter_that_is_given_twice_is_refused(engine):
    reply = engine.get("/telemetry?after=1&after=0")
    assert (reply.status_code, "'after' is given twice" in reply.text) == (422, True)


def test_a_lease_that_restores_does_so_when_it_runs_out_and_keeps_what_others_set(engine):
    found, claim = engine.client.policy().config, {"holder": "dead", "restores": True}
    with engine.open():
        engine.until(running=1)
        engine.post("/lease", json=claim | {"ttl_s": 60})
        engine.client.set_policy({"chunk": 5}, live=True, holder="dead")
        engine.client.set_policy({"max_num_seqs": 7}, live=True)
        engine.post("/lease", json=claim | {"ttl_s": 0.01})
        assert engine.until(lease=None, running=1).policy == found | {"max_num_seqs": 7}
        with pytest.raises(Busy, match="dead does not hold the engine's lease"):
            engine.client.set_policy({"chunk": 5}, live=True, holder="dead")


def test_a_lease_that_restores_does_so_when_it_is_released(engine):
    found = engine.client.policy().config
    with engine.client.lease("runner", restores=True):
        engine.client.set_policy({"decode_priority": "paced"}, live=True, holder="runner")
    assert (engine.status().lease, engine.status().policy) == (None, found)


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


def test_a_long_poll_returns_a_requests_life_in_order(engine):
    status = engine.status()
    assert engine.client.telemetry(status.last_seq, wait=0.05).events == []
    with ThreadPoolExecutor() as pool:
        poll = pool.submit(engine.client.telemetry, status.last_seq, status.boot_id, wait=600)
        engine.complete(max_tokens=2)
        assert poll.result().events[0].phase == "arrival"
    engine.until(idle=True)
    events = engine.events(after=status.last_seq)
    life = ["arrival", "admission", "step", "first_token", "step", "end"]
    assert [getattr(event, "phase", "step") for event in events] == life
    assert [event.seq - status.last_seq for event in events] == [1, 2, 3, 4, 5, 6]
    assert status.time < events[0].time < events[-1].time < engine.status().time


def test_a_reader_of_another_boot_starts_again(engine):
    engine.complete()
    page = engine.client.telemetry(after=3, boot_id="earlier", limit=1, wait=600)
    assert (page.boot_id, page.events[0].seq) == (engine.status().boot_id, 1)
    refusal(engine.get("/telemetry?after=-1"), 422)


def test_resetting_the_prefix_cache_makes_prompts_cold(engine):
    def cached():
        start = engine.status().last_seq
        engine.complete([9] * 641)  # whole blocks of 16 tokens, or of a hybrid model's 320
        return eventually(lambda: engine.endings(start))[0].cached_tokens

    assert (cached(), cached()) == (0, 640)
    engine.client.reset_prefix_cache()
    assert cached() == 0


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
        (JSON | {"Origin": "http://site.example"}, 403),
        (JSON | {"Origin": "http://localhost:3000"}, 403),
        (JSON | {"Origin": "null"}, 403),
        (JSON | {"Host": "site.example"}, 403),
    ],
)
def test_a_web_page_cannot_change_anything(engine, headers, status):
    before = engine.client.policy()
    for path in ("/policy", "/prefill_fairness", "/reset_prefix_cache", "/lease"):
        refusal(engine.post(path, content="{}", headers=headers), status)
    assert "access-control-allow-origin" not in engine.http.options(path, headers=headers).headers
    assert engine.client.policy() == before


def test_steps_add_up_to_the_usage_and_keep_their_budget(engine):
    engine.client.set_policy({"chunk": 48, "max_num_seqs": 6})
    start = engine.status().last_seq
    usage = mixed_load(engine)
    assert_steps_account_for(usage, engine.events(after=start), chunk=48, slots=6)


def test_a_request_goes_by_the_replys_id_and_by_the_clients_own(engine):
    start = engine.status().last_seq
    reply_id = engine.complete().json()["id"]
    for _ in range(2):
        body = {"prompt": [1], "max_tokens": 2, "n": 2}
        engine.post("/v1/completions", json=body, headers={"X-Request-Id": "café-请求-0".encode()})
    engine.until(idle=True)
    first, *others = engine.endings(start)
    assert (first.request_id, first.client_id) == (reply_id, None)
    assert [end.client_id for end in others] == ["café-请求-0"] * 4
    assert len({end.request_id for end in others}) == 4


def test_every_phase_of_a_request_has_the_bodys_user(engine):
    start = engine.status().last_seq
    for user in (None, "", "ann ✓", "x" * 5000):
        assert engine.complete(user=user).status_code == 200
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2}
    assert engine.post("/v1/chat/completions", json=chat).status_code == 200
    engine.until(idle=True)
    users = {(turn.request_id, turn.user): None for turn in engine.events(RequestEvent, start)}
    assert [user for _, user in users] == [None, None, "ann ✓", "x" * 200, None]


def test_a_stop_string_is_a_stop_and_a_hang_up_is_not(engine):
    start = engine.status().last_seq
    text = engine.complete(temperature=0).json()["choices"][0]["text"]
    engine.complete(temperature=0, max_tokens=500, stop=[text[:2]])
    engine.until(idle=True)
    with engine.open():
        engine.until(running=1)
    engine.until(idle=True)
    assert [end.outcome for end in engine.endings(start)] == ["length", "stop", "cancelled"]


@pytest.mark.parametrize(
    ("change", "reasons"),
    [
        ({}, {"unpaced"}),
        ({"prefill_schedule_interval": 8}, {"cadence_open", "cadence_closed"}),
        ({"prefill_compute_share": 0.4}, {"prefill_turn", "decode_turn"}),
        ({"prefill_compute_share": "auto"}, {"prefill_turn", "decode_turn"}),
        ({"decode_priority": "auto"}, {"front_prompt"}),
        ({"decode_priority": "paced", "stretch": 50}, {"paced"}),
    ],
)
def test_each_rule_paces_a_long_prompt_beside_a_decode(engine, change, reasons):
    engine.client.set_policy({"chunk": 128} | change)
    engine.client.reset_prefix_cache()
    steps = steps_beside_a_decode(engine, prompt_tokens=1024)
    # Where time is flat in tokens, paced rightly gives the whole chunk.
    assert {step.reason.replace("no_gain", "paced") for step in steps} - {"trying_size"} == reasons
    assert sum(step.prefill_tokens for step in steps) == 1024
    assert all(step.prefill_tokens <= step.prefill_budget <= 128 for step in steps)
    if "prefill_schedule_interval" in change:
        chunks = sum(step.prefill_tokens > 0 for step in steps)  # more where blocks cut them
        assert chunks >= 8 and (chunks - 1) * 8 < len(steps) <= chunks * 8


@pytest.mark.parametrize(("short_first", "priority"), [(3, 0), (0, -1)])
def test_a_short_or_urgent_prompt_passes_a_started_one(engine, short_first, priority):
    engine.client.set_policy({"chunk": 16, "short_first": short_first})
    start = engine.status().last_seq
    with engine.open("long", prompt=[2000 + start % 999] * 20_000):
        eventually(lambda: engine.events(StepEvent, start))
        short = engine.complete([2000 + start % 999, 6, 7], max_tokens=1, priority=priority)
        assert short.status_code == 200, short.text
    engine.until(idle=True)
    first, second = engine.endings(start)
    assert (first.priority, first.outcome, second.outcome) == (priority, "length", "cancelled")
    (step,) = (step for step in engine.events(StepEvent, start) if step.passed_id)
    assert step.passed_id == second.request_id
    assert sorted(span.tokens for span in step.prefills) == [3, 13]


def test_step_ms_sizes_contended_steps_and_leaves_a_prompt_its_least(engine):
    steps_beside_a_decode(engine, 2000)
    engine.client.set_policy({"step_ms": 0.001, "chunk": 256})
    steps = steps_beside_a_decode(engine, 600)
    assert {step.reason for step in steps} - {"trying_size"} == {"no_time_left"}
    assert all(step.prefill_budget >= 16 for step in steps[:-1])
    engine.client.set_policy({"step_ms": "auto"})
    first = steps_beside_a_decode(engine, 600)[0]
    assert first.reason == "step_time" and 128 <= first.prefill_tokens <= 256  # more where flat
