"""The reducer and the findings, on a real scheduler's events in virtual time."""

import random

import pytest

from engine_bridge.client.engine import EngineClient
from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.events import PolicyEvent
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.samples import Sample
from engine_bridge.protocol.status import StepInProgress
from engine_bridge.telemetry.histogram import Histogram
from recipes.monitor import state as tracking
from recipes.monitor.buckets import TimeBucket
from recipes.monitor.causes import cause_of_finding
from recipes.monitor.findings import findings
from recipes.monitor.series import COLUMNS_KEPT, ZOOMS, column_of
from recipes.monitor.state import State
from recipes.monitor.updates import Begin, Page, Tick
from recipes.monitor.view import Frame, View
from recipes.reports.render.text_plot import keep_peaks
from tests.engine_bridge.simulated import SimulatedEngine
from tests.storage.made import boot, request, step


def reduced(events, **policy):
    state = State()
    state.apply(Begin(boot(policy=Policy(**policy).model_dump(), kv_total_blocks=100), 0))
    state.apply(Page(events))
    return state


class Watched(SimulatedEngine):
    """Feeds the reducer as it runs."""

    def __init__(self, cost=None, **policy):
        super().__init__(cost, **policy)
        self.state = State()
        blocks = self.engine.status().kv_total_blocks
        self.state.apply(
            Begin(boot(policy=Policy(**policy).model_dump(), kv_total_blocks=blocks), 0)
        )
        take = self.engine.take_events

        def take_and_reduce():
            events = take()
            self.state.apply(Page(events))
            return events

        self.engine.take_events = take_and_reduce

    def run_for(self, seconds):
        end = self.clock() + seconds
        while self.clock() < end and self.run(1):
            pass

    @property
    def found(self):
        return {each.title: each.remedy for each in findings(self.state, self.state.now)}


@pytest.mark.parametrize("zoom", range(len(ZOOMS)))
def test_every_zoom_keeps_the_spike_and_the_totals(zoom):
    events = [step(seq) for seq in range(1, 3001)]
    events[1234] = step(1235, start=12.34, ms=9.9999, prompts={"big": 700})
    events[1234].duration_ms = 900
    columns = reduced(events).total.columns(zoom, column_of(30, zoom), COLUMNS_KEPT)
    whole = TimeBucket.of(columns)
    assert whole.longest is events[1234]
    assert (whole.sums.steps, whole.sums.output_tokens) == (3000, pytest.approx(3000))
    assert whole.sums.prefill_tokens == pytest.approx(700)


def test_thinning_a_curve_keeps_its_peaks_and_holes():
    assert keep_peaks([1, 9, None, None, 2, None], 3) == [9, None, 2]


def test_a_long_step_fills_each_column_that_it_ran_through():
    state = reduced([step(1, start=1.0, ms=1000, prompts={"a": 400})])
    columns = state.total.columns(1, column_of(1.9, 1), 4)
    assert [column.sums.prefill_tokens for column in columns] == pytest.approx([100] * 4)


def test_percentiles_are_right_to_one_percent():
    draw, latencies = random.Random(0), Histogram()
    values = sorted(draw.lognormvariate(3, 1.5) for _ in range(5000))
    for value in values:
        latencies.add(value)
    assert latencies.percentile(0.5) == pytest.approx(values[2499], rel=0.011)
    assert latencies.percentile(0.99) == pytest.approx(values[4949], rel=0.011)
    assert (latencies.longest, Histogram().percentile(0.5)) == (values[-1], None)


@pytest.mark.parametrize("overlap", [False, True])
def test_live_token_counts_match_the_clients_through_preemptions(overlap):
    bench = Watched({"kv_tokens": 1024}, admission="estimate", overlap=overlap, chunk=64)
    names = [bench.send(40, 400) for _ in range(8)]
    while bench.run(7):
        for name, live in bench.state.requests.live.items():
            # Under async scheduling a preemption is decided while a step is still in flight.
            assert abs(live.output_tokens - len(bench.outputs.get(name, []))) <= overlap
    ended = [bench.state.requests.find(name) for name in names]
    assert [each.output_tokens for each in ended] == [400] * 8
    assert sum(each.retractions for each in ended) == sum(s.retracted for s in bench.steps) > 0
    away = max(span.end - span.start for e in ended for span in e.spans("retracted", 0))
    assert bench.state.total.window(bench.state.now, 300).itl.longest >= away * 1000


