"""Scores a policy against a goal: at the given load, or at the highest rate that it sustains."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Protocol

from engine_bridge.protocol.policy import Policy
from engine_bridge.telemetry.window import Metrics
from recipes.kinds.tuning.goals import (
    RATE,
    load_limits,
    may_compete,
    searched_metrics,
    signed_value,
    summed_up,
    worst_usage,
)
from recipes.kinds.tuning.prediction import Prediction, Predictor
from recipes.kinds.tuning.prices import STALL, is_unacceptable, prices
from recipes.kinds.tuning.rates import DEEPEST_DROP, LEVEL_STEP, Rates, rate_at
from recipes.kinds.tuning.space import change_between
from recipes.load.schema import Cell
from recipes.results.tuning import Goal, Price

# A change must gain this much of the objective for each key, and as much again if it has a price.
KEY_GAIN = 0.02
_DOUBLING_GAIN = 0.002  # and this for each doubling or halving of `chunk` or the batch slots
_ROOM_GAIN = 0.01  # what it is worth to be far from every limit
_FAR_DROP = 170  # levels below the ceiling: the first rate tried when the best is far lower


@dataclass(frozen=True)
class Score:
    policy: Policy
    metrics: Metrics
    sound: bool
    meets_limits: bool
    meets_when_slow: bool
    competes: bool  # if not, `objective` says only how near it comes to the limits
    objective: float  # a logarithm, so that a difference is a fraction gained
    usage: float
    change_cost: float  # the gain that its change must buy
    prices: list[Price]
    unacceptable: bool

    @property
    def net(self) -> float:
        return self.objective - self.change_cost - KEY_GAIN * bool(self.prices)

    @property
    def rank(self) -> tuple[float, ...]:
        worth = self.net - _ROOM_GAIN * min(self.usage, 1)
        tier = (
            self.sound,
            self.meets_limits,
            not self.unacceptable,
            self.meets_when_slow,
            self.competes,
        )
        return *tier, worth


class Scorer(Protocol):
    def contenders(self, policies: Sequence[Policy], best: Score) -> list[Policy]:
        """The policies that may beat `best`, the likeliest first."""

    def score(self, policy: Policy) -> Score: ...


def change_cost(current: Policy, policy: Policy) -> float:
    sizes = (policy.chunk / current.chunk, policy.max_num_seqs / current.max_num_seqs)
    doublings = sum(abs(math.log2(ratio)) for ratio in sizes)
    return KEY_GAIN * len(change_between(current, policy)) + _DOUBLING_GAIN * doublings


def _logarithm(value: float) -> float:
    """The logarithm of a `signed_value`, which is negative where less is better."""
    return math.copysign(1, value) * math.log(max(abs(value), 1e-9))


class LoadScorer:
    """Simulates every policy on the cells as they are, and again on a slower engine."""

    def __init__(
        self,
        goal: Goal,
        cells: Sequence[Cell],
        current: Policy,
        predictor: Predictor,
        slowdown: float,
    ) -> None:
        self._goal = goal
        self._cells = cells
        self._current = current
        self._predictor = predictor
        self._slowdowns = dict.fromkeys((0.0, slowdown if goal.limits else 0.0))
        self._cases: dict[Policy, Sequence[list[Prediction]]] = {}

    def contenders(self, policies: Sequence[Policy], best: Score) -> list[Policy]:
        self._simulate(policies)
        return list(policies)

    def score(self, policy: Policy) -> Score:
        self._simulate([self._current, policy])
        goal, cases = self._goal, self._cases[policy]
        before = [each.metrics for each in self._cases[self._current][0]]
        after = [[each.metrics for each in case] for case in cases]
        current, *sums = (summed_up(goal, c, searched_metrics(goal)) for c in (before, *after))
        sound = [all(each.sound for each in case) for case in cases]
        usages = [worst_usage(goal, each) for each in sums]
        meets = [whole and usage <= 1 for whole, usage in zip(sound, usages, strict=True)]
        competes = meets[0] or may_compete(goal, sums[0], current)
        found = prices(goal, before, after[0])
        mean = fmean(signed_value(goal.objective, each) for each in sums)
        return Score(
            policy=policy,
            metrics=sums[0],
            sound=sound[0],
            meets_limits=meets[0],
            meets_when_slow=all(meets),
            competes=competes,
            objective=_logarithm(mean if competes else -usages[0]),
            usage=max(usages),
            change_cost=change_cost(self._current, policy),
            prices=found,
            unacceptable=any(is_unacceptable(goal, price) for price in found),
        )

    def _simulate(self, policies: Sequence[Policy]) -> None:
        new = [policy for policy in dict.fromkeys(policies) if policy not in self._cases]
        cases = [self._predictor.on_cells(self._cells, new, slow) for slow in self._slowdowns]
        self._cases.update(zip(new, zip(*cases, strict=True), strict=True))


class RateScorer:
    """Scores a policy by its own highest rate, which is the mean over the cells.

    Finding that takes about ten trials. So a policy first gets one, at the rate that it would need
    to win, and most fail that early.
    """

    def __init__(
        self, goal: Goal, rates: Sequence[Rates], current: Policy, room_gain: float = 0.0
    ) -> None:
        """`room_gain` is what it is worth to be far from the limits at the highest rate. On a short
        sample that room stands for the bursts that the rest of the traffic has."""
        self._room_gain = room_gain
        self._goal = goal
        self._rates = rates
        self._current = current

    def contenders(self, policies: Sequence[Policy], best: Score) -> list[Policy]:
        usages: dict[Policy, float] = {}
        for rates in self._rates:
            for policy, found in self._passing(rates, policies, best).items():
                if not (best.meets_limits and self._unacceptable(self._prices(rates, found))):
                    usages[policy] = min(rates.usage(found), usages.get(policy, 1))
        # Of equals, the one with most batch slots can climb furthest.
        return sorted(usages, key=lambda policy: (round(usages[policy], 3), -policy.max_num_seqs))

    def _passing(
        self, rates: Rates, policies: Sequence[Policy], best: Score
    ) -> dict[Policy, Prediction]:
        edge, ceiling = rates.edge(best.policy), rates.ceiling(best.policy)

        def needed(policy: Policy) -> int:
            if edge is None:
                return ceiling - DEEPEST_DROP
            more = change_cost(self._current, policy) - (best.objective - best.net)
            return edge[0] + math.floor(more / LEVEL_STEP) + 1

        rounds = [[(policy, needed(policy)) for policy in policies]]
        # A light load takes many steps and fails few policies, so a heavier one goes first.
        if edge is None or edge[0] < ceiling - 2 * _FAR_DROP:
            rounds.insert(0, [(policy, ceiling - _FAR_DROP) for policy in policies])
        for tries in rounds:
            pairs = zip(policies, rates.passed(tries), strict=True)
            if passing := {policy: found for policy, found in pairs if found}:
                return passing
        return {}

    def score(self, policy: Policy) -> Score:
        edges = [rates.edge(policy) for rates in self._rates]
        rate = fmean(rate_at(edge[0]) if edge else 0.0 for edge in edges)
        cells = [edge[1].metrics for edge in edges if edge]
        usage = max((worst_usage(load_limits(self._goal), each) for each in cells), default=1.0)
        found = [
            price
            for rates, edge in zip(self._rates, edges, strict=True)
            for price in (self._prices(rates, edge[1]) if edge else ())
        ]
        score = Score(
            policy=policy,
            metrics=summed_up(self._goal, cells, searched_metrics(self._goal)) | {RATE: rate},
            sound=True,
            meets_limits=all(edges),
            meets_when_slow=all(edges),
            competes=bool(cells),
            objective=_logarithm(rate) + self._room_gain * (1 - usage),
            usage=1.0,
            change_cost=change_cost(self._current, policy),
            prices=found,
            unacceptable=self._unacceptable(found),
        )
        return score if cells else replace(score, sound=False)

    def _prices(self, rates: Rates, found: Prediction) -> list[Price]:
        """The regression in the longest stall. Other tails are not compared, since the rates
        differ."""
        edge = rates.edge(self._current)
        before = edge[1] if edge else rates.at_once(self._current)
        return prices(self._goal, *([{STALL: e.metrics[STALL]}] for e in (before, found)))

    def _unacceptable(self, found: list[Price]) -> bool:
        return any(is_unacceptable(self._goal, price) for price in found)
