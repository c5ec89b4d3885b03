"""One replica's engine, with no I/O: schedule, submit, commit."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import cast

from engine_bridge.core.profile import profile
from engine_bridge.core.requests import Journal
from engine_bridge.protocol.errors import BadInput, Busy
from engine_bridge.protocol.events import Event, Outcome, PrefillSpan, StepEvent
from engine_bridge.protocol.policy import Ceilings, Policy
from engine_bridge.protocol.status import ReplicaStatus
from engine_bridge.scheduling.custom import has_step_counter, scheduler_class
from engine_bridge.scheduling.pacing.registry import decode_priorities
from engine_bridge.scheduling.state import Request, Seated, Step
from engine_bridge.scheduling.status import replica_status
from engine_bridge.step.executor import Executor, StepOutOfMemory
from engine_bridge.step.plan import StepResult
from engine_bridge.step.request import NewRequest, StepOutput

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Flight:
    """A submitted step, and the engine as that step found it."""

    step: Step
    index: int
    planned_at: float
    schedule_ms: float
    waiting: int
    running: int
    blocks: list[int]


class Engine:
    """Single-threaded. `clock` gives seconds since boot; the start-up profile takes some."""

    def __init__(
        self,
        executor: Executor,
        policy: Policy,
        clock: Callable[[], float],
        replica: int = 0,
        scheduler_cls: str | None = None,
    ) -> None:
        self.executor = executor
        self.clock = clock
        self.replica = replica
        self.policy = policy
        self.policy_version = 0
        # Given each step's execute_ms, it returns the time that the step is said to have taken.
        # Lockstep replicas agree on one through it.
        self.share_timing: Callable[[float], float] | None = None
        self._new_scheduler = scheduler_class(scheduler_cls)
        self._costs = profile(executor)
        self.scheduler = self._new_scheduler(executor.info, policy, self._costs)
        self.ceilings = Ceilings(
            max_chunk=executor.info.max_chunk,
            max_seats=executor.info.max_seats,
            decode_priorities=decode_priorities(),
            counterless_scheduler=None if has_step_counter(self.scheduler) else scheduler_cls,
        )
        self.ceilings.check(policy)
        self._journal = Journal(replica)
        self._flights: deque[_Flight] = deque()
        self._steps = 0
        self._last_end = 0.0

    @property
    def idle(self) -> bool:
        """Nothing is running, waiting or in flight, and every ending has been handed out."""
        return not (self._journal.requests or self._flights or self._journal.output.endings)

    @property
    def step_counter(self) -> int:
        return self.scheduler.step_counter or 0

    @step_counter.setter
    def step_counter(self, value: int) -> None:
        """Lockstep replicas share one counter, and number their steps by it."""
        self._steps = max(self._steps, value)
        if self.scheduler.step_counter is not None:
            self.scheduler.step_counter = value

    def add(self, given: NewRequest) -> None:
        """Raises BadInput, and records the refusal, for a request that could never run."""
        arrived_at = self.clock() if given.arrived_at is None else given.arrived_at
        request = Request(given, arrived_at, self.executor.info.layout.page_tokens)
        self._journal.mark("arrival", request, arrived_at, self._steps)
        if refusal := self._refusal(request):
            event = self._journal.mark("end", request, self.clock(), self._steps)
            event.outcome, event.error = "rejected", refusal
            raise BadInput(refusal)
        self._journal.requests[request.request_id] = request
        try:
            self.scheduler.add(request)
        except Exception as error:
            self._recover(error, request)

    def cancel(self, request_id: str) -> None:
        """Does nothing for a request that has ended."""
        if request := self._journal.requests.get(request_id):
            try:
                self._end(request, "cancelled", self.clock(), self._steps)
            except Exception as error:
                self._recover(error)

    def step(self) -> StepOutput:
        """Run one step to its end. Under overlap the next is submitted first."""
        try:
            while len(self._flights) <= self.policy.overlap and self._launch():
                pass
            if self._flights:
                self._land()
        except Exception as error:
            self._recover(error)
        return self._journal.take_output()

    def switch(self, policy: Policy, version: int) -> None:
        self.ceilings.check(policy)
        if not self.idle:
            status = self.status()
            raise Busy(f"busy: {status.running} running and {status.waiting} waiting")
        self.scheduler.configure(policy)
        self.policy, self.policy_version = policy, version

    def reset_prefix_cache(self) -> None:
        self.scheduler.allocator.pool.forget()

    def take_events(self) -> list[Event]:
        return self._journal.take_events()

    def status(self) -> ReplicaStatus:
        return replica_status(self.scheduler, self.replica, self.idle, self.clock())

    def _refusal(self, request: Request) -> str | None:
        info, prompt, most = self.executor.info, request.prompt_tokens, request.max_tokens
        if prompt < 1 or most < 1:
            return "a request needs at least one prompt token and a max_tokens of at least 1"
        asked = f"{prompt} prompt tokens and max_tokens {most} make {request.limit}"
        if request.limit > info.max_model_len:
            return f"{asked}, more than the model's context of {info.max_model_len} tokens"
        if (blocks := self.scheduler.allocator.need(request.limit)) > info.blocks:
            size = info.layout.page_tokens
            return (
                f"{asked} and need {blocks} blocks, but the KV pool's capacity is {info.blocks} "
                f"blocks of {size} tokens ({info.blocks * size} in all)"
            )
        return None

    def _launch(self) -> bool:
        scheduler, now, began = self.scheduler, self.clock(), perf_counter()
        step = scheduler.schedule(now)
        schedule_ms = (perf_counter() - began) * 1000
        if step is None:
            if self._journal.requests and not self._flights:
                raise RuntimeError("it planned no step although requests wait")
            return False
        for request in step.retracted:
            self._journal.mark("retraction", request, now, self._steps)
        for request in step.admitted:
            self._journal.mark("admission", request, now, self._steps)
        waiting, running = len(scheduler.waiting), len(scheduler.running)
        blocks = scheduler.allocator.used_by_group()
        flight = _Flight(step, self._steps, now, schedule_ms, waiting, running, blocks)
        self._steps += 1
        try:
            self.executor.submit(step)
        except Exception as error:
            self._fail(flight, error)
            return False
        self._flights.append(flight)
        return True

    def _land(self) -> None:
        flight = self._flights.popleft()
        try:
            result = self.executor.collect()
        except Exception as error:
            self._fail(flight, error)
            return
        now, step, journal = self.clock(), flight.step, self._journal
        if self.share_timing:
            result.execute_ms = self.share_timing(result.execute_ms)
        output_tokens, ended = journal.deliver(step, result.tokens)
        record = self._record(flight, result, output_tokens, now)
        journal.events.append(record)
        for prefill in step.prefills:
            lane = cast(Seated, prefill.lane)
            if prefill.samples and lane.live and lane.request.generated == 1:
                journal.mark("first_token", lane.request, now, flight.index)
        self._costs.observe(step, record.duration_ms)
        self.scheduler.commit(step, record)
        for request, outcome in ended:
            self._end(request, outcome, now, flight.index)

    def _record(self, flight: _Flight, result: StepResult, output: int, now: float) -> StepEvent:
        step, started_at = flight.step, max(flight.planned_at, self._last_end)
        self._last_end = now
        return StepEvent(
            time=now,
            step=flight.index,
            replica=self.replica,
            started_at=started_at,
            duration_ms=(now - started_at) * 1000,
            schedule_ms=flight.schedule_ms,
            execute_ms=result.execute_ms,
            decode_reqs=len(step.decodes),
            decode_context_tokens=sum(step.positions),
            prefill_reqs=len(step.prefills),
            prefill_tokens=step.prefill_tokens,
            output_tokens=output,
            cached_tokens=step.cached_tokens,
            recomputed_tokens=step.recomputed_tokens,
            waiting=flight.waiting,
            running=flight.running,
            kv_used_blocks=sum(flight.blocks),
            kv_group_blocks=flight.blocks,
            retracted=len(step.retracted),
            contended=step.contended,
            prefill_budget=step.budget,
            reason=str(step.reason),
            policy_version=self.policy_version,
            prefills=[
                PrefillSpan(cast(Seated, p.lane).request.request_id, p.start, p.count)
                for p in step.prefills
            ],
            target_share=step.target_share,
            memory_bytes=result.memory_bytes,
        )

    def _end(
        self, request: Request, outcome: Outcome, now: float, step: int, error: str | None = None
    ) -> None:
        self._journal.end(request, outcome, now, step, error)
        self.scheduler.remove(request, keep_pages=error is None)

    def _fail(self, flight: _Flight, error: Exception) -> None:
        """The executor lost a step. Its requests fail, and the others go on."""
        out_of_memory = isinstance(error, StepOutOfMemory | MemoryError)
        log.error("step %d failed", flight.index, exc_info=error)
        cause = f"out of memory: {error}" if out_of_memory else f"the step failed: {error!r}"
        outcome: Outcome = "oom" if out_of_memory else "failed"
        for lane in cast(list[Seated], flight.step.lanes()):
            if lane.live:
                self._end(lane.request, outcome, self.clock(), flight.index, cause)
        self.scheduler.commit(flight.step, None)

    def _recover(self, error: Exception, culprit: Request | None = None) -> None:
        """The scheduler or a plug-in raised, so its books cannot be trusted: start new ones."""
        log.error("the scheduler failed", exc_info=error)
        while self._flights:
            self._flights.pop()
            with suppress(Exception):
                self.executor.collect()
        requests = list(self._journal.requests.values())
        lost = [request for request in requests if request.lane or request is culprit]
        cause = f"the scheduler failed: {error!r}"
        # With nobody seated, the first in line goes, or the same error would come for ever.
        for request in lost or requests[:1]:
            self._journal.end(request, "failed", self.clock(), self._steps, cause)
        self.scheduler = self._new_scheduler(self.executor.info, self.policy, self._costs)
        for request in list(self._journal.requests.values()):
            try:
                self.scheduler.add(request)
            except Exception:
                self._journal.end(request, "failed", self.clock(), self._steps, cause)
