"""All that the screens share: what is being watched, and the work that runs beside it."""

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import msgspec

from console.session.experiment import Experiment
from console.session.feed import Feed
from console.session.jobs import Job
from console.session.replay import ReplayFeed
from console.session.settings import Settings
from console.session.view import View
from engine_bridge.protocol.control import PolicyReply
from engine_bridge.support.display import elapsed, time_of_day
from recipes.monitor.state import State
from recipes.monitor.timeline import RunTimeline
from recipes.monitor.updates import Link
from storage.db.records import RecorderState
from storage.history import History

if TYPE_CHECKING:  # a replay opens sooner without the HTTP client
    from console.session.live import LiveFeed
    from engine_bridge.client import EngineClient


@dataclass
class Source:
    """A feed, the state that it drives, and the operator's view of that."""

    feed: Feed
    state: State = field(default_factory=State)
    view: View = field(default_factory=View)
    heard: float = field(default_factory=time.monotonic)  # when news last came

    @property
    def replay(self) -> ReplayFeed | None:
        return self.feed if isinstance(self.feed, ReplayFeed) else None

    @property
    def paused(self) -> bool:
        return not self.replay.playing if self.replay else self.view.cursor is not None

    def clock(self, moment: float) -> str:
        return elapsed(moment) if self.replay else time_of_day(moment)

    def digest(self, seconds: float) -> bool:
        """Apply updates for about this long. True if the time ran out first."""
        deadline = time.monotonic() + seconds
        for update in self.feed.take():
            self.state.apply(update)
            if not isinstance(update, Link):
                self.heard = time.monotonic()
            if time.monotonic() > deadline:
                return True
        return False


def open_replay(settings: Settings, run: int | str) -> ReplayFeed:
    history = History(settings.db, create=False)
    try:
        return ReplayFeed(history, RunTimeline(history, run))
    except BaseException:
        history.close()
        raise


class Workspace:
    def __init__(self, settings: Settings, feed: Feed, *, read_only: bool = False) -> None:
        self.settings = settings
        self.read_only = read_only
        self.decks = [Source(feed)]  # a replay lies on top of what it was opened from
        self.experiment: Experiment | None = None
        self.demo: Job | None = None
        self.earlier_policies: list[dict[str, Any]] = []  # for undo
        self._feed = None if isinstance(feed, ReplayFeed) else cast("LiveFeed", feed)

    @property
    def deck(self) -> Source:
        return self.decks[-1]

    @property
    def live(self) -> State | None:
        """The server's state, if it answers now."""
        state = self.decks[0].state
        return state if self._feed and state.link.state == "up" else None

    @property
    def can_switch(self) -> bool:
        return not self.read_only and self.live is not None and self.live.status is not None

    @property
    def client(self) -> "EngineClient":
        assert self._feed, "a replay has no engine"
        return self._feed.client

    @property
    def recording(self) -> RecorderState | None:
        return self._feed.recorder.state if self._feed and self._feed.recorder else None

    @property
    def demo_running(self) -> bool:
        return self.demo is not None and self.demo.running and not self.demo.cancelled

    @property
    def experimenting(self) -> bool:
        return self.experiment is not None and self.experiment.job.running

    def history(self) -> History:
        """For a `with` block, off the screen's thread."""
        return History(self.settings.db, create=False)

    def switched(self, reply: PolicyReply) -> None:
        """Show our own switch at once, without waiting for the next poll."""
        state = self.decks[0].state
        if state.status:
            news = {"policy": reply.config, "policy_version": reply.policy_version, "lease": None}
            state.apply(msgspec.structs.replace(state.status, **news))

    def start_demo(self) -> None:
        self.demo = Job("recipes.runner.demo", [self.client.url], self.settings)

    def start_replay(self, feed: ReplayFeed) -> None:
        self.end_replay()
        self.decks.append(Source(feed))
        feed.start()

    def end_replay(self) -> None:
        if len(self.decks) > 1:
            self.decks.pop().feed.stop()

    def close(self) -> None:
        """Load stops first, so a run can put its policy back, and the recorder sees it all."""
        for job in (self.experiment and self.experiment.job, self.demo):
            if job:
                job.stop()
        for deck in self.decks:
            deck.feed.stop()
