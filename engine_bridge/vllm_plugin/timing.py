"""How long each step took, by the host's clock and, where vLLM has it, the device's.

An event keeps the host's times as they were, since they say when its tokens came. But under async
scheduling the host launches step n+1 before it collects step n, so a prompt's launch lies in the
time of the step before it. What the costs and the pacing rule are told allows for that.
"""

from collections import deque
from collections.abc import Iterable

from msgspec.structs import replace

from engine_bridge.protocol.events import Event, StepEvent
from engine_bridge.scheduling.pacing.costs import MeasuredCosts
from engine_bridge.step.curve import StepCurve
from engine_bridge.step.work import StepWork
from engine_bridge.vllm_plugin.interface import IterationRecord

EVENTS_KEPT = 100_000  # if no API server fetches them, the oldest go

_REFIT_STEPS = 256
_DEVICE_LAG_STEPS = 5  # a device time comes with a later step's result, or else is given up


class StepTimer:
    """Times an engine core's steps. All events pass through it, so that their order holds while a
    step waits for its device time."""

    def __init__(self, costs: MeasuredCosts, *, device_times: bool) -> None:
        self._costs = costs
        self._device_times = device_times
        self._had_device_time = False
        self._ready: deque[Event] = deque(maxlen=EVENTS_KEPT)
        self._held: deque[Event] = deque()
        self._untimed: deque[StepEvent] = deque()  # the steps among them
        self._last_end = 0.0
        self._curve, self._refit_at = StepCurve(), 0
        self._launch = -1, 0.0  # a step, and the ms of its launch that the step before it showed

    def add(self, event: Event) -> None:
        (self._held if self._held else self._ready).append(event)

    def take(self) -> list[Event]:
        events = list(self._ready)
        self._ready.clear()
        return events

    def collected(self, step: StepEvent, now: float, records: Iterable[IterationRecord]) -> None:
        """The host has the step's result. `records` time this step or earlier ones."""
        step.started_at, step.time = max(step.started_at, self._last_end), now
        step.duration_ms, self._last_end = (now - step.started_at) * 1000, now
        if not self._device_times:
            step.execute_ms = step.duration_ms
            self._costs.observe_host_timed(step)
            self._ready.append(step)
            return
        self._held.append(step)
        self._untimed.append(step)
        for record in records:
            for each in self._untimed:
                if each.step == record.iteration_index:
                    each.execute_ms, self._had_device_time = record.elapsed_ms, True
        self._release(keep=_DEVICE_LAG_STEPS)

    def flush(self) -> None:
        """The engine is idle, so no later step will bring a device time."""
        self._release(keep=0)

    def with_own_time(self, step: StepEvent, in_flight: StepEvent | None) -> StepEvent:
        """A step that was just collected, for a pacing rule, which cannot wait for device times.

        What a decode-only step took beyond its cost goes to the prompt step that is in flight.
        """
        launched, launch_ms = self._launch
        own_ms = step.duration_ms + (launch_ms if launched == step.step else 0.0)
        if in_flight and in_flight.prefill_tokens and not step.prefill_tokens:
            own_ms = min(own_ms, self._usual_ms(step) or own_ms)
            self._launch = in_flight.step, step.duration_ms - own_ms
        if own_ms == step.duration_ms:
            return step
        return replace(step, duration_ms=own_ms, execute_ms=own_ms)

    def _usual_ms(self, step: StepEvent) -> float:
        """The step's fitted time. A fit costs more than planning a step, so refits get rarer."""
        if step.step >= self._refit_at:
            self._curve = self._costs.curve
            self._refit_at = step.step + min(_REFIT_STEPS, step.step // 2)
        return self._curve.step_ms(StepWork.of_event(step))

    def _release(self, keep: int) -> None:
        untimed = self._untimed
        while untimed and (len(untimed) > keep or untimed[0].execute_ms is not None):
            step = untimed.popleft()
            if step.execute_ms is not None:
                self._costs.observe(step, overlapped=True)
            elif not self._had_device_time:  # vLLM may never send one
                self._costs.observe_host_timed(step)
        while self._held and not (untimed and self._held[0] is untimed[0]):
            self._ready.append(self._held.popleft())
