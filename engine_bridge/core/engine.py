"""One replica's engine, with no I/O: schedule, execute, commit."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter

from msgspec.structs import replace

from engine_bridge.core.profile import profile
from engine_bridge.core.requests import OpenRequests
from engine_bridge.protocol.errors import BadInput, Busy
from engine_bridge.protocol.events import (
    STEP_PLACEHOLDERS,
    Event,
    Outcome,
    PrefillSpan,
    RequestEvent,
    StepEvent,
)
from engine_bridge.protocol.policy import Ceilings, Policy, check_live
from engine_bridge.protocol.status import ReplicaStatus
from engine_bridge.scheduling.custom import has_step_counter, scheduler_class
from engine_bridge.scheduling.pacing.registry import decode_priorities
from engine_bridge.scheduling.status import replica_status
from engine_bridge.scheduling.step import ScheduledStep
from engine_bridge.step.executor import Executor, StepOutOfMemory
from engine_bridge.step.request import NewRequest, Request, StepOutput, StopCheck

log = logging.getLogger(__name__)

# Each step's event starts as a copy of this one, in which every field is zero or empty.
_BLANK_EVENT = StepEvent(**STEP_PLACEHOLDERS)


class Engine:
    """The step loop of one replica, on one thread. `clock` gives seconds since boot."""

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
        # Lockstep replicas set this, to replace each step's execute_ms with the slowest replica's.
        self.share_timing: Callable[[float], float] | None = None
        # Called with a step's unfinished event just before the engine waits for that step.
        self.on_wait: Callable[[StepEvent], None] | None = None
        self._new_scheduler = scheduler_class(scheduler_cls)
        self._costs = profile(executor, policy.chunk)
        self.scheduler = self._new_scheduler(executor.info, policy, self._costs)
        self.ceilings = Ceilings(
            max_chunk=executor.info.max_chunk,
            max_seats=executor.info.max_seats,
            decode_priorities=decode_priorities(),
            counterless_scheduler=None if has_step_counter(self.scheduler) else scheduler_cls,
        )
        self.ceilings.check(policy)
        self._requests = OpenRequests(replica)
        self._in_flight: deque[tuple[ScheduledStep, StepEvent]] = deque()
        self._steps = 0
        self._last_end = 0.0

    @property
    def idle(self) -> bool:
        """Nothing is running, waiting or in flight, and every ending has been handed out."""
        return not (self._requests.by_id or self._in_flight or self._requests.output.endings)

    @property
    def step_counter(self) -> int:
        return self.scheduler.step_counter or 0

    @step_counter.setter
    def step_counter(self, value: int) -> None:
        """Lockstep replicas share one counter, and number their steps by it."""
        self._steps = max(self._steps, value)
        if self.scheduler.step_counter is not None:
            self.scheduler.step_counter = value

    def add(self, given: NewRequest, stop_check: StopCheck | None = None) -> None:
        """Raises BadInput, and records the refusal, for a request that could never run."""
        self._queue(self._arrive(given, stop_check))

    def _arrive(self, given: NewRequest, stop_check: StopCheck | None) -> Request:
        arrived_at = self.clock()
        if given.arrived_at is not None:  # this machine's clock may lag the API server's
            arrived_at = min(given.arrived_at, arrived_at)
        request = Request(given, arrived_at, self.executor.info.layout.page_tokens, stop_check)
        self._requests.record("arrival", request, arrived_at, self._steps)
        if refusal := self._refusal(request):
            event = self._requests.record("end", request, self.clock(), self._steps)
            event.outcome, event.error = "rejected", refusal
            raise BadInput(refusal)
        return request

    def _queue(self, request: Request) -> None:
        if self.executor.info.draft_tokens:
            request.guesser = self.executor.guesser(request)
        self._requests.by_id[request.request_id] = request
        try:
            self.scheduler.add(request)
        except Exception as error:
            self._recover(error, request)

    def cancel(self, request_id: str) -> None:
        """Cancel a request, unless it has ended."""
        if request := self._requests.by_id.get(request_id):
            try:
                self._end(request, "cancelled", self.clock(), self._steps)
            except Exception as error:
                self._recover(error)

    def step(self) -> StepOutput:
        """Run one step to its end. Under async scheduling the next is started first."""
        try:
            self._fill()
            if self._in_flight:
                self._commit()
        except Exception as error:
            self._recover(error)
        return self._requests.take_output()

    def switch(self, policy: Policy, version: int, *, live: bool = False) -> None:
        """Put a policy in force. A live switch takes effect with the next step that is planned."""
        self.ceilings.check(policy)
        if live:
            check_live(self.policy, policy, allowed=True)
        elif not self.idle:
            status = self.status()
            raise Busy(f"busy: {status.running} running and {status.waiting} waiting")
        self.scheduler.configure(policy)
        self.policy, self.policy_version = policy, version

    def reset_prefix_cache(self) -> None:
        self.scheduler.allocator.pool.clear_cache()

    def record_prefixes(self, index: Callable[[RequestEvent], None] | None = None) -> None:
        """Put hashes of prefixes in request events. Without `index`, a ring must take them."""
        self._requests.records_prefixes, self._requests.index_prefix = True, index

    def take_events(self) -> list[Event]:
        return self._requests.take_events()

    def status(self) -> ReplicaStatus:
        return replica_status(self.scheduler, self.replica, self.idle, self.clock())

    def _refusal(self, request: Request) -> str | None:
        info, prompt, most = self.executor.info, request.prompt_tokens, request.max_tokens
        if prompt < 1 or most < 0:
            return "a request needs at least one prompt token and a max_tokens of at least 0"
        if info.simulated and (names := request.given.sampling.needs_model()):
            return f"a simulated engine has no logits, so it cannot honour {', '.join(names)}"
        size = f"{prompt} prompt tokens and max_tokens {most} make {request.limit}"
        if request.limit > info.max_model_len:
            return f"{size}, more than the model's context of {info.max_model_len} tokens"
        if (blocks := self.scheduler.allocator.blocks_needed(request.limit)) > info.blocks:
            page = info.layout.page_tokens
            return (
                f"{size} and need {blocks} blocks, but the KV pool's capacity is {info.blocks} "
                f"blocks of {page} tokens ({info.blocks * page} in all)"
            )
        return None

    def _fill(self) -> None:
        """Start steps until one is in flight, or two under async scheduling."""
        while len(self._in_flight) <= self.policy.overlap:
            if not ((scheduled := self._schedule()) and self._execute(*scheduled)):
                break

    def _schedule(self) -> tuple[ScheduledStep, StepEvent] | None:
        """Plan a step, and begin its event. `_commit` fills in how the step went."""
        scheduler, now, began = self.scheduler, self.clock(), perf_counter()
        step = scheduler.schedule(now)
        schedule_ms = (perf_counter() - began) * 1000
        if step is None:
            if self._requests.by_id and not self._in_flight:
                raise RuntimeError("it planned no step although requests wait")
            return None
        for request in step.preempted:
            self._requests.record("retraction", request, now, self._steps)
        for request in step.admitted:
            self._requests.record("admission", request, now, self._steps)
        blocks = scheduler.allocator.used_by_group()
        event = replace(
            _BLANK_EVENT,
            step=self._steps,
            replica=self.replica,
            started_at=now,
            schedule_ms=schedule_ms,
            decode_reqs=step.decodes,
            decode_context_tokens=step.decode_context_tokens,
            waiting=len(scheduler.waiting),
            running=len(scheduler.running),
            kv_used_blocks=sum(blocks),
            kv_group_blocks=blocks,
            retracted=len(step.preempted),
            reason=str(step.reason),
            policy_version=self.policy_version,
            prefills=[],
        )
        if step.prefill_tokens or step.contended:
            _describe_prompts(step, event)
        if step.prefill_tokens and not self._in_flight:
            event.launch_ms = 0.0  # in virtual time, nothing else shows that it held up no step
        self._steps += 1
        return step, event

    def _execute(self, step: ScheduledStep, event: StepEvent) -> bool:
        """Start the step. False if the executor lost it."""
        try:
            self.executor.forward(step)
            self.executor.sample()
        except Exception as error:
            self._fail(step, event, error)
            return False
        self._in_flight.append((step, event))
        return True

    def _commit(self) -> None:
        """Wait for the oldest step in flight, and hand out what it yielded."""
        step, event = self._in_flight.popleft()
        if self.on_wait:
            self.on_wait(event)
        try:
            result = self.executor.collect()
        except Exception as error:
            self._fail(step, event, error)
            return
        now, requests = self.clock(), self._requests
        if event.started_at < self._last_end:  # under async scheduling
            event.started_at = self._last_end
        event.time = self._last_end = now
        event.duration_ms = (now - event.started_at) * 1000
        shared = self.share_timing
        event.execute_ms = shared(result.execute_ms) if shared else result.execute_ms
        event.memory_bytes = result.memory_bytes
        event.output_tokens, ended = requests.deliver(step, result)
        if step.draft_tokens:
            event.draft_reqs, event.draft_tokens = step.draft_reqs, step.draft_tokens
            served = set(requests.output.request_ids)  # each with one token that was no draft
            event.accepted_tokens = event.output_tokens - len(served)
        event.decode_tokens = step.decodes + event.accepted_tokens
        requests.events.append(event)
        for span in step.prefills if step.prefill_tokens else ():
            if span.samples and span.request.running and span.request.generated == 1:
                requests.record("first_token", span.request, now, event.step)
        self.scheduler.commit(step, event)
        for request, outcome in ended:
            self._end(request, outcome, now, event.step)

    def _end(
        self,
        request: Request,
        outcome: Outcome,
        now: float,
        step: int,
        error: str | None = None,
        fault: Exception | None = None,
    ) -> None:
        self._requests.end(request, outcome, now, step, error, fault)
        self.scheduler.remove(request, keep_pages=error is None)

    def _fail(self, step: ScheduledStep, event: StepEvent, error: Exception) -> None:
        """The executor lost a step. Its requests fail, and the others go on."""
        out_of_memory = isinstance(error, StepOutOfMemory | MemoryError)
        log.error("step %d failed", event.step, exc_info=error)
        # A complaint about memory holds only sizes.
        cause, fault = (
            (f"out of memory: {error}", None) if out_of_memory else ("the step failed", error)
        )
        outcome: Outcome = "oom" if out_of_memory else "failed"
        for span in step.spans:
            if span.request.running:
                self._end(span.request, outcome, self.clock(), event.step, cause, fault)
        self.scheduler.commit(step, None)

    def _recover(self, error: Exception, culprit: Request | None = None) -> None:
        """The scheduler or a plug-in raised, so its state cannot be trusted: make a new one."""
        log.error("the scheduler failed", exc_info=error)
        while self._in_flight:
            self._in_flight.pop()
            with suppress(Exception):
                self.executor.collect()
        requests = list(self._requests.by_id.values())
        lost = [request for request in requests if request.running or request is culprit]
        cause = "the scheduler failed"
        # With no request running, the first waiter fails, or the same error would come for ever.
        for request in lost or requests[:1]:
            self._requests.end(request, "failed", self.clock(), self._steps, cause, error)
        self.scheduler = self._new_scheduler(self.executor.info, self.policy, self._costs)
        for request in list(self._requests.by_id.values()):
            try:
                self.scheduler.add(request)
            except Exception:
                self._requests.end(request, "failed", self.clock(), self._steps, cause, error)


def _describe_prompts(step: ScheduledStep, event: StepEvent) -> None:
    for span in step.prefills:
        event.prefills.append(PrefillSpan(span.request.request_id, span.start, span.count))
    event.prefill_reqs = len(event.prefills)
    event.prefill_tokens = step.prefill_tokens
    event.cached_tokens = step.cached_tokens
    event.recomputed_tokens = step.recomputed_tokens
    event.contended = step.contended
    event.prefill_budget = step.budget
    event.target_share = step.target_share
    event.passed_id = step.passed.request_id if step.passed else None
