"""The deciding metrics: the few that advice rests on, chosen before any result is seen."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from engine_bridge.telemetry.metrics import METRICS
from engine_bridge.telemetry.window import LOSSES
from recipes.load.schema import InjectCell, Recipe
from recipes.results.runs import Trial

COUNTS_FROM = 0.02  # the smallest change that counts as a gain or a loss
TOLERATED = 0.05  # a possible change below this size is no reason for a rerun
COMPLETION = "completed_share"
_COMPLETION_COUNTS_FROM = 0.001

_USUAL = ("output_tokens_per_s", "goodput_per_s", "ttft_p50_ms", "itl_p99_ms")
# An inject cell's throughput counts a background that is cut off at no fixed length.
_OF_INJECTION = ("decode_tokens_per_s", "itl_p99_ms", "injected_ttft_p50_ms")
_OF_WHOLE_INJECT_CELL = ("duration_s", "itl_p99_ms", "injected_ttft_p50_ms")
_WITHOUT_CLIENT = ("prefill_tokens_per_s", "decode_tokens_per_s", "stall_p99_ms")


class DecidingMetric(NamedTuple):
    """A metric, and the sizes of change in it that matter, as fractions."""

    metric: str
    margin: float = 0.0  # the loss that a criterion allows
    # A maximum or far tail: too noisy to wait for, but watched, as a policy may trade it for p99.
    extreme: bool = False

    @property
    def counts_from(self) -> float:
        if self.metric == COMPLETION:
            return _COMPLETION_COUNTS_FROM
        return TOLERATED if self.extreme else COUNTS_FROM

    @property
    def tolerated(self) -> float:
        """The size of change that advice may leave unresolved without asking for a rerun."""
        return max(self.margin, 5 * TOLERATED if self.extreme else TOLERATED)


def deciders(
    recipe: Recipe | None, cell: str, arm: str, trials: Sequence[Trial], limited: Iterable[str] = ()
) -> list[DecidingMetric]:
    """The deciding metrics for one arm and cell: the recipe's `decide_by`, or else the defaults
    plus the metrics of its criteria and the `limited` ones.

    `trials` come from both sides and show only what was measured. A count of lost requests is added
    if any trial has some, and the completion rate if it differs between trials.
    """
    measured = {name for t in trials for name, value in t.metrics.items() if value is not None}
    rules = [rule for rule in recipe.criteria if rule.covers(cell, arm)] if recipe else []
    if recipe and recipe.decide_by:
        found = _named(recipe.decide_by)
    else:
        found = _usual(recipe, cell, measured)
        found |= _named(name for name in limited if name in measured and name not in found)
        found |= _named(rule.metric for rule in rules if METRICS[rule.metric].better)
    found |= _named(name for name in LOSSES if any(t.metrics.get(name) for t in trials))
    if len({trial.metrics.get(COMPLETION) for trial in trials} - {None}) > 1:
        found |= _named([COMPLETION])
    margins = {rule.metric: rule.allowed_margin for rule in rules if rule.expect == "no_worse"}
    return [each._replace(margin=margins.get(name, 0.0)) for name, each in found.items()]


def _usual(recipe: Recipe | None, cell: str, measured: set[str]) -> dict[str, DecidingMetric]:
    if "injected_ttft_p50_ms" in measured:
        injecting = [c for c in recipe.cells if isinstance(c, InjectCell)] if recipe else []
        whole = any(each.name == cell and each.window == "all" for each in injecting)
        return _named(_OF_WHOLE_INJECT_CELL if whole else _OF_INJECTION, "itl_max_ms")
    if measured & {"ttft_p50_ms", "itl_p99_ms"}:
        return _named(_USUAL, "ttft_p99_ms", "itl_max_ms")
    return _named(_WITHOUT_CLIENT, "stall_max_ms")


def _named(metrics: Iterable[str], *extremes: str) -> dict[str, DecidingMetric]:
    found = {metric: DecidingMetric(metric) for metric in metrics}
    return found | {metric: DecidingMetric(metric, extreme=True) for metric in extremes}
