import json
import shlex
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from console.cli import main
from engine_bridge.client.fleet import Server, UrlFleet
from engine_bridge.client.keys import Keys
from recipes.monitor.alerts import Alerter
from recipes.monitor.exporter import SERIES, exporting
from recipes.monitor.limits import WatchOptions
from recipes.monitor.server_watch import ServerWatch
from recipes.monitor.state import State
from recipes.monitor.tenant_labels import OTHERS, TENANTS_NAMED, TenantLabels
from recipes.monitor.totals import ServerTotals, Tenants
from recipes.monitor.updates import Begin, Page
from recipes.monitor.watcher import Watcher
from storage.capture.feeds import ServerPage
from storage.history import History
from tests.engine_bridge.calls import Caller, eventually, free_port
from tests.storage.made import boot, request, step, steps

ROOT = Path(__file__).parents[3]
AWKWARD = 'a"} 1 \\ {{x}} <b>é'


class Scraper:
    def __init__(self, url):
        self.url = url

    def samples(self):
        text = httpx.get(self.url, trust_env=False).text
        return [each for family in text_string_to_metric_families(text) for each in family.samples]

    def total(self, name, **labels):
        found = (each for each in self.samples() if each.name == f"stepdeck_{name}")
        return sum(each.value for each in found if labels.items() <= each.labels.items())


@contextmanager
def watched(db, url, slo=None):
    with History(db) as history:
        watcher = Watcher(history, UrlFleet([url]), Keys(), WatchOptions(slo), lambda *_: None)
        with exporting(watcher, "127.0.0.1", 0) as address, watcher:
            scraper = Scraper(address)
            eventually(lambda: scraper.total("server_info"))
            yield scraper


def stepdeck(capsys, line):
    capsys.readouterr()
    with pytest.raises(SystemExit) as end:
        main(shlex.split(line))
    out, err = capsys.readouterr()
    return end.value.code or 0, out, " ".join(err.split())


def test_the_series_agree_with_the_history(start_engine, fast_cost, tmp_path, capsys):
    caller = Caller(url := start_engine(simulate=fast_cost, max_num_seqs=3, chunk=512))
    calls = [(AWKWARD, 3000, 4), ("chat", 20, 200)] * 6

    def call(user, prompt, output, first):
        return caller.complete([first] * prompt, user=user, max_tokens=output, ignore_eos=True)

    with watched(db := tmp_path / "history.db", url, "TTFT p99 under 0.001 ms") as scraper:
        with ThreadPoolExecutor(len(calls)) as pool:
            list(pool.map(call, *zip(*calls, strict=True), range(1, 13)))
        eventually(lambda: scraper.total("tenant_slo_misses_total") == len(calls))
        eventually(lambda: scraper.total("slo_misses_total") == len(calls))
        clients = {}
        while sum(each["output_tokens"] for each in clients) < 6 * 204:
            clients = json.loads(stepdeck(capsys, f"clients --json --db {db}")[1])
        assert {each["user"] for each in clients} == {AWKWARD, "chat"}
        for client in clients:
            assert scraper.total("tenant_requests_total", tenant=client["user"]) == 6
            for name in ("stall_caused", "stall_suffered", "queue_caused", "queue_suffered"):
                seconds = scraper.total(f"tenant_{name}_seconds_total", tenant=client["user"])
                assert 1000 * seconds == pytest.approx(client[f"{name}_ms"], 1e-3, 0.01), name
        caused = sum(each["stall_caused_ms"] for each in clients) / 1000
        assert scraper.total("stall_seconds_total", cause="prompt") == pytest.approx(caused, 1e-3)
        queued = scraper.total("queue_seconds_total")
        assert queued == pytest.approx(scraper.total("tenant_queue_caused_seconds_total"), 1e-6)
        assert caused > 0 and scraper.total("queue_seconds_total", cause="slots") > queued / 2


def test_counters_skip_the_backlog_and_outlive_a_restart(launch_engine, fast_cost, tmp_path):
    first = launch_engine(simulate=fast_cost, port=(port := free_port()))
    Caller(first.url).complete(user="before")
    with watched(tmp_path / "history.db", first.url, "TTFT p99 under 60 s") as scraper:
        Caller(first.url).complete(user="a")
        eventually(lambda: scraper.total("tenant_slo_samples_total") == 1)
        first.stop()
        eventually(lambda: not scraper.total("server_up"))
        assert scraper.total("tenant_requests_total") == 1
        Caller(launch_engine(simulate=fast_cost, port=port).url).complete(user="a")
        eventually(lambda: scraper.total("tenant_requests_total", tenant="a") == 2)
        assert scraper.total("server_restarts_total") == scraper.total("server_up") == 1
        assert scraper.total("events_missed_total") == 0
        refused = httpx.get(scraper.url, headers={"Host": "page.example"}, trust_env=False)
        assert refused.status_code == 403


