import random

import pytest

from engine_bridge.protocol.events import PolicyEvent, RequestEvent
from engine_bridge.protocol.samples import Sample
from storage.db.records import EventGap, Range
from tests.storage.made import boot, record, request, rows, step, steps


def test_every_kind_of_event_comes_back_as_it_went_in(history):
    events = [
        request("arrival", "a", 0.1, client_id="'); DROP TABLE step_events; --"),
        step(start=0.1 + 0.2, prompts={"a": 20}, target_share=0.4, memory_bytes=2**40),
        PolicyEvent(time=0.5, before={"chunk": 1}, after={"chunk": 2}, policy_version=1),
        Sample(time=0.6, running=3, ttft_p50_ms=30_000, lower_bounds=["ttft_p50_ms"]),
        request("end", "a", 0.7, outcome="failed", error="naïve ☃", output_hash="ab"),
    ]
    _, span = record(history, events)
    assert history.events.read(span) == events
    assert history.events.read(span, kinds=[RequestEvent]) == [events[0], events[4]]
    assert history.events.time_span(span) == (0.1, 0.7)


def test_pages_lose_and_repeat_nothing_across_tables(history):
    draw = random.Random(0)
    events = [step() if draw.random() < 0.7 else request("arrival", "r", 0) for _ in range(300)]
    _, span = record(history, events)
    read = []
    while page := history.events.read(span, read[-1].seq if read else 0, limit=7):
        assert len(page) <= 7
        read += page
    assert read == events


@pytest.mark.parametrize("seed", range(8))
def test_each_step_is_stored_once_or_lies_in_one_gap(history, seed):
    """Two runs meet overlapping pages of one boot in any order, with some dropped before each."""
    draw = random.Random(seed)
    runs = {history.runs.create("recipe", name): set() for name in "ab"}
    sent = set()
    for _ in range(14):
        run_id, after = draw.choice(list(runs)), draw.randrange(200)
        first = after + 1 + draw.choice([0, 0, 1, 9])
        last = first + draw.randrange(20)
        history.events.store(run_id, boot(), steps(first, last), after)
        runs[run_id].update(range(after + 1, last + 1))
        sent.update(range(first, last + 1))
    assert rows(history, "SELECT seq FROM step_events") == [(seq,) for seq in sorted(sent)]
    for run_id, covered in runs.items():
        stored = [seq for (seq,) in rows(history, f"SELECT seq FROM steps WHERE run_id = {run_id}")]
        gaps = history.events.event_gaps(run_id)
        lost = [seq for gap in gaps for seq in range(gap.first_seq, gap.last_seq + 1)]
        assert sorted(stored) == sorted(covered & sent)
        assert lost == sorted(covered - sent)


def test_a_cut_range_ends_in_an_open_gap_until_it_goes_on(history):
    run_id = history.runs.create("recording", "live")
    history.events.store(run_id, boot(), steps(4, 6), after=0)
    history.events.mark_cut(run_id, "b1")
    assert history.events.event_gaps(run_id) == [EventGap("b1", 1, 3), EventGap("b1", 7, None)]
    history.events.store(run_id, boot(), steps(7, 8), after=6)
    assert history.events.event_gaps(run_id) == [EventGap("b1", 1, 3)]


def test_boots_never_merge(history):
    run_id = history.runs.create("recipe", "two engines")
    history.events.store(run_id, boot("old"), steps(1, 3), after=0)
    history.events.store(run_id, boot("new"), steps(1, 2), after=0)
    history.events.store(run_id, boot("old"), steps(4, 4), after=3)
    assert history.events.ranges(run_id) == [Range("old", 1, 4), Range("new", 1, 2)]
    assert rows(history, "SELECT count(*) FROM steps") == [(6,)]


def test_events_with_a_break_in_their_numbers_are_refused(history):
    run_id = history.runs.create("recipe", "broken")
    with pytest.raises(ValueError, match="cannot be numbered 1 to 3"):
        history.events.store(run_id, boot(), [step(1), step(3)], after=0)


def test_seeking_by_time(history):
    events = [step(start=n, step=n // 2, replica=n % 2) for n in range(100)]
    _, span = record(history, events)
    seek = history.events
    assert [seek.seek_time(span, moment) for moment in (-5, 41.5, 1e9)] == [0, 42, 100]


def test_a_seek_recovers_the_open_requests_and_the_policy(history):
    events = [
        request("arrival", "long", 0),
        request("arrival", "short", 0),
        step(running=2),
        request("first_token", "long", 0),
        request("end", "short", 0),
        PolicyEvent(time=0, before={"chunk": 1}, after={"chunk": 2}, policy_version=1),
        step(running=1),
        request("arrival", "new", 0),
        request("end", "long", 0),
    ]
    _, span = record(history, events)
    assert history.events.open_requests(span, 8) == [events[0], events[3], events[7]]
    assert history.events.open_requests(span, 9) == [events[7]]
    assert [history.events.policy_at(span.boot_id, seq)["chunk"] for seq in (5, 6)] == [1, 2]
