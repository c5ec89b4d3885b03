"""What steps cost on this engine, as measured. It outlives policy switches."""

from collections import deque
from dataclasses import dataclass
from math import sqrt

import numpy as np

from engine_bridge.core.plan import Plan

_KEPT_STEPS = 64
_AVERAGE_WEIGHT = 0.2

# 1, decodes, their context, 1 if there is a prompt, its tokens, their context; then the time.
Sample = tuple[float, float, float, float, float, float, float]


def attended(start: int, count: int) -> float:
    """The summed context of `count` prompt tokens from position `start`."""
    return count * (start + count / 2)


@dataclass(frozen=True)
class PromptCost:
    """The cost of prefill beside the present decodes, in milliseconds."""

    overhead: float  # of a mixed step, without its prompt tokens
    per_token: float
    per_context: float  # what a prompt token adds for each token before it

    def work(self, start: int, count: int) -> float:
        return self.per_token * count + self.per_context * attended(start, count)

    def tokens_within(self, start: int, work: float) -> float:
        """The inverse of `work`."""
        first = self.per_token + self.per_context * start
        return 2 * work / (first + sqrt(first**2 + 2 * self.per_context * work))


class MeasuredCosts:
    def __init__(self) -> None:
        self.decode_step_ms = 0.0  # the latest step of each kind
        self.prefill_step_ms = 0.0
        self.prompt_token_ms = 0.0  # a moving average of whole steps over their prompt tokens
        # Live steps are often all of one size, which cannot tell overhead from cost per token.
        # The start-up profile can, so it is kept for good.
        self._profile: list[Sample] = []
        self._decodes: deque[Sample] = deque(maxlen=_KEPT_STEPS)
        self._prefills: deque[Sample] = deque(maxlen=_KEPT_STEPS)

    def observe(self, plan: Plan, duration_ms: float, *, profile: bool = False) -> None:
        tokens, context = 0, 0.0
        for prefill in plan.prefills:
            tokens += prefill.count
            context += attended(prefill.start, prefill.count)
        decodes = len(plan.decodes)
        sample = (1, decodes, sum(plan.positions), bool(tokens), tokens, context, duration_ms)
        (self._profile if profile else self._prefills if tokens else self._decodes).append(sample)
        if not tokens:
            self.decode_step_ms = duration_ms
        elif tokens > len(plan.prefills):  # a cached prompt's one token says nothing of prefill
            self.prefill_step_ms = duration_ms
            weight = 1 if profile or not self.prompt_token_ms else _AVERAGE_WEIGHT
            self.prompt_token_ms += weight * (duration_ms / tokens - self.prompt_token_ms)

    def prompt_cost(self, decodes: int, decode_context: int) -> PromptCost:
        """Fit the recent steps. It takes a fraction of a millisecond: ask once for each prompt."""
        samples = np.array([*self._profile, *self._decodes, *self._prefills], dtype=float)
        samples = samples.reshape(-1, 7)
        samples = samples[samples[:, -1] > 0]
        # Relative errors, so that long steps and slow outliers do not drown the short ones.
        base, decode, context, prefill_base, per_token, per_context = _fit_to_one(
            samples[:, :-1] / samples[:, -1:]
        )
        overhead = base + decode * decodes + context * decode_context + prefill_base
        return PromptCost(overhead, per_token, per_context)


def _fit_to_one(terms: np.ndarray) -> list[float]:
    """Non-negative weights whose sum over each row is nearest to 1.

    scipy has this, but importing it would add half a second to every engine's start.
    """
    scale = np.linalg.norm(terms, axis=0)
    kept = scale > 0
    weights = np.zeros(len(scale))
    while kept.any():
        weights[:] = 0
        weights[kept] = np.linalg.lstsq(terms[:, kept] / scale[kept], np.ones(len(terms)))[0]
        if weights.min() >= 0:
            break
        kept[weights.argmin()] = False
    return [float(w / s) if w > 0 else 0.0 for w, s in zip(weights, scale, strict=True)]