def test_a_request_knows_its_chunks_and_who_stalled_it():
    bench = Watched()
    (victim,) = bench.start_decodes(1, max_tokens=40)
    prompt = bench.send(2500)
    stalls = [each for each in bench.run() if each.step_class == "stall"]
    held = bench.state.requests
    assert [chunk.tokens for chunk in held.find(prompt).chunks] == [1024, 1024, 452]
    assert held.find(prompt).ttft_ms == pytest.approx(bench.ttft_ms(prompt))
    assert held.find(victim).stalled_ms == pytest.approx(sum(s.duration_ms for s in stalls))
    assert [s.prompt for s in held.stalls_of(held.find(victim), 0)] == [prompt] * 3
    assert held.find(prompt).stalled_ms == 0


def test_missed_events_are_marked_and_leave_no_request_live_for_ever():
    state = reduced([request("arrival", "a", 1.0)])
    state.apply(Page([step(900, start=9.0)], missed=898))
    assert (state.requests.live, state.requests.find("a").state) == ({}, "unknown")
    assert [mark.text for mark in state.marks] == ["898 events were missed"]


def test_the_policy_is_known_at_each_moment():
    before, after = Policy().model_dump(), Policy(chunk=64).model_dump()
    state = reduced([step(1), PolicyEvent(time=5.0, before=before, after=after, policy_version=1)])
    assert [state.policy_at(moment)["chunk"] for moment in (4, 6)] == [1024, 64]
    assert [mark.text for mark in state.marks] == ["chunk 1024 → 64"]


def test_what_is_held_is_bounded(monkeypatch):
    monkeypatch.setattr(tracking, "STALL_STEPS_KEPT", 100)
    events = []
    for n in range(3000):
        events += [request("arrival", f"r{n}", n), step(n, start=n, prompts={f"r{n}": 5})]
        events.append(request("end", f"r{n}", n + 0.5, outcome="stop"))
    state = reduced(events)
    assert (len(state.requests.live), len(state.requests.ended)) == (0, tracking.ENDED_KEPT)
    assert len(state.requests._stalls) == 100
    assert max(map(len, state.total._zooms)) <= COLUMNS_KEPT * 1.1


def test_steady_decodes_give_no_finding():
    bench = Watched()
    bench.start_decodes(8)
    bench.run_for(16)
    assert bench.found == {}


