"""`stepdeck attach`: the console on a running engine."""

from contextlib import closing, suppress
from typing import Annotated, Any

import typer

from console.commands.common.flags import DbFlag, with_flags
from console.commands.common.opening import has_terminal, open_console
from console.session.live import LiveFeed, attach_feed
from console.session.settings import FLEET_KEYS, KEEP_KEYS, WATCH_KEYS, ClientOptions, load_settings
from engine_bridge.client.following import follow
from engine_bridge.protocol.errors import BadInput, Unavailable
from engine_bridge.protocol.server import ServerOptions
from recipes.monitor.limits import check_watchable, watched_limits


@with_flags(
    ServerOptions,
    ClientOptions,
    only={"api_key", "admin_key", *KEEP_KEYS, *WATCH_KEYS, *FLEET_KEYS},
)
def command(
    flags: dict[str, Any],
    address: Annotated[
        str | None,
        typer.Argument(metavar="[URL]", help="By default the local engine.", show_default=False),
    ] = None,
    db: DbFlag = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Disable the keys that switch policy or send load.")
    ] = False,
) -> None:
    """Open the console on a running engine, or on vLLM's, SGLang's or llama.cpp's /metrics.

    With several servers, it opens on a table of them.
    What it shows is recorded in the history. Quitting leaves the engine running.
    """
    if address is not None:
        flags["url"] = [address, *(flags.get("url") or ())]
    settings = load_settings(db=db, **flags)
    feed = attach_feed(settings)
    if (limits := watched_limits(settings.watching.slo)) and isinstance(feed, LiveFeed):
        with suppress(Unavailable), closing(follow(feed.client)) as follower:  # it may be starting
            check_watchable(limits, follower.boot)
    if not has_terminal():
        if isinstance(feed, LiveFeed):
            follow(feed.client)  # an engine that does not answer is reported first
        raise BadInput("the console needs a terminal; `stepdeck record` records without one")
    open_console(settings, feed, read_only=read_only)
