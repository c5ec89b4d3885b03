import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from engine_bridge.client.engine import EngineClient
from engine_bridge.client.fleet import UrlFleet
from engine_bridge.protocol.errors import Unavailable
from recipes.monitor.recorder_process import RecorderProcess
from storage.capture.prune import drop_old_recordings
from storage.capture.recorder import Recorder
from storage.history import History
from storage.inspect.timed_ranges import timed_ranges
from tests.engine_bridge.client.metrics_server import metrics_server
from tests.storage.made import rows, wait_for

SECRET_TEXT = "the launch is on tuesday"
TOTALS = (
    "SELECT sum(prefill_tokens + cached_tokens - recomputed_tokens), sum(output_tokens) FROM steps"
)


@pytest.fixture(scope="module")
def client(start_module_engine, fast_cost):
    url = start_module_engine(simulate=fast_cost, admin_key="hidden-key")
    with EngineClient(url, admin_key="hidden-key") as opened:
        yield opened


def complete(url, prompt=(1, 2, 3), max_tokens=20):
    body = {"prompt": prompt, "max_tokens": max_tokens}
    reply = httpx.post(f"{url}/v1/completions", json=body, timeout=120, verify=False)
    return reply.raise_for_status().json()["usage"]


def events_held(history):
    tables = ("step_events", "request_events", "policy_events")
    return sum(rows(history, f"SELECT count(*) FROM {table}")[0][0] for table in tables)


def test_stored_tokens_add_up_to_the_clients_usage_across_a_restart(
    history, launch_engine, fast_cost
):
    engine = launch_engine(simulate=fast_cost, chunk=64)
    url, heard = engine.url, []
    usages = [complete(url)]  # before the recorder, but still in the ring
    with (
        EngineClient(url) as client,
        Recorder(history, UrlFleet([client.url]), client.keys, listener=heard.append) as recorder,
    ):
        with ThreadPoolExecutor(6) as pool:
            usages += pool.map(lambda n: complete(url, [7] * (50 * n), 9 * n), range(1, 7))
        client.set_policy({"chunk": 32}, drain=60)
        recorder.flush()
        totals = [
            sum(usage[f"{kind}_tokens"] for usage in usages) for kind in ("prompt", "completion")
        ]
        assert rows(history, TOTALS) == [tuple(totals)]
        assert rows(history, "SELECT sum(prompt_tokens), sum(output_tokens) FROM requests") == [
            tuple(totals)
        ]
        assert rows(history, "SELECT json_extract(after, '$.chunk') FROM policy_changes") == [(32,)]
        last_seq = client.status().last_seq
        assert [event.seq for page in heard for event in page.events] == [*range(1, last_seq + 1)]

        os.killpg(engine.pid, signal.SIGKILL)
        wait_for(lambda: recorder.state.problem)
        launch_engine(simulate=fast_cost, port=httpx.URL(url).port)
        complete(url, max_tokens=5)
    assert rows(history, "SELECT run_id, state FROM runs ORDER BY 1") == [(1, "finished")]
    assert rows(history, f"{TOTALS} WHERE boot_id = (SELECT boot_id FROM servers)") == [(3, 5)]
    assert rows(history, "SELECT server, boots FROM servers") == [(url.removeprefix("http://"), 2)]
    assert rows(history, "SELECT run_id, first_seq, last_seq FROM gaps") == [
        (1, last_seq + 1, None)
    ]


def test_two_recorders_share_one_run_and_store_no_duplicates(history, client):
    with RecorderProcess(history.path, client.url, admin_key="hidden-key") as other:
        with Recorder(history, UrlFleet([client.url]), client.keys):
            wait_for(lambda: other.state.run_id)
            complete(client.url, SECRET_TEXT, 200)
        assert history.runs.get("last").state == "running"
        complete(client.url)
    assert other.state.problem is None
    assert rows(history, "SELECT state FROM runs") == [("finished",)]
    assert rows(history, "SELECT count(*) - count(DISTINCT seq) FROM steps") == [(0,)]
    assert events_held(history) == client.status().last_seq
    history.close()
    stored = b"".join(path.read_bytes() for path in history.path.parent.glob("history.db*"))
    assert b"cmpl-" in stored
    assert b"hidden-key" not in stored and b"tuesday" not in stored


