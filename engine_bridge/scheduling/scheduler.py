"""The scheduler: every eligible decode, then prompts within the step's budget."""

from collections import deque
from heapq import heappop, heappush
from itertools import islice
from typing import cast

from engine_bridge.memory.allocator import AllocationPlan, Allocator
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.reasons import Reason
from engine_bridge.scheduling.admission import ADMISSIONS
from engine_bridge.scheduling.pacing.costs import MeasuredCosts
from engine_bridge.scheduling.pacing.registry import pacing_rule
from engine_bridge.scheduling.pacing.rule import PacingRule, Prompt, StepLoad
from engine_bridge.scheduling.queue import WaitingQueue
from engine_bridge.scheduling.state import Request, Seated, Step
from engine_bridge.step.executor import ExecutorInfo
from engine_bridge.step.plan import Prefill

# Most steps have one of these, and an enum's members are slow to look up.
_NO_PROMPT, _NO_SEAT = Reason.NO_PROMPT.value, Reason.NO_SEAT.value


class Scheduler:
    """Knows no torch, HTTP or clock. Subclass it for `--scheduler-cls`."""

    # Cadence reads it before it advances, once for each step. A subclass that keeps no such
    # count sets it to None, and is then refused an interval above 1.
    step_counter: int | None = 0

    def __init__(self, info: ExecutorInfo, policy: Policy, costs: MeasuredCosts) -> None:
        self.costs = costs
        self.allocator = Allocator(info.layout, info.blocks)
        self.waiting = WaitingQueue()
        # Dicts serve as ordered sets.
        self.running: dict[Seated, None] = {}
        self.prefilling: dict[Seated, None] = {}
        self._decoding: dict[Seated, None] = {}
        self._free_seats = list(range(info.max_seats))
        self._in_flight: deque[Step] = deque()
        self._set_aside: int | None = None  # admission's outlook, worked out once in a step
        self.configure(policy)

    def configure(self, policy: Policy) -> None:
        """Only while idle. If this raises, nothing has changed."""
        self.pacing = pacing_rule(policy, self.costs)
        self.policy = policy
        self.admission = ADMISSIONS[policy.admission](self.allocator)
        self.allocator.configure(
            tokens_in_flight=policy.chunk * (2 if policy.overlap else 1),
            caching=policy.prefix_caching,
        )
        self._left_unstarted = False

    def add(self, request: Request) -> None:
        self.waiting.add(request)

    def remove(self, request: Request, *, keep_pages: bool = True) -> None:
        """A request has ended. Its pages go to the prefix cache unless they may be wrong."""
        if request.lane is None:
            self.waiting.remove(request)
        else:
            self._unseat(request.lane, keep_pages)
        self._rest_if_idle()

    def schedule(self, now: float) -> Step | None:
        """Plan a step. None means that nothing can run until the step in flight has ended."""
        step = Step()
        if not self._page_decodes(step):
            return None
        decodes = list(self._decoding)
        step.decodes.extend(decodes)
        step.positions = [lane.computed for lane in decodes]
        self._add_prompts(step, now)
        if not decodes and not step.prefills:
            return None
        for lane in decodes:
            lane.computed += 1
        if decodes:
            self.admission.decoded()
        if self.step_counter is not None:
            self.step_counter += 1
        self._in_flight.append(step)
        return step

    def commit(self, step: Step, record: StepEvent | None) -> None:
        """A step is over. `record` is None if it failed, and its requests were removed."""
        self._in_flight.remove(step)
        allocator = self.allocator
        for prefill in step.prefills:
            if (lane := cast(Seated, prefill.lane)).live:
                end = prefill.start + prefill.count
                allocator.remember(
                    lane.holding, end, prompt_ends=prefill.samples, checkpoint=prefill.checkpoint
                )
                allocator.slide(lane.holding, end)
        if allocator.windows:
            decodes = cast("list[Seated]", step.decodes)
            for lane, position in zip(decodes, step.positions, strict=True):
                if lane.live:
                    allocator.slide(lane.holding, position + 1)
        if step.pins:
            allocator.unpin(step.pins)
        if record is None and self._in_flight:  # it may have failed before an earlier step ended
            self._in_flight[-1].leaving += step.leaving
        else:
            for holding in step.leaving:
                allocator.release(holding)
        if self.pacing and record:
            self.pacing.observe(record)
        self._rest_if_idle()

    def _rest_if_idle(self) -> None:
        if not (self.running or self.waiting or self._in_flight):
            self.admission.reset()
            self.allocator.audit_idle()

    def _page_decodes(self, step: Step) -> bool:
        """Give each decode a page for its token, retracting requests if the pool has too few."""
        due = [lane for lane in self._decoding if lane.computed >= lane.room]
        if not due:
            return True
        needed = 0
        for lane in due:
            if lane.computed >= lane.request.limit - 1:  # its last token is in flight
                del self._decoding[lane]
            elif lane.computed >= lane.holding.horizon:
                needed += self.allocator.shortfall(lane.holding, lane.computed + 1)
        if needed and needed > self.allocator.available:
            if self._in_flight:  # no page could be reused before that step ends
                return False
            self._retract(step)
        for lane in due:
            if lane in self._decoding:
                self._grow(lane, lane.computed + 1)
        return True

    def _retract(self, step: Step) -> None:
        while lane := self.admission.next_to_retract(self.running):
            self._unseat(lane, keep_pages=True)
            lane.request.retractions += 1
            step.retracted += (lane.request,)
        for request in sorted(step.retracted, key=lambda r: r.arrived_at, reverse=True):
            self.waiting.add(request, front=True)

    def _add_prompts(self, step: Step, now: float) -> None:
        self._set_aside = quote = None
        if not self.prefilling:
            if not self.waiting:
                step.reason = _NO_PROMPT
            elif not self._seats_left():
                step.reason = _NO_SEAT
            elif not (quote := self._quote_front()):
                step.reason = Reason.NO_MEMORY
            if quote is None:
                self._left_unstarted = False
                return
        step.contended = bool(step.decodes)
        step.budget = self.policy.chunk
        step.reason = Reason.UNPACED if step.contended else Reason.NO_DECODE
        if step.contended and self.pacing:
            self._pace(self.pacing, step, self._front(quote), now)

        for lane in list(self.prefilling):
            if step.prefill_tokens < step.budget:
                self._prefill(step, lane, step.budget - step.prefill_tokens)
        while step.prefill_tokens < step.budget and (quote := quote or self._quote_front()):
            lane = self._admit(step, next(iter(self.waiting)), quote)
            self._prefill(step, lane, step.budget - step.prefill_tokens)
            quote = None
        if self.pacing:
            self._admit_wholly_cached(step)
            if step.budget:
                self._left_unstarted = self._quote_front() is not None

    def _front(self, quote: AllocationPlan | None) -> Prompt:
        if quote is None:
            lane = next(iter(self.prefilling))
            request, uncached, done = lane.request, lane.uncached, lane.computed
        else:
            request, done = next(iter(self.waiting)), quote.hit.tokens
            uncached = len(request.tokens) - done
        length = len(request.tokens)
        return Prompt(request.request_id, request.arrived_at, length, uncached, length - done)

    def _pace(self, rule: PacingRule, step: Step, front: Prompt, now: float) -> None:
        ahead = self._in_flight[-1] if self._in_flight else None
        load = StepLoad(
            now=now,
            step_counter=self.step_counter or 0,
            decodes=len(step.decodes),
            decode_context_tokens=sum(step.positions),
            fewest_tokens_left=min(d.request.limit - d.computed for d in self._decoding) - 1,
            front=front,
            others_waiting=len(self.prefilling) + len(self.waiting) - 1,
            left_unstarted=self._left_unstarted,
            in_flight_prefill=bool(ahead.prefills) if ahead and ahead.contended else None,
        )
        allowance = rule.allowance(load)
        step.budget = max(0, min(int(allowance.tokens), self.policy.chunk))
        step.reason, step.target_share = str(allowance.reason), allowance.target_share

    def _admit_wholly_cached(self, step: Step) -> None:
        """Its one token is outside the pacing budget. It leaves room for those that it passes."""
        passed = 0
        for request in list(islice(self.waiting, self._seats_left())):
            if step.prefill_tokens >= self.policy.chunk or not self.allocator.caching:
                return
            quote = None if request.retractions else self._quote(request, beside=passed)
            if quote and 0 < quote.hit.tokens == len(request.tokens) - 1:
                self._prefill(step, self._admit(step, request, quote), 1)
            else:
                passed += self.allocator.need(self.admission.horizon(request))
                passed += self.admission.margin(request)

    def _seats_left(self) -> int:
        return self.policy.max_num_seqs - len(self.running)

    def _quote_front(self) -> AllocationPlan | None:
        if not self.waiting or not self._seats_left():
            return None
        return self._quote(next(iter(self.waiting)))

    def _quote(self, request: Request, beside: int = 0) -> AllocationPlan | None:
        if self._set_aside is None:
            self._set_aside = self.admission.set_aside(self.running)
        spare = self.allocator.available - self._set_aside - self.admission.margin(request) - beside
        horizon = self.admission.horizon(request)
        return self.allocator.quote(request.keys, len(request.tokens), horizon, spare)

    def _admit(self, step: Step, request: Request, quote: AllocationPlan) -> Seated:
        self.waiting.remove(request)
        self._set_aside = (self._set_aside or 0) + self.admission.margin(request)
        holding = self.allocator.admit(request.keys, quote, step.copies, step.pins)
        length, cached = len(request.tokens), quote.hit.tokens
        lane = request.lane = Seated(
            seat=heappop(self._free_seats),
            tokens=request.tokens,
            prompt_tokens=request.prompt_tokens,
            sampling=request.given.sampling,
            tables=holding.tables,
            request=request,
            holding=holding,
            computed=cached,
            prefill_end=length,
            uncached=length - cached,
        )
        self.running[lane] = self.prefilling[lane] = None
        saved = request.account(cached)
        request.cached_tokens += saved
        step.cached_tokens += saved
        step.admitted += (request,)
        return lane

    def _prefill(self, step: Step, lane: Seated, most: int) -> None:
        start, length = lane.computed, lane.prefill_end
        end = lane.computed = min(length, start + most)
        self._grow(lane, end)
        checkpoint = self.allocator.checkpoint(start, end, length, step.pins)
        step.prefills.append(Prefill(lane, start, end - start, end == length, checkpoint))
        step.prefill_tokens += end - start
        step.recomputed_tokens += end - start - lane.request.account(end)
        if end == length:
            del self.prefilling[lane]
            self._decoding[lane] = None

    def _grow(self, lane: Seated, tokens: int) -> None:
        lane.room = min(self.allocator.grow(lane.holding, tokens), lane.request.limit - 1)

    def _unseat(self, lane: Seated, keep_pages: bool) -> None:
        if keep_pages and len(lane.tokens) > lane.prefill_end:
            self.allocator.remember(lane.holding, len(lane.tokens) - 1)
        lane.live, lane.request.lane = False, None
        del self.running[lane]
        self.prefilling.pop(lane, None)
        self._decoding.pop(lane, None)
        heappush(self._free_seats, lane.seat)
        for step in reversed(self._in_flight):
            if lane in step.lanes():
                step.leaving += (lane.holding,)
                return
        self.allocator.release(lane.holding)
