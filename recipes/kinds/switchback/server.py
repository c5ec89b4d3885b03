"""A running server in a switchback. It has a thread of its own, so that it holds up no other."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue

from msgspec.structs import replace

from engine_bridge.client.following import EventPage, RingFollower
from engine_bridge.client.http import NoConnection
from engine_bridge.client.survey import Answering
from engine_bridge.protocol.control import Lease
from engine_bridge.protocol.errors import Busy, StepdeckError, Unavailable
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.status import Status
from recipes.kinds.switchback.lane import EventsRead
from recipes.runner.engine_testbed import LEASE_RAN_OUT

LEASE_S = 6.0

_RESTORE_S = 2.0  # for a server to put its policy back, once its lease has run out
_PAGE_EVENTS = 5000


class LeasedServer:
    """The `BusyServer` of a real engine. `held` holds its lease."""

    def __init__(self, server: Answering, lease: Lease, held: ExitStack, interval_s: float) -> None:
        self.found = Policy.reported(lease.restore)
        self.error: Exception | None = None
        self._store: Callable[[EventPage], object] = lambda page: None
        self._client, self._lease, self._held = server.client, lease, held
        self._interval_s = interval_s
        status = self._client.status()
        self._follower = RingFollower(self._client, status, backlog=0)
        self._follower.boot = self.boot = replace(self._follower.boot, pod=server.pod)
        self._version: int | None = status.policy_version  # None once the turns are over
        self._switches = 0
        self._returned_at = math.inf
        self._asked: SimpleQueue[Policy | None] = SimpleQueue()  # None gives up the lease
        self._news: SimpleQueue[tuple[Status, int, list[EventPage]]] = SimpleQueue()
        self._is_released, self._is_closed = threading.Event(), threading.Event()

    @property
    def has_returned(self) -> bool:
        return time.monotonic() >= self._returned_at

    @property
    def is_returning(self) -> bool:
        """Whether it answers, and has yet to say that it has its own policy back."""
        return not self.has_returned and (self.error is None or isinstance(self.error, Busy))

    def start(self, store: Callable[[EventPage], object]) -> None:
        """Hand the lease to the thread. `store` gets each page, in the thread that calls `read`."""
        self._store, self._held = store, self._held.pop_all()
        threading.Thread(target=self._work, name=self.boot.server, daemon=True).start()

    def switch(self, policy: Policy) -> None:
        self._asked.put(policy)

    def release(self) -> None:
        """Give up the lease, on which the server restores its policy. Readings go on."""
        self._is_released.set()
        self._asked.put(None)

    def close(self) -> None:
        self._is_closed.set()
        self.release()

    def read(self) -> EventsRead | None:
        error = self.error  # first, so that nothing read before it is lost
        news = [self._news.get() for _ in range(self._news.qsize())]
        if not news:
            if error:
                raise error
            return None
        pages = [page for *_, own in news for page in own]
        for page in pages:
            self._store(page)
        status, switches, _ = news[-1]
        events = [event for page in pages for event in page.events]
        return EventsRead(status.time, events, status.idle, switches, sum(p.missed for p in pages))

    def _work(self) -> None:
        # The runner may have closed the client of a server that hung.
        with suppress(Exception), self._held:
            self._noting_error(self._take_turns)
            self._count_on_expiry()  # now, as giving up the lease may hang too
        self._version = None
        self._noting_error(self._await_return)
        self._noting_error(self._read_on)

    def _noting_error(self, work: Callable[[], None]) -> None:
        try:
            work()
        except NoConnection:
            self.error = self.error or Unavailable(f"{self.boot.server} stopped answering")
        except Exception as error:  # `read` raises it in the runner's thread
            self.error = self.error or error

    def _take_turns(self) -> None:
        while not self._is_released.is_set():
            self._fetch()
            with suppress(Empty):
                policy = self._asked.get(timeout=self._interval_s)
                if policy and not self._is_released.is_set():
                    self._set_policy(policy)

    def _read_on(self) -> None:
        while not (self.error or self._is_closed.is_set()):
            self._fetch()
            self._is_closed.wait(self._interval_s)

    def _count_on_expiry(self) -> None:
        """A server that is out of reach returns by itself, once its lease has run out."""
        self._returned_at = time.monotonic() + LEASE_S + _RESTORE_S

    def _await_return(self) -> None:
        while not self._is_closed.is_set():
            try:
                lease = self._client.status().lease
            except StepdeckError as error:
                self.error = self.error or error
                if self.has_returned:
                    return
            else:
                if not lease or lease.holder != self._lease.holder:
                    self._returned_at = -math.inf
                    return
                self._count_on_expiry()
            self._is_closed.wait(self._interval_s)

    def _set_policy(self, policy: Policy) -> None:
        try:
            reply = self._client.set_policy(
                policy.model_dump(), if_version=self._version, live=True, holder=self._lease.holder
            )
        except Busy:
            self._checked_status()
            raise
        self._version = reply.policy_version
        self._switches += 1

    def _checked_status(self) -> Status:
        """Raise Busy if the turns are no longer ours to take. The lease comes first, since the
        engine's restore at its end is a switch too."""
        status = self._client.status()
        self._require_boot(status.boot_id)
        if self._version is not None:
            lease, ours = status.lease, (self._lease.holder, self._lease.number)
            if not lease or lease.expired or (lease.holder, lease.number) != ours:
                raise Busy(LEASE_RAN_OUT)
            if self._version != status.policy_version:
                raise Busy("the policy was switched from elsewhere")
        return status

    def _require_boot(self, boot_id: str) -> None:
        if boot_id != self.boot.boot_id:
            raise Unavailable(f"the engine at {self.boot.url} has restarted")

    def _fetch(self) -> None:
        status, pages = self._checked_status(), []
        while (page := self._follower.poll(_PAGE_EVENTS)).events:
            self._require_boot(page.boot.boot_id)
            pages.append(page)
            if page.last_seq >= status.last_seq:
                break
        self._news.put((status, self._switches, pages))
