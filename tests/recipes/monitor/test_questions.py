"""Clients, one request's story and before against after, on a simulated engine's recording."""

import math
import random

import pytest

from engine_bridge.core.engine import Engine
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import PolicyEvent, StepEvent
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import load_cost
from engine_bridge.simulator.executor import SimulatedExecutor
from engine_bridge.step.request import NewRequest
from engine_bridge.support.clocks import VirtualClock
from engine_bridge.telemetry.metrics import LOAD, metrics_of
from recipes.kinds.compare import Compared
from recipes.reports.content.comparison import comparison_report
from recipes.reports.content.runs import run_report
from recipes.reports.render.markdown import render_markdown
from recipes.reports.render.page import render_html
from recipes.stored import StoredRun
from storage.history import History
from storage.inspect.story import request_story
from tests.recipes.reports.screen import terminal
from tests.storage.made import boot, record, request, rows, step
from tests.time_zone import in_utc


def served(seconds, switch_to, long_prompt=6000, longest_reply=120, seed=0, **options):
    """Two chats a second, and a long prompt every 3 s. The policy changes halfway."""
    clock, draw = VirtualClock(), random.Random(seed)
    policy = Policy(max_num_seqs=6, admission="estimate")
    cost = load_cost("rtx5090-qwen35")
    engine = Engine(SimulatedExecutor(cost, EngineOptions(**options), policy, clock), policy, clock)
    ready = clock()  # after the start-up profile
    for n in range(2 * seconds):
        due = ready + n / 2 + draw.random() / 2
        while clock() < due and not engine.idle:
            engine.step()
        clock.wait_until(due)
        if n == seconds:
            engine.switch(policy.merged(switch_to), 1, live=True)
            before, after = (each.model_dump(mode="json") for each in (policy, engine.policy))
            switch = PolicyEvent(time=clock(), before=before, after=after, policy_version=1)
            events = [*engine.take_events(), switch]
        user, prompt = ("rag", long_prompt) if n % 6 == 0 else (draw.choice(["ann", None]), 50)
        names = {"client_id": f"call-{n}", "user": user, "arrived_at": due}
        engine.add(NewRequest(f"id-{n}", [n] * prompt, draw.randrange(40, longest_reply), **names))
    while not engine.idle:
        engine.step()
    return events + engine.take_events(), policy


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Run 1 has stored blocks and a switch. Run 2 has a pool so small that it preempts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("storage.db.blocks.BLOCK_EVENTS", 512)
        with History(tmp_path_factory.mktemp("questions") / "history.db") as history:
            for n, (events, policy) in enumerate(
                [served(120, {"chunk": 256}), served(30, {"chunk": 512}, 500, 600, kv_tokens=1200)]
            ):
                record(history, events, source=boot(f"b{n}", policy=policy.model_dump(mode="json")))
            yield history


@pytest.fixture
def compact(monkeypatch):
    monkeypatch.setattr("storage.inspect.windows.COMPACT_FROM_S", 0)


def one(history, sql):
    return pytest.approx(rows(history, sql)[0], rel=1e-5)


@pytest.mark.parametrize("run", [1, 2])
def test_clients_agree_with_the_views_and_all_stall_time_has_both_ends(history, compact, run):
    found = StoredRun(history, run).clients()
    assert {client.user for client in found} == {"rag", "ann", None}
    assert run == 2 or found[0].user == "rag"
    for c in found:
        assert (c.requests, c.prompt_tokens, c.output_tokens, c.ttft_p99_ms, c.tpot_p50_ms) == one(
            history,
            "SELECT count(*), sum(prompt_tokens), sum(output_tokens), percentile(ttft_ms, 99),"
            f" percentile(tpot_ms, 50) FROM requests WHERE run_id = {run}"
            f" AND coalesce(user, '') = '{c.user or ''}'",
        )
    stalled = f"SELECT sum(duration_ms * decode_reqs) FROM steps WHERE run_id = {run}"
    for side in ("stall_caused_ms", "stall_suffered_ms"):
        total = sum(getattr(client, side) for client in found)
        assert (total,) == one(history, f"{stalled} AND step_class = 'stall'")


