"""The fit of a `StepCurve` to timed steps.

The straight terms are tried first, and a richer shape is kept only where the steps show it. Errors
count relative to a group's time, and a few wild timings do not pull the fit to themselves.
"""

from collections.abc import Collection, Iterator
from itertools import accumulate
from math import ceil
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from engine_bridge.step.curve import Points, SeenRange, StepCurve, interpolate
from engine_bridge.step.least_squares import non_negative_fit
from engine_bridge.step.pipeline import LAUNCH_TAIL
from engine_bridge.step.timings import Floats, Timings
from engine_bridge.step.work import TERMS, StepWork

_EXACT = 1e-6  # a mean error that is only rounding
_STRAIGHT_ENOUGH = 0.01
_LEAST_GAIN = 0.05  # how much of the error a richer shape must remove to be believed
_FLOOR_ALLOWANCE = 1.15
# A floor is at least this many times the device's time for its smallest step. One under all prompt
# steps must stand out more, or it would take the place of `prefill_base_ms`.
_LEAST_JUMP, _LEAST_PROMPT_JUMP = 1.25, 2.5
_CLEAR_OF_FLOOR = 1.5
_GRAPH_SIZES = (128, 256, 512, 1024)  # after which a step's time may jump
_KNEES = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192)
# A larger error counts as its size, and not as its square. Queues grow by the mean time of steps,
# so a fit that has enough of them to bear it takes in all but the wildest.
_QUICK_ERROR, _THOROUGH_ERROR = 0.03, 0.25
_LEAST_ARITHMETIC = 0.25
_QUICK_ROUNDS, _THOROUGH_ROUNDS, _LAUNCH_ROUNDS = 2, 6, 8
_STEPS_FOLLOWED = 4  # how far back a launch's wait for the device is followed


class _Solved(NamedTuple):
    costs: Floats
    predicted_ms: Floats
    error: float  # the weighted mean of the relative errors


class _Shape(NamedTuple):
    curve: StepCurve
    error: float


def fit_curve(
    timings: Timings, terms: Collection[str] = TERMS, *, thorough: bool = False
) -> StepCurve:
    """Straight terms that are not among `terms` stay 0.

    The quick fit takes a fraction of a millisecond. A `thorough` one bears more wild timings, and
    also tries a knee in the decodes, and launch floors in place of the curve's jumps.
    """
    if not len(timings.times_ms):
        return StepCurve()
    fit = _Fit(timings, terms, thorough)
    best = straight = fit.line()
    if thorough and best.error > _EXACT:
        best = straight = _better(best, *fit.knees())
    if best.error > (_EXACT if thorough else _STRAIGHT_ENOUGH):
        best = _better(best, fit.bent())
    if thorough and best.error > _EXACT:
        # A floor is the simpler account of a jump, so it need only do about as well.
        floored = _better(straight, *fit.floors())
        if floored is not straight and floored.error < best.error * _FLOOR_ALLOWANCE:
            best = floored
    curve = replace(best.curve, seen=_seen(timings))
    if best.error < _EXACT and curve.prefill_token_ms > _EXACT:
        return curve
    return _extended(curve, int(fit.tokens.max()))


def predicted_ms(curve: StepCurve, timings: Timings) -> Floats:
    """Each group's time on that curve."""
    works = [StepWork.of_amounts(amounts) for amounts in timings.amounts.tolist()]
    device_ms = np.array(list(map(curve.device_ms, works)))
    launch_ms = np.array(list(map(curve.floor_ms, works)))
    hidden_ms = _hidden_ms(device_ms, launch_ms, timings)
    return timings.by_group(np.maximum(device_ms, launch_ms - hidden_ms))


def _better(known: _Shape, *richer: _Shape) -> _Shape:
    best = min(richer, key=attrgetter("error"), default=known)
    return best if best.error < known.error * (1 - _LEAST_GAIN) else known


