"""How long each step took, where the host sees only when it collected the result.

With a second step in flight, a host that is late collects both at once: the first seems long and
the second all but free. So such a step is held until the next has ended. If the two show that
pattern, their time is shared out by what each was expected to take, the rest is left between
steps, and neither goes into the cost fit. Device times replace the expectation where vLLM has them.
"""

from collections import deque
from collections.abc import Iterable

from engine_bridge.protocol.events import Event, StepEvent
from engine_bridge.scheduling.pacing.costs import MeasuredCosts
from engine_bridge.step.curve import StepCurve
from engine_bridge.step.work import StepWork
from engine_bridge.vllm_plugin.interface import IterationRecord

EVENTS_KEPT = 100_000  # if no API server fetches them, the oldest go

_TOO_SHORT = 0.6  # of its expected time: such a step may have begun before the host looked
_REFIT_STEPS = 512  # and sooner at first, and after a step of a new size
_DEVICE_LAG_STEPS = 4  # a device time comes with a later step's result, or else is given up


class StepTimer:
    """All of a rank's events pass through it, so that holding a step back keeps their order."""

    def __init__(self, costs: MeasuredCosts, *, device_times: bool) -> None:
        self._costs = costs
        self._device_times = device_times
        self._ready: deque[Event] = deque(maxlen=EVENTS_KEPT)
        self._held: deque[Event] = deque()
        self._unsettled: deque[StepEvent] = deque()  # the steps among them
        self._last_end = 0.0
        self._curve = StepCurve()
        self._fitted_sizes: set[int] = set()
        self._observed = self._refit_at = 0

    def add(self, event: Event) -> None:
        (self._held if self._held else self._ready).append(event)

    def take(self) -> list[Event]:
        events = list(self._ready)
        self._ready.clear()
        return events

    def collected(
        self,
        step: StepEvent,
        now: float,
        records: Iterable[IterationRecord],
        *,
        more_in_flight: bool,
    ) -> None:
        """`records` are vLLM's device timings, of this step or of earlier ones."""
        step.started_at, step.time = max(step.started_at, self._last_end), now
        step.duration_ms, self._last_end = (now - step.started_at) * 1000, now
        self._held.append(step)
        self._unsettled.append(step)
        if not self._device_times:
            step.execute_ms = step.duration_ms
        for record in records if self._device_times else ():
            for each in self._unsettled:
                if each.step == record.iteration_index:
                    each.execute_ms = record.elapsed_ms
        lag = _DEVICE_LAG_STEPS if self._device_times else 0
        self._settle(keep=lag + more_in_flight)

    def flush(self) -> None:
        """The engine is idle, so no later step will tell more."""
        self._settle(keep=0)

    def _settle(self, keep: int) -> None:
        while len(self._unsettled) > keep:
            step = self._unsettled.popleft()
            if self._unsettled:
                self._share_out(step, self._unsettled[0])
            if step.execute_ms is not None:
                self._costs.observe(step)
                self._observed += 1
                if (size := step.prefill_tokens.bit_length()) not in self._fitted_sizes:
                    self._fitted_sizes.add(size)
                    self._refit_at = 0
        while self._held and not (self._unsettled and self._held[0] is self._unsettled[0]):
            self._ready.append(self._held.popleft())

    def _share_out(self, first: StepEvent, second: StepEvent) -> None:
        if second.started_at > first.time:  # the second was not yet planned when the first ended
            return
        if second.duration_ms > _TOO_SHORT * (second_ms := self._expected_ms(second)):
            return
        # Unless the first ran over to match, it is the expectation that was wrong.
        first_ms = self._expected_ms(first)
        if first.duration_ms - first_ms <= (second_ms - second.duration_ms) / 4:
            return
        scale = min(1.0, (first.duration_ms + second.duration_ms) / (first_ms + second_ms))
        first.duration_ms, second.duration_ms = first_ms * scale, second_ms * scale
        second.started_at = first.time = second.time - second.duration_ms / 1000
        first.started_at = first.time - first.duration_ms / 1000
        if not self._device_times:
            first.execute_ms = second.execute_ms = None

    def _expected_ms(self, step: StepEvent) -> float:
        if self._device_times and step.execute_ms is not None:
            return step.execute_ms
        if self._observed >= self._refit_at:
            self._curve = self._costs.fit()
            self._refit_at = self._observed + min(_REFIT_STEPS, self._observed)
        return self._curve.step_ms(StepWork.of_event(step))
