"""Calibrate, search in the simulator, then prove the best by an A/B run. Nothing is applied."""

import shlex
from dataclasses import dataclass, field
from typing import Any

from engine_bridge.protocol.boot import without_secrets
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy, spell_assignments
from engine_bridge.simulator.cost import CostModel, load_cost
from recipes.results.runs import CURRENT_ARM, RunResult, Trial
from recipes.results.tuning import (
    Candidate,
    Capacity,
    Finding,
    Goal,
    Point,
    Tuning,
)
from recipes.runner.progress import ProgressReporter, Stage
from recipes.runner.testbed import RunConfig
from recipes.schema import InjectCell
from recipes.schema.recipe import DEFAULT_REPEATS
from recipes.tuning.costing import cost_model
from recipes.tuning.engine import TunedEngine
from recipes.tuning.goals import RATE, gap_limit_ms, goal_of_cells, with_slo, worst_strain
from recipes.tuning.prediction import Measure, Predictor
from recipes.tuning.proof import judge, proof_recipe, record_measurements
from recipes.tuning.search import Prediction, Search, front, front_metrics
from recipes.tuning.space import Space, change_between
from recipes.tuning.traffic import Traffic
from storage.history import History

DEFAULT_MINUTES = 4.0
DEFAULT_CANDIDATES = 2

# The stages after the calibration. The A/B run takes most of the time.
_SEARCH, _CAPACITY, _PROOF = Stage(0.2, 0.32), Stage(0.32, 0.4), Stage(0.4, 1.0, "A/B run")

_SEARCH_STEPS = 15_000  # of the workload under the current policy
_OVERLOAD = 1.2  # the load at which a rate is searched, over the current policy's capacity
_ROOMIER = 1.05  # the least gain in capacity that is worth a mention
_USUAL_POLICIES = 70  # for the progress bar
_SLOWDOWN = (0.1, 0.4)  # bounds on how much slower than its cost model a real engine may run
_OVERLAP_WORTH = 0.03  # overlap is tried if host time is this share of a decode step


@dataclass(frozen=True, kw_only=True)
class TuneOptions:
    goal: Goal | None = None
    cost: CostModel | None = None  # to search with, in place of a calibration
    policy: dict[str, Any] = field(default_factory=dict)  # changes to a stored run's own
    prove: bool = True
    candidates: int = DEFAULT_CANDIDATES
    repeats: int | None = None
    minutes: float = DEFAULT_MINUTES  # for the A/B run


def tune(
    traffic: Traffic,
    history: History,
    config: RunConfig,
    options: TuneOptions,
    progress: ProgressReporter | None = None,
) -> Tuning:
    """A cancelled tuning restores the engine's policy and raises Cancelled."""
    goal = options.goal or goal_of_cells(traffic.cells)
    traffic = traffic.with_cells([with_slo(cell, goal) for cell in traffic.cells])
    progress = progress or ProgressReporter()
    with TunedEngine(traffic, history, config, options.policy, progress) as engine:
        tuning = _Tuner(traffic, goal, engine, history, options).run()
    if tuning.run_id is not None:
        history.runs.update_context(tuning.run_id, tuning=tuning)
    progress.finish_tuning(tuning)
    return tuning