def test_a_locked_file_holds_up_neither_the_engine_nor_the_listener(history, client):
    heard = []
    with (
        History(history.path, lock_wait_s=0.05) as own,
        Recorder(own, UrlFleet([client.url]), client.keys, listener=heard.append) as recorder,
    ):
        with history.database.write():
            complete(client.url)
            wait_for(lambda: heard and heard[-1].last_seq == client.status().last_seq)
            wait_for(lambda: "is locked" in (recorder.state.problem or ""))
        recorder.flush()
        assert events_held(history) == client.status().last_seq
        wait_for(lambda: recorder.state.problem is None)


def test_what_outgrows_the_backlog_becomes_a_gap(history, client, monkeypatch):
    heard = []
    with Recorder(history, UrlFleet([client.url]), client.keys, listener=heard.append) as recorder:
        recorder.flush()
        with history.database.write():
            monkeypatch.setattr("storage.capture.recorder.BACKLOG_EVENTS", 10)
            for _ in range(4):
                complete(client.url, max_tokens=6)
                wait_for(lambda: heard[-1].last_seq == client.status().last_seq)
    ((lost,),) = rows(history, "SELECT sum(events) FROM gaps")
    assert lost > 0 and events_held(history) + lost == client.status().last_seq


def test_stopping_says_so_if_events_could_not_be_written(history, client):
    with History(history.path, lock_wait_s=0.05) as own, history.database.write():
        (recorder := Recorder(own, UrlFleet([client.url]), client.keys)).start()
        with pytest.raises(Unavailable, match="is locked"):
            recorder.stop()


def test_a_recorder_process_reports_what_stops_it(tmp_path, client):
    with RecorderProcess(tmp_path, client.url) as recorder:
        assert "it is a folder" in wait_for(lambda: recorder.state.problem)


def test_another_server_is_recorded_as_samples_with_a_boot_for_each_life(history, monkeypatch):
    monkeypatch.setattr("engine_bridge.client.following.MetricsFollower.interval_s", 0.01)
    scrape = 'vllm:generation_tokens_total{{model_name="m"}} {}\nvllm:num_requests_running 3'
    pages = {"/metrics": scrape.format(100)}
    with (
        metrics_server(pages) as url,
        EngineClient(url) as client,
        Recorder(history, UrlFleet([client.url]), client.keys),
    ):
        for total in (100, 160, 5):
            pages["/metrics"] = scrape.format(total)
            sql = f"SELECT 1 FROM samples WHERE output_tokens_total = {total}"
            wait_for(lambda sql=sql: rows(history, sql))
    assert rows(history, "SELECT name, model FROM runs") == [("vllm", "m")]
    sql = (
        "SELECT max(output_tokens_total), max(running), max(kv_usage) FROM samples"
        " GROUP BY boot_id ORDER BY 1 DESC"
    )
    assert rows(history, sql) == [(160, 3, None), (5, 3, None)]


def test_a_deleted_history_is_begun_anew_with_a_warning(history, client):
    with Recorder(history, UrlFleet([client.url]), client.keys) as recorder:
        complete(client.url)
        recorder.flush()
        history.path.unlink()
        wait_for(lambda: recorder.state.warning)
        complete(client.url, max_tokens=7)
    assert "was deleted or moved" in recorder.state.warning
    with History(history.path, create=False) as new:
        assert rows(new, "SELECT output_tokens FROM requests") == [(7,)]
        assert [run.state for run in new.runs.list()] == ["finished"]


@pytest.mark.parametrize("days", [2, -2])
def test_events_after_a_clock_jump_are_dated_now_and_kept(history, client, monkeypatch, days):
    real = time.time
    with Recorder(history, UrlFleet([client.url]), client.keys) as recorder:
        complete(client.url, max_tokens=31)
        recorder.flush()
        monkeypatch.setattr(time, "time", lambda: real() + days * 86_400)
        complete(client.url, max_tokens=32)
    dated = dict(rows(history, "SELECT output_tokens, unix_time FROM requests"))
    assert (dated[31], dated[32]) == pytest.approx((real(), time.time()), abs=300)
    spans = history.events.ranges(1)
    (lately,) = timed_ranges(history, spans, time.time() - 300, time.time() + 300)
    assert sum(step.output_tokens for step in history.events.steps([lately.span])) == 32
    assert history.events.boot(spans[0].boot_id).unix_time(lately.end) == pytest.approx(
        rows(history, "SELECT unix_time FROM steps ORDER BY seq DESC")[0][0], abs=1
    )
    drop_old_recordings(history, 86_400)
    kept = {tokens for (tokens,) in rows(history, "SELECT output_tokens FROM requests")}
    assert 32 in kept and (31 in kept) == (days < 0)
