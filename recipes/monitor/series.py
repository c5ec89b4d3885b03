"""Time series of buckets at several zooms, in bounded memory. Coarser zooms reach further back."""

from collections.abc import Iterable, Iterator, Sequence
from math import floor
from typing import Self

from engine_bridge.protocol.events import StepEvent
from recipes.monitor.buckets import Admissions, TimeBucket

_TICK_S = 0.05
_TICKS_PER_COLUMN = (1, 5, 20, 100, 600, 6000)  # each divides the next
ZOOMS = tuple(_TICK_S * ticks for ticks in _TICKS_PER_COLUMN)  # seconds in a column
COLUMNS_KEPT = 900
_SPAN_COLUMNS = 5
_SPANS_KEPT = 32  # enough for a window of 30 columns that moves on by one at a time


def column_of(time: float, zoom: int) -> int:
    return floor(time / _TICK_S) // _TICKS_PER_COLUMN[zoom]


class TimeSeries:
    """At each zoom, the latest buckets. One bucket is one column of a chart."""

    def __init__(
        self,
        columns_kept: int = COLUMNS_KEPT,
        tick_s: float = _TICK_S,
        ticks_per_column: Sequence[int] = _TICKS_PER_COLUMN,
    ) -> None:
        self._tick_s, self._ticks_per_column = tick_s, ticks_per_column
        self._kept = columns_kept
        self._zooms: list[dict[int, TimeBucket]] = [{} for _ in ticks_per_column]
        # By zoom, the bucket that is filling, after a tick in it. Events go into the finest, and
        # each is merged into the next coarser as it closes, so a tick costs about one merge.
        self._open: dict[int, tuple[int, TimeBucket]] = {}
        # Merging is most of what a look at the series costs, and each look repeats most of the one
        # before. So these hold spans of _SPAN_COLUMNS, and the windows made since the last event.
        self._spans: dict[tuple[int, int], TimeBucket] = {}  # by zoom and last column
        self._windows: dict[tuple[int, int, int], TimeBucket] = {}  # and by count

    @classmethod
    def of_last_minute(cls) -> Self:
        """Whole seconds only, for what looks at windows and draws no chart."""
        return cls(64, 1.0, (1,))

    def at(self, time: float) -> TimeBucket:
        """The bucket to add that moment's events to. It is valid until the next call."""
        return self._bucket(floor(time / self._tick_s))

    def across(self, start: float, end: float) -> Iterable[tuple[TimeBucket, float]]:
        """Each bucket that the span touches, with its part of the span."""
        first, last = floor(start / self._tick_s), floor(end / self._tick_s)
        if first >= last:
            return ((self._bucket(last), 1.0),)
        return self._parts(start, end, first, last)

    def _parts(
        self, start: float, end: float, first: int, last: int
    ) -> Iterator[tuple[TimeBucket, float]]:
        # A very long span, such as a suspended machine's, is laid down in longer strides.
        stride, seconds = 1 + (last - first) // self._kept, end - start
        for tick in range(first, last + 1, stride):
            opens, closes = tick * self._tick_s, (tick + stride) * self._tick_s
            inside = (end if end < closes else closes) - (start if start > opens else opens)
            yield self._bucket(tick), inside / seconds if inside > 0 else 0.0

    def retime(self, step: StepEvent, shorter: StepEvent, origin: float) -> None:
        """Replace a step that was already added with `shorter`, its corrected timing."""
        start, end = origin + step.started_at, origin + step.time
        for bucket, part in self.across(start, end):
            bucket.add_time(step, -part)
        for zoom, held in enumerate(self._zooms):
            columns = range(self._column_of(start, zoom), self._column_of(end, zoom) + 1)
            for column in filter(None, map(held.get, columns[-self._kept :])):
                column.swap_longest(step, shorter)
            for index in columns[-self._kept :]:
                self._forget(zoom, index)
        for _, bucket in self._open.values():
            bucket.swap_longest(step, shorter)
        for bucket, part in self.across(start, origin + shorter.time):
            bucket.add_work(shorter, part)

    def columns(self, zoom: int, last: int, count: int) -> list[TimeBucket | None]:
        """`count` columns ending with column `last`; None where nothing is known."""
        self._close_all()
        held = self._zooms[zoom]
        return [held.get(index) for index in range(last - count + 1, last + 1)]

    def window(self, end: float, seconds: float) -> TimeBucket:
        """All that happened in the seconds before `end`. It is shared, so copy it to change it."""
        zoom, last, count = key = self._place(end, seconds)
        if key not in self._windows:
            spans, odd = divmod(count, _SPAN_COLUMNS)
            ends = range(last - (spans - 1) * _SPAN_COLUMNS, last + 1, _SPAN_COLUMNS)
            parts = self.columns(zoom, last - spans * _SPAN_COLUMNS, odd)
            parts += [self._span(zoom, column) for column in ends]
            if len(self._windows) >= _SPANS_KEPT:
                self._windows.clear()
            self._windows[key] = TimeBucket.of(parts)
        return self._windows[key]

    def admissions(self, end: float, seconds: float) -> Admissions:
        """Those of the window, at a small part of its cost."""
        columns = filter(None, self.columns(*self._place(end, seconds)))
        return Admissions(*map(sum, zip(*(each.admissions for each in columns), strict=True)))

    def _place(self, end: float, seconds: float) -> tuple[int, int, int]:
        """The finest zoom that holds those seconds, with their last column there and its count."""
        self._close_all()
        for zoom, held in enumerate(self._zooms):
            count = round(seconds / (self._tick_s * self._ticks_per_column[zoom]))
            last = self._column_of(end, zoom)
            if count <= 60 and (len(held) < self._kept or min(held) <= last - count):
                break
        return zoom, last, max(count, 1)

    def _span(self, zoom: int, last: int) -> TimeBucket:
        if (zoom, last) not in self._spans:
            if len(self._spans) >= _SPANS_KEPT:
                del self._spans[next(iter(self._spans))]
            self._spans[zoom, last] = TimeBucket.of(self.columns(zoom, last, _SPAN_COLUMNS))
        return self._spans[zoom, last]

    def _forget(self, zoom: int, column: int) -> None:
        """That column has changed, so what was merged from it is out of date."""
        self._windows.clear()
        if self._spans:
            for last in range(column, column + _SPAN_COLUMNS):
                self._spans.pop((zoom, last), None)

    def _column_of(self, time: float, zoom: int) -> int:
        return floor(time / self._tick_s) // self._ticks_per_column[zoom]

    def _bucket(self, tick: int, zoom: int = 0) -> TimeBucket:
        opened = self._open.get(zoom)
        if opened and opened[0] == tick:
            return opened[1]
        ticks = self._ticks_per_column[zoom]
        if opened is None or opened[0] // ticks != tick // ticks:
            self._close(zoom)
            opened = self._open[zoom] = (tick, TimeBucket())
        return opened[1]

    def _close(self, zoom: int) -> None:
        if zoom not in self._open:
            return
        tick, bucket = self._open.pop(zoom)
        if zoom + 1 < len(self._zooms):
            self._bucket(tick, zoom + 1).merge(bucket)
        held, index = self._zooms[zoom], tick // self._ticks_per_column[zoom]
        if self._windows or self._spans:
            self._forget(zoom, index)
        column = held.setdefault(index, bucket)
        if column is not bucket:
            column.merge(bucket)
        if len(held) > self._kept * 1.1:
            for old in sorted(held)[: -self._kept]:
                del held[old]
                self._forget(zoom, old)

    def _close_all(self) -> None:
        for zoom in range(len(self._zooms)) if self._open else ():
            self._close(zoom)
