"""The pacing rules behind `prefill_compute_share`: a fixed share, and `auto`."""

from math import log, tanh

from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.reasons import Reason
from engine_bridge.protocol.status import Fairness
from engine_bridge.scheduling.pacing.costs import MeasuredCosts
from engine_bridge.scheduling.pacing.rule import Allowance, PacingRule, StepLoad


class ComputeShare(PacingRule):
    """Weighted fair queueing of step time between prefill and decode. Each side is charged its step
    time divided by its share, and the side that was charged less goes next."""

    def __init__(self, policy: Policy, costs: MeasuredCosts) -> None:
        super().__init__(policy, costs)
        setting = policy.prefill_compute_share
        self.share = setting if isinstance(setting, float) else AutoShare.START
        self._measured: set[bool] = set()  # whether each contended step so far had a prompt
        self._last_decode: StepEvent | None = None
        self._end_contention()

    def allowance(self, load: StepLoad) -> Allowance:
        self._measure_pressures(load)
        self._adapt(load.now)
        lead = self._prefill_lead
        if load.in_flight_prefill is not None:
            # The step in flight is not measured yet; the last of its kind stands in for it.
            prefill = load.in_flight_prefill
            guess = self.costs.prefill_step_ms if prefill else self.costs.decode_step_ms
            lead += self._charge(prefill, guess)
        if lead < 0:
            return Allowance(self.policy.chunk, Reason.PREFILL_TURN, self.share)
        return Allowance(0, Reason.DECODE_TURN, self.share)

    def observe(self, step: StepEvent) -> None:
        if not step.contended:
            self._end_contention()
            return
        self._prefill_lead += self._charge(step.prefill_tokens > 0, _time_ms(step))
        self._measured.add(step.prefill_tokens > 0)
        if not step.prefill_tokens:
            self._last_decode = step

    def fairness(self) -> Fairness:
        return Fairness(
            prefill_compute_share=self.policy.prefill_compute_share,
            effective_prefill_compute_share=self.share,
            decode_pressure=self._decode_pressure,
            prefill_pressure=self._prefill_pressure,
        )

    def _adapt(self, now: float) -> None:
        """A hook for AutoShare to move the share. A fixed share does nothing."""

    def _charge(self, prefill: bool, duration_ms: float) -> float:
        return duration_ms / self.share if prefill else -duration_ms / (1 - self.share)

    def _end_contention(self) -> None:
        self._prefill_lead = 0.0  # prefill's clock less decode's
        self._last_decode = None
        self._decode_pressure = self._prefill_pressure = 1.0

    def _measure_pressures(self, load: StepLoad) -> None:
        if (last := self._last_decode) and _time_ms(last) > 0:
            self._decode_pressure = max(1.0, (load.now - last.time) * 1000 / _time_ms(last))
        if (compute_ms := load.front.left * self.costs.prompt_token_ms) > 0:
            age_ms = (load.now - load.front.arrived_at) * 1000
            wholly_cached = load.front.uncached == 1
            self._prefill_pressure = 1.0 if wholly_cached else max(1.0, age_ms / compute_ms)


class AutoShare(ComputeShare):
    """Move the share slowly toward whichever side is under more pressure."""

    START = 0.4
    SWING = 0.4
    LOWEST = 0.2
    HIGHEST = 0.8
    HALF_LIFE_S = 2.0
    MOST_PER_S = 0.05
    LONGEST_INTERVAL_S = 2.0
    DEAD_BAND = 1.1

    _adapted_at: float | None = None

    def _adapt(self, now: float) -> None:
        before, self._adapted_at = self._adapted_at, now
        imbalance = log(self._prefill_pressure / self._decode_pressure)
        if before is None or len(self._measured) < 2 or abs(imbalance) <= log(self.DEAD_BAND):
            return
        elapsed = min(now - before, self.LONGEST_INTERVAL_S)
        target = _clamp(self.START + self.SWING * tanh(imbalance), self.LOWEST, self.HIGHEST)
        move = (target - self.share) * (1 - 0.5 ** (elapsed / self.HALF_LIFE_S))
        self.share += _clamp(move, -self.MOST_PER_S * elapsed, self.MOST_PER_S * elapsed)


def _time_ms(step: StepEvent) -> float:
    return step.duration_ms if step.execute_ms is None else step.execute_ms


def _clamp(value: float, low: float, high: float) -> float:
    return max(low, min(high, value))
