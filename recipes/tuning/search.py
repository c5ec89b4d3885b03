"""The search: along one part of the policy at a time, on a grid, in the simulator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from engine_bridge.protocol.policy import Policy
from engine_bridge.telemetry.steps import Metrics
from recipes.results.tuning import Goal
from recipes.tuning.goals import may_compete, merit, worst_strain
from recipes.tuning.space import Space, change_between

TIE = 0.01  # objectives this close are equal
_PASSES = 2
_COST_OF_A_KEY = 0.03  # among equals, each changed key must buy this much more room to the limits


@dataclass(frozen=True)
class Prediction:
    metrics: Metrics
    sound: bool  # every trial was valid, and no request was lost


@dataclass(frozen=True)
class Score:
    """How a policy stands against the goal. More `merit` is better; `strain` is 1 at a limit."""

    policy: Policy
    metrics: Metrics
    sound: bool
    meets_limits: bool
    meets_when_slow: bool
    merit: float
    strain: float

    @property
    def tier(self) -> tuple[bool, bool, bool]:
        return self.sound, self.meets_limits, self.meets_when_slow


class Search:
    """`predict` gives a policy's figures as calibrated, and then perhaps on a slower machine."""

    def __init__(
        self,
        goal: Goal,
        space: Space,
        current: Policy,
        predict: Callable[[Policy], list[Prediction]],
    ) -> None:
        self.scores: dict[Policy, Score] = {}
        self._goal = goal
        self._space = space
        self._current = current
        self._predict = predict

    def run(self) -> None:
        """Coordinate descent, twice: `chunk` first, then pacing first, since both cure stalls."""
        for order in ((0, 1, 2, 3, 4), (2, 3, 0, 1, 4)):
            best = self.score(self._current)
            for axis in order * _PASSES:
                others = self._space.neighbours(best.policy)[axis]
                tried = [self.score(other) for other in others if not _same_seats(best, other)]
                best = self._best([best, *tried])

    def score(self, policy: Policy) -> Score:
        if policy not in self.scores:
            goal, cases = self._goal, self._predict(policy)
            strains = [worst_strain(goal, case.metrics) for case in cases]
            meets = [case.sound and at <= 1 for case, at in zip(cases, strains, strict=True)]
            merits = [merit(goal.objective, case.metrics) for case in cases]
            current = cases[0] if policy == self._current else self.score(self._current)
            counts = meets[0] or may_compete(goal, cases[0].metrics, current.metrics)
            self.scores[policy] = Score(
                policy=policy,
                metrics=cases[0].metrics,
                sound=cases[0].sound,
                meets_limits=meets[0],
                meets_when_slow=all(meets),
                merit=sum(merits) / len(merits) if counts else -strains[0],
                strain=max(strains),
            )
        return self.scores[policy]

    def ranked(self, count: int) -> list[Score]:
        """The best policies other than the current one, no two of which behave alike."""
        left = [
            s
            for s in self.scores.values()
            if s.sound and not self._alike(s, self.score(self._current))
        ]
        chosen: list[Score] = []
        while left and len(chosen) < count:
            chosen.append(best := self._best(left))
            left = [score for score in left if not self._alike(score, best)]
        return chosen

    def beats_current(self, score: Score) -> bool:
        current = self.score(self._current)
        if score.tier[:2] != current.tier[:2]:
            return score.tier[:2] > current.tier[:2]
        if not score.meets_limits and not may_compete(self._goal, score.metrics, current.metrics):
            return False
        ours, theirs = (merit(self._goal.objective, s.metrics) for s in (score, current))
        return ours - theirs > TIE * abs(theirs)

    def _best(self, scores: Sequence[Score]) -> Score:
        top = max(scores, key=lambda score: (score.tier, score.merit))
        least = top.merit - TIE * abs(top.merit)
        equals = [score for score in scores if score.tier == top.tier and score.merit >= least]

        def burden(score: Score) -> float:
            keys = len(change_between(self._current, score.policy))
            return (score.strain or 1.0) * (1 + _COST_OF_A_KEY * keys)

        return min(equals, key=burden)

    @staticmethod
    def _alike(one: Score, other: Score) -> bool:
        pairs = [(value or 0, other.metrics[name] or 0) for name, value in one.metrics.items()]
        return all(abs(ours - theirs) <= 3 * TIE * abs(theirs) for ours, theirs in pairs)


def _same_seats(score: Score, other: Policy) -> bool:
    """Whether `other` differs only in seats that no request would take."""
    seats, taken = score.policy.max_num_seqs, score.metrics.get("peak_running")
    return (
        taken is not None and other.max_num_seqs != seats and taken < min(seats, other.max_num_seqs)
    )


def front(scores: Sequence[Score], metrics: tuple[str, str]) -> list[Score]:
    """The Pareto front: the scores that no other matches on both metrics and beats on one."""
    across, up = metrics
    found: list[Score] = []
    for score in sorted(scores, key=lambda s: (-merit(across, s.metrics), -merit(up, s.metrics))):
        if not found or merit(up, score.metrics) > merit(up, found[-1].metrics):
            found.append(score)
    return found


def front_metrics(goal: Goal) -> tuple[str, str]:
    """The front's two axes: the goal's first two limits, or its one limit and its objective."""
    limited = [limit.metric for limit in goal.limits]
    spare = ("itl_p99_ms", "output_tokens_per_s")
    across, up, *_ = dict.fromkeys([*limited, goal.objective, *spare])
    return across, up
