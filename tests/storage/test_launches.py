"""A prompt step's launch is booked to that prompt, by every reader.

h100/ has recordings of vLLM under async scheduling on an H100: the first events of three, and a
whole history in format 2. Only dense-device-timed has device times.
"""

import lzma
import sqlite3
from contextlib import closing
from functools import cache
from itertools import pairwise
from pathlib import Path
from statistics import median

import msgspec
import pytest
from msgspec.structs import replace

from engine_bridge.protocol.events import Event, StepEvent
from engine_bridge.telemetry.gaps import LongestGaps
from engine_bridge.telemetry.launches import as_worked, book_all
from recipes.judge.slices import Slice, Slicer
from recipes.monitor.gap_groups import gap_remedy
from recipes.monitor.state import State
from recipes.monitor.updates import Begin, Page
from recipes.stored import StoredRun
from storage.history import History
from storage.inspect.gaps import longest_gaps
from storage.inspect.story import request_story
from tests.engine_bridge.simulated import SimulatedEngine
from tests.storage.made import boot, record, request, rows, step, step_metrics, stored_metrics

H100 = Path(__file__).with_name("h100")
RECORDINGS = ("hybrid", "experts", "dense-device-timed")


@cache
def unpacked(name):
    return lzma.decompress((H100 / f"{name}.xz").read_bytes())


def recorded(name):
    return msgspec.json.Decoder(Event).decode_lines(unpacked(f"{name}.jsonl"))


def steps_in(events):
    return [event for event in events if isinstance(event, StepEvent)]


def in_turn(*work, pause_s=0.0):
    """Steps from (host ms, prompt tokens, more fields), each begun `pause_s` after the last."""
    steps = []
    for number, (ms, tokens, *fields) in enumerate(work):
        start = steps[-1].time + pause_s if steps else 0.0
        prompts = tokens and {f"p{number}": tokens}
        steps.append(step(start=start, ms=ms, prompts=prompts, step=number, **dict(*fields)))
    return steps


def work_ms(steps):
    book_all(steps)
    return pytest.approx([each.work_ms for each in steps])


@pytest.mark.parametrize("name", RECORDINGS)
def test_every_long_gap_just_before_a_prompt_step_names_that_prompt(history, name):
    _, span = record(history, events := recorded(name))
    steps = steps_in(events)
    long_ms = 2.5 * median(each.duration_ms for each in steps if not each.prefill_tokens)
    gaps = {g.seq: g for g in longest_gaps(history, [span], limit=200) if g.gap_ms > long_ms}
    found = [
        (gaps[before.seq], after)
        for before, after in pairwise(steps)
        if before.seq in gaps and after.prefill_tokens and not before.prefill_tokens
    ]
    assert len(found) >= 10
    assert all((gap.cause, gap.prompts) == ("prompt", after.prefills) for gap, after in found)
    assert all(gap.filled_by.startswith("launching ") for gap, _ in found)
    assert "decode" not in {gap.cause for gap in gaps.values()}


def test_host_times_alone_come_near_the_devices():
    steps = [each for each in steps_in(recorded("dense-device-timed")) if each.execute_ms]
    host = [replace(each, execute_ms=each.duration_ms) for each in steps]
    book_all(host)

    def error_ms(field):
        pairs = zip(host, steps, strict=True)
        return sum(abs(getattr(ours, field) - real.execute_ms) for ours, real in pairs)

    assert error_ms("work_ms") < 0.6 * error_ms("duration_ms")


def test_between_prompt_steps_a_launch_is_told_from_the_devices_time():
    """As on the expert model: launches of 68 ms, and a long prompt that keeps the device busy."""
    learned = [(24, 0), (24, 0), (68, 0), (220, 8000), (24, 0), (68, 0), (5, 1000), (24, 0)]
    chain = [(68, 0), (68, 1082), (68, 1036), (220, 8000), (310, 8000), (24, 772), (24, 0)]
    assert work_ms(in_turn(*learned, *chain)) == [
        *(24, 24, 24, 264, 24, 24, 49, 24),
        *(24, 68, 68, 264, 310, 24, 24),
    ]


def test_an_executor_that_computes_as_it_launches_has_each_step_booked_its_own_time():
    """On a CPU with `overlap`, each step's duration is the next one's execution."""
    own = [(10, 0), (10, 0), (300, 512), (400, 512), (10, 0), (10, 0)]
    shifted = [(ms, tokens, {"execute_ms": mine}) for (mine, tokens), (ms, _) in pairwise(own)]
    assert work_ms(in_turn(*shifted)) == [10, 10, 300, 400, 10]


@pytest.mark.parametrize(
    ("fields", "pause_s"),
    [({}, 1e-4), ({"decode_wait_ms": 40}, 0), ({"execute_ms": 0.0}, 0), ({"mask_ms": 30}, 0)],
    ids=["synchronous", "pipeline", "imported log", "slow masks"],
)
def test_a_slow_decode_step_keeps_its_time_where_no_launch_held_it_up(fields, pause_s):
    steps = in_turn((10, 0), (10, 0), (40, 0, fields), (50, 999), pause_s=pause_s)
    assert work_ms(steps) == [10, 10, 40, 50]


