import subprocess
import sys

import pytest

from engine_bridge.protocol.errors import BadInput, Busy
from storage.db.records import ClientRequest, EventGap, Range, StoredTrial
from storage.history import History
from tests.storage.made import boot, steps

OWNER = """
import sys
from storage.history import History
from tests.storage.made import boot, steps
history = History(sys.argv[1])
history.events.store(history.runs.create("recipe", "doomed"), boot(), steps(1, 5), after=0)
print(flush=True)
sys.stdin.read()
"""


def test_a_run_keeps_what_reproduces_it(history):
    given = {"model": "m", "device": "cpu", "seed": 7, "recipe": {"a": [1]}, "policy": {"chunk": 8}}
    run_id = history.runs.create("recipe", "ab", url="http://me:pw@host:1/v1?key=k", **given)
    history.runs.update_context(run_id, restore={"chunk": 4})
    history.runs.update_context(run_id, change=float("nan"))
    history.runs.finish(run_id)
    history.runs.set_verdict(run_id, "pass")
    run = history.runs.get("last")
    assert {name: getattr(run, name) for name in given} == given
    assert (run.state, run.verdict, run.url) == ("finished", "pass", "http://host:1/v1")
    assert run.context == {"restore": {"chunk": 4}, "change": None}
    assert run.versions.keys() >= {"stepdeck", "python", "platform"}
    assert not list(history.path.parent.glob("*.lock"))


def test_last_is_the_run_started_or_resumed_most_recently(history):
    first, second = (history.runs.create("recipe", name) for name in ("100%", "other"))
    history.runs.finish(first, state="interrupted")
    assert history.runs.get(" LAST ").run_id == second
    history.runs.resume(first)
    assert [run.run_id for run in history.runs.list()] == [first, second]
    assert [run.run_id for run in history.runs.list(search="%")] == [first]


@pytest.mark.parametrize(
    ("run", "cause"),
    [("last", "no runs yet"), ("7", "no run 7"), ("x", "give an id"), ("9" * 30, "give an id")],
)
def test_a_run_that_is_not_there(history, run, cause):
    with pytest.raises(BadInput, match=cause):
        history.runs.get(run)


def test_a_killed_owner_is_noticed_and_its_run_can_resume(history):
    command = [sys.executable, "-c", OWNER, str(history.path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        assert history.runs.get(1).state == "running"
        with pytest.raises(Busy, match="still being run"):
            history.runs.resume(1)
        owner.kill()
    assert history.runs.get(1).state == "interrupted"
    assert history.events.event_gaps(1) == [EventGap("b1", 6, None)]
    history.runs.resume(1)
    history.events.store(1, boot(), steps(9, 10), after=8)
    history.runs.finish(1)
    assert history.runs.get(1).state == "finished"
    assert history.events.event_gaps(1) == [EventGap("b1", 6, 8)]


def test_a_shared_run_ends_with_its_last_owner(history):
    run_id = history.runs.create("recording", "live")
    with History(history.path) as other:
        other.runs.resume(run_id, shared=True)
        history.runs.finish(run_id)
        assert history.runs.get(run_id).state == "running"
        other.runs.finish(run_id)
    assert history.runs.get(run_id).state == "finished"


def test_a_trial_comes_back_whole_and_a_second_try_replaces_it(history):
    run_id = history.runs.create("recipe", "ab")
    history.events.store(run_id, boot(), steps(1, 9), after=0)
    place = {"cell": "c", "arm": "a", "repeat": 0}
    history.trials.add(run_id, StoredTrial(**place, valid=False, ranges=[Range("b1", 1, 3)]))
    trial = StoredTrial(
        **place,
        valid=True,
        problems=["saturated"],
        metrics={"steps": 6, "ttft_p50_ms": None},
        policy={"chunk": 8},
        detail={"lengths": [1, 2]},
        ranges=[Range("b1", 4, 9)],
    )
    sent = [ClientRequest(client_id="x", due_s=0.5, ttft_ms=12.5, outcome="completed")]
    trial.trial_id = history.trials.add(run_id, trial, sent)
    assert history.trials.of(run_id) == [trial]
    assert history.database.rows("SELECT client_id, ttft_ms FROM requests") == [("x", 12.5)]
    assert [history.events.policy_at("b1", seq) for seq in (2, 3)] == [None, {"chunk": 8}]
    assert [history.trials.at("b1", seq) for seq in (3, 4)] == [None, ("c", "a", 0)]


@pytest.mark.parametrize(
    ("kind", "cell", "observed"),
    [
        ("replay", {}, 1),
        ("capacity", {"run": "1"}, 1),
        ("tune", {"run": "1"}, 1),
        ("capacity", {"path": "trace.csv"}, 3),
        ("recipe", {"run": "1"}, 3),
        ("switchback", {}, 3),
    ],
)
def test_last_passes_over_a_test_that_replayed_a_run(history, kind, cell, observed):
    runs = history.runs
    runs.create("recording", "traffic")
    runs.create("recipe", "between")
    runs.create(kind, "test", recipe={"cells": [cell]})
    assert runs.get(runs.observed("last")).run_id == observed
    assert (runs.get("last").run_id, runs.observed(3)) == (3, 3)


def test_last_passes_over_a_switchback_once_a_recording_has_later_traffic(history):
    runs, store = history.runs, history.events.store
    store(recording := runs.create("recording", "traffic"), boot(), steps(1, 8), after=0)
    store(switchback := runs.create("switchback", "test"), boot(), steps(5, 8), after=4)
    store(recording, boot("another server"), steps(1, 20), after=0)
    assert runs.get(runs.observed("last")).run_id == switchback
    store(recording, boot(), steps(9, 12), after=8)
    assert runs.get(runs.observed("last")).run_id == recording
    assert runs.get("last").run_id == switchback
