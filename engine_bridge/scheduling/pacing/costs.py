"""What steps cost on this engine, as measured. The measurements outlive policy switches."""

from collections import defaultdict, deque
from dataclasses import dataclass
from math import sqrt

import numpy as np

from engine_bridge.protocol.events import StepEvent
from engine_bridge.step.work import TERMS, StepWork, attended

_KEPT_STEPS = 16
_FEW_STEPS = 4
_PROFILE = -1  # the start-up profile's steps count as a size of their own, and so are kept
_AVERAGE_WEIGHT = 0.2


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
        # Steps of one size cannot tell overhead from cost per token, and would soon crowd the
        # others out. So each power of two of prompt tokens keeps its own latest steps.
        self._by_size: defaultdict[int, deque[tuple[StepWork, float]]] = defaultdict(
            lambda: deque(maxlen=_KEPT_STEPS)
        )

    def observe(self, step: StepEvent) -> None:
        self.add(StepWork.of_event(step), step.duration_ms)

    def add(self, work: StepWork, duration_ms: float, *, profile: bool = False) -> None:
        if not (tokens := work.prefill_tokens):
            self.decode_step_ms = duration_ms
        elif tokens == work.prompts:
            return  # a cached prompt's one token is computed as a decode is
        else:
            self.prefill_step_ms = duration_ms
            weight = 1 if profile or not self.prompt_token_ms else _AVERAGE_WEIGHT
            self.prompt_token_ms += weight * (duration_ms / tokens - self.prompt_token_ms)
        self._by_size[_PROFILE if profile else tokens.bit_length()].append((work, duration_ms))

    def prompt_cost(self, decodes: int, decode_context: int) -> PromptCost:
        """Fit the kept steps. A fit takes a fraction of a millisecond: make one for each prompt."""
        kept = list(self._by_size.values())
        rows = [(*work.amounts(), ms) for size in kept for work, ms in size]
        samples = np.array(rows, float).reshape(-1, len(TERMS) + 1)
        # Each size has an equal say, once it has a few steps. Errors count relative to the step.
        weights = np.array([max(len(size), _FEW_STEPS) ** -0.5 for size in kept for _ in size])
        terms = samples[:, :-1] / np.maximum(samples[:, -1:], 1e-9)
        base, decode, context, prefill_base, per_token, per_context = _non_negative_fit(
            terms * weights[:, None], weights
        )
        overhead = base + decode * decodes + context * decode_context + prefill_base
        return PromptCost(overhead, per_token, per_context)


def _non_negative_fit(terms: np.ndarray, targets: np.ndarray) -> list[float]:
    """Least squares, without the terms that would come out negative.

    scipy's would do, but importing it would add half a second to every engine's start.
    """
    scale = np.linalg.norm(terms, axis=0)
    kept = scale > 0
    weights = np.zeros(len(scale))
    while kept.any():
        weights[:] = 0
        weights[kept] = np.linalg.lstsq(terms[:, kept] / scale[kept], targets, rcond=None)[0]
        if weights.min() >= 0:
            break
        kept[weights.argmin()] = False
    return [float(w / s) if w > 0 else 0.0 for w, s in zip(weights, scale, strict=True)]
