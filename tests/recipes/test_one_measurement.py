"""The same events give the same figures in every mode, and no mode hides a lost request."""

import math
import random
from collections import defaultdict
from contextlib import suppress

import numpy as np
import pytest
from msgspec.structs import replace

from engine_bridge.client.foreign import Sampler
from engine_bridge.client.foreign_metrics import parse_scrape
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import PolicyEvent, RequestEvent, StepEvent
from engine_bridge.telemetry.limits import Limit
from engine_bridge.telemetry.metrics import METRICS, metrics_of
from engine_bridge.telemetry.window import Coverage, Window
from recipes.judge import client
from recipes.judge.goals import parse_limits
from recipes.judge.slices import Slice, Slicer
from recipes.kinds.compare import Compared
from recipes.load.workloads.calls import Call
from recipes.load.workloads.prompts import RequestSpec
from recipes.monitor.alerts import Alerter
from recipes.monitor.limits import check_watchable
from recipes.monitor.state import State
from recipes.monitor.updates import Begin, Page
from recipes.reports.content.comparison import comparison_report
from recipes.stored import StoredRun
from storage.history import History
from tests.engine_bridge.simulated import SimulatedEngine
from tests.recipes.reports.screen import terminal
from tests.recipes.shortcuts import closed, recipe, simulate
from tests.storage.made import boot, record, request, step

ODD_QUANTILES = ("ttft_p75_ms", "itl_p99_9_ms", "queue_p95_ms")
CLIENT_ENDINGS = {"length": "completed", "cancelled": "timeout"}


@pytest.fixture
def history(tmp_path, monkeypatch):
    monkeypatch.setattr("storage.db.blocks.BLOCK_EVENTS", 256)
    with History(tmp_path / "history.db") as opened:
        yield opened


def served(seed, *, to_the_end):
    """Events of an engine too small for its load, and the time of each token that it gave."""
    draw, token_times = random.Random(seed), defaultdict(list)
    server = SimulatedEngine({"kv_tokens": 960}, max_num_seqs=6, admission="estimate", chunk=256)
    engine, forward = server.engine, server.executor.forward

    def failing(plan):
        if draw.random() < 0.002:
            raise RuntimeError("a lost step")
        forward(plan)

    server.executor.forward, names = failing, []
    for turn in range(3000):
        if turn < 600 and (engine.idle or draw.random() < 0.1):
            too_long = draw.random() < 0.05
            prompt = 5000 if too_long else draw.randrange(10, 200)
            with suppress(BadInput):
                names.append(server.send(prompt, draw.randrange(2, 200), user=draw.choice("ab")))
        if names and draw.random() < 0.02:
            engine.cancel(draw.choice(names))
        if engine.idle or (turn == 700 and not to_the_end):
            if turn >= 600:
                break
            continue
        for name in engine.step().request_ids:
            token_times[name].append(server.clock())
    events = engine.take_events()
    for seq, event in enumerate(events, 1):
        event.seq = seq
    return events, token_times


def ends_of(events):
    return events[0].time, events[-1].time


def as_switchback(events):
    slicer = Slicer()
    slicer.slices.append(whole := Slice("a", 0, -math.inf, -math.inf, math.inf))
    slicer.feed(events)
    whole.window.add_open(slicer.lives.live.values(), slicer.lives, events[-1].time)
    return whole.window


def as_console(events):
    state = State()
    state.apply(Begin(boot(), 0.0))
    state.apply(Page(events))
    return state.window(state.now, 300)


def as_client(events, token_times):
    calls = {}
    for event in (each for each in events if isinstance(each, RequestEvent)):
        if event.phase == "arrival" or event.request_id not in calls:
            spec = RequestSpec((), event.max_tokens, None)
            calls[event.request_id] = Call(len(calls), 0, spec, "load", event.time, event.time)
        if event.phase == "end":
            call = calls[event.request_id]
            call.chunk_times.extend(token_times[event.request_id])
            call.output_tokens = len(call.chunk_times)
            call.end(event.time, CLIENT_ENDINGS.get(event.outcome, event.outcome))
    return client.window_of(recipe(closed(1, 1, 1)).cells[0], list(calls.values()))


def assert_alike(found, expected, names, mode):
    for name in names:
        binned = METRICS[name].family is not None
        wanted = expected[name] and pytest.approx(expected[name], rel=0.021 if binned else 1e-6)
        assert found[name] == wanted, f"{name} in {mode}"


