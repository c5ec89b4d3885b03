"""An engine that also serves structured output: requests that follow a grammar."""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from time import perf_counter
from typing import Any

from engine_bridge.core.engine import Engine
from engine_bridge.protocol.events import Outcome, StepEvent
from engine_bridge.scheduling.step import ScheduledStep
from engine_bridge.step.guide import GrammarFailed, Guide, Masks
from engine_bridge.step.request import NewRequest, Request, StepOutput, StopCheck

_COMPILE_WAIT_S = 0.005  # with nothing else to run; a new command waits this long at most


class GuidedEngine(Engine):
    """A request joins the queue once another thread has compiled its grammar.

    A mask needs the token before it. So under async scheduling a step with masks starts its forward
    pass as usual, and is sampled only once the step before has been committed.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._compiling: dict[str, tuple[Request, Future[Guide]]] = {}
        self._unsampled = False  # true while the newest step in flight waits for its masks

    @property
    def idle(self) -> bool:
        return not self._compiling and super().idle

    def add_guided(
        self, new_request: NewRequest, guide: Future[Guide], stop_check: StopCheck | None = None
    ) -> None:
        self._compiling[new_request.request_id] = self._arrive(new_request, stop_check), guide

    def cancel(self, request_id: str) -> None:
        if request_id in self._compiling:
            request, guide = self._compiling.pop(request_id)
            guide.cancel()
            self._end_unqueued(request, "cancelled")
        super().cancel(request_id)

    def step(self) -> StepOutput:
        if self._compiling:
            self._queue_compiled()
        if self._unsampled:
            try:
                self._sample()
            except Exception as error:
                self._recover(error)
        return super().step()

    def _queue_compiled(self) -> None:
        if super().idle:
            guides = [guide for _, guide in self._compiling.values()]
            wait(guides, _COMPILE_WAIT_S, FIRST_COMPLETED)
        for request, guide in [each for each in self._compiling.values() if each[1].done()]:
            del self._compiling[request.request_id]
            if error := guide.exception():
                self._end_unqueued(request, "rejected", str(error))
            else:
                request.guide = guide.result()
                self._queue(request)

    def _end_unqueued(self, request: Request, outcome: Outcome, error: str | None = None) -> None:
        self._requests.by_id[request.request_id] = request
        self._requests.end(request, outcome, self.clock(), self._steps, error)

    def _execute(self, step: ScheduledStep, event: StepEvent) -> bool:
        if not [span for span in step.spans if span.request.guide and span.samples]:
            return super()._execute(step, event)
        try:
            self.executor.forward(step)
        except Exception as error:
            self._fail(step, event, error)
            return False
        self._in_flight.append((step, event))
        self._unsampled = True
        return len(self._in_flight) > 1 or self._sample()

    def _sample(self) -> bool:
        """Sample the newest step under its masks. Returns False if the executor failed."""
        step, event = self._in_flight[-1]
        masks = self._masks(step, event)
        self._unsampled = False
        try:
            self.executor.sample(masks)
        except Exception as error:
            self._fail(*self._in_flight.pop(), error)
            return False
        return True

    def _masks(self, step: ScheduledStep, event: StepEvent) -> Masks:
        """The step's grammar masks, timed in `event`. A request ends if its grammar fails."""
        masks, seconds = {}, {}
        for index, span in enumerate(step.spans):
            request = span.request
            if request.guide and request.running and span.samples:
                began = perf_counter()
                try:
                    masks[index] = request.guide.masks(request.tokens, span.drafts)
                except GrammarFailed as error:
                    self._end(request, "failed", self.clock(), event.step, str(error))
                seconds[request.request_id] = perf_counter() - began
        if seconds:
            event.mask_ms = sum(seconds.values()) * 1000
            event.slowest_mask_id = max(seconds, key=seconds.__getitem__)
        return masks

    def _recover(self, error: Exception, culprit: Request | None = None) -> None:
        if self._unsampled:  # the executor can only collect a step that was sampled
            self._unsampled = False
            with suppress(Exception):
                self.executor.sample()
        super()._recover(error, culprit)
