"""A recorder with alerting: it stores alerts, announces them and runs `--on-alert`."""

import threading
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Literal, Self

import msgspec

from engine_bridge.client.engine import EngineClient
from engine_bridge.client.following import EventPage, Follower
from engine_bridge.protocol.boot import without_secrets
from engine_bridge.protocol.errors import BadInput, StepdeckError
from engine_bridge.protocol.status import Status
from recipes.monitor.alert_command import AlertCommand
from recipes.monitor.alerts import Alerter
from recipes.monitor.limits import Attainment, WatchOptions, check_watchable, watched_limits
from recipes.reports.content.alerts import alert_json, alert_words
from storage.capture.recorder import Recorder
from storage.db.records import Alert, Range
from storage.history import History

ROUND_S = 1.0
SILENCE_S = 10.0  # with no reply from the server, before that is an alert
_SAVE_EVERY_S = 10.0  # how stale an open alert's row may be
_PAGES_KEPT = 200  # if watching falls behind recording, it skips the older ones
_seq = attrgetter("seq")

Tell = Callable[[str, Literal["failure", "pressure", "ok"]], object]


class Watcher:
    """Runs a `Recorder`, and evaluates alerts in another thread so as never to delay it.

    Alerts that ended before the watcher started are stored but not announced.
    """

    def __init__(
        self,
        history: History,
        client: EngineClient,
        options: WatchOptions,
        tell: Tell,
        *,
        follower: Follower | None = None,
        label: str | None = None,
    ) -> None:
        self.problem: str | None = None  # the latest error of --on-alert or of alerting
        self.raised = 0  # alerts so far
        self.recorder = Recorder(
            history,
            client,
            follower=follower,
            listener=self._on_page,
            retention_days=options.retention_days,
            label=label,
        )
        self._history, self._client, self._options, self._tell = history, client, options, tell
        self._alerter = Alerter(watched_limits(options.slo))
        self._command = (
            AlertCommand(options.on_alert, self._report_problem) if options.on_alert else None
        )
        self._pages: deque[EventPage] = deque(maxlen=_PAGES_KEPT)
        self._last_page_at = time.monotonic()
        self._unread: EventPage | None = None  # events later than the last status
        self._status: Status | None = None  # fetched, but its events are not all in
        self._caught_up = False
        self._first_seq: int | None = None  # the boot's first event seen, until marked as watched
        self._unsaved: dict[tuple[str, str, float], Alert] = {}
        self._saved_at = 0.0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watcher", daemon=True)

    def __enter__(self) -> Self:
        self.recorder.start()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.recorder.stop()
        finally:
            self._stopping.set()
            self._thread.join()
            if self._command:
                self._command.close()

    @property
    def attainment(self) -> list[Attainment]:
        return [msgspec.structs.replace(a) for a in self._alerter.limits.attainments.values()]

    def _on_page(self, page: EventPage) -> None:
        self._last_page_at = time.monotonic()
        boot = self._alerter.state.boot
        if page.events or not boot or page.boot.boot_id != boot.boot_id:
            self._pages.append(page)

    def _report_problem(self, problem: str) -> None:
        self.problem = problem
        self._tell(problem, "pressure")

    def _watch(self) -> None:
        try:
            while not self._stopping.wait(ROUND_S):
                self._round()
            self._status = None
            self._read()
            self._catch_up()
            self._alerter.close("stop")
            self._publish_changes()
            if self._unsaved:
                self._report_problem(
                    f"{len(self._unsaved)} alerts could not be written to the history"
                )
        except Exception as error:
            self._report_problem(f"alerts have stopped, though recording goes on: {error!r}")

    def _round(self) -> None:
        alerter = self._alerter
        if self._read():
            self._catch_up()
        boot, silent_s = alerter.state.boot, time.monotonic() - self._last_page_at
        if boot and silent_s > SILENCE_S:
            self._status = None
            self._catch_up()
            why = self.recorder.state.problem or "no reply has come"
            alerter.unanswered(alerter.state.now + silent_s, why)
        self._publish_changes()
        if boot and boot.status and not self._status and silent_s < SILENCE_S / 3:
            with suppress(StepdeckError):  # a lasting silence is an alert
                self._status = self._client.status()

    def _read(self) -> bool:
        """Feed the received events to the alerter, up to the pending status. True if caught up.

        A status shows that time has passed without events, and which replicas are down.
        """
        alerter = self._alerter
        while page := self._unread or (self._pages.popleft() if self._pages else None):
            self._unread = None
            if not alerter.state.boot or page.boot.boot_id != alerter.state.boot.boot_id:
                alerter.begin(page.boot)
                try:
                    check_watchable(alerter.limits.attainments, page.boot)
                except BadInput as refusal:  # it was down at the start, or is another server now
                    self._report_problem(str(refusal))
                self._first_seq = page.last_seq - len(page.events) + 1
            if self._status and self._status.boot_id != page.boot.boot_id:
                self._status = None
            last_seq = self._status.last_seq if self._status else page.last_seq
            events = page.events[: bisect_right(page.events, last_seq, key=_seq)]
            if events:
                alerter.date(events[0].time, page.boot.started_unix)
                alerter.feed(events, events[0].seq - alerter.seq - 1)
            if later := page.events[len(events) :]:
                self._unread = EventPage(page.boot, last_seq, later)
                break
        if self._status and (self._unread or alerter.seq >= self._status.last_seq):
            if alerter.state.boot and self._status.boot_id == alerter.state.boot.boot_id:
                alerter.take_status(self._status)
            self._status = None
            self._read()
            return True
        return alerter.state.sampled

    def _catch_up(self) -> None:
        if not self._caught_up:
            self._publish_changes()
            self._caught_up = True
            for alert in self._alerter.open:
                self._announce(alert)

    def _publish_changes(self) -> None:
        changes, self._alerter.changes = self._alerter.changes, []
        self.raised += sum(alert.ended_at is None for alert in changes)
        for alert in changes if self._caught_up else []:
            self._announce(alert)
        if time.monotonic() - self._saved_at > _SAVE_EVERY_S:
            self._saved_at = time.monotonic()
            changes += self._alerter.open
        self._unsaved |= {
            (alert.boot_id, alert.title, alert.started_at): alert for alert in changes
        }
        with suppress(StepdeckError):  # the recorder reports the file's faults
            for key, alert in list(self._unsaved.items()):
                if self._history.store_alert(alert):
                    del self._unsaved[key]
            self._mark_watched()

    def _mark_watched(self) -> None:
        """Mark the run's stored alerts as complete, so that readers need not recompute them."""
        state, boot = self.recorder.state, self._alerter.state.boot
        if not (self._first_seq and state.run_id and boot and state.boot_id == boot.boot_id):
            return
        events = self._history.events
        earlier = Range(boot.boot_id, events.ranges(state.run_id)[0].first_seq, self._first_seq - 1)
        if not events.read(earlier, limit=1):
            self._history.runs.update_context(state.run_id, watched=True)
        self._first_seq = None

    def _announce(self, alert: Alert) -> None:
        ended = alert.ended_at is not None
        tone: Literal["failure", "pressure"] = (
            "failure" if alert.severity == "failure" else "pressure"
        )
        self._tell(alert_words(alert), "ok" if alert.ended_by == "recovery" else tone)
        if self._command:
            place = {"run_id": self.recorder.state.run_id, "url": without_secrets(self._client.url)}
            message = {"event": "end" if ended else "start", **alert_json(alert), **place}
            self._command.send(msgspec.json.encode(message))
