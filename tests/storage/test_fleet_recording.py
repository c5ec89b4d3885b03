import os
import signal
import socket
import time

import httpx
import msgspec
import pytest
from prometheus_client import CollectorRegistry, Counter, generate_latest

from engine_bridge.client.engine import EngineClient
from engine_bridge.client.fleet import Fleet, Server, UrlFleet
from engine_bridge.client.keys import Keys
from engine_bridge.protocol.boot import host_and_port
from engine_bridge.protocol.errors import BadInput, Unavailable
from recipes.monitor.limits import WatchOptions
from recipes.monitor.watcher import Watcher
from storage.capture.prune import drop_old_recordings
from storage.capture.recorder import Recorder
from storage.capture.recording import Recording
from storage.db.records import ServerState
from storage.history import History
from tests.engine_bridge.calls import free_port
from tests.engine_bridge.client.balancer import balancer
from tests.engine_bridge.client.metrics_server import metrics_server
from tests.storage.made import boot, rows, step, wait_for

DAY_S = 86_400
TOKENS = "SELECT server, sum(output_tokens) FROM steps GROUP BY 1"


class ListedFleet(Fleet):
    description = "pods of a test"

    def __init__(self, *servers):
        self.listed = list(servers)

    def servers(self):
        if self.listed is None:
            raise Unavailable("the API server is away")
        return self.listed


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("storage.capture.feeds.LIST_EVERY_S", 0.05)
    monkeypatch.setattr("storage.capture.feeds._STOP_PATIENCE_S", 2.0)
    monkeypatch.setattr("recipes.monitor.watcher.ROUND_S", 0.05)


@pytest.fixture(scope="module")
def urls(start_module_engine, fast_cost):
    """Two engines, which have made 5 and 7 tokens."""
    found = [start_module_engine(simulate=fast_cost) for _ in range(2)]
    for url, tokens in zip(found, (5, 7), strict=True):
        complete(url, tokens)
    return found


def complete(url, tokens):
    body = {"prompt": [1, 2, 3], "max_tokens": tokens}
    httpx.post(f"{url}/v1/completions", json=body, timeout=120).raise_for_status()


def conditions(recorder):
    return {name: server.condition for name, server in recorder.state.servers.items()}


def test_dead_hung_and_strange_servers_hold_up_none_of_the_rest(history, urls):
    newer = {"/status": '{"boot_id": "x", "version": "99.0", "policy": {}}'}
    with (
        socket.create_server(("127.0.0.1", 0)) as hung,
        socket.socket() as dead,
        metrics_server(newer) as of_newer,
        metrics_server({"/metrics": "vllm:num_requests_running 3"}) as plain,
    ):
        dead.bind(("127.0.0.1", 0))
        silent = [f"127.0.0.1:{each.getsockname()[1]}" for each in (hung, dead)]
        with Recorder(history, UrlFleet([*urls, plain, of_newer, *silent])) as recorder:
            wanted = dict(zip(map(host_and_port, urls), (5, 7), strict=True))
            wait_for(lambda: dict(rows(history, TOKENS)) == wanted)
            wait_for(lambda: rows(history, "SELECT 1 FROM samples"))
            assert recorder.state.problem is None
    assert rows(history, "SELECT name, state, url FROM runs") == [("fleet", "finished", None)]
    assert rows(history, "SELECT DISTINCT server FROM samples") == [(host_and_port(plain),)]
    assert dict(rows(history, "SELECT server, output_tokens FROM requests")) == wanted
    problems = dict(rows(history, "SELECT server, problem FROM servers WHERE boots = 0"))
    assert len(problems) == 3 and "99.0" in problems[host_and_port(of_newer)]
    assert "in time" in problems[silent[0]] and "no engine answers" in problems[silent[1]]

    (span,) = history.events.ranges(1, host_and_port(urls[1]))
    assert sum(each.output_tokens for each in history.events.steps([span])) == 7
    with pytest.raises(BadInput, match="nowhere"):
        history.events.ranges(1, "nowhere")


def test_each_event_is_stored_once_with_two_recorders_and_two_names(history, urls):
    with metrics_server({"/metrics": "vllm:num_requests_running 3"}) as plain:
        fleet = UrlFleet([*urls, plain, urls[0].replace("127.0.0.1", "localhost")])
        with History(history.path) as own, Recorder(history, fleet), Recorder(own, fleet) as other:
            wait_for(lambda: rows(history, "SELECT 1 FROM samples WHERE seq > 1"))
            wait_for(lambda: "duplicate" in conditions(other).values())
    with Recorder(history, fleet):  # one that starts again goes on with the run
        pass
    assert rows(history, "SELECT run_id, sum(output_tokens) FROM steps GROUP BY 1") == [(1, 12)]
    assert rows(history, "SELECT count(DISTINCT boot_id) FROM samples") == [(1,)]


