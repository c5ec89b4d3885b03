import pytest

from engine_bridge.protocol.errors import BadInput
from recipes.datasets.traces import read_trace
from recipes.stored import StoredRun
from storage.exchange.export import export
from storage.history import History
from tests.recipes.shortcuts import COST, rate, recipe, run


def rows(trace):
    return [(round(r.at_s, 4), r.prompt_tokens, r.output_tokens, r.max_tokens) for r in trace]


@pytest.fixture
def history(tmp_path):
    cell = rate(2, 3, prompt=100, output=1, max_tokens=50)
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
    assert rows(read_trace(tmp_path / "requests")) == rows(StoredRun(history, 1).traffic())


def test_an_export_of_steps_is_not_taken_for_requests(history, tmp_path):
    with (tmp_path / "steps").open("w", newline="") as file:
        export(history, 1, "csv", file, "steps")
    with pytest.raises(BadInput, match="--view requests"):
        read_trace(tmp_path / "steps")


def test_a_run_with_no_requests(history):
    with pytest.raises(BadInput, match="run 2 has no requests"):
        StoredRun(history, history.runs.create("recording", "quiet")).traffic()