@pytest.mark.parametrize("text", ["1", "1@13.7..95.2", "2@4..27"])
def test_stored_digests_give_what_the_events_do(history, monkeypatch, text):
    exact = StoredRun(history, text).windows.whole
    monkeypatch.setattr("storage.inspect.windows.COMPACT_FROM_S", 0)
    run = StoredRun(history, text)
    for figures in (
        lambda window: metrics_of(window, ["queue_p99_ms"]),
        lambda window: {name: metric.of(window) for name, metric in LOAD.items()} | window.peaks,
    ):
        assert figures(run.windows.whole) == pytest.approx(figures(exact))
    parts = run.windows.cut(5)
    assert sum(part.totals.get("arrivals", 0) for part in parts) == len(run.traffic())
    assert sum(part.seconds for part in parts) == pytest.approx(exact.seconds)
    assert rows(history, "SELECT count(digest) > 3 FROM step_blocks") == [(1,)]


def test_itl_counts_each_decodes_gap(history):
    steps = rows(history, "SELECT gap_ms, decode_reqs FROM steps WHERE run_id = 1 AND gap_ms")
    gaps = sorted(gap for gap, decodes in steps for _ in range(decodes))
    found = StoredRun(history, 1).result().trials[0].metrics
    assert found["itl_p99_ms"] == pytest.approx(gaps[int(0.99 * len(gaps))], rel=0.015)
    assert found["itl_max_ms"] == gaps[-1]


def test_a_smaller_chunk_shows_as_a_better_itl_tail_under_the_same_load(history):
    compared = Compared.at_switch(StoredRun(history, 1), "last")
    found = {each.metric: each for each in compared.result.comparisons}
    assert found["itl_p99_ms"].outcome == "better"
    assert found["itl_p99_ms"].low < found["itl_p99_ms"].change < found["itl_p99_ms"].high < 0
    assert {"ttft_p50_ms", "tpot_p99_ms", "e2e_p90_ms"} <= found.keys()
    assert found["itl_max_ms"].outcome == "better" and not compared.result.notes
    assert found["ttft_max_ms"].low is None
    assert "with the new policy, ITL p99 fell" in terminal(comparison_report(compared))
    with pytest.raises(BadInput, match="no switch '2'; give 1, or `last`"):
        Compared.at_switch(StoredRun(history, 1), "2")


def test_requests_open_or_held_at_a_switch_are_on_neither_side_and_load_is_compared(tmp_path):
    def life(name, arrived, ended):
        yield request("arrival", name, arrived)
        yield request("first_token", name, ended)
        yield request("end", name, ended, outcome="stop")

    events = []
    for n in range(20):
        events += [step(n, start=n, running=1), *life(f"a{n}", n + 0.1, n + 0.2)]
        events += life(f"b{n}", n + 0.3, n + 0.4) if n >= 10 else []
        if n == 9:
            arrival, *rest = life("open", 9.3, 9.9)
            switch = PolicyEvent(time=9.8, before={}, after={"chunk": 1}, policy_version=1)
            events += [arrival, switch, *rest, *life("held", 9.4, 9.95)]
    with History(tmp_path / "history.db") as history:
        record(history, events)
        result = Compared.at_switch(StoredRun(history, 1), "1").result
    assert [round(trial.metrics["ttft_max_ms"]) for trial in result.trials] == [100, 100]
    assert result.notes == [
        "Warning: the load differed: arrivals a second 1.12 → 2.08 (+85.4%). That alone can move "
        "latency"
    ]
    assert result.advice["after"].text.startswith("Rerun under like loads")


def switched(history, *timed_ranges):
    """Each stretch is its seconds, its chunk, and what gives the ms of a step from its number."""
    events, now, chunk, number = [], 0.0, None, 0
    for seconds, next_chunk, step_ms in timed_ranges:
        if chunk:
            change = {"before": {"chunk": chunk}, "after": {"chunk": next_chunk}}
            events.append(PolicyEvent(time=now + 1e-6, policy_version=number, **change))
        chunk, end = next_chunk, now + seconds
        while now < end:
            events.append(step(number, start=now, ms=step_ms(number), running=1))
            now, number = now + step_ms(number) / 1000, number + 1
    record(history, events)
    return Compared.at_switch(StoredRun(history, 1), "last")