def test_a_plain_server_with_two_names_counts_once(history):
    def page():
        registry = CollectorRegistry()
        Counter("vllm:prompt_tokens", "", registry=registry)
        return {"/metrics": generate_latest(registry).decode()}

    with metrics_server(page()) as one, metrics_server(page()) as other:
        fleet = UrlFleet([one, one.replace("127.0.0.1", "localhost"), other])
        with Recorder(history, fleet) as recorder:
            expected = ["duplicate", "recording", "recording"]
            wait_for(lambda: sorted(conditions(recorder).values()) == expected)
    assert rows(history, "SELECT count(DISTINCT boot_id) FROM samples") == [(2,)]


def test_a_balancer_is_refused_and_the_rest_are_recorded(history, urls):
    with balancer(urls) as url:
        with Recorder(history, UrlFleet([url])) as recorder:
            assert "--pods SELECTOR" in str(wait_for(lambda: recorder.feeds.refusal))
        with Recorder(history, UrlFleet([url, urls[0]])) as recorder:
            wait_for(lambda: recorder.feeds.all_tried)
            assert recorder.feeds.refusal is None
    assert rows(history, TOKENS) == [(host_and_port(urls[0]), 5)]
    assert "load balancer" in rows(history, "SELECT problem FROM servers WHERE NOT boots")[0][0]


def test_servers_whose_clocks_are_minutes_off_are_dated_by_ours(history, urls, monkeypatch):
    true_status, skews = EngineClient.status, dict(zip(urls, (600, -420), strict=True))
    origins = {
        host_and_port(url): httpx.get(f"{url}/status").json()["started_unix"] for url in urls
    }

    def skewed(client, **how):
        status = true_status(client, **how)
        return msgspec.structs.replace(status, started_unix=status.started_unix + skews[client.url])

    monkeypatch.setattr(EngineClient, "status", skewed)
    with Recorder(history, UrlFleet(urls)):
        pass
    dated = dict(rows(history, "SELECT server, unix_time - time FROM steps"))
    assert dated == pytest.approx(origins, abs=2, rel=0)
    assert history.database.rows("SELECT * FROM clock_jumps") == []


def test_a_server_that_dies_is_an_alert_and_one_that_is_scaled_down_is_not(
    history, urls, launch_engine, fast_cost, monkeypatch
):
    monkeypatch.setattr("recipes.monitor.server_watch.SILENCE_S", 2.0)
    dying, leaving = (launch_engine(simulate=fast_cost) for _ in range(2))
    fleet, told = ListedFleet(Server(urls[0], "steady"), Server(dying.url, "dying")), []
    options = WatchOptions("E2E max under 1 h")
    with Watcher(history, fleet, Keys(), options, lambda text, _: told.append(text)) as watcher:
        recorder, both = watcher.recorder, fleet.listed
        fleet.listed = None
        wait_for(lambda: "API server is away" in (recorder.state.problem or ""))
        fleet.listed = [*both, Server(leaving.url, "leaving")]
        wait_for(lambda: conditions(recorder).get("leaving") == "recording")
        fleet.listed = both
        wait_for(lambda: recorder.feeds.by_name["leaving"].unlisted_at)
        complete(leaving.url, 9)  # it drains
        wait_for(lambda: ("leaving", 9) in rows(history, TOKENS))
        wait_for(lambda: watcher.attainment_by_server["leaving"][0].samples)
        leaving.stop()
        os.killpg(dying.pid, signal.SIGKILL)
        wait_for(lambda: any("does not answer on dying" in text for text in told))
        assert list(watcher.attainment_by_server) == ["dying", "steady"]
        assert watcher.attainment[0].samples == 2
        # The pod keeps its name, at a new address.
        fleet.listed = [both[0], Server(urls[1], "dying")]
        wait_for(lambda: ("dying", 7) in rows(history, TOKENS))
    assert rows(history, "SELECT server, state, boots FROM servers ORDER BY 1") == [
        ("dying", "recording", 2),
        ("leaving", "left", 1),
        ("steady", "recording", 1),
    ]
    assert not any("on leaving" in text for text in told)
    assert rows(history, "SELECT ended_by FROM alerts WHERE server = 'dying'")[-1] == ("restart",)
    assert rows(history, "SELECT server FROM gaps WHERE server != 'leaving'") == [("dying",)]


