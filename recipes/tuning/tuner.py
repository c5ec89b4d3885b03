"""Calibrate, search in the simulator, then prove the best by an A/B run. Nothing is applied."""

import shlex
import threading
from dataclasses import dataclass, field
from typing import Any

import msgspec

from engine_bridge.protocol.boot import without_secrets
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy, spell
from engine_bridge.simulator.cost import CostModel, load_cost
from recipes.results.runs import RunResult, Trial
from recipes.results.tuning import (
    CONTEXT_KEY,
    Candidate,
    Capacity,
    Finding,
    Goal,
    Point,
    Tuning,
)
from recipes.runner.testbed import Setup
from recipes.schema import InjectCell
from recipes.schema.recipe import CURRENT_ARM
from recipes.tuning import stages as stage
from recipes.tuning.costing import cost_model
from recipes.tuning.engine import TunedEngine
from recipes.tuning.goals import RATE, goal_of_cells, with_slo, worst_strain
from recipes.tuning.prediction import Measure, Predictor
from recipes.tuning.proof import judge, proof_recipe, record_measurements
from recipes.tuning.search import Prediction, Search, front, front_metrics
from recipes.tuning.space import Space, change_between
from recipes.tuning.workload import Traffic
from storage.history import History

DEFAULT_REPEATS = 4
DEFAULT_MINUTES = 4.0
DEFAULT_CANDIDATES = 2

_SEARCH_STEPS = 15_000  # of the workload under the current policy
_OVERLOAD = 1.2
_ROOMIER = 1.05
_USUAL_POLICIES = 70  # for the progress bar
_SLOWDOWN = (0.1, 0.4)  # the least and the most that is allowed for on a real engine
_OVERLAP_WORTH = 0.03  # of a decode step, as host time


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
    workload: Traffic,
    history: History,
    setup: Setup,
    options: TuneOptions,
    on_progress: stage.OnTuneProgress | None = None,
    cancel: threading.Event | None = None,
) -> Tuning:
    """Once `cancel` is set, it restores the engine's policy and raises KeyboardInterrupt."""
    goal = options.goal or goal_of_cells(workload.cells)
    workload = workload.with_cells([with_slo(cell, goal) for cell in workload.cells])
    stages = stage.Stages(on_progress, cancel)
    with TunedEngine(workload, history, setup, options.policy, stages) as subject:
        tuning = _Tuner(workload, goal, subject, history, options, stages).run()
    if tuning.run_id is not None:
        context = history.runs.get(tuning.run_id).context
        history.runs.update(
            tuning.run_id, context=context | {CONTEXT_KEY: msgspec.to_builtins(tuning)}
        )
    stages.finish(tuning)
    return tuning