def test_our_engine_without_overlap_says_that_it_launches_nothing_early():
    sim = SimulatedEngine(overlap=False)
    sim.send(20, 20)
    sim.send(5000, 2)
    while not sim.engine.idle:
        sim.engine.step()
    prompts = [each for each in steps_in(sim.engine.take_events()) if each.prefill_tokens]
    assert len(prompts) > 1
    assert {each.launch_ms for each in prompts} == {0}


@pytest.mark.parametrize("name", RECORDINGS)
def test_the_history_the_console_and_a_switchback_agree(history, small_blocks, name):
    book_all(steps := steps_in(recorded(name)))
    expected = step_metrics(list(map(as_worked, steps)))
    assert expected["stall_total_ms"] > 1.1 * step_metrics(steps)["stall_total_ms"]

    events, run_id = recorded(name), history.runs.create("recording", "test")
    for start in range(0, len(events), 7):  # so pages and blocks end between the two steps
        page = events[start : start + 7]
        history.events.store(run_id, boot(), page, after=page[0].seq - 1)
    stored = StoredRun(history, run_id)
    replayed = list(history.events.scan(stored.spans[0]))
    assert steps_in(replayed) == steps
    for metric in ("stall_total_ms", "stall_max_ms", "decode_tokens_per_s"):
        assert stored_metrics(history, run_id)[metric] == pytest.approx(expected[metric])
    stall_ms = pytest.approx(expected["stall_total_ms"])
    assert stored.as_one_trial().profile.stall.total_ms == stall_ms
    held_ms = sum(each.work_ms * each.decode_reqs for each in steps if each.prefill_tokens)
    assert sum(each.stall_caused_ms for each in stored.clients()) == pytest.approx(held_ms, 1e-4)

    for fed in (recorded(name), replayed):
        state = State()
        state.apply(Begin(boot(), 0))
        for event in fed:
            state.apply(Page([event]))
        whole = state.total.window(state.now, 600)
        assert whole.sums.stall_total_ms == stall_ms
        assert whole.longest_stall.duration_ms == pytest.approx(expected["stall_max_ms"])
        assert whole.longest.prefill_tokens

    slicer = Slicer()
    slicer.slices.append(turn := Slice("arm", 0, 0, 0, float("inf")))
    slicer.feed(recorded(name))
    assert turn.trial("live").metrics["stall_total_ms"] == stall_ms


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_stored_search_finds_what_reading_it_all_does(history, small_blocks, name):
    _, span = record(history, recorded(name))
    finder = LongestGaps(40, boot_id=span.boot_id)
    finder.feed(history.events.scan(span))
    assert longest_gaps(history, [span], limit=40) == finder.worst()


def test_a_request_that_ends_behind_a_launch_names_that_prompt(history):
    *before, launched = in_turn((10, 0), (10, 0), (200, 0), (10, 4000))
    turns = [request("arrival", "a", 0), request("first_token", "a", 0)]
    ending = request("end", "a", before[-1].time, outcome="stop", output_tokens=4)
    policy = {"chunk": 8192, "step_ms": None, "decode_priority": "off"}
    record(history, [*turns, *before, ending, launched], source=boot(policy=policy))
    story = request_story(history, "a")
    spent = [(each.kind, each.name, round(each.ms)) for each in story.phases[-1].spent_on]
    assert spent == [("prompt", "p3", 190), ("decode", None, 30)]
    assert story.longest_gaps[0].filled_by == "launching 4,000 prompt tokens of p3"
    assert gap_remedy(history, story.longest_gaps[0]).change


def test_a_released_history_has_its_blame_rebuilt_and_its_times_kept(tmp_path, small_blocks):
    (path := tmp_path / "old.db").write_bytes(unpacked("dense-inject.v2.db"))
    raw = "SELECT seq, time, started_at, duration_ms, execute_ms, gap_ms FROM steps ORDER BY seq"
    with closing(sqlite3.connect(path)) as old, old:
        times = old.execute(raw).fetchall()
        old.execute(
            "INSERT INTO step_blocks SELECT DISTINCT boot, seq / 64, 0, 0, 0, '{}', 'stale'"
            " FROM step_events WHERE seq / 64 < (SELECT max(seq) / 64 FROM step_events)"
        )
    with History(path) as history:
        assert rows(history, raw) == times
        assert rows(history, "SELECT count(digest) FROM step_blocks") == [(0,)]
        run = StoredRun(history, "last")
        [(stall_ms,)] = rows(history, "SELECT sum(work_ms) FROM steps WHERE step_class = 'stall'")
        assert run.windows.whole.sums.stall_total_ms == pytest.approx(stall_ms)
        stock = next(trial for trial in run.trials() if trial.arm == "stock")
        [(measured_ms,)] = rows(history, "SELECT stall_total_ms FROM trials WHERE arm = 'stock'")
        assert stock.metrics["stall_total_ms"] > measured_ms + 15  # two launches of 10 ms
        assert stock.profile.stall.total_ms == pytest.approx(stock.metrics["stall_total_ms"])
        assert stock.metrics["decode_step_p99_ms"] < 10  # was a launch, of 17 ms
