"""Student-t intervals, with the trial as the unit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

USUAL_TAIL = 0.025  # of a 95% interval
MOST_REPEATS = 1000
FEWEST_REPEATS = 3  # with two, the interval is 13 standard errors wide on each side


@lru_cache(4 * MOST_REPEATS)
def _t_value(samples: int, tail: float) -> float:
    from scipy.special import stdtrit  # slow to import, and a single trial never needs it

    return float(stdtrit(samples - 1, 1 - tail))


@dataclass(frozen=True)
class Estimate:
    """A mean, perhaps of log ratios. `report` maps it to the reader's scale, `scale` back."""

    mean: float
    deviation: float | None  # None from one sample, unless that sample is exact
    samples: int
    report: Callable[[float], float] = float
    scale: Callable[[float], float] = float
    tail: float = USUAL_TAIL  # the chance that the truth lies beyond one end of the interval

    @property
    def value(self) -> float:
        return self.report(self.mean)

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.deviation is None:
            return None
        half = self._half_width(self.samples)
        return self.report(self.mean - half), self.report(self.mean + half)

    def repeats_to_clear(self, threshold: float) -> int | None:
        """How many samples like these would put the whole interval on one side of `threshold`."""
        if self.deviation is None:
            return FEWEST_REPEATS
        distance = abs(self.mean - self.scale(threshold))
        enough = range(self.samples + 1, MOST_REPEATS + 1)
        return next((count for count in enough if self._half_width(count) < distance), None)

    def _half_width(self, samples: int) -> float:
        if not self.deviation:
            return 0.0
        return _t_value(samples, self.tail) * self.deviation / math.sqrt(samples)


def average(values: Sequence[float]) -> float:
    """The mean. Equal values give that very value, with no rounding."""
    return values[0] if min(values) == max(values) else math.fsum(values) / len(values)


def _moments(values: Sequence[float], exact: bool) -> tuple[float, float | None, int]:
    mean, count = average(values), len(values)
    if count == 1:
        return mean, 0.0 if exact else None, count
    return mean, math.sqrt(math.fsum((v - mean) ** 2 for v in values) / (count - 1)), count


def level(values: Sequence[float], *, exact: bool = False) -> Estimate:
    """The estimate of a metric's own value. `exact` values would be the same in every repeat."""
    return Estimate(*_moments(values, exact))


def typical(values: Sequence[float], *, geometric: bool = True) -> float:
    """The geometric mean where there is one, since changes rest on log ratios."""
    if not geometric or min(values) <= 0 or min(values) == max(values):
        return average(values)
    return math.exp(average([math.log(value) for value in values]))


def paired_change(
    before: Sequence[float], after: Sequence[float], *, exact: bool = False
) -> tuple[float, float, Estimate]:
    """Both typical values, and the change from one to the other as a fraction.

    The change rests on log ratios, or on differences where a zero leaves no ratio. Any change
    from a baseline of zero is infinite.
    """
    pairs = list(zip(before, after, strict=True))
    positive = min(*before, *after) > 0
    baseline, value = typical(before, geometric=positive), typical(after, geometric=positive)
    if positive:
        ratios = [math.log(new / old) for old, new in pairs]
        return baseline, value, Estimate(*_moments(ratios, exact), _from_log, _to_log)

    def fraction(difference: float) -> float:
        if baseline or not difference:
            return difference / (baseline or 1)
        return math.copysign(math.inf, difference)

    moments = _moments([new - old for old, new in pairs], exact)
    return baseline, value, Estimate(*moments, fraction, lambda change: change * baseline)


def unpaired_change(
    old: float,
    before: Sequence[float],
    new: float,
    after: Sequence[float],
    *,
    by_ratio: bool = True,
) -> tuple[float, float, Estimate]:
    """The change from `old` to `new`, with an interval from the spread of each side's samples
    around its own figure (on a log scale if `by_ratio`). The side with fewer samples sets the
    degrees of freedom, which errs towards a wider interval."""
    scale: Callable[[float], float] = math.log if by_ratio else lambda value: value / old
    deviation, samples = None, min(len(before), len(after))
    if samples >= FEWEST_REPEATS:
        sides = [[scale(v) - scale(at) for v in own] for at, own in ((old, before), (new, after))]
        variance = sum(math.fsum(r * r for r in own) / (len(own) * (len(own) - 1)) for own in sides)
        deviation = math.sqrt(variance * samples)
    report, back = (_from_log, _to_log) if by_ratio else (float, float)
    return old, new, Estimate(scale(new) - scale(old), deviation, samples, report, back)


def _from_log(log_ratio: float) -> float:
    return math.expm1(min(log_ratio, 700))


def _to_log(change: float) -> float:
    return math.log1p(change) if change > -1 else -math.inf
