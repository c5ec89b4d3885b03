"""`stepdeck replay`: a stored run in the live screens."""

from typing import Annotated

import typer

from console.commands.common.flags import DbFlag, ServerFlag
from console.commands.common.opening import has_terminal, open_console
from console.session.settings import load_settings
from console.session.workspace import open_replay
from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.times import on_server


def command(
    run: Annotated[str, typer.Argument(help="A run's id, or `last`.", show_default=False)],
    at: Annotated[
        str | None,
        typer.Option(
            metavar="TIME|ID", help="Open paused at this time, as in `yesterday 14:03`, or request."
        ),
    ] = None,
    server: ServerFlag = None,
    db: DbFlag = None,
) -> None:
    """Replay a run in the console, with seek, speed and jumps from stall to stall."""
    settings = load_settings(db=db)
    feed = open_replay(settings, on_server(run, server), at)
    if not has_terminal():
        raise BadInput(f"a replay needs a terminal; `stepdeck show {run}` reports without one")
    open_console(settings, feed)
