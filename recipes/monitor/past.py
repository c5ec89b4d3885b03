"""The alerts of a stored run or range: those recorded, or else recomputed from its events."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.progress import stage
from engine_bridge.telemetry.limits import Limit
from recipes.monitor.alerts import Alerter
from recipes.monitor.limits import Attainment, check_watchable
from recipes.monitor.updates import Skipped
from recipes.monitor.view import LATENCY_WINDOW_S
from recipes.stored import StoredRun
from storage.db.records import Alert, Range
from storage.inspect.timed_ranges import TimedRange


class PastAlerts(NamedTuple):
    alerts: list[Alert]
    attainment: list[Attainment]  # of the limits that were asked about
    unjudged: Sequence[str] = ()  # the servers that do not report what those limits need


def past_alerts(run: StoredRun, limits: Sequence[Limit] = ()) -> PastAlerts:
    """The run's alerts, and its attainment of `limits`.

    Stored alerts are used if a recorder watched the whole run and no `limits` are given. Otherwise
    every event is read.
    """
    kept = run.alerts()
    if not limits and (run.context.watched or run.windows.is_thinned):
        return PastAlerts(kept, [])
    unjudged = _unjudged(run, limits)
    stretches = [s for s in run.timed_ranges if run.boots[s.span.boot_id].server not in unjudged]
    alerter, found, done_s = Alerter(limits), [], 0.0
    whole_s = sum(stretch.seconds for stretch in stretches) or 1
    for stretch in stretches:
        with stage("Judging its events") as progress:
            for moment in _feed_events(run, stretch, alerter):
                progress((done_s + moment - stretch.start) / whole_s)
        done_s += stretch.seconds
        alerter.close("stop")
        found += [alert for alert in alerter.changes if (alert.ended_at or 0) > stretch.start]
        alerter.changes.clear()
    # Events do not tell of a replica that is down, or of the limits that a recorder was given.
    seen = {(alert.server, alert.title) for alert in found}
    beyond_events = (alert for alert in kept if alert.severity == "failure" and not limits)
    found += [alert for alert in beyond_events if (alert.server, alert.title) not in seen]
    found.sort(key=lambda alert: (alert.unix_time, alert.title))
    attainment = list(alerter.limits.attainments.values())
    if run.is_fleet:  # the last value would be that of whichever server was read last
        attainment = [replace(each, value=None, met=None) for each in attainment]
    return PastAlerts(found, attainment, sorted(unjudged))


def _unjudged(run: StoredRun, limits: Sequence[Limit]) -> set[str]:
    """The servers that do not report what a limit needs. Raises BadInput if that is all of them."""
    refusals = {}
    for boot in run.boots.values():
        try:
            check_watchable(limits, boot)
        except BadInput as refusal:
            refusals[boot.server] = refusal
    if refusals and not (run.is_fleet and len(refusals) < len(run.servers)):
        raise next(iter(refusals.values()))
    return set(refusals)


def _feed_events(run: StoredRun, stretch: TimedRange, alerter: Alerter) -> Iterator[float]:
    """Feed the range's events, after one window of warm-up. Yields the time after each page."""
    events, span = run.history.events, stretch.span
    after = span.first_seq - 1
    if run.is_period:
        after = events.seek_time(Range(span.boot_id, 1, after), stretch.start - LATENCY_WINDOW_S)
    policy = events.policy_at(span.boot_id, after)
    alerter.begin(replace(run.boots[span.boot_id], policy=policy))
    alerter.limits.since = stretch.start
    alerter.state.apply(Skipped(events.open_requests(span, after), {}))
    while page := events.read(Range(span.boot_id, 1, span.last_seq), after):
        for _, stored in groupby(enumerate(page), lambda pair: pair[1].seq - pair[0]):
            unbroken = [event for _, event in stored]
            alerter.feed(unbroken, unbroken[0].seq - after - 1)
            after = unbroken[-1].seq
        yield max(page[-1].time, stretch.start)
    alerter.advance(stretch.end)
