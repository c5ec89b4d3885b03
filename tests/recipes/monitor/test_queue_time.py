"""Queue time is blamed on those who held the server, the same in every place that tells of it."""

from collections import Counter

import pytest
from msgspec.structs import replace

from engine_bridge.protocol.events import RequestEvent, StepEvent
from engine_bridge.telemetry.queueing import QueueBlame
from recipes.judge.goals import parse_limits
from recipes.monitor.causes import cause_of_breach, remedy_of_breach
from recipes.monitor.findings import FLOOD, findings
from recipes.monitor.state import State
from recipes.monitor.updates import Begin, Page
from recipes.reports.content.clients import clients_summary
from recipes.stored import StoredRun
from storage.history import History
from storage.inspect.story import request_story
from tests.engine_bridge.simulated import SimulatedEngine
from tests.storage.made import boot, record


def flooded(**policy):
    """A flood of short prompts. The victim's long ones cause most of the stall time."""
    sim, events = SimulatedEngine(**policy), []
    for _ in range(400):
        sim.send(20, 100, user="flood")
    for step in range(100_000):
        if step % 100 == 50 and step < 1000:
            sim.send([7] * 512 + [step] * 2000, 10, user="victim", client_id=f"v{step}")
        if sim.engine.idle:
            break
        sim.engine.step()
        events += sim.engine.take_events()
    events = [replace(event, seq=seq) for seq, event in enumerate(events, 1)]
    return boot(policy=sim.engine.policy.model_dump()), events


@pytest.fixture(scope="module")
def flood():
    return flooded()


def watched(recording, seconds):
    state, (booted, events) = State(), recording
    state.apply(Begin(booted, 0.0))
    state.apply(Page(events[: next(n for n, e in enumerate(events) if e.time > seconds)]))
    return state


def test_clients_and_a_requests_story_name_the_flood(flood, tmp_path):
    booted, events = flood
    with History(tmp_path / "h.db") as history:
        run_id, _ = record(history, events, source=booted)
        found = StoredRun(history, str(run_id)).clients()
        story = request_story(history, "v450")
    times = {(e.request_id, e.phase): e for e in events if isinstance(e, RequestEvent)}
    waited = Counter()
    for (name, phase), event in times.items():
        if phase == "admission":
            waited[event.user] += 1000 * (event.time - times[name, "arrival"].time)
    culprit, victim = found
    assert {c.user: c.queue_suffered_ms for c in found} == pytest.approx(dict(waited), rel=1e-4)
    assert culprit.queue_caused_ms == pytest.approx(waited.total(), rel=0.005)
    assert victim.stall_caused_ms > 0 and victim.cache_hit_rate == pytest.approx(
        0.9 * 512 / 2512, rel=0.01
    )
    assert clients_summary(found).text.startswith("flood caused 100% of the queue time")
    assert (story.queued_for[0].user, story.queued_for[0].cause) == ("flood", "slots")
    assert sum(each.ms for each in story.queued_for) == pytest.approx(story.queue_ms, rel=0.005)


def test_a_finding_and_an_alert_name_the_flood_and_offer_fair_shares(flood):
    state = watched(flood, 12)
    found = next(each for each in findings(state, state.now) if each.title == FLOOD)
    assert found.evidence.startswith("flood caused 100% of the queue time; victim waited")
    assert found.remedy == {"fair_share": True}
    [limit] = parse_limits("TTFT p99 under 2 s")
    assert "flood caused 100% of the queue time" in cause_of_breach(limit, state, state.now)
    assert remedy_of_breach(limit, state, state.now, [limit]).change == {"fair_share": True}


def test_under_fair_shares_nobody_else_waits_for_the_flood():
    state = watched(flooded(fair_share=True), 12)
    assert FLOOD not in [each.title for each in findings(state, state.now)]


def blamed(sim):
    events, times = [], Counter()
    while not sim.engine.idle:
        sim.engine.step()
        events += sim.engine.take_events()
    blame = QueueBlame(lambda holder, cause, ms: times.update({(holder.user, cause): ms}))
    blame.feed(events, lambda seq: sim.engine.policy.model_dump())
    assert any(isinstance(event, StepEvent) and event.waiting for event in events)
    return {key: ms / times.total() for key, ms in times.items() if ms > times.total() / 50}


def test_slots_are_blamed_in_proportion():
    sim = SimulatedEngine(max_num_seqs=4)
    for user in "aaabc":
        sim.send(10, 50, user=user)
    assert blamed(sim) == pytest.approx({("a", "slots"): 0.75, ("b", "slots"): 0.25})


def test_prompt_tokens_are_blamed_on_the_prompt_ahead():
    sim = SimulatedEngine()
    sim.send(10, 500, user="decoding")
    sim.send(20_000, user="long")
    sim.send(10, user="short")
    assert blamed(sim) == pytest.approx({("long", "prompts"): 1}, rel=0.01)


def test_memory_is_blamed_by_the_tokens_held():
    sim = SimulatedEngine(cost={"kv_tokens": 4400})
    sim.send(100, 2900, stop_after=500, user="large")
    sim.send(100, 900, stop_after=500, user="small")
    sim.send(1000, user="waiting")
    shares = {("large", "memory"): 0.75, ("small", "memory"): 0.25}
    assert blamed(sim) == pytest.approx(shares, rel=0.01)


def test_no_time_is_blamed_across_an_event_gap(flood, tmp_path):
    booted, events = flood
    before = events[:1000]
    later = [replace(event, time=event.time + 3600) for event in events[3000:]]
    with History(tmp_path / "h.db") as history:
        run_id, _ = record(history, before, source=booted)
        history.events.store(run_id, booted, later, after=1000)
        found = StoredRun(history, str(run_id)).clients()
    seen_s = before[-1].time - before[0].time + later[-1].time - later[0].time
    assert 0 < sum(client.queue_caused_ms for client in found) < 410 * seen_s * 1000
