"""One arm against its baseline on one cell."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from engine_bridge.telemetry.metrics import METRICS
from recipes.judge.deciders import DecidingMetric
from recipes.judge.evidence import Evidence
from recipes.judge.intervals import Estimate, paired_change, typical
from recipes.results.runs import Comparison, Outcome, Trial

NEGLIGIBLE = 0.005  # an interval within this is "same", even if it excludes zero
EQUIVALENT = 0.02  # an interval around zero must lie within this to be "same"


@dataclass(frozen=True)
class Pairing:
    """An arm's trials on one cell, and its baseline's, paired by repeat."""

    cell: str
    arm: str
    baseline_name: str
    baseline: list[Trial]
    trials: list[Trial]
    deciders: Sequence[DecidingMetric] = ()
    same_work: bool = True  # if not, the traffic set the work, and no change in time is explained

    @cached_property
    def pairs(self) -> list[tuple[Trial, Trial]]:
        """The baseline's trial and the arm's, for each repeat in which both were valid."""
        before = {trial.repeat: trial for trial in self.baseline if trial.valid}
        return [(before[t.repeat], t) for t in self.trials if t.valid and t.repeat in before]

    @property
    def metrics(self) -> Iterable[str]:
        return self.trials[0].metrics

    def change(self, metric: str) -> tuple[float, float, Estimate] | None:
        """The baseline's value, the arm's and the change. None unless some pair has both.

        Servers share their bursts of traffic, so the pairs of one period are one sample.
        """
        periods: dict[int, list[tuple[float, float]]] = defaultdict(list)
        for old, new in self.pairs:
            before, after = old.metrics.get(metric), new.metrics.get(metric)
            if before is not None and after is not None:
                periods[old.repeat if old.period is None else old.period].append((before, after))
        if not periods:
            return None
        return self.change_in(list(map(_typical_pair, periods.values())), metric)

    def change_in(
        self, values: list[tuple[float, float]], metric: str
    ) -> tuple[float, float, Estimate]:
        """As `change`, for other values that repeat exactly wherever `metric` does."""
        exact = is_exact([trial for pair in self.pairs for trial in pair], metric)
        return paired_change([old for old, _ in values], [new for _, new in values], exact=exact)

    @cached_property
    def misleading(self) -> str | None:
        """The metric, if any, that changed only because the arms did unequal work. The sign is that
        throughput and duration moved the same way. Cancelled background streams write more in a
        slower trial, which inflates throughput; replies that end by themselves distort the
        duration."""
        speed, duration = self.change("output_tokens_per_s"), self.change("duration_s")
        if not (speed and duration) or speed[2].value * duration[2].value <= 0:
            return None
        if min(abs(speed[2].value), abs(duration[2].value)) <= NEGLIGIBLE:
            return None
        cut_off = any(trial.metrics.get("cancelled") for trial in self.trials)
        return "output_tokens_per_s" if cut_off else "duration_s"

    def comparisons(self) -> list[Comparison]:
        return [
            comparison(self.cell, self.arm, metric, change, self._outcome(metric, change[2]))
            for metric in self.metrics
            if (change := self.change(metric))
        ]

    def evidence(self) -> list[Evidence]:
        return [
            Evidence(self.cell, decider, *change)
            for decider in self.deciders
            if decider.metric != self.misleading and (change := self.change(decider.metric))
        ]

    def _outcome(self, metric: str, change: Estimate) -> Outcome:
        unasked = METRICS[metric].on_request and all(d.metric != metric for d in self.deciders)
        return outcome(metric, change, judged=not unasked and metric != self.misleading)


def _typical_pair(pairs: list[tuple[float, float]]) -> tuple[float, float]:
    before, after = zip(*pairs, strict=True)
    positive = min(*before, *after) > 0
    return typical(before, geometric=positive), typical(after, geometric=positive)


def comparison(
    cell: str, arm: str, metric: str, change: tuple[float, float, Estimate], found: Outcome
) -> Comparison:
    baseline, value, estimate = change
    low, high = estimate.interval or (math.nan, math.nan)
    return Comparison(
        cell=cell,
        arm=arm,
        metric=metric,
        baseline=baseline,
        value=value,
        change=_finite(estimate.value),
        low=_finite(low),
        high=_finite(high),
        outcome=found,
        pairs=estimate.samples,
    )


def is_exact(trials: list[Trial], metric: str) -> bool:
    return not METRICS[metric].is_wall_clock and all(trial.deterministic for trial in trials)


def outcome(metric: str, change: Estimate, *, judged: bool = True) -> Outcome:
    if change.interval is None:
        return "inconclusive"
    low, high = change.interval
    reach, better = max(-low, high), METRICS[metric].better
    if judged and better and reach > NEGLIGIBLE and (low > 0 or high < 0):
        return "better" if (low > 0) == (better == "higher") else "worse"
    return "same" if reach <= EQUIVALENT else "inconclusive"


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