class _Fit:
    """The shapes that a curve can take, each fitted to the same steps."""

    def __init__(self, timings: Timings, terms: Collection[str], thorough: bool) -> None:
        self._timings = timings
        self._rounds = _THOROUGH_ROUNDS if thorough else _QUICK_ROUNDS
        self._usual_error = _THOROUGH_ERROR if thorough else _QUICK_ERROR
        self._straight = timings.amounts * [term in terms for term in TERMS]
        self.tokens = timings.tokens

    def line(self) -> _Shape:
        solved = self._solve(self._straight)
        return _Shape(StepCurve(*solved.costs.tolist()), solved.error)

    def knees(self) -> Iterator[_Shape]:
        """Curves with a knee: on a CPU, decoding turns compute-bound at some batch size."""
        decodes = self._straight[:, TERMS.index("decode_ms")]
        sizes = np.unique(decodes[decodes > 0])
        for knee in _KNEES:
            if min((sizes <= knee).sum(), (sizes > knee).sum()) >= 3:
                solved = self._solve(np.c_[self._straight, (decodes - knee).clip(0)])
                *straight, knee_ms = solved.costs.tolist()
                curve = replace(StepCurve(*straight), decode_knee=knee, decode_knee_ms=knee_ms)
                yield _Shape(curve, solved.error)

    def bent(self) -> _Shape:
        knots = _knots(self.tokens)
        solved = self._solve(self._bent_columns(knots))
        return _Shape(_bent_curve(solved.costs, knots), self._adjusted_error(solved.error, knots))

    def floors(self) -> Iterator[_Shape]:
        """A step too large for a graph has a floor. Where a graph covers only pieces of a step with
        prompt tokens, as in a hybrid model, those steps have a lower one."""
        prompts = self._timings.amount("prefill_base_ms") > 0
        tried: list[tuple[int, ...]] = [(0,)] if prompts.any() else []
        for graph_size in _GRAPH_SIZES:
            if (beyond := prompts & (self.tokens > graph_size)).any():
                tried.append((graph_size,))
                if (prompts & ~beyond).any():
                    tried.append((0, graph_size))
        return filter(None, map(self._floored, tried))

    def _floored(self, sizes: tuple[int, ...]) -> _Shape | None:
        """Alternates between fitting, and finding which steps their launch bounds. At first those
        are the smallest steps that have each floor. None if a floor turns out to be no jump.

        A floor hides the device's time, which is therefore taken to rise straight beneath it.
        """
        timings, tokens = self._timings, self.tokens
        prompts = timings.amount("prefill_base_ms") > 0
        rises = prompts[:, None] & (tokens[:, None] > sizes)
        smallest = [int(np.where(each, tokens, np.inf).argmin()) for each in rises.T]
        floored = rises[:, 0]
        launches = np.c_[rises, floored * self._straight[:, TERMS.index("decode_ms")]]
        bound = floored & (tokens <= 2 * tokens[smallest[-1]])
        hidden_ms, predicted = np.zeros(len(tokens)), None
        bends = _bends(tokens[~floored])
        for turn in range(_LAUNCH_ROUNDS):
            clear = tokens[~bound].max(initial=1)
            if turn >= _LAUNCH_ROUNDS // 2:  # the floors have settled, so it may bend above them
                clear = min(clear, _CLEAR_OF_FLOOR * tokens[bound].max(initial=0))
            knots = np.union1d(bends, _bends(tokens[~bound & (tokens >= clear)]))
            device = self._bent_columns(knots)
            if not sizes[0]:
                device[:, TERMS.index("prefill_base_ms")] = 0
            columns = np.hstack([device * ~bound[:, None], launches * bound[:, None]])
            saved_ms = timings.by_group(hidden_ms * bound)
            solved = self._solve(columns, _QUICK_ROUNDS, predicted, saved_ms)
            device_costs, floor_costs = np.split(solved.costs, [device.shape[1]])
            device_ms, launch_ms = device @ device_costs, launches @ floor_costs
            hidden_ms = _hidden_ms(device_ms, launch_ms, timings)
            bound = launch_ms - hidden_ms > device_ms
            predicted = timings.by_group(np.where(bound, launch_ms - hidden_ms, device_ms))
        *heights, decode_ms = floor_costs.tolist()
        floors = tuple(zip(sizes, accumulate(heights), strict=True))
        curve = _bent_curve(device_costs, knots)
        curve = replace(curve, launch_ms=floors, launch_decode_ms=decode_ms)
        for step, size in zip(smallest, sizes, strict=True):
            bare_ms = curve.device_ms(StepWork(0, 0, 1, int(tokens[step])))
            if launch_ms[step] < (_LEAST_JUMP if size else _LEAST_PROMPT_JUMP) * bare_ms:
                return None
        assert predicted is not None
        return _Shape(curve, self._adjusted_error(self._error(predicted), knots))

    def _bent_columns(self, knots: Floats) -> Floats:
        """Beside the straight terms: the share that each step has climbed of each rise from one
        knot to the next. The rises take the place of the cost of a prompt token."""
        climbed = ((self.tokens[:, None] - knots[:-1]) / np.diff(knots)).clip(0, 1)
        columns = np.hstack([self._straight, climbed])
        columns[:, TERMS.index("prefill_token_ms")] = 0
        return columns

    def _solve(
        self,
        by_step: Floats,
        rounds: int | None = None,
        predicted: Floats | None = None,
        hidden_ms: Floats | float = 0.0,
    ) -> _Solved:
        """Huber's regression on relative errors. `predicted` is by an earlier fit, and `hidden_ms`
        is what the groups take less than the sum of their columns."""
        columns, times = self._timings.by_group(by_step), self._timings.times_ms
        if predicted is None:
            predicted = times
        for _ in range(rounds or self._rounds):
            # Errors relative to the measured time alone would favour a model that is too fast.
            scale = np.maximum(predicted, times / 2)
            errors = np.maximum(np.abs(predicted - times) / scale, self._usual_error)
            rows = np.sqrt(self._timings.weights / errors) / scale
            costs = non_negative_fit(columns * rows[:, None], (times + hidden_ms) * rows)
            predicted = columns @ costs - hidden_ms
            if (np.abs(predicted - times) < _QUICK_ERROR * times).all():
                break
        return _Solved(costs, predicted, self._error(predicted))

    def _error(self, predicted: Floats) -> float:
        times, weights = self._timings.times_ms, self._timings.weights
        misses = np.abs(predicted - times) / np.maximum(predicted, times)
        return float(misses @ weights / weights.sum())

    def _adjusted_error(self, error: float, knots: Floats) -> float:
        """The error, corrected for degrees of freedom: each segment can explain one group away."""
        groups = len(self._timings.times_ms)
        unexplained = groups - len(knots) + 1
        return error * groups / unexplained if unexplained > 0 else np.inf


