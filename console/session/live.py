"""A running server: a stepdeck engine's telemetry, or another server's /metrics."""

import math
import threading
import time
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from console.session.feed import PAGE_EVENTS, Feed, FleetFeed
from console.session.settings import Settings
from engine_bridge.client.engine import EngineClient, NotStepdeck
from engine_bridge.client.fleet import Server
from engine_bridge.client.following import Follower, follow
from engine_bridge.client.launch import LocalEngine
from engine_bridge.protocol.boot import CLOCK_SLACK_S, Boot
from engine_bridge.protocol.errors import BadInput, StepdeckError, Unavailable
from recipes.monitor.recorder_process import RecorderProcess
from recipes.monitor.timeline import Segment
from recipes.monitor.updates import Begin, Fresh, Link, Mark, Page, Tick
from storage.history import History

POLL_S = 0.5
RETRY_S = 1.0
BACKLOG_EVENTS = 20_000  # how much of the engine's past to fetch on attaching
_TIMEOUT_S = 5.0
_TABLE_POLL_S = 0.1
_TABLE_GOOD_FOR_S = 3.0  # a large fleet's comes every few seconds


def engine_answers(settings: Settings, timeout_s: float = 30.0) -> bool:
    """Whether a stepdeck engine runs at the settings' address."""
    try:
        with EngineClient(settings.url, settings.api_key, settings.admin_key, timeout_s) as client:
            client.status()
    except Unavailable:
        return False
    return True


class LiveFeed(Feed):
    """Polls a running server. With `launch`, it also starts and stops the engine.

    It records the server, unless that is one of a `fleet`, which is recorded whole.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        launch: bool = False,
        fleet: "LiveFleetFeed | None" = None,
        server: Server | None = None,
    ) -> None:
        super().__init__()
        self.server = server or Server(settings.url)
        self.client = self.server.client(settings.keys, _TIMEOUT_S)
        self.recorder = fleet.recorder if fleet else None
        self._fleet = fleet
        self._origins: dict[str, float] = {}  # where each boot's clock starts on the time axis
        self._dated: list[Boot] = []  # each boot so far, dated by our own wall clock
        self._reached = 0.0  # the latest time that the engine has told, on its own clock
        self._recorded_runs: set[int] = set()  # one for each boot
        self._settings = settings
        self._watching = settings.watching
        self._launch = launch
        self._children = ExitStack()
        self._starting = threading.Lock()  # no child starts once `stop` has ended the others
        self._boot_id: str | None = None
        self._follower: Follower | None = None

    def stop(self) -> None:
        super().stop()
        with self._starting:
            self._children.close()

    def segments(self, history: History) -> list[Segment]:
        return [
            Segment(run_id, span, origin, math.inf, origin, history.events.boot(span.boot_id))
            for run_id in sorted(self._recorded_runs)
            for span in history.events.ranges(run_id)
            if (origin := self._origins.get(span.boot_id)) is not None
        ]

    def unix_at(self, moment: float) -> float:
        begun = (boot for boot in reversed(self._dated) if self._origins[boot.boot_id] <= moment)
        if (boot := next(begun, next(iter(self._dated), None))) is None:
            return moment
        return boot.unix_time(moment - self._origins[boot.boot_id])

    def _run(self) -> None:
        if self._launch:
            self._start_engine()
        linked = False
        while not self._stopping.is_set():
            try:
                pause = self._poll()
            except StepdeckError as error:
                self._lose_link(error)
                linked, pause = False, RETRY_S
            else:
                if not linked:
                    linked = True
                    self._post(Link("up"))
                    self._start_recorder()
            if self.recorder and (run_id := self.recorder.state.run_id):
                self._recorded_runs.add(run_id)
            self._stopping.wait(pause)
        if self._fleet:
            self._drop_follower()

    def _start_engine(self) -> None:
        def progress(text: str, fraction: float | None) -> None:
            self._post(Link("loading", text, fraction))

        settings = self._settings
        progress("Starting the engine", None)
        engine = LocalEngine(settings.engine, settings.policy, progress, settings.server)
        # Loading can take minutes, so `stop` does not wait for it: the engine ends with us.
        engine.__enter__()
        with self._starting:
            self._children.callback(engine.stop)
            if self._stopping.is_set():
                self._children.close()
        self.client = Server(engine.url).client(settings.keys, _TIMEOUT_S)

    def _start_recorder(self) -> None:
        settings = self._settings
        with self._starting:
            if self.recorder is None and not self._stopping.is_set():
                keys = settings.api_key, settings.admin_key
                recorder = RecorderProcess(settings.db, self.client.url, *keys, self._watching)
                self.recorder = self._children.enter_context(recorder)

    def _poll(self) -> float:
        """Post the new events and status. Returns the seconds to wait before the next poll."""
        follower = self._follower = self._follower or follow(self.client, BACKLOG_EVENTS)
        asked = time.monotonic()
        status = self.client.status() if follower.boot.status else None
        timely, answered = time.monotonic() - asked < CLOCK_SLACK_S / 2, time.time()
        while True:
            page = follower.poll(PAGE_EVENTS)
            if page.boot.boot_id != self._boot_id:
                self._begin(page.boot)
            self._post(Page(page.events, page.missed))
            caught_up = not (status and page.events) or page.last_seq >= status.last_seq
            if caught_up or self._stopping.is_set():
                break
        if status and status.boot_id == self._boot_id:
            if timely:
                self._track_wall_clock(status.time, answered - status.time)
            self._post(status)
        elif not status and page.events:
            self._track_wall_clock(page.events[-1].time, page.boot.started_unix)
        self._post(Fresh(asked))
        return max(POLL_S, follower.interval_s)

    def _lose_link(self, error: StepdeckError) -> None:
        self._post(Link("lost" if self._boot_id else "connecting", str(error)))
        # Another kind of server may answer next. A ring's follower keeps its place otherwise.
        if self._follower and (isinstance(error, NotStepdeck) or not self._follower.boot.status):
            self._drop_follower()
        # A pod can come back under its name at another address.
        if self._fleet and (moved := self._fleet.find(self.server.name)) and moved != self.server:
            self._drop_follower()
            self.client.close()
            self.server, self.client = moved, moved.client(self._settings.keys, _TIMEOUT_S)

    def _drop_follower(self) -> None:
        if self._follower:
            self._follower.close()
            self._follower = None

    def _begin(self, boot: Boot) -> None:
        # An engine's clock is read against ours, since two machines' wall clocks may differ.
        now = boot.status.time if boot.status else 0.0
        origin = started = time.time() - now if boot.status else boot.started_unix
        if self._boot_id is not None:
            # The time axis goes on, even if the wall clock has been set back.
            origin = max(origin, self._origins[self._boot_id] + self._reached - now)
            words = "the engine restarted" if boot.status else "the server answers again"
            self._post(Mark(origin, "start", words))
        self._boot_id, self._origins[boot.boot_id] = boot.boot_id, origin
        self._dated.append(replace(boot, started_unix=started))
        self._reached = now
        self._post(Begin(boot, origin))

    def _track_wall_clock(self, now: float, origin: float) -> None:
        """Note wall clock jumps: a suspend stops only the engine's clock, and ours can be set."""
        self._dated[-1] = self._dated[-1].dated(self._reached, origin)
        self._reached = now


