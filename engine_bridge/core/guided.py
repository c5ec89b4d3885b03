"""An engine that also serves structured output: requests that follow a grammar."""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import Any

from engine_bridge.core.engine import Engine
from engine_bridge.protocol.events import Outcome, StepEvent
from engine_bridge.scheduling.step import ScheduledStep
from engine_bridge.step.guide import MASK_WAIT_S, GrammarFailed, Guide, Masks
from engine_bridge.step.request import NewRequest, Request, StepOutput, StopCheck

_COMPILE_WAIT_S = 0.005  # with nothing else to run; a new command waits this long at most


class GuidedEngine(Engine):
    """A request joins the queue once its grammar has been compiled.

    A mask needs the token before it. So under async scheduling a step with masks starts its forward
    pass as usual, and is sampled only once the step before has been committed.

    A request whose masks are late is preempted, and returns to the queue when they have come. So
    no grammar, and no number of choices, holds up a step for longer than MASK_WAIT_S.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._compiling: dict[str, tuple[Request, Future[Guide]]] = {}
        self._late: dict[str, Request] = {}
        self._guides: dict[str, Guide] = {}
        self._unsampled = False  # true while the newest step in flight waits for its masks

    @property
    def idle(self) -> bool:
        return not (self._compiling or self._late) and super().idle

    def add_guided(
        self, new_request: NewRequest, guide: Future[Guide], stop_check: StopCheck | None = None
    ) -> None:
        self._compiling[new_request.request_id] = self._arrive(new_request, stop_check), guide

    def cancel(self, request_id: str) -> None:
        if request_id in self._compiling:
            request, guide = self._compiling.pop(request_id)
            if not (guide.cancel() or guide.exception()):
                guide.result().close()
            self._end_unqueued(request, "cancelled")
        elif request_id in self._late:
            self._end_unqueued(self._late.pop(request_id), "cancelled")
        super().cancel(request_id)

    def step(self) -> StepOutput:
        if self._compiling:
            self._queue_compiled()
        if self._late:
            self._queue_late()
        if self._unsampled:
            try:
                self._sample()
            except Exception as error:
                self._recover(error)
        output = super().step()
        if self._guides:
            for ending in output.endings:
                if guide := self._guides.pop(ending.request_id, None):
                    guide.close()
        return output

    def _queue_compiled(self) -> None:
        if super().idle:
            guides = [guide for _, guide in self._compiling.values()]
            wait(guides, _COMPILE_WAIT_S, FIRST_COMPLETED)
        for request, guide in [each for each in self._compiling.values() if each[1].done()]:
            del self._compiling[request.request_id]
            if error := guide.exception():
                self._end_unqueued(request, "rejected", "the grammar cannot be used")
                self._tell_client(error)
            else:
                request.guide = self._guides[request.request_id] = guide.result()
                self._queue(request)

    def _queue_late(self) -> None:
        deadline = perf_counter() + (_COMPILE_WAIT_S if super().idle else 0.0)
        for request_id, request in list(self._late.items()):
            if self._guides[request_id].wait(deadline):
                self._requests.by_id[request_id] = self._late.pop(request_id)
                self.scheduler.waiting.add(request, front=True)

    def _set_aside(self, request: Request, event: StepEvent) -> None:
        """Preempt a request of the step in flight, which drops the token that it draws there."""
        self.scheduler.remove(request)
        self._late[request.request_id] = self._requests.by_id.pop(request.request_id)
        request.preemptions += 1
        event.retracted += 1
        self._requests.record("retraction", request, self.clock(), event.step)

    def _tell_client(self, cause: BaseException) -> None:
        """Make the newest ending a refusal with this cause. That may quote the grammar, so no
        event has it."""
        endings = self._requests.output.endings
        endings[-1] = replace(
            endings[-1], outcome="rejected", error=f"{endings[-1].error}: {cause}"
        )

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
        began, asked = perf_counter(), []
        for index, span in enumerate(step.spans):
            request = span.request
            if request.guide and request.running and span.samples:
                request.guide.ask(request.tokens, span.drafts)
                asked.append((index, request, request.guide))
        masks, waits = {}, {}
        for index, request, guide in asked:
            waiting_since = perf_counter()
            try:
                if guide.wait(began + MASK_WAIT_S):
                    masks[index] = guide.masks()
                else:
                    self._set_aside(request, event)
            except GrammarFailed as error:
                cause = "the grammar cannot be followed"
                self._end(request, "failed", self.clock(), event.step, cause)
                self._tell_client(error)
            waits[request.request_id] = perf_counter() - waiting_since
        if waits:
            event.mask_ms = (perf_counter() - began) * 1000
            event.slowest_mask_id = max(waits, key=waits.__getitem__)
        return masks

    def _recover(self, error: Exception, culprit: Request | None = None) -> None:
        if self._unsampled:  # the executor can only collect a step that was sampled
            self._unsampled = False
            with suppress(Exception):
                self.executor.sample()
        super()._recover(error, culprit)