class _Tuner:
    def __init__(
        self,
        workload: Traffic,
        goal: Goal,
        subject: TunedEngine,
        history: History,
        options: TuneOptions,
        stages: stage.Stages,
    ) -> None:
        self._workload = workload
        self._goal = goal
        self._subject = subject
        self._history = history
        self._options = options
        self._stages = stages
        self._notes = list(workload.notes)
        self._current = subject.found.merged(workload.recipe.policy)
        self._cost, self._calibration = cost_model(
            workload, subject, history, options.cost, options.prove
        )
        self._predictor = Predictor(
            goal,
            self._cost,
            self._slowdown(),
            self._simulated_options(),
            history,
            workload.recipe.seed,
        )

    def run(self) -> Tuning:
        workload = self._searchable()
        if self._goal.objective == RATE and self._goal.limits:
            workload = self._beyond_capacity(workload)
            self._notes.append(
                f"the load was set to {_OVERLOAD:g} times the most that the current policy bears"
            )
        search = self._search(workload)
        ranked = search.ranked(self._options.candidates)
        winners = [score.policy for score in ranked if search.beats_current(score)]
        policies = [self._current, *(winners or self._roomier(workload, search))]
        capacities = [self._capacities(workload, policy) for policy in policies]
        proving = bool(winners) and self._options.prove
        if proving:
            workload = self._provable(workload, policies)
        candidates = [
            self._candidate(workload, *each) for each in zip(policies, capacities, strict=True)
        ]
        finding: Finding = "predicted" if winners else "keep"
        best, result = candidates[1] if winners else None, None
        if proving:
            result = self._prove(workload, candidates)
            finding, best = judge(self._goal, candidates)
        scores = [score for score in search.scores.values() if score.sound]
        on_front = front(scores, axes := front_metrics(self._goal))
        status = self._subject.status
        return Tuning(
            workload=workload.recipe.name,
            goal=self._goal,
            finding=finding,
            best=best.arm if best else None,
            command=self._command(best) if best and finding != "unconfirmed" else None,
            simulated=bool(self._subject.simulate or (status and status.simulated) or not result),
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
        if self._subject.simulate:
            return 0.0
        least, most = _SLOWDOWN
        error = self._calibration.errors["all"].p90 if self._calibration else 0.0
        return min(max(error, least), most)

    def _simulated_options(self) -> EngineOptions:
        subject = self._subject
        if subject.simulate:
            return subject.options
        if subject.options.lockstep:
            self._notes.append("the search simulates the lockstep replicas as independent ones")
        if subject.options.scheduler_cls:
            self._notes.append("the search simulates the built-in scheduler, not the engine's own")
        return EngineOptions(
            replicas=len(subject.status.replicas) if subject.status else subject.options.replicas
        )

    def _searchable(self) -> Traffic:
        """Each policy is simulated on the whole workload, so a long one is cut down."""

        def load(workload: Traffic) -> tuple[list[Trial], float]:
            self._stages.say(stage.SEARCH, "Simulating the current policy")
            trials = self._predictor.trials(workload, self._current)
            return trials, _total(trials, "steps") / _SEARCH_STEPS

        return self._cut(self._workload, load, "the search")

    def _cut(self, workload: Traffic, load: Measure, user: str) -> Traffic:
        part = self._predictor.within(workload, load)
        if part is not workload:
            which = "first" if workload.trace is None else "busiest"
            sizes = ", ".join(f"{cell.count} requests of {cell.name}" for cell in part.cells)
            self._notes.append(f"to save time, {user} took the {which} {sizes}")
        return part

    def _search(self, workload: Traffic, topic: str = "Searching") -> Search:
        def predict(policy: Policy) -> list[Prediction]:
            tried = len(search.scores)
            self._stages.say(stage.SEARCH, topic, tried / _USUAL_POLICIES, f"{tried} policies")
            return self._predictor.cases(workload, policy)

        cost, status = self._cost, self._subject.status
        # On a CPU the step has every core, so there is none left to hide the host's time on.
        on_cpu = status is not None and status.device == "cpu"
        hides_time = cost.gap_ms > _OVERLAP_WORTH * (cost.base_ms + cost.decode_ms) and not on_cpu
        search = Search(
            self._goal, Space(self._subject.ceilings, hides_time), self._current, predict
        )
        search.run()
        return search

    def _capacities(self, workload: Traffic, policy: Policy) -> list[Capacity]:
        found = []
        for cell in workload.cells:
            self._stages.say(stage.CAPACITY, "Finding the highest rate")
            if self._goal.limits and not isinstance(cell, InjectCell):
                rate = self._predictor.capacity(cell, policy)
                found.append(Capacity(cell=cell.name, requests_per_s=rate))
        return found

    def _beyond_capacity(self, workload: Traffic) -> Traffic:
        rates = {
            each.cell: each.requests_per_s for each in self._capacities(workload, self._current)
        }
        return workload.with_cells(
            [
                self._predictor.at_rate(cell, rate * _OVERLOAD)
                if (rate := rates.get(cell.name))
                else cell
                for cell in workload.cells
            ]
        )

    def _roomier(self, workload: Traffic, search: Search) -> list[Policy]:
        """Where the load is too light to tell policies apart: one that would bear more, if any."""
        if self._goal.objective == RATE or not search.score(self._current).meets_limits:
            return []
        if (heavier := self._beyond_capacity(workload)).cells == workload.cells:
            return []

        def total(policy: Policy) -> float:
            return sum(each.requests_per_s or 0 for each in self._capacities(workload, policy))

        best = [
            score.policy for score in self._search(heavier, "Searching at a higher rate").ranked(1)
        ]
        return [policy for policy in best if total(policy) > _ROOMIER * total(self._current)]

    def _provable(self, workload: Traffic, policies: list[Policy]) -> Traffic:
        """As much of the workload as every trial of the A/B run has time for."""
        if self._subject.simulate:
            return workload
        allowed_s = self._options.minutes * 60 / (self._options.repeats or DEFAULT_REPEATS)

        def load(part: Traffic) -> tuple[list[Trial], float]:
            self._stages.say(stage.CAPACITY, "Sizing the A/B run", 1.0)
            each = [self._predictor.trials(part, policy) for policy in policies]
            return each[0], sum(_total(trials, "duration_s") for trials in each) / allowed_s

        return self._cut(workload, load, "the A/B run")

    def _candidate(self, workload: Traffic, policy: Policy, capacity: list[Capacity]) -> Candidate:
        change = change_between(self._current, policy)
        prediction = self._predictor.summed(self._predictor.trials(workload, policy))
        return Candidate(
            arm=",".join(_assignments(change)) or CURRENT_ARM,
            change=change,
            predicted=prediction.metrics,
            predicted_meets_limits=prediction.sound
            and worst_strain(self._goal, prediction.metrics) <= 1,
            capacity=capacity,
        )

    def _prove(self, workload: Traffic, candidates: list[Candidate]) -> RunResult:
        exact = self._subject.simulate and not load_cost(self._subject.simulate).noise
        repeats = self._options.repeats or (1 if exact else DEFAULT_REPEATS)
        recipe = proof_recipe(workload, self._goal, candidates, repeats)
        result = self._subject.run(recipe, stage.PROOF, "A/B run")
        record_measurements(self._goal, candidates, result)
        return result

    def _command(self, best: Candidate) -> str:
        change = change_between(self._subject.found, self._current.merged(best.change))
        url = ["--url", without_secrets(self._subject.url)] if self._subject.url else []
        return shlex.join(["stepdeck", "policy", "set", *_assignments(change), *url])


def _assignments(change: dict[str, object]) -> list[str]:
    return [f"{key}={spell(value)}" for key, value in change.items()]


def _total(trials: list[Trial], metric: str) -> float:
    return sum(trial.metrics[metric] or 0 for trial in trials)