class _Tuner:
    def __init__(
        self,
        traffic: Traffic,
        goal: Goal,
        engine: TunedEngine,
        history: History,
        options: TuneOptions,
    ) -> None:
        self._traffic = traffic
        self._goal = goal
        self._engine = engine
        self._history = history
        self._options = options
        self._progress = engine.progress
        self._notes = list(traffic.notes)
        self._current = engine.found.merged(traffic.recipe.policy)
        self._cost, self._calibration = cost_model(
            traffic, engine, history, options.cost, options.prove
        )
        self._predictor = Predictor(
            goal,
            self._cost,
            self._slowdown(),
            self._simulated_options(),
            history,
            traffic.recipe.seed,
        )

    def run(self) -> Tuning:
        self._progress.begin_stage(_SEARCH)
        traffic = self._searchable()
        if self._goal.objective == RATE and self._goal.limits:
            traffic = self._beyond_capacity(traffic)
            self._notes.append(
                f"the load was set to {_OVERLOAD:g} times the most that the current policy bears"
            )
        search = self._search(traffic)
        ranked = search.ranked(self._options.candidates)
        winners = [score.policy for score in ranked if search.beats_current(score)]
        policies = [self._current, *(winners or self._roomier(traffic, search))]
        self._progress.begin_stage(_CAPACITY)
        capacities = [self._capacities(traffic, policy) for policy in policies]
        proving = bool(winners) and self._options.prove
        if proving:
            traffic = self._provable(traffic, policies)
        candidates = [
            self._candidate(traffic, *each) for each in zip(policies, capacities, strict=True)
        ]
        finding: Finding = "predicted" if winners else "keep"
        best, result = candidates[1] if winners else None, None
        if proving:
            result = self._prove(traffic, candidates)
            finding, best = judge(self._goal, candidates)
        scores = [score for score in search.scores.values() if score.sound]
        on_front = front(scores, axes := front_metrics(self._goal))
        status = self._engine.status
        return Tuning(
            workload=traffic.recipe.name,
            goal=self._goal,
            finding=finding,
            best=best.arm if best else None,
            command=self._command(best) if best and finding != "unconfirmed" else None,
            simulated=bool(self._engine.simulate or (status and status.simulated) or not result),
            run_id=result.run_id if result else None,
            policy=self._current.model_dump(),
            cost=self._cost.model_dump(exclude_unset=True),
            calibration=self._calibration,
            candidates=candidates,
            front_metrics=axes,
            points=[
                Point(
                    change=change_between(self._current, score.policy),
                    metrics=score.metrics,
                    meets_limits=score.meets_limits,
                    on_front=score in on_front,
                )
                for score in scores
            ],
            notes=self._notes,
        )

    def _slowdown(self) -> float:
        if self._engine.simulate:
            return 0.0
        least, most = _SLOWDOWN
        error = self._calibration.errors["all"].p90 if self._calibration else 0.0
        return min(max(error, least), most)

    def _simulated_options(self) -> EngineOptions:
        engine = self._engine
        if engine.simulate:
            return engine.options
        if engine.options.lockstep:
            self._notes.append("the search simulates the lockstep replicas as independent ones")
        if engine.options.scheduler_cls:
            self._notes.append("the search simulates the built-in scheduler, not the engine's own")
        # A vLLM's drafts are known only from its steps.
        seen = self._calibration.draft_tokens if self._calibration else 0
        drafts = engine.options.draft_tokens or seen
        if drafts and self._cost.draft_acceptance is None:
            self._notes.append("the search has no drafts: its cost model has no draft_acceptance")
            drafts = 0
        return EngineOptions(
            replicas=len(engine.status.replicas) if engine.status else engine.options.replicas,
            draft_tokens=drafts,
        )

    def _searchable(self) -> Traffic:
        """The traffic, cut down if it is long, since every policy is simulated on all of it."""

        def measure(traffic: Traffic) -> tuple[list[Trial], float]:
            self._progress.announce("Simulating the current policy")
            trials = self._predictor.trials(traffic, self._current)
            return trials, _total(trials, "steps") / _SEARCH_STEPS

        return self._cut(self._traffic, measure, "the search")

    def _cut(self, traffic: Traffic, measure: Measure, purpose: str) -> Traffic:
        part = self._predictor.within(traffic, measure)
        if part is not traffic:
            which = "first" if traffic.trace is None else "busiest"
            sizes = ", ".join(f"{cell.count} requests of {cell.name}" for cell in part.cells)
            self._notes.append(f"to save time, {purpose} took the {which} {sizes}")
        return part

    def _search(self, traffic: Traffic, topic: str = "Searching") -> Search:
        def predict(policy: Policy) -> list[Prediction]:
            tried = len(search.scores)
            self._progress.announce(topic, tried / _USUAL_POLICIES, f"{tried} policies")
            return self._predictor.cases(traffic, policy)

        cost, status = self._cost, self._engine.status
        # On a CPU the step has every core, so there is none left to hide the host's time on.
        on_cpu = status is not None and status.device == "cpu"
        hides_time = cost.gap_ms > _OVERLAP_WORTH * (cost.base_ms + cost.decode_ms) and not on_cpu
        space = Space(
            self._engine.ceilings, hides_time, self._engine.fixed_keys, gap_limit_ms(self._goal)
        )
        search = Search(self._goal, space, self._current, predict)
        search.run()
        return search

    def _capacities(self, traffic: Traffic, policy: Policy) -> list[Capacity]:
        found = []
        for cell in traffic.cells:
            self._progress.announce("Finding the highest rate")
            if self._goal.limits and not isinstance(cell, InjectCell):
                rate = self._predictor.capacity(cell, policy)
                found.append(Capacity(cell=cell.name, requests_per_s=rate))
        return found

    def _beyond_capacity(self, traffic: Traffic) -> Traffic:
        rates = {
            each.cell: each.requests_per_s for each in self._capacities(traffic, self._current)
        }
        return traffic.with_cells(
            [
                self._predictor.at_rate(cell, rate * _OVERLOAD)
                if (rate := rates.get(cell.name))
                else cell
                for cell in traffic.cells
            ]
        )

    def _roomier(self, traffic: Traffic, search: Search) -> list[Policy]:
        """For a load too light to tell policies apart: a policy that would bear more, if any."""
        if self._goal.objective == RATE or not search.score(self._current).meets_limits:
            return []
        if (heavier := self._beyond_capacity(traffic)).cells == traffic.cells:
            return []

        def total(policy: Policy) -> float:
            return sum(each.requests_per_s or 0 for each in self._capacities(traffic, policy))

        best = [
            score.policy for score in self._search(heavier, "Searching at a higher rate").ranked(1)
        ]
        return [policy for policy in best if total(policy) > _ROOMIER * total(self._current)]

    def _provable(self, traffic: Traffic, policies: list[Policy]) -> Traffic:
        """As much of the workload as every trial of the A/B run has time for."""
        if self._engine.simulate:
            return traffic
        allowed_s = self._options.minutes * 60 / (self._options.repeats or DEFAULT_REPEATS)

        def measure(part: Traffic) -> tuple[list[Trial], float]:
            self._progress.announce("Sizing the A/B run", 1.0)
            each = [self._predictor.trials(part, policy) for policy in policies]
            return each[0], sum(_total(trials, "duration_s") for trials in each) / allowed_s

        return self._cut(traffic, measure, "the A/B run")

    def _candidate(self, traffic: Traffic, policy: Policy, capacity: list[Capacity]) -> Candidate:
        change = change_between(self._current, policy)
        prediction = self._predictor.summed(self._predictor.trials(traffic, policy))
        return Candidate(
            arm=spell_assignments(change, ",") or CURRENT_ARM,
            change=change,
            predicted=prediction.metrics,
            predicted_meets_limits=prediction.sound
            and worst_strain(self._goal, prediction.metrics) <= 1,
            capacity=capacity,
        )

    def _prove(self, traffic: Traffic, candidates: list[Candidate]) -> RunResult:
        exact = self._engine.simulate and not load_cost(self._engine.simulate).noise
        repeats = self._options.repeats or (1 if exact else DEFAULT_REPEATS)
        recipe = proof_recipe(traffic, self._goal, candidates, repeats)
        result = self._engine.run(recipe, _PROOF)
        record_measurements(self._goal, candidates, result)
        return result

    def _command(self, best: Candidate) -> str:
        change = change_between(self._engine.found, self._current.merged(best.change))
        url = ["--url", without_secrets(self._engine.url)] if self._engine.url else []
        return shlex.join(["stepdeck", "policy", "set", *spell_assignments(change).split(), *url])


def _total(trials: list[Trial], metric: str) -> float:
    return sum(trial.metrics[metric] or 0 for trial in trials)
