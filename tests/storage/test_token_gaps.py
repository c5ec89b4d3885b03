import random
from itertools import pairwise

import pytest

from engine_bridge.protocol.events import StepEvent
from engine_bridge.support.times import BootTime
from engine_bridge.telemetry.gaps import LongestGaps
from storage.inspect.gaps import longest_gaps, next_hold_up, run_with_request
from tests.engine_bridge.simulated import SimulatedEngine
from tests.storage.made import record, request, step


def longest(events, limit=20, request_id=None, boot_id=""):
    finder = LongestGaps(limit, request_id, boot_id)
    finder.feed(events)
    return finder.worst()


def one_of_each():
    return [
        request("arrival", "a", 0, client_id="mine"),
        step(start=0, decodes=0, prompts={"a": 20}, step=0),
        request("first_token", "a", 0.01, output_tokens=1),
        step(start=0.01, ms=80, prompts={"big": 1024}, step=1, reason="paced", prefill_budget=1024),
        step(start=0.09, step=2),
        step(start=0.39, step=3),
        request("retraction", "a", 0.4, output_tokens=4, step=4),
        request("admission", "a", 1.0, output_tokens=4, step=4),
        step(start=1.0, decodes=0, prompts={"a": 24}, step=4),
        step(start=1.01, ms=11, step=5),
        request("end", "a", 1.021, output_tokens=6, outcome="stop"),
    ]


def test_each_cause_is_told_apart():
    found = longest(one_of_each(), limit=4)
    assert [(round(s.gap_ms), s.cause, s.delayed, s.filled_by) for s in found] == [
        (610, "retraction", ["a"], "a preemption: 600 ms waiting or recomputing"),
        (300, "between_steps", ["a"], "290 ms between steps"),
        (80, "prompt", ["a"], "1,024 prompt tokens of big"),
        (11, "decode", ["a"], "a decode-only step"),
    ]
    assert (found[2].prefill_budget, found[2].reason) == (1024, "paced")


def test_slow_masks_are_named_with_their_request():
    masked = {"execute_ms": 10, "slowest_mask_id": "a"}
    events = [
        request("arrival", "a", 0, client_id="mine"),
        step(start=0, ms=90, step=0, mask_ms=80, **masked),
        step(start=0.09, ms=11, step=1, mask_ms=1, **masked),
    ]
    assert [(gap.cause, gap.filled_by) for gap in longest(events, limit=2)] == [
        ("grammar", "80.0 ms of grammar masks, most for mine"),
        ("decode", "a decode-only step"),
    ]


def test_idle_time_lost_steps_and_other_replicas_are_no_gap():
    events = [
        step(start=0, step=0),
        step(start=60, step=1, decodes=0, prompts={"a": 5}),
        step(start=90, step=500),
        step(start=95, step=501, replica=1),
    ]
    assert [gap.gap_ms for gap in longest(events)] == [10, 10, 10]


def test_a_request_whose_end_was_lost_is_not_blamed_for_ever():
    events = [request("first_token", "lost", 0), step(50, decodes=0, prompts={"a": 5}), step(51)]
    assert [gap.delayed for gap in longest(events)] == [[]]


@pytest.fixture(params=[False, True], ids=["in turn", "overlap"])
def squeezed(request):
    """The events of an engine short of memory, and when each request really got its tokens."""
    sim = SimulatedEngine(
        {"kv_tokens": 2048}, admission="estimate", chunk=96, overlap=request.param
    )
    draw, engine, events, token_times = random.Random(1), sim.engine, [], {}
    for _ in range(8):
        sim.send(draw.randrange(20, 200), 700)
    sim.engine.scheduler.admission.ratio = 0.1
    while not engine.idle:
        output = engine.step()
        events += engine.take_events()
        for name in output.request_ids:
            token_times.setdefault(name, []).append(sim.clock())
    assert sum(event.retracted for event in events if isinstance(event, StepEvent)) >= 2
    return events, token_times


def test_a_requests_gaps_are_those_that_its_client_saw(squeezed):
    events, token_times = squeezed
    for name, times in token_times.items():
        real = sorted(((after - before) * 1000 for before, after in pairwise(times)), reverse=True)
        assert [gap.gap_ms for gap in longest(events, 10_000, name)] == pytest.approx(real)


def test_every_delayed_request_is_named(squeezed):
    assert all(len(gap.delayed) == gap.delayed_count for gap in longest(squeezed[0], 10_000))


def test_the_search_of_a_stored_run_finds_what_reading_it_all_does(history, small_blocks, squeezed):
    events, token_times = squeezed
    _, span = record(history, events)
    for name in (None, *token_times):
        expected = longest(events, 30, name, span.boot_id)
        assert longest_gaps(history, [span], request_id=name, limit=30) == expected
    everything = longest(events, 10**6, boot_id=span.boot_id)
    middle = everything[0].time
    expected = [gap for gap in everything if middle - 0.5 <= gap.time < middle + 3][:40]
    since, until = BootTime(middle - 0.5), 1e9 + middle + 3
    assert longest_gaps(history, [span], since, until, limit=40) == expected


def test_a_request_is_found_by_its_clients_id(history):
    run_id, span = record(history, one_of_each())
    record(history, [step()])
    assert run_with_request(history, "mine").run_id == run_id
    found = longest_gaps(history, [span], until=BootTime(0.5), request_id="mine", limit=2)
    assert [gap.cause for gap in found] == ["between_steps", "prompt"]


def test_jumping_goes_from_one_stretch_of_stalls_to_the_next(history):
    stalled = {3, 4, 5, 9}
    events = [step(n, prompts={"p": 99} if n in stalled else None) for n in range(1, 12)]
    _, span = record(history, [*events, step(12, start=5)])
    forward = [next_hold_up(history, span, seq) for seq in (0, 3, 9, 12)]
    assert [gap and gap.seq for gap in forward] == [3, 9, 12, None]
    assert next_hold_up(history, span, 9, backward=True).seq == 3
