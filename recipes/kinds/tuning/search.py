"""The search of `tune` and `capacity`: one change at a time, and then two, on a grid."""

from collections.abc import Sequence
from dataclasses import replace

from engine_bridge.protocol.events import policy_changes
from engine_bridge.protocol.policy import Policy
from recipes.kinds.tuning.goals import signed_value
from recipes.kinds.tuning.scoring import Score, Scorer
from recipes.kinds.tuning.space import PARTS, Change, Space

_MOST_PASSES = 2  # of coordinate descent over the parts of a policy
_ALIKE = 0.03


class Search:
    def __init__(self, space: Space, current: Policy, scorer: Scorer) -> None:
        self.tried = {current}
        self.scores: dict[Policy, Score] = {}  # of those that were not ruled out at once
        self.stock: Score | None = None  # the best that needs no plug-in, if that was searched
        self._space = space
        self._current = current
        self._scorer = scorer
        self._moves: list[Change] = []

    def run(self, *, stock_first: bool = False) -> None:
        """With `stock_first`, the plug-in's keys are tried only from the best of vLLM's flags."""
        best, space = self.score(self._current), self._space
        if stock_first:
            self._space = replace(space, stock_only=True)
            best = self.stock = self._improve(best)
            self._space = space
        self._improve(best)

    def _improve(self, best: Score) -> Score:
        best = self._descend(best)
        if (paired := self._best_of(best, self._space.pairs(best.policy))) is not best:
            best = self._descend(paired)
        simpler = self._best_of(best, self._space.simpler(best.policy, self._current))
        while simpler is not best:
            best = simpler
            simpler = self._best_of(best, self._space.simpler(best.policy, self._current))
        return best

    def _descend(self, best: Score) -> Score:
        """Coordinate descent: optimize each part of the policy in turn, until none improves."""
        settled = 0
        for part in PARTS * _MOST_PASSES:
            singles = self._space.singles(best.policy, part)
            if self._space.brief:  # a policy that lost once seldom wins a step further on
                singles = [p for p in singles if self._is_new_move(best, p)]
            moved = self._best_of(best, singles)
            best, settled = moved, settled + 1 if moved is best else 1
            if settled == len(PARTS):
                break
        return best

    def _is_new_move(self, best: Score, policy: Policy) -> bool:
        move = policy_changes(dict(best.policy), dict(policy))
        taken = best.metrics.get("peak_running") or 0
        slots_to_spare = 0 < taken < min(best.policy.max_num_seqs, policy.max_num_seqs)
        if move in self._moves or (list(move) == ["max_num_seqs"] and slots_to_spare):
            return False
        self._moves.append(move)
        return True

    def _best_of(self, best: Score, policies: Sequence[Policy]) -> Score:
        left = [policy for policy in policies if not _idle_slots(best, policy)]
        self.tried.update(left)
        while left := self._scorer.contenders(left, best):
            best = max(best, self.score(left.pop(0)), key=lambda score: score.rank)
        return best

    def score(self, policy: Policy) -> Score:
        if policy not in self.scores:
            self.scores[policy] = self._scorer.score(policy)
        return self.scores[policy]

    def winners(self, count: int) -> list[Score]:
        """The `count` best scores that beat the current policy, no two alike. If possible, one of
        them has no regressions."""
        chosen: list[Score] = []
        for score in sorted(self.scores.values(), key=lambda score: score.rank, reverse=True):
            if self._beats_current(score) and not any(_alike(score, other) for other in chosen):
                chosen.append(score)
        if count > 1 and all(score.prices for score in chosen[:count]):
            free = [score for score in chosen[count:] if not score.prices][:1]
            chosen[count - 1 : count - 1] = free
        return chosen[:count]

    def passed_over(self) -> Score | None:
        """The policy that would have won but for an unacceptable price."""
        best = max(self.scores.values(), key=lambda s: (*s.rank[:2], s.competes, s.net))
        return best if best.unacceptable and best not in self.winners(1) else None

    def _beats_current(self, score: Score) -> bool:
        current = self.score(self._current)
        if not score.sound or (score.sound, score.meets_limits) < current.rank[:2]:
            return False
        if (score.sound, score.meets_limits) > current.rank[:2]:
            return True
        return score.competes and not score.unacceptable and score.net > current.net


def _alike(one: Score, other: Score) -> bool:
    pairs = [(value or 0, other.metrics[name] or 0) for name, value in one.metrics.items()]
    return all(abs(ours - theirs) <= _ALIKE * abs(theirs) for ours, theirs in pairs)


def _idle_slots(score: Score, other: Policy) -> bool:
    """Whether `other` adds batch slots, where some stay free already."""
    slots, taken = score.policy.max_num_seqs, score.metrics.get("peak_running")
    return taken is not None and taken < slots < other.max_num_seqs


def front(scores: Sequence[Score], metrics: tuple[str, str]) -> list[Score]:
    """The Pareto front: the scores that no other matches on both metrics and beats on one."""
    across, up = metrics
    found: list[Score] = []
    for score in sorted(
        scores,
        key=lambda s: (-signed_value(across, s.metrics), -signed_value(up, s.metrics)),
    ):
        if not found or signed_value(up, score.metrics) > signed_value(up, found[-1].metrics):
            found.append(score)
    return found
