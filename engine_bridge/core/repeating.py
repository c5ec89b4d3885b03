"""An engine for virtual time, which fast-forwards through a series of identical decode steps."""

from collections import deque
from collections.abc import Callable, MutableSequence, Sequence
from typing import Protocol

from engine_bridge.core.engine import Engine
from engine_bridge.protocol.policy import Policy
from engine_bridge.scheduling.repeats import RepeatingScheduler
from engine_bridge.step.executor import Executor
from engine_bridge.step.plan import Plan
from engine_bridge.step.request import StepOutput

_REPEATING = f"{RepeatingScheduler.__module__}:{RepeatingScheduler.__name__}"

# Whether a step that ends at that time, on the engine's clock, may be taken with the others.
InTime = Callable[[float], bool]


class RepeatingExecutor(Executor, Protocol):
    def least_s(self, repeats: int) -> float:
        """A time from now within which the step after that many repeats cannot end."""

    def repeat(self, most: int, in_time: InTime) -> list[tuple[float, float]]:
        """Wait for the oldest step and start the newest again, a token further, up to `most`
        times. Returns when each step ended, and its `execute_ms`."""

    def tokens_ahead(self, plan: Plan, steps: int) -> list[Sequence[int]]:
        """What each of the plan's decodes yields in that many steps."""


class RepeatingEngine(Engine):
    """`start`, `repeat` and `finish` give the very events and tokens that calls of `step` would,
    except that a repeated step has the `schedule_ms` of the step that it repeats.

    With a `scheduler_cls` no step is repeated, since that scheduler may decide anything.
    """

    executor: RepeatingExecutor

    def __init__(
        self,
        executor: RepeatingExecutor,
        policy: Policy,
        clock: Callable[[], float],
        replica: int = 0,
        scheduler_cls: str | None = None,
    ) -> None:
        super().__init__(executor, policy, clock, replica, scheduler_cls or _REPEATING)

    def tokens_of(self, request_id: str) -> MutableSequence[int]:
        """An open request's prompt and output, which go on growing with it."""
        request = self._requests.by_id.get(request_id)
        return request.tokens if request else []

    def start(self) -> int:
        """Begin a step, and return how often it can be repeated. Until `finish`, no request may
        be added or cancelled."""
        try:
            self._fill()
        except Exception as error:
            self._recover(error)
        scheduler = self.scheduler
        if type(scheduler) is RepeatingScheduler and len(self._in_flight) > self.policy.overlap:
            return scheduler.repeats_left()
        return 0

    def repeat(self, most: int, in_time: InTime) -> tuple[list[str], list[float]]:
        """Repeat the step up to `most` times. Returns the ids of the requests that it served, and
        when each repeat ended."""
        if not (timings := self.executor.repeat(most, in_time)):
            return [], []
        scheduler, times, in_flight = self.scheduler, len(timings), self._in_flight
        assert isinstance(scheduler, RepeatingScheduler)
        oldest, served = in_flight[0][0], []
        for span, ahead in zip(
            oldest.spans, self.executor.tokens_ahead(oldest, times), strict=True
        ):
            span.request.tokens += ahead
            served.append(span.request.request_id)

        events, decodes = [event for _, event in in_flight], oldest.decodes
        for event in events:
            event.output_tokens = event.decode_tokens = decodes
        for blocks in scheduler.repeat(times):
            event = event.__copy__()  # type: ignore[attr-defined]
            event.step += 1
            event.decode_context_tokens += decodes
            if blocks is not event.kv_group_blocks:
                event.kv_group_blocks, event.kv_used_blocks = blocks, sum(blocks)
            events.append(event)
        self._steps += times
        self._in_flight = deque(zip([s for s, _ in in_flight], events[times:], strict=True))
        del events[times:]

        began = max(events[0].started_at, self._last_end)
        for event, (ended, execute_ms) in zip(events, timings, strict=True):
            event.started_at, event.time, event.execute_ms = began, ended, execute_ms
            event.duration_ms = (ended - began) * 1000
            began = ended
        self._last_end = began
        self._requests.events += events
        try:
            scheduler.pacer.observe_repeats(events)
        except Exception as error:
            self._recover(error)
        return served, [ended for ended, _ in timings]

    def finish(self) -> StepOutput:
        try:
            if self._in_flight:
                self._commit()
        except Exception as error:
            self._recover(error)
        return self._requests.take_output()
