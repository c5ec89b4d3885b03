"""Remedies, tried out on the costs that were measured on an H100."""

import re
from functools import cache

import pytest

from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import load_cost
from recipes.monitor.alerts import Alerter
from recipes.monitor.causes import remedy_of_breach
from recipes.monitor.findings import adviser_at, findings
from recipes.monitor.limits import watched_limits
from tests.engine_bridge.simulated import SimulatedEngine
from tests.storage.made import boot, step

STARVED = "Decodes starved by prefill"


@cache
def served(model, **policy):
    """The events of eight streams, beside a long prompt and two short ones every two seconds."""
    policy = {"chunk": 8192, "max_num_seqs": 64} | policy
    engine, events = SimulatedEngine(dict(load_cost(f"h100-{model}")), **policy), []
    take = engine.engine.take_events
    engine.engine.take_events = lambda: events.extend(take()) or []
    engine.start_decodes(8)
    for turn in range(18):
        engine.send([16_000, 100, 700][turn % 3])
        while engine.clock() < (turn + 1) * 2 / 3:
            engine.run(1)
    for seq, event in enumerate(events, 1):
        event.seq = seq
    return Policy(**policy).model_dump(), events


def watched(model, slo, **keys):
    policy, events = served(model, **keys)
    alerter = Alerter(watched_limits(slo))
    alerter.begin(boot(policy=policy))
    alerter.feed(events)
    return alerter


def breach(alerter, metric):
    return next(alert for alert in alerter.open if alert.metric == metric)


@pytest.mark.parametrize(
    ("model", "slo", "step_ms"),
    [
        ("dense", "ITL p99 under 100 ms", 80),
        ("dense", "ITL p99 under 50 ms", 40),
        ("dense", "ITL max under 60 ms and TTFT p99 under 3 s", 40),
        ("experts", "ITL p99 under 100 ms", 80),
        ("hybrid", "ITL max under 120 ms", 80),
    ],
)
def test_a_remedy_meets_the_limit_and_is_the_same_everywhere(model, slo, step_ms):
    before, limits, remedy = watched(model, slo), watched_limits(slo), {"step_ms": step_ms}
    state = before.state
    assert breach(before, limits[0].metric).remedy == remedy
    assert remedy_of_breach(limits[0], state, state.now, limits).change == remedy
    in_console = findings(state, state.now, None, limits)
    assert [found.remedy for found in in_console if found.time] == [remedy]
    after = watched(model, slo, **remedy).state
    window = after.window(after.now, 10)
    assert all(limit.standing(window).met for limit in limits)
    assert not [found for found in findings(after, after.now, None, limits) if found.time]


@pytest.mark.parametrize("model", ["hybrid", "experts"])
def test_a_limit_under_the_floor_gets_no_remedy_but_what_can_be_had(model):
    alert = breach(watched(model, "ITL p99 under 25 ms"), "itl_p99_ms")
    assert alert.remedy == {}
    assert "No policy keeps token gaps under 25.0 ms" in alert.cause
    can_be_had = int(re.search(r"step_ms=(\d+)", alert.cause)[1])
    for step_ms, most_ms in ((20, None), (can_be_had, 1.1 * can_be_had)):
        state = watched(model, None, step_ms=step_ms).state
        assert 25 < state.window(state.now, 8).itl.percentile(0.99) <= (most_ms or 1000)


def test_a_remedy_does_not_break_another_limit():
    slo = "ITL p99 under 25 ms and TTFT p99 under 650 ms"
    alerter = watched("dense", slo)
    state, limits = alerter.state, watched_limits(slo)
    change, note = remedy_of_breach(limits[0], state, state.now, limits)
    assert change == {}
    assert "No policy both ends these stalls and keeps TTFT p99 under 650 ms" in note
    tried = watched("dense", slo, step_ms=int(re.search(r"step_ms=(\d+)", note)[1]))
    assert breach(tried, "ttft_p99_ms")


def test_a_limit_on_ttft_that_one_prompt_outlasts_gets_no_remedy():
    state, limits = watched("dense", None).state, watched_limits("TTFT p99 under 200 ms")
    change, note = remedy_of_breach(limits[0], state, state.now, limits)
    assert change == {}
    assert note.startswith("No policy meets TTFT p99 under 200 ms: a prompt of 16,000 tokens")


def test_pacing_is_not_turned_off_against_a_limit():
    state = watched("dense", None, step_ms=40).state
    for slo, change in ((None, {"step_ms": None}), ("ITL p99 under 50 ms", {})):
        adviser = adviser_at(state, state.now, None, watched_limits(slo))
        assert adviser.checked({"step_ms": None}).change == change


@pytest.mark.parametrize("model", ["dense", "experts", "hybrid"])
def test_with_no_limit_a_remedy_shortens_stalls_at_a_fair_price(model):
    before = watched(model, None).state
    (found,) = (each for each in findings(before, before.now) if each.time)
    after = watched(model, None, **found.remedy).state
    old, new = (state.window(state.now, 8) for state in (before, after))
    assert new.itl.percentile(0.99) < 0.7 * old.itl.longest
    assert new.ttft.longest < 2.2 * old.ttft.longest


@pytest.mark.parametrize("step_ms", [40, 80])
def test_stalls_of_the_length_that_was_asked_for_are_no_finding(step_ms):
    assert STARVED in [alert.title for alert in watched("dense", None).open]
    state = watched("dense", None, step_ms=step_ms).state
    assert not [found for found in findings(state, state.now + 4) if found.time]


def test_a_pause_in_one_step_is_not_blamed_on_the_policy():
    alerter = Alerter(watched_limits("ITL max under 100 ms"))
    alerter.begin(boot(policy=Policy().model_dump()))
    events, start = [], 0.0
    for seq in range(1, 500):
        prompts = None if seq % 5 else {"a": 100 + seq % 50}
        ms = 900 if seq == 400 else 20 if prompts else 10
        events.append(step(seq, start=start, ms=ms, prompts=prompts))
        start += ms / 1000 + 1e-4
    alerter.feed(events)
    alert = breach(alerter, "itl_max_ms")
    assert alert.remedy == {}
    assert "No policy would have helped: such a step usually takes 20" in alert.cause


def test_a_tight_limit_on_tpot_does_not_take_the_remedy_from_one_on_gaps():
    alerter = watched("hybrid", "ITL max under 120 ms and TPOT p99 under 8 ms")
    assert breach(alerter, "itl_max_ms").remedy == {"step_ms": 80}
    state, limits = alerter.state, list(alerter.limits.attainments)
    assert remedy_of_breach(limits[1], state, state.now, limits).change == {}
