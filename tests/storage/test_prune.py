import time

import pytest

from engine_bridge.protocol.errors import Busy
from storage.capture.prune import delete_runs, drop_old_recordings
from storage.capture.recording import Recording
from storage.db.records import ClientRequest, Range, StoredTrial
from tests.storage.made import boot, record, rows, step, steps, stored_metrics

DAY_S = 86_400


def test_deleting_a_run_keeps_the_events_that_another_covers(history, small_blocks):
    recording, _ = record(history, steps(1, 5000), source=boot())
    recipe = history.runs.create("recipe", "inside")
    trial = StoredTrial(cell="c", arm="a", repeat=0, valid=True, ranges=[Range("b1", 100, 299)])
    history.trials.add(recipe, trial, [ClientRequest(client_id="x", due_s=0, outcome="failed")])
    history.runs.finish(recipe)
    size = history.database.size_bytes()
    delete_runs(history, [recording])
    assert rows(history, "SELECT min(seq), max(seq), count(*) FROM step_events") == [
        (100, 299, 200)
    ]
    assert stored_metrics(history, recipe)["steps"] == 200
    assert history.events.event_gaps(recipe) == []
    assert history.database.size_bytes() < size / 2
    delete_runs(history, [recipe])
    names = "SELECT name FROM sqlite_master WHERE type = 'table' AND name != 'sqlite_sequence'"
    assert not [name for (name,) in rows(history, names) if rows(history, f"SELECT * FROM {name}")]
    assert history.runs.create("recipe", "next") == 3


def test_a_running_run_stops_the_whole_deletion(history):
    ended, _ = record(history, steps(1, 3))
    with pytest.raises(Busy, match="run 2 is still running"):
        delete_runs(history, [ended, history.runs.create("recording", "live")])
    assert len(history.runs.list()) == 2


def test_retention_drops_only_what_unlabelled_recordings_hold(history):
    long_ago = {"started_unix": time.time() - 10 * DAY_S}
    for kind, label in [("recording", None), ("recording", "keep"), ("recipe", None)]:
        record(history, steps(1, 3), kind, boot(f"{kind} {label}", **long_ago), label=label)
    with history.database.write() as connection:
        connection.execute("UPDATE run_records SET ended_unix = ?", (long_ago["started_unix"],))
    daily = [step(day + 1, start=(day + 0.5) * DAY_S) for day in range(10)]
    live = Recording(history, [live_boot := boot("live", **long_ago)])
    live.store(live_boot, daily)
    drop_old_recordings(history, 3 * DAY_S)
    live.store(live_boot, daily)  # a recorder that starts again meets them in the engine's ring
    counts = "SELECT run_id, min(seq), count(*) FROM steps GROUP BY 1"
    assert rows(history, counts) == [(2, 1, 3), (3, 1, 3), (4, 8, 3)]
    assert rows(history, "SELECT count(*), (SELECT count(*) FROM gaps) FROM step_events") == [
        (9, 0)
    ]
