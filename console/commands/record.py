"""`stepdeck record`"""

import math
import queue
import signal
import threading
import time
from contextlib import ExitStack, closing
from typing import Annotated, Any

import msgspec
import typer

from console.commands.common.flags import DbFlag, JsonFlag, duration_seconds, with_flags
from console.commands.common.output import note, out, print_json
from console.commands.common.recording import narrated
from console.commands.common.signals import on_stop_signals
from console.session.settings import (
    FLEET_KEYS,
    KEEP_KEYS,
    WATCH_KEYS,
    ClientOptions,
    load_settings,
    settings_path,
)
from engine_bridge.client.fleet import Fleet, Server, UrlFleet
from engine_bridge.client.following import follow
from engine_bridge.client.keys import Keys
from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.errors import BadInput, Unavailable
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.support.display import counted, listing
from recipes.monitor.enforcer import Enforcer
from recipes.monitor.exporter import exporting
from recipes.monitor.limits import check_watchable, watched_limits
from recipes.monitor.watcher import Watcher
from storage.capture.feeds import TIMEOUT_S, ServerPage
from storage.history import History
from storage.inspect.windows import StoredWindows, count_steps

_WATCH_S = 0.1
_URLS_SHOWN = 3
_LOOPBACK = "127.0.0.1"


