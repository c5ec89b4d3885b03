"""Open the console on the terminal, and leave nothing running when it closes."""

import asyncio
import gc
import os
import signal
import sys
import threading
import time
from contextlib import suppress

from console.commands.common.output import note
from console.session.feed import Feed
from console.session.live import LiveFeed, LiveFleetFeed
from console.session.settings import Settings
from console.session.workspace import Workspace
from engine_bridge.protocol.errors import StepdeckError
from engine_bridge.support.imports import uncollected_imports
from storage.history import History


def has_terminal() -> bool:
    return all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout))


def _end_with_terminal(workspace: Workspace) -> None:
    """Exit once the terminal closes: Textual can then block for ever, and obeys no signal."""
    while has_terminal():
        time.sleep(1)
    workspace.close()
    os._exit(0)


def open_console(settings: Settings, feed: Feed, *, read_only: bool = False) -> None:
    # A migration shows its progress here. Any fault is the recorder's to report, on the screen.
    with suppress(StepdeckError):
        History(settings.db, create=False).close()
    # Textual reads this as it is imported. At its default a key waits up to 17 ms for a frame.
    os.environ.setdefault("TEXTUAL_FPS", "240")
    os.environ.setdefault("ESCDELAY", "50")  # at its default, Esc often waits for a second poll
    sys.setswitchinterval(0.001)  # nor should a key wait long for a reading thread
    with uncollected_imports():
        from console.screens.app import ConsoleApp
    gc.set_threshold(20_000)  # each repaint makes thousands of objects that die young

    workspace = Workspace(settings, feed, read_only=read_only)
    app = ConsoleApp(workspace)

    async def run() -> None:
        for number in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, app.exit)
        warming = asyncio.create_task(app.warm_up())
        warming.add_done_callback(lambda _: gc.freeze())  # the screens live for ever too
        await app.run_async()
        warming.cancel()

    threading.Thread(target=_end_with_terminal, args=[workspace], daemon=True).start()
    try:
        asyncio.run(run())
        if workspace.experimenting:
            note("Cancelling the experiment, and putting the engine's policy back")
        if workspace.rollout and workspace.rollout.running:
            note("Stopping the rollout, and rolling it back")
    finally:
        workspace.close()
    for source in workspace.sources:
        if source.feed.failure:
            raise source.feed.failure
    if app.return_code:
        sys.exit(app.return_code)
    if isinstance(feed, LiveFeed | LiveFleetFeed) and (recorder := feed.recorder):
        for each in recorder.attainment:
            note(each.words)
        if recorder.alert_problem:
            note(recorder.alert_problem, "pressure")
    if (recording := workspace.recording) and recording.run_id:
        note(f"Recorded as run {recording.run_id}: `stepdeck replay {recording.run_id}`", "muted")
