"""The highest rate that a policy sustains. Rates lie on a grid, so that trials can be reused."""

import math
from collections.abc import Sequence

from engine_bridge.protocol.policy import Policy
from engine_bridge.support.arithmetic import ceil_div
from recipes.kinds.tuning.boundary import Boundary
from recipes.kinds.tuning.goals import load_limits, worst_usage
from recipes.kinds.tuning.prediction import Prediction, Predictor, TrialSpec
from recipes.load.schema import Cell
from recipes.results.tuning import Goal

LEVEL_STEP = math.log(1.01)  # each level is 1% above the last
# How far below its ceiling a policy is tried, two at a time. The last is a thousandth of it.
_DROPS = ((0, 25), (55, 100), (170, 280), (450, 700))
DEEPEST_DROP = _DROPS[-1][-1]
_ALL_AT_ONCE = 1e6


def rate_at(level: int) -> float:
    return float(f"{math.exp(level * LEVEL_STEP):.3g}")


class Rates:
    """Finds the highest rate of one cell at which the engine keeps up and meets the limits.

    Rates are integer levels on a logarithmic grid. Each round of the search tries two levels,
    however many cores there are, so that every machine gives the same answer.
    """

    def __init__(
        self,
        predictor: Predictor,
        cell: Cell,
        goal: Goal,
        slowdown: float = 0.0,
        whole_qps: float | None = None,
        resolution: int = 1,
    ) -> None:
        """For a stretch of a trace that comes at `whole_qps`, rates are the whole trace's. A search
        ends when the edge is known within `resolution` levels."""
        self.at_rate = predictor.at_rate(cell, whole_qps)
        self.hints: dict[Policy, int] = {}  # levels near which an edge is expected
        self.ceiling_factor = 1.0  # makes up for a trial so short that its last requests run alone
        self._resolution = resolution
        load, own_qps = predictor.loads.of(cell, predictor.seed), predictor.offered_qps(cell)
        self._rate_per_request = len(load.conversations) / load.requests
        if whole_qps and own_qps:
            self._rate_per_request *= whole_qps / own_qps
        self._predictor = predictor
        self._goal = goal
        self._by_load = load_limits(goal)
        self._slowdown = slowdown
        self._tried: dict[tuple[Policy, int], Prediction] = {}
        self._at_once: dict[Policy, Prediction] = {}
        self._edges: dict[Policy, int | None] = {}

    def at_once(self, policy: Policy) -> Prediction:
        """The prediction under saturating load: requests are sent as fast as the engine takes
        them."""
        if policy not in self._at_once:
            self._saturate([policy])
        return self._at_once[policy]

    def _saturate(self, policies: Sequence[Policy]) -> None:
        """Find `at_once` for these policies side by side."""
        jobs, cell = [], self.at_rate(_ALL_AT_ONCE)
        for policy in policies:
            waiting = 2 * policy.max_num_seqs * self._predictor.options.replicas
            saturating = cell.model_copy(update={"concurrency": waiting, "timeout_s": None})
            jobs.append(TrialSpec(saturating, policy, None, self._slowdown))
        self._at_once.update(zip(policies, self._predictor.predict(jobs), strict=True))

    def ceiling(self, policy: Policy) -> int:
        """The level of the saturated throughput. Above it, a short trial could hide a growing
        queue."""
        served = self.at_once(policy).metrics["requests_per_s"] or 1 / _ALL_AT_ONCE
        return math.floor(
            math.log(served * self.ceiling_factor * self._rate_per_request) / LEVEL_STEP
        )

    def passed(self, tries: Sequence[tuple[Policy, int]]) -> list[Prediction | None]:
        """For each policy and level, the prediction if it meets the limits that load can break."""
        new = [each for each in dict.fromkeys(tries) if each not in self._tried]
        jobs = [
            TrialSpec(self.at_rate(rate_at(level)), policy, self._by_load.limits, self._slowdown)
            for policy, level in new
        ]
        self._tried.update(zip(new, self._predictor.predict(jobs), strict=True))
        return [found if self.holds(found := self._tried[each]) else None for each in tries]

    def holds(self, found: Prediction) -> bool:
        return found.sound and not found.saturated and self.usage(found) <= 1

    def usage(self, found: Prediction) -> float:
        return worst_usage(self._by_load, found.metrics)

    def edge(self, policy: Policy) -> tuple[int, Prediction] | None:
        """The sustained level whose next level up is not sustained, with its prediction."""
        self.find_edges([policy])
        if (level := self._edges[policy]) is None:
            return None
        found = self._tried[policy, level]
        return (level, found) if worst_usage(self._goal, found.metrics) <= 1 else None

    def highest(self, policy: Policy) -> float | None:
        """The rate to report: slightly below the edge, where passes and failures are mixed."""
        if not self._goal.limits:
            return rate_at(self.ceiling(policy)) if self.at_once(policy).sound else None
        if not (edge := self.edge(policy)):
            return None
        if self._resolution > 1:  # so coarse an edge lies below that zone already
            return rate_at(edge[0])
        for level in range(edge[0] - 1, edge[0] - 4, -1):
            [found] = self.passed([(policy, level)])
            if found and worst_usage(self._goal, found.metrics) <= 1:
                return rate_at(level)
        return rate_at(edge[0])

    def find_edges(self, policies: Sequence[Policy]) -> None:
        new = [policy for policy in dict.fromkeys(policies) if policy not in self._edges]
        self._saturate([policy for policy in new if policy not in self._at_once])
        if self._resolution == 1:
            self._edges.update({policy: self._climb(policy) for policy in new})
            return
        searches = {p: self._coarse_search(p) for p in new if self.at_once(p).sound}
        while tries := [(p, rung) for p, each in searches.items() if (rung := each.next_try)]:
            levels = [(p, self.ceiling(p) - (rung - 1) * self._resolution) for p, rung in tries]
            for (policy, rung), found in zip(tries, self.passed(levels), strict=True):
                searches[policy].record(rung, found is not None)
                searches[policy].room = self._room(found) // self._resolution if found else 0
        for policy in new:
            bracket = self._bracket(policy, self.ceiling(policy))
            self._edges[policy] = bracket[0] if bracket else None

    def _coarse_search(self, policy: Policy) -> Boundary:
        """A search for the highest rung that is sustained. Rung 1 is the ceiling."""
        ceiling = self.ceiling(policy)
        bracket = self._bracket(policy, ceiling)
        near = bracket[0] if bracket else self.hints.get(policy, ceiling)
        rung = 1 + ceil_div(max(0, ceiling - near), self._resolution)
        search = Boundary(guess=rung, most=max(rung, DEEPEST_DROP // self._resolution))
        if bracket:
            search.record(rung, passes=True)
            search.room = self._room(self._tried[policy, near]) // self._resolution
        return search

    def _room(self, found: Prediction) -> int:
        """About how many levels higher a sustained trial could go, by its distance from a limit."""
        return max(1, round(-math.log(max(self.usage(found), 1e-3)) / LEVEL_STEP / 2))

    def _climb(self, policy: Policy) -> int | None:
        if not self.at_once(policy).sound:
            return None
        ceiling = self.ceiling(policy)
        for drops in _DROPS:
            if self._bracket(policy, ceiling):
                break
            self.passed([(policy, ceiling - drop) for drop in drops])
        if not (bracket := self._bracket(policy, ceiling)):
            return None
        stride = self._room(self._tried[policy, bracket[0]])
        while bracket and (width := bracket[1] - (low := bracket[0])) > 1:
            step = min(stride, ceil_div(width, 3))
            self.passed([(policy, low + n * step) for n in (1, 2) if n * step < width])
            bracket, stride = self._bracket(policy, ceiling), 3 * stride
        return low

    def _bracket(self, policy: Policy, ceiling: int) -> tuple[int, int] | None:
        """The highest level known to be sustained, and the lowest above it known not to be."""
        known = {
            level: self.holds(found)
            for (tried, level), found in self._tried.items()
            if level <= ceiling and tried == policy
        }
        if not any(known.values()):
            return None
        low = max(level for level, held in known.items() if held)
        return low, min((level for level in known if level > low), default=ceiling + 1)
