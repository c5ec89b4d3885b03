"""What `record` and `serve --record` say while they record."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from console.commands.common.output import note
from recipes.monitor.watcher import Watcher
from storage.db.records import RecorderState, ServerState

_LOOK_EVERY_S = 0.1
_FIRST_ATTAINMENT_S = 30.0
_ATTAINMENT_EVERY_S = 600.0
_GROWTH_EVERY_S = 3600.0
_WORST_SERVERS = 3  # named under a limit


@contextmanager
def narrated(watcher: Watcher, began: str | None = None) -> Iterator[None]:
    """Run the watcher, printing its problems, SLO attainment and the history's growth.

    `began` announces the run.
    """
    done, shown = threading.Event(), RecorderState()

    def tell_changes() -> None:
        nonlocal shown
        before, shown = shown, watcher.recorder.state
        _tell_changes(before, shown, began)
        if not watcher.recorder.alone:
            for name, server in shown.servers.items():
                _tell_of_server(name, before.servers.get(name), server, bool(before.run_id))

    def narrate() -> None:
        told, due, growth_due = watcher.attainment, time.monotonic() + _FIRST_ATTAINMENT_S, 0.0
        while not done.wait(max(_LOOK_EVERY_S, watcher.recorder.feeds.rest_s / 2)):
            tell_changes()
            if time.monotonic() > due and (now := watcher.attainment) != told:
                told, due = now, time.monotonic() + _ATTAINMENT_EVERY_S
                _tell_attainment(watcher)
            if watcher.disk.bytes_per_day is not None and time.monotonic() > growth_due:
                growth_due = time.monotonic() + _GROWTH_EVERY_S
                note(watcher.disk.words[0].upper() + watcher.disk.words[1:])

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


def _tell_of_server(
    name: str, shown: ServerState | None, now: ServerState, is_under_way: bool
) -> None:
    if now == shown:
        return
    if now.problem:
        note(f"Not recording {name}: {now.problem}", "pressure")
    elif now.condition == "left":
        note(f"{name} has left the fleet")
    elif now.condition == "recording":
        if shown and shown.boot_id:
            note(
                f"Recording {name} again" + ("" if shown.boot_id == now.boot_id else ", restarted")
            )
        elif is_under_way or (shown and shown.problem):
            note(f"Recording {name} too")


def _tell_attainment(watcher: Watcher) -> None:
    by_server = watcher.attainment_by_server
    for place, each in enumerate(watcher.attainment):
        note(each.words, "ok" if each.seconds_met == each.seconds else "pressure")
        missed = [
            (own.seconds_met / own.seconds, name, own)
            for name, limits in by_server.items()
            if (own := limits[place]).seconds_met < own.seconds and len(by_server) > 1
        ]
        for _, name, own in sorted(missed)[:_WORST_SERVERS]:
            note(f"  on {name}: {own.words.removeprefix(f'{own.limit}: ')}", "pressure")
        if len(missed) > _WORST_SERVERS:
            note(f"  and on {len(missed) - _WORST_SERVERS} more, less often", "pressure")
