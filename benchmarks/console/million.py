"""A million steps: how soon a replay opens, and how the console's memory moves.

    python -m benchmarks.console.million [open] [memory] [--db FILE]

`--db` keeps the recording for another time.
"""

import argparse
import tempfile
import time
from multiprocessing import Process
from pathlib import Path
from statistics import median

import psutil

from benchmarks.console.terminal import Terminal
from benchmarks.history.long_run import make_recording
from recipes.monitor.state import State
from recipes.monitor.updates import Begin, Page
from storage.history import History

STEPS = 1_000_000


def opening(db: Path) -> None:
    opened, sought = [], []
    for _ in range(3):
        with Terminal("replay", "last", "--db", db) as terminal:
            opened.append(terminal.wait_for(r"[1-9][\d.k]* steps", 10) - terminal.started)
            time.sleep(3)
            clicked = terminal.press("\x1b[<0;50;3M\x1b[<0;50;3m")  # far along the seek bar
            sought.append(terminal.wait_for(r"┴\d+:\d\d:\d\d[\s\S]*longest  \d", 10) - clicked)
    print(
        f"opens in {median(opened):.2f} s, with start-up; a far seek takes {median(sought):.2f} s"
    )


def memory(db: Path) -> None:
    """Every event through the reducer, which is all of the console that keeps anything."""
    state, process, due = State(), psutil.Process(), 0
    with History(db, create=False) as history:
        (span,) = history.events.ranges(history.runs.get("last").run_id)
        state.apply(Begin(history.events.boot(span.boot_id), 0))
        after = 0
        while due <= STEPS and (page := history.events.read(span, after)):
            state.apply(Page(page))
            after = page[-1].seq
            if state.steps >= due:
                due += STEPS // 10
                megabytes = process.memory_info().rss / 1e6
                print(f"{state.steps:>9,} steps, {state.now / 60:3.0f} min: {megabytes:.1f} MB")


def _record(db: Path) -> None:
    with History(db) as history:
        make_recording(history, STEPS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["open", "memory"])
    parser.add_argument("--db", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.db or Path(folder) / "million.db"
        if not path.exists():
            # In another process: memory freed here would hide the reducer's growth.
            maker = Process(target=_record, args=[path])
            maker.start()
            maker.join()
        for part in arguments.parts:
            {"open": opening, "memory": memory}[part](path)
