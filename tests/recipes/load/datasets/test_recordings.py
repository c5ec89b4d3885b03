import pytest

from engine_bridge.protocol.errors import BadInput
from recipes.load.datasets.traces import read_trace
from recipes.stored import StoredRun
from storage.exchange.export import export
from storage.history import History
from tests.recipes.shortcuts import COST, rate, recipe, run


def rows(trace):
    return [(round(r.at_s, 4), r.prompt_tokens, r.output_tokens, r.max_tokens) for r in trace]


@pytest.fixture
def history(tmp_path):
    cell = rate(2, 3, prompt=100, output=1, max_tokens=50, priority=-2, priority_share=0.3)
    run(tmp_path, recipe(cell, arms={"a": {}, "b": {"chunk": 512}}), simulate=COST)
    with History(tmp_path / "history.db") as history:
        yield history


def test_trials_follow_one_another_and_keep_both_lengths(history):
    last_reply = (10.7 + 3.5 + 100 * 0.0613) / 1000
    times = [0, 0.5, 1, *(1 + last_reply + offset for offset in (0, 0.5, 1))]
    assert rows(StoredRun(history, "last").traffic()) == [
        (round(at, 4), 100, 1, 50) for at in times
    ]


@pytest.mark.parametrize("format", ["csv", "jsonl"])
def test_an_export_is_the_same_trace(history, tmp_path, format):
    with (tmp_path / "requests").open("w", newline="") as file:
        export(history, 1, format, file, "requests")
    exported, stored = read_trace(tmp_path / "requests"), StoredRun(history, 1).traffic()
    assert rows(exported) == rows(stored)
    assert list(exported.priorities) == list(stored.priorities)
    assert sorted(row.priority for row in stored) == [-2, -2, 0, 0, 0, 0]


def test_a_chat_that_gave_no_max_tokens_is_replayed_without_the_whole_context(history):
    with history.database.connection() as connection:
        connection.execute("UPDATE request_events SET open_ended = (priority = 0)")
    assert {(r.priority, r.max_tokens) for r in StoredRun(history, 1).traffic()} == {
        (0, 1),
        (-2, 50),
    }


def test_an_export_of_steps_is_not_taken_for_requests(history, tmp_path):
    with (tmp_path / "steps").open("w", newline="") as file:
        export(history, 1, "csv", file, "steps")
    with pytest.raises(BadInput, match="--view requests"):
        read_trace(tmp_path / "steps")


def test_a_run_with_no_requests(history):
    with pytest.raises(BadInput, match="run 2 has no requests"):
        StoredRun(history, history.runs.create("recording", "quiet")).traffic()
