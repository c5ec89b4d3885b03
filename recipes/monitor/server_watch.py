"""One server's part in a `Watcher`: its pages and statuses go to its own `Alerter`."""

import threading
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from operator import attrgetter

from msgspec.structs import replace

from engine_bridge.client.fleet import Server
from engine_bridge.protocol.boot import AnyEvent
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.status import Status
from engine_bridge.telemetry.limits import Limit
from recipes.monitor.alerts import Alerter
from recipes.monitor.limits import COUNTS, Attainment, check_watchable
from recipes.monitor.totals import ServerTotals
from storage.capture.feeds import SMALLEST_PAGE_EVENTS, ServerPage
from storage.db.records import ServerState

SILENCE_S = 10.0  # with no reply from the server, before that is an alert
_PAGES_KEPT = 100  # if watching falls behind recording, it skips the older ones
# A feed that fetches a long backlog waits a little for the watcher, once it is this far ahead.
_PAGES_AHEAD, _CATCH_UP_S = 4, 5.0
_seq = attrgetter("seq")


class ServerWatch:
    """`alerter.state` is the server's live state, and `alerter.open` its open alerts."""

    def __init__(
        self, name: str, limits: Sequence[Limit], complain: Callable[[str], object]
    ) -> None:
        self.name = name
        self.alerter = Alerter(limits)
        self.link = ServerState(url="")  # how recording it goes
        self.source: Server | None = None  # how to reach it
        self.caught_up = False  # with the events that the server held when watching began
        self.first_seqs: dict[str, int] = {}  # the first seen of each boot; the watcher empties it
        self.totals: ServerTotals | None = None  # if set, it counts what follows catching up
        self.unwatchable: str | None = None  # why a limit cannot be judged on this boot
        self.restarts = self.events_missed = 0
        self._received = "", 0  # the latest boot's id, and its last seq
        self._of_backlog: list[Attainment] | None = None
        self._complain = complain
        self._pages: deque[ServerPage] = deque(maxlen=_PAGES_KEPT)
        self._last_page_at = time.monotonic()
        self._was_read = threading.Event()
        self._unreadable_boot_id: str | None = None
        self._status: Status | None = None  # fetched, but its events are not all in

    @property
    def attainment(self) -> list[Attainment]:
        return [replace(each) for each in self.alerter.limits.attainments.values()]

    @property
    def attainment_since_caught_up(self) -> list[Attainment]:
        """Without the backlog, which an earlier recorder may have reported already."""
        return [
            replace(now, **{name: getattr(now, name) - getattr(then, name) for name in COUNTS})
            for now, then in zip(self.attainment, self._of_backlog or self.attainment, strict=True)
        ]

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self._last_page_at

    @property
    def is_answering(self) -> bool:
        is_recorded = self.link.condition == "recording" and self.silent_s <= SILENCE_S
        return is_recorded and self.alerter.state.boot is not None

    def receive(self, page: ServerPage) -> None:
        """The one method that is called from the feed's thread."""
        self._last_page_at, self.source = time.monotonic(), page.source
        self._count_losses(page)
        self._pages.append(page)
        if len(page.events) >= SMALLEST_PAGE_EVENTS and len(self._pages) > _PAGES_AHEAD:
            self._was_read.clear()
            self._was_read.wait(_CATCH_UP_S)
            self._last_page_at = time.monotonic()

    def read(self) -> None:
        """Feed the received pages to the alerter, and notice if none has come for long."""
        for _ in range(len(self._pages)):
            page = self._pages.popleft()
            try:
                if page.boot.boot_id != self._unreadable_boot_id:
                    self._read_page(page)
            except Exception as error:  # whatever one server sends, the others are still watched
                self._unreadable_boot_id = page.boot.boot_id
                self._complain(f"{self.name} gets no alerts until it restarts: {error!r}")
        self._was_read.set()
        silent_s = self.silent_s
        is_expected = self.link.condition in ("recording", "failing")
        if self.alerter.state.boot and is_expected and silent_s > SILENCE_S:
            self._status, self.caught_up = None, True
            why = self.link.problem or "no reply has come"
            self.alerter.unanswered(self.alerter.state.now + silent_s, why)

    def _count_losses(self, page: ServerPage) -> None:
        boot_id, seq = self._received
        if page.boot.boot_id != boot_id:
            self.restarts += bool(boot_id)
            seq = 0 if boot_id else page.last_seq  # what went before watching began is no loss
        self.events_missed += max(page.last_seq - len(page.events) - seq, 0)
        self._received = page.boot.boot_id, max(seq, page.last_seq)

    def _read_page(self, page: ServerPage) -> None:
        """A status goes in after the events that it counts. It shows that time has passed without
        events, and which replicas are down."""
        alerter = self.alerter
        if not alerter.state.boot or page.boot.boot_id != alerter.state.boot.boot_id:
            self._begin(page)
        self._status = status = self._status or page.status
        earlier = bisect_right(page.events, status.last_seq, key=_seq) if status else 0
        self._feed(page, page.events[:earlier])
        if status and page.last_seq >= status.last_seq:
            alerter.take_status(status)
            self._status, self.caught_up = None, True
        self._feed(page, page.events[earlier:])
        self.caught_up |= alerter.state.sampled
        if self.caught_up and self._of_backlog is None:
            self._of_backlog = self.attainment

    def _begin(self, page: ServerPage) -> None:
        self._status = self.unwatchable = None
        self.alerter.begin(page.boot)
        self.first_seqs[page.boot.boot_id] = page.last_seq - len(page.events) + 1
        try:
            check_watchable(self.alerter.limits.attainments, page.boot)
        except BadInput as refusal:
            self.unwatchable = str(refusal)
            self._complain(self.unwatchable)

    def _feed(self, page: ServerPage, events: Sequence[AnyEvent]) -> None:
        alerter = self.alerter
        # A feed that starts afresh sends the ring again.
        if events := events[bisect_right(events, alerter.seq, key=_seq) :]:
            alerter.date(events[0].time, page.boot.started_unix)
            if self.totals and self.caught_up:
                alerter.state.count_into(self.totals)
            alerter.feed(events, events[0].seq - alerter.seq - 1)
