"""A policy's "prices": large regressions in metrics that the goal does not name."""

from collections.abc import Mapping, Sequence
from typing import Any

from engine_bridge.protocol.policy import spell_assignments
from engine_bridge.telemetry.metrics import METRICS
from engine_bridge.telemetry.window import Metrics
from recipes.kinds.tuning.goals import RATE, goal_metrics
from recipes.results.figures import price_words
from recipes.results.tuning import Capacity, Goal, Price

_MUCH_LONGER, _MUCH_SLOWER, _UNACCEPTABLE = 1.25, 1.1, 3.0
STALL = "stall_max_ms"
# The metrics checked for regressions. Each maps to another that, if reported, makes it redundant.
_WATCHED = {
    STALL: None,
    "itl_max_ms": STALL,
    "itl_p99_ms": None,
    "tpot_p99_ms": None,
    "ttft_p99_ms": None,
    "ttft_max_ms": "ttft_p99_ms",
    "e2e_p99_ms": None,
    "output_tokens_per_s": None,
}
# A change may well lengthen the usual token gap to cure the longest, so only that one counts here.
_CAN_BE_UNACCEPTABLE: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((STALL, "itl_max_ms"), ("stall", "itl", "tpot")),
    **dict.fromkeys(("ttft_p99_ms", "ttft_max_ms"), ("ttft", "e2e")),
    "output_tokens_per_s": (),
}


def prices(goal: Goal, before: Sequence[Metrics], after: Sequence[Metrics]) -> list[Price]:
    """The regressions from `before` to `after`, which hold each cell's metrics. Each is taken from
    the worst cell."""
    stated, found = goal_metrics(goal), dict[str, Price]()
    for metric, twin in _WATCHED.items():
        if metric in stated or twin in found:
            continue
        each = [
            Price(metric, old, new)
            for theirs, ours in zip(before, after, strict=True)
            if (old := theirs.get(metric)) and (new := ours.get(metric))
        ]
        much = _MUCH_SLOWER if METRICS[metric].better == "higher" else _MUCH_LONGER
        if each and _times_worse(worst := max(each, key=_times_worse)) > much:
            found[metric] = worst
    return list(found.values())


def capacity_prices(before: Sequence[Capacity], after: Sequence[Capacity]) -> list[Price]:
    each = [
        Price(RATE, old.requests_per_s, new.requests_per_s or 0.0)
        for old, new in zip(before, after, strict=True)
        if old.requests_per_s
    ]
    return [p for p in sorted(each, key=_times_worse)[-1:] if _times_worse(p) > _MUCH_SLOWER]


def is_unacceptable(goal: Goal, price: Price) -> bool:
    """Whether a regression is too large for any gain to justify. If the goal limits a similar
    latency, it is measured against that limit too."""
    if price.metric not in _CAN_BE_UNACCEPTABLE:
        return False
    alike = _CAN_BE_UNACCEPTABLE[price.metric]
    accepted = [e.value for e in goal.limits if e.is_ceiling and e.definition.family in alike]
    reference = max([price.current, *accepted])
    return _times_worse(Price(price.metric, reference, price.value)) > _UNACCEPTABLE


def price_warnings(change: Mapping[str, Any], found: Sequence[Price]) -> list[str]:
    if not found:
        return []
    return [f"{spell_assignments(change)} has a price: it takes {price_words(found)}."]


def _times_worse(price: Price) -> float:
    if METRICS[price.metric].better == "higher":
        return price.current / price.value if price.value else float("inf")
    return price.value / price.current
