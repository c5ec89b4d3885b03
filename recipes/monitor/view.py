"""The visible time range of a `State` (`View`), and the figures in that range (`Frame`)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from engine_bridge.protocol.status import StepInProgress
from recipes.monitor.buckets import Occupancy, TimeBucket
from recipes.monitor.series import COLUMNS_KEPT, ZOOMS, TimeSeries, column_of
from recipes.monitor.state import STALE_S, State
from recipes.monitor.updates import Mark

RATE_WINDOW_S = 5.0
LATENCY_WINDOW_S = 30.0
_VISIBLE_MS = 500  # a shorter step would end between two redraws


class Scraped(NamedTuple):
    value: float | None
    at_least: bool = False  # it lies past its histogram's last bucket
    age_s: float = 0.0  # 0 unless it is stale

    @property
    def known(self) -> bool:
        return self.value is not None


@dataclass
class View:
    """Columns of time that end at the newest moment, or stand still while there is a cursor."""

    zoom: int = 1  # an index into ZOOMS
    replica: int | None = None  # None is the total
    cursor: float | None = None  # None follows the newest moment
    width: int = 72  # columns on screen
    _edge: float = 0.0  # the time of the last column, while there is a cursor

    @property
    def column_s(self) -> float:
        return ZOOMS[self.zoom]

    @property
    def span_s(self) -> float:
        return self.column_s * self.width

    def moment(self, now: float) -> float:
        return now if self.cursor is None else self.cursor

    def last_column(self, now: float) -> int:
        return column_of(now if self.cursor is None else self._edge, self.zoom)

    def place(self, time: float, now: float, earliest: float) -> None:
        """Put the cursor at `time`, scrolling no more than it takes to show it."""
        edge = now if self.cursor is None else self._edge
        self.cursor = min(max(time, earliest), now)
        self._edge = min(max(edge, self.cursor), self.cursor + self.span_s - self.column_s * 2)

    def centre(self, time: float, now: float) -> None:
        self.cursor, self._edge = time, max(time, min(now, time + self.span_s / 2))

    def zoom_by(self, levels: int, now: float) -> None:
        self.zoom = min(max(self.zoom + levels, 0), len(ZOOMS) - 1)
        if self.cursor is not None:
            self.centre(self.cursor, now)

    def follow(self) -> None:
        self.cursor = None


@dataclass
class Frame:
    """What a view shows of a state, for one redraw. Each figure is worked out at most once."""

    state: State
    view: View

    @cached_property
    def moment(self) -> float:
        return self.view.moment(self.state.now)

    @property
    def series(self) -> TimeSeries:
        return self.state.series(self.view.replica)

    @cached_property
    def last_column(self) -> int:
        return self.view.last_column(self.state.now)

    @cached_property
    def columns(self) -> list[TimeBucket | None]:
        return self.series.columns(self.view.zoom, self.last_column, self.view.width)

    @cached_property
    def cursor(self) -> int | None:
        """The cursor's index in `columns`."""
        return None if self.view.cursor is None else self.place_of(self.view.cursor)

    @cached_property
    def marks(self) -> dict[int, Mark]:
        placed = ((self.place_of(mark.time), mark) for mark in self.state.marks)
        return {x: mark for x, mark in placed if x is not None}

    @cached_property
    def lately(self) -> TimeBucket:
        return self.state.window(self.moment, LATENCY_WINDOW_S, self.view.replica)

    @cached_property
    def occupancy(self) -> Occupancy:
        if self.cursor is None:
            return self.state.occupancy(self.view.replica)
        column = self.columns[self.cursor]
        return column.occupancy if column else Occupancy()

    @cached_property
    def rates(self) -> tuple[float | None, float | None]:
        """Output and prompt tokens a second, over the whole columns of the last few seconds."""
        if self.state.sampled:
            output, prompt = map(self.sampled, ("output_tokens_per_s", "prompt_tokens_per_s"))
            return output.value, prompt.value
        end = self.moment - ZOOMS[1]  # the column at the moment itself is still filling
        sums, measured = self.series.window(end, RATE_WINDOW_S).sums, self.state.measured
        return (
            measured("output_tokens", sums.output_tokens / RATE_WINDOW_S),
            measured("prefill_tokens", sums.prefill_tokens / RATE_WINDOW_S),
        )

    @property
    def cache_hit_rate(self) -> float | None:
        if self.state.sampled:
            return self.sampled("cache_hit_rate").value
        return self.state.measured("cached_tokens", self.lately.sums.cache_hit_rate)

    def place_of(self, time: float) -> int | None:
        x = column_of(time, self.view.zoom) - self.last_column + self.view.width - 1
        return x if 0 <= x < self.view.width else None

    def time_at(self, x: int) -> float:
        """The middle of the column at that index."""
        return (self.last_column - self.view.width + 1 + x + 0.5) * self.view.column_s

    def values(self, value: Callable[[TimeBucket], float | None]) -> list[float | None]:
        return [None if column is None else value(column) for column in self.columns]

    def sampled(self, name: str) -> Scraped:
        """A field of the latest /metrics sample that has it, unless that is very old."""
        for time, sample in reversed(self.state.samples):
            if time < self.moment - LATENCY_WINDOW_S:
                break
            if time <= self.moment and (value := getattr(sample, name)) is not None:
                age_s = self.moment - time
                return Scraped(
                    value, name in sample.lower_bounds, age_s if age_s > STALE_S else 0.0
                )
        return Scraped(None)

    @cached_property
    def running_step(self) -> StepInProgress | None:
        """The step in progress, if it has run long enough to see, and by the cursor's time."""
        step = self.state.step_in_progress(self.view.replica)
        if step is None or step.elapsed_ms < _VISIBLE_MS or self.state.time_of(step) > self.moment:
            return None
        return step

    def next_stall(self, direction: int) -> float | None:
        """When the next series of stall steps begins, among the columns in memory."""
        state, zoom = self.state, self.view.zoom
        last, here = column_of(state.now, zoom), column_of(self.moment, zoom)
        columns = enumerate(self.series.columns(zoom, last, COLUMNS_KEPT), last - COLUMNS_KEPT + 1)
        stalled = {index for index, column in columns if column and column.longest_stall}
        starts = (i for i in stalled if i - 1 not in stalled and (i - here) * direction > 0)
        nearest = min(starts, key=lambda index: abs(index - here), default=None)
        return None if nearest is None else min((nearest + 0.5) * self.view.column_s, state.now)
