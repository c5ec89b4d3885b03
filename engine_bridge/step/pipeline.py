"""When steps end on an engine whose host launches them and whose device runs them in turn."""

from engine_bridge.step.curve import StepCurve
from engine_bridge.step.work import StepWork


class StepPipeline:
    """Times are seconds on the caller's clock. `speed_factor` multiplies every cost.

    The host is busy until `launched_at`, and can collect no result before then. So under async
    scheduling a slow launch holds up the result of the step before it.
    """

    def __init__(self, curve: StepCurve, speed_factor: float = 1.0) -> None:
        self.curve, self.speed_factor = curve, speed_factor
        self.launched_at = 0.0
        self._busy_until = 0.0

    def launch(self, work: StepWork, now: float) -> tuple[float, float]:
        """Returns when the step ends, and its milliseconds as the device would time them."""
        if now < self.launched_at:
            now = self.launched_at
        start = now if now > self._busy_until else self._busy_until
        time_ms = self.speed_factor * self.curve.device_ms(work)
        if work.prefill_tokens and (floor_ms := self.curve.floor_ms(work)):
            self.launched_at = now + self.speed_factor * floor_ms / 1000
            time_ms = max(time_ms, (self.launched_at - start) * 1000)
        self._busy_until = start + time_ms / 1000
        return self._busy_until, time_ms
