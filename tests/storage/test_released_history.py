"""A history that release 0.1.0 wrote reads today as it did in that release.

With the Python of that release (commit 48a2275), released/write_history.py made the file, and
released/readings.py noted in expected.jsonl what each view and command gave. Never write either
with later code. New keys, new last columns and more charts are allowed.

    1, 2  one recipe on two cost models, with preemptions and prefix hits
    3     a live engine: client ids, a policy switch, a label, 20 events missed
    4     an imported vLLM log
    5     another server's /metrics
    6     the A/B run of a tuning
    7     two replicas and a stored block of totals; its recorder was killed
"""

import json
import re
import sqlite3
from contextlib import closing

import pytest

from engine_bridge.telemetry.window import LOSSES
from recipes.judge import explanations
from recipes.judge.intervals import average
from recipes.stored import StoredRun
from storage.history import History
from tests.storage.released import readings
from tests.time_zone import in_utc

EXPECTED = dict(map(json.loads, readings.EXPECTED.read_text(encoding="utf-8").splitlines()))

# What write_history.py sent and did, worked out from that script.
FACTS = {
    "SELECT kind, state, label FROM runs ORDER BY run_id": [
        ("recipe", "finished", None),
        ("recipe", "finished", None),
        ("recording", "finished", "before the fix"),
        ("import", "finished", None),
        ("recording", "finished", None),
        ("tune", "finished", None),
        ("recording", "interrupted", None),
    ],
    "SELECT cell, count(*), min(retractions) > 0, min(cached_tokens) > 0 FROM trials"
    " WHERE run_id = 1 GROUP BY 1": [("crowded", 4, 1, 1), ("landing", 4, 0, 0)],
    "SELECT client_id, outcome, prompt_tokens, cached_tokens FROM requests"
    " WHERE run_id = 3 ORDER BY 1": [
        ("=too-long", "rejected", 8, 0),
        ("long-prompt", "completed", 3000, 0),
        ("reader", "cancelled", 40, 0),
        ("same-prefix", "completed", 2900, 2000),
        ("writer", "completed", 24, 0),
    ],
    "SELECT run_id, json_extract(before, '$.decode_priority'),"
    " json_extract(after, '$.decode_priority') FROM policy_changes": [(3, "off", "paced")],
    "SELECT run_id, events, cause FROM gaps ORDER BY 1": [
        (3, 20, "dropped"),
        (7, None, "interrupted"),
    ],
    "SELECT count(*), sum(prefill_tokens), max(running) FROM steps WHERE run_id = 4": [
        (200, 2 * 128 * 55, None)
    ],
    "SELECT running, kv_usage FROM samples WHERE seq <= 2 ORDER BY seq": [(3, 0.1), (4, None)],
    "SELECT count(DISTINCT replica), sum(output_tokens) FROM steps WHERE run_id = 7": [
        (2, 2 * 8250 + 8 * 20)
    ],
}
# What the release had wrong, by command. The last test has the right values.
CORRECTED = {
    # It exported requests' hashes with no key, which confirm a guessed text, and their errors,
    # which may quote one.
    r"export .* --view requests": r"(/rows)?/(some/.*_hash .* is (''|None)$|totals/\w+_hash/"
    r"|some/.*/error .* is '\[left out\]'$|totals/error/1)",
    # Its distributions of a run with stored totals were exact, and so disagreed with its metrics.
    r"(show|compare 3) 7 --": r"/trials/\d/(metrics/stall_p99_ms|distributions/)"
    r"|/comparisons/totals/(value|change)/0 was (362062.65|498.2987)",
    # It stored a tuning's run as a recipe's.
    r"runs": r"/(run 6/0|1)/kind was 'recipe', and is 'tune'",
    # It left out a recording's cached prompt tokens, and the waits of its cancelled request.
    r"export 3 ": r"/figures/(3,964|(4.17|6.40|6.90|73.6|192|218|9.17|9.29|9.31|9.32|249) ms) ",
    # It summed wall time over replicas.
    r"(show|compare 3) 7 ": r"/trials/\d/profile/wall_ms|/explanations/0/",
    r"export 7 ": r"/figures/(16,483|13.3 s|78.7%|3.46 ms|3.51 s|20.8%) ",
    # Its overview took arithmetic means too.
    r"export 1 ": r"/figures/(326 tok/s|(25.7|26.5|23.0|1.23) ms) ",
    # It gave some changes a second interval, and a manifold rise in percent.
    r"export [16] -": r"/figures/(-13.4|\+18.3|-15.4|\+15.3|95|1244.0)% ",
    # Its fit of these steps was further from the costs that had made them.
    r"calibrate [14] ": r"/(base|decode|prefill_\w+)_ms ",
    # It called fewer running requests worse.
    r"show 6 ": r"/comparisons/(some/row 58|totals)/outcome",
    # Its first sentence left out metrics that a criterion or goal named.
    r"show 6 |compare 1 2 ": r"/explanations/\d/sentences/0 ",
    # Its prose counted small changes of step time as unexplained, unlike its table.
    r"compare 1 2 ": r"/explanations/\d/sentences/2 was .* an unexplained ",
}


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    with in_utc():
        yield readings.unpack(tmp_path_factory.mktemp("released"))


