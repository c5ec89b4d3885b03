"""Picks out the prefill steps that the host's clock times correctly under async scheduling."""

from collections import deque
from math import inf

from engine_bridge.step.timings import TimedGroup, size_class
from engine_bridge.step.work import StepWork

_CLEAR_OF_LAUNCH = 1.5


class SingleSteps:
    """Finds steps whose host time is their own. The host's time for a step is the longer of what
    was left of it on the device, and the next step's launch."""

    def __init__(self) -> None:
        self._latest: deque[tuple[StepWork, float]] = deque(maxlen=2)
        self._launch_ms = inf  # of this series' first prompt step, at most

    def add(
        self, after: StepWork, after_ms: float, follows: bool, largest: int
    ) -> TimedGroup | None:
        """Returns the step before this one, if its time can be told. `follows` is as for
        `StepGrouper`, and `largest` is the most prompt tokens timed so far."""
        if not follows:
            self._latest.clear()
            self._launch_ms = inf
        earlier = tuple(self._latest)
        self._latest.append((after, after_ms))
        if len(earlier) < 2 or not earlier[1][0].prefill_tokens:
            return None
        (before, before_ms), (work, ms) = earlier
        if before.prefill_tokens:
            alike = size_class(before.tokens) == size_class(work.tokens) == size_class(after.tokens)
            if alike and after.prefill_tokens:  # it gained the launch that it lost
                return TimedGroup((work,), ms)
            if min(before_ms, ms) > _CLEAR_OF_LAUNCH * self._launch_ms:  # launches were hidden
                return TimedGroup((work,), ms)
        else:
            self._launch_ms = before_ms
        if after.prefill_tokens and work.prefill_tokens >= 2 * max(largest, after.prefill_tokens):
            return TimedGroup((work,), max(before_ms, ms))  # a trial: roughly, but soon
        return None
