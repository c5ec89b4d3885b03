import json
import signal
import socket
import time
from pathlib import Path

import httpx
import pytest

from console.cli import main
from storage.history import History
from tests.storage.made import boot, record, request, step, steps

MARKUP = "[red]x[/]\x1b[2J"
STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@pytest.fixture
def stepdeck(capsys, monkeypatch, tmp_path):
    """Runs a command on one history. Gives its JSON or its text, or with `code` its complaint."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STEPDECK_DB", "history.db")

    def run(*words, code=0):
        with pytest.raises(SystemExit) as end:
            main(words)
        printed = capsys.readouterr()
        assert end.value.code == code, printed.err
        assert "\x1b" not in printed.out + printed.err
        if code:
            return printed.err
        return json.loads(printed.out) if "--json" in words else printed.out + printed.err

    return run


@pytest.fixture
def stored(stepdeck):
    """Run 1 is an old recipe, 2 an old recording, and 3 a recent recording with a stall."""
    stalled = [
        request("first_token", "a", 0, client_id="mine"),
        step(2, ms=80, prompts={MARKUP: 1024}),
        step(3, start=0.09),
    ]
    with History("history.db") as history:
        record(history, steps(1, 2), "recipe")
        record(history, steps(1, 4))
        with history.database.write() as connection:
            connection.execute("UPDATE run_records SET ended_unix = 1e9")
        record(history, stalled, source=boot(started_unix=time.time() - 600), model=MARKUP)


def test_a_switch_is_looked_for_in_the_newest_recording(stepdeck, stored):
    with History("history.db") as history:
        record(history, steps(1, 2), "recipe")
    assert "run 3 has no policy switch" in stepdeck("compare", "last", "--switch", "last", code=2)


def test_record_of_a_fleet_with_no_step_yet_says_what_became_of_each_server(
    stepdeck, start_engine, fast_cost
):
    url = start_engine(simulate=fast_cost)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        dead = f"127.0.0.1:{unused.getsockname()[1]}"
        now = ("record", "--duration", "0", "--url", dead)
        assert "no engine answers" in stepdeck(*now, code=4)
        assert "finds no policy" in stepdeck(*now, "--enforce", code=2)
        assert "only with --enforce" in stepdeck(*now, "--live", code=2)
        assert "such as 6h" in stepdeck(*now, "--keep-steps", "soon", code=2)
        Path("stepdeck.toml").write_text("[policy]\nchunk = 96")
        said = " ".join(stepdeck(*now, "--url", url, "--enforce").split())
    assert "holds 0 steps of 1 server" in said and f"{dead} was not being recorded" in said
    assert httpx.get(f"{url}/status").json()["policy"]["chunk"] == 96
    assert "holds 0 steps." in stepdeck("record", "--duration", "0", "--url", url)


def test_record_stores_what_the_engine_holds(stepdeck, start_engine, fast_cost):
    url = start_engine(simulate=fast_cost, admin_key="key")
    httpx.post(f"{url}/v1/completions", json={"prompt": [1, 2], "max_tokens": 9}, timeout=120)
    handlers = list(map(signal.getsignal, STOPS))
    now = ("record", "--url", url, "--duration", "0", "--json")
    assert "key" in stepdeck(*now, code=2)
    assert stepdeck(*now, "--admin-key", "key", "--label", "first")["runs"] == [
        {"run_id": 1, "steps": 9, "samples": None, "gaps": 0}
    ]
    assert list(map(signal.getsignal, STOPS)) == handlers
    sql = "SELECT label, sum(output_tokens) AS tokens FROM steps JOIN runs USING (run_id)"
    assert stepdeck("query", sql, "--json") == [{"label": "first", "tokens": 9}]

    watching = ("--slo", "E2E max under 0.01 ms", "--on-alert", "cat >> sent; exit 7")
    said = stepdeck(*now[:-1], "--admin-key", "key", *watching)
    assert all(words in said for words in ("ALERT E2E max over", "code 7", "met 0.0% of the time"))
    tries = Path("sent").read_text().splitlines()
    start, end = map(json.loads, dict.fromkeys(tries))
    assert len(tries) == 8
    assert (start["event"], start["ended"], end["event"], end["ended_by"]) == (
        "start",
        None,
        "end",
        "stop",
    )
    [kept] = stepdeck("findings", "--json")
    assert kept == {key: end[key] for key in kept} and "prompt tokens, waited" in kept["cause"]
    assert stepdeck("query", "SELECT started FROM alerts", "--json") == [
        {"started": end["started"]}
    ]


def test_record_with_no_engine_makes_no_file(stepdeck, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{unused.getsockname()[1]}"
        assert "no engine answers" in stepdeck("record", "--url", url, code=4)
    assert not list(tmp_path.glob("*.db"))


def test_an_empty_history_says_what_to_do(stepdeck):
    assert stepdeck("runs", "--json") == []
    assert "stepdeck run quickstart" in stepdeck("runs")
    assert "no runs yet" in stepdeck("stalls", code=2)


def test_runs_are_listed_filtered_and_labelled(stepdeck, stored):
    stepdeck("runs", "label", "1", "before the fix")
    listed = stepdeck("runs", "--json")
    assert [(run["run_id"], run["steps"]) for run in listed] == [(3, 2), (2, 4), (1, 2)]
    assert [run["run_id"] for run in stepdeck("runs", "--search", "FIX", "--json")] == [1]
    assert "1 older" in stepdeck("runs", "--kind", "recording", "--limit", "1")


def test_query_prints_a_table_or_csv(stepdeck, stored):
    sql = "SELECT model, 1.5 AS half, NULL AS none, '=1' AS formula FROM runs WHERE run_id = 3"
    assert stepdeck("query", sql).splitlines()[2].split() == [r"[red]x[/]\x1b[2J", "1.5", "-", "=1"]
    assert stepdeck("query", sql.replace("model, ", ""), "--csv").split() == [
        "half,none,formula",
        "1.5,,'=1",
    ]


def test_stalls_by_run_time_and_request(stepdeck, stored):
    def gaps(*words):
        return [round(stall["gap_ms"]) for stall in stepdeck("stalls", *words, "--json")]

    assert gaps() == gaps("--since", "1h") == gaps("--request", "mine") == [80, 10]
    assert (gaps("2"), gaps("--since", "1m"), gaps("--until", "0.095")) == ([10] * 4, [], [80])
    assert r"[red]x[/]\x1b[2J" in stepdeck("stalls")


def test_requests_go_by_their_clients_names_and_users_text_stays_text(stepdeck, monkeypatch):
    monkeypatch.setattr("console.commands.common.output.out._width", 200)
    who = {"client_id": f"big {MARKUP}", "user": MARKUP}
    events = [
        request("arrival", "a", 0, client_id="mine"),
        request("first_token", "a", 0, client_id="mine"),
        request("arrival", "b", 0, **who),
        step(start=0, ms=80, prompts={"b": 1024}),
        request("end", "a", 0.08, client_id="mine", outcome="stop", output_tokens=2),
    ]
    with History("history.db") as history:
        record(history, events)
    for words in ("stalls", "stalls --request a", "show", "request a", "request mine --run 1@0.."):
        assert r"1,024 prompt tokens of big [red]x[/]\x1b[2J" in " ".join(
            stepdeck(*words.split()).split()
        )
    assert r"[red]x[/]\x1b[2J caused 100%" in stepdeck("clients")
    assert stepdeck("query", "SELECT min(name) AS n FROM requests", "--json") == [
        {"n": who["client_id"]}
    ]
    assert '"prompt_names":["big [red]' in stepdeck("export", "1", "-f", "perfetto")


def test_prune_by_age_spares_recipes_unless_asked(stepdeck, stored):
    def prune(*words):
        deleted = stepdeck("prune", *words, "--json")["deleted"]
        return deleted, [run["run_id"] for run in stepdeck("runs", "--json")]

    assert prune("--older-than", "1d", "--dry-run") == ([2], [3, 2, 1])
    assert prune("--older-than", "1d") == ([2], [3, 1])
    assert prune("--older-than", "1d", "--include-recipes") == ([1], [3])
    assert prune("last") == ([3], [])


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.csv", "run_id,"), ("a.jsonl", '{"run_id":3'), ("a.md", "#"), ("a.html", "<!")],
)
def test_export_takes_its_format_from_the_files_name(stepdeck, stored, tmp_path, name, start):
    stepdeck("export", "last", "-o", name)
    assert (tmp_path / name).read_text().lstrip().startswith(start)


def test_an_imported_log_can_be_shown_and_searched(stepdeck, tmp_path):
    (tmp_path / "vllm.log").write_text(
        "INFO 03-01 10:00:00 [core.py:1] Iteration(4): 1 context requests, 512 context tokens, "
        "3 generation requests, 3 generation tokens, iteration elapsed time: 40.25 ms\n"
    )
    assert stepdeck("import", "vllm.log", "--json")["steps"] == 1
    (stall,) = stepdeck("stalls", "--json")
    assert (stall["gap_ms"], stall["cause"], stall["prefill_budget"]) == (40.25, "prompt", None)
    metrics = stepdeck("show", "last", "--json")["trials"][0]["metrics"]
    assert (metrics["stall_steps"], metrics["peak_running"]) == (1, None)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("runs --kind recipes", "did you mean 'recipe'"),
        ("runs label 1 caf\udce9", "not valid text"),
        ("prune", "say what to delete"),
        ("prune 1 --older-than 1d", "not both"),
        ("prune 1 99", "no run 99"),
        ("stalls --request nobody", "holds a request 'nobody'"),
        ("stalls 2 --request mine", "run 2 holds no request"),
        ("stalls --since 1m --until 2m", "is not before"),
        ("request nobody", "holds a request 'nobody'"),
        ("request mine --run 2", "run 2 holds no request"),
        ("clients 3@yesterday", "is not a range"),
        ("show 3@1m..", "holds nothing in the range"),
        ("compare 3", "give two runs or ranges"),
        ("compare 3 --switch last", "has no policy switch"),
        ("export 3", "choose a --format"),
        ("export 3 --format html --view steps", "--view is for csv"),
        ("export 3 --format csv -o history.db", "is a database"),
        ("import nowhere.log", "cannot read nowhere.log"),
        ("query VACUUM --timeout nan", "--timeout"),
        ("record --slo fast", "cannot read the goal"),
        ("serve --slo ttft_p99<2s", "--slo applies only with --record"),
        ("record --duration soon", "--duration"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(stepdeck, stored, line, cause):
    assert cause in stepdeck(*line.split(), code=2)
    assert len(stepdeck("runs", "--json")) == 3
