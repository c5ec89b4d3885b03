"""State that all screens share: the live or replayed source, and the background jobs."""

import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from console.session.experiment import Experiment
from console.session.feed import Feed, FleetFeed
from console.session.jobs import Job
from console.session.replay import ReplayFeed
from console.session.settings import Settings
from engine_bridge.protocol.control import PolicyReply
from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.display import elapsed, time_of_day
from engine_bridge.support.times import parse_range
from recipes.monitor.series import column_of
from recipes.monitor.state import STALE_S, State
from recipes.monitor.timeline import RunTimeline, is_of_fleet
from recipes.monitor.view import View
from storage.db.records import RecorderState
from storage.history import History

if TYPE_CHECKING:  # a replay opens sooner without the HTTP client
    from console.session.live import LiveFeed, LiveFleetFeed
    from console.session.rollout import RolloutJob
    from engine_bridge.client import EngineClient
    from engine_bridge.telemetry.limits import Limit
    from recipes.monitor.limits import Attainment
    from recipes.monitor.recorder_process import RecorderProcess


@dataclass
class Source:
    """A server or a fleet, live or stored: its feed, the state that it drives, and the view."""

    feed: Feed
    state: State = field(default_factory=State)
    view: View = field(default_factory=View)
    server: str | None = None  # its name, if it is one of a fleet
    from_table: bool = False  # it was opened from the fleet's table, to which Esc returns

    @property
    def fleet(self) -> FleetFeed | None:
        return self.feed if isinstance(self.feed, FleetFeed) else None

    @property
    def is_stored(self) -> bool:
        return not self.fleet.is_live if self.fleet else self.replay is not None

    @property
    def replay(self) -> ReplayFeed | None:
        return self.feed if isinstance(self.feed, ReplayFeed) else None

    @property
    def paused(self) -> bool:
        return not self.replay.playing if self.replay else self.view.cursor is not None

    @property
    def moment(self) -> float:
        """The time at the cursor, or else now."""
        return self.view.moment(self.state.now)

    @property
    def age_s(self) -> float:
        """How old a live server's figures are."""
        return 0.0 if self.state.as_of is None else time.monotonic() - self.state.as_of

    @property
    def stale(self) -> bool:
        return self.state.link.state == "lost" or self.age_s > STALE_S

    def clock(self, moment: float) -> str:
        if self.replay and not self.replay.timeline.by_the_clock:
            return elapsed(moment)
        return time_of_day(self.feed.unix_at(moment))

    def holds(self, moment: float) -> bool:
        """Whether the timeline can show that moment at its present zoom."""
        zoom, series = self.view.zoom, self.state.series(self.view.replica)
        return bool(self.replay or series.columns(zoom, column_of(moment, zoom), 1)[0])

    def go_to(self, moment: float) -> None:
        """Put the cursor on that moment, with what followed it in view."""
        if self.replay:
            self.replay.playing = False
            self.replay.seek(moment + self.view.span_s / 2)
        self.view.centre(moment, self.replay.position if self.replay else self.state.now)

    def apply_updates(self, seconds: float) -> bool:
        """Apply the feed's updates for about this long. True if more are waiting, or due soon."""
        deadline = time.monotonic() + seconds
        for update in self.feed.take():
            self.state.apply(update)
            if time.monotonic() > deadline:
                return True
        return self.replay is not None and self.state.seeks_done < self.replay.seeks


def open_replay(
    settings: Settings, run: int | str, at: str | None = None
) -> ReplayFeed | FleetFeed:
    """`at` is a time or a request's id. A fleet's run opens on its table of servers."""
    history = History(settings.db, create=False)
    try:
        if (wanted := parse_range(str(run))).since or wanted.until:
            raise BadInput("a replay takes a whole run; --at opens it at a time")
        record, server = history.runs.get(history.runs.observed(wanted.run)), wanted.server or None
        if server is None and is_of_fleet(history, record):
            if at is None:
                from console.session.stored_fleet import StoredFleetFeed  # slow to import

                history.close()
                return StoredFleetFeed(settings, record.run_id)
            from recipes.monitor.places import server_of_request

            server = server_of_request(history, record.run_id, at)
        timeline = RunTimeline(history, record.run_id, server)
        feed = ReplayFeed(history, timeline)
        if at is not None:
            from recipes.monitor.places import find_in_replay  # slow to import

            feed.opening_at = find_in_replay(history, feed.timeline, at)
        return feed
    except BaseException:
        history.close()
        raise


def _source_of(feed: Feed, server: str | None = None) -> Source:
    name = feed.timeline.server if isinstance(feed, ReplayFeed) else server
    return Source(feed, server=name, from_table=server is not None)


