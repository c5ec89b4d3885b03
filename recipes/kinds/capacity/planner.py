"""Capacity planning: finds the best policy, its latency at each rate and the replicas needed, and
stores a simulation of that replica set as a run."""

from dataclasses import dataclass, field, replace
from typing import Any

from engine_bridge.protocol.errors import BadInput, unknown
from engine_bridge.protocol.policy import Policy, spell_assignments
from engine_bridge.telemetry.limits import Limit
from engine_bridge.telemetry.window import Metrics
from recipes.kinds.capacity.replicas import ReplicaCounter
from recipes.kinds.recipe import run_recipe
from recipes.kinds.tuning.engine import TunedEngine
from recipes.kinds.tuning.goals import RATE, goal_metrics, goal_of_cells, with_slo, worst_usage
from recipes.kinds.tuning.prediction import STEADY_REQUESTS, TrialSpec
from recipes.kinds.tuning.prices import price_warnings, prices
from recipes.kinds.tuning.rates import Rates, rate_at
from recipes.kinds.tuning.space import change_between
from recipes.kinds.tuning.study import Study, rated
from recipes.kinds.tuning.traffic import Traffic
from recipes.load.schema import Cell, Recipe
from recipes.results.capacity import CapacityPlan, CurvePoint
from recipes.results.runs import CURRENT_ARM, RunResult, name_matches
from recipes.results.tuning import Goal
from recipes.runner.progress import ProgressReporter, Stage
from recipes.runner.testbed import RunConfig
from storage.history import History

_SEARCH, _CURVE, _STORING = Stage(0.0, 0.8), Stage(0.8, 0.95), Stage(0.95, 0.99, "Storing")
_CURVE_LOADS = (0.25, 0.5, 0.75, 1.0, 1.1, 1.25)  # of the highest rate
_FARTHEST = 2.0  # a curve ends at this many times its policy's highest rate
_FEWEST_WAVES = 3  # of requests through the batch slots, for a trial to be long enough


@dataclass(frozen=True, kw_only=True)
class CapacityOptions:
    limits: tuple[Limit, ...] | None = None  # by default the cell's `slo`, as for `tune`
    cell: str | None = None
    offered_qps: float | None = None  # in place of the workload's own rate
    policy: dict[str, Any] = field(default_factory=dict)  # changes to a stored run's own


def plan_capacity(
    traffic: Traffic,
    history: History,
    config: RunConfig,
    options: CapacityOptions,
    progress: ProgressReporter | None = None,
) -> CapacityPlan:
    traffic = traffic.with_cells(_eligible(traffic, options.cell))
    progress = progress or ProgressReporter()
    with TunedEngine(traffic, history, config, options.policy, progress) as engine:
        traffic = engine.adapted(traffic)
        goal = Goal(RATE, options.limits or goal_of_cells(traffic.cells).limits)
        traffic = traffic.with_cells([with_slo(cell, goal) for cell in traffic.cells])
        study = Study(traffic, goal, engine, history)
    study.predictor = study.predictor.with_replicas(1)
    traffic = traffic.with_cells([_busiest(study, traffic.cells)])
    plan, cell = _plan(study, traffic, options.offered_qps)
    result = _store(study, traffic, cell, plan, history)
    fit = study.calibration or result  # a fit knows the real engine that it stands for
    plan.run_id, plan.model, plan.device = result.run_id, fit.model, fit.device
    history.runs.update_context(result.run_id or 0, capacity=plan)
    progress.finish_capacity(plan, result)
    return plan


def _eligible(traffic: Traffic, pattern: str | None) -> list[Cell]:
    cells = traffic.cells
    if pattern is not None:
        if not (named := [cell for cell in cells if name_matches(cell.name, [pattern])]):
            raise BadInput(unknown("cell", pattern, [cell.name for cell in cells]))
        cells = named
    if not rated(cells):
        raise BadInput(
            f"cell {cells[0].name!r} injects each prompt after the last, so it has no rate to "
            "raise; capacity needs a trace, or a cell of another kind"
        )
    return rated(cells)


def _busiest(study: Study, cells: list[Cell]) -> Cell:
    cell = max(cells, key=lambda each: study.predictor.offered_qps(each) or 0)
    if len(cells) > 1:
        study.notes.append(f"of {len(cells)} cells this is for {cell.name}; --cell picks another")
    return cell


