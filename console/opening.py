"""Open the console on the terminal, and leave nothing running when it closes."""

import asyncio
import signal
import sys

from console.feeds.feed import Feed
from console.output import note
from console.settings import Settings
from console.workspace import Workspace


def has_terminal() -> bool:
    return all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout))


def open_console(settings: Settings, feed: Feed, *, read_only: bool = False) -> None:
    from console.app import ConsoleApp

    workspace = Workspace(settings, feed, read_only=read_only)
    app = ConsoleApp(workspace)

    async def run() -> None:
        for number in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, app.exit)
        await app.run_async()

    try:
        asyncio.run(run())
        if workspace.experimenting:
            note("Cancelling the experiment, and putting the engine's policy back")
    finally:
        workspace.close()
    for deck in workspace.decks:
        if deck.feed.failure:
            raise deck.feed.failure
    if app.return_code:
        sys.exit(app.return_code)
    if (recording := workspace.recording) and recording.run_id:
        note(f"Recorded as run {recording.run_id}: `stepdeck replay {recording.run_id}`", "dim")
