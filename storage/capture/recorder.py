"""Follow a fleet into the history. Its feeds poll and one thread writes, so neither waits."""

import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Self

from engine_bridge.client.fleet import Fleet, UrlFleet
from engine_bridge.client.keys import Keys
from engine_bridge.protocol.errors import StepdeckError, Unavailable
from storage.capture.feeds import Feeds, ServerPage
from storage.capture.housekeeping import Housekeeper, Keeping
from storage.capture.recording import Recording
from storage.db.faults import HistoryMoved
from storage.db.records import Range, RecorderState, ServerState
from storage.history import History

BACKLOG_EVENTS = 200_000  # kept in memory while the file cannot be written
_AHEAD_EVENTS = 50_000  # how far the feeds may run ahead of a writer that is merely slow
_BATCH_EVENTS = 20_000  # in one transaction
_RETRY_S = 0.5
_CHECK_FILE_EVERY_S = 1.0  # whether the file is still there, while there is nothing to write
_FIRST_ANSWERS_S = 2.0  # the run to join is chosen by the servers that have answered by then
_STORE_SERVERS_EVERY_S = 10.0


class Recorder:
    """Records a fleet's servers as one run, and reconnects until it is stopped.

    `listener` gets each page before it is stored, in the thread of that server's feed. With a
    listener, about one page a second carries the server's status.
    """

    def __init__(
        self,
        history: History,
        fleet: Fleet,
        keys: Keys | None = None,
        *,
        listener: Callable[[ServerPage], object] | None = None,
        keeping: Keeping | None = None,
        label: str | None = None,
    ) -> None:
        self.recording: Recording | None = None  # None until a server has answered
        self.feeds = Feeds(
            fleet, keys or Keys(), self._take, self._cut_later, with_status=listener is not None
        )
        self._history = history
        self._listener = listener
        self._housekeeper = Housekeeper(history, keeping or Keeping())
        self.alone = isinstance(fleet, UrlFleet) and len(fleet.servers()) == 1
        self._begin = partial(
            Recording, history, label=label, fleet=fleet.description, alone=self.alone
        )
        self._changed = threading.Condition()
        self._backlog: deque[ServerPage] = deque()
        self._backlog_events = 0
        self._to_cut: set[str] = set()
        self._stored: dict[str, tuple[str, int]] = {}  # each server's boot id and last seq
        self._servers_stored: tuple[dict[str, ServerState], float] = {}, 0.0
        self._file_problem: str | None = None
        self._warning: str | None = None
        self._polling_ended = False
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._write_guarded, name="writer", daemon=True)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def alive(self) -> bool:
        """False after an error that trying again cannot mend, which `stop` raises."""
        return self._failure is None

    @property
    def own_problem(self) -> str | None:
        """What is wrong with the file, or with the list of servers."""
        return self._file_problem or self.feeds.problem

    @property
    def state(self) -> RecorderState:
        servers, recording = self.feeds.states, self.recording
        problem = self.own_problem
        if self.alone:
            problem = problem or next((server.problem for server in servers.values()), None)
        warning = self._housekeeper.problem or self._warning
        return RecorderState(recording.run_id if recording else None, problem, warning, servers)

    def start(self) -> None:
        self.feeds.start()
        self._thread.start()
        self._housekeeper.start()

    def flush(self, timeout_s: float = 60.0) -> None:
        """Wait until the file holds all events so far. Every server must have a telemetry ring."""
        wanted = {feed.server.name: feed.client.status() for feed in self.feeds.wake()}
        self.feeds.wake()

        def holds_all() -> bool:
            held = dict(self._stored.values())
            return all(held.get(each.boot_id, -1) >= each.last_seq for each in wanted.values())

        with self._changed:
            if not self._changed.wait_for(holds_all, timeout_s):
                raise Unavailable(self.state.problem or "the recorder has fallen behind")

    def stop(self) -> None:
        """Catch up and end the run. Raises Unavailable if events could not be written."""
        self.feeds.stop()
        with self._changed:
            self._polling_ended = True
            self._changed.notify_all()
        self._thread.join()
        self._housekeeper.stop()
        if self._failure:
            raise self._failure

    def _take(self, page: ServerPage) -> None:
        if self._listener:
            self._listener(page)
        with self._changed:
            # Until the writer has room, the server's ring is the better place for its events.
            self._changed.wait_for(
                lambda: self._backlog_events < _AHEAD_EVENTS or self._file_problem
            )
            stored_boot_id, _ = self._stored.get(page.server, (None, 0))
            if page.events or (page.boot.boot_id != stored_boot_id and not self._holds(page)):
                self._backlog.append(page)
                self._backlog_events += len(page.events)
                while self._backlog_events > BACKLOG_EVENTS:
                    self._backlog_events -= len(self._backlog.popleft().events)
                self._changed.notify_all()

    def _holds(self, page: ServerPage) -> bool:
        return any(each.boot.boot_id == page.boot.boot_id for each in self._backlog)

    def _cut_later(self, boot_id: str) -> None:
        with self._changed:
            self._to_cut.add(boot_id)

    def _write_guarded(self) -> None:
        try:
            self._write_until_stopped()
        except Exception as error:
            self._failure = error
            self._report(f"the recorder stopped: {error}")
            self.feeds.stopping.set()

    def _write_until_stopped(self) -> None:
        deadline = time.monotonic() + _FIRST_ANSWERS_S
        while not (self.feeds.all_tried or self._polling_ended or time.monotonic() > deadline):
            time.sleep(0.01)
        while True:
            pages, is_last = self._next_batch()
            try:
                self._history.database.follow_path()
                self._write(pages, is_last)
                self._file_problem = None
            except HistoryMoved as error:
                self._start_anew(f"{error}; a new file there goes on from {time.strftime('%X')}")
            except StepdeckError as error:
                if is_last:
                    raise
                self._report(str(error))
                time.sleep(_RETRY_S)
            if is_last and not pages:
                break
            if not (self._polling_ended or self._backlog_events > _BATCH_EVENTS):
                time.sleep(self.feeds.rest_s / 4)  # a large fleet's pages share a transaction
        if self.recording:
            conditions = {server.condition for server in self.feeds.states.values()}
            all_lost = "failing" in conditions and "recording" not in conditions
            who = "the engine" if self.alone else "every server"
            self.recording.finish(f"{who} went away" if all_lost else None)

    def _next_batch(self) -> tuple[list[ServerPage], bool]:
        """The oldest pages, which stay in the backlog until written, and whether polling ended."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._backlog or self._polling_ended, _CHECK_FILE_EVERY_S
            )
            pages, events = [], 0
            for page in self._backlog:
                pages.append(page)
                if (events := events + len(page.events)) >= _BATCH_EVENTS:
                    break
            return pages, self._polling_ended

    def _write(self, pages: list[ServerPage], is_last: bool) -> None:
        if self.recording is None:
            if not pages:
                return
            with self._changed:
                boots = [page.boot for page in (*pages, *self._backlog)]
            self.recording = self._begin(boots)
        if pages:
            with self._history.database.write() as connection:
                stored = [page for page in pages if self._store(connection, self.recording, page)]
            for page in stored:
                if page.events and not page.boot.is_scraped:
                    span = Range(page.boot.boot_id, page.events[0].seq, page.last_seq)
                    self._history.digests.keep(span)
        with self._changed:
            for page in pages:
                if self._backlog and self._backlog[0] is page:
                    self._backlog_events -= len(self._backlog.popleft().events)
                self._stored[page.server] = page.boot.boot_id, page.last_seq
            ended = self._to_cut - {page.boot.boot_id for page in self._backlog}
            self._changed.notify_all()
        for boot_id in ended:
            self.recording.cut(boot_id)
            with self._changed:
                self._to_cut.discard(boot_id)
        servers, (before, at) = self.feeds.states, self._servers_stored
        if is_last or servers != before or time.monotonic() - at > _STORE_SERVERS_EVERY_S:
            self.recording.store_servers(servers)
            self._servers_stored = servers, time.monotonic()
            with self._changed:
                self._stored = {name: at for name, at in self._stored.items() if name in servers}

    def _store(
        self, connection: sqlite3.Connection, recording: Recording, page: ServerPage
    ) -> bool:
        """A page with values that the file cannot hold becomes a gap, and the others go in."""
        connection.execute("SAVEPOINT page")
        try:
            recording.store(page.boot, page.events)
        except (ArithmeticError, ValueError, sqlite3.IntegrityError) as error:
            connection.execute("ROLLBACK TO page")
            self._warning = f"some events of {page.server} could not be stored: {error}"
            return False
        connection.execute("RELEASE page")
        return True

    def _report(self, problem: str) -> None:
        with self._changed:
            self._file_problem = problem
            self._changed.notify_all()

    def _start_anew(self, warning: str) -> None:
        self._history.abandon_runs()
        self.recording, self._servers_stored, self._warning = None, ({}, 0.0), warning
        with self._changed:
            self._stored.clear()  # so that each server's next page is written, even if it is empty
