"""Tuning goals: the default goal, its metrics, and how near a result comes to its limits."""

from collections.abc import Sequence
from statistics import fmean

from engine_bridge.protocol.errors import BadInput
from engine_bridge.telemetry.limits import Limit
from engine_bridge.telemetry.metrics import GOODPUT, METRICS
from engine_bridge.telemetry.window import Metrics
from recipes.judge.goals import DEFAULT_GOAL, parse_goal
from recipes.load.schema import Cell, Slo
from recipes.results.tuning import Goal

RATE = "requests_per_s"

_TTFT_KEYS = {"ttft_ms", "ttft_ms_per_token"}


def goal_of_cells(cells: Sequence[Cell]) -> Goal:
    """The goal where none is given: the first cell's `slo` at p99, or else DEFAULT_GOAL."""
    slo = next((cell.slo for cell in cells if cell.slo), Slo())
    # A limit that grows with the prompt is no percentile's, so 99% of requests must meet theirs.
    own = slo.model_dump(exclude_none=True, exclude=_TTFT_KEYS if slo.ttft_ms_per_token else None)
    limits = [Limit(key.replace("_ms", "_p99_ms"), value) for key, value in own.items()]
    if slo.ttft_ms_per_token:
        limits.append(Limit("goodput_share", 0.99, is_ceiling=False))
    return Goal(GOODPUT[0], tuple(limits)) if limits else parse_goal(DEFAULT_GOAL)


def with_slo(cell: Cell, goal: Goal) -> Cell:
    """The cell with the goal's latency limits as its `slo`, by which goodput is counted."""
    limits: dict[str, float] = {}
    for limit in goal.limits:
        if (key := f"{limit.definition.family}_ms") in Slo.model_fields:
            limits[key] = max(limit.value, limits.get(key, 0))
    replaced = _TTFT_KEYS if "ttft_ms" in limits else None
    own = cell.slo.model_dump(exclude_none=True, exclude=replaced) if cell.slo else {}
    if own or limits:
        return cell.model_copy(update={"slo": Slo(**(own | limits))})
    if {*goal_metrics(goal)} & {*GOODPUT}:
        raise BadInput(f'goodput needs latency limits, as in "{DEFAULT_GOAL}", or a cell with slo')
    return cell


def gap_limit_ms(goal: Goal) -> float | None:
    """The goal's tightest limit on a token gap or a stall step."""
    gaps = (limit for limit in goal.limits if limit.definition.family in ("itl", "stall"))
    return min((limit.value for limit in gaps if limit.is_ceiling), default=None)


def goal_metrics(goal: Goal) -> list[str]:
    return list(dict.fromkeys([goal.objective, *(limit.metric for limit in goal.limits)]))


def front_metrics(goal: Goal) -> tuple[str, str]:
    """The Pareto front's two axes: the goal's first two limits, or its one limit and its objective.

    A goal of the highest rate puts every policy at a limit, so the rate is plotted against stalls.
    """
    limited = [limit.metric for limit in goal.limits]
    if goal.objective == RATE and limited:
        return "stall_max_ms", RATE
    spare = ("itl_p99_ms", "output_tokens_per_s")
    across, up, *_ = dict.fromkeys([*limited, goal.objective, *spare])
    return across, up


def searched_metrics(goal: Goal) -> list[str]:
    return list(dict.fromkeys([*goal_metrics(goal), *front_metrics(goal), "peak_running"]))


def load_limits(goal: Goal) -> Goal:
    """The limits that more load can break. A floor on throughput fails at low rates instead."""
    limits = (
        limit for limit in goal.limits if limit.is_ceiling or limit.definition.unit == "share"
    )
    return Goal(goal.objective, tuple(limits))


def summed_up(goal: Goal, cells: Sequence[Metrics], metrics: Sequence[str]) -> Metrics:
    """Several cells as one: the worst of each limited metric, and the mean of any other."""
    worst = {limit.metric: max if limit.is_ceiling else min for limit in goal.limits}
    found = {name: [v for cell in cells if (v := cell.get(name)) is not None] for name in metrics}
    return {name: worst.get(name, fmean)(each) if each else None for name, each in found.items()}


def worst_usage(goal: Goal, metrics: Metrics) -> float:
    return max((limit.usage(metrics) for limit in goal.limits), default=0.0)


def may_compete(goal: Goal, metrics: Metrics, current: Metrics) -> bool:
    """Whether a policy that misses a limit can still win on the objective. Goodput counts the
    limits itself, but is no reason to stray further from them than the current policy does."""
    return goal.objective in GOODPUT and worst_usage(goal, metrics) <= worst_usage(goal, current)


def signed_value(metric: str, metrics: Metrics) -> float:
    """The metric's value, signed so that more is better."""
    value = metrics.get(metric) or 0.0
    return value if METRICS[metric].better == "higher" else -value
