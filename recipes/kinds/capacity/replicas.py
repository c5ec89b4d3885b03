"""The fewest replicas that serve the offered traffic, found by simulating them."""

import math
from bisect import bisect_left
from functools import partial

from engine_bridge.protocol.policy import Policy
from recipes.kinds.tuning.goals import load_limits, worst_usage
from recipes.kinds.tuning.prediction import STEADY_REQUESTS, TrialSpec
from recipes.kinds.tuning.rates import Rates, rate_at
from recipes.kinds.tuning.scoring import change_cost
from recipes.kinds.tuning.space import PARTS
from recipes.kinds.tuning.study import Study
from recipes.kinds.tuning.traffic import MOST_REQUESTS
from recipes.load.schema import Cell, RateCell
from recipes.results.capacity import ReplicaCheck

MOST_REPLICAS = 4096  # the most that an engine can have
_MANY_REPLICAS = 64  # if one replica sustains no rate, at most this many are tried


class ReplicaCounter:
    def __init__(self, study: Study, rates: Rates, offered_qps: float) -> None:
        self.fleets: dict[int, ReplicaCheck] = {}
        self._study = study
        self._rates = rates
        self._offered_qps = offered_qps
        self.cell: Cell = rates.at_rate(offered_qps)

    def fewest(self, policy: Policy, max_qps: float | None) -> int | None:
        """The fewest replicas that meet the limits. The search starts at `offered / max_qps`, and
        goes both ways: replicas share bursts, so fewer may do."""
        if max_qps is None:
            fits = self._fits(policy, _MANY_REPLICAS)
            return self._bisect(policy, 1, _MANY_REPLICAS) if fits else None
        guess = math.ceil(self._offered_qps / max_qps)
        if guess > MOST_REPLICAS:
            self._study.notes.append(
                f"the rate alone would need {guess:,} replicas, and at most {MOST_REPLICAS:,} "
                "can be simulated"
            )
            return None
        if isinstance(self.cell, RateCell):
            count = max(self.cell.count, min(STEADY_REQUESTS * guess, MOST_REQUESTS))
            self.cell = self.cell.model_copy(update={"count": count})
        too_few, enough, stride = guess - 1, guess, 1
        while not self._fits(policy, enough):
            if enough >= min(self._requests(), MOST_REPLICAS):  # more would stand idle
                return None
            too_few, enough, stride = enough, min(enough + stride, MOST_REPLICAS), 2 * stride
        if enough == guess > 2:
            if self._requests() >= STEADY_REQUESTS * (guess - 1):
                too_few = 1
            else:
                self._study.notes.append(
                    f"{self._requests():,} requests are too few to show whether fewer than "
                    f"{guess:,} replicas would do, as each would get only some of them"
                )
        elif enough == guess == 2:
            self._fits(policy, 1)  # for the report
        return self._bisect(policy, too_few, enough)

    def policy_for_many(self) -> Policy:
        """For traffic whose bursts are too much for one replica at any rate: the simplest change
        under which many replicas meet the limits, or else the current policy."""
        study = self._study
        policies = [p for part in PARTS for p in study.space.singles(study.current, part)]
        policies = sorted([study.current, *policies], key=lambda p: change_cost(study.current, p))
        limits = load_limits(study.goal).limits
        predictor = study.predictor.with_replicas(_MANY_REPLICAS)
        for group in (policies[:1], policies[1:]):
            found = predictor.predict([TrialSpec(self.cell, policy, limits) for policy in group])
            for policy, prediction in zip(group, found, strict=True):
                if self._rates.holds(prediction):
                    return policy
        return study.current

    def _bisect(self, policy: Policy, too_few: int, enough: int) -> int:
        between = range(too_few + 1, enough)
        return too_few + 1 + bisect_left(between, True, key=partial(self._fits, policy))

    def _fits(self, policy: Policy, replicas: int) -> bool:
        self._study.begin(f"Simulating a replica set of {replicas:,}")
        [found] = self._study.predictor.with_replicas(replicas).predict(
            [TrialSpec(self.cell, policy)]
        )
        most_qps = replicas * rate_at(self._rates.ceiling(policy))
        replica_set = self.fleets[replicas] = ReplicaCheck(
            replicas=replicas,
            metrics=found.metrics,
            meets_limits=found.sound and worst_usage(self._study.goal, found.metrics) <= 1,
            keeps_up=not found.saturated and self._offered_qps <= most_qps,
        )
        return replica_set.fits

    def _requests(self) -> int:
        return int(next(iter(self.fleets.values())).metrics["requests"] or 0)
