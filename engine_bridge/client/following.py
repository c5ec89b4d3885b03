"""Follow a server's events across restarts: an engine's telemetry ring, or else its /metrics."""

import time
from collections import deque
from typing import Protocol
from urllib.parse import urlsplit
from uuid import uuid4

from msgspec import Struct
from msgspec.structs import replace

from engine_bridge.client.balancers import SeveralServers, sole_status
from engine_bridge.client.engine import EngineClient, NotStepdeck
from engine_bridge.protocol.boot import CLOCK_SLACK_S, AnyEvent, Boot
from engine_bridge.protocol.status import Status

_REMEMBERED_BOOTS = 256


class EventPage(Struct):
    """The events of `boot` that followed `after`."""

    boot: Boot
    after: int
    events: list[AnyEvent]

    @property
    def last_seq(self) -> int:
        return self.events[-1].seq if self.events else self.after

    @property
    def missed(self) -> int:
        """How many events before these had left the ring."""
        return self.last_seq - self.after - len(self.events)


class Follower(Protocol):
    boot: Boot  # of the latest page
    interval_s: float  # a good rest between polls

    def poll(self, limit: int, wait_s: float = 0.0) -> EventPage:
        """The next events. After a restart, the page begins the new boot."""

    def close(self) -> None: ...


def follow(client: EngineClient, backlog: int | None = None) -> Follower:
    """A follower that suits the server. Raises at once if the address or the key is wrong."""
    if urlsplit(client.url).path.endswith("/metrics"):
        return MetricsFollower(client)
    try:
        follower = RingFollower(client, sole_status(client), backlog)
    except NotStepdeck:
        return MetricsFollower(client)
    client.telemetry(limit=1)  # /status needs no admin key
    return follower


class RingFollower:
    """Reads the ring from `backlog` events before `status`, or with None from its oldest."""

    interval_s = 0.25
    boot: Boot
    _after: int

    def __init__(self, client: EngineClient, status: Status, backlog: int | None = None) -> None:
        self._client = client
        self._backlog = backlog
        self._ended_boots: deque[str] = deque(maxlen=_REMEMBERED_BOOTS)
        self._is_in_doubt = False  # another boot has answered, and it may be no restart
        self._begin(status)

    def poll(self, limit: int, wait_s: float = 0.0) -> EventPage:
        client = self._client
        if self._is_in_doubt:
            self._find_boot()
        reply = client.telemetry(self._after, self.boot.boot_id, limit, wait_s)
        if reply.boot_id != self.boot.boot_id:
            self._find_boot()
            reply = client.telemetry(self._after, self.boot.boot_id, limit)
            if reply.boot_id != self.boot.boot_id:
                self._is_in_doubt = True
                raise SeveralServers.at(client.url)
        if reply.events and not _is_now(self.boot, reply.events[-1].time):
            self._check_clock()
        page = EventPage(self.boot, self._after, list(reply.events))
        self._after = page.last_seq
        return page

    def close(self) -> None:
        """Does nothing: the caller owns the client."""

    def _find_boot(self) -> None:
        """Begin the boot that answers now, unless it shows the address to be a balancer's."""
        self._is_in_doubt = True
        status = sole_status(self._client)
        if status.boot_id in self._ended_boots:
            raise SeveralServers.at(self._client.url)
        self._is_in_doubt = False
        if status.boot_id != self.boot.boot_id:
            self._ended_boots.append(self.boot.boot_id)
            self._begin(status)

    def _check_clock(self) -> None:
        """Correct the boot's start time if the server's wall clock differs from ours."""
        asked, status, answered = time.time(), self._client.status(), time.time()
        timely = abs(answered - asked) < CLOCK_SLACK_S / 2
        if timely and status.boot_id == self.boot.boot_id:
            self.boot = _dated(self.boot, status.time)

    def _begin(self, status: Status) -> None:
        self.boot = Boot.of(status, self._client.url)
        self._after = 0 if self._backlog is None else max(0, status.last_seq - self._backlog)


class MetricsFollower:
    """Follows a server with no telemetry ring: each poll is one scrape of /metrics."""

    interval_s = 1.0

    def __init__(self, client: EngineClient) -> None:
        from engine_bridge.client.foreign import MetricsReader  # its parser is slow to import

        self._reader = MetricsReader(client.url, client.keys, client.hostname)
        try:
            self._unread: EventPage | None = self._scrape()
        except BaseException:
            self.close()
            raise

    def poll(self, limit: int, wait_s: float = 0.0) -> EventPage:
        page, self._unread = self._unread or self._scrape(), None
        return page

    def close(self) -> None:
        self._reader.close()

    def _scrape(self) -> EventPage:
        reader = self._reader
        sample = reader.read()
        if sample.seq == 1:
            self.boot = Boot(
                boot_id=uuid4().hex,
                started_unix=time.time(),
                engine=str(reader.server),
                url=reader.url,
                model=reader.model,
                scraped=reader.figures,
                process=reader.process,
            )
        self.boot = _dated(self.boot, sample.time)
        return EventPage(self.boot, sample.seq - 1, [sample])


def _is_now(boot: Boot, moment: float) -> bool:
    return abs(boot.started_unix + moment - time.time()) < CLOCK_SLACK_S


def _dated(boot: Boot, now: float) -> Boot:
    """The boot with `started_unix` shifted, so that `now` on its clock is our present time."""
    return boot if _is_now(boot, now) else replace(boot, started_unix=time.time() - now)
