"""Parses tuning goals and SLO limits written in plain English."""

import re

from engine_bridge.protocol.errors import BadInput, unknown
from engine_bridge.support.times import unit_seconds
from engine_bridge.telemetry.limits import Limit
from engine_bridge.telemetry.metrics import FAMILIES, GOODPUT, METRICS, USER_LATENCIES
from recipes.results.tuning import Goal

EXAMPLE_LIMITS = "TTFT p99 under 2 s and ITL p99 under 100 ms"
DEFAULT_GOAL = f"most goodput with {EXAMPLE_LIMITS}"

_HIGHEST = r"most|max|maximum|maximi[sz]e|highest"
_LOWEST = r"least|min|minimum|minimi[sz]e|lowest|shortest|fewest"
_OBJECTIVE = re.compile(rf"(?:the )?(?:(?:({_HIGHEST})|({_LOWEST})|best) )?(.+)")
_CEILING = r"under|below|within|at most|less than|no more than|up to|<=?|≤"
_FLOOR = r"over|above|at least|more than|no less than|>=?|≥"
_LIMIT = re.compile(
    rf"(?P<metric>.+?) ?(?:is |of |stays )?(?:(?P<ceiling>{_CEILING})|{_FLOOR}) ?"
    r"(?P<number>\d[\d.,]*|\.\d+) ?(?P<unit>[a-z%/ ]*)"
)
_JOINS = re.compile(
    r"(?:(?:,(?!\d)|;|\b(?:with|and|while|keeping|subject to|such that|where|but)\b) ?)+"
)
_SYNONYMS = {
    "time to first token": "ttft",
    "time per output token": "tpot",
    "inter token latency": "itl",
    "end to end latency": "e2e",
    "median": "p50",
    "worst": "max",
    "maximum": "max",
}
# For each unit of a metric but times, the units that a limit may be written in.
_UNITS: dict[str, dict[str, float]] = {
    "tok/s": dict.fromkeys(("tok/s", "tokens/s", "tokens per second", "tokens a second", ""), 1),
    "req/s": dict.fromkeys(("req/s", "qps", "requests/s", "requests per second", ""), 1),
    "share": {"%": 0.01},
}


def _words(text: str) -> frozenset[str]:
    text = re.sub(r"[_-]", " ", text.lower())
    for synonym, word in _SYNONYMS.items():
        text = text.replace(synonym, word)
    return frozenset(text.split()) - {"a", "an", "the"}


_TUNABLE = {
    name: metric
    for name, metric in METRICS.items()
    if metric.better and not metric.is_wall_clock and metric.unit != "bytes"
}
_BY_WORDS = {
    _words(spelling): name for name, metric in _TUNABLE.items() for spelling in (name, metric.label)
}


def parse_goal(text: str) -> Goal:
    """Read a goal in plain words, such as DEFAULT_GOAL."""
    clauses = [part.strip() for part in _JOINS.split(" ".join(text.lower().split()).rstrip("."))]
    clauses = [clause for clause in clauses if clause]
    try:
        if not clauses:
            raise ValueError("it is empty")
        only_limits = _LIMIT.fullmatch(clauses[0]) is not None
        objective = GOODPUT[0] if only_limits else _objective(clauses.pop(0))
        limits = tuple(map(_limit, clauses))
        for index, limit in enumerate(limits):
            if any(other.metric == limit.metric for other in limits[:index]):
                raise ValueError(f"{METRICS[limit.metric].label} is limited twice")
    except ValueError as error:
        raise BadInput(
            f'cannot read the goal: {error}. A goal reads like "{DEFAULT_GOAL}"'
        ) from None
    return Goal(objective, limits)


def parse_limits(text: str) -> tuple[Limit, ...]:
    """Parse the text of `--slo`, which has limits and no objective."""
    goal = parse_goal(text)
    if not goal.limits or goal.objective not in GOODPUT:
        raise BadInput(f'give only limits, such as "{EXAMPLE_LIMITS}", not {text!r:.80}')
    return goal.limits


def goal_with_limits(goal: str | None, slo: str | None) -> Goal | None:
    """The goal that `--goal` and `--slo` make together, if either is given."""
    if slo is None:
        return None if goal is None else parse_goal(goal)
    limits, stated = parse_limits(slo), Goal(GOODPUT[0]) if goal is None else parse_goal(goal)
    if twice := {each.metric for each in limits} & {each.metric for each in stated.limits}:
        raise BadInput(f"{METRICS[min(twice)].label} is limited by both --goal and --slo")
    return Goal(stated.objective, stated.limits + limits)


def _metric(text: str) -> str:
    words = _words(text)
    if name := _BY_WORDS.get(words):
        return name
    for family, kind in FAMILIES.items():
        if (
            family != "schedule"
            and _words(kind.label) < words
            and len(level := words - _words(kind.label)) == 1
        ):
            name = f"{family}_{min(level).replace('.', '_')}_ms"
            if name in METRICS:
                return name
    if latency := next((name.upper() for name in USER_LATENCIES if name in words), None):
        raise ValueError(f"{text!r:.40} must be {latency} max, or a percentile such as p95")
    labels = [metric.label.lower() for metric in _TUNABLE.values()]
    raise ValueError(unknown("metric", text[:40], labels))


def _objective(clause: str) -> str:
    parts = _OBJECTIVE.fullmatch(clause)
    assert parts is not None
    name = _metric(parts[3])
    better = METRICS[name].better
    if parts[2 if better == "higher" else 1]:
        raise ValueError(f"{clause!r:.40} asks for the worst: {better} is better")
    return name


def _limit(clause: str) -> Limit:
    if not (parts := _LIMIT.fullmatch(clause)):
        raise ValueError(f'{clause!r:.60} is not a limit such as "TTFT p99 under 2 s"')
    name, is_ceiling = _metric(parts["metric"]), bool(parts["ceiling"])
    metric = METRICS[name]
    if is_ceiling != (metric.better == "lower"):
        raise ValueError(f"{clause!r:.60} limits the good side: {metric.better} is better")
    units, unit = _UNITS.get(metric.unit, {"": 1}), parts["unit"].strip()
    if own_seconds := unit_seconds(metric.unit):
        units = {each: unit_seconds(each) / own_seconds for each in ("ms", "s", "min", unit)}
    if not units.get(unit):
        known = " or ".join(filter(None, list(units)[:3])) or "none"
        raise ValueError(f"{clause!r:.60} needs a unit that fits {metric.label}: {known}")
    if not re.fullmatch(r"\d{0,12}(\.\d+|,\d\d?)?", number := parts["number"]):
        raise ValueError(f"write {number:.20} with a decimal point and no thousands mark")
    value = float(number.replace(",", ".")) * units[unit]
    if value < 1e-3 and metric.unit:
        raise ValueError(f"{clause!r:.60} needs a limit above 0")
    return Limit(name, value, is_ceiling)