@with_flags(
    ServerOptions,
    ClientOptions,
    only={"api_key", "admin_key", *FLEET_KEYS, *KEEP_KEYS, *WATCH_KEYS},
)
def command(
    flags: dict[str, Any],
    db: DbFlag = None,
    duration: Annotated[
        str | None,
        typer.Option(help="Stop after this long, such as 90 or 2h. 0 stores what is held now."),
    ] = None,
    label: Annotated[
        str | None, typer.Option(help="A label; a labelled run is kept whole.")
    ] = None,
    enforce: Annotated[
        bool,
        typer.Option(
            "--enforce",
            help="Put the settings file's policy on each server that appears or restarts, when "
            "it is idle.",
        ),
    ] = False,
    drain: Annotated[
        float | None,
        typer.Option(
            min=0, metavar="SECONDS", help="With --enforce: hold new requests for up to this long."
        ),
    ] = None,
    live: Annotated[
        bool, typer.Option("--live", help="With --enforce: switch a busy server at its next step.")
    ] = False,
    metrics_port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, metavar="PORT", help="Serve series for Prometheus here."),
    ] = None,
    metrics_host: Annotated[
        str | None,
        typer.Option(
            metavar="HOST",
            show_default=_LOOPBACK,
            help="With --metrics-port: where to listen. The series name tenants, and need no key.",
        ),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Record the steps and requests of servers in the history, with no screen.

    A server without the plug-in is sampled through its /metrics.

    It reconnects by itself, and stops on Ctrl-C or SIGTERM.
    """
    settings = load_settings(db=db, **flags)
    watching, keys = settings.watching, settings.keys
    seconds = math.inf if duration is None else duration_seconds(duration)
    if label and (given := [key for key in KEEP_KEYS if key in flags]):
        flag = given[0].replace("_", "-")
        raise BadInput(f"a labelled run is kept whole, so give only one of --label and --{flag}")
    if metrics_host is not None and not (metrics_port and metrics_host.strip()):
        raise BadInput("--metrics-host takes an address, and applies only with --metrics-port")
    enforcer = _enforcer(enforce, keys, drain, live)
    caught: list[int] = []
    advised: set[str] = set()

    def stop(number: int, _: object) -> None:
        caught.append(number)
        # A second Ctrl-C does not wait for the recorder to catch up.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def advise(page: ServerPage) -> None:
        if page.server not in advised and (advice := page.boot.how_to_get_steps):
            advised.add(page.server)
            note(f"{page.server} gives only /metrics. {advice}")

    with settings.fleet() as fleet:
        servers = fleet.servers()
        # Found servers come and go, but if no URL answers, the addresses or keys are wrong.
        if isinstance(fleet, UrlFleet):
            boot = _first_answer(servers, keys)
            if len(servers) == 1:
                check_watchable(watched_limits(watching.slo), boot)
        with History(settings.db) as history, ExitStack() as stack:
            listeners = [advise, *([enforcer.on_page] if enforcer else [])]
            watcher = Watcher(
                history, fleet, keys, watching, note, label=label, listeners=listeners
            )
            if metrics_port:
                url = stack.enter_context(
                    exporting(watcher, metrics_host or _LOOPBACK, metrics_port)
                )
                note(f"Serving series for Prometheus at {url}")
            began = f"Recording {_named(fleet, servers)} into {history.path}"
            with on_stop_signals(stop), narrated(watcher, began):
                deadline = time.monotonic() + seconds
                while not caught and watcher.recorder.alive and time.monotonic() < deadline:
                    if refusal := watcher.recorder.feeds.refusal:
                        raise refusal
                    time.sleep(_WATCH_S)
            if enforcer:
                enforcer.close()
            _report(history, watcher, enforcer, json)


def _enforcer(enforce: bool, keys: Keys, drain: float | None, live: bool) -> Enforcer | None:
    if not enforce:
        if live or drain is not None:
            raise BadInput(f"{'--live' if live else '--drain'} applies only with --enforce")
        return None
    if live and drain is not None:
        raise BadInput("give only one of --drain and --live")
    _saved_policy()
    return Enforcer(_saved_policy, keys, note, drain=drain, live=live)


def _saved_policy() -> dict[str, Any]:
    """Read anew each time, so that a policy saved while we record is the one to be enforced."""
    if policy := load_settings().policy.model_dump(mode="json", exclude_unset=True):
        return policy
    raise BadInput(
        f"--enforce finds no policy in {settings_path()}; write one there with "
        "`stepdeck policy set KEY=VALUE --save`"
    )


def _first_answer(servers: list[Server], keys: Keys) -> Boot:
    """The boot of the server that answers first. If none does, the first fault is raised."""
    answers: queue.SimpleQueue[Boot | Exception] = queue.SimpleQueue()

    def ask(server: Server) -> None:
        try:
            with server.client(keys, TIMEOUT_S) as client, closing(follow(client)) as follower:
                answers.put(follower.boot)
        except Exception as error:
            answers.put(error)

    for server in servers:
        threading.Thread(target=ask, args=[server], daemon=True).start()
    faults = []
    for _ in servers:
        if isinstance(answer := answers.get(), Boot):
            return answer
        faults.append(answer)
    for fault in faults[1:]:
        note(str(fault), "failure")
    raise faults[0]


def _named(fleet: Fleet, servers: list[Server]) -> str:
    if not isinstance(fleet, UrlFleet):
        return f"{fleet.description} ({counted(len(servers), 'server')})"
    return fleet.description if len(servers) <= _URLS_SHOWN else counted(len(servers), "server")


def _report(history: History, watcher: Watcher, enforcer: Enforcer | None, json: bool) -> None:
    state = watcher.recorder.state
    if state.run_id is None:
        problems = [state.problem, *(server.problem for server in state.servers.values())]
        why = next(filter(None, problems), "no server answered")
        raise Unavailable(f"nothing was recorded: {why}")
    run_id, windows = state.run_id, StoredWindows(history, state.run_id)
    steps, samples = count_steps(history, windows.spans), windows.count_samples()
    gaps, outcomes = len(windows.event_gaps), enforcer.outcomes if enforcer else {}
    if json:
        run = {"steps": steps or (None if samples else 0), "samples": samples or None, "gaps": gaps}
        attainment = watcher.attainment_by_server
        servers = [
            {"server": name, **msgspec.structs.asdict(server)}
            | {"attainment": attainment.get(name, []), "enforced": outcomes.get(name)}
            for name, server in state.servers.items()
        ]
        print_json(
            {"runs": [{"run_id": run_id, **run}], "servers": servers}
            | {"growth_bytes_per_day": watcher.disk.bytes_per_day}
            | ({"attainment": limits} if (limits := watcher.attainment) else {})
        )
        return
    held = [counted(steps, "step")] if steps or not samples else []
    held += [counted(samples, "sample")] if samples else []
    recorded = counted(len(history.events.servers(run_id)), "server")
    whose = "" if watcher.recorder.alone else f" of {recorded}"
    out.print(
        f"Run {run_id} holds {listing(held)}{whose}{f'; gaps: {gaps}' if gaps else ''}.", end=" "
    )
    out.print(f"See it with `stepdeck show {run_id}`.")
    for name, server in state.servers.items():
        if server.condition == "failing":
            note(f"At the end, {name} was not being recorded: {server.problem}", "pressure")
        elif outcomes.get(name) in ("waiting", "refused") and server.condition != "left":
            note(f"{name} never got the policy", "pressure")
    if watcher.raised:
        out.print(f"`stepdeck findings` lists its {counted(watcher.raised, 'alert')}.")
