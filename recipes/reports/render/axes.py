"""Axes for charts, in pixels or in characters."""

import math
from collections.abc import Iterable

_SUFFIXES = ((1e9, "G"), (1e6, "M"), (1e3, "k"))


class Axis:
    """Values to places from `start` to `end`. It spans round numbers."""

    def __init__(
        self, values: Iterable[float], start: float, end: float, log: bool = False
    ) -> None:
        found = list(values)
        positive = [value for value in found if value > 0]
        self.log = log and bool(positive) and max(positive) > 8 * min(positive)
        if self.log:
            self.ticks = _log_ticks(min(positive), max(positive))
        else:
            self.ticks = _even_ticks(min([0.0, *found]), max([0.0, *found]))
        self.low, self.high = self.ticks[0], self.ticks[-1]
        self._start, self._end = start, end

    def __call__(self, value: float) -> float:
        low, value, high = self.low, min(max(value, self.low), self.high), self.high
        if self.log:
            low, value, high = map(math.log, (low, value, high))
        return self._start + (self._end - self._start) * (value - low) / (high - low)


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


def tick_label(value: float) -> str:
    unit, suffix = next((pair for pair in _SUFFIXES if abs(value) >= pair[0]), (1, ""))
    return f"{value / unit:g}{suffix}"
