"""The scheduler: every eligible decode, then prompts within the step's budget."""

from collections import deque
from functools import partial
from heapq import heappop, heappush
from itertools import chain
from operator import attrgetter

from engine_bridge.memory.allocator import Allocation, AllocationPlan, Allocator
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.reasons import Reason
from engine_bridge.scheduling.admission import Admission, MemoryBudget
from engine_bridge.scheduling.drafts import Drafter
from engine_bridge.scheduling.order import WaitingQueue
from engine_bridge.scheduling.pacing.costs import MeasuredCosts
from engine_bridge.scheduling.pacing.pacer import Decodes, LazyPrompts, Pacer
from engine_bridge.scheduling.pacing.rule import Allowance, Prompt
from engine_bridge.scheduling.step import ScheduledStep
from engine_bridge.step.executor import ExecutorInfo
from engine_bridge.step.layout import tokens_in_flight
from engine_bridge.step.plan import Span, logit_rows
from engine_bridge.step.request import Request

# Most steps have one of these, and an enum's members are slow to look up.
_NO_PROMPT, _NO_SEAT = Reason.NO_PROMPT.value, Reason.NO_SEAT.value
_request_of = attrgetter("request")


class Scheduler:
    """Plans steps, and knows no torch, HTTP or clock. Subclass it for `--scheduler-cls`."""

    # Cadence reads this before it advances, once for each step. A subclass that keeps no such
    # count sets it to None, and is then refused an interval above 1.
    step_counter: int | None = 0

    def __init__(self, info: ExecutorInfo, policy: Policy, costs: MeasuredCosts) -> None:
        self.allocator = Allocator(info.layout, info.blocks)
        self.waiting = WaitingQueue()
        self.running: dict[Request, Allocation] = {}
        # Each running request is in one of these ordered sets, unless its last token is in flight.
        self.prefilling: dict[Request, None] = {}
        self._decoding: dict[Request, None] = {}
        self._free_slots = list(range(info.max_seats))
        self._logit_rows = logit_rows(info.max_seats, info.draft_tokens)
        self._chunk_block = info.chunk_block_tokens
        self._in_flight: deque[ScheduledStep] = deque()
        self.costs = costs
        self.drafter = Drafter(info.draft_tokens, costs, self.allocator)
        self.configure(policy)

    def configure(self, policy: Policy) -> None:
        """Apply a policy. With requests open, only live keys may differ. If this raises, nothing
        has changed."""
        pacer, in_flight = Pacer(policy, self.costs), tokens_in_flight(policy, self.drafter.most)
        if self.running or self.waiting or self._in_flight:
            held = chain(self.running.values(), *(step.to_free for step in self._in_flight))
            limits = (request.limit for request in chain(self.running, self.waiting))
            self.allocator.widen(in_flight, held, limits)
        else:
            self.admission = Admission(self.allocator, policy.admission)
            self.allocator.configure(tokens_in_flight=in_flight, caching=policy.prefix_caching)
        for step in self._in_flight:
            pacer.planned(contended=step.contended, has_prefill=step.prefill_tokens > 0)
        self.waiting.rank_by(policy.short_first)
        self.waiting.share_by(policy, self.running)
        self.pacer, self.policy = pacer, policy

    def add(self, request: Request) -> None:
        if self.policy.short_first or self.policy.fair_share:  # else no rank needs it hashed yet
            request.uncached -= self.allocator.cached_tokens(request.page_keys, request.hit_length)
        self.waiting.add(request)

    def remove(self, request: Request, *, keep_pages: bool = True) -> None:
        """A request has ended. Its pages go to the prefix cache unless they may be corrupt."""
        if request.running:
            self._release_slot(request, keep_pages)
        else:
            self.waiting.remove(request)
            if shares := self.waiting.shares:
                shares.stopped(request)
        self._audit_if_idle()

    def schedule(self, now: float) -> ScheduledStep | None:
        """Plan a step. None means that nothing can run until the step in flight has ended."""
        if self._in_flight and self._in_flight[-1].draft_tokens:
            return None  # where its decodes go on depends on the drafts that it keeps
        preempted = self._page_decodes()
        if preempted is None:
            return None
        step = self._plan_decodes()
        if preempted:
            step.preempted = preempted
        if self.drafter.most and step.decodes:
            self.drafter.add_drafts(step, self.running)
        self._add_prompts(step, now)
        if not step.spans:
            return None
        if step.decodes:
            self.admission.decoded()
        if self.step_counter is not None:
            self.step_counter += 1
        if self.pacer.rule:
            self.pacer.planned(contended=step.contended, has_prefill=step.prefill_tokens > 0)
        self._in_flight.append(step)
        return step

    def commit(self, step: ScheduledStep, event: StepEvent | None) -> None:
        """A step is over. `event` is None if the step failed, and its requests were removed."""
        self._in_flight.remove(step)
        allocator = self.allocator
        if step.draft_tokens:
            self.drafter.settle(step, self.running)
        for span in step.prefills if step.prefill_tokens else ():
            if allocation := self.running.get(span.request):
                end = span.start + span.count
                allocator.cache_blocks(
                    allocation, end, prompt_ends=span.samples, checkpoint=span.checkpoint
                )
                allocator.free_outside_window(allocation, end)
        if allocator.windows:
            for span in step.spans[: step.decodes]:
                if allocation := self.running.get(span.request):
                    allocator.free_outside_window(allocation, span.start + span.count)
        if step.pins:
            allocator.unpin(step.pins)
        if event is None and self._in_flight:  # an earlier step may still be using those pages
            self._in_flight[-1].to_free += step.to_free
        else:
            for allocation in step.to_free:
                allocator.free(allocation)
        self.pacer.observe(event)
        if not self.running:
            self._audit_if_idle()

    def _audit_if_idle(self) -> None:
        if not (self.running or self.waiting or self._in_flight):
            self.admission.reset()
            self.allocator.audit_idle()

    def _page_decodes(self) -> tuple[Request, ...] | None:
        """Give each decode a page for its token. Returns the requests that were preempted to make
        room, or None if that must wait for the step in flight."""
        due = [request for request in self._decoding if request.computed >= request.paged]
        if not due:
            return ()
        allocator, running, unpromised = self.allocator, self.running, []
        for request in due:
            position, last, allocation = request.computed, request.limit - 1, running[request]
            if position >= last:  # its last token is in flight
                del self._decoding[request]
            elif position >= allocation.horizon:
                unpromised.append(request)
            else:  # `_grow`, without a call for each page
                paged = allocator.grow(allocation, position + 1)
                request.paged = paged if paged < last else last
        if not unpromised:
            return ()
        preempted: tuple[Request, ...] = ()
        needed = allocator.shortfall([(running[each], each.computed + 1) for each in unpromised])
        if needed and needed > allocator.available:
            if self._in_flight:  # no page could be reused before that step ends
                return None
            preempted = self._preempt()
        for request in unpromised:
            if request.running:
                self._grow(request, request.computed + 1)
        return preempted

    def _plan_decodes(self) -> ScheduledStep:
        positions = []
        for request in self._decoding:
            positions.append(position := request.computed)
            request.computed = position + 1
        return ScheduledStep(list(map(Span, self._decoding, positions)), sum(positions))

    def _preempt(self) -> tuple[Request, ...]:
        preempted = []
        while request := self.admission.next_to_preempt(self.running):
            self._release_slot(request, keep_pages=True)
            request.preemptions += 1
            preempted.append(request)
        for request in sorted(preempted, key=lambda each: each.arrived_at, reverse=True):
            self.waiting.add(request, front=True)
        return tuple(preempted)

    def _add_prompts(self, step: ScheduledStep, now: float) -> None:
        """Order the prompts, get the step's allowance, and divide that among them."""
        if not self.prefilling and not (self._slots_left() and self.waiting):
            step.reason = _NO_SEAT if self.waiting else _NO_PROMPT
            self.pacer.left_unstarted = False
            return
        memory = MemoryBudget(self.admission, self.running)
        order = self.waiting.order(self.prefilling, self._slots_left(), memory.fits)
        if not (order[0].running or memory.fits(order[0])):
            step.reason = Reason.NO_MEMORY
            self.pacer.left_unstarted = False
            return
        step.contended = step.decodes > 0
        allowance = self._allowance(step, order, memory, now)
        step.budget, step.reason = allowance.tokens, allowance.reason
        step.target_share = allowance.target_share
        self._divide(step, order, memory)
        if self.pacer.rule:
            self._admit_wholly_cached(step, memory)
            if step.budget:
                unstarted = self.waiting.first(min(1, self._slots_left()))
                self.pacer.left_unstarted = any(map(memory.fits, unstarted))
        if step.prefill_tokens:
            served = (span.request for span in step.prefills)
            step.passed = self.waiting.scheduled(step.prefill_tokens, served, self.prefilling)

    def _allowance(
        self, step: ScheduledStep, order: list[Request], memory: MemoryBudget, now: float
    ) -> Allowance:
        if not step.contended:
            return Allowance(self.policy.chunk, Reason.NO_DECODE)
        if not self.pacer.rule:
            return self.pacer.unpaced
        fewest_left = min([request.limit - request.computed for request in self._decoding])
        return self.pacer.allowance(
            now,
            self.step_counter or 0,
            Decodes(step.decodes, step.decode_context_tokens, fewest_left, step.draft_tokens),
            LazyPrompts(order, partial(_as_prompt, memory)),
            queued=len(self.prefilling) + len(self.waiting),
        )

    def _divide(self, step: ScheduledStep, order: list[Request], memory: MemoryBudget) -> None:
        """Share the step's budget among the prompts, in order. No waiter passes one that lacks
        memory."""
        admitting = True
        for request in order:
            if step.prefill_tokens >= step.budget or self._logit_rows_left(step) <= 0:
                return
            if not request.running:
                if not (admitting and (plan := memory.plan_for(request))):
                    admitting = False
                    continue
                self._admit(step, request, plan, memory)
            self._prefill(step, request, step.budget - step.prefill_tokens, memory)
            if request in self.prefilling:  # if it stopped at a fork, the next may want that state
                return

    def _admit_wholly_cached(self, step: ScheduledStep, memory: MemoryBudget) -> None:
        """A wholly cached prompt computes one token, as a decode does, so pacing does not hold it
        back. It may pass other waiters, but only if enough memory is left for them too."""
        passed_blocks = 0
        for request in self.waiting.first(self._slots_left()):
            if step.prefill_tokens >= self.policy.chunk or not self.allocator.caching:
                return
            if self._logit_rows_left(step) <= 0:
                return
            plan = None if request.preemptions else memory.plan_beside(request, passed_blocks)
            if plan and 0 < plan.hit.tokens == len(request.tokens) - 1:
                self._admit(step, request, plan, memory)
                self._prefill(step, request, 1, memory)
            else:
                passed_blocks += memory.blocks_for(request)

    def _slots_left(self) -> int:
        return max(0, self.policy.max_num_seqs - len(self.running))  # fewer slots evict nobody

    def _admit(
        self, step: ScheduledStep, request: Request, plan: AllocationPlan, memory: MemoryBudget
    ) -> None:
        """Move a request from waiting to running: give it a batch slot and its prefix hit."""
        self.waiting.remove(request)
        if shares := self.waiting.shares:
            shares.started(request)
        memory.admitted(request)
        allocation = self.allocator.allocate(request.page_keys, plan, step.copies, step.pins)
        self.running[request], self.prefilling[request] = allocation, None
        request.running, request.slot = True, heappop(self._free_slots)
        request.tables, request.computed = allocation.tables, plan.hit.tokens
        request.prefill_end = len(request.tokens)
        request.uncached = request.prefill_end - request.computed
        saved = request.report_up_to(request.computed)
        request.cached_tokens += saved
        step.cached_tokens += saved
        step.admitted += (request,)

    def _prefill(
        self, step: ScheduledStep, request: Request, most: int, memory: MemoryBudget
    ) -> None:
        """Add a chunk of up to `most` of the request's tokens to the step."""
        start, length = request.computed, request.prefill_end
        end = min(length, start + most)
        if self._chunk_block:
            end = _aligned_end(start, end, length, self._chunk_block)
        if request.unscored:
            end = min(end, request.hit_length - 1 + self._logit_rows_left(step))
        end = request.computed = self.allocator.chunk_end(self.running[request], start, end, length)
        self._grow(request, end)
        checkpoint = self.allocator.checkpoint(start, end, length, step.pins)
        memory.forget_plans()
        step.spans.append(Span(request, start, end - start, end == length, checkpoint))
        if request.unscored:
            scored = range(request.hit_length - 1, min(end, request.prompt_tokens - 1))
            step.spans[-1].scored = scored
            step.scored_tokens += len(scored)
            request.unscored -= len(scored)
        step.prefill_tokens += end - start
        if shares := self.waiting.shares:
            shares.charge_prompt(request, end - start)
        step.recomputed_tokens += end - start - request.report_up_to(end)
        if end == length:
            del self.prefilling[request]
            self._decoding[request] = None

    def _logit_rows_left(self, step: ScheduledStep) -> int:
        """The step's unused rows of logits. Only prompt logprobs can use them all up."""
        return self._logit_rows - len(step.spans) - step.draft_tokens - step.scored_tokens

    def _grow(self, request: Request, tokens: int) -> None:
        paged = self.allocator.grow(self.running[request], tokens)
        request.paged = paged if paged < request.limit else request.limit - 1

    def _release_slot(self, request: Request, keep_pages: bool) -> None:
        """Take a request out of the batch. Its blocks are freed once no step in flight uses
        them."""
        allocation = self.running.pop(request)
        if keep_pages and len(request.tokens) > request.prefill_end:
            self.allocator.cache_blocks(allocation, len(request.tokens) - 1)
        request.running = False
        if shares := self.waiting.shares:
            shares.stopped(request)
        self.prefilling.pop(request, None)
        self._decoding.pop(request, None)
        heappush(self._free_slots, request.slot)
        for step in reversed(self._in_flight):
            if request in map(_request_of, step.spans):
                step.to_free += (allocation,)
                return
        self.allocator.free(allocation)


def _as_prompt(memory: MemoryBudget, request: Request) -> Prompt:
    length = len(request.tokens)
    if request.running:
        uncached, done = request.uncached, request.computed
    else:
        done = plan.hit.tokens if (plan := memory.plan_for(request)) else 0
        uncached = length - done
    return Prompt(request.request_id, request.arrived_at, length, uncached, length - done)


def _aligned_end(start: int, end: int, length: int, block: int) -> int:
    """Where vLLM ends a hybrid model's chunk, so that a block's recurrent state can be cached."""
    boundary = (start // block + 1) * block
    if start % block or end < boundary:
        return min(end, boundary)
    return end if end == length else end // block * block
