"""Chooses the policy that needs the fewest replicas, and checks its count on the whole traffic."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from engine_bridge.protocol.policy import Policy
from recipes.kinds.capacity.replicas import MOST_REPLICAS, Count, ReplicaCounter
from recipes.kinds.capacity.workload import SizedTraffic
from recipes.kinds.tuning.prediction import STEADY_REQUESTS, TrialSpec
from recipes.kinds.tuning.rates import Rates
from recipes.kinds.tuning.scoring import change_cost
from recipes.kinds.tuning.space import PARTS
from recipes.kinds.tuning.study import Study
from recipes.kinds.tuning.traffic import MOST_REQUESTS
from recipes.load.schema import Cell, RateCell
from recipes.results.capacity import CountRange, Misses, ReplicaCheck

_MANY_REPLICAS = 64  # if one replica sustains no rate, at most this many are tried
_USUAL_ERROR = 0.1  # of a cost model that states none
_UNCHECKED_ERROR = 0.3  # of an estimate for a set-up that was never measured
_FEW_DECODES = 0.05  # of vLLM's token budget, which they share with the prompts


@dataclass
class Sizing:
    policy: Policy
    cell: Cell  # what was counted on, or its heaviest stretch
    replicas: int | None = None
    counts: dict[Policy, int | None] = field(default_factory=dict)  # of each policy in the running
    fleets: list[ReplicaCheck] = field(default_factory=list)
    misses: Misses | None = None
    within_error: CountRange | None = None
    round_robin: int | None = None
    exact_chunk: bool = False  # the count fails if decodes take from the prompts' token budget


class Sizer:
    def __init__(
        self, study: Study, workload: SizedTraffic, rates: Rates, begin_check: Callable[[str], None]
    ) -> None:
        assert workload.offered_qps
        self._study = study
        self._workload = workload
        self._begin_check = begin_check
        self._offered_qps = workload.offered_qps
        self._whole, self._stretch = workload.whole, workload.stretch
        self._requests = workload.requests
        self._least = 1  # no fewer replicas are tried
        self._counter = ReplicaCounter(
            study, rates, self._offered_qps, is_history=workload.is_history
        )

    def size(self, policies: list[Policy], best: Policy, best_qps: float | None) -> Sizing:
        """Of policies that need as many replicas, the earlier wins. One replica sustains about
        `best_qps` under `best`."""
        if not best_qps:
            best = self._policy_for_many()
        if not (leader := self._first_count(best, best_qps)):
            return Sizing(best, self._stretch)
        self._counter.solve(leader)
        if not best_qps:
            leader = self._with_fewer(leader)
            policies = [best := leader.trial.policy]
        guess = leader.enough or leader.most
        counts = {
            policy: leader if policy == best else self._count(policy, guess, leader.most)
            for policy in policies
        }
        if best != self._study.current in counts:  # that it needs more is enough to know
            counts[self._study.current].most = guess
        self._counter.solve(*counts.values())
        policy = min(counts, key=lambda each: counts[each].enough or math.inf)
        searched = checked = counts[policy]
        searched.most = leader.most
        sizing = Sizing(policy, self._stretch)
        if searched.enough:
            self._vary(sizing, searched.enough, searched.most)
        if self._workload.is_long:
            self._begin_check(f"Checking all {self._requests:,} requests")
            whole, guess = TrialSpec(self._whole, policy), searched.enough or searched.most
            checked = Count(whole, guess=guess, most=searched.most)
            self._counter.checks(self._whole, policy, self._around(guess))  # likely to be reported
            self._counter.solve(checked)
        self._describe(sizing, checked)
        if sizing.replicas and searched.enough and (spread := sizing.within_error):
            more = sizing.replicas - searched.enough  # what the rest of a long trace adds

            def moved(replicas: int | None) -> int | None:
                return replicas and max(1, replicas + more)

            sizing.counts = {policy: moved(count.enough) for policy, count in counts.items()}
            spread.fewest, spread.most = moved(spread.fewest) or 1, moved(spread.most)
            sizing.round_robin = moved(sizing.round_robin)
            sizing.exact_chunk = self._needs_exact_chunk(sizing, searched.enough)
        else:
            sizing.within_error = sizing.round_robin = None
        return sizing

    def _first_count(self, policy: Policy, qps: float | None) -> Count | None:
        if not qps:
            return self._count(policy, _MANY_REPLICAS, _MANY_REPLICAS)
        guess = math.ceil(self._offered_qps / qps)
        if guess > MOST_REPLICAS:
            self._study.notes.append(
                f"the rate alone would need {guess:,} replicas, and at most {MOST_REPLICAS:,} "
                "can be simulated"
            )
            return None
        if isinstance(self._whole, RateCell):  # so that each replica gets enough to queue
            count = max(self._whole.count, min(STEADY_REQUESTS * guess, MOST_REQUESTS))
            self._whole = self._stretch = self._whole.model_copy(update={"count": count})
            self._requests = count * self._whole.turns
        if not self._workload.is_history and self._requests < STEADY_REQUESTS * (guess - 1):
            self._least = guess
            self._study.notes.append(
                f"{self._requests:,} requests are too few to show whether fewer than "
                f"{guess:,} replicas would do, as each would get only some of them"
            )
        # With more replicas than requests, some would stand idle.
        return self._count(policy, guess, min(max(self._requests, self._least), MOST_REPLICAS))

    def _count(self, policy: Policy, guess: int, most: int, slowdown: float = 0.0) -> Count:
        trial = TrialSpec(self._stretch, policy, None, slowdown, leniency=self._workload.leniency)
        return Count(trial, guess=guess, most=most, too_few=self._least - 1)

    def _policy_for_many(self) -> Policy:
        """For traffic whose bursts are too much for one replica at any rate: the simplest change
        under which many replicas meet the limits, or else the current policy."""
        policies = [self._study.current, *self._neighbours()]
        trials = (TrialSpec(self._workload.sample, p, replicas=_MANY_REPLICAS) for p in policies)
        return next((trial.policy for trial in trials if self._counter.fits(trial)), policies[0])

    def _with_fewer(self, count: Count) -> Count:
        """Where no rate of one replica tells policies apart, they are compared by their counts."""
        for policy in self._neighbours():
            if (count.enough or 0) < 2:
                break
            rival = self._count(policy, fewer := (count.enough or 0) - 1, fewer)
            if self._counter.fits(replace(rival.trial, replicas=fewer)):
                rival.record(fewer, passes=True)
                self._counter.solve(rival)
                rival.most, count = count.most, rival
        return count

    def _neighbours(self) -> list[Policy]:
        """The single changes to the current policy: stock vLLM's and the simplest first."""
        study = self._study
        policies = [p for part in PARTS for p in study.space.singles(study.current, part)]
        return sorted(
            policies, key=lambda p: (not study.is_stock(p), change_cost(study.current, p))
        )

    def _vary(self, sizing: Sizing, replicas: int, most: int) -> None:
        """Find the counts for other step times, and for a balancer that knows nothing."""
        policy, error = sizing.policy, self._error()
        faster = self._count(policy, replicas, most, -error)
        faster.record(replicas, passes=True)
        slower = self._count(policy, replicas, most, error)
        slower.too_few = replicas - 1
        in_turn = self._count(policy, replicas, most)
        in_turn.trial = replace(in_turn.trial, routing="round_robin")
        in_turn.too_few, in_turn.enough = replicas - 1, 1 if replicas == 1 else None
        self._counter.solve(faster, slower, in_turn)
        fewest, sizing.round_robin = faster.enough or replicas, in_turn.enough
        sizing.within_error = CountRange(error=error, fewest=fewest, most=slower.enough)

    def _error(self) -> float:
        if estimate := self._study.cost.estimate:
            return estimate.error or _UNCHECKED_ERROR
        fit = self._study.calibration
        return min(max(round(fit.error.median, 2), _USUAL_ERROR), 0.5) if fit else _USUAL_ERROR

    def _around(self, replicas: int) -> range:
        return range(max(replicas - 1, self._least), replicas + 1)

    def _describe(self, sizing: Sizing, count: Count) -> None:
        """Fill in the count, with the figures of it and of one fewer."""
        sizes = self._around(count.enough) if count.enough else [count.most]
        checks = self._counter.checks(self._whole, sizing.policy, sizes)
        # The search's trials stop early, without a prefix cache that a preempted request could use.
        while len(checks) > 1 and self._counter.accepts(checks[0][0]):
            count.enough = checks[0][0].replicas
            checks = self._counter.checks(self._whole, sizing.policy, self._around(count.enough))
        sizing.replicas, sizing.fleets = count.enough, [check for check, _ in checks]
        sizing.misses = checks[0][1].misses if count.enough else None

    def _needs_exact_chunk(self, sizing: Sizing, replicas: int) -> bool:
        """Stock vLLM's decodes take from the token budget, and the simulator's do not. So the count
        is tried again with the most that they could take."""
        policy, decodes = sizing.policy, int(sizing.fleets[-1].metrics["peak_running"] or 0)
        if not self._study.is_stock(policy) or decodes < _FEW_DECODES * policy.chunk:
            return False
        if policy.chunk >= self._study.budget:  # the plug-in has no more to give
            return False
        least = policy.merged({"chunk": max(1, policy.chunk - decodes)})
        trial = self._count(least, replicas, replicas).trial
        return not self._counter.fits(replace(trial, replicas=replicas))
