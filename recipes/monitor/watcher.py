"""A recorder with alerting: it stores alerts, announces them and runs `--on-alert`."""

import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Literal, Self

import msgspec

from engine_bridge.client.fleet import Fleet, UrlFleet
from engine_bridge.client.keys import Keys
from engine_bridge.protocol.errors import StepdeckError
from recipes.monitor.alert_command import AlertCommand
from recipes.monitor.disk import DiskForecast
from recipes.monitor.fleet import LastingFindings, ServerReading
from recipes.monitor.limits import COUNTS, Attainment, Limits, WatchOptions, watched_limits
from recipes.monitor.server_watch import SILENCE_S, ServerWatch
from recipes.monitor.tenant_labels import REVIEW_EVERY_S
from recipes.monitor.totals import ServerTotals, Tenants
from recipes.reports.content.alerts import alert_json, alert_words
from storage.capture.feeds import ServerPage
from storage.capture.housekeeping import Keeping
from storage.capture.recorder import Recorder
from storage.capture.recording import Recording
from storage.db.records import Alert, Range, ServerState
from storage.history import History

ROUND_S = 1.0
COMPARE_EVERY_S = 5.0
_SAVE_EVERY_S = 10.0  # how stale an open alert's row may be
_STARTING_S = 900.0  # a pod is listed while it loads its model, long before it listens

Tell = Callable[[str, Literal["failure", "pressure", "ok"]], object]


