import pytest

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import PolicyEvent
from recipes.stored import StoredRun
from storage.inspect.query import VIEWS
from storage.inspect.timed_ranges import view_of
from tests.storage.made import record, request, rows, step


@pytest.fixture
def recording(history):
    """Each second a request arrives, a step runs, and the request before it ends."""
    events = []
    for n in range(10):
        events += [request("arrival", f"r{n}", n), step(n, start=n + 0.1, running=2 if n else 1)]
        if n:
            events.append(request("end", f"r{n - 1}", n + 0.5, output_tokens=n, outcome="stop"))
        if n in (1, 4):
            events.append(PolicyEvent(time=n + 0.6, before={}, after={"n": n}, policy_version=n))
    record(history, events)


@pytest.mark.parametrize("text", ["1@3..6", "last@1000000003..1000000006"])
def test_a_range_has_its_own_steps_switches_and_arrivals(history, recording, text):
    part = StoredRun(history, text)
    metrics = part.result().trials[0].metrics
    assert (metrics["steps"], metrics["duration_s"], part.windows.whole.outcomes) == (
        3,
        3,
        {"stop": 3},
    )
    assert (part.first_policy(), [switch.after for switch in part.switches]) == (
        {"n": 1},
        [{"n": 4}],
    )
    source = view_of(history, "requests", 1, part.part)
    whole_lives = [("r3", 4), ("r4", 5), ("r5", 6)]
    assert rows(history, f"SELECT request_id, output_tokens FROM {source}") == whole_lives
    assert len(part.traffic()) == 3
    assert StoredRun(history, part.pinned).spans == part.spans


@pytest.mark.parametrize("view", VIEWS)
def test_a_range_over_everything_has_the_whole_runs_rows(history, recording, view):
    history.events.mark_cut(1, "boot-of-1")
    source = view_of(history, view, 1, StoredRun(history, "1@0..").part)
    assert rows(history, f"SELECT * FROM {source}") == rows(history, f"SELECT * FROM {view}")


def test_a_range_outside_its_run_says_when_the_run_was(history, recording):
    with pytest.raises(BadInput, match=r"nothing in the range 1@1h\.\.: it runs from 2001-09"):
        StoredRun(history, "1@1h..")