def _hidden_ms(device_ms: Floats, launch_ms: Floats, timings: Timings) -> Floats:
    """For each step, the part of its launch that overlapped the step before it. This is
    `StepPipeline`, for all steps at once."""
    tail_ms, firsts = LAUNCH_TAIL * launch_ms, timings.firsts
    beside_ms = np.zeros(len(device_ms))
    for _ in range(_STEPS_FOLLOWED):
        held_ms = (launch_ms - beside_ms).clip(0)  # by which it held up the result before it
        left_ms = np.maximum(device_ms - held_ms, tail_ms)
        beside_ms = np.roll(left_ms, 1)
        # A group of several that begins with a prompt step is from the middle of a series.
        beside_ms[firsts] = tail_ms[firsts] * (timings.sizes > 1)
    return beside_ms - tail_ms


def _bends(tokens: Floats) -> Floats:
    """The largest of these steps up to each power of two, and a step of one token."""
    sizes = np.sort(np.append(tokens, 1))
    return np.unique(sizes[_last_of_each_size(sizes)])


def _knots(tokens: Floats) -> Floats:
    """The largest step seen up to each power of two, and the smallest after each graph size."""
    sizes = np.sort(tokens)
    after_graphs = sizes.searchsorted(_GRAPH_SIZES, "right").clip(0, len(sizes) - 1)
    return np.unique(sizes[np.concatenate([[0], _last_of_each_size(sizes), after_graphs])])


def _last_of_each_size(sizes: Floats) -> NDArray[np.intp]:
    """The places, among sorted steps, of the largest up to each power of two."""
    powers = 2 ** np.arange(int(sizes[-1]).bit_length() + 1)
    return (sizes.searchsorted(powers, "right") - 1).clip(0)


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
    last, height = points[-1]  # short of the largest, where the larger steps were all on a floor
    slope = (height - interpolate(points, last // 2)) / (last - last // 2) + curve.prefill_token_ms
    mean = curve.step_ms(StepWork(0, 0, 1, largest)) / largest
    rise = (min(max(slope, _LEAST_ARITHMETIC * mean), mean) - curve.prefill_token_ms) * last
    if not curve.tokens_ms and rise < _EXACT:
        return curve
    return replace(curve, tokens_ms=(*points, (2 * last, height + max(rise, 0.0))))
