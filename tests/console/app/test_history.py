"""Stored runs: the list, SQL, export and replay."""

import re
import shutil
from pathlib import Path

import pytest

from benchmarks.history.long_run import busy_stretch
from console.cli import main
from console.session.settings import load_settings
from console.session.workspace import Source, open_replay
from engine_bridge.protocol.boot import Boot
from recipes.monitor.buckets import TimeBucket
from recipes.monitor.series import column_of
from storage.history import History
from tests.engine_bridge.simulated import SimulatedEngine
from tests.storage.made import boot, record, request, step

NASTY = "[b]\x1b[31mred"
SHOWN = re.escape("[b]\\x1b[31mred")


def two_stalls_a_minute_apart():
    """One stream decodes for 100 s; long prompts come at 20 s and 80 s."""
    bench, events = SimulatedEngine(), []
    bench.send(16, 9000)
    for at, prompt in ((20, 3000), (80, 5000), (1000, 0)):
        while bench.clock() < at and not bench.engine.idle:
            bench.engine.step()
            events += bench.engine.take_events()
        if prompt:
            bench.send(prompt)
    return events


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Runs 1 and 2 are recipes, 3 is a recording, and 4 has a hostile name."""
    path = tmp_path_factory.mktemp("stored") / "history.db"
    for chunk in ("1024", "256"):
        with pytest.raises(SystemExit):
            main(
                [
                    "run",
                    "everyday",
                    "--simulate",
                    "rtx5090-qwen35",
                    "--chunk",
                    chunk,
                    "--db",
                    str(path),
                ]
            )
    with History(path) as history:
        record(history, two_stalls_a_minute_apart(), source=boot("long", kv_total_blocks=9000))
        events = [
            request("arrival", "r", 0, client_id=NASTY),
            step(2, prompts={"r": 9}, reason=NASTY),
        ]
        record(history, events, source=boot("odd", model=NASTY), model=NASTY, label=NASTY)
    return path


@pytest.fixture
def runs(stored, db):
    shutil.copy(stored, db)


async def test_filter_label_report_compare_and_export(console, runs, db):
    async with console(run=3) as operator:
        await operator.press("6", then="Runs · 4")
        await operator.press("slash", *"every", "enter", then="Runs · 2")
        await operator.press("l", *"best", "enter", then=r"▸ +2 .*best")
        await operator.press("enter", then=r"Run 2: everyday[\s\S]*Simulated")
        await operator.press("escape", "j", "c", then="A 1")
        await operator.press("k", "c", then=r"(?i)run 2 against run 1")
        await operator.press("escape", "e")
        await operator.answer("out.nope")
        await operator.press("enter", then="choose a --format")
        await operator.press("e")
        await operator.answer("out.csv --view trials")
        await operator.press("enter", then="Wrote run 2")
        await operator.press("p", then=r"REPLAY 2[\s\S]*steady · current · 1")
        await operator.press("escape", then=r"REPLAY 3[\s\S]*Runs · 2")
    assert len(Path("out.csv").read_text().splitlines()) == 3
    with History(db) as history:
        assert history.runs.get(2).label == "best"


async def test_sql_runs_examples_and_cannot_write(console, runs):
    async with console(run=3) as operator:
        await operator.press("7", "enter", then=r"1 row *\n step_class +steps.*\n stall +1 ")
        await operator.press("j", "j", "j", "j", "enter", then=r"cell +arm +tok_s")
        await operator.press("e")
        for sql, answer in (
            ("DELETE FROM run_records", "can only read"),
            ("SELECT label FROM runs", SHOWN),
        ):
            operator.app.screen.query_one("Editor").text = sql
            await operator.press("enter", then=answer)
        await operator.press("escape", "6", then="Runs · 4")


async def test_replay_seeks_changes_speed_and_jumps_between_stalls(console, runs):
    async with console(run=3) as operator:
        await operator.sees(r"REPLAY 3[\s\S]*▶ 1×.* / 1:3\d[\s\S]*[\dk] steps")
        replay, clock = operator.workspace.source.replay, operator.workspace.source.clock
        # A recording goes by the time of day, whose seconds are not in step with the run's.
        first, second = (f"({clock(at)}|{clock(at + 1)})" for at in (19, 79))
        await operator.press("space", then="‖ 1×")
        replay.seek(5)
        await operator.press("]", then="0:14 / ")
        await operator.press("n", then=rf"{first} .* stall  1,024 prompt tokens \+ 1 decoding")
        await operator.press("n", then=rf"{second} .* stall  1,024 prompt tokens")
        await operator.press("n", then="No later stall")
        await operator.press("2", then=r"▸r0 +decode +16 +[78],\d\d\d")
        await operator.press("3", then=rf"▸.* 5 +{second} +prompt +r2.*\n.* 3 +{first} +prompt +r1")
        await operator.press("1", "N", then=rf"{first} .* stall")
        await operator.press(*">" * 6, "space", then=r"‖ 64×.* (1:3\d) / \1")


@pytest.mark.parametrize("size", [(80, 24), (200, 50), (40, 12)])
async def test_every_screen_fits_and_shows_hostile_names_as_text(console, runs, size):
    async with console(run=4, size=size) as operator:
        await operator.sees("REPLAY")
        await operator.until(lambda: operator.workspace.source.state.steps)
        for key in "231456789":
            await operator.press(key, "j", "question_mark", "escape")
            if size[0] >= 80:
                await operator.sees(SHOWN + r"[\s\S]*\? help")
                if key in "236":
                    await operator.sees(SHOWN + r".*\n[\s\S]*(\[b\]|red)")
            assert "\x1b" not in operator.text


def test_a_seek_gives_the_state_that_playing_through_gives(runs, db):
    def state_at(*positions):
        source = Source(feed := open_replay(load_settings(db=db), 3))
        feed.playing = False
        feed.start()
        for position in positions:
            done = feed.seeks + 1
            feed.seek(position)
            while (
                source.apply_updates(1)
                or source.state.seeks_done < done
                or source.state.now != position
            ):
                assert feed.failure is None
        source.apply_updates(60)
        feed.stop()
        return source.state

    played, sought, back = state_at(10, 30, 50, 70, 85), state_at(85), state_at(95, 85)
    assert played.steps > sought.steps == back.steps
    for state in (sought, back):
        assert state.requests.live["r0"].output_tokens == played.requests.live["r0"].output_tokens
        ours, theirs = (
            TimeBucket.of(s.total.columns(1, column_of(85, 1), 72)) for s in (state, played)
        )
        assert (ours.sums.steps, ours.itl.counts) == (theirs.sums.steps, theirs.itl.counts)


async def test_a_run_is_judged_only_once_its_findings_are_asked_for(console, db):
    with History(db) as history:
        run_id = history.runs.create("recording", "unwatched")
        writer = history.events.writer(run_id, Boot(boot_id="b", started_unix=1.7e9))
        writer.add(busy_stretch(4))
        writer.flush()
        history.runs.finish(run_id)
    async with console(run="1") as operator:
        await operator.sees("Step time")
        await operator.app.warm_up()
        await operator.until(lambda: "findings" in operator.app.stacks)
        await operator.pilot.pause()
        screen = operator.app.stacks["findings"][0]
        assert screen.found is None and not screen._reading
        await operator.press("9")
        await operator.until(lambda: screen.found is not None)