@pytest.mark.parametrize("seed", range(8))
def test_every_mode_gives_the_same_figures(history, monkeypatch, seed):
    servers = [served(2 * seed + n, to_the_end=seed % 2) for n in range(2)]
    origins = 1e9, 1e9 + 3  # so that they overlap
    run_id = history.runs.create("recording", "two servers")
    for n, (events, _) in enumerate(servers):
        source = boot(f"b{n}", url=f"http://127.0.0.1:{n + 1}", started_unix=origins[n])
        history.events.store(run_id, source, [replace(event) for event in events], after=0)
    events = [event for own, _ in servers for event in own]
    outcomes = {event.outcome for event in events if isinstance(event, RequestEvent)}
    assert {"length", "cancelled", "rejected"} <= outcomes
    assert any(event.retracted for event in events if isinstance(event, StepEvent))

    def of_both(mode):
        windows = [mode(own) for own, _ in servers]
        for window, (own, _), origin in zip(windows, servers, origins, strict=True):
            window.covered = (Coverage(*ends_of(own), origin=origin),)
        return metrics_of(Window.of(windows), ODD_QUANTILES)

    stored = metrics_of(StoredRun(history, run_id).windows.whole, ODD_QUANTILES)
    of_events = [
        name for name in stored if METRICS[name].source != "client" and name != "schedule_p99_ms"
    ]
    assert (stored["unfinished"] == 0) == bool(seed % 2)
    assert_alike(of_both(as_switchback), stored, of_events, "a switchback")
    assert_alike(of_both(as_console), stored, of_events, "the console")
    monkeypatch.setattr("storage.inspect.windows.COMPACT_FROM_S", 0)
    long_run = StoredRun(history, run_id).windows
    assert_alike(metrics_of(long_run.whole, ODD_QUANTILES), stored, of_events, "a long run")
    of_users = [
        name for name in of_events if METRICS[name].family in ("ttft", "tpot", "itl", "e2e")
    ]
    in_parts = metrics_of(Window.of(long_run.cut(3)), ODD_QUANTILES)
    assert_alike(in_parts, stored, [*of_users, "requests_per_s", "output_tokens_per_s"], "parts")
    if seed % 2:  # a recipe waits for all of its requests
        of_client = metrics_of(Window.of(as_client(*each) for each in servers), ODD_QUANTILES)
        assert_alike(of_client, stored, [*of_users, "completed_share", "failed"], "a recipe")

    # And they are the right ones.
    spans = [
        (origin + own[0].time, origin + own[-1].time)
        for (own, _), origin in zip(servers, origins, strict=True)
    ]
    seconds = max(end for _, end in spans) - min(start for start, _ in spans)
    tokens = sum(len(times) for _, by_request in servers for times in by_request.values())
    completed = sum(isinstance(e, RequestEvent) and e.outcome == "length" for e in events)
    assert stored["output_tokens_per_s"] == pytest.approx(tokens / seconds, rel=0.01)
    assert stored["requests_per_s"] == pytest.approx(completed / seconds, rel=0.01)
    gaps = [gap for _, by in servers for times in by.values() for gap in np.diff(times) * 1000]
    assert stored["itl_p50_ms"] == pytest.approx(np.percentile(gaps, 50), rel=0.011)


WAITS = {
    "a cut-off wait that is shorter lowers nothing": ([100, 200, 300], [1, 2, 3], 200),
    "longer ones count": ([100, 200, 300], [900, 900], 300),
    "brief ones alone measure nothing": ([], [5, 5], None),
    "long ones alone are the figure": ([], [5, 4000], 4000),
}


@pytest.mark.parametrize(("finished", "cut_short", "median"), WAITS.values(), ids=WAITS)
def test_an_unfinished_wait_is_a_lower_bound(finished, cut_short, median):
    waits = Window().latencies["ttft"]
    waits.extend(np.array(finished))
    waits.of_unfinished().extend(np.array(cut_short))
    assert waits.percentile(0.5) == median


def traffic(start, ttft_s, outcome_of):
    """480 requests in two minutes."""
    for n in range(480):
        at, name, outcome = start + n / 4, f"r{start}-{n}", outcome_of(n)
        yield request("arrival", name, at)
        yield step(4 * start + n + 1, start=at, running=1)
        if outcome == "stop":
            yield request("first_token", name, at + ttft_s * (1 + n % 7 / 50))
        yield request(
            "end", name, at + 0.24, outcome=outcome, output_tokens=8 * (outcome == "stop")
        )


@pytest.mark.parametrize("lost", ["failed", "rejected", "cancelled"])
@pytest.mark.parametrize("form", ["two runs", "a switch"])
def test_no_advice_passes_over_requests_that_did_not_complete(history, lost, form):
    before = list(traffic(0, 0.2, lambda _: "stop"))
    after = list(traffic(120, 0.011, lambda n: lost if n % 4 else "stop"))
    if form == "two runs":
        compared = Compared(*(StoredRun(history, record(history, e)[0]) for e in (before, after)))
    else:
        switch = PolicyEvent(time=119.995, before={}, after={"chunk": 1}, policy_version=1)
        compared = Compared.at_switch(
            StoredRun(history, record(history, [*before, switch, *after])[0]), "1"
        )
    [advice] = compared.result.advice.values()
    assert advice.action == "keep"
    assert "completes fewer of its requests, 25.0% against 100.0%" in advice.text
    assert f"360 {lost}" in " ".join(terminal(comparison_report(compared)).split())
    assert compared.result.trials[1].metrics["requests_per_s"] == pytest.approx(1, rel=0.01)


