"""Turns SLO breaches and findings into alerts, each with one start and one end.

Conditions are evaluated at each whole second of the engine's clock, so the same events give the
same alerts, live or from the history.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

from msgspec.structs import replace

from engine_bridge.protocol.boot import AnyEvent, Boot
from engine_bridge.protocol.status import Status
from engine_bridge.support.display import counted, milliseconds
from engine_bridge.telemetry.limits import Limit, LimitStatus
from recipes.monitor.causes import cause_of_breach, cause_of_finding, remedy_of_breach
from recipes.monitor.findings import Finding, findings
from recipes.monitor.limits import Limits
from recipes.monitor.remedies import Remedy
from recipes.monitor.state import State
from recipes.monitor.updates import Begin, Page, Tick
from recipes.monitor.view import LATENCY_WINDOW_S
from recipes.results.figures import figure, limit_words
from storage.db.records import Alert

HOLD_S = 3  # a finding must last this long to be an alert, unless it is a failure
QUIET_S = 15.0  # an alert ends once it has not held for this long
LONGEST_QUIET_S = 600.0  # one that keeps coming back must stay away for up to this long
NOT_ANSWERING = "The server does not answer"
_ADVISE_EVERY_S = 3  # how often the remedy for a lasting breach is worked out again
_JUST_BEFORE_S = 1e-3  # so that a window ends with a second's last column, not the next one's first
_time = attrgetter("time")


@dataclass
class _Episode:
    alert: Alert
    quiet_s: float
    raised: bool = False


class Alerter:
    """Raises and ends alerts from a stream of events.

    Each alert is appended to `changes` when it begins and when it ends. The caller empties that
    list.
    """

    def __init__(self, limits: Sequence[Limit] = ()) -> None:
        self.limits = Limits(limits)
        self.state = State(brief=True)
        self.changes: list[Alert] = []
        self.seq = 0
        self.fleet_findings: Sequence[Finding] = ()  # what comparing it with other servers shows
        self._episodes: dict[str, _Episode] = {}
        self._last_held: dict[str, float] = {}  # when each title's alert last held
        self._advice: dict[str, tuple[str, Remedy]] = {}  # each title's own cause, and its remedy
        self._next_check: int | None = None
        self._last_event_at = -math.inf

    @property
    def open(self) -> list[Alert]:
        return [episode.alert for episode in self._episodes.values() if episode.raised]

    def begin(self, boot: Boot) -> None:
        self.close("restart")
        self.state, self.seq, self._next_check = State(brief=True), 0, None
        self._last_held.clear()
        self.fleet_findings = ()
        self.state.apply(Begin(boot, 0.0))

    def date(self, since: float, origin: float) -> None:
        """Apply a wall-clock correction (see `Boot.dated`) to the alerts that begin from now on."""
        assert self.state.boot
        self.state.boot = self.state.boot.dated(since, origin)

    def feed(self, events: Sequence[AnyEvent], missed: int = 0) -> None:
        if missed and events:  # requests that seem open may have ended unseen
            self.state.requests.lose_track(events[0].time)
            self.state.queue_times.start_afresh(0.0)
        start = 0
        while start < len(events):
            self.advance(events[start].time)
            end = bisect_left(events, self._next_check or 0, start + 1, key=_time)
            self.state.apply(Page(events[start:end]))
            self.seq, self._last_event_at, start = events[end - 1].seq, self.state.now, end

    def take_status(self, status: Status) -> None:
        """Apply a status. Feed the events that precede it first."""
        self.advance(status.time)
        self.state.apply(status)

    def advance(self, moment: float) -> None:
        """Evaluate each whole second up to `moment`. All earlier events must have been fed."""
        look = math.floor(moment) + 1 if self._next_check is None else self._next_check
        while look <= moment:
            state = self.state
            recent = look - self._last_event_at <= LATENCY_WINDOW_S + 1
            if (
                recent
                or self._episodes
                or self.fleet_findings
                or state.requests.live
                or any(r.error for r in state.replicas)
            ):
                state.apply(Tick(max(state.now, look - _JUST_BEFORE_S)))
                self._update_episodes(look, list(self._conditions(look - _JUST_BEFORE_S)))
                look += 1
            else:
                look = math.floor(moment) + 1
        self._next_check = look

    def unanswered(self, moment: float, why: str) -> None:
        """Raise the alert for a silent server. Other alerts stay open, their state being
        unknown."""
        evidence = "it has stopped sending events"
        alert = Alert(
            kind="finding", title=NOT_ANSWERING, severity="failure", evidence=evidence, cause=why
        )
        self._record_condition(math.floor(moment), alert)

    def close(self, ended_by: Literal["restart", "stop"]) -> None:
        """Evaluate the last partial second, and end every open alert."""
        if self._next_check is not None and self._last_event_at >= self._next_check - 1:
            self.advance(self._next_check)
        latest = (self._next_check or 0) - 1
        for episode in list(self._episodes.values()):
            self._end(episode, ended_by if episode.alert.seen_at >= latest else "recovery")
        self._last_event_at = -math.inf

    def _conditions(self, moment: float) -> Iterator[Alert]:
        state = self.state
        for standing in self.limits.broken(state, moment):
            limit, value = standing.limit, max(standing.value or 0, standing.hung_ms or 0)
            title = limit_words(limit, broken=True)
            known = self._episodes.get(title)
            worst = known.alert.worst if known else None
            no_worse = known and worst is not None and (value <= worst) == limit.is_ceiling
            if known and no_worse and round(moment) % _ADVISE_EVERY_S:
                yield known.alert
                continue
            remedy = remedy_of_breach(limit, state, moment, self.limits.attainments)
            if known and no_worse:
                yield self._advised(known.alert, remedy)
                continue
            alert = Alert(
                kind="limit",
                title=title,
                severity="failure",
                evidence=_evidence(standing),
                cause=cause_of_breach(limit, state, moment),
                metric=limit.metric,
                threshold=limit.value,
                worst=value,
            )
            yield self._advised(alert, remedy, has_new_cause=True)
        own = findings(state, moment, None, self.limits.attainments)
        for finding in (*own, *self.fleet_findings):
            remedy = Remedy(finding.remedy, finding.note)
            if (known := self._episodes.get(finding.title)) and known.raised:
                yield self._advised(known.alert, remedy)
                continue
            alert = Alert(
                kind="finding",
                title=finding.title,
                severity=finding.severity,
                evidence=finding.evidence,
                cause=cause_of_finding(finding, state, moment),
            )
            yield self._advised(alert, remedy, has_new_cause=True)

    def _advised(self, alert: Alert, remedy: Remedy, *, has_new_cause: bool = False) -> Alert:
        """The alert with the remedy that the console shows now, as costs become better known. A
        moment that has nothing to say, such as one after a switch, leaves the last remedy."""
        cause, last = alert.cause, remedy
        if alert.title in self._episodes:
            cause, last = self._advice[alert.title]
        cause, remedy = alert.cause if has_new_cause else cause, remedy if any(remedy) else last
        self._advice[alert.title] = cause, remedy
        told = f"{cause}. {remedy.note}" if remedy.note else cause
        return replace(alert, cause=told, remedy=remedy.change)

    def _update_episodes(self, second: int, conditions: list[Alert]) -> None:
        for alert in conditions:
            self._record_condition(second, alert)
        for episode in list(self._episodes.values()):
            if second - episode.alert.seen_at > (episode.quiet_s if episode.raised else 0):
                self._end(episode, "recovery")

    def _record_condition(self, second: int, alert: Alert) -> None:
        """Record that the alert's condition is true at `second`, and raise it once it is due."""
        assert self.state.boot
        if not (episode := self._episodes.get(alert.title)):
            begun = replace(alert, started_at=float(second), seen_at=second, first_seq=self.seq)
            episode = self._episodes[alert.title] = _Episode(begun, QUIET_S)
        earlier = episode.alert
        # After a lull, it must stay away for twice as long before it is taken to have ended.
        lull_s = second - self._last_held.get(alert.title, second)
        if lull_s <= LONGEST_QUIET_S:
            episode.quiet_s = min(max(episode.quiet_s, 2 * lull_s), LONGEST_QUIET_S)
        episode.alert = replace(
            alert,
            server=self.state.boot.server,
            boot_id=self.state.boot.boot_id,
            unix_time=self.state.boot.unix_time(earlier.started_at),
            started_at=earlier.started_at,
            first_seq=max(earlier.first_seq, 1),
            seen_at=float(second),
            last_seq=max(self.seq, 1),
        )
        if not episode.raised and (
            alert.severity == "failure" or second - earlier.started_at + 1 >= HOLD_S
        ):
            episode.raised = True
            self.changes.append(episode.alert)
        if episode.raised:
            self._last_held[alert.title] = second

    def _end(self, episode: _Episode, ended_by: Literal["recovery", "restart", "stop"]) -> None:
        alert = self._episodes.pop(episode.alert.title).alert
        if episode.raised:
            self.changes.append(replace(alert, ended_at=alert.seen_at + 1, ended_by=ended_by))


def _evidence(standing: LimitStatus) -> str:
    limit, lately = standing.limit, f"over {LATENCY_WINDOW_S:.0f} s"
    if standing.hung_ms:
        return f"open requests have made no progress for {milliseconds(standing.hung_ms)}"
    if limit.is_met({limit.metric: standing.value}):
        return f"{counted(standing.lost, 'request')} failed or were refused {lately}, each a miss"
    return f"{limit.definition.label} {figure(limit.metric, standing.value)} {lately}"
