"""One stretch of live traffic against another, with blocks of time as the unit.

Neighbouring requests share a queue and steps, so they are not independent samples; long blocks
nearly are. A figure is that of its whole side, and its error comes from how far the blocks' own
figures lie from it. A maximum grows with the time watched, and so has no interval. But advice needs
one for ITL max, so that is taken over blocks of one length on both sides.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from engine_bridge.support.arithmetic import ratio
from engine_bridge.support.display import number, percent
from engine_bridge.telemetry.digests import CELL_S
from engine_bridge.telemetry.steps import Metrics
from recipes.analysis.advice import Question, advise
from recipes.analysis.comparisons import comparison, outcome
from recipes.analysis.deciders import OF_TRAFFIC
from recipes.analysis.evidence import Evidence, Weighing
from recipes.analysis.intervals import FEWEST_REPEATS, USUAL_TAIL, Estimate, typical
from recipes.analysis.periods import Period, cut
from recipes.results.metrics import LATENCIES, PERCENTILES
from recipes.results.runs import Advice, Comparison

LOADS = {
    "requests_per_s": "requests a second",
    "mean_prompt_tokens": "mean prompt tokens",
    "mean_output_tokens": "mean output tokens",
}
_MOST_BLOCKS = 10
_MOST_GAP_BLOCKS = 100  # on the longer side
_SHORTEST_BLOCK_S = 1.0
_CLEAR_LOAD_RATIO = 1.15  # a load differs by this much where its interval excludes no change,
_GROSS_LOAD_RATIO = 1.5  # and by this much whatever its interval


class Side:
    def __init__(self, periods: Sequence[Period], replicas: int = 1) -> None:
        self.whole = Period.joined(periods)
        self.metrics = _figures(self.whole)
        # Replicas stall side by side, so their sum is no share of the time.
        self.metrics["stalled_share"] = ratio(self.metrics["stalled_share"], replicas)
        self._periods = periods

    @cached_property
    def blocks(self) -> list[Metrics]:
        """Each is at least as long as the median request."""
        shortest_s = max(_SHORTEST_BLOCK_S, (self.metrics["e2e_p50_ms"] or 0) / 1000)
        count = min(max(int(self.whole.seconds / shortest_s), 1), _MOST_BLOCKS)
        return list(map(_figures, cut(self._periods, count)))

    def longest_gaps(self, block_s: float) -> list[float]:
        """That of each block of about this length."""
        parts = cut(self._periods, max(round(self.whole.seconds / block_s), 1))
        return [ms for part in parts if part.seconds > block_s / 2 and (ms := part.peak("gap_ms"))]


class _Figure(NamedTuple):
    value: float
    blocks: list[float]  # their own values

    @property
    def variance(self) -> float:
        """Of the value's logarithm."""
        count = len(self.blocks)
        squares = (math.log(each / self.value) ** 2 for each in self.blocks)
        return math.fsum(squares) / (count * (count - 1))


class _Change(NamedTuple):
    old: float
    new: float
    estimate: Estimate
    blocks: int  # of the side that has fewer


def _figures(period: Period) -> Metrics:
    return period.percentiles(*LATENCIES) | period.load


def gap_block_s(*sides: Side) -> float:
    """The length of the blocks whose longest token gaps are compared."""
    lengths = [side.whole.seconds for side in sides]
    return max(CELL_S, min(lengths) / _MOST_BLOCKS, max(lengths) / _MOST_GAP_BLOCKS)


def latency_comparisons(before: Side, after: Side, cell: str, arm: str) -> Iterator[Comparison]:
    for metric in (f"{latency}_{level}_ms" for latency in LATENCIES for level in PERCENTILES):
        if change := _change(before, after, metric):
            found = comparison(cell, arm, metric, change[:3], outcome(metric, change.estimate))
            yield replace(found, pairs=change.blocks)


def traffic_advice(before: Side, after: Side, cell: str, arm: str, question: Question) -> Advice:
    evidence = [
        Evidence(cell, decider, change.old, change.new, change.estimate)
        for decider in OF_TRAFFIC
        if (change := _change(before, after, decider.metric))
    ]
    weighing = Weighing.corrected(evidence, len(evidence), USUAL_TAIL)

    def longer(blocks: int) -> str:
        return f"on about {math.ceil(blocks / weighing.samples):,} times as much traffic"

    if load_warning(before, after):
        obstacle = "Rerun under like loads, or with ab --live: the load changed too"
        question = question._replace(obstacle=obstacle)
    return replace(advise(arm, question._replace(larger=longer), weighing), repeats_needed=None)


def load_warning(before: Side, after: Side) -> str | None:
    found = []
    for metric, label in LOADS.items():
        old, new = before.metrics[metric], after.metrics[metric]
        if moved := _change(before, after, metric):
            change = moved.estimate
            low, high = change.interval or (0, 0)
            ratio = _CLEAR_LOAD_RATIO if low > 0 or high < 0 else _GROSS_LOAD_RATIO
            if abs(change.mean) > math.log(ratio):
                by = percent(change.value, signed=True)
                found.append(f"{label} {number(old)} → {number(new)} ({by})")
        elif metric == "requests_per_s" and (old or new):
            found.append(f"{label} {number(old)} → {number(new)}")
    return f"the load differed: {', '.join(found)}" if found else None


def _change(before: Side, after: Side, metric: str) -> _Change | None:
    """Welch's interval, on the logarithm of the ratio."""
    if not (before.metrics[metric] and after.metrics[metric]):
        return None
    old, new = figures = _both_figures((before, after), metric)
    mean, fewest = math.log(new.value / old.value), min(len(each.blocks) for each in figures)
    deviation, samples = None, fewest
    if fewest >= FEWEST_REPEATS:
        variance = old.variance + new.variance
        spread = sum(each.variance**2 / (len(each.blocks) - 1) for each in figures)
        samples = 1 + (int(variance**2 / spread) if spread else fewest)
        deviation = math.sqrt(variance * samples)
    return _Change(old.value, new.value, Estimate(mean, deviation, samples, math.expm1), fewest)


def _both_figures(sides: Sequence[Side], metric: str) -> list[_Figure]:
    if metric == "itl_max_ms":
        gaps = [side.longest_gaps(gap_block_s(*sides)) for side in sides]
        if min(map(len, gaps)) >= FEWEST_REPEATS:
            return [_Figure(typical(each), each) for each in gaps]
    figures = []
    for side in sides:
        blocks = [] if metric.endswith("_max_ms") else side.blocks
        figures.append(_Figure(side.metrics[metric] or 0, [v for b in blocks if (v := b[metric])]))
    return figures
