"""What steps cost on this engine, as measured. The measurements outlive policy switches."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from operator import mul
from typing import NamedTuple

import numpy as np

from engine_bridge.protocol.events import StepEvent
from engine_bridge.step.work import TERMS, StepWork, attended

ROUNDING = 1e-6  # keeps a fit's last digit from tipping a whole number over

_KEPT_STEPS = 16
_REFIT_STEPS = 16
_FEW_STEPS = 4
_ONE_PAUSE_AMONG = 10
_PROFILE = -1  # the start-up profile's steps count as a size of their own, and so are kept
_AVERAGE_WEIGHT = 0.2
_DRAFT_WEIGHT = 0.05
_FAR_TOO_SHORT, _USUAL_ERROR, _REWEIGHTINGS = 1.25, 0.02, 8


@dataclass(frozen=True)
class PromptCost:
    """The cost of prefill beside the present decodes, in milliseconds."""

    overhead: float  # of a mixed step, without its prompt tokens
    per_token: float
    per_context: float  # what a prompt token adds for each token before it

    def work(self, start: int, count: float) -> float:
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
        self.drafts_per_decode = 0.0  # moving averages
        self.tokens_per_decode = 1.0
        # Steps of one size cannot tell overhead from cost per token, and would soon crowd the
        # others out. So each power of two of prompt tokens keeps its own latest steps.
        self._by_size: defaultdict[int, deque[tuple[StepWork, float]]] = defaultdict(
            lambda: deque(maxlen=_KEPT_STEPS)
        )
        self._rows: dict[int, np.ndarray] = {}  # of the sizes that have had no step since a fit
        self._latest_prefills: deque[tuple[tuple[float, ...], float]] = deque(maxlen=_KEPT_STEPS)
        self._terms: list[float] = []
        self._steps_to_refit = 0

    def observe(self, step: StepEvent) -> None:
        self.add(StepWork.of_event(step), step.duration_ms)
        if (step.draft_tokens or self.drafts_per_decode) and (decodes := step.decode_reqs):
            drafts, tokens = step.draft_tokens / decodes, step.decode_tokens / decodes
            self.drafts_per_decode += _DRAFT_WEIGHT * (drafts - self.drafts_per_decode)
            self.tokens_per_decode += _DRAFT_WEIGHT * (tokens - self.tokens_per_decode)

    def observe_decodes(self, steps: Sequence[StepEvent]) -> None:
        """As `observe` on each of these steps, which have no prompt tokens and no drafts."""
        kept = self._by_size[0]
        among_first = len(kept) < _FEW_STEPS
        kept.extend(
            [
                (StepWork(step.decode_reqs, step.decode_context_tokens), step.duration_ms)
                for step in steps[-_KEPT_STEPS:]
            ]
        )
        self.decode_step_ms = steps[-1].duration_ms
        self._rows.pop(0, None)
        self._steps_to_refit -= _REFIT_STEPS if among_first else len(steps)

    def add(self, work: StepWork, duration_ms: float, *, profile: bool = False) -> None:
        if not (tokens := work.prefill_tokens):
            self.decode_step_ms = duration_ms
        elif tokens == work.prompts:
            return  # a cached prompt's one token is computed as a decode is
        else:
            self.prefill_step_ms = duration_ms
            weight = 1 if profile or not self.prompt_token_ms else _AVERAGE_WEIGHT
            self.prompt_token_ms += weight * (duration_ms / tokens - self.prompt_token_ms)
            self._latest_prefills.append((work.amounts(), duration_ms))
        size = _PROFILE if profile else tokens.bit_length()
        (kept := self._by_size[size]).append((work, duration_ms))
        self._rows.pop(size, None)
        # The first steps of a size teach the most.
        self._steps_to_refit -= 1 if len(kept) > _FEW_STEPS else _REFIT_STEPS

    def fit(self) -> list[float]:
        """The cost of each of TERMS, from the kept steps. It takes a fraction of a millisecond."""
        if not self._by_size:
            return [0.0] * len(TERMS)
        for size in self._by_size.keys() - self._rows.keys():
            kept = self._by_size[size]
            # Each size has an equal say, once it has a few steps.
            say = max(len(kept), _FEW_STEPS) ** -0.5
            self._rows[size] = np.array([(*work.amounts(), ms, say) for work, ms in kept], float)
        samples = np.concatenate([self._rows[size] for size in self._by_size])
        amounts, times, weights = samples[:, :-2], np.maximum(samples[:, -2], 1e-9), samples[:, -1]
        # Errors count relative to the step.
        costs = _non_negative_fit(amounts / times[:, None] * weights[:, None], weights)
        # One step that was timed far too short would pull least squares to itself. Then the fit
        # is reweighted toward least absolute errors, which follows the majority.
        outlier = (amounts @ costs > _FAR_TOO_SHORT * times).any()
        for _ in range(_REWEIGHTINGS if outlier else 0):
            scale = np.maximum(predicted := amounts @ costs, times)
            errors = np.maximum(np.abs(predicted - times) / scale, _USUAL_ERROR)
            rows = weights / scale / np.sqrt(errors)
            costs = _non_negative_fit(amounts * rows[:, None], times * rows)
            if (np.abs(amounts @ costs - predicted) < _USUAL_ERROR * scale).all():
                break
        return costs

    def drain_s(self, running_left: list[int], waiting: Backlog, seats: int) -> float:
        """The time until idle at the latest steps' speed, if every request runs to max_tokens."""
        at_once = min(seats, len(running_left) + waiting.requests) or 1
        steps = (sum(running_left) + waiting.tokens_left) / at_once
        steps = max(max(running_left, default=0), steps) / self.tokens_per_decode
        return (steps * self.decode_step_ms + waiting.prompt_tokens * self.prompt_token_ms) / 1000

    def prompt_cost(self, decodes: int, decode_context: int, draft_tokens: int = 0) -> PromptCost:
        base, decode, context, prefill_base, per_token, per_context, draft = self._recent_fit()
        overhead = base + decode * decodes + context * decode_context + prefill_base
        if not (per_token or per_context):  # noise has swamped the fit, or it is empty
            per_token = self.prompt_token_ms
        return PromptCost(overhead + draft * draft_tokens, per_token, per_context)

    def overrun(self, least_ms: float) -> float:
        """How many times their fitted time the slowest of the latest steps with prompt tokens took.

        Steps under `least_ms` scatter more, and do not count. Nor does one pause among many steps.
        """
        terms = self._recent_fit()
        ratios = sorted(
            ms / fitted
            for amounts, ms in self._latest_prefills
            if ms >= least_ms and (fitted := sum(map(mul, amounts, terms)))
        )
        return ratios[-1 - len(ratios) // _ONE_PAUSE_AMONG] if ratios else 1.0

    def draft_price(self, decodes: int, decode_context: int) -> float:
        """The tokens that these decodes usually yield in the time that one more draft takes."""
        base, decode, context, *_, draft = self._recent_fit()
        each_ms = decode + draft * self.drafts_per_decode
        step_ms = base + each_ms * decodes + context * decode_context
        return draft * decodes * self.tokens_per_decode / step_ms if step_ms else 0.0

    def _recent_fit(self) -> list[float]:
        if self._steps_to_refit <= 0:
            self._terms, self._steps_to_refit = self.fit(), _REFIT_STEPS
        return self._terms


def _non_negative_fit(terms: np.ndarray, targets: np.ndarray) -> list[float]:
    """Least squares, without the terms that would come out negative.

    scipy's would do, but importing it would add half a second to every engine's start.
    """
    scale = np.sqrt((terms * terms).sum(axis=0))
    kept, costs = scale.nonzero()[0].tolist(), [0.0] * len(scale)
    while kept:
        weights = np.linalg.lstsq(terms[:, kept] / scale[kept], targets, rcond=None)[0].tolist()
        if (least := min(weights)) >= 0:
            for term, weight in zip(kept, weights, strict=True):
                costs[term] = weight / float(scale[term])
            break
        del kept[weights.index(least)]
    return costs
