"""The changes in the deciding metrics, with intervals corrected for multiple comparisons."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from engine_bridge.support.display import number, percent
from engine_bridge.telemetry.metrics import METRICS
from recipes.judge.deciders import DecidingMetric
from recipes.judge.intervals import MOST_REPEATS, USUAL_TAIL, Estimate
from recipes.results.runs import Action, Outcome

# A rerun that is sized for the noise seen so far would fall short half of the time.
_NOISE_ALLOWANCE = 1.3
_SMALL_SHARE = 0.25  # an unsure change under this part of a sure one does not outweigh it


@dataclass(frozen=True)
class Evidence:
    """One deciding metric on one cell."""

    cell: str
    decider: DecidingMetric
    baseline: float
    value: float
    change: Estimate
    within_limit: bool = False  # the arm passed a limit that the user set on this metric

    @property
    def metric(self) -> str:
        return self.decider.metric

    @property
    def gain(self) -> float:
        """The change as a fraction that is above zero where it is good."""
        return self.change.value * self._sign

    @cached_property
    def gains(self) -> tuple[float, float]:
        """The least and the most that the gain may be."""
        low, high = (end * self._sign for end in self.change.interval or (-math.inf, math.inf))
        return min(low, high), max(low, high)

    @property
    def outcome(self) -> Outcome:
        (least, most), gain_counts = self.gains, self.decider.counts_from
        loss_counts = max(gain_counts, self.decider.margin)
        if least > 0 and self.gain >= gain_counts:
            return "better"
        if most < 0 and self.gain <= -loss_counts:
            return "worse"
        return "same" if -loss_counts <= least and most <= gain_counts else "inconclusive"

    def could_outweigh(self, sure_gain: float) -> bool:
        """Whether this inconclusive change could cancel out `sure_gain`. If that is positive, this
        must be a possible loss of like size; if it is zero or negative, a possible gain. A loss
        that stays within the user's limit cancels nothing."""
        if self.outcome != "inconclusive" or (self.within_limit and sure_gain > 0):
            return False
        likely, most = (-self.gain, -self.gains[0]) if sure_gain > 0 else (self.gain, self.gains[1])
        size, tolerated = min(abs(sure_gain), 1), self.decider.tolerated
        if likely > max(tolerated, _SMALL_SHARE * size):
            return True
        return not self.decider.extreme and most > max(tolerated, size)

    def moved(self, largest_of_several: bool = False) -> str:
        """Such as `fell 88.0%`."""
        change = self.change.value
        if math.isinf(change):
            return "rose"
        size = f"{number(1 + change)}-fold" if change >= 9 else percent(abs(change))
        size = f"up to {size}" if largest_of_several else size
        return f"{'rose' if change > 0 else 'fell'} {size}"

    @property
    def _sign(self) -> int:
        return 1 if METRICS[self.metric].better == "higher" else -1


@dataclass(frozen=True)
class ArmEvidence:
    """All of one arm's evidence. Each list has its largest change first."""

    evidence: Sequence[Evidence]
    family: int  # the number of intervals in the whole run, which share the chance of a false call

    @classmethod
    def corrected(cls, evidence: Sequence[Evidence], family: int, tail: float) -> "ArmEvidence":
        """Widen the intervals by Bonferroni's correction, which holds for correlated metrics
        too."""
        shared = [replace(e, change=replace(e.change, tail=tail / family)) for e in evidence]
        return cls(shared, family)

    def having(self, outcome: Outcome) -> list[Evidence]:
        found = (each for each in self.evidence if each.outcome == outcome)
        return sorted(found, key=lambda each: -round(abs(each.gain), 3))

    def allowed_losses(self) -> list[Evidence]:
        """The metrics that are significantly worse, but by less than a criterion's margin."""
        return [
            each
            for each in sorted(self.evidence, key=lambda each: each.gain)
            if each.gains[1] < 0 and each.decider.counts_from <= -each.gain < each.decider.margin
        ]

    @cached_property
    def doubts(self) -> list[Evidence]:
        """The inconclusive metrics that could still overturn the significant ones."""
        sure = next((each.gain for each in self.having("better") + self.having("worse")), 0.0)
        return [each for each in self.having("inconclusive") if each.could_outweigh(sure)]

    @property
    def action(self) -> Action:
        gains, losses = self.having("better"), self.having("worse")
        if gains and losses:
            return "trade_off"
        if self.doubts or not self.has_intervals:
            return "rerun"
        return "apply" if gains else "keep"

    @property
    def samples(self) -> int:
        return max((each.change.samples for each in self.evidence), default=1) or 1

    @property
    def has_intervals(self) -> bool:
        return any(each.change.deviation is not None for each in self.evidence)

    def repeats_needed(self) -> int:
        """The repeats that a new run needs for an answer, given similar changes and noise."""
        count = self.samples + 1
        while count < MOST_REPEATS and self._grown_to(count).action == "rerun":
            count = math.ceil(count * 1.1)
        return min(count, MOST_REPEATS)

    def _grown_to(self, repeats: int) -> "ArmEvidence":
        def grown(change: Estimate) -> Estimate:
            samples = max(2, change.samples * repeats // self.samples)
            deviation = _NOISE_ALLOWANCE * (change.deviation or 0)
            return replace(change, samples=samples, deviation=deviation)

        evidence = [replace(each, change=grown(each.change)) for each in self.evidence]
        return ArmEvidence.corrected(evidence, self.family, USUAL_TAIL)
