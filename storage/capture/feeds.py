"""Polls a fleet's servers, each in a thread of its own, so that none can hold up another."""

import math
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from engine_bridge.client.balancers import SeveralServers
from engine_bridge.client.fleet import Fleet, Server
from engine_bridge.client.following import EventPage, Follower, follow
from engine_bridge.client.keys import Keys
from engine_bridge.protocol.boot import Boot, without_secrets
from engine_bridge.protocol.errors import StepdeckError, Unavailable
from engine_bridge.protocol.status import Status
from storage.db.records import ServerCondition, ServerState

PAGE_EVENTS = 10_000
SMALLEST_PAGE_EVENTS = 1000
_EVENTS_IN_FLIGHT = 40_000  # over the whole fleet, which makes a large one's pages smaller
LIST_EVERY_S = 3.0
LINGER_S = 120.0  # a server that is no longer listed is followed this long, while it drains
TIMEOUT_S = 10.0
_LONG_POLL_S = 0.25
_RETRY_S = 0.5
_STATUS_EVERY_S = 1.0
_POLLS_PER_S = 48.0  # over the whole fleet. A large one is asked less often, for larger pages
_LONGEST_REST_S = 2.0
_LAST_EVENTS = 500_000  # bounds the catching up, should the engine make events as fast as we fetch
_STOP_PATIENCE_S = 5.0  # for a server that has gone silent
_DUPLICATE_REST_S = 3.0
_BALANCER_REST_S = 60.0
_FORGET_AFTER_S = 60.0  # a server that has left is reported for this long


class ServerPage(EventPage):
    """A page, whose boot is dated by our clock. `status`, if any, was fetched just before it."""

    source: Server
    status: Status | None = None

    @property
    def server(self) -> str:
        return self.source.name


class Feeds:
    """One feed for each server of a fleet, as servers come and go.

    `deliver` gets each page, and `cut` the id of each boot that may have made events which nobody
    fetched. Both are called from the feeds' threads.
    """

    def __init__(
        self,
        fleet: Fleet,
        keys: Keys,
        deliver: Callable[[ServerPage], object],
        cut: Callable[[str], object],
        *,
        with_status: bool,
    ) -> None:
        self.keys, self.deliver, self.cut, self.with_status = keys, deliver, cut, with_status
        self.problem: str | None = None  # why there is no list of servers just now
        self.stopping = threading.Event()
        self.by_name: dict[str, ServerFeed] = {}  # replaced whole, so any thread may read it
        self._fleet = fleet
        self._listed = threading.Event()
        self._claiming = threading.Lock()
        self._thread = threading.Thread(target=self._keep_listing, name="discovery", daemon=True)

    @property
    def states(self) -> dict[str, ServerState]:
        return {name: feed.state for name, feed in self.by_name.items()}

    @property
    def all_tried(self) -> bool:
        conditions = (feed.state.condition for feed in self.by_name.values())
        return self._listed.is_set() and "connecting" not in conditions

    @property
    def refusal(self) -> SeveralServers | None:
        """Set if every address is a load balancer's, so that there is nothing to record."""
        found = [feed.balancer for feed in self.by_name.values()]
        return found[0] if found and all(found) else None

    @property
    def rest_s(self) -> float:
        """The least time between two polls of one server."""
        return min(max(len(self.by_name) - 1, 0) / _POLLS_PER_S, _LONGEST_REST_S)

    @property
    def page_events(self) -> int:
        share = _EVENTS_IN_FLIGHT // max(len(self.by_name), 1)
        return min(max(share, SMALLEST_PAGE_EVENTS), PAGE_EVENTS)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> list["ServerFeed"]:
        """Have every feed poll at once."""
        self._listed.wait(TIMEOUT_S)
        feeds = list(self.by_name.values())
        for feed in feeds:
            feed.woken.set()
        return feeds

    def stop(self) -> None:
        """Fetch what the servers still hold."""
        self.stopping.set()
        feeds, since = self.wake(), time.monotonic()
        for feed in feeds:
            feed.join(since)

    def claim(self, feed: "ServerFeed", boot: Boot) -> "ServerFeed":
        """The feed that follows this boot: `feed`, unless another reached it first."""
        with self._claiming:
            for other in self.by_name.values():
                if other is not feed and other.follows(boot) and other.state.condition != "left":
                    return other
            if feed.boot_id:
                self.cut(feed.boot_id)
            feed.boot_id, feed.process = boot.boot_id, boot.process
            return feed

    def _keep_listing(self) -> None:
        while True:
            try:
                servers = self._fleet.servers()
                self._follow(servers)
                self.problem = None if servers else f"found no servers: {self._fleet.description}"
            except Exception as error:  # the servers that are known are still followed
                self.problem = f"cannot list the servers: {_words(error)}"
            self._listed.set()
            if self.stopping.wait(LIST_EVERY_S):
                return

    def _follow(self, servers: list[Server]) -> None:
        listed = {server.name: server for server in servers}
        feeds, new = dict(self.by_name), []
        for name, feed in self.by_name.items():
            if name not in listed:
                feed.unlisted_at = feed.unlisted_at or time.monotonic()
                if time.monotonic() > feed.left_at + _FORGET_AFTER_S:
                    del feeds[name]
        for name, server in listed.items():
            if known := feeds.get(name):
                if known.server == server and known.state.condition != "left":
                    known.unlisted_at = None
                    continue
                known.abandon()  # a pod keeps its name at a new address
            new.append(ServerFeed(server, self))
            feeds[name] = new[-1]
        self.by_name = dict(sorted(feeds.items()))
        for feed in new:
            feed.start()


