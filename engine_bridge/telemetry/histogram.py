"""The samples of one duration. Histograms merge."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from engine_bridge.protocol.samples import Bucket
from engine_bridge.telemetry.percentiles import Sorted, percentile

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Stored histories hold bin numbers, so these never change.
_BINS_PER_E = 50  # a bin's value is within 1% of each sample in it
_SHORTEST_MS = 1e-4
BIN_MS = [_SHORTEST_MS * math.exp(number / _BINS_PER_E) for number in range(1400)]  # to over a day
_BIN_EDGES_MS = [ms * math.exp(0.5 / _BINS_PER_E) for ms in BIN_MS[:-1]]  # where each bin ends

LONG_WAIT_MS = 1000.0


def in_buckets(buckets: Iterable[Bucket]) -> "Histogram":
    histogram = Histogram()
    histogram.add_buckets(buckets)
    return histogram


def bin_of(ms: float) -> int:
    return bisect_right(_BIN_EDGES_MS, ms)


class Histogram:
    """Samples in ms, each as finely as its source has it: exact, in bins of 1%, or in another
    server's buckets. `shortest` and `longest` are exact, and leave buckets out.

    `unfinished` holds waits that were cut short or still go on. Each is a lower bound, so it counts
    in a percentile only where it is longer than that percentile of the finished ones, or with none
    of those, than LONG_WAIT_MS. It can raise a figure, and never lower one.
    """

    __slots__ = (
        *("_arrays", "_buckets", "_ranks", "count", "counts", "longest", "shortest", "unfinished"),
    )

    def __init__(self, counts: Mapping[float, int] | None = None) -> None:
        self.counts: dict[float, int] = dict(counts) if counts else {}
        self.count = sum(counts.values()) if counts else 0
        self.shortest = min(counts) if counts else None
        self.longest = max(counts) if counts else None
        self.unfinished: Histogram | None = None
        self._arrays: tuple[NDArray[Any], ...] = ()
        self._buckets: dict[tuple[float, float], int] | None = None
        self._ranks: Sorted | None = None  # until the samples change

    def add(self, ms: float, times: int = 1, exact: bool = False) -> None:
        """Unless it is `exact`, the sample is rounded to its bin, which bounds the memory.
        Negative `times` take it back."""
        value = ms if exact else BIN_MS[bisect_right(_BIN_EDGES_MS, ms)]
        counts = self.counts
        counts[value] = counts.get(value, 0) + times
        self.count += times
        self._ranks = None
        if self.longest is None or ms > self.longest:
            self.longest = ms
        if self.shortest is None or ms < self.shortest:
            self.shortest = ms

    def extend(self, samples_ms: "NDArray[Any]") -> None:
        """Add exact samples in bulk."""
        if len(samples_ms):
            self._arrays += (samples_ms,)
            self.count += len(samples_ms)
            self.reach(float(samples_ms.min()), float(samples_ms.max()))

    def add_buckets(self, buckets: Iterable[Bucket]) -> None:
        self._buckets = own = self._buckets or {}
        for low, high, times in buckets:
            own[low, high or math.inf] = own.get((low, high or math.inf), 0) + times
            self.count += times

    def of_unfinished(self) -> "Histogram":
        """The histogram of unfinished waits, created on first use."""
        self.unfinished = self.unfinished or Histogram()
        return self.unfinished

    def merge(self, other: "Histogram") -> None:
        if other.unfinished:
            self.of_unfinished().merge(other.unfinished)
        if other._buckets:
            self.add_buckets((*bounds, times) for bounds, times in other._buckets.items())
            self.count -= sum(other._buckets.values())
        self.count += other.count
        if other.shortest is None or other.longest is None:
            return
        if counts := self.counts:
            for value, times in other.counts.items():
                counts[value] = counts.get(value, 0) + times
        else:
            counts.update(other.counts)
        if other._arrays:
            self._arrays += other._arrays
        self.reach(other.shortest, other.longest)

    @classmethod
    def binned(cls, counts: Mapping[float, int], longest: float | None) -> "Histogram":
        """From counts by value or bin, and the exact longest sample."""
        histogram = cls(counts)
        if longest and counts:
            histogram.shortest, histogram.longest = min(longest, *counts), longest
        return histogram

    def percentile(self, level: float) -> float | None:
        found = self._of_finished(level)
        if self.unfinished and (longer := self.unfinished._longer_than(found or LONG_WAIT_MS)):
            together = Histogram(longer)
            together.longest = self.unfinished.longest
            together.merge(self)
            return together._of_finished(level)
        return found

    def count_against(self, limit_ms: float) -> tuple[int, int]:
        """The count of all samples, finished or not, and of those known to exceed the limit."""
        parts = [self, self.unfinished] if self.unfinished else [self]
        longer = sum(sum(part._longer_than(limit_ms).values()) for part in parts)
        longer += sum(n for (low, _), n in (self._buckets or {}).items() if low >= limit_ms)
        return sum(part.count for part in parts), longer

    def reach(self, shortest: float, longest: float) -> None:
        """Widen `shortest` and `longest` to cover samples that were added."""
        self._ranks = None
        if self.shortest is None or shortest < self.shortest:
            self.shortest = shortest
        if self.longest is None or longest > self.longest:
            self.longest = longest

    def _longer_than(self, ms: float) -> dict[float, int]:
        if (self.longest or 0) <= ms:
            return {}
        longer = {value: times for value, times in self.counts.items() if value > ms and times}
        for array in self._arrays:
            for value in array[array > ms].tolist():
                longer[value] = longer.get(value, 0) + 1
        return longer

    def _of_finished(self, level: float) -> float | None:
        if self.count <= 0:
            return None
        if self._buckets:
            return self._within_buckets(self._buckets, level)
        if self._ranks is None:
            self._ranks = self._sorted()
        return percentile(self._ranks, level)

    def _sorted(self) -> Sorted:
        if not self._arrays:
            return _Ranks(self)
        import numpy as np  # slow to import, and whoever made the arrays has done so

        counted = np.repeat(list(self.counts), np.array(list(self.counts.values()), int))
        return np.sort(np.concatenate([*self._arrays, counted]))

    def _within_buckets(self, buckets: dict[tuple[float, float], int], level: float) -> float:
        """As Prometheus's histogram_quantile. In the last bucket, that is its lower bound."""
        points = {(ms, ms): times for ms, times in self._longer_than(0).items()}
        rank = level * self.count
        for (low, high), times in sorted(
            (buckets | points).items(), key=lambda each: each[0][::-1]
        ):
            if times and times >= rank:
                return low if high == math.inf else low + (high - low) * rank / times
            rank -= times
        return low


class _Ranks:
    """A histogram's samples in rising order, without listing them."""

    def __init__(self, histogram: Histogram) -> None:
        self._values = sorted(histogram.counts)
        self._up_to = list(accumulate(map(histogram.counts.__getitem__, self._values)))
        self._count = histogram.count
        self._low, self._high = histogram.shortest or 0.0, histogram.longest or 0.0
        if not histogram.counts[self._values[-1]]:  # the longest was taken back
            self._high = self._values[bisect_right(self._up_to, self._count - 1)]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, rank: int, /) -> float:
        if not 0 < rank < self._count - 1:
            return self._high if rank else self._low
        return min(max(self._values[bisect_right(self._up_to, rank)], self._low), self._high)
