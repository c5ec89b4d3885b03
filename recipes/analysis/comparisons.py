"""One arm against its baseline on one cell."""

import math
from dataclasses import dataclass
from functools import cached_property

from recipes.analysis.intervals import Estimate, paired_change
from recipes.results.metrics import METRICS, WALL_CLOCK_METRICS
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

    @cached_property
    def pairs(self) -> list[tuple[Trial, Trial]]:
        """The baseline's trial and the arm's, for each repeat in which both were valid."""
        before = {trial.repeat: trial for trial in self.baseline if trial.valid}
        return [(before[t.repeat], t) for t in self.trials if t.valid and t.repeat in before]

    def change(self, metric: str) -> tuple[float, float, Estimate] | None:
        """The baseline's value, the arm's and the change. None unless some pair has both."""
        values = [(old.metrics.get(metric), new.metrics.get(metric)) for old, new in self.pairs]
        both = [(old, new) for old, new in values if old is not None and new is not None]
        if not both:
            return None
        return self.change_in(both, metric)

    def change_in(
        self, values: list[tuple[float, float]], metric: str
    ) -> tuple[float, float, Estimate]:
        """As `change`, for other values that repeat exactly wherever `metric` does."""
        exact = is_exact([trial for pair in self.pairs for trial in pair], metric)
        return paired_change([old for old, _ in values], [new for _, new in values], exact=exact)

    def comparisons(self) -> list[Comparison]:
        found = []
        for metric in METRICS:
            if change := self.change(metric):
                baseline, value, estimate = change
                low, high = estimate.interval or (math.nan, math.nan)
                found.append(
                    Comparison(
                        cell=self.cell,
                        arm=self.arm,
                        metric=metric,
                        baseline=baseline,
                        value=value,
                        change=_finite(estimate.value),
                        low=_finite(low),
                        high=_finite(high),
                        outcome=outcome(metric, estimate),
                        pairs=estimate.samples,
                    )
                )
        return found


def is_exact(trials: list[Trial], metric: str) -> bool:
    return metric not in WALL_CLOCK_METRICS and all(trial.deterministic for trial in trials)


def outcome(metric: str, change: Estimate) -> Outcome:
    if change.interval is None:
        return "inconclusive"
    low, high = change.interval
    reach, better = max(-low, high), METRICS[metric].better
    if better and reach > NEGLIGIBLE and (low > 0 or high < 0):
        return "better" if (low > 0) == (better == "higher") else "worse"
    return "same" if reach <= EQUIVALENT else "inconclusive"


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
