"""`stepdeck serve`: the engine alone."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from console.commands.common.flags import DbFlag, with_flags
from console.commands.common.output import err, note
from console.commands.common.signals import on_stop_signals
from console.session.settings import KEEP_KEYS, WATCH_KEYS, ClientOptions, flag_name, load_settings
from engine_bridge.client import EngineClient
from engine_bridge.client.launch import LocalEngine
from engine_bridge.native.replicas.cluster import from_environment, join
from engine_bridge.protocol.errors import BadInput, ExitCode
from engine_bridge.protocol.launch import Cluster, OnLoading
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.support.display import printable

if TYPE_CHECKING:
    from recipes.monitor.limits import WatchOptions
    from storage.history import History

# Recorders in other processes get this long to read the last events.
LAST_POLL_SECONDS = 1.0

_MODELS = (EngineOptions, Policy, ServerOptions)
_OF_RECORDING = (*WATCH_KEYS, *KEEP_KEYS)

RecordFlag = Annotated[
    bool, typer.Option("--record", help="Record steps and requests in the history.")
]


@with_flags(
    *_MODELS, ClientOptions, only={*_OF_RECORDING, *(k for m in _MODELS for k in m.model_fields)}
)
def command(flags: dict[str, Any], record: RecordFlag = False, db: DbFlag = None) -> None:
    """Serve a model with our engine, or start a vLLM with the plug-in.

    For vLLM: stepdeck serve --vllm vllm --model MODEL -- [vLLM's own flags]

    Ctrl-C or SIGTERM lets open requests finish; a second one does not.
    """
    given = ["db"] if db else [key for key in _OF_RECORDING if key in flags]
    if given and not record:
        raise BadInput(f"{flag_name(given[0])} applies only with --record")
    settings = load_settings(**flags, db=db)
    watching = settings.watching if record else None
    cluster = from_environment(settings.engine, settings.server)
    if "cluster_key" in flags and not cluster:
        raise BadInput("--cluster-key applies only under torchrun, with several processes")
    options = settings.engine.merged({"replicas": cluster.size}) if cluster else settings.engine
    with ExitStack() as stack:
        on_signal: Callable[[int], None] = _interrupt
        stack.enter_context(on_stop_signals(lambda number, _: on_signal(number)))
        if cluster and cluster.rank:
            _follow(cluster, options, settings.policy)
            return
        # Before the model loads, so that a file that cannot be used is refused at once.
        history = stack.enter_context(_history(settings.db)) if record else None
        with _progress_display() as progress:
            engine = LocalEngine(options, settings.policy, progress, settings.server, note, cluster)
            stack.enter_context(engine)
        on_signal = partial(_drain, engine, count(1))
        stack.callback(time.sleep, LAST_POLL_SECONDS)
        client = stack.enter_context(EngineClient(engine.url, settings.api_key, settings.admin_key))
        if history and watching:
            stack.enter_context(_recording(history, client, watching))
            note(f"Recording into {settings.db}")
        _announce(client)
        engine.wait()


def _interrupt(number: int) -> None:
    raise KeyboardInterrupt


def _drain(engine: LocalEngine, stops: Iterator[int], number: int) -> None:
    # A hang-up is never counted. A terminal and its shell each send one, systemd may send one
    # with SIGTERM, and pending signals are handled in the order of their numbers, not of arrival.
    if number != signal.SIGHUP and next(stops) > 1:
        engine.cut_short()
    else:
        engine.drain()


def _history(path: Path) -> "History":
    from storage.history import History  # slow to import, and only --record needs it

    return History(path)


def _recording(
    history: "History", client: EngineClient, options: "WatchOptions"
) -> AbstractContextManager[None]:
    from console.commands.common.recording import narrated
    from engine_bridge.client.fleet import UrlFleet
    from recipes.monitor.watcher import Watcher

    return narrated(Watcher(history, UrlFleet([client.url]), client.keys, options, note))


def _follow(cluster: Cluster, options: EngineOptions, policy: Policy) -> None:
    """Serve as one of rank 0's replicas, until that lets go."""
    # torchrun signals every rank, and rank 0 needs this one until it has drained.
    with join(cluster, options, policy) as replica, on_stop_signals(lambda *_: None):
        note(f"Replica {cluster.rank} has joined rank 0 at {cluster.host}")
        if code := replica.wait():
            note(f"Replica {cluster.rank} ended with code {code}; rank 0's log has the cause")
    # On any other exit code, torchrun would stop this machine's other replicas too.
    if code and options.lockstep:
        raise typer.Exit(ExitCode.UNAVAILABLE)


def _announce(client: EngineClient) -> None:
    status = client.status()
    where = status.runs_on
    if len(status.replicas) > 1:
        where += f", {len(status.replicas)} replicas"
    for notice in status.notices:
        note(notice, "pressure")
    note(f"Serving {status.model} ({where}) at {client.url}")


@contextmanager
def _progress_display() -> Iterator[OnLoading]:
    """A bar on a terminal, and elsewhere a line for each stage."""
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn()
    with Progress(*columns, console=err, transient=True, disable=not err.is_terminal) as bar:
        task = bar.add_task("Starting", total=None)

        def show(text: str, fraction: float | None) -> None:
            nonlocal task
            if (text := printable(text)) != bar.tasks[0].description:
                bar.remove_task(task)
                task = bar.add_task(text, total=None if fraction is None else 1)
                if bar.disable:
                    note(text)
            bar.update(task, completed=fraction)

        yield show
