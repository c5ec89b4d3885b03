"""Selects a part of a run by time, and builds SQL views limited to that part."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.times import BootTime
from storage.db.records import Range
from storage.history import History


class TimedRange(NamedTuple):
    """The events of one boot between two times on its clock. It may begin or end idle."""

    span: Range
    start: float
    end: float
    origin: float  # add it to `start` or `end` for the Unix time

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def unix_times(self) -> tuple[float, float]:
        return self.origin + self.start, self.origin + self.end


Part = Sequence[TimedRange] | None  # of a run; None is all of it


def timed_ranges(
    history: History, spans: Sequence[Range], since: float | None = None, until: float | None = None
) -> list[TimedRange]:
    """The spans cut to the time from `since` to `until`, each a Unix time or a BootTime."""
    found: list[TimedRange] = []
    events = history.events
    for span in spans:
        if not (times := events.time_span(span)):
            continue
        boot = events.boot(span.boot_id)
        for epoch in boot.epochs:
            start, end = (
                default if at is None else at - epoch.origin * (not isinstance(at, BootTime))
                for at, default in ((since, -math.inf), (until, math.inf))
            )
            start, end = events.thinned_grain(span, start)[0], events.thinned_grain(span, end)[1]
            start, end = max(start, epoch.start), min(end, epoch.end)
            if start > times[1] or end <= max(start, times[0]):
                continue
            first = events.seek_time(span, start) + 1 if start > times[0] else span.first_seq
            last = events.seek_time(span, end) if end <= times[1] else span.last_seq
            inside = Range(span.boot_id, first, last)
            start, end, origin = max(start, times[0]), min(end, times[1]), epoch.origin
            if found and boot.simulated and not boot.url:
                # Trials in virtual time outlast their dates, but never ran at the same time.
                origin = max(origin, found[-1].unix_times[1] - start)
            found.append(TimedRange(inside, start, end, origin))
    return found


def refuse_boot_times(moments: Iterable[float | None]) -> None:
    """For a range of several servers, which share only the time of day."""
    if any(isinstance(moment, BootTime) for moment in moments):
        raise BadInput(
            "each server of a fleet counts seconds from its own start; give a time of day, or "
            "--server NAME"
        )


def spans_of(history: History, run_id: int, part: Part) -> list[Range]:
    return history.events.ranges(run_id) if part is None else [each.span for each in part]


def view_of(history: History, view: str, run_id: int, part: Part = None) -> str:
    """SQL for a view's rows in that part of the run, to follow a FROM.

    A part has the requests that arrived in it, each whole, and the trials that overlap it.
    """
    rows = f"{view} WHERE run_id = {run_id:d}"
    if part is None or view == "runs":
        return f"(SELECT * FROM {rows})"
    spans = [each.span for each in part]
    places = f"places (boot, first_seq, last_seq) AS ({_values(history, spans)})"
    if view == "trials":
        return (
            f"(WITH {places} SELECT * FROM {rows} AND trial_id IN (SELECT trial_id FROM places p"
            " JOIN trial_ranges t ON t.boot = p.boot AND t.first_seq <= p.last_seq"
            " AND t.last_seq >= p.first_seq))"
        )
    if view == "servers":
        return (
            f"(WITH {places} SELECT * FROM {rows} AND server IN"
            " (SELECT server FROM places JOIN boot_records USING (boot)))"
        )
    if view == "requests":
        spans = [to_last_end(history, run_id, span) for span in spans]
        rows += (
            " AND (boot_id, request_id) IN (SELECT boot_id, request_id FROM places p"
            " CROSS JOIN boot_records USING (boot) CROSS JOIN request_events e ON e.boot = p.boot"
            " AND e.seq BETWEEN p.first_seq AND p.last_seq WHERE phase = 'arrival')"
        )
    # Each view finds a run's events through `run_ranges`. A filter on the view would read them all,
    # so its own SQL is run here on narrower ranges.
    definition = history.database.value("SELECT sql FROM sqlite_master WHERE name = ?", view)
    return (
        f"(WITH {places}, run_ranges AS (SELECT {run_id:d} AS run_id, column1 AS boot,"
        " column2 AS first_seq, column3 AS last_seq, (SELECT max(cut) FROM main.run_ranges"
        f" WHERE run_id = {run_id:d} AND boot = column1 AND last_seq = column3) AS cut"
        f" FROM ({_values(history, spans)})), {view} AS ({definition.partition(' AS')[2]}\n)"
        f" SELECT * FROM {rows})"
    )


def _values(history: History, spans: Sequence[Range]) -> str:
    return f"VALUES {', '.join(str(history.events.place(span)) for span in spans)}"


def to_last_end(history: History, run_id: int, span: Range) -> Range:
    """The span, lengthened within its run until every request that is open at its end has ended."""
    events = history.events
    ends = [
        events.of_request(span.boot_id, event.request_id)[-1].seq
        for event in events.open_requests(span, span.last_seq)
        if event.phase == "arrival"
    ]
    bound = min(
        whole.last_seq
        for whole in events.ranges(run_id)
        if whole.boot_id == span.boot_id and whole.last_seq >= span.last_seq
    )
    return Range(span.boot_id, span.first_seq, min(max([span.last_seq, *ends]), bound))