class LiveFleetFeed(FleetFeed):
    """The recorder's process follows every server, and this passes its table on."""

    is_live = True

    def __init__(self, settings: Settings, description: str) -> None:
        super().__init__(description)
        keys = settings.api_key, settings.admin_key
        self.recorder = RecorderProcess(settings.db, settings.address, *keys, settings.watching)
        self._settings = settings
        self._children = ExitStack()

    def start(self) -> None:
        self._children.enter_context(self.recorder)
        super().start()

    def stop(self) -> None:
        super().stop()
        self._children.close()

    def find(self, name: str) -> Server | None:
        for row in self.table.rows if self.table else ():
            if row.name == name and row.url:
                return Server(row.url, row.pod, row.hostname)
        return None

    def of_server(self, name: str) -> LiveFeed:
        if (server := self.find(name)) is None:
            raise BadInput(f"{name} has left the fleet")
        return LiveFeed(self._settings, fleet=self, server=server)

    def _run(self) -> None:
        recorder = self.recorder
        while not self._stopping.wait(_TABLE_POLL_S):
            self.run_id, self.problem = recorder.state.run_id, recorder.state.problem
            if recorder.table is not self.table:
                self.table = recorder.table
                self._post(Link("up"))
                self._post(Tick(time.time()))
                self._post(Fresh(recorder.table_at + _TABLE_GOOD_FOR_S))


def attach_feed(settings: Settings) -> LiveFeed | LiveFleetFeed:
    """The feed of the settings' servers. Raises BadInput for a fleet that can never be listed."""
    if not settings.is_fleet:
        return LiveFeed(settings)
    with settings.fleet() as fleet:
        with suppress(Unavailable):  # the table says so, and the recorder asks again
            fleet.servers()
        return LiveFleetFeed(settings, fleet.description)
