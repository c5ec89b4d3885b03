"""Scales and tick labels for every chart, in pixels or in characters."""

import math
from collections.abc import Iterable

from recipes.reports.document import IntervalChart, Plot

LABEL_WIDTH = 5

_SUFFIXES = ((1e9, "G"), (1e6, "M"), (1e3, "k"))
_ROUND = (1, 1.5, 2, 3, 4, 5, 6, 8, 10)
# A change beyond this is drawn at the edge, so that one outlier does not flatten the rest.
_WIDEST_CHANGE = 1.0

Extent = tuple[float, float]  # the places of an axis's low and high ends


class Axis:
    """An axis with round ends that covers `values`. Call it to map a value to a position."""

    def __init__(self, values: Iterable[float], extent: Extent, log: bool = False) -> None:
        found = list(values)
        positive = [value for value in found if value > 0]
        self.log = log and bool(positive) and max(positive) > 8 * min(positive)
        if self.log:
            ticks = _log_ticks(min(positive), max(positive))
        else:
            ticks = _even_ticks(min([0.0, *found]), max([0.0, *found]))
        self.low, self.high = ticks[0], ticks[-1]
        self.labels = {tick: tick_label(tick) for tick in ticks}
        self._start, self._end = extent

    def __call__(self, value: float) -> float:
        low, value, high = self.low, min(max(value, self.low), self.high), self.high
        if self.log:
            low, value, high = map(math.log, (low, value, high))
        return self._start + (self._end - self._start) * (value - low) / (high - low)


def plot_axes(plot: Plot, across: Extent, up: Extent) -> tuple[Axis, Axis]:
    points = [point for series in plot.series for point in series.points]
    x = Axis([*(x for x, _ in points), *plot.marks], across, plot.log_x)
    y = Axis([*(y for _, y in points), *plot.levels], up, plot.log_y)
    if plot.x_ticks:
        x.low, x.high, x.labels = min(plot.x_ticks), max(plot.x_ticks), plot.x_ticks
    return x, y


def change_axis(chart: IntervalChart, across: Extent) -> Axis:
    ends = [end for each in chart.intervals for end in (each.change, each.low, each.high) if end]
    x = Axis([-0.01, 0.01, *(min(end, _WIDEST_CHANGE) for end in ends)], across)
    x.labels = {tick: f"{tick * 100:+g}%" if tick else "0" for tick in x.labels}
    return x


def _even_ticks(low: float, high: float) -> list[float]:
    rough = (high - low or 1.0) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * each for each in (1, 2, 5, 10) if power * each >= rough)
    first = math.floor(low / step)
    return [step * index for index in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks = [
        each * 10.0**power for power in powers for each in ((1, 2, 5) if len(powers) < 5 else (1,))
    ]
    first = max((tick for tick in ticks if tick <= low), default=ticks[0])
    last = min((tick for tick in ticks if tick >= high), default=ticks[-1])
    return [tick for tick in ticks if first <= tick <= last]


def round_up(value: float) -> float:
    """A round top for an axis, so that the scale does not twitch with each new point."""
    if value <= 0:
        return 1.0
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in _ROUND if step * power >= value * 0.999_999)


def tick_label(value: float, unit: str = "") -> str:
    """A number and its unit, with as many digits as fit a y axis: 0, 1.25, 82ms, 2k."""
    for digits in (3, 2, 1):
        rounded = float(f"{value:.{digits}g}")
        size, suffix = next((pair for pair in _SUFFIXES if abs(rounded) >= pair[0]), (1, ""))
        if len(label := f"{rounded / size:g}{suffix}{unit}") <= LABEL_WIDTH:
            return label
    return label.removeprefix("0")


def time_label(ms: float) -> str:
    if 0 < ms < 0.995:
        return tick_label(ms * 1000, "µs")
    return tick_label(ms, "ms") if ms < 999.5 else tick_label(ms / 1000, "s")


def percent_label(fraction: float) -> str:
    return tick_label(fraction * 100, "%")
