"""The commands that read a recording, on a fleet of simulated engines in virtual time."""

import json
import random
import re
import stat

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from console.cli import main
from engine_bridge.core.engine import Engine
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import PolicyEvent, StepEvent
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.samples import Sample
from engine_bridge.simulator.cost import load_cost
from engine_bridge.simulator.executor import SimulatedExecutor
from engine_bridge.step.request import NewRequest
from engine_bridge.support.clocks import VirtualClock
from recipes.kinds.compare import Compared
from recipes.kinds.servers import server_summaries
from recipes.load.datasets.traces import read_trace
from recipes.reports.content.timeline import timeline_plots
from recipes.stored import StoredRun
from storage.capture.recording import Recording
from storage.db.records import ServerState
from storage.history import History
from storage.inspect.query import VIEWS
from tests.storage.made import boot, record, request, step

START, END_S = 1.7e9, 120
OLD, NEW = Policy(chunk=4096), Policy(chunk=256)


def serve(seconds, switch_at=None, policy=OLD, seed=0):
    """An engine's events: a chat five times a second, and a long prompt every other second."""
    clock, draw = VirtualClock(), random.Random(seed)
    executor = SimulatedExecutor(load_cost("rtx5090-qwen35"), EngineOptions(), OLD, clock)
    engine, events = Engine(executor, policy, clock), []
    ready = clock()  # an engine takes time to start
    for number in range(5 * seconds):
        while clock() < ready + number / 5 and not engine.idle:
            engine.step()
        clock.wait_until(ready + number / 5)
        if switch_at is not None and number == 5 * switch_at:
            clock.wait_until(clock() + 1e-3)
            engine.switch(NEW, 1, live=True)
            old, new = (each.model_dump(mode="json") for each in (OLD, NEW))
            events += engine.take_events()
            events.append(PolicyEvent(time=clock(), before=old, after=new, policy_version=1))
        user, tokens = ("chat", draw.randrange(20, 80)) if number % 10 else ("batch", 4000)
        prompt = [draw.randrange(1000) for _ in range(tokens)]
        engine.add(NewRequest(f"r{number}", prompt, 24, client_id=f"call-{number}", user=user))
    while not engine.idle:
        engine.step()
    events += engine.take_events()
    for event in events:
        event.time -= ready
        if isinstance(event, StepEvent):
            event.started_at -= ready
    return events


def scrapes():
    rates = {"requests_per_s": 2, "prompt_tokens_per_s": 10, "cache_hit_rate": 0.5}
    buckets = {"ttft": [(100, 200, 2)]}
    return [
        Sample(time=n, prompt_tokens_total=10 * n, histograms=buckets, **rates)
        for n in range(END_S)
    ]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """`a` switches at 20 s and `b` at 80 s. `c` switches at 50 s, dies at 70 s, and is back at 90 s
    with the old policy until 100 s. `late` never switches, `plain` has only /metrics, `idle` no
    traffic, and `dead` never answered."""
    path = tmp_path_factory.mktemp("fleet") / "history.db"
    lives = [
        ("a", 0, serve(END_S, 20)),
        ("b", 0, serve(END_S, 80, seed=1)),
        ("c", 0, serve(70, 50, seed=2)),
        ("late", 0, serve(END_S, seed=3)),
        ("plain", 0, scrapes()),
        ("idle", 0, []),
        ("c", 90, serve(30, 10, seed=4)),
    ]
    boots = [
        boot(f"boot-{n}", pod=name, started_unix=START + at, policy=OLD.model_dump(mode="json"))
        for n, (name, at, _) in enumerate(lives)
    ]
    boots[4].engine, boots[4].policy, boots[4].scraped = "vllm", None, ["ttft"]
    with History(path) as history:
        recording = Recording(history, boots, fleet="test", alone=False)
        for each, (_, _, events) in zip(boots, lives, strict=True):
            for seq, event in enumerate(events, 1):
                event.seq = seq
            history.events.store(recording.run_id, each, events, after=0)
        recording.store_servers({"dead": ServerState("http://127.0.0.1:1", "failing", "refused")})
        recording.finish()
    return path


