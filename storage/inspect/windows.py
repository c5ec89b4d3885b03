"""Aggregate statistics (Windows) of a stored run, or of a part of one."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

from engine_bridge.telemetry.window import Coverage, Window, joined_times
from storage.db import blocks
from storage.db.records import EventGap, Range
from storage.history import History
from storage.inspect.timed_ranges import (
    Part,
    TimedRange,
    spans_of,
    timed_ranges,
    to_last_end,
    view_of,
)

if TYPE_CHECKING:
    from engine_bridge.telemetry.digests import Digest

# A range this long is read from compact digests, and so is cut only at multiples of GRAIN_S.
COMPACT_FROM_S = 400.0
_BUSY = 4 * blocks.BLOCK_EVENTS
_EPSILON_S = 1e-5  # above the rounding of a Unix time
_GONE_S = 10.0  # a server with open requests and no event for this long has stopped
_COUNTERS = ("prompt_tokens", "output_tokens", "retractions")
_GAUGES = {"peak_running": "running", "peak_waiting": "waiting", "peak_kv_usage": "kv_usage"}


class StoredWindows:
    """Reads the Windows of a run or a part.

    A request counts at its arrival time and is followed to its end, or with `enclosed` only to the
    part's end. A step counts at its end time. Where some servers give steps, those that give only
    /metrics are left out, since their figures are of another kind.
    """

    def __init__(
        self, history: History, run_id: int, part: Part = None, *, enclosed: bool = False
    ) -> None:
        self._history = history
        self._run_id = run_id
        self._part = part
        self._enclosed = enclosed
        self.spans = spans_of(history, run_id, part)
        self._read: dict[tuple[TimedRange, bool], Digest] = {}

    def within(self, part: Sequence[TimedRange]) -> "StoredWindows":
        """The windows of some of `timed_ranges`. Neither reads again what the other has read."""
        found = StoredWindows(self._history, self._run_id, part, enclosed=self._enclosed)
        found._read, found._is_compact = self._read, self._is_compact
        return found

    def of_user(self, user: str | None) -> "StoredWindows":
        """The windows of one tenant's requests. Steps and token gaps belong to no one tenant."""
        found = StoredWindows(self._history, self._run_id, self.timed_ranges)
        found.of_steps, found._is_compact = Window(covered=self.of_steps.covered), self._is_compact
        found._digests = found._uncut = [each.of_user(user) for each in self._digests]
        return found

    @cached_property
    def timed_ranges(self) -> list[TimedRange]:
        """The spans that hold events, with their times."""
        return list(timed_ranges(self._history, self.spans) if self._part is None else self._part)

    @cached_property
    def _counted(self) -> list[TimedRange]:
        boot = self._history.events.boot
        with_steps = [each for each in self.timed_ranges if not boot(each.span.boot_id).is_scraped]
        return with_steps or self.timed_ranges

    @cached_property
    def of_steps(self) -> Window:
        """The window of step totals only: requests and token gaps take longer to read."""
        history = self._history
        with history.database.connection() as connection:
            by_span = [
                list(blocks.totals_of(connection, *history.events.place(s))) for s in self.spans
            ]
        window = blocks.merged(each for totals in by_span for each in totals)
        replicas = {
            span.boot_id: int(max((each.peaks.get("replicas", 1) for each in totals), default=1))
            for span, totals in zip(self.spans, by_span, strict=True)
        }
        for each in self._counted:
            boot = history.events.boot(each.span.boot_id)
            count = replicas[boot.boot_id] or 1
            window.covered += (Coverage(each.start, each.end, boot.server, count, each.origin),)
        if not window.sums.steps:
            self._add_samples(window)
        return window

    @cached_property
    def whole(self) -> Window:
        window = Window.of([self.of_steps])
        if not window.scraped:
            window.merge(self.digest.window(with_sums=False))
        return window

    @cached_property
    def digest(self) -> "Digest":
        from engine_bridge.telemetry.digests import Digest  # numpy is slow to import

        return Digest.joined(self._uncut)

    def cut(self, count: int) -> list[Window]:
        """Split into about `count` windows of equal time, each with all the servers of its time."""
        from engine_bridge.telemetry.digests import GRAIN_S

        covered, compact = self.of_steps.covered, self._is_compact
        least_s = GRAIN_S if compact else 1e-3  # so that no server misses a window
        width_s = max(self.of_steps.seconds / count, least_s)
        starts = [
            start + (end - start) * place / parts
            for start, end in joined_times(covered)
            for parts in [max(min(round((end - start) / width_s), int((end - start) / least_s)), 1)]
            for place in range(parts)
        ]
        windows = [Window() for _ in starts]
        for digest, own in zip(self._digests, covered, strict=True):
            inner = [at - own.origin for at in starts]
            if compact:
                inner = sorted({round(time / GRAIN_S) * GRAIN_S for time in inner})
            inner = [time for time in inner if own.start + _EPSILON_S < time < own.end - _EPSILON_S]
            ends = pairwise([own.start, *inner, own.end])
            for piece, (start, end) in zip(digest.cut(inner), ends, strict=True):
                window = piece.window()
                window.covered = (own._replace(start=start, end=end),)
                windows[bisect_right(starts, own.origin + (start + end) / 2) - 1].merge(window)
        return [window for window in windows if window.covered]

    @cached_property
    def cut_off(self) -> int:
        """How many of the unfinished requests were open when their server stopped. The rest were
        merely running as the part or the recording ended."""
        count = 0
        for last in self._stopped_boots() if self.whole.outcomes.get("unfinished") else ():
            seqs = self._history.digests.of_open_requests(last.span, last.end).requests[
                "arrival_seq"
            ]
            for span in self.spans:
                if span.boot_id == last.span.boot_id:
                    count += int(((seqs >= span.first_seq) & (seqs <= span.last_seq)).sum())
        return count

    def _stopped_boots(self) -> list[TimedRange]:
        """The last range of each boot that another replaced, or that the run outlasted."""
        history = self._history
        ranges = timed_ranges(history, history.events.ranges(self._run_id))
        lasts = {each.span.boot_id: each for each in ranges}
        boots = [boot for boot in map(history.events.boot, lasts) if boot.url]
        latest = {boot.server: boot.boot_id for boot in boots}
        ended = history.runs.get(self._run_id).ended_unix or max(r.unix_times[1] for r in ranges)
        return [
            lasts[boot.boot_id]
            for boot in boots
            if latest[boot.server] != boot.boot_id
            or lasts[boot.boot_id].unix_times[1] < ended - _GONE_S
        ]

    def count_samples(self) -> int:
        return int(self._history.database.value(f"SELECT count(*) FROM {self._view('samples')}"))

    @cached_property
    def event_gaps(self) -> list[EventGap]:
        select = f"SELECT boot_id, first_seq, last_seq FROM {self._view('gaps')}"
        return [EventGap(*row) for row in self._history.database.rows(select)]

    @cached_property
    def _is_compact(self) -> bool:
        return sum(each.seconds for each in self._counted) >= COMPACT_FROM_S or self.is_thinned

    @cached_property
    def is_thinned(self) -> bool:
        return any(self._history.events.thinned_until(span) is not None for span in self.spans)

    @cached_property
    def _digests(self) -> "list[Digest]":
        return [self._kept(stretch, self._is_compact) for stretch in self._counted]

    @cached_property
    def _uncut(self) -> "list[Digest]":
        """Totals need no step's exact time, so a short but busy range is read compactly too."""
        return [
            self._kept(each, self._is_compact or each.span.last_seq - each.span.first_seq > _BUSY)
            for each in self._counted
        ]

    def _kept(self, stretch: TimedRange, compact: bool) -> "Digest":
        if (stretch, compact) not in self._read:
            self._read[stretch, compact] = self._digest_of(stretch, compact)
        return self._read[stretch, compact]

    def _digest_of(self, stretch: TimedRange, compact: bool) -> "Digest":
        from engine_bridge.telemetry.digests import Digest

        history, span = self._history, stretch.span
        last_seq = span.last_seq
        if not self._enclosed:
            last_seq = to_last_end(history, self._run_id, span).last_seq
        tail = Range(span.boot_id, span.last_seq + 1, last_seq)
        until = (history.events.time_span(tail) or (0, stretch.end))[1]
        ends = [
            *history.digests.covering(tail, compact=True),
            history.digests.of_open_requests(tail, until),
        ]
        whole = Digest.joined(
            [
                *history.digests.covering(span, compact=compact),
                *(e.endings() for e in ends),
            ]
        )
        seqs, times = whole.requests["arrival_seq"], whole.requests["time"]
        # A request held during a drain has a late arrival event, so its time decides.
        held_before = times < (stretch.start if self._enclosed else -math.inf)
        whole.leave_out(
            (seqs > span.last_seq) | ((seqs > 0) & (seqs < span.first_seq)) | held_before
        )
        return whole

    def _add_samples(self, window: Window) -> None:
        """Add counters and peaks scraped from /metrics. Counters restart with each boot."""
        rises = ", ".join(f"max({name}_total) - min({name}_total) AS {name}" for name in _COUNTERS)
        peaks = ", ".join(f"max({column}) AS {name}" for name, column in _GAUGES.items())
        totals = [*(f"sum({name})" for name in _COUNTERS), *(f"max({name})" for name in _GAUGES)]
        boots, *row = self._history.database.rows(
            f"SELECT count(*), {', '.join(totals)}"
            f" FROM (SELECT {rises}, {peaks} FROM {self._view('samples')} GROUP BY boot_id)"
        )[0]
        if boots:
            window.scraped, window.unknown = True, frozenset()
            window.reported = dict(zip((*_COUNTERS, *_GAUGES), row, strict=True))

    def _view(self, name: str) -> str:
        return view_of(self._history, name, self._run_id, self._part)


def count_steps(history: History, spans: Sequence[Range]) -> int:
    with history.database.connection() as connection:
        return sum(blocks.count_steps(connection, *history.events.place(span)) for span in spans)
