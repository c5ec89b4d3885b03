"""One stretch of live traffic against another, with blocks of time as the unit.

Neighbouring requests share a queue and steps, so they are not independent samples; long blocks
nearly are. A figure is that of its whole side, and its error comes from how far the blocks' own
figures lie from it.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

from msgspec.structs import replace

from engine_bridge.support.arithmetic import ratio
from engine_bridge.support.display import number, percent
from engine_bridge.telemetry.steps import Metrics
from recipes.analysis.advice import Question, advise
from recipes.analysis.comparisons import comparison, outcome
from recipes.analysis.deciders import OF_TRAFFIC
from recipes.analysis.evidence import Evidence, Weighing
from recipes.analysis.intervals import FEWEST_REPEATS, USUAL_TAIL, Estimate
from recipes.analysis.periods import Period, cut
from recipes.results.metrics import LATENCIES, PERCENTILES
from recipes.results.runs import Advice, Comparison

LOADS = {
    "requests_per_s": "requests a second",
    "mean_prompt_tokens": "mean prompt tokens",
    "mean_output_tokens": "mean output tokens",
}
_MOST_BLOCKS = 10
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

    def error(self, metric: str) -> tuple[float, int]:
        """The variance of the metric's logarithm, and the number of blocks that it rests on."""
        centre = self.metrics[metric] or 1
        squares = [math.log(v / centre) ** 2 for block in self.blocks if (v := block[metric])]
        count = len(squares)
        return math.fsum(squares) / max(count * (count - 1), 1), count


def _figures(period: Period) -> Metrics:
    return period.percentiles(*LATENCIES) | period.load


def latency_comparisons(before: Side, after: Side, cell: str, arm: str) -> Iterator[Comparison]:
    for metric in (f"{latency}_{level}_ms" for latency in LATENCIES for level in PERCENTILES):
        if not (change := _change(before, after, metric)):
            continue
        if metric.endswith("_max_ms"):  # it grows with the time watched, so it has no interval
            change = Estimate(change.mean, None, change.samples, change.report)
        values = before.metrics[metric] or 0, after.metrics[metric] or 0
        found = comparison(cell, arm, metric, (*values, change), outcome(metric, change))
        yield replace(found, pairs=min(side.error(metric)[1] for side in (before, after)))


def traffic_advice(before: Side, after: Side, cell: str, arm: str, question: Question) -> Advice:
    evidence = [
        Evidence(cell, decider, before.metrics[metric] or 0, after.metrics[metric] or 0, change)
        for decider in OF_TRAFFIC
        for metric in [decider.metric]
        if (change := _change(before, after, metric))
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
        if change := _change(before, after, metric):
            low, high = change.interval or (0, 0)
            ratio = _CLEAR_LOAD_RATIO if low > 0 or high < 0 else _GROSS_LOAD_RATIO
            if abs(change.mean) > math.log(ratio):
                by = percent(change.value, signed=True)
                found.append(f"{label} {number(old)} → {number(new)} ({by})")
        elif metric == "requests_per_s" and (old or new):
            found.append(f"{label} {number(old)} → {number(new)}")
    return f"the load differed: {', '.join(found)}" if found else None


def _change(before: Side, after: Side, metric: str) -> Estimate | None:
    """Welch's interval, on the logarithm of the ratio."""
    old, new = before.metrics[metric], after.metrics[metric]
    if not (old and new):
        return None
    errors = [side.error(metric) for side in (before, after)]
    if (fewest := min(count for _, count in errors)) < FEWEST_REPEATS:
        return Estimate(math.log(new / old), None, fewest, math.expm1)
    variance = sum(each for each, _ in errors)
    spread = sum(each**2 / (count - 1) for each, count in errors)
    samples = 1 + (int(variance**2 / spread) if spread else fewest)
    return Estimate(math.log(new / old), math.sqrt(variance * samples), samples, math.expm1)
