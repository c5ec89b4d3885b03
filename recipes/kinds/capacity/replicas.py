"""The fewest replicas that serve the offered traffic, found by simulating them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from engine_bridge.protocol.policy import Policy
from engine_bridge.telemetry.metrics import USER_LATENCIES
from engine_bridge.telemetry.window import WAITS_FROM_ARRIVAL
from recipes.kinds.tuning.boundary import Boundary
from recipes.kinds.tuning.goals import load_limits
from recipes.kinds.tuning.prediction import Prediction, TrialSpec
from recipes.kinds.tuning.rates import Rates, rate_at
from recipes.kinds.tuning.study import Study
from recipes.load.schema import Cell
from recipes.results.capacity import ReplicaCheck

MOST_REPLICAS = 4096  # the most that an engine can have


@dataclass
class Count(Boundary):
    """The search for the fewest replicas on which a trial fits."""

    trial: TrialSpec


class ReplicaCounter:
    """Judges replica sets under the offered traffic.

    `rates` has one replica's, in the terms of `offered_qps`. `is_history` says that the traffic is
    a trace as it came, and no sample of a rate that would go on.
    """

    def __init__(self, study: Study, rates: Rates, offered_qps: float, *, is_history: bool) -> None:
        self._study = study
        self._rates = rates
        self._offered_qps = offered_qps
        self._limits = study.goal.limits
        # A queue that matters in such a trace breaks a limit, if any limit counts the wait.
        self._limits_suffice = is_history and any(
            limit.definition.family in WAITS_FROM_ARRIVAL for limit in self._limits
        )

    def solve(self, *counts: Count) -> None:
        """Run the searches side by side, so that they share the cores."""
        while tries := [(count, n) for count in counts if (n := count.next_try)]:
            trials = [self._stopping(replace(count.trial, replicas=n)) for count, n in tries]
            first, fewer = tries[0][0], tries[0][1] - 1
            if len(tries) == 1 and first.enough is None and fewer > first.too_few:
                trials.append(replace(trials[0], replicas=fewer))  # needed if the guess is right
            found = self._study.predictor.predict(trials)
            for (count, replicas), trial, prediction in zip(tries, trials, found, strict=False):
                count.record(replicas, self._fits(trial, prediction))

    def fits(self, trial: TrialSpec) -> bool:
        return self._fits(trial, *self._study.predictor.predict([self._stopping(trial)]))

    def checks(
        self, cell: Cell, policy: Policy, sizes: Sequence[int]
    ) -> list[tuple[ReplicaCheck, Prediction]]:
        """Replica sets of these sizes, each simulated to the end."""
        trials = [TrialSpec(cell, policy, replicas=replicas) for replicas in sizes]
        found = []
        for trial, prediction in zip(trials, self._study.predictor.predict(trials), strict=True):
            check = ReplicaCheck(
                replicas=trial.replicas or 1,
                metrics=prediction.metrics,
                meets_limits=self._meets_limits(trial, prediction),
                keeps_up=self._keeps_up(trial, prediction),
            )
            found.append((check, prediction))
        return found

    def accepts(self, check: ReplicaCheck) -> bool:
        return check.meets_limits and (self._limits_suffice or check.keeps_up)

    def _stopping(self, trial: TrialSpec) -> TrialSpec:
        return replace(trial, stop_beyond=load_limits(self._study.goal).limits)

    def _fits(self, trial: TrialSpec, found: Prediction) -> bool:
        return self._meets_limits(trial, found) and (
            self._limits_suffice or self._keeps_up(trial, found)
        )

    def _meets_limits(self, trial: TrialSpec, found: Prediction) -> bool:
        limits = self._limits
        if trial.leniency > 1:  # it was not stopped, so its latencies are within their allowances
            limits = tuple(e for e in limits if e.definition.family not in USER_LATENCIES)
        return found.sound and all(limit.is_met(found.metrics) for limit in limits)

    def _keeps_up(self, trial: TrialSpec, found: Prediction) -> bool:
        each_qps = rate_at(self._rates.ceiling(trial.policy)) / (1 + trial.slowdown)
        return not found.saturated and self._offered_qps <= (trial.replicas or 1) * each_qps
