"""What a step costs. The pacer, the simulator, `calibrate` and the estimates all use this curve.

A step takes the longer of two times. The device's time is a curve in the step's tokens, flat while
reading the weights hides the arithmetic, plus straight terms for decodes, contexts and drafts. The
host's time to launch the step is a floor under it, which jumps where CUDA graphs end.
"""

from bisect import bisect_left
from collections.abc import Iterator
from math import inf

from msgspec import Struct

from engine_bridge.step.work import StepWork

Points = tuple[tuple[int, float], ...]  # tokens and milliseconds, in rising order

_ROUNDING_MS = 1e-7  # keeps a fit's last digit from costing a whole token


class SeenRange(Struct, frozen=True):
    """The most of each amount in any step that a curve was fitted to."""

    prefill_tokens: int
    decodes: int
    decode_context: int
    prefill_context: int

    def covers(self, work: StepWork) -> bool:
        return (
            work.prefill_tokens <= self.prefill_tokens
            and work.decodes <= self.decodes
            and work.decode_context <= self.decode_context
            and work.prefill_context <= self.prefill_context
        )


class StepCurve(Struct, frozen=True):
    """The step-time model. Its fields are the keys of a cost file, which `CostModel` describes."""

    base_ms: float = 0.0
    decode_ms: float = 0.0
    decode_context_ms: float = 0.0
    prefill_base_ms: float = 0.0
    prefill_token_ms: float = 0.0
    prefill_context_ms: float = 0.0
    draft_token_ms: float = 0.0
    window_tokens: int = 0
    decode_window_ms: float = 0.0
    prefill_window_ms: float = 0.0
    decode_knee: int = 0
    decode_knee_ms: float = 0.0
    tokens_ms: Points = ()
    launch_ms: Points = ()
    launch_decode_ms: float = 0.0
    seen: SeenRange | None = None  # None for a curve that was not fitted

    def step_ms(self, work: StepWork) -> float:
        """The time of each step in a series of like ones. It never falls as work is added."""
        return max(self.device_ms(work), self.floor_ms(work))

    def device_ms(self, work: StepWork) -> float:
        time = self.base_ms + self.decode_ms * work.decodes
        if work.draft_tokens:
            time += self.draft_token_ms * work.draft_tokens
        if work.decodes > self.decode_knee:
            time += self.decode_knee_ms * (work.decodes - self.decode_knee)
        if work.prefill_tokens:
            time += self.prefill_base_ms + self.prefill_token_ms * work.prefill_tokens
            time += self.prefill_context_ms * work.prefill_context
        if window := self.window_tokens:  # as if all of the step's contexts were alike
            time += self.decode_window_ms * min(work.decode_context, window * work.decodes)
            time += self.prefill_window_ms * min(work.prefill_context, window * work.prefill_tokens)
        if self.tokens_ms:
            time += interpolate(self.tokens_ms, work.tokens)
        return time + self.decode_context_ms * work.decode_context

    def decoding_ms(self, work: StepWork) -> Iterator[float]:
        """`device_ms` of each next step of a decode-only batch, computed faster. Advances
        `work`."""
        rest_ms = self.device_ms(StepWork(work.decodes, 0))
        while True:
            work.decode_context += work.decodes
            if self.window_tokens:
                yield self.device_ms(work)
            else:
                yield rest_ms + self.decode_context_ms * work.decode_context

    def floor_ms(self, work: StepWork) -> float:
        """The host's time to launch the step. A step without prompt tokens replays a graph."""
        if work.prefill_tokens:
            for above, time in reversed(self.launch_ms):
                if work.tokens > above:
                    return time + self.launch_decode_ms * work.decodes
        return 0.0

    def tokens_within(self, ms: float, beside: StepWork, start: int, most: int) -> int:
        """The most tokens of a prompt, from position `start` and up to `most`, that a step can
        carry with the work `beside` and take no more than `ms`. On a flat part, its far end."""
        limit = ms + _ROUNDING_MS
        return bisect_left(
            range(1, most + 1),
            True,
            key=lambda count: self.step_ms(beside.with_prompt(start, count)) > limit,
        )


def interpolate(points: Points, tokens: int) -> float:
    """Level before the first point, straight between two, and on the last slope after the last."""
    after = bisect_left(points, (tokens, -inf), hi=len(points) - 1)
    if not after:
        return points[0][1]
    (left, low), (right, high) = points[after - 1], points[after]
    return low + (high - low) * (tokens - left) / (right - left)
