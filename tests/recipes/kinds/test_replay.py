"""Replays of a recording that was made in virtual time, so that the truth is known."""

import msgspec
import pytest

from engine_bridge.client.engine import EngineClient
from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import PolicyEvent, StepEvent
from recipes.kinds.replay.running import run_replay
from recipes.kinds.tuning import recorded
from recipes.reports.content.runs import actionable_report
from recipes.results.notes import to_plain
from recipes.runner.progress import ProgressReporter
from recipes.stored import StoredRun
from tests.engine_bridge.simulated import SimulatedEngine
from tests.recipes.shortcuts import compared, trial_of
from tests.storage.conftest import history  # noqa: F401
from tests.storage.made import record, steps


@pytest.fixture(scope="module")
def status(start_module_engine):
    with EngineClient(start_module_engine(max_chunk=2048)) as client:
        return client.status()


@pytest.fixture
def replay(history, status):  # noqa: F811
    """Three streams that outlast the recording, beside long prompts that come back cached."""
    served, events = SimulatedEngine(), []
    take = served.engine.take_events
    served.engine.take_events = lambda: events.extend(take()) or []
    served.start_decodes(3)
    for turn in range(12):
        served.send([turn // 2 + 100] * (1500 + 300 * (turn // 2)), max_tokens=5 + 9 * turn)
        served.run(50)
    record(history, events, source=Boot.of(status, "http://127.0.0.1:1"))
    return lambda source, **change: run_replay(source, change, history, ProgressReporter())


@pytest.mark.parametrize("source", ["1", "1@3..7"])
def test_the_baseline_is_what_was_recorded_and_the_change_is_simulated(replay, history, source):  # noqa: F811
    result = replay(source, step_ms=30)
    truth = recorded.read_recorded(StoredRun(history, source)).metrics
    for metric in ("ttft_p99_ms", "itl_p50_ms", "itl_p99_ms", "stall_max_ms", "stall_total_ms"):
        slack_ms = 12 * metric.startswith("ttft")  # an arrival may fall elsewhere in a step
        expected = pytest.approx(truth[metric], rel=0.02, abs=slack_ms)
        assert trial_of(result, "current").metrics[metric] == expected
    assert compared(result, "stall_max_ms").value == pytest.approx(30, rel=0.05)
    notes = "\n".join(result.notes)
    assert result.simulated
    assert "simulated against recorded: TTFT p50" in notes
    assert "each request shares just its cached tokens" in notes
    assert "Warning" not in notes
    assert to_plain(StoredRun(history, "last").result()) == to_plain(result)
    assert actionable_report(history, result.run_id).change == {"step_ms": 30}


def test_last_is_the_recording_however_often_it_was_replayed(replay, history):  # noqa: F811
    for source, pinned in [("last", "1"), ("last", "1"), (" LAST@3..7", "1@")]:
        run = StoredRun(history, replay(source, step_ms=30).run_id)
        assert run.context.replayed.startswith(pinned)


def test_current_is_the_policy_after_the_last_switch(replay, history, status):  # noqa: F811
    events = list(history.events.scan(StoredRun(history, 1).spans[0]))
    before = status.policy
    after = before | {"chunk": 128}
    switch = PolicyEvent(time=events[-1].time, before=before, after=after, policy_version=1)
    source = Boot.of(msgspec.structs.replace(status, boot_id="later"), "http://127.0.0.1:1")
    record(history, [*events, switch], source=source)
    result = replay("2", short_first=3)
    assert trial_of(result, "current").policy["chunk"] == 128
    assert "under the policy of that time, simulated against recorded" in " ".join(result.notes)
    assert result.advice["short_first=3"].evidence


@pytest.mark.parametrize("switched", [False, True])
def test_a_replay_that_misses_the_recording_gives_no_advice(replay, history, status, switched):  # noqa: F811
    events = list(history.events.scan(StoredRun(history, 1).spans[0]))
    paused = [e for e in events if isinstance(e, StepEvent) and e.step_class == "stall"][4]
    for event in events[events.index(paused) + 1 :]:
        event.time += 4
        if isinstance(event, StepEvent):
            event.started_at += 4
    paused.time, paused.duration_ms = paused.time + 4, paused.duration_ms + 4000
    if switched:
        before, after = status.policy, status.policy | {"short_first": 1}
        events += [PolicyEvent(time=events[-1].time, before=before, after=after, policy_version=1)]
    source = Boot.of(msgspec.structs.replace(status, boot_id="later"), "http://127.0.0.1:1")
    record(history, events, source=source)
    run_id = replay("2", step_ms=30).run_id
    advice = StoredRun(history, run_id).result().advice["step_ms=30"]
    assert (advice.action, advice.evidence) == ("rerun", [])
    assert advice.text.startswith("No advice: the simulation does not reproduce the recording.")
    assert "for a recorded 4." in advice.text


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"chunk": 64, "kv_tokens": 4096}, "cannot test kv_tokens"),
        ({"routing": "prefix"}, "no effect on one replica"),
        ({"fair_share": True}, "has one tenant"),
        ({"replicas": 1}, "replicas=1 was already in force"),
        ({"short_first": 0}, "short_first=0 was already in force"),
    ],
)
def test_a_change_that_a_replay_cannot_answer_is_refused(replay, history, change, why):  # noqa: F811
    with pytest.raises(BadInput, match=why):
        replay("1", **change)
    assert len(history.runs.list()) == 1


def test_a_long_recording_is_cut_to_its_end_and_says_so(replay, monkeypatch):
    monkeypatch.setattr(recorded, "LAST_EVENTS", 200)
    result = replay("1", chunk=4096)
    assert 150 < trial_of(result, "current").metrics["steps"] < 210
    assert "only the end of run 1" in " ".join(result.notes)
    assert "would refuse this change: chunk 4096 is beyond" in " ".join(result.notes)


def test_a_run_with_no_requests_is_refused(replay, history):  # noqa: F811
    record(history, steps(1, 20))
    with pytest.raises(BadInput, match="run 2 has no requests to replay"):
        replay("2", chunk=8)
