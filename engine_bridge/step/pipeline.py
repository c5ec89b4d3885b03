"""When steps end on an engine whose host launches them and whose device runs them in turn."""

from engine_bridge.step.curve import StepCurve
from engine_bridge.step.work import StepWork

# The device ends a step after its launch does, since the last layers and the sampling are still to
# run. On an H100 that took 3 to 8 ms, after launches of 33 to 65 ms.
LAUNCH_TAIL = 0.1


class StepPipeline:
    """Times are seconds on the caller's clock.

    The host is busy until `launched_at`, and can collect no result before then. So under async
    scheduling a slow launch holds up the result of the step before it.
    """

    def __init__(self, curve: StepCurve) -> None:
        self.curve = curve
        self.launched_at = 0.0
        self._busy_until = 0.0

    def launch(self, work: StepWork, now: float, factor: float = 1.0) -> tuple[float, float]:
        """Returns when the step ends, and its milliseconds as the device would time them.
        `factor` multiplies its costs."""
        if now < self.launched_at:
            now = self.launched_at
        start = now if now > self._busy_until else self._busy_until
        time_ms = factor * self.curve.device_ms(work)
        if work.prefill_tokens and (floor_ms := self.curve.floor_ms(work)):
            self.launched_at = now + factor * floor_ms / 1000
            earliest_end = now + (1 + LAUNCH_TAIL) * factor * floor_ms / 1000
            time_ms = max(time_ms, (earliest_end - start) * 1000)
        self._busy_until = start + time_ms / 1000
        return self._busy_until, time_ms

    def replay(self, time_ms: float, now: float) -> tuple[float, float]:
        """As `launch`, for a step that takes that long and follows others with no launch time."""
        start = now if now > self._busy_until else self._busy_until
        self._busy_until = start + time_ms / 1000
        return self._busy_until, time_ms