class Workspace:
    def __init__(self, settings: Settings, feed: Feed, *, read_only: bool = False) -> None:
        self.settings = settings
        self.read_only = read_only
        self.sources = [_source_of(feed)]  # then a fleet's server, or a replay, as each is opened
        self.rollout: RolloutJob | None = None
        self.experiment: Experiment | None = None
        self.demo: Job | None = None
        self.opening_at = feed.opening_at if isinstance(feed, ReplayFeed) else None
        self.earlier_policies: list[dict[str, Any]] = []  # for undo

    @property
    def attached(self) -> Source | None:
        """The live server that is followed in full. None on a fleet's table."""
        return next((s for s in self.sources if not (s.fleet or s.replay)), None)

    @property
    def _recorder(self) -> "RecorderProcess | None":
        first = self.sources[0]
        return None if first.is_stored else cast("LiveFeed | LiveFleetFeed", first.feed).recorder

    @property
    def source(self) -> Source:
        """The source that the screens show."""
        return self.sources[-1]

    @property
    def live(self) -> State | None:
        """The server's state, if it answers now."""
        attached = self.attached
        return attached.state if attached and attached.state.link.state == "up" else None

    @property
    def can_roll_out(self) -> bool:
        return bool(self.source.fleet) and not (self.source.is_stored or self.read_only)

    @property
    def can_switch(self) -> bool:
        return not self.read_only and self.live is not None and self.live.status is not None

    @property
    def client(self) -> "EngineClient":
        assert self.attached, "a replay or a fleet has no one engine"
        return cast("LiveFeed", self.attached.feed).client

    @property
    def recording(self) -> RecorderState | None:
        return self._recorder.state if self._recorder else None

    @cached_property
    def limits(self) -> "tuple[Limit, ...]":
        """The limits of --slo."""
        if self.settings.watching.slo is None:
            return ()
        from recipes.monitor.limits import watched_limits  # slow to import

        return watched_limits(self.settings.watching.slo)

    @property
    def attainment(self) -> "list[Attainment]":
        """The SLO attainment of what is shown; empty in a replay, or while figures are stale."""
        recorder, source = self._recorder, self.source
        if not recorder or recorder.state.problem or source.is_stored or source.stale:
            return []
        if source.server:
            rows = recorder.table.rows if recorder.table else []
            return next((row.attainment for row in rows if row.name == source.server), [])
        return recorder.attainment if source.state.link.state == "up" else []

    @property
    def alert_problem(self) -> str | None:
        """Not one that belongs to a server of a fleet, whose row tells of it."""
        if not (recorder := self._recorder):
            return None
        of_rows = [row.unwatchable for row in recorder.table.rows] if recorder.table else []
        return None if recorder.alert_problem in of_rows else recorder.alert_problem

    @property
    def demo_running(self) -> bool:
        return self.demo is not None and self.demo.running and not self.demo.cancelled

    @property
    def may_have_users(self) -> bool:
        """False only for a server that has never had a request."""
        status = self.live.status if self.live else None
        return not (status and status.idle and not status.last_seq)

    @property
    def experimenting(self) -> bool:
        return self.experiment is not None and self.experiment.job.running

    def start_experiment(self, experiment: Experiment) -> None:
        if not experiment.on_real_traffic:
            self.stop_demo()
        if self.attached:
            self.attached.view.follow()
        self.experiment = experiment

    def switched(self, before: dict[str, Any], reply: PolicyReply) -> None:
        """Record our own policy switch for undo, and show it without waiting for the next poll."""
        if self.earlier_policies[-1:] == [reply.config]:
            self.earlier_policies.pop()
        else:
            self.earlier_policies.append(before)
        if self.attached:
            self.attached.state.switched(reply)

    def stop_demo(self) -> None:
        if self.demo and self.demo_running:
            self.demo.cancel()

    def start_demo(self) -> None:
        self.demo = Job("recipes.runner.demo", [self.client.url], self.settings)

    def start_replay(self, feed: ReplayFeed | FleetFeed) -> None:
        self.end_replay()
        self.enter(feed)

    def end_replay(self) -> None:
        while len(self.sources) > 1 and self.source.is_stored:
            self.leave()

    def enter(self, feed: Feed, server: str | None = None) -> None:
        self.sources.append(_source_of(feed, server))
        feed.start()

    def leave(self) -> None:
        """Go back to the source before. What belongs to a live server ends with it."""
        if self.source is self.attached:
            self.stop_demo()
            self.earlier_policies.clear()
        self.sources.pop().feed.stop()

    def close(self) -> None:
        """Jobs stop first, so that a run can put its policy back and the recorder sees it all."""
        for job in (self.experiment and self.experiment.job, self.demo, self.rollout):
            if job:
                job.stop()
        for source in self.sources:
            source.feed.stop()
