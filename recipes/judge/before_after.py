"""Compares two periods of live traffic by the method of batch means.

Neighbouring requests share a queue and steps, so they are not independent samples; long batches of
time nearly are. Each metric is computed over its whole period, and its error comes from the spread
of the batches. A maximum grows with the period's length and so has no interval. Advice needs one
for ITL max, which is therefore taken over equally long batches on both sides.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from engine_bridge.support.display import counted, listing, number, percent
from engine_bridge.telemetry.digests import GRAIN_S
from engine_bridge.telemetry.metrics import METRICS, USER_LATENCIES, Metric, load_metrics
from engine_bridge.telemetry.window import LOSSES, Window
from recipes.judge.comparisons import Pairing
from recipes.judge.deciders import COMPLETION
from recipes.judge.intervals import FEWEST_REPEATS, Estimate, typical, unpaired_change
from recipes.results.notes import WarningNote
from storage.inspect.windows import StoredWindows

Change = tuple[float, float, Estimate]
_COMPARED_LOADS = ("arrivals_per_s", "mean_prompt_tokens", "mean_output_tokens")
_MOST_BATCHES = 10
_MOST_GAP_BATCHES = 100  # on the longer side
_SHORTEST_BATCH_S = 1.0
_CLEAR_LOAD_RATIO = 1.15  # a load differs by this much where its interval excludes no change,
_GROSS_LOAD_RATIO = 1.5  # and by this much whatever its interval
_NOTABLE_SHARE = 0.02  # of requests, by which two sides' cancellations differ


class Side:
    def __init__(self, windows: StoredWindows) -> None:
        self.whole = windows.whole
        self._windows = windows

    @cached_property
    def batches(self) -> list[Window]:
        """The period cut into batches, each at least as long as the median request."""
        shortest_s = max(_SHORTEST_BATCH_S, (self.whole.percentile("e2e", 0.5) or 0) / 1000)
        return self._windows.cut(min(max(int(self.whole.seconds / shortest_s), 1), _MOST_BATCHES))

    def longest_gaps(self, batch_s: float) -> list[float]:
        """The longest token gap in each batch of about `batch_s` seconds."""
        parts = self._windows.cut(max(round(self.whole.seconds / batch_s), 1))
        return [ms for p in parts if p.seconds > batch_s / 2 and (ms := p.percentile("itl", 1))]


@dataclass(frozen=True, kw_only=True)
class TrafficPairing(Pairing):
    """Two periods of traffic, each summed up as one trial. Latencies and the completion rate are
    always compared; other metrics only if both sides did the `same_work`."""

    before: Side
    after: Side
    _changes: dict[str, Change | None] = field(default_factory=dict)

    @property
    def gap_batch_s(self) -> float:
        """The length of the batches whose longest token gaps are compared."""
        lengths = self.before.whole.seconds, self.after.whole.seconds
        return max(GRAIN_S, min(lengths) / _MOST_BATCHES, max(lengths) / _MOST_GAP_BATCHES)

    def change(self, metric: str) -> Change | None:
        if METRICS[metric].family in USER_LATENCIES or metric == COMPLETION:
            if metric not in self._changes:
                self._changes[metric] = self._by_batches(METRICS[metric])
            return self._changes[metric]
        return super().change(metric) if self.same_work else None

    @cached_property
    def load_warning(self) -> WarningNote | None:
        found, loads = [], load_metrics(self.before.whole, self.after.whole)
        for metric in map(loads.__getitem__, _COMPARED_LOADS):
            old, new = metric.of(self.before.whole), metric.of(self.after.whole)
            moved = f"{metric.label} {number(old)} → {number(new)}"
            if old and new and (change := self._by_batches(metric)):
                low, high = change[2].interval or (0, 0)
                ratio = _CLEAR_LOAD_RATIO if low > 0 or high < 0 else _GROSS_LOAD_RATIO
                if abs(change[2].mean) > math.log(ratio):
                    found.append(f"{moved} ({percent(change[2].value, signed=True)})")
            elif metric.name == "arrivals_per_s" and (old or new):
                found.append(moved)
        text = f"the load differed: {', '.join(found)}. That alone can move latency"
        return WarningNote.of(text) if found else None

    def loss_warnings(self) -> Iterator[WarningNote]:
        sides = {self.baseline_name: self.before.whole, self.arm: self.after.whole}
        old, new = (window.completed_share() or 0 for window in sides.values())
        if any(window.lost for window in sides.values()) or abs(new - old) >= _NOTABLE_SHARE:
            for name, window in sides.items():
                if incomplete := _incomplete_counts(window):
                    requests = counted(round(window.requests), "request")
                    yield WarningNote.of(f"{name}, not all {requests} completed: {incomplete}")

    def _by_batches(self, metric: Metric) -> Change | None:
        sides = self.before, self.after
        old, new = (metric.of(side.whole) for side in sides)
        if not old or new is None or (metric.name != COMPLETION and not new):
            return None
        if metric.name == "itl_max_ms":
            gaps = [side.longest_gaps(self.gap_batch_s) for side in sides]
            if min(map(len, gaps)) >= FEWEST_REPEATS:
                return unpaired_change(typical(gaps[0]), gaps[0], typical(gaps[1]), gaps[1])
        first, second = (_values(metric, [] if metric.quantile == 1 else s.batches) for s in sides)
        return unpaired_change(old, first, new, second, by_ratio=metric.name != COMPLETION)


def _values(metric: Metric, batches: Iterable[Window]) -> list[float]:
    values = (metric.of(batch) for batch in batches)
    return [v for v in values if v is not None and (v or metric.name == COMPLETION)]


def _incomplete_counts(window: Window) -> str:
    counts = {name: window.outcomes.get(name) for name in (*LOSSES, "cancelled")}
    return listing([f"{count:,.0f} {name}" for name, count in counts.items() if count])