def _plan(study: Study, traffic: Traffic, offered: float | None) -> tuple[CapacityPlan, Cell]:
    """The plan, and the cell to store: at the offered rate, or else at the highest."""
    [cell], current = traffic.cells, study.current
    offered = offered or study.predictor.offered_qps(cell)
    study.engine.progress.begin_stage(_SEARCH)
    search = study.search_rate(study.searchable(traffic, of_rates=True))
    study.engine.progress.begin_stage(_CURVE)
    study.begin("Finding the highest rate")
    rates = study.rates(cell)
    highest = {p: rates.highest(p) for p in (current, *(s.policy for s in search.winners(1)))}
    policy = max(highest, key=lambda each: highest[each] or 0)  # the search may have had a part
    max_qps, replicas = highest[policy], None
    sizer = ReplicaCounter(study, rates, offered) if offered else None
    if sizer:
        policy = policy if max_qps else sizer.policy_for_many()
        replicas = sizer.fewest(policy, max_qps)
    top = max_qps or rate_at(rates.ceiling(policy))
    loads = {float(f"{top * share:.3g}") for share in _CURVE_LOADS} | {highest[current] or top}
    loads |= {offered} if offered and offered <= _FARTHEST * top else set()
    near = {qps for qps in loads if qps <= _FARTHEST * (highest[current] or 0)}
    drawn = {current: near | {min(loads), top} | ({offered or top} & loads)} | {policy: loads}
    curves = _curves(study, rates, drawn)
    before, after = ([p.metrics for p in curves[e] if p.qps == top] for e in (current, policy))
    found, change = prices(study.goal, before, after), change_between(current, policy)
    _note_doubts(study, after[0], max_qps)
    plan = CapacityPlan(
        workload=traffic.recipe.name,
        limits=study.goal.limits,
        max_qps=max_qps,
        offered_qps=offered,
        replicas=replicas,
        policy=policy.model_dump(),
        change=change,
        command=study.command(policy) if max_qps or replicas else None,
        prices=found,
        warnings=price_warnings(change, found),
        curve=curves[policy],
        current_max_qps=highest[current],
        current_curve=curves[current] if change else [],
        fleets=sorted(sizer.fleets.values(), key=lambda f: f.replicas) if sizer else [],
        searched=len(search.tried),
        cost=study.cost.model_dump(mode="json", exclude_unset=True),
        calibration=study.calibration,
        notes=study.notes,
    )
    return plan, sizer.cell if sizer else rates.at_rate(top)


def _curves(
    study: Study, rates: Rates, loads: dict[Policy, set[float]]
) -> dict[Policy, list[CurvePoint]]:
    study.begin("Drawing the curve")
    spots = [(policy, qps) for policy, own in loads.items() for qps in sorted(own)]
    found = study.predictor.predict(
        [TrialSpec(rates.at_rate(qps), policy) for policy, qps in spots]
    )
    curves: dict[Policy, list[CurvePoint]] = {policy: [] for policy in loads}
    for (policy, qps), each in zip(spots, found, strict=True):
        point = CurvePoint(
            qps=qps,
            metrics=each.metrics,
            meets_limits=each.sound and worst_usage(study.goal, each.metrics) <= 1,
            keeps_up=not each.saturated and qps <= rate_at(rates.ceiling(policy)),
        )
        curves[policy].append(point)
    for policy in loads:
        within = [
            e for e, spot in zip(found, spots, strict=True) if spot[0] == policy and not e.saturated
        ]
        name = "the current policy" if policy == study.current else "the advised policy"
        study.note_extrapolation(name, reversed(within))
    return curves


def _note_doubts(study: Study, metrics: Metrics, max_qps: float | None) -> None:
    requests, running = int(metrics["requests"] or 0), int(metrics["peak_running"] or 0)
    if max_qps and requests < max(STEADY_REQUESTS, _FEWEST_WAVES * running):
        study.notes.append(
            f"the rate is rough: it rests on {requests:,} requests, of which {running:,} ran at "
            "once. A longer workload gives a surer one"
        )
    if not study.engine.simulate:
        study.notes.append(
            "the simulator has no jitter, so a real engine's tails are longer: leave some room, "
            "or prove the policy with `stepdeck tune`"
        )


def _store(
    study: Study, traffic: Traffic, cell: Cell, plan: CapacityPlan, history: History
) -> RunResult:
    arm = spell_assignments(plan.change, ",") or CURRENT_ARM
    own = {"name": f"capacity {plan.workload}", "cells": [cell], "arms": {arm: plan.change}}
    recipe = Recipe.parse(dict(traffic.recipe) | own | {"engine": {}, "repeats": 1})
    fit, progress = study.calibration, study.engine.progress
    name = study.engine.simulate or f"run {fit.run_id if fit else 0}"
    options = study.predictor.with_replicas(plan.replicas or 1).options
    config = RunConfig(simulate=name, engine=options, policy=study.engine.found)
    progress.begin_stage(_STORING)
    cost = None if study.cost.estimate else study.cost.model_copy(update={"noise": 0})
    result = run_recipe(
        recipe,
        history,
        replace(config, cost=cost),
        progress,
        kind="capacity",
        also_measure=goal_metrics(study.goal),
    )
    progress.stop_if_cancelled()
    return result
