"""What `record` and `serve --record` say while they record."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from console.commands.common.output import note
from recipes.monitor.watcher import Watcher
from storage.db.records import RecorderState

_LOOK_EVERY_S = 0.1
_FIRST_ATTAINMENT_S = 30.0
_ATTAINMENT_EVERY_S = 600.0


@contextmanager
def narrated(watcher: Watcher, began: str | None = None) -> Iterator[None]:
    """Run the watcher, printing its problems and SLO attainment. `began` announces each run."""
    done = threading.Event()

    def narrate() -> None:
        shown, told = RecorderState(), watcher.attainment
        due = time.monotonic() + _FIRST_ATTAINMENT_S
        while not done.wait(_LOOK_EVERY_S):
            _tell_changes(shown, shown := watcher.recorder.state, began)
            if time.monotonic() > due and (now := watcher.attainment) != told:
                told, due = now, time.monotonic() + _ATTAINMENT_EVERY_S
                _tell_attainment(watcher)

    thread = threading.Thread(target=narrate, name="narrator", daemon=True)
    with watcher:
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
    _tell_attainment(watcher)


def _tell_changes(shown: RecorderState, state: RecorderState, began: str | None) -> None:
    if state.warning and state.warning != shown.warning:
        note(state.warning, "pressure")
    if began and state.run_id and state.run_id != shown.run_id:
        note(f"{began}, as run {state.run_id}")
    elif shown.problem and not state.problem:
        note("Recording again")
    if state.problem and state.problem != shown.problem:
        note(f"{state.problem} (still trying)", "pressure")


def _tell_attainment(watcher: Watcher) -> None:
    for each in watcher.attainment:
        note(each.words, "ok" if each.seconds_met == each.seconds else "pressure")
