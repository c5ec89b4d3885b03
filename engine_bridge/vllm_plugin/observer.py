"""Step and request events, worked out from what goes in and out of vLLM's scheduler."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import filterfalse
from operator import attrgetter
from typing import NamedTuple

from engine_bridge.protocol.events import PrefillSpan, StepEvent
from engine_bridge.protocol.reasons import Reason
from engine_bridge.scheduling.pacing.rule import Allowance
from engine_bridge.vllm_plugin.interface import (
    IterationRecord,
    RequestOutput,
    Scheduler,
    SchedulerOutput,
    StepResults,
)
from engine_bridge.vllm_plugin.obstacles import Obstacles
from engine_bridge.vllm_plugin.pool import KvPool
from engine_bridge.vllm_plugin.requests import TrackedRequest, TrackedRequests, computed
from engine_bridge.vllm_plugin.timing import StepTimer

_new_tokens = attrgetter("new_token_ids")


class Decision(NamedTuple):
    """What was known and chosen before vLLM planned a step."""

    at: float
    contended: bool
    allowance: Allowance
    policy_version: int


@dataclass(slots=True)
class _InFlight:
    output: SchedulerOutput
    event: StepEvent
    prompts_ended: list[TrackedRequest]


class StepObserver:
    def __init__(self, scheduler: Scheduler, timer: StepTimer) -> None:
        self.requests = TrackedRequests(scheduler)
        self.obstacles = Obstacles(scheduler)
        self.pool = KvPool(scheduler)
        self.looks_up_arrivals = False  # in the prefix cache, which only ranking them needs
        self.steps = 0  # planned so far
        self.in_flight: deque[_InFlight] = deque()
        self._scheduler = scheduler
        self._timer = timer
        self._pipelined = scheduler.vllm_config.parallel_config.pipeline_parallel_size > 1
        self._preempted = 0  # since the last step that had tokens

    def added(self, vllm_id: str, now: float) -> None:
        if arrival := self.requests.arrive(vllm_id, now, self.steps, self.looks_up_arrivals):
            self._timer.add(arrival)

    def finished(self, now: float, step: int) -> None:
        for event in self.requests.end(self._scheduler.finished_req_ids, now, step):
            self._timer.add(event)

    def scheduled(
        self, output: SchedulerOutput, decision: Decision, now: float
    ) -> StepEvent | None:
        """The step's event, still without its times and results. None if the step is empty."""
        requests, counts = self.requests, output.num_scheduled_tokens
        for name in output.preempted_req_ids or ():
            if (tracked := requests.open.get(name)) and tracked.prefill_end:
                requests.preempt(tracked)
                self._preempted += 1
                self._timer.add(requests.event("retraction", tracked, decision.at, self.steps))
        if not output.total_num_scheduled_tokens:
            return None
        prompts = list(filterfalse(requests.decoding.__contains__, counts))
        decodes = list(filter(None, map(requests.decoding.get, counts)))
        # vLLM has already counted this step's tokens as computed.
        decode_inputs = output.total_num_scheduled_tokens - sum(map(counts.__getitem__, prompts))
        running, waiting = requests.counts()
        event = StepEvent(
            time=now,
            step=self.steps,
            replica=requests.replica,
            started_at=decision.at,
            duration_ms=0.0,
            schedule_ms=(now - decision.at) * 1000,
            execute_ms=None,
            decode_reqs=len(decodes),
            decode_context_tokens=sum(map(computed, decodes)) - decode_inputs,
            draft_tokens=decode_inputs - len(decodes) if output.scheduled_spec_decode_tokens else 0,
            decode_tokens=len(decodes),
            prefill_reqs=len(prompts),
            prefill_tokens=0,
            output_tokens=0,
            cached_tokens=0,
            recomputed_tokens=0,
            waiting=waiting,
            running=running,
            kv_used_blocks=self.pool.used_blocks(),
            kv_group_blocks=[],
            retracted=self._preempted,
            contended=decision.contended,
            prefill_budget=decision.allowance.tokens,
            reason=str(decision.allowance.reason),
            policy_version=decision.policy_version,
            prefills=[],
            target_share=decision.allowance.target_share,
        )
        ended = [self._add_chunk(event, requests.open[name], counts[name]) for name in prompts]
        if prompts:
            served, started = map(requests.open.__getitem__, prompts), requests.prefilling.values()
            passed = requests.queue.scheduled(event.prefill_tokens, served, started)
            event.passed_id = passed.name if passed else None
        elif event.contended or event.prefill_budget:
            self._explain_no_prompt_tokens(event)
        self.in_flight.append(_InFlight(output, event, list(filter(None, ended))))
        self.steps, self._preempted = self.steps + 1, 0
        return event

    def updated(
        self,
        output: SchedulerOutput,
        results: StepResults,
        device_times: Iterable[IterationRecord],
        now: float,
    ) -> StepEvent | None:
        """The event of the step that has ended, with its time as the host saw it."""
        if not (self.in_flight and self.in_flight[0].output is output):
            self.finished(now, self.steps)
            return None
        step = self.in_flight.popleft()
        event = step.event
        outputs = [each for batch in results.values() for each in batch.outputs]
        event.output_tokens = sum(map(len, map(_new_tokens, outputs)))
        if event.draft_tokens:
            drafts = output.scheduled_spec_decode_tokens
            event.draft_reqs = min(sum(map(bool, drafts.values())), event.decode_reqs)
            event.accepted_tokens = event.output_tokens - sum(map(bool, map(_new_tokens, outputs)))
            event.decode_tokens += event.accepted_tokens
        if self._pipelined:
            event.decode_wait_ms = self._longest_wait_ms(step, outputs, now)
        self._timer.collected(event, now, device_times)
        turns_ended = self.requests.add_to_turns(outputs)
        for tracked in step.prompts_ended:
            if len(tracked.output) and not tracked.has_first_token:
                tracked.has_first_token = True
                self._timer.add(self.requests.event("first_token", tracked, now, event.step))
        for tracked, outcome in turns_ended:
            self._timer.add(self.requests.close(tracked, outcome, now, event.step))
            self.added(tracked.request.request_id, now)  # its next input may be there already
        self.finished(now, event.step)
        return event

    def _explain_no_prompt_tokens(self, event: StepEvent) -> None:
        """Give the reason for a step in which a prompt had a batch slot and got no token."""
        if event.contended and self.obstacles.prefill_is_held():
            event.reason, event.prefill_budget = str(Reason.PREFILL_HELD), 0
        elif not self.requests.prefilling and (first := self.requests.queue.first(1)):
            obstacle = self.obstacles.of(first[0].request)
            if event.prefill_budget or (obstacle and len(self.requests.waiting) == 1):
                event.reason = str(obstacle or Reason.NOT_ADMITTED)
                event.contended, event.prefill_budget = False, 0

    def _add_chunk(
        self, event: StepEvent, tracked: TrackedRequest, count: int
    ) -> TrackedRequest | None:
        """Add a prompt's chunk to the step. Returns the request if that ends its prompt."""
        request = tracked.request
        start = request.num_computed_tokens - count
        if not tracked.prefill_end:
            event.cached_tokens += self.requests.admit(tracked, start)
            self._timer.add(self.requests.admission(tracked, event.started_at, event.step))
        count = min(count, tracked.prefill_end - start)  # vLLM may pad a last token with drafts
        event.prefills.append(PrefillSpan(tracked.name, start, count))
        event.prefill_tokens += count
        if shares := self.requests.queue.shares:
            shares.charge_prompt(tracked, count)
        event.recomputed_tokens += count - tracked.report_up_to(start + count)
        if start + count < tracked.prefill_end:
            return None
        self.requests.start_decoding(tracked)
        return tracked

    def _longest_wait_ms(
        self, step: _InFlight, outputs: list[RequestOutput], now: float
    ) -> float | None:
        earliest = now
        for each in outputs:
            if each.new_token_ids and (tracked := self.requests.open.get(each.request_id)):
                earliest = min(earliest, tracked.last_token_at or now)
                tracked.last_token_at = now
        return (now - earliest) * 1000 if earliest < now else None
