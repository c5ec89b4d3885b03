"""Judges criteria. One passes or fails only if its whole interval is on one side of its limit."""

import math
from collections.abc import Callable
from dataclasses import replace

from engine_bridge.support.display import number, percent
from recipes.analysis.comparisons import Pairing, is_exact
from recipes.analysis.intervals import MOST_REPEATS, Estimate, level
from recipes.results.metrics import METRICS
from recipes.results.runs import VALIDITY, Check, Trial, Verdict
from recipes.schema.recipe import Criterion

_ROUNDING = 1e-9

_Judgement = tuple[Verdict, str, int | None]  # with its reason, and the repeats that it needs


def relative_check(criterion: Criterion, pairing: Pairing, tail: float) -> Check:
    margin = criterion.allowed_margin
    if criterion.expect == "better":
        expect = f"better by {margin * 100:g}%" if margin else "better"
    else:
        expect = f"no worse within {margin * 100:g}%"
    judgement = _against_baseline(criterion, pairing, tail)
    return _check(pairing.trials[0], criterion.metric, expect, judgement)


def absolute_check(criterion: Criterion, trials: list[Trial], tail: float) -> Check:
    bounds = (("at least", criterion.min), ("at most", criterion.max))
    expect = " and ".join(f"{word} {bound:g}" for word, bound in bounds if bound is not None)
    return _check(trials[0], criterion.metric, expect, _against_bounds(criterion, trials, tail))


def validity_check(trials: list[Trial]) -> Check | None:
    """The check that a negative control is invalid, or that reports another's invalid trials."""
    invalid = [trial for trial in trials if not trial.valid]
    judgement: _Judgement
    if not trials[0].expected_invalid:
        if not invalid:
            return None
        reason = f"{len(invalid)} of {len(trials)} trials are invalid"
        return _check(trials[0], VALIDITY, "valid", ("invalid", reason, None))
    if len(invalid) == len(trials):
        judgement = "pass", "the negative control is invalid, as it should be", None
    else:
        judgement = "fail", "the negative control came out valid", None
    return _check(trials[0], VALIDITY, "invalid", judgement)


def _check(trial: Trial, metric: str, expect: str, judgement: _Judgement) -> Check:
    verdict, reason, repeats = judgement
    if metric != VALIDITY:
        reason = f"{METRICS[metric].label}, expected {expect}: {reason}"
    return Check(
        cell=trial.cell,
        arm=trial.arm,
        metric=metric,
        expect=expect,
        verdict=verdict,
        reason=reason,
        repeats_needed=repeats,
    )


def _against_baseline(criterion: Criterion, pairing: Pairing, tail: float) -> _Judgement:
    if not pairing.pairs:
        if all(trial.valid for trial in pairing.baseline + pairing.trials):
            return "inconclusive", f"{pairing.baseline_name} has no trial to compare with", None
        return "invalid", f"no repeat is valid both here and in {pairing.baseline_name}", None
    if (change := pairing.change(criterion.metric)) is None:
        return "inconclusive", "it was not measured on both sides", None
    margin = criterion.allowed_margin
    least_gain = margin + _ROUNDING if criterion.expect == "better" else -margin - _ROUNDING
    higher = METRICS[criterion.metric].better == "higher"
    allowed = (least_gain, math.inf) if higher else (-math.inf, -least_gain)
    verdict, reason, repeats = _judge(replace(change[2], tail=tail), allowed, _signed)
    if (
        verdict == "pass"
        and criterion.expect == "better"
        and criterion.metric == pairing.misleading
    ):
        return "inconclusive", f"{reason}, but only as the arms wrote unequal outputs", None
    lost = sum(_lost(new) - _lost(old) for old, new in pairing.pairs)
    if verdict == "pass" and lost > 0 and METRICS[criterion.metric].unit in ("ms", "s"):
        cause = f"{reason}, but it leaves out {lost:g} more requests that did not complete"
        return "inconclusive", cause, None
    return verdict, reason, repeats


def _against_bounds(criterion: Criterion, trials: list[Trial], tail: float) -> _Judgement:
    valid = [trial for trial in trials if trial.valid]
    values = [v for trial in valid if (v := trial.metrics.get(criterion.metric)) is not None]
    if not valid:
        return "invalid", "no trial is valid", None
    if not values:
        return "inconclusive", "it was not measured", None
    allowed = (
        -math.inf if criterion.min is None else criterion.min,
        math.inf if criterion.max is None else criterion.max,
    )
    estimate = level(values, exact=is_exact(valid, criterion.metric))
    return _judge(replace(estimate, tail=tail), allowed, number)


def _judge(
    estimate: Estimate, allowed: tuple[float, float], show: Callable[[float], str]
) -> _Judgement:
    figures = show(estimate.value)
    if estimate.interval is None:
        repeats = estimate.repeats_to_clear(0)
        return "inconclusive", f"{figures} from one trial; it needs {repeats} repeats", repeats
    low, high = estimate.interval
    if low < high:
        figures += f" ({show(low)} to {show(high)})"
    if allowed[0] <= low and high <= allowed[1]:
        return "pass", figures, None
    if high < allowed[0] or low > allowed[1]:
        return "fail", figures, None
    limits = [limit for limit in allowed if math.isfinite(limit)]
    repeats = estimate.repeats_to_clear(min(limits, key=lambda x: abs(x - estimate.value)))
    need = f"about {repeats}" if repeats else f"over {MOST_REPEATS}"
    return "inconclusive", f"{figures} spans the limit; it needs {need} repeats", repeats


def _signed(change: float) -> str:
    if math.isinf(change):
        return "up from 0" if change > 0 else "0"
    return percent(change, signed=True)


def _lost(trial: Trial) -> float:
    metrics = trial.metrics
    return (metrics["requests"] or 0) - (metrics["completed"] or 0) - (metrics["cancelled"] or 0)
