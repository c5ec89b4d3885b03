import csv
import io
import json
from collections import Counter

import pytest

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import PolicyEvent
from engine_bridge.protocol.samples import Sample
from storage.db.records import StoredTrial
from storage.exchange.export import export, replacing
from tests.storage.made import boot, record, request, step, steps


def exported(history, run_id, format, view=None):
    export(history, run_id, format, file := io.StringIO(newline=""), view)
    return file.getvalue()


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", "  =1", "＝1"])
def test_csv_keeps_formulas_as_text(history, text):
    run_id, _ = record(history, [request("arrival", 'a,"b"\nc', -1.5, client_id=text)])
    (row,) = csv.DictReader(io.StringIO(exported(history, run_id, "csv", "requests"), newline=""))
    assert (row["client_id"], row["request_id"]) == (f"'{text}", 'a,"b"\nc')
    assert (row["arrived_at"], row["ttft_ms"]) == ("-1.5", "")


def test_json_lines_hold_one_runs_rows_with_their_types(history):
    record(history, steps(1, 5))
    run_id, _ = record(history, [step(prompts={"a": 7})])
    (row,) = map(json.loads, exported(history, run_id, "jsonl").splitlines())
    assert row["prefills"] == [{"request_id": "a", "start": 0, "tokens": 7}]
    assert row["contended"] is True and row["memory_bytes"] is None


def test_a_run_with_no_steps_gives_its_samples(history):
    run_id, _ = record(history, [Sample(time=0, running=2)])
    row = json.loads(exported(history, run_id, "jsonl"))
    assert (row["running"], row["kv_usage"]) == (2, None)


def test_a_perfetto_trace_has_steps_requests_and_trials_one_after_another(history):
    run_id = history.runs.create("recipe", "ab")
    for arm in ("off", "auto"):
        writer = history.events.writer(run_id, boot(arm, simulated=True))
        writer.add(
            [
                request("arrival", "a", 5.0),
                request("admission", "a", 5.1),
                step(start=5.1, ms=400, decodes=0, prompts={"a": 20}),
                request("first_token", "a", 5.5),
                PolicyEvent(
                    time=6, before={"x": 1, "y": 1}, after={"x": 1, "y": 2}, policy_version=1
                ),
            ]
        )
        history.trials.add(
            run_id, StoredTrial(cell="c", arm=arm, repeat=0, valid=True, ranges=[writer.flush()])
        )
    marks = json.loads(exported(history, run_id, "perfetto"))["traceEvents"]
    slices = [(m["pid"], m["name"], m["ts"], m["dur"]) for m in marks if m["ph"] == "X"]
    assert slices == [
        (1, "c off #0", 0, 1_000_000),
        (1, "prefill", 100_000, 400_000),
        (2, "c auto #0", 1_000_000, 1_000_000),
        (2, "prefill", 1_100_000, 400_000),
    ]
    begun, ended = (Counter(m["name"] for m in marks if m["ph"] == end) for end in "be")
    assert begun == ended == {"queue": 2, "prefill": 2, "decode": 2}
    assert [m["args"] for m in marks if m["ph"] == "i"] == [{"y": 2}] * 2
    assert marks[0]["args"] == {"name": "c off #0 (simulated)"}


def test_a_failed_export_leaves_the_file_that_was_there(history, tmp_path):
    (folder := tmp_path / "out").mkdir()
    (path := folder / "steps.csv").write_text("mine")
    with pytest.raises(BadInput, match="did you mean 'steps'"), replacing(path) as file:
        export(history, 1, "csv", file, "step")
    assert [(one.name, one.read_text()) for one in folder.iterdir()] == [("steps.csv", "mine")]
    for target, cause in [(history.path, "is a database"), (folder / "no" / "a", "cannot write")]:
        with pytest.raises(BadInput, match=cause), replacing(target):
            pass
