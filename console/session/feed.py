"""A thread that reads a server or a stored run, and queues updates for the reducer."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from math import inf
from queue import Empty, Full, Queue
from typing import TYPE_CHECKING

from recipes.monitor.timeline import Segment
from recipes.monitor.updates import Update
from storage.history import History

if TYPE_CHECKING:
    from recipes.monitor.server_rows import FleetTable

# Small pages and a short queue: the reducer takes one page between keys, and memory stays flat.
PAGE_EVENTS = 500
_QUEUED = 32


class Feed(ABC):
    def __init__(self) -> None:
        self.failure: Exception | None = None  # why the thread ended by itself
        self._updates: Queue[Update] = Queue(_QUEUED)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._guarded, name="feed", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()

    def take(self) -> Iterator[Update]:
        """The updates that are ready, without waiting."""
        while True:
            try:
                yield self._updates.get_nowait()
            except Empty:
                return

    @abstractmethod
    def segments(self, history: History) -> Sequence[Segment]:
        """Where the history keeps this feed's events."""

    @abstractmethod
    def unix_at(self, moment: float) -> float:
        """What the wall clock read at that moment of the time axis."""

    @abstractmethod
    def _run(self) -> None:
        """Post updates until stopped."""

    def _post(self, update: Update) -> None:
        while not self._stopping.is_set():
            try:
                return self._updates.put(update, timeout=0.2)
            except Full:
                continue
        return None

    def _guarded(self) -> None:
        try:
            self._run()
        except Exception as error:
            if not self._stopping.is_set():
                self.failure = error


class FleetFeed(Feed):
    """Gives a table of servers, and none of their events. Its time axis is Unix time."""

    is_live = False

    def __init__(self, description: str) -> None:
        super().__init__()
        self.description = description
        self.run_id: int | None = None
        self.table: FleetTable | None = None
        self.problem: str | None = None

    @abstractmethod
    def of_server(self, name: str) -> Feed:
        """A new feed of that server's events. It may read the history."""

    def segments(self, history: History) -> list[Segment]:
        if (run_id := self.run_id) is None:
            return []
        boots = [
            (span, history.events.boot(span.boot_id)) for span in history.events.ranges(run_id)
        ]
        boots.sort(key=lambda each: each[1].started_unix)
        return [Segment(run_id, s, b.started_unix, inf, b.started_unix, b) for s, b in boots]

    def unix_at(self, moment: float) -> float:
        return moment
