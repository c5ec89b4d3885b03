"""Calibrate, search in the simulator, then prove the best by an A/B run. Nothing is applied."""

import math
from dataclasses import dataclass, field
from typing import Any

from engine_bridge.protocol.policy import Policy, spell_assignments
from engine_bridge.simulator.cost import CostModel
from engine_bridge.telemetry.metrics import METRICS
from recipes.kinds.tuning.engine import TunedEngine
from recipes.kinds.tuning.goals import (
    RATE,
    front_metrics,
    goal_metrics,
    goal_of_cells,
    searched_metrics,
    summed_up,
    with_slo,
    worst_usage,
)
from recipes.kinds.tuning.prediction import Prediction
from recipes.kinds.tuning.prices import capacity_prices, price_warnings, prices
from recipes.kinds.tuning.proof import best_candidate, proof_recipe, record_measurements
from recipes.kinds.tuning.search import Search, front
from recipes.kinds.tuning.space import change_between
from recipes.kinds.tuning.study import Study, rated, total
from recipes.kinds.tuning.traffic import Traffic
from recipes.load.schema import Cell
from recipes.load.schema.recipe import DEFAULT_REPEATS
from recipes.results.figures import figure, price_words
from recipes.results.runs import CURRENT_ARM, RunResult
from recipes.results.tuning import Candidate, Capacity, Finding, Goal, Point, Tuning
from recipes.runner.progress import ProgressReporter, Stage
from recipes.runner.testbed import RunConfig
from storage.history import History

DEFAULT_MINUTES = 4.0
DEFAULT_CANDIDATES = 2

# The stages after the calibration. The A/B run takes most of the time.
_SEARCH, _CAPACITY, _PROOF = Stage(0.2, 0.32), Stage(0.32, 0.4), Stage(0.4, 1.0, "A/B run")

_LEAST_CAPACITY_GAIN = math.log(1.05)  # the least gain in capacity that is worth a mention
_SLOWDOWN = (0.1, 0.4)  # bounds on how much slower than its cost model a real engine may run
_MANY_DECODES = 0.25  # of stock vLLM's token budget, which they would take from the prompts
_LONE_LOAD = 0.8  # of a candidate's highest rate, where the current policy has none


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
    """Find the best policy for the traffic. If cancelled, it restores the engine's policy and
    raises Cancelled."""
    progress = progress or ProgressReporter()
    with TunedEngine(traffic, history, config, options.policy, progress) as engine:
        traffic = engine.adapted(traffic, None if options.prove else options.cost)
        goal = options.goal or goal_of_cells(traffic.cells)
        traffic = traffic.with_cells([with_slo(cell, goal) for cell in traffic.cells])
        study = Study(traffic, goal, engine, history, options.cost, options.prove)
        tuning = _Tuner(study, options).run(traffic)
    if tuning.run_id is not None:
        history.runs.update_context(tuning.run_id, tuning=tuning)
    progress.finish_tuning(tuning)
    return tuning