def test_a_server_that_never_answered_is_an_alert_until_it_does(
    history, urls, launch_engine, fast_cost, monkeypatch
):
    monkeypatch.setattr("recipes.monitor.watcher.SILENCE_S", 0.5)
    monkeypatch.setattr("recipes.monitor.watcher._SAVE_EVERY_S", 0)
    port, told = free_port(), []
    fleet = UrlFleet([urls[0], f"http://127.0.0.1:{port}"])
    title = f"127.0.0.1:{port} has never answered"
    with Watcher(history, fleet, Keys(), WatchOptions(), lambda text, _: told.append(text)):
        wait_for(lambda: any(f"ALERT {title}" in text for text in told))
        launch_engine(simulate=fast_cost, port=port)
        wait_for(lambda: any(f"ENDED {title}" in text for text in told))
    assert rows(history, f"SELECT ended_by FROM alerts WHERE title = '{title}'") == [("recovery",)]


def test_nonsense_from_one_server_stops_neither_recording_nor_alerts(history, urls, monkeypatch):
    true_telemetry, told = EngineClient.telemetry, []

    def garbled(client, *query, **more):
        page = true_telemetry(client, *query, **more)
        for event in page.events if client.url == urls[0] else ():
            event.step, event.replica = 2**70, -9
        return page

    monkeypatch.setattr(EngineClient, "telemetry", garbled)
    options, (bad, good) = WatchOptions("E2E max under 0.01 ms"), map(host_and_port, urls)
    with Watcher(history, UrlFleet(urls), Keys(), options, lambda *a: told.append(a[0])) as watcher:
        wait_for(lambda: watcher.recorder.state.warning and watcher.problem)
    assert bad in watcher.recorder.state.warning and f"{bad} gets no alerts" in watcher.problem
    assert rows(history, TOKENS) == [(good, 7)]
    assert rows(history, "SELECT server FROM alerts WHERE kind = 'limit'") == [(good,)]


def test_a_slow_writer_leaves_events_in_the_ring_rather_than_drop_them(history, urls, monkeypatch):
    for name, value in [("recorder.BACKLOG_EVENTS", 4), ("recorder._AHEAD_EVENTS", 2)]:
        monkeypatch.setattr(f"storage.capture.{name}", value)
    monkeypatch.setattr("storage.capture.feeds.PAGE_EVENTS", 2)
    monkeypatch.setattr("storage.capture.recorder._FIRST_ANSWERS_S", 0.2)
    with Recorder(history, UrlFleet(urls)):
        pass
    assert rows(history, "SELECT sum(output_tokens) FROM steps") == [(12,)]
    assert rows(history, "SELECT * FROM gaps") == []


def test_retention_trims_each_server_by_its_own_clock_and_forgets_old_pods(history):
    now = time.time()
    lives = {"old": (10, 10), "young": (5, 5), "gone": (10, 2)}  # its age, and its days of steps
    boots = {
        pod: boot(pod, pod=pod, started_unix=now - age * DAY_S) for pod, (age, _) in lives.items()
    }
    recording = Recording(history, list(boots.values()), fleet="x", alone=False)
    for pod, (_, days) in lives.items():
        daily = [step(day + 1, start=(day + 0.5) * DAY_S) for day in range(days)]
        recording.store(boots[pod], daily)
    recording.store_servers({"gone": ServerState("http://127.0.0.1:1", "left")})
    with history.database.write() as connection:
        connection.execute("UPDATE server_records SET last_seen_unix = ?", (now - 8 * DAY_S,))
    drop_old_recordings(history, 3 * DAY_S)
    held = "SELECT server, min(seq), count(*) FROM steps GROUP BY 1"
    assert rows(history, held) == [("old", 8, 3), ("young", 3, 3)]
    assert rows(history, "SELECT server FROM servers ORDER BY 1") == [("old",), ("young",)]
    assert rows(history, "SELECT * FROM gaps") == []


def test_a_boot_whose_end_nobody_saw_ends_in_a_gap_unless_its_server_had_left(history):
    recording = Recording(history, [boot()], fleet="x", alone=False)
    for pod, condition in [("restarted", "recording"), ("gone", "left")]:
        recording.store(boot(pod, pod=pod), [step(1)])
        recording.store_servers({pod: ServerState("http://127.0.0.1:1", condition)})
    recording.store(boot("again", pod="restarted"), [step(1)])
    assert rows(history, "SELECT boot_id FROM gaps") == [("restarted",)]
    history.abandon_runs()  # as if the recorder were killed
    assert history.runs.get(1).state == "interrupted"
    assert rows(history, "SELECT boot_id FROM gaps ORDER BY 1") == [("again",), ("restarted",)]
