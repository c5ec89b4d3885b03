"""What steps cost on this engine, as measured. The measurements outlive policy switches."""

from collections import defaultdict, deque
from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple

import numpy as np

from engine_bridge.protocol.events import StepEvent
from engine_bridge.step.work import TERMS, StepWork, attended

_KEPT_STEPS = 16
_FEW_STEPS = 4
_PROFILE = -1  # the start-up profile's steps count as a size of their own, and so are kept
_AVERAGE_WEIGHT = 0.2
_FAR_TOO_SHORT, _USUAL_ERROR, _REWEIGHTINGS = 1.25, 0.02, 8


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


class Backlog(NamedTuple):
    requests: int  # that wait for a seat
    tokens_left: int  # of their output
    prompt_tokens: int  # still to compute, also of started prompts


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

    def fit(self) -> list[float]:
        """The cost of each of TERMS, from the kept steps. It takes a fraction of a millisecond."""
        kept = list(self._by_size.values())
        rows = [(*work.amounts(), ms) for size in kept for work, ms in size]
        samples = np.array(rows, float).reshape(-1, len(TERMS) + 1)
        # Each size has an equal say, once it has a few steps. Errors count relative to the step.
        weights = np.array([max(len(size), _FEW_STEPS) ** -0.5 for size in kept for _ in size])
        amounts, times = samples[:, :-1], np.maximum(samples[:, -1], 1e-9)
        costs = _non_negative_fit(amounts / times[:, None] * weights[:, None], weights)
        # One step that was timed far too short would pull least squares to itself. Then the fit
        # is reweighted toward least absolute errors, which follows the majority.
        outlier = (amounts @ costs > _FAR_TOO_SHORT * times).any()
        for _ in range(_REWEIGHTINGS if outlier else 0):
            scale = np.maximum(predicted := amounts @ costs, times)
            errors = np.maximum(np.abs(predicted - times) / scale, _USUAL_ERROR)
            rows = weights / scale / np.sqrt(errors)
            costs = _non_negative_fit(amounts * rows[:, None], times * rows)
        return costs

    def drain_s(self, running_left: list[int], waiting: Backlog, seats: int) -> float:
        """The time until idle at the latest steps' speed, if every request runs to max_tokens."""
        at_once = min(seats, len(running_left) + waiting.requests) or 1
        steps = (sum(running_left) + waiting.tokens_left) / at_once
        steps = max(max(running_left, default=0), steps)
        return (steps * self.decode_step_ms + waiting.prompt_tokens * self.prompt_token_ms) / 1000

    def prompt_cost(self, decodes: int, decode_context: int) -> PromptCost:
        """From a new fit, so ask once for each prompt."""
        base, decode, context, prefill_base, per_token, per_context = self.fit()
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
