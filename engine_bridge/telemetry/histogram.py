"""Durations counted by value, in bounded memory. Histograms merge."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from typing import Self

from engine_bridge.telemetry.percentiles import percentile

# Stored histories hold bin numbers, so these never change.
_BINS_PER_E = 50  # a bin's value is within 1% of each sample in it
_SHORTEST_MS = 1e-4
BIN_MS = [_SHORTEST_MS * math.exp(number / _BINS_PER_E) for number in range(1400)]  # to over a day


def bin_of(ms: float) -> int:
    if ms <= _SHORTEST_MS:
        return 0
    return min(round(math.log(ms / _SHORTEST_MS) * _BINS_PER_E), len(BIN_MS) - 1)


class Histogram:
    """`add` rounds a sample to its bin, and `exact` does not. The extremes are always exact."""

    __slots__ = ("count", "counts", "longest", "shortest")

    def __init__(self, counts: dict[float, int] | None = None) -> None:
        self.counts = counts or {}
        self.count = sum(counts.values()) if counts else 0
        self.shortest = min(counts) if counts else None
        self.longest = max(counts) if counts else None

    @classmethod
    def exact(cls, samples_ms: Iterable[float]) -> Self:
        return cls(Counter(samples_ms))

    def add(self, ms: float, times: int = 1) -> None:
        value = BIN_MS[bin_of(ms)]
        self.counts[value] = self.counts.get(value, 0) + times
        self.count += times
        self._reach(ms, ms)

    def merge(self, other: "Histogram") -> None:
        if other.shortest is None or other.longest is None:
            return
        counts = self.counts
        for value, times in other.counts.items():
            counts[value] = counts.get(value, 0) + times
        self.count += other.count
        self._reach(other.shortest, other.longest)

    def percentile(self, level: float) -> float | None:
        return percentile(self.sorted(), level) if self.count else None

    def sorted(self) -> "_Ranks":
        return _Ranks(self)

    def _reach(self, shortest: float, longest: float) -> None:
        if self.shortest is None or shortest < self.shortest:
            self.shortest = shortest
        if self.longest is None or longest > self.longest:
            self.longest = longest


class _Ranks:
    """A histogram's samples in rising order, without listing them."""

    def __init__(self, histogram: Histogram) -> None:
        self._values = sorted(histogram.counts)
        self._up_to = list(accumulate(map(histogram.counts.__getitem__, self._values)))
        self._count = histogram.count
        self._low, self._high = histogram.shortest or 0.0, histogram.longest or 0.0

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, rank: int, /) -> float:
        if not 0 < rank < self._count - 1:
            return self._high if rank else self._low
        return min(max(self._values[bisect_right(self._up_to, rank)], self._low), self._high)