def test_the_side_before_reaches_back_past_a_switchback(tmp_path):
    usual, other = (lambda _: 100), (lambda _: 500)
    turns = [(10, 64, other), (10, 1024, usual)] * 2
    with History(tmp_path / "history.db") as history:
        earlier = [(70, 1024, usual), (70, 512, other), (70, 1024, usual)]
        compared = switched(history, *earlier, *turns, (40, 64, other))
        seconds = [each.seconds for each in compared.before.timed_ranges]
        assert seconds == pytest.approx([70, 70, 10, 10], abs=1)
        assert compared.traffic.before.whole.percentile("itl", 0.99) == pytest.approx(100, rel=0.01)
        assert "in 4 periods" in terminal(comparison_report(compared))


def test_shorter_stalls_that_raise_the_p99_are_a_trade_off_despite_one_pause(tmp_path):
    def whole(number):
        return 3000 if number == 500 else 900 if number % 150 == 0 else 40

    def in_pieces(number):
        return 250 if number % 150 < 4 else 40

    with History(tmp_path / "history.db") as history:
        advice = switched(history, (200, 1024, whole), (100, 256, in_pieces)).result.advice["after"]
    assert advice.action == "trade_off"
    assert advice.text.startswith("A trade-off: with the new policy, ITL max fell 7")


def test_a_longer_side_is_not_called_worse_for_its_longer_maximum(tmp_path):
    def scattered(number):
        return 200 * random.Random(number).lognormvariate(0, 0.5)

    with History(tmp_path / "history.db") as history:
        compared = switched(history, (60, 1024, scattered), (2400, 512, scattered))
        longest = [trial.metrics["itl_max_ms"] for trial in compared.result.trials]
        found = next(each for each in compared.result.comparisons if each.metric == "itl_max_ms")
    assert longest[1] > 1.3 * longest[0]
    assert found.outcome == "inconclusive"


def test_every_form_of_a_report_plots_against_the_time_of_day(history):
    with in_utc():
        report = run_report(StoredRun(history, 1))
    for text in (terminal(report), render_markdown(report), render_html(report)):
        assert all(words in text for words in ("Time to first token", "Load", "01:47:30"))
        assert "upright lines are policy switches" in text and "switch 1" in text


@pytest.mark.parametrize("run", [1, 2])
def test_a_requests_whole_time_is_accounted_for(history, run):
    worst = "SELECT name, request_id, queue_ms, e2e_ms FROM requests WHERE run_id = {} ORDER BY {}"
    name, request_id, *times = rows(history, worst.format(run, "retractions DESC, queue_ms DESC"))[
        0
    ]
    story = request_story(history, name, run)
    assert story == request_story(history, request_id, run)
    assert [story.queue_ms, story.e2e_ms] == pytest.approx(times)
    work = [each for wait in story.phases for each in wait.spent_on]
    assert math.fsum(each.ms for each in work) == pytest.approx(story.e2e_ms, abs=0.05)
    assert all(each.name.startswith("call-") for each in work if each.tokens)
    assert any(wait.phase == "retracted" for wait in story.phases) == (run == 2)


def test_a_request_tells_what_it_waited_behind(tmp_path):
    events = [
        request("arrival", "big", 0, client_id="report", user="rag"),
        request("admission", "big", 0, client_id="report", user="rag"),
        step(0, start=0, ms=100, decodes=0, prompts={"big": 1024}),
        request("arrival", "x", 0.06, client_id="mine", step=1),
        step(1, start=0.1, ms=100, decodes=0, prompts={"big": 1024}),
        step(2, start=0.2, ms=270, reason="no_memory"),
        request("arrival", "late", 0.4, priority=-1),
        step(2, start=0.47, ms=30, prompts={"late": 20}, passed_id="x"),
        request("admission", "x", 0.5, client_id="mine"),
        step(3, start=0.5, ms=20, prompts={"x": 20}),
    ]
    with History(tmp_path / "history.db") as history:
        record(history, events)
        record(history, [event for event in events if isinstance(event, StepEvent)])
        story = request_story(history, "mine")
    queued, prefill = story.phases
    assert [(each.user, each.running) for each in story.ahead] == [("rag", 1)]
    assert [(w.name, round(w.ms)) for w in queued.spent_on] == [
        (None, 270),
        ("report", 140),
        ("late", 30),
    ]
    assert {hold.reason: round(hold.ms) for hold in queued.held_by} == {
        "no_memory": 270,
        "passed": 30,
        "prompts_ahead": 100,
        "step_under_way": 40,
    }
    assert [w.kind for w in prefill.spent_on] == ["own_prompt"]
    assert (story.run_id, story.outcome, story.e2e_ms) == (1, None, None)
