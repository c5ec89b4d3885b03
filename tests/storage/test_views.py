import pytest

from engine_bridge.protocol.events import StepEvent
from engine_bridge.telemetry.metrics import METRICS
from recipes.stored import StoredRun
from storage.db.records import ClientRequest, Range, StoredTrial
from storage.inspect.query import EXAMPLES, columns_of
from tests.storage.made import boot, record, request, rows, step


@pytest.fixture
def recipe_run(history):
    """A warm-up, then a trial with one request served, one cut off and one refused at the door."""
    served = {"client_id": "served", "user": "ann"}
    events = [
        step(output_tokens=100),
        request("arrival", "a", 1.0, **served),
        request("admission", "a", 1.25, **served),
        step(start=1.25, prompts={"a": 20}, decodes=0, output_tokens=1),
        request("first_token", "a", 1.5, output_tokens=1, **served),
        request("retraction", "a", 1.6, output_tokens=1, **served),
        request("admission", "a", 1.7, output_tokens=1, **served),
        step(start=1.7, output_tokens=4),
        request("end", "a", 2.5, output_tokens=5, outcome="length", **served),
        request("arrival", "b", 3.0),
    ]
    run_id, span = record(history, events, "recipe", boot())
    trial = StoredTrial(
        cell="c",
        arm="auto",
        repeat=1,
        valid=True,
        metrics={"output_tokens_per_s": 9.5},
        ranges=[Range(span.boot_id, 2, 10)],
    )
    sent = [
        ClientRequest(client_id="served", due_s=0, ttft_ms=510, e2e_ms=1510, outcome="completed"),
        ClientRequest(client_id="refused", due_s=1, prompt_tokens=30, outcome="rejected"),
    ]
    history.trials.add(run_id, trial, sent)
    return run_id


def test_steps_carry_their_trial(history, recipe_run):
    sql = "SELECT arm, repeat, sum(output_tokens) FROM steps WHERE run_id = 1 GROUP BY 1"
    assert rows(history, sql) == [(None, None, 100), ("auto", 1, 5)]


def test_a_request_has_one_row_with_both_sides_of_it(history, recipe_run):
    sql = (
        "SELECT request_id, client_id, arm, outcome, finish_reason, prompt_tokens, output_tokens,"
        " retractions, queue_ms, ttft_ms FROM requests ORDER BY 1"
    )
    assert rows(history, sql) == [
        (None, "refused", "auto", "rejected", None, 30, None, None, None, None),
        ("a", "served", "auto", "completed", "length", 20, 5, 1, 250, 510),
        ("b", None, "auto", None, None, 20, None, 0, None, None),
    ]
    assert rows(history, "SELECT request_id FROM requests WHERE user = 'ann'") == [("a",)]


def test_a_run_that_overlaps_another_has_its_own_rows(history, recipe_run):
    whole, early = (history.runs.create("recording", name) for name in ("whole", "early"))
    events = history.events.read(Range("b1", 1, 10))
    history.events.store(whole, boot(), events, after=0)
    history.events.store(early, boot(), events[:5], after=0)
    sql = "SELECT outcome, ttft_ms, tpot_ms, e2e_ms FROM requests WHERE request_id = 'a' AND run_id"
    assert rows(history, f"{sql} = {whole}") == [("completed", 500, 250, 1500)]
    latencies = StoredRun(history, whole).windows.whole.latencies
    found = [
        (latencies[name].count, latencies[name].longest)
        for name in ("queue", "ttft", "tpot", "e2e")
    ]
    assert found == [(1, 250), (1, 500), (1, 250), (1, 1500)]
    assert rows(history, f"{sql} = {early}") == [(None, 500, None, None)]
    assert rows(history, "SELECT run_id, count(*) FROM steps GROUP BY 1") == [
        (1, 3),
        (2, 3),
        (3, 2),
    ]
    assert rows(history, "SELECT count(*) FROM step_events") == [(3,)]


def test_trial_metrics_are_columns_and_unmeasured_is_null(history, recipe_run):
    assert rows(history, "SELECT output_tokens_per_s, stall_p99_ms FROM trials") == [(9.5, None)]
    assert set(columns_of(history, "trials")) >= METRICS.keys()


def test_every_step_field_is_a_column(history):
    assert set(columns_of(history, "steps")) >= {*StepEvent.__struct_fields__, "run_id", "boot_id"}


@pytest.mark.parametrize("sql", EXAMPLES.values(), ids=EXAMPLES)
def test_examples_run(history, recipe_run, sql):
    assert all(len(row) > 1 for row in rows(history, sql))


@pytest.mark.parametrize("view", ["steps", "requests", "policy_changes", "samples", "gaps"])
def test_one_runs_rows_are_found_without_reading_the_others(history, view):
    plan = [
        row[3] for row in rows(history, f"EXPLAIN QUERY PLAN SELECT * FROM {view} WHERE run_id = 1")
    ]
    assert not [line for line in plan if line.split()[:2] in (["SCAN", "e"], ["SCAN", "o"])]
    assert not [line for line in plan if line.endswith("KEY (boot=?)") and line[7] in "eo"]
    assert any("run_id=?" in line for line in plan)