def alerted(slo, events, source=None, until=None):
    alerter = Alerter(parse_limits(slo))
    alerter.begin(source or boot())
    for seq, event in enumerate(events, 1):
        event.seq = seq
    alerter.feed(events)
    alerter.advance(until or events[-1].time)
    [attainment] = alerter.limits.attainments.values()
    return [alert for alert in alerter.open if alert.kind == "limit"], attainment


def test_a_lost_request_misses_a_limit_on_its_wait():
    events = list(traffic(0, 0.011, lambda n: "failed" if n % 4 else "stop"))
    [alert], attainment = alerted("TTFT p95 under 1 s", events)
    assert "failed or were refused" in alert.evidence
    assert attainment.samples_within / attainment.samples == pytest.approx(0.25, abs=0.01)
    assert Limit("ttft_p50_ms", 9).is_met({"ttft_p50_ms": 1, "requests": 10, "failed": 4})


def vllm_samples(seconds, hangs_at=math.inf):
    """Eight requests run. Each second ten start, one of them after over 2.5 s."""
    sampler = Sampler()
    for second in range(seconds):
        n = min(second, hangs_at) + 1
        lines = ["vllm:num_requests_running 8", f"vllm:generation_tokens_total {100 * n}"]
        for name in (
            "time_to_first_token",
            "inter_token_latency",
            "e2e_request_latency",
            "request_time_per_output_token",
        ):
            counts = {"0.1": 9 * n, "2.5": 9 * n, "5.0": 10 * n, "+Inf": 10 * n}
            lines += [f'vllm:{name}_seconds_bucket{{le="{le}"}} {v}' for le, v in counts.items()]
        yield sampler.sample(scrape := parse_scrape("\n".join(lines)), second), scrape


def scraped(seconds, **how):
    samples, scrapes = zip(*vllm_samples(seconds, **how), strict=True)
    return list(samples), boot(engine="vllm", scraped=scrapes[0].figures)


@pytest.mark.parametrize("latency", ["TTFT", "TPOT", "ITL", "E2E"])
def test_another_servers_histograms_give_any_percentile(latency):
    [alert], _ = alerted(f"{latency} p95 under 2 s", *scraped(20))
    assert alert.worst == pytest.approx(3750)  # as Prometheus interpolates
    assert alerted(f"{latency} p80 under 2 s", *scraped(20))[0] == []


@pytest.mark.parametrize("slo", ["TTFT p50", "TPOT p90", "ITL p99", "E2E p95"])
@pytest.mark.parametrize("server", ["scraped", "with events"])
def test_work_with_no_progress_breaks_every_latency_limit(slo, server):
    if server == "scraped":
        events, source = scraped(55, hangs_at=20)
    else:
        source, events = boot(), list(traffic(0, 0.011, lambda _: "stop"))[:83]
    [alert], attainment = alerted(f"{slo} under 10 min", events, source, until=54)
    assert "no progress" in alert.evidence
    assert attainment.met is False and attainment.seconds_met < 0.6 * attainment.seconds


UNWATCHABLE = {
    "a maximum": ("ITL max under 1 s", "only buckets"),
    "a histogram that it lacks": ("queue time p99 under 1 s", "does not have that"),
    "steps": ("longest stall under 1 s", "does not have that"),
}


@pytest.mark.parametrize(("slo", "cause"), UNWATCHABLE.values(), ids=UNWATCHABLE)
def test_a_limit_that_a_server_gives_nothing_for_is_refused(slo, cause):
    with pytest.raises(BadInput, match=cause):
        check_watchable(parse_limits(slo), scraped(2)[1])
    check_watchable(parse_limits(slo), boot())


def test_a_recipe_is_judged_on_any_quantile_that_it_names():
    criteria = [{"metric": name, "max": 1e6} for name in ODD_QUANTILES]
    result = simulate(closed(300, 20, 40, concurrency=40), criteria=criteria)
    metrics = result.trials[0].metrics
    assert [check.verdict for check in result.checks] == ["pass"] * 3
    assert metrics["ttft_p50_ms"] <= metrics["ttft_p75_ms"] <= metrics["ttft_p90_ms"]
    assert 0 < metrics["queue_p95_ms"] < metrics["ttft_p95_ms"]