class Watcher:
    """Runs a `Recorder`, and evaluates each server's alerts in another thread, so as never to
    delay it.

    Alerts that ended before the watcher started are stored but not announced. Each of `listeners`
    gets every page in its feed's thread, so it must be quick.
    """

    def __init__(
        self,
        history: History,
        fleet: Fleet,
        keys: Keys,
        options: WatchOptions,
        tell: Tell,
        *,
        label: str | None = None,
        listeners: Sequence[Callable[[ServerPage], object]] = (),
    ) -> None:
        self.problem: str | None = None  # the latest error of --on-alert or of alerting
        self.raised = 0  # alerts so far
        self.disk = DiskForecast(None if label else options.retention_days)
        self.recorder = Recorder(
            history,
            fleet,
            keys,
            listener=self._on_page,
            keeping=Keeping(options.retention_days, options.keep_steps_s),
            label=label,
        )
        self._history, self._tell, self._listeners = history, tell, listeners
        self._slo, self._limits = options.slo, watched_limits(options.slo)
        self._command = (
            AlertCommand(options.on_alert, self._report_problem) if options.on_alert else None
        )
        self._watches: dict[str, ServerWatch] = {}
        self._reading = threading.RLock()  # held while a watch changes
        self._of_departed = list(Limits(self._limits).attainments.values())
        self._unsaved: dict[tuple[str, str, float], Alert] = {}
        self._saved_at = self._compared_at = 0.0
        self._fleet_findings = LastingFindings()
        # Each with the monotonic time at which its boot's clock read zero.
        self._own_alerts: dict[str | None, tuple[Alert, float]] = {}
        self._unreached_since: dict[str, float] = {}
        self._patience_s = SILENCE_S if isinstance(fleet, UrlFleet) else _STARTING_S
        self._unchecked: dict[str, int] = {}  # the first seq watched, by boot id
        self._marked: Recording | None = None
        self._tenants: Tenants | None = None
        self._reviewed_at = time.monotonic()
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

    def keep_totals(self) -> Tenants:
        """Before the start: have each server's watch keep `totals`."""
        self._tenants = Tenants(self._limits)
        return self._tenants

    @property
    def is_watching(self) -> bool:
        return self._thread.is_alive()

    @contextmanager
    def servers(self) -> Iterator[Mapping[str, ServerWatch]]:
        """The present servers that have answered, by name. They hold still within the block."""
        with self._reading:
            yield dict(sorted(self._watches.copy().items()))

    @property
    def attainment_by_server(self) -> dict[str, list[Attainment]]:
        with self.servers() as servers:
            return {name: watch.attainment for name, watch in servers.items()}

    @property
    def attainment(self) -> list[Attainment]:
        """Of each limit, over the whole fleet and those servers that have left it."""
        with self._reading:
            return self._pooled([self._of_departed, *self.attainment_by_server.values()])

    def _pooled(self, servers: Sequence[list[Attainment]]) -> list[Attainment]:
        return [
            _pool(parts, is_ceiling=limit.is_ceiling)
            for limit, *parts in zip(self._limits, *servers, strict=True)
        ]

    def _on_page(self, page: ServerPage) -> None:
        if (watch := self._watches.get(page.server)) is None:
            watch = ServerWatch(page.server, self._limits, self._report_problem)
            watch.totals = ServerTotals(self._tenants) if self._tenants else None
            self._watches[page.server] = watch
        watch.receive(page)
        for listener in self._listeners:
            listener(page)

    def _report_problem(self, problem: str) -> None:
        self.problem = problem
        self._tell(problem, "pressure")

    def _watch(self) -> None:
        try:
            while not self._stopping.wait(ROUND_S):
                self._round()
            self._round(is_last=True)
            if self._unsaved:
                self._report_problem(
                    f"{len(self._unsaved)} alerts could not be written to the history"
                )
        except Exception as error:
            self._report_problem(f"alerts have stopped, though recording goes on: {error!r}")

    def _round(self, *, is_last: bool = False) -> None:
        watches = self._watches.copy()
        links = self.recorder.state.servers
        if refresh := time.monotonic() - self._saved_at > _SAVE_EVERY_S:
            self._saved_at = time.monotonic()
        for name, watch in watches.items():
            with self._reading:
                watch.link = links.get(name, watch.link)
                self._read(watch, is_last)
                if watch.link.condition == "left":
                    self._retire(watch)
            if refresh:
                self._save_later(watch.alerter.open)
        if time.monotonic() - self._compared_at > COMPARE_EVERY_S:
            self._compare_servers()
        if self._tenants and time.monotonic() - self._reviewed_at > REVIEW_EVERY_S:
            self._reviewed_at = time.monotonic()
            with self.servers() as present:
                self._tenants.review(watch.totals for watch in present.values() if watch.totals)
        if refresh or is_last:
            self._watch_unreached(links, is_last)
            with suppress(StepdeckError, OSError):
                self._watch_disk(is_last)
        with suppress(StepdeckError):  # the recorder reports the file's faults
            for key, alert in list(self._unsaved.items()):
                if self._history.store_alert(alert):
                    del self._unsaved[key]
            self._mark_watched()

    def _compare_servers(self) -> None:
        self._compared_at = time.monotonic()
        with self.servers() as watches:
            current = [w for w in watches.values() if w.caught_up and w.is_answering]
            readings = [ServerReading.of(watch.alerter.state) for watch in current]
        found = self._fleet_findings.look(readings)
        for name, watch in watches.items():
            watch.alerter.fleet_findings = found.get(name, ())

    def _watch_disk(self, is_last: bool) -> None:
        history = self._history
        free_bytes = shutil.disk_usage(history.path).free
        self.disk.observe(time.monotonic(), history.size_bytes(), free_bytes)
        self._follow_own(None, self.disk.alert, is_last)

    def _watch_unreached(self, links: Mapping[str, ServerState], is_last: bool) -> None:
        for name, link in links.items():
            is_unreached = link.condition in ("connecting", "failing") and not link.boot_id
            is_unreached = is_unreached and name not in self._watches
            if is_unreached:
                since = self._unreached_since.setdefault(name, time.monotonic())
                if time.monotonic() - since < self._patience_s:
                    continue
            elif self._unreached_since.pop(name, None) is None:
                continue
            condition = partial(_never_answered, name, link, is_unreached)
            self._follow_own(link.url, condition, is_last)

    def _follow_own(
        self,
        url: str | None,
        condition: Callable[[float, Alert | None], Alert | None],
        is_last: bool,
    ) -> None:
        """An alert that has no boot: the disk's, or that of the server at `url`. Alerts are stored
        with a boot, so it goes with that of the busiest server.

        `condition` takes the time on that boot's clock and the open alert, and gives its new state.
        """
        now = time.monotonic()
        alerters = [watch.alerter for watch in self._watches.copy().values()]
        host = max(alerters, key=lambda alerter: alerter.seq, default=None)
        if url in self._own_alerts:
            ongoing, origin = self._own_alerts.pop(url)
            alert = condition(now - origin, ongoing)
        elif host and (boot := host.state.boot) and (alert := condition(host.state.now, None)):
            origin = now - alert.started_at
            alert.boot_id, alert.unix_time = boot.boot_id, boot.unix_time(alert.started_at)
            alert.first_seq = alert.last_seq = max(host.seq, 1)
            self.raised += 1
            self._announce(alert, url)
        else:
            return
        assert alert
        if is_last and alert.ended_at is None:
            alert = msgspec.structs.replace(alert, ended_at=alert.seen_at, ended_by="stop")
        if alert.ended_at is None:
            self._own_alerts[url] = alert, origin
        else:
            self._announce(alert, url)
        self._save_later([alert])

    def _read(self, watch: ServerWatch, is_last: bool) -> None:
        was_caught_up = watch.caught_up
        watch.read()
        self._unchecked |= watch.first_seqs
        watch.first_seqs.clear()
        self._publish(watch, announce=was_caught_up)
        is_over = is_last or watch.link.condition == "left"
        if not was_caught_up and (watch.caught_up or is_over):
            for alert in watch.alerter.open:
                self._announce(alert, watch.link.url)
        if is_over:
            watch.alerter.close("stop")
            self._publish(watch, announce=True)

    def _retire(self, watch: ServerWatch) -> None:
        past = [msgspec.structs.replace(each, value=None, met=None) for each in watch.attainment]
        self._of_departed = self._pooled([self._of_departed, past])
        del self._watches[watch.name]

    def _publish(self, watch: ServerWatch, *, announce: bool) -> None:
        changes, watch.alerter.changes = watch.alerter.changes, []
        self.raised += sum(alert.ended_at is None for alert in changes)
        for alert in changes if announce else []:
            self._announce(alert, watch.link.url)
        self._save_later(changes)

    def _save_later(self, alerts: Sequence[Alert]) -> None:
        self._unsaved |= {(each.boot_id, each.title, each.started_at): each for each in alerts}

    def _mark_watched(self) -> None:
        """Mark whether the run's stored alerts are complete, so readers need not recompute them,
        and by which limits it is watched."""
        recording, events = self.recorder.recording, self._history.events
        if not (recording and self._unchecked):
            return
        if self._slo:
            self._history.runs.update_context(recording.run_id, slo=self._slo)
        missed = False
        for span in events.ranges(recording.run_id):
            if first_seq := self._unchecked.pop(span.boot_id, None):
                earlier = Range(span.boot_id, span.first_seq, first_seq - 1)
                missed |= bool(events.time_span(earlier))
        if recording.is_new and (missed or recording is not self._marked):
            self._history.runs.update_context(recording.run_id, watched=not missed)
            self._marked = recording

    def _announce(self, alert: Alert, url: str | None) -> None:
        ended = alert.ended_at is not None
        tone: Literal["failure", "pressure"] = (
            "failure" if alert.severity == "failure" else "pressure"
        )
        self._tell(alert_words(alert), "ok" if alert.ended_by == "recovery" else tone)
        if self._command:
            place = {"run_id": self.recorder.state.run_id, "url": url}
            message = {"event": "end" if ended else "start", **alert_json(alert), **place}
            self._command.send(msgspec.json.encode(message))


def _never_answered(
    name: str, link: ServerState, holds: bool, moment: float, ongoing: Alert | None
) -> Alert | None:
    if ongoing and not holds:
        ended_by = "stop" if link.condition == "left" else "recovery"
        return msgspec.structs.replace(ongoing, seen_at=moment, ended_at=moment, ended_by=ended_by)
    if ongoing:
        return msgspec.structs.replace(ongoing, seen_at=moment)
    if not holds:
        return None
    return Alert(
        kind="recorder",
        title=f"{name} has never answered",
        severity="failure",
        evidence="it is in the fleet, but nothing of it is recorded",
        cause=link.problem or "no reply has come",
        started_at=moment,
        seen_at=moment,
    )


def _pool(parts: Sequence[Attainment], *, is_ceiling: bool) -> Attainment:
    """One limit over several servers: their seconds and samples add up, and the worst value."""
    values = [part.value for part in parts if part.value is not None]
    return msgspec.structs.replace(
        parts[0],
        value=(max if is_ceiling else min)(values, default=None),
        met=min((part.met for part in parts if part.met is not None), default=None),
        **{name: sum(getattr(part, name) for part in parts) for name in COUNTS},
    )
