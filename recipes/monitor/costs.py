"""What a watched engine's steps cost, fitted from its events only when a remedy needs it."""

from collections import defaultdict, deque
from collections.abc import Sequence
from math import inf

from engine_bridge.protocol.events import StepEvent
from engine_bridge.step.curve import StepCurve
from engine_bridge.step.work import TERMS, StepWork

_KEPT_OF_A_SIZE = 24
_DECODE_STEPS_APART = 16  # neighbours are alike, and teach nothing
_SMALL_STEP_TOKENS = 256  # only a step this small tells whether there is a floor
_REFIT_GROWTH = 1.25
_REFIT_S = 60.0


class WatchedCosts:
    """Keeps one replica's latest steps of each size, so that paced steps do not crowd out whole
    chunks. A fit takes about 20 ms, and is made again only once there is something to learn."""

    def __init__(self) -> None:
        self._by_size: defaultdict[int, deque[StepEvent]] = defaultdict(
            lambda: deque(maxlen=_KEPT_OF_A_SIZE)
        )  # the sizes of decode-only steps are negated
        self._prompt_steps, self._now = 0, 0.0
        self._curve: StepCurve | None = None
        self._fitted_steps, self._fitted_sizes, self._fitted_at = 0, 0, -inf

    def add(self, step: StepEvent) -> None:
        """Its launch may be booked later, as its time is read only for a fit."""
        if step.prefill_tokens:
            self._by_size[(step.prefill_tokens + step.decode_reqs).bit_length()].append(step)
            self._prompt_steps, self._now = self._prompt_steps + 1, step.time
        elif step.decode_reqs:
            kept = self._by_size[-step.decode_reqs.bit_length()]
            if not kept or step.step % _DECODE_STEPS_APART == 0:
                kept.append(step)

    @property
    def curve(self) -> StepCurve | None:
        """None until a step with prompt tokens has ended."""
        if self._prompt_steps and (
            self._prompt_steps >= _REFIT_GROWTH * self._fitted_steps
            or len(self._by_size) > self._fitted_sizes
            or self._now >= self._fitted_at + _REFIT_S
        ):
            self._curve = fit_steps(self.steps)
            self._fitted_steps, self._fitted_sizes = self._prompt_steps, len(self._by_size)
            self._fitted_at = self._now
        return self._curve

    @property
    def steps(self) -> list[StepEvent]:
        return [step for kept in self._by_size.values() for step in kept]


def fit_steps(steps: Sequence[StepEvent], *, thorough: bool = True) -> StepCurve:
    from engine_bridge.step.curve_fit import fit_curve  # numpy is slow to import
    from engine_bridge.step.timings import TimedGroup, Timings

    timings = Timings.of([TimedGroup((StepWork.of_event(s),), s.work_ms) for s in steps])
    if any(0 < step.prefill_tokens <= _SMALL_STEP_TOKENS for step in steps):
        return fit_curve(timings, thorough=thorough)
    return fit_curve(timings, set(TERMS) - {"prefill_base_ms"})