def test_a_recorder_with_no_servers_lives_on_and_is_unhealthy(tmp_path):
    with History(tmp_path / "history.db") as history:
        watcher = Watcher(history, UrlFleet([]), Keys(), WatchOptions(), lambda *_: None)
        with exporting(watcher, "127.0.0.1", 0) as address, watcher:
            eventually(lambda: Scraper(address).total("disk_free_bytes"))
            assert watcher.recorder.alive and not Scraper(address).total("recorder_healthy")


def test_only_events_lost_while_watching_are_missed():
    watch, source = ServerWatch("a", (), print), Server("http://127.0.0.1:1")
    for boot_id, first, last in [("x", 50, 60), ("x", 71, 80), ("x", 55, 85), ("y", 4, 9)]:
        watch.receive(ServerPage(boot(boot_id), 0, steps(first, last), source))
    assert (watch.events_missed, watch.restarts) == (10 + 3, 1)


def counted(events, tenants=None):
    state = State(brief=True)
    state.count_into(totals := ServerTotals(tenants or Tenants(())))
    state.apply(Begin(boot(), 0.0))
    state.apply(Page(events))
    return totals


def test_a_request_that_may_have_ended_in_a_gap_waits_no_longer():
    alerter, totals = Alerter(), ServerTotals(Tenants(()))
    alerter.begin(boot())
    alerter.state.count_into(totals)
    alerter.feed([request("arrival", "a", 0), step(1, start=2, waiting=1)])
    alerter.feed([step(n, start=n, waiting=1) for n in range(50, 60)], missed=48)
    assert totals.by_tenant["(no user)"].queue_suffered_ms == pytest.approx(2000, abs=10)


def test_stall_time_counts_for_each_decode_by_cause():
    totals = counted(
        [
            request("arrival", "a", 0),
            request("first_token", "a", 0),
            step(1, start=0, ms=100, decodes=3, prompts={"big": 500}),
            step(2, start=0.1, ms=50, decodes=2, mask_ms=40, execute_ms=10),
            step(3, start=0.65, ms=10, decodes=2),
            request("retraction", "a", 0.66, output_tokens=4),
            request("admission", "a", 1.0, output_tokens=4, step=4),
            step(4, start=1.0, ms=60, decodes=0, prompts={"a": 24}),
        ]
    )
    expected = {"prompt": 300, "grammar": 80, "between_steps": 1000, "preemption": 400}
    assert totals.stall_ms == pytest.approx(expected)


def test_tenants_are_bounded_and_a_late_heavy_one_gets_its_name():
    tenants = Tenants(())
    totals = counted([request("arrival", f"r{n}", 0, user=f"u{n}") for n in range(5000)], tenants)
    assert len(totals.by_tenant) == TENANTS_NAMED + 1
    assert totals.by_tenant[OTHERS].requests == 5000 - TENANTS_NAMED
    tenants.labels.weigh("rag", 9000)
    tenants.review([totals])
    assert tenants.labels.of("rag") == "rag"
    assert len(totals.by_tenant) == TENANTS_NAMED  # one gave way, and none to its equals


def test_no_name_can_pass_for_another_or_be_long():
    labels, users = TenantLabels(), [OTHERS, "(no user)", "a\n", "a\\n", "x" * 99, "x" * 100]
    for user in users:
        labels.weigh(user, 1)
    assert len(labels.in_use) == len(users) + 2
    assert all(label.isprintable() and len(label) <= 64 for label in labels.in_use)


def test_record_listens_on_loopback_and_names_what_is_wrong(start_engine, tmp_path, capsys):
    record = f"record --url {start_engine()} --duration 0 --db {tmp_path / 'history.db'}"
    code, _, err = stepdeck(capsys, f"{record} --metrics-host 127.0.0.2")
    assert code == 2 and "only with --metrics-port" in err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        record += f" --metrics-port {(port := taken.getsockname()[1])}"
        code, _, err = stepdeck(capsys, record)
        assert code == 2 and f"cannot listen on 127.0.0.1:{port}" in err
        code, _, err = stepdeck(capsys, f"{record} --metrics-host 127.0.0.2")
        assert code == 0 and f"http://127.0.0.2:{port}/metrics" in err


def test_the_manual_lists_every_series():
    manual = (ROOT / "docs" / "fleet.md").read_text()
    assert [name for name in SERIES if f"`{name}`" not in manual] == []