class ServerFeed:
    """Follows one server across its restarts, until it leaves the fleet."""

    def __init__(self, server: Server, feeds: Feeds) -> None:
        self.server = server
        self.state = ServerState(url=without_secrets(server.url))
        self.boot_id: str | None = None
        self.process: str | None = None
        self.unlisted_at: float | None = None
        self.left_at = math.inf
        self.balancer: SeveralServers | None = None  # set while the address seems to be one
        self.woken = threading.Event()
        self.client = server.client(feeds.keys, TIMEOUT_S)
        self._feeds = feeds
        self._follower: Follower | None = None
        self._undated: Boot | None = None  # the follower's, from which `_boot` was made
        self._boot: Boot | None = None
        self._asked_at = math.inf  # while it waits for the server
        self._status_at = -math.inf
        self._was_quiet = self._abandoned = False
        self._twin: ServerFeed | None = None  # reaches the same server under another name
        self._thread = threading.Thread(target=self._run, name=server.name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def join(self, since: float) -> None:
        """Wait for the last pages, but only while the server answers."""
        while self._thread.is_alive():
            if time.monotonic() > max(since, self._asked_at) + _STOP_PATIENCE_S:
                if self.state.condition != "left":
                    self._fail(Unavailable(f"{self.state.url} did not answer in time"))
                break
            self._thread.join(0.1)
        if self.state.condition == "failing":
            self.abandon()

    def follows(self, boot: Boot) -> bool:
        return self.process == boot.process if boot.process else self.boot_id == boot.boot_id

    def abandon(self) -> None:
        if self.boot_id and self.state.condition != "left":
            self._feeds.cut(self.boot_id)
        self._abandoned = True

    def _run(self) -> None:
        try:
            while not (self._feeds.stopping.is_set() or self._is_over):
                if not self._fetch(wait=True):
                    self.woken.wait(self._rest_s)
                    self.woken.clear()
            for _ in range(_LAST_EVENTS // self._feeds.page_events):
                if self._is_over or self.balancer or not self._fetch(wait=False):
                    break
        finally:
            if self._follower:
                self._follower.close()
            self.client.close()

    @property
    def _is_over(self) -> bool:
        return self._abandoned or self.state.condition == "left"

    @property
    def _rest_s(self) -> float:
        if self.balancer:
            return _BALANCER_REST_S
        if self._twin:
            return _DUPLICATE_REST_S
        return max(self._follower.interval_s if self._follower else _RETRY_S, self._feeds.rest_s)

    def _fetch(self, *, wait: bool) -> bool:
        """Fetch and deliver one page. True if more is ready."""
        limit, self._asked_at = self._feeds.page_events, time.monotonic()
        try:
            page = self._poll(limit, wait)
        except Exception as error:  # whatever one server sends, the others are still recorded
            self._fail(error)
            return False
        finally:
            self._asked_at = math.inf
        self.balancer = None
        if self._abandoned:
            return False
        # The address of a server that has left may soon be another's.
        if self.unlisted_at and page.boot.boot_id != self.boot_id:
            self._leave()
            return False
        if page.boot.boot_id != self.boot_id and not self._claim(page.boot):
            return False
        self._was_quiet = not page.events or page.boot.is_scraped
        self._feeds.deliver(page)
        self._become("recording")
        if self.unlisted_at and time.monotonic() > self.unlisted_at + LINGER_S:
            self._leave()
        return len(page.events) == limit

    def _poll(self, limit: int, wait: bool) -> ServerPage:
        follower = self._follower = self._follower or follow(self.client)
        status = None
        is_due = time.monotonic() - self._status_at >= _STATUS_EVERY_S
        if self._feeds.with_status and follower.boot.status and is_due:
            self._status_at, status = time.monotonic(), self.client.status()
        page = follower.poll(limit, _LONG_POLL_S if wait and not status else 0)
        if page.events and page.last_seq - page.events[0].seq + 1 != len(page.events):
            raise Unavailable(f"{self.state.url} sent events that are not numbered in order")
        if self._boot is None or page.boot is not self._undated:
            self._boot, self._undated = self._dated(page.boot), page.boot
        if status and status.boot_id != page.boot.boot_id:
            status = None
        return ServerPage(self._boot, page.after, page.events, self.server, status)

    def _dated(self, boot: Boot) -> Boot:
        """The boot on our clock. The server's own wall clock only decides within a round trip."""
        origin = boot.started_unix
        if boot.status:
            asked, status, answered = time.time(), self.client.status(), time.time()
            if status.boot_id == boot.boot_id:
                origin = min(max(status.started_unix, asked - status.time), answered - status.time)
        return replace(boot, started_unix=origin, pod=self.server.pod)

    def _claim(self, boot: Boot) -> bool:
        """False if the boot is recorded under another name."""
        twin, self._twin = self._twin, None
        # After a restart, the name that was in use gets one rest's time to claim the new boot.
        if not (twin and not twin.follows(boot) and not twin.unlisted_at):
            if (twin := self._feeds.claim(self, boot)) is self:
                return True
            self._twin = twin
        self._become("duplicate", f"it is the same server as {twin.server.name}")
        if self._follower:  # so that it starts from the oldest event, should it take over
            self._follower.close()
        self._follower = None
        return False

    def _fail(self, error: Exception) -> None:
        if self.unlisted_at:
            self._leave()
            return
        self.balancer = error if isinstance(error, SeveralServers) else None
        self._become("failing", _words(error))
        if self._follower and not isinstance(error, StepdeckError):
            self._follower.close()
            self._follower = None

    def _leave(self) -> None:
        if self.boot_id and not self._was_quiet:
            self._feeds.cut(self.boot_id)
        self.left_at = time.monotonic()
        self._become("left")

    def _become(self, condition: ServerCondition, problem: str | None = None) -> None:
        self.state = ServerState(self.state.url, condition, problem, self.boot_id)


def _words(error: Exception) -> str:
    return str(error) if isinstance(error, StepdeckError) else repr(error)
