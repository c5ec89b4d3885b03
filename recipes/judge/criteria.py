"""Judges criteria. One passes or fails only if its whole interval is on one side of its limit."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from engine_bridge.support.display import milliseconds, number, percent
from engine_bridge.telemetry.limits import Limit, LimitStatus
from engine_bridge.telemetry.metrics import METRICS
from recipes.judge.comparisons import Pairing, is_exact
from recipes.judge.intervals import MOST_REPEATS, Estimate, level
from recipes.load.schema.recipe import Criterion
from recipes.results.runs import VALIDITY, Check, Trial, Verdict

_ROUNDING = 1e-9


class _Judgement(NamedTuple):
    verdict: Verdict
    reason: str
    repeats: int | None = None  # the repeats that would settle the verdict
    needs: str = ""  # those repeats in words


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


def limit_check(cell: str, arm: str, standing: LimitStatus) -> Check:
    """The check of an SLO limit on live traffic, judged by samples since it has no repeats."""
    limit, samples, misses = standing.limit, standing.samples, standing.misses
    verdict: Verdict = "pass" if standing.met else "inconclusive"
    found = "it was not measured"
    if standing.hung_ms:
        found = f"open requests made no progress for {milliseconds(standing.hung_ms)}"
    elif samples:
        how = "were longer or were lost" if standing.lost else "were longer"
        found = (
            f"{min(misses, samples):,} of {samples:,} ({percent(min(misses / samples, 1))}) {how}"
        )
    expect = f"at most {milliseconds(limit.value)}"
    return Check(
        cell=cell,
        arm=arm,
        metric=limit.metric,
        expect=expect,
        verdict="fail" if standing.is_surely_broken else verdict,
        reason=f"{limit.definition.label}, expected {expect}: {found}",
    )


def validity_check(trials: list[Trial]) -> Check | None:
    """The check that a negative control is invalid, or that reports another's invalid trials."""
    invalid = [trial for trial in trials if not trial.valid]
    if not trials[0].expected_invalid:
        if not invalid:
            return None
        reason = f"{len(invalid)} of {len(trials)} trials are invalid"
        return _check(trials[0], VALIDITY, "valid", _Judgement("invalid", reason))
    if len(invalid) == len(trials):
        judgement = _Judgement("pass", "the negative control is invalid, as it should be")
    else:
        judgement = _Judgement("fail", "the negative control came out valid")
    return _check(trials[0], VALIDITY, "invalid", judgement)


def _check(trial: Trial, metric: str, expect: str, judgement: _Judgement) -> Check:
    verdict, reason, repeats, needs = judgement
    if metric != VALIDITY:
        reason = f"{METRICS[metric].label}, expected {expect}: {reason}"
    return Check(
        cell=trial.cell,
        arm=trial.arm,
        metric=metric,
        expect=expect,
        verdict=verdict,
        reason=f"{reason}; it needs {needs} repeats" if needs else reason,
        repeats_needed=repeats,
        summary=reason if needs else "",
    )


def _against_baseline(criterion: Criterion, pairing: Pairing, tail: float) -> _Judgement:
    if not pairing.pairs:
        if all(trial.valid for trial in pairing.baseline + pairing.trials):
            return _Judgement(
                "inconclusive", f"{pairing.baseline_name} has no trial to compare with"
            )
        return _Judgement("invalid", f"no repeat is valid both here and in {pairing.baseline_name}")
    if (change := pairing.change(criterion.metric)) is None:
        return _Judgement("inconclusive", "it was not measured on both sides")
    margin = criterion.allowed_margin
    least_gain = margin + _ROUNDING if criterion.expect == "better" else -margin - _ROUNDING
    higher = METRICS[criterion.metric].better == "higher"
    allowed = (least_gain, math.inf) if higher else (-math.inf, -least_gain)
    judgement = _judge(replace(change[2], tail=tail), allowed, _signed)
    verdict, reason = judgement[:2]
    if (
        verdict == "pass"
        and criterion.expect == "better"
        and criterion.metric == pairing.misleading
    ):
        return _Judgement("inconclusive", f"{reason}, but only as the arms wrote unequal outputs")
    lost = sum(new.lost - old.lost for old, new in pairing.pairs)
    if verdict == "pass" and lost > 0 and METRICS[criterion.metric].unit in ("ms", "s"):
        cause = f"{reason}, but it leaves out {lost:g} more requests that did not complete"
        return _Judgement("inconclusive", cause)
    return judgement


def _against_bounds(criterion: Criterion, trials: list[Trial], tail: float) -> _Judgement:
    valid = [trial for trial in trials if trial.valid]
    values = [v for trial in valid if (v := trial.metrics.get(criterion.metric)) is not None]
    if not valid:
        return _Judgement("invalid", "no trial is valid")
    if criterion.max is not None:
        limit = Limit(criterion.metric, criterion.max)
        if all(limit.is_broken_by_losses(trial.metrics) for trial in valid):
            lost = sum(trial.lost for trial in valid)
            return _Judgement("fail", f"{lost:g} requests were lost, and each of them misses it")
    if not values:
        return _Judgement("inconclusive", "it was not measured")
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
        return _Judgement("inconclusive", f"{figures} from one trial", repeats, str(repeats))
    low, high = estimate.interval
    if low < high:
        figures += f" ({show(low)} to {show(high)})"
    if allowed[0] <= low and high <= allowed[1]:
        return _Judgement("pass", figures)
    if high < allowed[0] or low > allowed[1]:
        return _Judgement("fail", figures)
    limits = [limit for limit in allowed if math.isfinite(limit)]
    repeats = estimate.repeats_to_clear(min(limits, key=lambda x: abs(x - estimate.value)))
    need = f"about {repeats}" if repeats else f"over {MOST_REPEATS}"
    return _Judgement("inconclusive", f"{figures} spans the limit", repeats, need)


def _signed(change: float) -> str:
    if math.isinf(change):
        return "up from 0" if change > 0 else "0"
    return percent(change, signed=True)