@pytest.fixture(autouse=True)
def without_what_came_later(monkeypatch):
    """The release measured no latency in a recording, and named a prompt by the engine's id."""

    def printed(db, command, now=readings.stepdeck):
        text = now(db, command)
        if not re.match(r"stalls |(show|compare) [3457] ", command):
            return text
        found = json.loads(text)
        if command.startswith("stalls"):
            for gap in found:
                gap["filled_by"] = re.sub(
                    "a preemption(.*) waiting", r"a retraction\1 out of its seat", gap["filled_by"]
                )
                for name, prompt in zip(gap["prompt_names"], gap["prompts"] or [], strict=True):
                    gap["filled_by"] = gap["filled_by"].replace(name, prompt["request_id"])
            return json.dumps(found)
        later = re.compile(
            "|".join(("requests|ttft|tpot|itl|e2e|completed|cancelled", *LOSSES))
        ).match
        if not command.startswith("show 5"):  # another server's counters had them
            for trial in found["trials"]:
                trial["metrics"]["prompt_tokens"] = None
        for trial in found["trials"]:
            trial["metrics"] |= dict.fromkeys(filter(later, trial["metrics"]))
        found["comparisons"] = [
            each
            for each in found["comparisons"]
            if not later(each["metric"]) and each["metric"] not in ("prompt_tokens", "unfinished")
        ]
        found["notes"] = [note for note in found["notes"] if not note.startswith("Warning")]
        return json.dumps(found)

    monkeypatch.setattr(readings, "stepdeck", printed)
    # Its explanations took arithmetic means, and so disagreed with its tables.
    monkeypatch.setattr(explanations, "typical", average)


def differences(found, released, place=""):
    if isinstance(released, dict) and isinstance(found, dict):
        for key, value in released.items():
            if key not in found:
                yield f"{place}/{key} is gone"
            else:
                now = found[key][: len(value)] if key == "columns" else found[key]
                now = min(now, value) if key == "charts" else now
                if key == "delayed" and not value:  # it missed them on all replicas but one
                    assert len(now) in (0, found["delayed_count"])
                    continue
                yield from differences(now, value, f"{place}/{key}")
    elif isinstance(released, list) and isinstance(found, list) and len(found) == len(released):
        for n, pair in enumerate(zip(found, released, strict=True)):
            yield from differences(*pair, f"{place}/{n}")
    elif not same(found, released):
        yield f"{place} was {released!r}, and is {found!r}"


def same(found, released):
    if type(released) is float and type(found) in (int, float):
        return found == pytest.approx(released, rel=1e-9)
    return type(found) is type(released) and found == released


def assert_as_released(found, name):
    excused = [place for command, place in CORRECTED.items() if re.match(command, name)]
    changes = [
        change
        for change in differences(found, EXPECTED[name])
        if not any(re.match(place, change) for place in excused)
    ]
    assert not changes, "\n".join(changes[:30])


@pytest.mark.parametrize(("sql", "rows"), FACTS.items(), ids=range(len(FACTS)))
def test_it_holds_what_was_done(db, sql, rows):
    with closing(sqlite3.connect(db)) as connection:
        assert connection.execute(sql).fetchall() == rows


@pytest.mark.parametrize("view", readings.VIEWS)
def test_a_view_has_the_released_columns_and_values(db, view):
    assert_as_released(readings.read_view(db, view), view)


@pytest.mark.parametrize("command", readings.COMMANDS)
def test_a_command_gives_the_released_values(db, command):
    assert_as_released(readings.read_command(db, command), command)


def test_what_the_release_had_wrong_is_corrected(db):
    [trial] = json.loads(readings.stepdeck(db, "show 7 --json"))["trials"]
    assert trial["profile"]["wall_ms"] == pytest.approx(16840.8 / 2, rel=0.01)
    for run, made in ((1, (8, 0.27, 0.0613)), (4, (20.1, 0.5, 0.05))):
        cost = json.loads(readings.stepdeck(db, f"calibrate {run} --json"))
        fitted = cost["base_ms"], cost["decode_ms"], cost["prefill_token_ms"]
        assert fitted == pytest.approx(made, rel=0.03)
    row = json.loads(readings.stepdeck(db, "show 6 --json"))["comparisons"][58]
    assert (row["metric"], row["outcome"]) == ("peak_running", "inconclusive")


def test_a_recordings_requests_are_all_counted(db):
    with History(db) as history:
        metrics = StoredRun(history, 3).as_one_trial().metrics
    counted = [metrics[name] for name in ("requests", "completed", "cancelled", "rejected")]
    assert counted == [5, 3, 1, 1]
    assert (metrics["prompt_tokens"], metrics["cached_tokens"]) == (3000 + 40 + 2900 + 24, 2000)
