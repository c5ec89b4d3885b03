"""Load and latency as the engine saw them, in a period of time or in several."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from engine_bridge.support.arithmetic import ratio
from engine_bridge.telemetry.digests import CELL_S, STEP_PEAKS, Digest, Records
from engine_bridge.telemetry.histogram import BIN_MS, Histogram
from engine_bridge.telemetry.percentiles import Sorted, percentile
from engine_bridge.telemetry.steps import Metrics
from recipes.results.metrics import PERCENTILES

# A range this long is read from compact digests, and so is cut only between their cells.
COMPACT_FROM_S = 40 * CELL_S


@dataclass
class Period:
    """A request's figures belong to the period in which it arrived, and a step's to the one in
    which it ended. Latencies are those of completed requests."""

    digest: Digest
    seconds: float
    start: float = 0.0  # on the clock of a boot that began at `origin`
    origin: float = 0.0

    @classmethod
    def joined(cls, periods: Sequence["Period"]) -> "Period":
        if len(periods) == 1:
            return periods[0]
        return cls(Digest.joined(p.digest for p in periods), sum(p.seconds for p in periods))

    @property
    def middle_unix(self) -> float:
        return self.origin + self.start + self.seconds / 2

    def samples(self, latency: str) -> Sorted:
        """In ms: `queue`, `ttft`, `tpot`, `e2e`, or `itl`, which is within 1%."""
        if latency != "itl":
            return measured(self.digest.requests[latency])
        counts = np.bincount(self.digest.gaps["bin"], self.digest.gaps["count"])
        found = {BIN_MS[place]: int(counts[place]) for place in np.flatnonzero(counts)}
        histogram = Histogram(found)
        if longest := self.peak("gap_ms"):
            histogram.shortest, histogram.longest = min(longest, *found), longest
        return histogram.sorted()

    def percentiles(self, *latencies: str) -> Metrics:
        """Such as `ttft_p99_ms`."""
        return {
            f"{latency}_{name}_ms": percentile(samples, level) if len(samples) else None
            for latency in latencies
            for samples in [self.samples(latency)]
            for name, level in PERCENTILES.items()
        }

    def peak(self, name: str) -> float | None:
        found = float(np.fmax.reduce(self.digest.steps[name], initial=math.nan))
        return None if math.isnan(found) else found

    def peaks(self) -> Metrics:
        return {name: self.peak(name) for name in STEP_PEAKS}

    @cached_property
    def load(self) -> Metrics:
        requests, steps = self.digest.requests, self.digest.steps
        arrived, completed = requests["arrives"], ~np.isnan(requests["e2e"])
        count = int(arrived.sum())
        return {
            "requests": count,
            "requests_per_s": ratio(count, self.seconds),
            "mean_prompt_tokens": _mean(requests["prompt_tokens"][arrived]),
            "mean_output_tokens": _mean(requests["output_tokens"][completed]),
            "prompt_tokens_per_s": ratio(float(steps["prefill_tokens"].sum()), self.seconds),
            "output_tokens_per_s": ratio(float(steps["output_tokens"].sum()), self.seconds),
            "stalled_share": ratio(float(steps["stall_ms"].sum()) / 1000, self.seconds),
        }


def cut(periods: Sequence[Period], count: int) -> list[Period]:
    """The periods in about `count` parts of about equal length."""
    whole_s = sum(period.seconds for period in periods)
    compact = whole_s >= COMPACT_FROM_S
    width_s = max(whole_s / count, CELL_S if compact else 1e-3)
    parts = []
    for period in periods:
        start, end = period.start, period.start + period.seconds
        inner = np.linspace(start, end, max(round(period.seconds / width_s), 1) + 1)[1:-1]
        times = (np.unique(np.round(inner / CELL_S)) * CELL_S if compact else inner).tolist()
        pieces = zip(period.digest.cut(times), pairwise([start, *times, end]), strict=True)
        parts += [
            Period(piece, last - first, first, period.origin) for piece, (first, last) in pieces
        ]
    return parts


def measured(values: Records) -> Records:
    """Those that are not NaN, in rising order."""
    return np.sort(values[~np.isnan(values)])


def _mean(values: Records) -> float | None:
    return float(values.mean()) if len(values) else None