class _Tuner:
    def __init__(self, study: Study, options: TuneOptions) -> None:
        self._study = study
        self._options = options
        self._goal = study.goal
        self._engine = study.engine
        self._current = study.current

    def run(self, traffic: Traffic) -> Tuning:
        study, goal = self._study, self._goal
        self._engine.progress.begin_stage(_SEARCH)
        of_rates = bool(goal.objective == RATE and goal.limits and rated(traffic.cells))
        traffic = study.searchable(traffic, of_rates=of_rates)
        search = (study.search_rate if of_rates else study.search_load)(traffic, self._slowdown())
        winners = [score.policy for score in search.winners(self._options.candidates)]
        self._engine.progress.begin_stage(_CAPACITY)
        policies = [self._current, *(winners or self._higher_capacity(traffic, search))]
        study.begin("Finding the highest rates")
        capacities = [self._capacities(traffic, policy) for policy in policies]
        if of_rates:
            traffic = self._at_separating_rate(
                traffic, capacities[0], capacities[: 1 + bool(winners)][-1]
            )
        proving = bool(winners) and self._options.prove
        if proving:
            traffic = self._cut_to_time_budget(traffic, policies)
        candidates = self._candidates(traffic, policies, capacities)
        finding: Finding = "predicted" if winners else "keep"
        best, result = candidates[1] if winners else None, None
        if proving:
            result = self._prove(traffic, candidates)
            finding, best = best_candidate(goal, candidates, result)
            if finding == "confirmed" and self._repeats_the_search():
                finding = "predicted"
        advised = best and finding != "unconfirmed" and self._current.merged(best.change)
        named = best or candidates[0 if winners else -1]
        status = self._engine.status
        self._note_passed_over(search)
        lasting = advised or self._current
        self._note_plug_in(search, lasting)
        decodes = (best if best and advised else candidates[0]).predicted["peak_running"] or 0
        exact_chunk = decodes > _MANY_DECODES * lasting.chunk
        return Tuning(
            workload=traffic.recipe.name,
            goal=goal,
            finding=finding,
            best=best.arm if best else None,
            warnings=price_warnings(named.change, named.prices),
            command=study.command(advised) if advised else None,
            target=self._engine.target,
            launch=study.launch(lasting, self._engine.options, exact_chunk=exact_chunk),
            has_sessions=study.has_sessions,
            simulated=bool(self._engine.simulate or (status and status.simulated) or not result),
            run_id=result.run_id if result else None,
            policy=self._current.model_dump(),
            cost=study.cost.model_dump(mode="json", exclude_unset=True),
            calibration=study.calibration,
            candidates=candidates,
            searched=len(search.tried),
            front_metrics=front_metrics(goal),
            points=self._points(search),
            notes=study.notes,
        )

    def _slowdown(self) -> float:
        if self._engine.simulate:
            return 0.0
        (least, most), fit = _SLOWDOWN, self._study.calibration
        return min(max(fit.error.p90 if fit else 0.0, least), most)

    def _capacities(self, traffic: Traffic, policy: Policy) -> list[Capacity]:
        return [
            Capacity(cell=cell.name, requests_per_s=self._study.rates(cell).highest(policy))
            for cell in rated(traffic.cells)
        ]

    def _at_separating_rate(
        self, traffic: Traffic, current: list[Capacity], best: list[Capacity]
    ) -> Traffic:
        """The traffic at a rate between the current policy's highest and the best policy's."""
        moved: dict[str, Cell] = {}
        for cell, low, high in zip(rated(traffic.cells), current, best, strict=True):
            if most := high.requests_per_s:
                qps = math.sqrt(most * (low.requests_per_s or most * _LONE_LOAD**2))
                moved[cell.name] = self._study.rates(cell).at_rate(qps)
                self._study.notes.append(
                    f"the policies are compared with {cell.name} at {figure(RATE, qps)}"
                )
        return traffic.with_cells([moved.get(cell.name, cell) for cell in traffic.cells])

    def _higher_capacity(self, traffic: Traffic, search: Search) -> list[Policy]:
        """A policy that sustains a higher rate, if any, for a load too light to tell policies
        apart."""
        is_light = self._goal.limits and search.score(self._current).meets_limits
        if self._goal.objective == RATE or not is_light or not rated(traffic.cells):
            return []
        heavier = self._study.search_rate(traffic)
        least = heavier.score(self._current).objective + _LEAST_CAPACITY_GAIN
        return [score.policy for score in heavier.winners(1) if score.objective > least]

    def _cut_to_time_budget(self, traffic: Traffic, policies: list[Policy]) -> Traffic:
        """As much of the workload as every trial of the A/B run has time for."""
        if self._engine.simulate:
            return traffic
        allowed_s = self._options.minutes * 60 / (self._options.repeats or DEFAULT_REPEATS)

        def measure(part: Traffic) -> tuple[list[Prediction], float]:
            each = self._study.predictor.on_cells(part.cells, policies)
            return each[0], sum(total(cells, "duration_s") for cells in each) / allowed_s

        self._study.begin("Sizing the A/B run")
        return self._study.cut(traffic, measure, "the A/B run")

    def _candidates(
        self, traffic: Traffic, policies: list[Policy], capacities: list[list[Capacity]]
    ) -> list[Candidate]:
        goal, found = self._goal, []
        predictions = self._study.predictor.on_cells(traffic.cells, policies)
        before = [each.metrics for each in predictions[0]]
        for policy, cells, capacity in zip(policies, predictions, capacities, strict=True):
            change, after = change_between(self._current, policy), [each.metrics for each in cells]
            predicted = summed_up(goal, after, searched_metrics(goal))
            sound = all(each.sound for each in cells)
            candidate = Candidate(
                arm=spell_assignments(change, ",") or CURRENT_ARM,
                change=change,
                predicted=predicted,
                predicted_meets_limits=sound and worst_usage(goal, predicted) <= 1,
                capacity=capacity,
                prices=prices(goal, before, after) + capacity_prices(capacities[0], capacity),
            )
            found.append(candidate)
            self._study.note_extrapolation(candidate.arm, cells)
        return found

    def _prove(self, traffic: Traffic, candidates: list[Candidate]) -> RunResult:
        simulated = self._engine.simulated_cost()
        exact = simulated and not simulated.noise
        repeats = self._options.repeats or (1 if exact else DEFAULT_REPEATS)
        recipe = proof_recipe(traffic, self._goal, candidates, repeats)
        result = self._engine.run(recipe, _PROOF, "tune", goal_metrics(self._goal))
        record_measurements(self._goal, candidates, result)
        return result

    def _repeats_the_search(self) -> bool:
        """Whether the A/B run had the search's own step costs. Noise only scales them."""
        if not (simulated := self._engine.simulated_cost()):
            return False
        return all(value == getattr(self._study.cost, k) for k, value in simulated if k != "noise")

    def _note_passed_over(self, search: Search) -> None:
        if score := search.passed_over():
            objective = self._goal.objective
            self._study.notes.append(
                f"{spell_assignments(change_between(self._current, score.policy))} would give "
                f"{METRICS[objective].label} {figure(objective, score.metrics[objective])}, and "
                f"was passed over: it takes {price_words(score.prices)}. A limit on each in the "
                "goal says how much you will pay"
            )

    def _note_plug_in(self, search: Search, advised: Policy) -> None:
        study, stock, objective = self._study, search.stock, self._goal.objective
        if not stock or study.is_stock(advised) or advised not in search.scores:
            return
        without, beside = (
            figure(objective, s.metrics[objective]) for s in (stock, search.score(advised))
        )
        flags = spell_assignments(change_between(self._current, stock.policy)) or "no change"
        study.notes.append(
            f"the plug-in takes the simulated {METRICS[objective].label} to {beside}. The best of "
            f"vLLM's own flags ({flags}) gives {without}"
            + ("" if stock.meets_limits else ", and misses a limit")
        )

    def _points(self, search: Search) -> list[Point]:
        scores = [score for score in search.scores.values() if score.sound]
        on_front = front(scores, front_metrics(self._goal))
        return [
            Point(
                change=change_between(self._current, score.policy),
                metrics=score.metrics,
                meets_limits=score.meets_limits,
                on_front=score in on_front,
            )
            for score in scores
        ]
