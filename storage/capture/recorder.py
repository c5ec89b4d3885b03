"""Follow an engine into the history. One thread polls and one writes, so neither waits."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from msgspec.structs import replace

from engine_bridge.client.engine import EngineClient
from engine_bridge.client.following import EventPage, Follower, follow
from engine_bridge.protocol.errors import StepdeckError, Unavailable
from storage.capture.prune import drop_old_recordings
from storage.capture.recording import Recording
from storage.db.faults import HistoryMoved
from storage.db.records import RecorderState
from storage.history import History

PAGE_EVENTS = 10_000
_LONG_POLL_S = 0.25  # also the longest that stopping waits
BACKLOG_EVENTS = 200_000  # kept in memory while the file cannot be written
_RETRY_S = 0.5
_CHECK_FILE_EVERY_S = 1.0  # whether the file is still there, while there is nothing to write
_RETENTION_EVERY_S = 60.0
_LAST_PAGES = 50  # bounds the catching up, should the engine make events as fast as we fetch
_ENGINE_LEFT = "the engine went away"


class Recorder:
    """Records a server, and reconnects until it is stopped.

    `listener` gets each page, in a thread, before it is stored. To learn at once of a wrong address
    or key, make the `follower` first.
    """

    def __init__(
        self,
        history: History,
        client: EngineClient,
        *,
        follower: Follower | None = None,
        listener: Callable[[EventPage], object] | None = None,
        retention_days: float | None = None,
        label: str | None = None,
    ) -> None:
        self.state = RecorderState()
        self.run_ids: list[int] = []
        self._history = history
        self._client = client
        self._listener = listener
        self._retention_days = retention_days
        self._label = label
        self._follower = follower
        self._recording: Recording | None = None
        self._changed = threading.Condition()
        self._backlog: deque[EventPage] = deque()
        self._backlog_events = 0
        self._problems: dict[str, str | None] = {"engine": None, "file": None}
        self._wake_poller = threading.Event()
        self._stopping = self._polling_ended = False
        self._failure: Exception | None = None
        self._threads = [
            threading.Thread(target=self._guarded, args=[job], name=job.__name__, daemon=True)
            for job in (self._poll_until_stopped, self._write_until_stopped)
        ]

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def alive(self) -> bool:
        """False after an error that trying again cannot mend, which `stop` raises."""
        return self._failure is None

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def flush(self, seq: int | None = None, timeout_s: float = 60.0) -> None:
        """Wait until the file holds the engine's events up to `seq`, by default all so far."""
        status = self._client.status()
        wanted = status.last_seq if seq is None else seq
        self._wake_poller.set()
        with self._changed:
            if not self._changed.wait_for(
                lambda: self.state.boot_id == status.boot_id and self.state.stored_seq >= wanted,
                timeout_s,
            ):
                raise Unavailable(self.state.problem or "the recorder has fallen behind")

    def stop(self) -> None:
        """Catch up and end the run. Raises Unavailable if events could not be written."""
        self._stopping = True
        self._wake_poller.set()
        for thread in self._threads:
            thread.join()
        if self._follower:
            self._follower.close()
        if self._failure:
            raise self._failure

    def _guarded(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            self._failure = error
            self._stopping = True
            self._report("file", f"the recorder stopped: {error}")

    def _poll_until_stopped(self) -> None:
        try:
            while not self._stopping:
                if not self._fetch(wait=True):
                    self._wake_poller.wait(
                        self._follower.interval_s if self._follower else _RETRY_S
                    )
                    self._wake_poller.clear()
            for _ in range(_LAST_PAGES):
                if not self._fetch(wait=False):
                    break
        finally:
            with self._changed:
                self._polling_ended = True
                self._changed.notify_all()

    def _fetch(self, *, wait: bool) -> bool:
        """Fetch one page for the writing thread. True if more is ready."""
        try:
            self._follower = self._follower or follow(self._client)
            page = self._follower.poll(PAGE_EVENTS, _LONG_POLL_S if wait else 0)
        except StepdeckError as error:
            self._report("engine", str(error))
            return False
        self._report("engine", None)
        if self._listener:
            self._listener(page)
        with self._changed:
            if page.events or page.boot.boot_id != self._newest_boot_id():
                self._backlog.append(page)
                self._backlog_events += len(page.events)
                while self._backlog_events > BACKLOG_EVENTS:
                    self._backlog_events -= len(self._backlog.popleft().events)
                self._changed.notify_all()
        return len(page.events) == PAGE_EVENTS

    def _newest_boot_id(self) -> str | None:
        return self._backlog[-1].boot.boot_id if self._backlog else self.state.boot_id

    def _write_until_stopped(self) -> None:
        next_retention = 0.0
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._backlog or self._polling_ended, _CHECK_FILE_EVERY_S
                )
                page, is_last = self._backlog[0] if self._backlog else None, self._polling_ended
            try:
                self._history.database.follow_path()
                if page:
                    self._write(page)
                self._report("file", None)
            except HistoryMoved as error:
                self._start_anew(f"{error}; a new file there goes on from {time.strftime('%X')}")
            except StepdeckError as error:
                if is_last:
                    raise
                self._report("file", str(error))
                time.sleep(_RETRY_S)
            if page is None and is_last:
                break
            if self._retention_days and time.monotonic() > next_retention:
                next_retention = time.monotonic() + _RETENTION_EVERY_S
                with suppress(StepdeckError):  # storing reports the file's faults
                    drop_old_recordings(self._history, self._retention_days * 86_400)
        if self._recording:
            self._recording.finish(_ENGINE_LEFT if self._problems["engine"] else None)

    def _write(self, page: EventPage) -> None:
        if self._recording and self._recording.boot.boot_id != page.boot.boot_id:
            self._recording.finish(_ENGINE_LEFT)
            self._recording = None
        if self._recording is None:
            self._recording = Recording(self._history, page.boot, self._label)
            self.run_ids.append(self._recording.run_id)
        self._recording.store(page.events, page.boot.started_unix)
        with self._changed:
            if self._backlog and self._backlog[0] is page:
                self._backlog_events -= len(self._backlog.popleft().events)
            self.state = replace(
                self.state,
                run_id=self._recording.run_id,
                boot_id=page.boot.boot_id,
                stored_seq=page.last_seq,
            )
            self._changed.notify_all()

    def _start_anew(self, warning: str) -> None:
        self._history.abandon_runs()
        self._recording = None
        self.run_ids.clear()
        with self._changed:
            # With no boot on record, the next page is written even if it is empty.
            self.state = replace(self.state, run_id=None, boot_id=None, warning=warning)

    def _report(self, source: str, problem: str | None) -> None:
        with self._changed:
            self._problems[source] = problem
            self.state = replace(
                self.state, problem=self._problems["file"] or self._problems["engine"]
            )
