"""`stepdeck record`"""

import math
import signal
import time
from typing import Annotated, Any

import typer

from console.commands.common.flags import DbFlag, JsonFlag, UrlFlag, with_flags
from console.commands.common.output import note, out, print_json
from console.commands.common.recording import narrated
from console.commands.common.signals import on_stop_signals
from console.session.settings import WATCH_KEYS, ClientOptions, load_settings
from engine_bridge.client.engine import EngineClient
from engine_bridge.client.fleet import UrlFleet
from engine_bridge.client.following import follow
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.support.display import counted
from engine_bridge.support.times import parse_age
from recipes.monitor.limits import check_watchable, watched_limits
from recipes.monitor.watcher import Watcher
from storage.history import History
from storage.inspect.windows import StoredWindows

_WATCH_S = 0.1


@with_flags(
    ServerOptions, ClientOptions, only={"api_key", "admin_key", "retention_days", *WATCH_KEYS}
)
def command(
    flags: dict[str, Any],
    url: UrlFlag = None,
    db: DbFlag = None,
    duration: Annotated[
        str | None,
        typer.Option(help="Stop after this long, such as 90 or 2h. 0 stores what is held now."),
    ] = None,
    label: Annotated[str | None, typer.Option(help="A label, which keeps it from pruning.")] = None,
    json: JsonFlag = False,
) -> None:
    """Record an engine from the oldest event that it holds, or another server's /metrics.

    It reconnects by itself, and stops on Ctrl-C or SIGTERM.
    """
    settings = load_settings(url=url, db=db, **flags)
    watching = settings.watching
    seconds = math.inf if duration is None else _seconds(duration)
    caught: list[int] = []

    def stop(number: int, _: object) -> None:
        caught.append(number)
        # A second Ctrl-C does not wait for the recorder to catch up.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with EngineClient(settings.url, settings.api_key, settings.admin_key) as client:
        follower = follow(client)
        check_watchable(watched_limits(watching.slo), follower.boot)
        if advice := follower.boot.how_to_get_steps:
            note(f"This server gives only /metrics. {advice}")
        with History(settings.db) as history:
            watcher = Watcher(
                history, UrlFleet([client.url]), client.keys, watching, note, label=label
            )
            began = f"Recording {client.url} into {history.path}"
            with on_stop_signals(stop), narrated(watcher, began):
                deadline = time.monotonic() + seconds
                while not caught and watcher.recorder.alive and time.monotonic() < deadline:
                    time.sleep(_WATCH_S)
            _report(history, watcher, json)


def _seconds(duration: str) -> float:
    try:
        return parse_age(duration if duration[-1:].isalpha() else f"{duration}s")
    except BadInput:
        raise BadInput(f"--duration must be like 90, 15m or 2h, not {duration!r}") from None


def _report(history: History, watcher: Watcher, json: bool) -> None:
    runs = []
    if run_id := watcher.recorder.state.run_id:
        windows = StoredWindows(history, run_id)
        samples = windows.count_samples()
        runs.append(
            {
                "run_id": run_id,
                "steps": None if samples else windows.of_steps.sums.steps,
                "samples": samples or None,
                "gaps": len(windows.event_gaps),
            }
        )
    if json:
        print_json(
            {"runs": runs} | ({"attainment": limits} if (limits := watcher.attainment) else {})
        )
        return
    for run in runs:
        unit = "samples" if run["samples"] else "steps"
        gaps = f"; gaps: {run['gaps']}" if run["gaps"] else ""
        out.print(f"Run {run['run_id']} holds {run[unit]:,} {unit}{gaps}.", end=" ")
        out.print(f"See it with `stepdeck show {run['run_id']}`.")
    if watcher.raised:
        out.print(f"`stepdeck findings` lists its {counted(watcher.raised, 'alert')}.")
