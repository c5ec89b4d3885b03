"""The fit of a `StepCurve` to timed steps.

The straight terms are tried first, and the curve bends only where the steps show that it does.
Errors count relative to a group's time, and a few wild timings do not pull the fit to themselves.
"""

from collections.abc import Collection
from math import ceil
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from engine_bridge.step.curve import Points, SeenRange, StepCurve, interpolate
from engine_bridge.step.least_squares import non_negative_fit
from engine_bridge.step.timings import Floats, Timings
from engine_bridge.step.work import TERMS, StepWork

_EXACT = 1e-6  # a mean error that is only rounding
_STRAIGHT_ENOUGH = 0.01
_BEND_GAIN = 0.1  # how much of the error a richer shape must remove to be believed
_GRAPH_SIZES = (128, 256, 512, 1024)  # after which a step's time may jump
_USUAL_ERROR = 0.03  # a larger one counts as its size, and not as its square
_LEAST_ARITHMETIC = 0.25


class _Solved(NamedTuple):
    costs: Floats
    predicted_ms: Floats
    error: float  # the weighted mean of the relative errors


def fit_curve(timings: Timings, terms: Collection[str] = TERMS, rounds: int = 2) -> StepCurve:
    """Straight terms that are not among `terms` stay 0. More `rounds` bear more wild timings."""
    if not len(timings.times_ms):
        return StepCurve()
    straight = timings.by_group(timings.amounts) * [term in terms for term in TERMS]
    line = _solve(straight, timings, rounds)
    curve = StepCurve(*line.costs.tolist())
    if line.error > _STRAIGHT_ENOUGH:
        knots = _knots(timings.tokens)
        columns = np.hstack([straight, timings.by_group(_ramps(timings.tokens, knots))])
        columns[:, TERMS.index("prefill_token_ms")] = 0  # the ramps take its place
        bent = _solve(columns, timings, rounds)
        unexplained = 1 - (len(knots) - 1) / len(columns)  # each ramp can explain a group away
        if bent.error < line.error * (1 - _BEND_GAIN) * unexplained:
            curve = _bent_curve(bent.costs, knots)
    curve = replace(curve, seen=_seen(timings))
    if line.error < _EXACT and curve.prefill_token_ms > _EXACT:
        return curve
    return _extended(curve, int(timings.tokens.max()))


def _solve(columns: Floats, timings: Timings, rounds: int, start: Floats | None = None) -> _Solved:
    """Huber's regression on relative errors, from the times that an earlier fit predicted."""
    times, predicted = timings.times_ms, timings.times_ms if start is None else start
    for _ in range(rounds):
        # Errors relative to the measured time alone would favour a model that is too fast.
        scale = np.maximum(predicted, times / 2)
        errors = np.maximum(np.abs(predicted - times) / scale, _USUAL_ERROR)
        rows = np.sqrt(timings.weights / errors) / scale
        costs = non_negative_fit(columns * rows[:, None], times * rows)
        predicted = columns @ costs
        misses = np.abs(predicted - times) / np.maximum(predicted, times)
        if misses.max() < _USUAL_ERROR:
            break
    return _Solved(costs, predicted, float(misses @ timings.weights / timings.weights.sum()))


def _knots(tokens: Floats) -> Floats:
    """The largest step seen up to each power of two, and the smallest after each graph size."""
    sizes = np.sort(tokens)
    powers = 2 ** np.arange(int(sizes[-1]).bit_length() + 1)
    below = sizes.searchsorted(powers, "right") - 1
    above = sizes.searchsorted(_GRAPH_SIZES, "right")
    return np.array(sorted(set(sizes[np.r_[0, below, above].clip(0, len(sizes) - 1)].tolist())))


def _ramps(tokens: Floats, knots: Floats) -> Floats:
    """For each step, the share that it has climbed of each rise from one knot to the next."""
    return ((tokens[:, None] - knots[:-1]) / np.diff(knots)).clip(0, 1)


def _bent_curve(costs: Floats, knots: Floats) -> StepCurve:
    heights = [0.0, *costs[len(TERMS) :].cumsum().tolist()]
    points = tuple(zip(map(int, knots), heights, strict=True))
    return replace(StepCurve(*costs[: len(TERMS)].tolist()), tokens_ms=points)


def _seen(timings: Timings) -> SeenRange:
    most = dict(zip(TERMS, map(ceil, timings.amounts.max(axis=0).tolist()), strict=True))
    return SeenRange(
        most["prefill_token_ms"],
        most["decode_ms"],
        most["decode_context_ms"],
        most["prefill_context_ms"],
    )


def _extended(curve: StepCurve, largest: int) -> StepCurve:
    """Beyond the largest step seen, a step is bound by arithmetic, so each token costs the same.

    That cost is the slope of the last doubling. It is no more than the largest step's mean cost a
    token, and no flat part lasts for ever: it is at least a share of that mean.
    """
    if not (curve.seen and curve.seen.prefill_tokens) or largest < 2:
        return curve
    points: Points = curve.tokens_ms or ((largest, 0.0),)
    half, height = largest // 2, points[-1][1]
    slope = (height - interpolate(points, half)) / (largest - half) + curve.prefill_token_ms
    mean = curve.device_ms(StepWork(0, 0, 1, largest)) / largest
    rise = (min(max(slope, _LEAST_ARITHMETIC * mean), mean) - curve.prefill_token_ms) * largest
    if not curve.tokens_ms and rise < _EXACT:
        return curve
    return replace(curve, tokens_ms=(*points, (2 * largest, height + max(rise, 0.0))))
