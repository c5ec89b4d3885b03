import json
import tracemalloc

import pytest

from engine_bridge.protocol.errors import BadInput
from recipes.load.datasets import text
from recipes.load.workloads import limits
from recipes.runner.loads import Loads
from storage.history import History
from tests.recipes.shortcuts import COST, closed, recipe, run, simulate


def peak_bytes(cell):
    """To read a cell and answer each of its requests."""
    tracemalloc.start()
    try:
        workload = Loads(None, None).of(recipe(cell).cells[0], 0).workload()
        calls = workload.start()
        while calls:
            calls[0].output_tokens, calls[0].ending = 1, "completed"
            calls = workload.ended(calls[0], 0.0)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_long_conversations_take_memory_in_step_with_their_turns(tmp_path):
    turn = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]
    (path := tmp_path / "chat.json").write_text(json.dumps({"conversations": turn * 5000}))
    assert peak_bytes({"kind": "prompts", "path": str(path), "turns": 1000}) < 12 * 2**20
    assert peak_bytes(closed(count=1, turns=1000)) < 3 * 2**20


TOO_MUCH = {
    "eight cells of a million": (closed(list(range(1, 9)), count=10**6), {}, "5,000,000 requests"),
    "many small trials": (closed(list(range(1, 99)), count=1), {"repeats": 9999}, "100,000 trials"),
    "long outputs": (closed(output=2**24, count=33), {}, "output tokens; lower count"),
}


@pytest.mark.parametrize(("cell", "keys", "message"), TOO_MUCH.values(), ids=TOO_MUCH)
def test_a_run_that_would_not_fit_is_refused_before_it_begins(tmp_path, cell, keys, message):
    with pytest.raises(BadInput, match=message):
        run(tmp_path, recipe(cell, **keys), simulate=COST)
    with History(tmp_path / "history.db") as history:
        assert history.runs.list() == []


def test_prompts_are_bounded_while_open_and_while_held(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_BYTES", 1000)
    assert simulate(closed(100, count=9)).trials[0].valid
    with pytest.raises(BadInput, match="lower the cell's concurrency"):
        simulate(closed(100, count=9, concurrency=2))
    monkeypatch.setattr(text, "MAX_HELD_CHARS", 10)
    (path := tmp_path / "lines").write_text("Four\n" * 3)
    with pytest.raises(BadInput, match=r"line 3: .* set count"):
        simulate({"kind": "prompts", "path": str(path)})
