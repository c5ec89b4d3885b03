import json
import shlex

import pytest

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.samples import Sample
from recipes.monitor.alert_command import AlertCommand
from recipes.monitor.alerts import Alerter
from recipes.monitor.limits import watched_limits
from recipes.monitor.past import past_alerts
from recipes.stored import StoredRun
from storage.history import History
from tests.storage.made import boot, record, request, rows, step, wait_for

LIMITS = watched_limits("ITL max under 300 ms and TTFT p99 under 2 s")
BREACH = "ITL max over 300 ms"


def traffic(seconds, stalls_at):
    """Five steps a second, but for a 400 ms stall step at each of those seconds."""
    events = [request("arrival", "big", 0, client_id="report", user="rag", prompt_tokens=9000)]
    events.append(request("first_token", "big", 0))
    events.append(request("end", "big", 0, outcome="stop"))
    for tick in range(5 * seconds):
        if tick / 5 in stalls_at:
            events.append(step(len(events), start=tick / 5, ms=400, prompts={"big": 1024}))
        elif (tick - 1) / 5 not in stalls_at:
            events.append(step(len(events), start=tick / 5, ms=200))
    for seq, event in enumerate(events, 1):
        event.seq = seq
    return events


def watch(events, page=7, limits=LIMITS, source=None):
    alerter = Alerter(limits)
    alerter.begin(source or boot())
    for start in range(0, len(events), page):
        alerter.feed(events[start : start + page])
    return alerter


def times(alerts):
    return [(each.started_at, each.ended_at) for each in alerts if each.title == BREACH]


def test_a_breach_has_one_start_and_one_end_and_names_its_cause():
    alerter = watch(traffic(70, [10]))
    assert times(alerter.changes) == [(11, None), (11, 41)]
    end = alerter.changes[-1]
    assert (end.worst, end.threshold, end.ended_by) == (pytest.approx(400), 300, "recovery")
    assert end.cause.startswith("1,024 tokens of report (rag), a prompt of 9,000, held 1 decode up")
    itl, ttft = alerter.limits.attainments.values()
    assert (itl.seconds - itl.seconds_met, itl.samples - itl.samples_within, itl.met) == (
        30,
        1,
        True,
    )
    assert (ttft.seconds_met, ttft.samples, ttft.met) == (30, 1, None)
    assert watch(traffic(70, [10]), page=1000).changes == alerter.changes


def test_a_breach_offers_the_remedy_of_its_stall_and_a_hang_offers_none():
    source = boot(policy=Policy().model_dump())
    stalled = watch(traffic(20, [10]), source=source)
    assert [alert.remedy for alert in stalled.open if alert.title == BREACH] == [{"step_ms": 246}]
    hung = watch([request("arrival", "a", 0, seq=1)], source=source)
    hung.advance(5)
    assert [(alert.title, alert.remedy) for alert in hung.open] == [("TTFT p99 over 2.00 s", {})]


def test_a_problem_that_keeps_coming_back_does_not_flap():
    alerter = watch(traffic(330, range(10, 330, 60)))
    assert times(alerter.changes) == [(11, None), (11, 41), (71, None)]
    alerter.advance(500)
    assert times(alerter.changes)[3:] == [(71, 341)]


def test_an_engine_that_hangs_breaks_its_limits_though_no_wait_ends():
    waiting = [request("arrival", "a", 0, seq=1), request("arrival", "b", 0, seq=2)]
    alerter = watch([*waiting, request("first_token", "a", 0, seq=3), step(4)])
    alerter.advance(5)
    broken = {alert.title: alert.cause for alert in alerter.open if alert.kind == "limit"}
    assert broken.keys() == {BREACH, "TTFT p99 over 2.00 s"}
    assert all(cause.startswith("no step has ended for 4.96 s") for cause in broken.values())
    alerter.begin(boot("next"))
    assert not alerter.open and alerter.changes[-1].ended_by == "restart"


def test_another_server_is_judged_by_what_it_reports():
    samples = [Sample(seq=n + 1, time=n, running=3, ttft_p99_ms=1000.0 * n) for n in range(6)]
    alerter = watch(samples)
    assert [(a.title, a.worst) for a in alerter.open] == [("TTFT p99 over 2.00 s", 4000)]
    assert next(iter(alerter.limits.attainments.values())).words.endswith("nothing measured")


def test_two_recorders_keep_an_alert_once_and_a_replay_finds_the_same(tmp_path):
    events = traffic(100, [10, 30])
    with History(tmp_path / "history.db") as history:
        assert not history.store_alert(watch(events).changes[0])
        record(history, events, source=boot())
        for seen in (events[100:], events[:80], events):  # one came late, and one left early
            (alerter := watch(seen)).close("stop")
            assert all(map(history.store_alert, alerter.changes))
        sql = "SELECT title, started, ended, ended_by, round(worst) FROM alerts"
        assert rows(history, sql) == [
            (BREACH, "2001-09-09T01:46:51.000Z", "2001-09-09T01:47:41.000Z", "recovery", 400)
        ]
        for text, expected in {"1": [(11, 61)], "1@20..": [(21, 61)], "1@70..": []}.items():
            run = StoredRun(history, text)
            assert times(past_alerts(run, LIMITS).alerts) == expected
            assert len(run.alerts()) == len(expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("lowest ITL p99", "give only limits"),
        ("TTFT under 2 s", "a percentile such as p95"),
        ("goodput over 2 qps", "cannot watch goodput"),
    ],
)
def test_limits_that_cannot_be_watched_are_refused(text, cause):
    with pytest.raises(BadInput, match=cause):
        watched_limits(text)


def test_a_command_gets_alerts_in_order_and_only_as_input(tmp_path):
    messages = [json.dumps({"n": n, "user": "$(exit 1)'\"; exit 2"}) for n in range(3)]
    command = AlertCommand(f"cat >> {shlex.quote(str(tmp_path / 'got'))}", pytest.fail)
    for message in messages:
        command.send(message.encode())
    wait_for(lambda: (tmp_path / "got").exists() and "2, " in (tmp_path / "got").read_text())
    command.close()
    assert (tmp_path / "got").read_text().splitlines() == messages


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("echo no pager >&2; exit 3", "ended with code 3: no pager"),
        ("./no-such-pager", "code 127"),
        ("sleep 600", "was killed"),
    ],
)
def test_a_bad_command_is_reported_and_the_next_alert_still_goes(monkeypatch, line, complaint):
    monkeypatch.setattr("recipes.monitor.alert_command.RETRY_AFTER_S", (0, 0))
    if "sleep" in line:
        monkeypatch.setattr("recipes.monitor.alert_command.TIME_LIMIT_S", 0.05)
    command = AlertCommand(line, (complaints := []).append)
    command.send(b"{}")
    command.send(b"{}")
    wait_for(lambda: len(complaints) == 2)
    command.close()
    assert all(complaint in each for each in complaints)


def test_a_command_that_fails_at_first_loses_no_alert(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("recipes.monitor.alert_command.RETRY_AFTER_S", (0, 0))
    command = AlertCommand("echo >> tries; test $(wc -l < tries) -gt 2 && cat >> got", pytest.fail)
    command.send(b"start")
    command.send(b"end")
    command.close()
    assert (tmp_path / "got").read_text() == "start\nend\n"
