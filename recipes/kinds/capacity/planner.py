"""Capacity planning: finds the best policy, its latency at each rate and the replicas needed, and
stores a simulation of that replica set as a run."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from engine_bridge.protocol.errors import BadInput, unknown
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy, spell_assignments
from engine_bridge.telemetry.limits import Limit
from engine_bridge.telemetry.window import Metrics
from recipes.kinds.capacity.parallel_sizes import best_size, configs_to_compare
from recipes.kinds.capacity.sizing import Sizer, Sizing
from recipes.kinds.capacity.workload import SEARCHED, SizedTraffic
from recipes.kinds.recipe import run_recipe
from recipes.kinds.tuning.engine import TunedEngine
from recipes.kinds.tuning.goals import RATE, goal_metrics, goal_of_cells, with_slo, worst_usage
from recipes.kinds.tuning.prediction import STEADY_REQUESTS, TrialSpec
from recipes.kinds.tuning.prices import price_warnings, prices
from recipes.kinds.tuning.rates import Rates, rate_at
from recipes.kinds.tuning.search import Search
from recipes.kinds.tuning.space import change_between
from recipes.kinds.tuning.study import Study, rated
from recipes.kinds.tuning.traffic import MOST_REQUESTS, Traffic
from recipes.load.schema import Cell, Recipe
from recipes.results.capacity import (
    Alternative,
    AlternativeKind,
    CapacityPlan,
    CurvePoint,
    ParallelSize,
)
from recipes.results.runs import CURRENT_ARM, RunResult, name_matches
from recipes.results.tuning import Goal, Launch
from recipes.runner.progress import ProgressReporter, Stage
from recipes.runner.testbed import RunConfig
from storage.history import History

_CURVE_LOADS = (0.25, 0.5, 0.75, 1.0, 1.1, 1.25)  # of the highest rate
_FEW_CURVE_LOADS = (0.5, 1.0, 1.2)  # where trials take long
_MOST_TAIL = 2.0  # times by which the end of a short trial may lower its throughput
_COARSE = 5  # rates are then found to within this many levels
_STOCK_GAIN = 0.05  # in the highest rate, for which a change of flags is worth a restart
_PLUG_IN_GAIN = 0.1  # in the highest rate, for which the plug-in is worth its installation
_OF_A_REPLICA_SET = {"replicas", "lockstep", "share_timings"}
_STORING = Stage(0.92, 0.99, "Storing", paced=True)
_CALIBRATED = 0.2  # of the progress bar
_FARTHEST = 2.0  # a curve ends at this many times its policy's highest rate
_FEWEST_WAVES = 3  # of requests through the batch slots, for a trial to be long enough


@dataclass(frozen=True, kw_only=True)
class CapacityOptions:
    limits: tuple[Limit, ...] | None = None  # by default the cell's `slo`, as for `tune`
    cell: str | None = None
    offered_qps: float | None = None  # in place of the workload's own rate
    speed: float | None = None  # multiplies that rate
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
        configs = configs_to_compare(config, engine)
        engines = (
            [engine]
            if configs == [config]
            else [TunedEngine(traffic, history, each, options.policy, progress) for each in configs]
        )
        studies = [Study(traffic, goal, each, history) for each in engines]
    start = _CALIBRATED if studies[0].calibration else 0.0
    marks = [start + (_STORING.start - start) * n / len(studies) for n in range(len(studies) + 1)]
    plans, cells, sizes = [], [], []
    for study, span in zip(studies, pairwise(marks), strict=True):
        study.predictor = study.predictor.with_replicas(1)
        busiest = _busiest(study, traffic.cells)
        workload = SizedTraffic.of(busiest, study.predictor, options.offered_qps, options.speed)
        plan, cell = _Planner(study, workload, Stage(*span)).plan(traffic.recipe.name)
        plans.append(plan)
        cells.append(cell)
        sizes.append(_size(study, workload, plan))
    best = best_size(sizes)
    study, plan = studies[best], plans[best]
    plan.gpus, plan.sizes = sizes[best].gpus, sizes if len(sizes) > 1 else []
    progress.begin_stage(_STORING)
    result = _store(study, traffic, cells[best], plan, history)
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


def _cards(study: Study) -> int:
    return study.cost.estimate.tensor_parallel_size if study.cost.estimate else 1


def _size(study: Study, workload: SizedTraffic, plan: CapacityPlan) -> ParallelSize:
    cards, too_long = _cards(study), workload.longer_than(study.cost.max_model_len, study.predictor)
    return ParallelSize(
        tensor_parallel_size=cards,
        max_qps=plan.max_qps,
        replicas=plan.replicas,
        gpus=plan.replicas and plan.replicas * cards,
        clipped=too_long,
    )


class _Planner:
    def __init__(self, study: Study, workload: SizedTraffic, span: Stage) -> None:
        self._study = study
        self._workload = workload
        self._is_small = workload.requests <= STEADY_REQUESTS
        sample, stretch = (min(workload.requests, n) for n in (SEARCHED, MOST_REQUESTS))
        whole = workload.requests if workload.is_long else 0
        # About how many requests each stage simulates.
        self._efforts = {
            "Searching": (200 if self._is_small else 35) * sample,
            "Counting replicas": 9 * stretch,
            "Checking": 3 * whole,
            "Finding the highest rate": 9 * stretch,
            "Drawing the curve": 3 * stretch,
        }
        ends = [*accumulate(self._efforts.values(), initial=0)]
        marks = [span.start + (span.end - span.start) * end / ends[-1] for end in ends]
        label = f"{cards} cards" if (cards := _cards(study)) > 1 else ""
        self._stages = {
            name: Stage(*own, label, paced=True)
            for name, own in zip(self._efforts, pairwise(marks), strict=True)
        }

    def _begin(self, name: str, topic: str = "") -> None:
        self._study.engine.progress.begin_stage(self._stages[name])
        self._study.begin(topic or name, self._efforts[name])

    def _rates(self, cell: Cell) -> Rates:
        study, workload = self._study, self._workload
        if self._is_small:
            return study.rates(cell)
        return Rates(study.predictor, cell, study.goal, 0.0, workload.trace_qps, _COARSE)

    def plan(self, name: str) -> tuple[CapacityPlan, Cell]:
        """The plan, and the cell to store: at the offered rate, or else at the highest."""
        study, workload, current = self._study, self._workload, self._study.current
        search, rates = self._search()
        best = next((score.policy for score in search.winners(1)), current)
        stock = search.stock.policy if search.stock else best
        found = {p: search.score(p).metrics[RATE] or 0.0 for p in (stock, best, current)}
        if 0 < found[stock] <= (1 + _STOCK_GAIN) * found[current]:
            stock = current
            found = {current: found[current]} | found  # the first wins a tie in replicas
        if workload.offered_qps:
            self._begin("Counting replicas")
            sizer = Sizer(study, workload, rates, partial(self._begin, "Checking"))
            sizing = sizer.size(list(found), best, found[best])
        else:
            pays = found[best] > (1 + _PLUG_IN_GAIN) * found[stock]
            sizing = Sizing(best if pays else stock, workload.stretch)
        policy, change = sizing.policy, change_between(current, sizing.policy)
        self._begin("Finding the highest rate")
        rates.find_edges([current, policy])
        highest = {each: rates.highest(each) for each in (current, policy)}
        max_qps = highest[policy]
        top = max_qps or rate_at(rates.ceiling(policy))
        self._begin("Drawing the curve")
        curves = _curves(study, rates, self._curve_loads(policy, top, highest[current]))
        before, after = ([p.metrics for p in curves[e] if p.qps == top] for e in (current, policy))
        paid = prices(study.goal, before, after)
        _note_doubts(study, workload, after[0], max_qps)
        answered = sizing.replicas if workload.offered_qps else max_qps
        kinds: dict[Policy, AlternativeKind] = {}
        if search.stock:
            kinds = {best: "stock" if study.is_stock(best) else "plug-in", stock: "stock"}
        kinds[current] = "current"
        plan = CapacityPlan(
            workload=name,
            limits=study.goal.limits,
            max_qps=max_qps,
            offered_qps=workload.offered_qps,
            replicas=sizing.replicas,
            policy=policy.model_dump(),
            change=change,
            command=study.command(policy) if max_qps or sizing.replicas else None,
            prices=paid,
            warnings=price_warnings(change, paid),
            curve=curves[policy],
            current_max_qps=highest[current],
            current_curve=curves[current],
            fleets=sizing.fleets,
            searched=len(search.tried),
            cost=study.cost.model_dump(mode="json", exclude_unset=True),
            calibration=study.calibration,
            notes=study.notes,
            target=study.engine.target,
            launch=self._launch(sizing) if answered else None,
            requests=workload.requests,
            has_sessions=study.has_sessions,
            deciding=sizing.misses,
            within_error=sizing.within_error,
            counts_are_exact=not workload.is_long,
            round_robin_replicas=sizing.round_robin,
            alternatives=[
                Alternative(
                    kind=kind,
                    change=change_between(current, other),
                    replicas=sizing.counts.get(other),
                    gain=found[other] / found[policy] - 1 if found.get(policy) else None,
                )
                for other, kind in kinds.items()
                if other != policy and answered
            ],
        )
        return plan, sizing.cell if workload.offered_qps else rates.at_rate(top)

    def _search(self) -> tuple[Search, Rates]:
        """The search on the sample, and the stretch's rates, which start from what it found."""
        study, workload = self._study, self._workload
        study.engine.progress.begin_stage(self._stages["Searching"])
        on_sample, rates = self._rates(workload.sample), self._rates(workload.stretch)
        if workload.sample != workload.stretch:
            study.begin("Searching", self._efforts["Searching"])
            short, steady = (
                each.at_once(study.current).metrics[RATE] for each in (on_sample, rates)
            )
            on_sample.ceiling_factor = min(max((steady or 0) / (short or 1), 1.0), _MOST_TAIL)
        search = study.search_capacity(
            on_sample, self._efforts["Searching"], brief=not self._is_small
        )
        if workload.sample == workload.stretch:
            return search, on_sample
        edges = {policy: on_sample.edge(policy) for policy in search.scores}
        rates.hints = {policy: edge[0] for policy, edge in edges.items() if edge}
        return search, rates

    def _curve_loads(
        self, policy: Policy, top: float, current_qps: float | None
    ) -> dict[Policy, set[float]]:
        """The rates at which the current policy and the advised one are drawn."""
        current, offered = self._study.current, self._workload.offered_qps
        shares = _CURVE_LOADS if self._workload.requests <= SEARCHED else _FEW_CURVE_LOADS
        loads = {float(f"{top * share:.3g}") for share in shares}
        if shares == _FEW_CURVE_LOADS:
            return {current: {current_qps or top, top}} | {policy: loads}
        loads |= {current_qps or top}
        loads |= {offered} if offered and offered <= _FARTHEST * top else set()
        near = {qps for qps in loads if qps <= _FARTHEST * (current_qps or 0)}
        return {current: near | {min(loads), top} | ({offered or top} & loads)} | {policy: loads}

    def _launch(self, sizing: Sizing) -> Launch:
        study = self._study
        one = EngineOptions.parse(
            study.engine.options.model_dump(exclude_unset=True, exclude=_OF_A_REPLICA_SET)
        )
        if sizing.exact_chunk:
            study.notes.append(
                "the plug-in keeps decodes out of `chunk`. Stock vLLM counts them in "
                "--max-num-batched-tokens, and might then need another replica"
            )
        return study.launch(sizing.policy, one, exact_chunk=sizing.exact_chunk)


def _curves(
    study: Study, rates: Rates, loads: dict[Policy, set[float]]
) -> dict[Policy, list[CurvePoint]]:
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


def _note_doubts(
    study: Study, workload: SizedTraffic, metrics: Metrics, max_qps: float | None
) -> None:
    if workload.is_long:
        study.notes.append(
            f"the count is checked on all {workload.requests:,} requests. One replica's rate, its "
            f"curve and the stored run are of the {'heaviest' if workload.trace_qps else 'first'} "
            f"{MOST_REQUESTS:,}, with rates given as the mean of the whole"
        )
    requests, running = int(metrics["requests"] or 0), int(metrics["peak_running"] or 0)
    if max_qps and requests < max(STEADY_REQUESTS, _FEWEST_WAVES * running):
        study.notes.append(
            f"the rate is rough: it rests on {requests:,} requests, of which {running:,} ran at "
            "once. A longer workload gives a surer one"
        )
    if study.engine.target == "vllm" and not study.engine.simulate:
        study.notes.append(
            "a replica is a server like the recorded one, and `gpus` counts each as one card: keep "
            "its other flags, and multiply by its parallel size"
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