@pytest.mark.parametrize(
    ("prompt", "remedy"), [(8192, {"decode_priority": "paced"}), (1000, {"step_ms": 40})]
)
def test_long_prompts_starve_decodes(prompt, remedy):
    bench = Watched()
    bench.start_decodes(4)
    for _ in range(8 * 8192 // prompt):
        bench.run(until=bench.send(prompt))
        bench.run_for(prompt / 8192)
    assert bench.found == {"Decodes starved by prefill": remedy}


@pytest.mark.parametrize(
    ("keys", "behind", "found"),
    [({}, 100, True), ({}, 16_000, False), ({"short_first": 3}, 100, False)],
)
def test_short_prompts_wait_behind_a_long_one(keys, behind, found):
    bench = Watched(**keys)
    long = bench.send(20_000)
    bench.run(1)
    bench.send(behind)
    bench.run_for(4)
    assert bench.found == (
        {"Short prompts wait behind a long one": {"short_first": 3}} if found else {}
    )
    for finding in findings(bench.state, bench.state.now):
        cause = cause_of_finding(finding, bench.state, bench.state.now)
        assert cause == f"{long}, a prompt of 20,000 tokens, held shorter ones up"
    assert bench.state.requests.find(long).passed_steps == len(keys)


def test_full_slots_and_a_growing_queue():
    bench = Watched(max_num_seqs=2)
    for _ in range(16):
        bench.send(16, 4000)
        bench.run_for(1)
    assert list(bench.found) == ["Batch slots full", "Queue growing"]


def test_a_pool_held_by_reservations():
    bench = Watched({"kv_tokens": 8192})
    for _ in range(4):
        bench.send(16, 3900)
    bench.run_for(16)
    assert bench.found == {"KV pool full": {"admission": "estimate"}}


def test_a_thrashing_pool():
    bench = Watched({"kv_tokens": 1024}, admission="estimate")
    for _ in range(12):
        bench.send(40, 400)
    bench.run_for(14)
    assert bench.found["KV pool thrashing"] == {"admission": "reserve"}


def test_prompts_starved_by_pacing():
    bench = Watched(prefill_compute_share=0.05)
    bench.start_decodes(2)
    for _ in range(4):
        bench.send(16_000)
    bench.run_for(16)
    assert bench.found["Prompts starved by pacing"] == {"prefill_compute_share": None}


@pytest.mark.parametrize(("step_ms", "unmet"), [(20, True), (100, False)])
def test_a_step_time_that_cannot_be_met_names_one_that_can(step_ms, unmet):
    bench = Watched({"prefill_base_ms": 50}, step_ms=step_ms)
    bench.start_decodes(4)
    steps = bench.run(until=bench.send(4000))
    bench.run_for(1)
    can_be_had = {"step_ms": pytest.approx(steps[-2].duration_ms, abs=1)}
    assert bench.found.get("step_ms cannot be met") == (can_be_had if unmet else None)
    assert bench.found.get("Decodes starved by prefill") == ({} if unmet else None)


@pytest.mark.parametrize(
    ("field", "figure"),
    {
        "output_tokens": lambda frame: frame.rates[0],
        "cached_tokens": lambda frame: frame.cache_hit_rate,
        "running": lambda frame: frame.occupancy.running,
        "waiting": lambda frame: frame.lately.occupancy.waiting,
        "kv_used_blocks": lambda frame: frame.occupancy.kv_use,
    }.items(),
)
def test_a_field_that_the_server_lacks_gives_no_figure(field, figure):
    for missing in ([], [field]):
        state = State()
        state.apply(Begin(boot(kv_total_blocks=100, missing=missing), 0))
        state.apply(Page([step(1, prompts={"a": 9})]))
        assert (figure(Frame(state, View())) is None) == bool(missing)


def among_gaps_of_21_ms(ms, **fields):
    events = [step(seq, start=seq * 0.021, ms=21) for seq in range(600)]
    return [*events, step(600, start=12.6, ms=ms, **fields)]


ODD_STEPS = {
    "a short stall": (60, {"a": 300}, {}),
    "a long one": (115, {"a": 900}, {"Long stall": {"step_ms": 70}}),
    "a slow decode": (400, None, {"Long token gap": {}}),
}


@pytest.mark.parametrize(("ms", "prompts", "expected"), ODD_STEPS.values(), ids=ODD_STEPS)
def test_one_long_wait_is_a_finding(ms, prompts, expected):
    state = reduced(among_gaps_of_21_ms(ms, prompts=prompts))
    found = findings(state, state.now)
    assert {each.title: each.remedy for each in found} == expected
    assert all(each.evidence.startswith(f"{ms} ms among gaps of 21.") for each in found)


def test_a_slow_grammar_is_blamed_and_not_the_prompt_beside_it():
    masks = {"execute_ms": 25, "mask_ms": 175, "slowest_mask_id": "form"}
    state = reduced(among_gaps_of_21_ms(200, prompts={"a": 9}, **masks))
    (found,) = findings(state, state.now)
    assert found.evidence == "masks took 175 ms of a step, most for form"
    assert cause_of_finding(found, state, state.now).startswith("the grammar of form held 1 ")


def test_no_remedy_is_offered_for_a_stall_under_an_earlier_policy():
    before, after = Policy().model_dump(), Policy(chunk=64).model_dump()
    switch = PolicyEvent(time=13.0, before=before, after=after, policy_version=1)
    (found,) = findings(reduced([*among_gaps_of_21_ms(115, prompts={"a": 900}), switch]), 13.1)
    assert (found.remedy, found.evidence.endswith("before the switch")) == ({}, True)


def test_a_step_is_in_progress_until_its_event_comes():
    state, long = reduced([step(1)]), step(2, ms=20_000, prompts={"a": 1024})
    state.apply(Tick(13.01, unfinished=[StepInProgress.of(long)]))
    (found,) = findings(state, state.now)
    assert found.evidence == "13.0 s so far, with 1,024 prompt tokens + 1 decoding"
    state.apply(Page([long]))
    assert state.step_in_progress() is None


def test_an_engine_is_idle_once_its_last_request_has_ended():
    state = reduced([request("arrival", "a", 0), step(1), request("end", "a", 1, outcome="stop")])
    assert state.occupancy() == (0, 0, 0)


@pytest.mark.parametrize(("rate", "lacking"), [(0.0, False), (9.0, True)])
def test_only_a_server_that_worked_can_lack_a_latency(rate, lacking):
    state = reduced(
        [Sample(time=0, output_tokens_total=5), Sample(time=1, output_tokens_per_s=rate)]
    )
    assert state.lacks("itl_p50_ms") == lacking


def test_a_status_from_before_our_switch_does_not_bring_the_old_policy_back(start_engine):
    with EngineClient(start_engine()) as client:
        state, early = State(), client.status()
        state.apply(Begin(Boot.of(early, client.url), 0))
        state.switched(client.set_policy({"chunk": 64}))
        state.apply(early)
        assert (state.policy["chunk"], state.status.policy_version) == (64, 1)
        client.set_policy({"chunk": 32})
        state.apply(client.status())
        assert state.policy["chunk"] == 32
