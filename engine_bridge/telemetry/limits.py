"""A limit on a metric, as in an SLO, and the one way of checking it."""

import math
from typing import NamedTuple

from msgspec import Struct

from engine_bridge.telemetry.metrics import METRICS, Metric
from engine_bridge.telemetry.window import LOSSES, WAITS_FROM_ARRIVAL, Metrics, Window

NO_PROGRESS_MS = 10_000.0  # for which a server has work and ends no step, before it counts as hung
_FEWEST_SAMPLES = 20  # fewer count as this many, so that two slow ones cannot settle a median


class Limit(Struct, frozen=True):
    metric: str
    value: float
    is_ceiling: bool = True

    @property
    def definition(self) -> Metric:
        return METRICS[self.metric]

    @property
    def allowed_share(self) -> float:
        """The share of samples that may miss the limit: 0.01 for a p99."""
        return round(1 - (self.definition.quantile or 1), 6)

    def allowed_misses(self, samples: int) -> int:
        """With more samples beyond the limit than this, its percentile must be beyond it too."""
        return samples - 1 - int((self.definition.quantile or 1) * (samples - 1))

    def usage(self, metrics: Metrics) -> float:
        """How much of the limit is used: 1 at it, more beyond. An absent latency uses none."""
        if self.is_broken_by_losses(metrics):
            return math.inf
        if (value := metrics.get(self.metric)) is None:
            return 0.0 if self.is_ceiling else math.inf
        used, allowed = (value, self.value) if self.is_ceiling else (self.value, value)
        return used / allowed if allowed else math.inf if used else 0.0

    def is_met(self, metrics: Metrics) -> bool:
        return self.usage(metrics) <= 1

    def is_broken_by_losses(self, metrics: Metrics) -> bool:
        """A lost request misses any limit on a wait that began with its arrival."""
        if self.definition.family not in WAITS_FROM_ARRIVAL:
            return False
        lost = sum(metrics.get(name) or 0 for name in LOSSES)
        return lost > self.allowed_share * (metrics.get("requests") or 0)

    def standing(self, window: Window) -> "LimitStatus":
        value, family = self.definition.of(window), self.definition.family
        if family is None:
            met = None if value is None else self.is_met({self.metric: value})
            return LimitStatus(self, value, met)
        counts: Metrics = {"requests": window.requests, **window.outcomes, self.metric: value}
        lost = round(window.lost) if family in WAITS_FROM_ARRIVAL else 0
        hung_ms = window.no_progress_ms if window.no_progress_ms >= NO_PROGRESS_MS else None
        met = None if value is None and not lost else self.is_met(counts)
        samples, longer = window.latencies[family].count_against(self.value)
        longer = max(longer, met is False and not lost)  # its bin may lie just under the limit
        return LimitStatus(self, value, False if hung_ms else met, samples, longer, lost, hung_ms)


class LimitStatus(NamedTuple):
    """How a window stands against a limit. The counts are those of a latency."""

    limit: Limit
    value: float | None
    met: bool | None  # None where nothing was measured
    samples: int = 0  # requests, or for ITL token gaps
    longer: int = 0
    lost: int = 0
    hung_ms: float | None = None

    @property
    def misses(self) -> int:
        return self.longer + self.lost

    @property
    def is_surely_broken(self) -> bool:
        """Whether the limit is missed by more than a slow sample or two among few."""
        share = self.limit.allowed_share
        allowed = max(share * max(self.samples, _FEWEST_SAMPLES), 1) if share else 0
        return self.met is False and bool(self.hung_ms or self.misses > allowed)
