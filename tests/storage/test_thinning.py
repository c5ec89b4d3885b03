import random
import time

import pytest

from engine_bridge.core.engine import Engine
from engine_bridge.protocol.events import RequestEvent
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import load_cost
from engine_bridge.simulator.executor import SimulatedExecutor
from engine_bridge.step.request import NewRequest
from engine_bridge.support.clocks import VirtualClock
from engine_bridge.support.times import BootTime
from engine_bridge.telemetry.metrics import metrics_of
from storage.capture.housekeeping import Housekeeper, Keeping
from storage.capture.prune import drop_old_recordings
from storage.db.events import StepsThinned
from storage.history import History
from storage.inspect.gaps import longest_gaps
from storage.inspect.story import request_story
from storage.inspect.timed_ranges import timed_ranges
from storage.inspect.windows import StoredWindows, count_steps
from tests.storage.made import boot, record, rows, steps

AGE_S = 10_000  # of the boot


def traffic():
    """Over two blocks of a simulated engine's events."""
    clock, policy, draw = VirtualClock(), Policy(max_num_seqs=4), random.Random(0)
    executor = SimulatedExecutor(load_cost("rtx5090-qwen35"), EngineOptions(), policy, clock)
    engine = Engine(executor, policy, clock)
    for number in range(340):
        prompt = [number] * int(draw.lognormvariate(5.5, 1.2) + 1)
        engine.add(NewRequest(f"r{number}", prompt, draw.randrange(100, 700)))
        while engine.status().waiting:
            engine.step()
    while not engine.idle:
        engine.step()
    events = engine.take_events()
    for event in events:
        if isinstance(event, RequestEvent):
            event.user = f"tenant-{int(event.request_id[1:]) % 3}"
    return events


def thin(history, age_s=1):
    keeper = Housekeeper(history, Keeping(steps_s=age_s))
    keeper.start()
    keeper.stop()
    assert keeper.problem is None


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """One recording twice: whole, and thinned."""
    folder, events, source = tmp_path_factory.mktemp("thin"), traffic(), boot()
    source.started_unix = time.time() - AGE_S
    with History(folder / "whole.db") as whole, History(folder / "thinned.db") as thinned:
        for history in (whole, thinned):
            history.digests.keep(record(history, events, source=source)[1])
        thin(thinned)
        yield whole, thinned


def part_of(history, since, until):
    return timed_ranges(history, history.events.ranges(1), BootTime(since), BootTime(until))


def test_most_steps_go_and_the_file_shrinks_but_every_step_is_counted(pair):
    whole, thinned = pair
    totals = "SELECT count(*), sum(output_tokens) FROM steps"
    (everything,), (held,) = rows(whole, totals), rows(thinned, totals)
    (gone,) = rows(thinned, "SELECT sum(steps), sum(output_tokens) FROM thinned")
    assert (held[0] + gone[0], held[1] + gone[1]) == everything
    assert held[0] < everything[0] / 4 and thinned.size_bytes() < whole.size_bytes() / 2
    assert rows(thinned, "SELECT * FROM requests") == rows(whole, "SELECT * FROM requests")
    assert rows(thinned, "SELECT * FROM gaps") == []


@pytest.mark.parametrize("ends", [(0, 1e6), (20, 50), (23.4, 41.7), (31, 32), (55, 1e6)])
def test_a_range_of_thinned_time_has_the_figures_of_the_time_that_it_reports(pair, ends):
    whole, thinned = pair
    (cut,) = part = part_of(thinned, *ends)
    assert cut.start <= max(ends[0], 1) < cut.start + 10
    same = part_of(whole, cut.start, cut.end if ends[1] < 1e6 else 1e6)
    ours, theirs = StoredWindows(thinned, 1, part), StoredWindows(whole, 1, same)
    for name, value in metrics_of(theirs.whole).items():
        assert metrics_of(ours.whole)[name] == (value and pytest.approx(value, rel=0.01)), name
    assert ours.whole.sums.output_tokens == theirs.whole.sums.output_tokens
    assert count_steps(thinned, ours.spans) == count_steps(whole, theirs.spans)
    assert sum(window.sums.steps for window in ours.cut(5)) == theirs.whole.sums.steps
    for name in ("caused_ms", "suffered_ms"):
        assert ours.digest.requests[name].sum() == pytest.approx(theirs.digest.requests[name].sum())
    assert longest_gaps(thinned, ours.spans) == longest_gaps(whole, theirs.spans)


def test_a_long_list_of_gaps_ends_before_it_would_be_wrong(pair):
    true, listed = (longest_gaps(h, [part_of(h, 20, 30)[0].span], limit=150) for h in pair)
    assert 20 <= len(listed) < 150
    assert [gap.gap_ms for gap in listed] == [gap.gap_ms for gap in true[: len(listed)]]


def test_what_needs_every_step_says_so(pair):
    whole, thinned = pair
    with pytest.raises(StepsThinned, match="--keep-steps has thinned"):
        list(thinned.events.scan(thinned.events.ranges(1)[0]))
    true, told = request_story(whole, "r50"), request_story(thinned, "r50")
    assert told.steps_thinned and not true.steps_thinned
    assert (told.ttft_ms, told.e2e_ms, told.stalled_ms) == (
        true.ttft_ms,
        true.e2e_ms,
        true.stalled_ms,
    )
    assert [phase.spent_on for phase in told.phases] == [
        [work for work in phase.spent_on if "prompt" in work.kind] for phase in true.phases
    ]


def test_only_old_steps_of_unlabelled_recordings_are_thinned_and_retention_drops_their_totals(
    history,
):
    began = time.time() - AGE_S
    for kind, label in [("recording", None), ("recording", "keep"), ("recipe", None)]:
        source = boot(f"{kind} {label}", started_unix=began)
        record(history, steps(1, 17_000), kind, source, label=label)
    thin(history, AGE_S - 100)  # the first block ends after 164 s
    assert rows(history, "SELECT * FROM thinned") == []
    thin(history, AGE_S - 200)
    assert rows(history, "SELECT DISTINCT run_id FROM thinned") == [(1,)]
    drop_old_recordings(history, time.time() - began - 85)
    (span,) = history.events.ranges(1)
    assert 8000 <= span.first_seq <= 8500
    assert count_steps(history, [span]) == 17_001 - span.first_seq
    assert history.database.value("SELECT min(time) FROM thinned_steps") == 80
