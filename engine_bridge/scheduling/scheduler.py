"""The scheduler: every eligible decode, then prompts within the step's budget."""

from functools import partial
from itertools import chain, islice

from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.reasons import Reason
from engine_bridge.scheduling.admission import Admission, MemoryBudget
from engine_bridge.scheduling.drafts import Drafter
from engine_bridge.scheduling.pacing.costs import MeasuredCosts
from engine_bridge.scheduling.pacing.pacer import Decodes, LazyPrompts, Pacer
from engine_bridge.scheduling.pacing.rule import Allowance, Prompt
from engine_bridge.scheduling.seats import Seats
from engine_bridge.scheduling.step import ScheduledStep
from engine_bridge.step.executor import ExecutorInfo
from engine_bridge.step.layout import tokens_in_flight
from engine_bridge.step.plan import Span
from engine_bridge.step.request import Request

# Most steps have one of these, and an enum's members are slow to look up.
_NO_PROMPT, _NO_SEAT = Reason.NO_PROMPT.value, Reason.NO_SEAT.value


class Scheduler(Seats):
    """Plans steps, and knows no torch, HTTP or clock. Subclass it for `--scheduler-cls`."""

    # Cadence reads this before it advances, once for each step. A subclass that keeps no such
    # count sets it to None, and is then refused an interval above 1.
    step_counter: int | None = 0

    def __init__(self, info: ExecutorInfo, policy: Policy, costs: MeasuredCosts) -> None:
        super().__init__(info)
        self.costs = costs
        self.drafter = Drafter(info.draft_tokens, costs, self.allocator)
        self.configure(policy)

    def configure(self, policy: Policy) -> None:
        """Amid requests, only live keys may differ. If this raises, nothing has changed."""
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
        self.pacer, self.policy = pacer, policy

    def add(self, request: Request) -> None:
        if self.policy.short_first:  # otherwise no rank needs the prompt hashed this early
            request.uncached -= self.allocator.cached_tokens(request.page_keys, request.hit_length)
        self.waiting.add(request)

    def remove(self, request: Request, *, keep_pages: bool = True) -> None:
        """A request has ended. Its pages go to the prefix cache unless they may be corrupt."""
        if request.running:
            self._unseat(request, keep_pages)
        else:
            self.waiting.remove(request)
        self._audit_if_idle()

    def schedule(self, now: float) -> ScheduledStep | None:
        """Plan a step. None means that nothing can run until the step in flight has ended."""
        if self._in_flight and self._in_flight[-1].draft_tokens:
            return None  # where its decodes go on depends on the drafts that it keeps
        retracted = self._page_decodes()
        if retracted is None:
            return None
        step = self._plan_decodes()
        if retracted:
            step.retracted = retracted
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
        """Give each decode a page for its token. Returns the requests that were retracted to make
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
        retracted: tuple[Request, ...] = ()
        needed = allocator.shortfall([(running[each], each.computed + 1) for each in unpromised])
        if needed and needed > allocator.available:
            if self._in_flight:  # no page could be reused before that step ends
                return None
            retracted = self._retract()
        for request in unpromised:
            if request.running:
                self._grow(request, request.computed + 1)
        return retracted

    def _plan_decodes(self) -> ScheduledStep:
        positions = []
        for request in self._decoding:
            positions.append(position := request.computed)
            request.computed = position + 1
        return ScheduledStep(list(map(Span, self._decoding, positions)), sum(positions))

    def _retract(self) -> tuple[Request, ...]:
        retracted = []
        while request := self.admission.next_to_retract(self.running):
            self._unseat(request, keep_pages=True)
            request.retractions += 1
            retracted.append(request)
        for request in sorted(retracted, key=lambda each: each.arrived_at, reverse=True):
            self.waiting.add(request, front=True)
        return tuple(retracted)

    def _add_prompts(self, step: ScheduledStep, now: float) -> None:
        """Order the prompts, get the step's allowance, and divide that among them."""
        if not self.prefilling and not (self._seats_left() and self.waiting):
            step.reason = _NO_SEAT if self.waiting else _NO_PROMPT
            self.pacer.left_unstarted = False
            return
        memory = MemoryBudget(self.admission, self.running)
        order = self.waiting.order(self.prefilling, self._seats_left(), memory.fits)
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
                unstarted = islice(self.waiting, min(1, self._seats_left()))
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
        """Give each prompt in turn what is left. No waiter passes one that lacks memory."""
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
        for request in list(islice(self.waiting, self._seats_left())):
            if step.prefill_tokens >= self.policy.chunk or not self.allocator.caching:
                return
            if self._logit_rows_left(step) <= 0:
                return
            plan = None if request.retractions else memory.plan_beside(request, passed_blocks)
            if plan and 0 < plan.hit.tokens == len(request.tokens) - 1:
                self._admit(step, request, plan, memory)
                self._prefill(step, request, 1, memory)
            else:
                passed_blocks += memory.blocks_for(request)

    def _seats_left(self) -> int:
        return max(0, self.policy.max_num_seqs - len(self.running))  # fewer seats evict nobody


def _as_prompt(memory: MemoryBudget, request: Request) -> Prompt:
    length = len(request.tokens)
    if request.running:
        uncached, done = request.uncached, request.computed
    else:
        done = plan.hit.tokens if (plan := memory.plan_for(request)) else 0
        uncached = length - done
    return Prompt(request.request_id, request.arrived_at, length, uncached, length - done)