@pytest.fixture
def stepdeck(capsys, monkeypatch, tmp_path, path):
    """Gives a command's JSON or its text on one line, or with `code` its complaint."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STEPDECK_DB", str(path))

    def run(*words, code=0):
        with pytest.raises(SystemExit) as end:
            main(words)
        printed = capsys.readouterr()
        assert end.value.code == code, printed.err
        if "--json" in words and not code:
            return json.loads(printed.out)
        return " ".join((printed.out + printed.err).split())

    return run


def test_each_server_has_a_row_of_what_it_reported(stepdeck):
    rows = {row["server"]: row for row in stepdeck("servers", "--json")}
    assert list(rows) == ["a", "b", "c", "dead", "idle", "late", "plain"]
    sql = "SELECT server, count(*) AS n FROM requests GROUP BY 1"
    for counted in stepdeck("query", sql, "--json"):
        assert rows[counted["server"]]["requests"] == counted["n"]
    assert rows["a"]["requests_per_s"] == pytest.approx(5, rel=0.01)
    assert [rows[name]["policy"]["chunk"] for name in ("c", "late", "idle")] == [256, 4096, 4096]
    assert [rows[name]["boots"] for name in ("a", "c", "dead")] == [1, 2, 0]
    assert rows["a"]["ttft_p99_ms"] > 1.5 * rows["late"]["ttft_p99_ms"]  # a small chunk's price
    plain = rows["plain"]
    assert (plain["requests_per_s"], plain["ttft_p50_ms"], plain["cache_hit_rate"]) == (2, 150, 0.5)
    assert plain["stall_total_ms"] is plain["failed"] is None
    assert [finding["title"] for finding in rows["late"]["findings"]] == ["Policy differs"]
    assert not rows["a"]["findings"]
    assert plain["findings"][0]["evidence"].startswith("10.0 tok/s in 2.00 req/s")
    text = stepdeck("servers")
    assert "late. Policy differs: " in text
    for told in ("c restarted 1 time", "dead never answered", "a, b, c: stepdeck, chunk=256"):
        assert told in text
    early = stepdeck("servers", f"1@..{START + 30}", "--json")
    assert {row["server"]: row["policy"]["chunk"] for row in early[:2]} == {"a": 256, "b": 4096}


def test_a_fleets_figures_are_its_servers_summed_and_say_what_they_leave_out(stepdeck):
    def metrics(*narrowing):
        return stepdeck("show", "1", *narrowing, "--json")["trials"][0]["metrics"]

    whole, parts = metrics(), [metrics("--server", name) for name in ("a", "b", "c", "late")]
    for name in ("requests", "steps", "output_tokens", "stall_total_ms"):
        assert whole[name] == pytest.approx(sum(part[name] for part in parts))
    speeds = [part["decode_tokens_per_s"] for part in parts]
    assert whole["decode_tokens_per_s"] < sum(speeds)  # `plain` is no fifth replica
    assert metrics("--server", "plain")["prompt_tokens"] == 1190
    for command in ("show", "clients", "stalls"):
        assert "leave out plain" in stepdeck(command, "1")
    assert "on a, b and c: chunk=256" in stepdeck("show", "1")


def test_gaps_tenants_and_findings_name_their_server(stepdeck):
    late = f"1@{START + 101}.."
    assert {gap["server"] for gap in stepdeck("stalls", late, "--limit", "5", "--json")} == {"late"}
    assert {gap["server"] for gap in stepdeck("stalls", "--server", "b", "--json")} == {"b"}
    since = ("--since", str(START), "--server", "c", "--json")
    assert {gap["server"] for gap in stepdeck("stalls", *since)} == {"c"}
    batch = stepdeck("clients", "--json")[0]
    own = stepdeck("clients", "--server", "b", "--json")[0]
    assert batch["user"] == own["user"] == "batch"
    assert batch["stall_caused_ms_by_server"]["b"] == own["stall_caused_ms"]
    judged = ("findings", late, "--slo", "ITL max under 60 ms")
    breaches = [each for each in stepdeck(*judged, "--json") if each["kind"] == "limit"]
    # The limit's window still holds the last long stalls of `b` and `c`, but none of `a`.
    assert {alert["server"] for alert in breaches} == {"b", "c", "late"}
    assert "these limits need: plain" in stepdeck(*judged)
    attainment = re.search(r"ITL max[^:]*: met \S+ of the time", stepdeck(*judged))[0]
    assert attainment in stepdeck("show", *judged[1:])


def test_one_id_on_several_servers_gives_the_latest_and_lists_the_rest(stepdeck):
    story = stepdeck("request", "call-7", "--json")
    assert (story["server"], story["boot_id"], story["namesakes"]) == ("c", "boot-6", 4)
    assert stepdeck("request", "call-7", "--server", "b", "--json")["namesakes"] == 0
    assert "on b" in stepdeck("request", "call-7", "--server", "b")
    assert "on c" in stepdeck("request", "call-599", "--server", "c", code=2)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (("show", "--server", "z"), "server 'z'"),
        (("show", "1/a", "--server", "b"), "different servers"),
        (("clients", "--server", "idle"), "was idle"),
        (("clients", "1@10..20"), "its own start"),
        (("stalls", "--since", "10"), "its own start"),
        (("ab", "chunk=64", "--server", "a"), "only with --replay"),
        (("calibrate", "1", "--server", "z"), "server 'z'"),
        (("replay", "1", "--server", "z"), "server 'z'"),
        (("tune", "mixed", "--server", "a", "--simulate", "rtx5090-qwen35"), "only to a recording"),
        (("compare", "1", "--switch", "1", "-o", "page.pdf"), "choose a --format"),
    ],
)
def test_a_narrowing_that_cannot_hold_is_refused(stepdeck, words, complaint):
    assert complaint in stepdeck(*words, code=2)


def test_over_a_rollout_each_servers_time_counts_under_the_policy_that_it_had(path):
    with History(path) as history:
        run = StoredRun(history, 1)
        assert [switch.number for switch in run.switches] == [1, 1, 1, 1]
        compared = Compared.at_switch(run, "last")
        for side, version, seconds in [
            (compared.before, 0, {"a": 20, "b": 80, "c": 60}),
            (compared.after, 1, {"a": 100, "b": 40, "c": 40}),
        ]:
            assert {each.policy_version for each in history.events.steps(side.spans)} == {version}
            found = {name: own.windows.whole.seconds for name, own in side.by_server.items()}
            assert found == pytest.approx(seconds, abs=1)
        assert compared.unswitched == ["late"]
        assert compared.traffic.load_warning is None  # though few servers are on a side at times
        for trial in compared.result.trials:
            assert trial.metrics["requests_per_s"] == pytest.approx(15, rel=0.05)


def test_a_change_that_is_taken_back_and_made_again_is_a_new_rollout(tmp_path):
    def switch(time, old, new):
        return PolicyEvent(time=time, before={"chunk": old}, after={"chunk": new}, policy_version=1)

    made = {"a": [switch(1, 8, 4), switch(2, 4, 8), switch(4, 8, 4)], "b": [switch(3, 8, 4)]}
    with History(tmp_path / "history.db") as history:
        run_id = history.runs.create("recording", "fleet")
        for name, events in made.items():
            writer = history.events.writer(run_id, boot(name, pod=name))
            writer.add(events)
            writer.flush()
        assert [each.number for each in StoredRun(history, run_id).switches] == [1, 2, 3, 3]


def test_a_timelines_load_is_the_fleets_although_its_servers_clocks_are_offset(tmp_path):
    with History(tmp_path / "history.db") as history:
        run_id = history.runs.create("recording", "fleet")
        for offset in (0, 3, 7):
            source = boot(f"b{offset}", pod=f"p{offset}", started_unix=START + offset)
            writer = history.events.writer(run_id, source)
            writer.add(step(n, start=n / 2, ms=400) for n in range(1200))
            writer.flush()
        load = next(p for p in timeline_plots(StoredRun(history, run_id)) if p.title == "Load")
    assert {round(rate, 6) for _, rate in load.series[0].points[2:-2]} == {6}


def test_the_page_of_a_rollout_gives_attainment_for_the_fleet_and_each_tenant(stepdeck, tmp_path):
    limits = ("--slo", "ITL max under 60 ms and TTFT p99 under 150 ms")
    stepdeck("compare", "1", "--switch", "last", *limits, "-o", "page.html")
    page = (tmp_path / "page.html").read_text()
    unfolded = page.partition("<details>")[0]
    for told in ("What users waited", "missed before, and met now", "By tenant", "By server"):
        assert told in unfolded
    assert "Tenants that wait longer now: chat" in unfolded
    assert '<td class="failure number">0% → 0%, missed' in unfolded  # no batch is that quick
    assert "never reached them: late." in unfolded
    assert "leave out plain" in unfolded
    assert stat.S_IMODE((tmp_path / "page.html").stat().st_mode) == 0o600


@pytest.mark.parametrize(
    "fate", ["restarted", "stayed down", "went idle", "outlived the recording"]
)
def test_the_page_counts_the_requests_that_a_killed_server_left_open(stepdeck, tmp_path, fate):
    events = serve(20, 10)
    if fate != "went idle":
        events += [request("arrival", f"open{n}", events[-1].time + 0.01) for n in range(3)]
        events.append(request("admission", "open0", events[-1].time + 0.01))
    lives = [(0, events), *([(22, serve(2, policy=NEW))] if fate == "restarted" else [])]
    boots = [
        boot(f"boot-{at}", pod="a", started_unix=START + at, policy=policy.model_dump(mode="json"))
        for (at, _), policy in zip(lives, (OLD, NEW), strict=False)
    ]
    with History(tmp_path / "killed.db") as history:
        recording = Recording(history, boots, fleet="test", alone=False)
        for each, (_, own) in zip(boots, lives, strict=True):
            for seq, event in enumerate(own, 1):
                event.seq = seq
            history.events.store(recording.run_id, each, own, after=0)
        recording.finish()
        with history.database.write() as connection:
            ended = START + (60 if fate in ("stayed down", "went idle") else 24)
            connection.execute("UPDATE run_records SET ended_unix = ?", (ended,))
    stepdeck("compare", "1", "--switch", "last", "--db", "killed.db", "-o", "page.html")
    page = " ".join(re.sub("<[^>]+>", " ", (tmp_path / "page.html").read_text()).split())
    if fate in ("went idle", "outlived the recording"):
        assert "Failed or refused 0.0% 0.0%" in page and "server stopped" not in page
    else:
        assert "Failed, refused or cut off 0.0% 3 (" in page
        assert "After, a server stopped with 3 requests open." in page


def test_a_trace_lays_the_servers_side_by_side_on_one_clock(stepdeck, tmp_path):
    stepdeck("export", f"1@{START + 88}..{START + 92}", "-o", "fleet.pftrace")
    marks = json.loads((tmp_path / "fleet.pftrace").read_text())["traceEvents"]
    names = {m["pid"]: m["args"]["name"].split()[0] for m in marks if m["name"] == "process_name"}
    starts = {
        name: min(m["ts"] for m in marks if m["pid"] == pid and m["ph"] != "M") / 1e6
        for pid, name in names.items()
    }
    assert starts == pytest.approx({"a": 0, "b": 0, "late": 0, "plain": 0, "c": 2}, abs=0.3)


@pytest.mark.parametrize(
    ("view", "sums"),
    [
        ("steps", "sum(output_tokens), sum(duration_ms), sum(contended::INT), max(unix_time)"),
        ("requests", "sum(prompt_tokens), sum(output_tokens), sum(ttft_ms), count(DISTINCT name)"),
        ("samples", "sum(prompt_tokens_total), sum(cache_hit_rate)"),
    ],
)
def test_duckdbs_sums_over_the_parquet_equal_the_historys(stepdeck, path, monkeypatch, view, sums):
    monkeypatch.setattr("storage.exchange.parquet._GROUP_ROWS", 100)
    stepdeck("export", "1", "--view", view, "-o", "rows.parquet")
    assert pq.ParquetFile("rows.parquet").num_row_groups > 1
    select = f"SELECT server, count(*), {sums} FROM {{}} GROUP BY 1 ORDER BY 1"
    with History(path) as history:
        expected = history.database.rows(select.format(view).replace("::INT", ""))
    found = duckdb.sql(select.format("'rows.parquet'")).fetchall()
    assert {server: figures for server, *figures in found} == {
        server: pytest.approx(figures, rel=1e-12) for server, *figures in expected
    }


def test_every_view_exports_as_parquet_whether_or_not_it_has_rows(stepdeck):
    for view in VIEWS:
        stepdeck("export", "1", "--server", "c", "--view", view, "-o", "rows.parquet")
        rows = pq.read_table("rows.parquet").to_pylist()
        assert {row.get("server", "c") for row in rows} <= {"c"}
        assert bool(rows) == (view in ("runs", "steps", "requests", "policy_changes", "servers"))


def test_parquet_is_private_and_drops_hashes_that_have_no_key(stepdeck, tmp_path):
    with History(tmp_path / "old.db") as history:
        record(history, [request("end", "a", 0, prompt_hash="0123456789abcdef"), step(2)])
    stepdeck("export", "1", "--db", "old.db", "--view", "requests", "-o", "rows.parquet")
    assert pq.read_table("rows.parquet")["prompt_hash"].to_pylist() == [None]
    assert stat.S_IMODE((tmp_path / "rows.parquet").stat().st_mode) == 0o600


def test_a_parquet_trace_reads_as_the_same_rows_in_text_do(stepdeck, tmp_path):
    for name in ("rows.parquet", "rows.jsonl"):
        stepdeck("export", "1", "--server", "a", "--view", "requests", "-o", name)
    parquet, text = (read_trace(tmp_path / name) for name in ("rows.parquet", "rows.jsonl"))
    assert len(parquet) == 5 * END_S
    assert (parquet.at_us == text.at_us).all()
    assert (parquet.prompt_tokens == text.prompt_tokens).all()

    times = pa.array([1_700_000_000_000_000_001, 1_700_000_001_500_000_001], pa.timestamp("ns"))
    azure = {"TIMESTAMP": times, "ContextTokens": [7, 8], "GeneratedTokens": [1, 2]}
    pq.write_table(pa.table(azure), file := tmp_path / "azure.parquet")
    assert read_trace(file).at_us.tolist() == [0, 1_500_000]
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(BadInput, match="damaged or cut Parquet"):
        read_trace(file)


def test_without_pyarrow_the_extra_is_named_and_no_file_is_left(stepdeck, monkeypatch, tmp_path):
    monkeypatch.setattr("engine_bridge.support.parquet.find_spec", lambda name: None)
    assert "stepdeck[parquet]" in stepdeck("export", "1", "-o", "rows.parquet", code=2)
    assert not list(tmp_path.glob("*parquet*"))


def test_cache_gives_the_hit_rate_of_a_server_that_has_only_metrics(stepdeck):
    assert stepdeck("cache", "--server", "plain", "--json")["hit_rate"] == pytest.approx(0.5)
    assert "The hit rate was 50.0%" in stepdeck("cache", "--server", "plain")
    assert "These figures leave out plain" in stepdeck("cache")


def test_the_json_of_a_rollout_has_the_pages_limits_tenants_and_servers(stepdeck):
    limits = ("--slo", "ITL max under 60 ms and TTFT p99 under 150 ms")
    found = stepdeck("compare", "1", "--switch", "last", *limits, "--json")
    gaps = next(each for each in found["limits"] if each["metric"] == "itl_max_ms")
    assert (gaps["before"]["met"], gaps["after"]["met"]) == (False, True)
    tenants = {each["tenant"]: each for each in found["by_tenant"]}
    assert tenants["chat"]["metrics"]["ttft_p99_ms"]["outcome"] == "worse"
    (of_batch,) = tenants["batch"]["limits"]
    assert of_batch["after"]["misses"] == of_batch["after"]["samples"] > 0
    assert [each["server"] for each in found["by_server"]] == ["a", "b", "c"]


def test_plain_metrics_rates_leave_out_the_time_between_two_recorders(tmp_path):
    with History(tmp_path / "history.db") as history:
        run_id = history.runs.create("recording", "fleet")
        for offset in (0, 500):
            source = boot(f"b{offset}", pod="plain", started_unix=START + offset, scraped=[])
            writer = history.events.writer(run_id, source)
            writer.add(Sample(time=float(n), output_tokens_total=10 * n) for n in range(101))
            writer.flush()
        (summary,) = server_summaries(StoredRun(history, run_id))
    assert summary.output_tokens_per_s == pytest.approx(10, rel=0.02)
