"""The scheduler's bookkeeping: who holds which seat and pages, and how far each has come."""

from collections import deque
from heapq import heappop, heappush

from engine_bridge.memory.allocator import Allocation, AllocationPlan, Allocator
from engine_bridge.scheduling.admission import MemoryBudget
from engine_bridge.scheduling.queue import WaitingQueue
from engine_bridge.scheduling.step import ScheduledStep
from engine_bridge.step.executor import ExecutorInfo
from engine_bridge.step.plan import Span, logit_rows
from engine_bridge.step.request import Request


class Seats:
    """Moves a request from the queue to a seat, through its prompt, and out. It decides nothing."""

    def __init__(self, info: ExecutorInfo) -> None:
        self.allocator = Allocator(info.layout, info.blocks)
        self.waiting = WaitingQueue()
        self.running: dict[Request, Allocation] = {}
        # Each running request is in one of these ordered sets, unless its last token is in flight.
        self.prefilling: dict[Request, None] = {}
        self._decoding: dict[Request, None] = {}
        self._free_seats = list(range(info.max_seats))
        self._logit_rows = logit_rows(info.max_seats, info.draft_tokens)
        self._chunk_block = info.chunk_block_tokens
        self._in_flight: deque[ScheduledStep] = deque()

    def _admit(
        self, step: ScheduledStep, request: Request, plan: AllocationPlan, memory: MemoryBudget
    ) -> None:
        self.waiting.remove(request)
        memory.admitted(request)
        allocation = self.allocator.allocate(request.page_keys, plan, step.copies, step.pins)
        self.running[request], self.prefilling[request] = allocation, None
        request.running, request.seat = True, heappop(self._free_seats)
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
        step.recomputed_tokens += end - start - request.report_up_to(end)
        if end == length:
            del self.prefilling[request]
            self._decoding[request] = None

    def _logit_rows_left(self, step: ScheduledStep) -> int:
        """Only scored prompts can use them all up while a seat is free."""
        return self._logit_rows - len(step.spans) - step.draft_tokens - step.scored_tokens

    def _grow(self, request: Request, tokens: int) -> None:
        paged = self.allocator.grow(self.running[request], tokens)
        request.paged = paged if paged < request.limit else request.limit - 1

    def _unseat(self, request: Request, keep_pages: bool) -> None:
        allocation = self.running.pop(request)
        if keep_pages and len(request.tokens) > request.prefill_end:
            self.allocator.cache_blocks(allocation, len(request.tokens) - 1)
        request.running = False
        self.prefilling.pop(request, None)
        self._decoding.pop(request, None)
        heappush(self._free_seats, request.seat)
        for step in reversed(self._in_flight):
            if request in [span.request for span in step.spans]:
                step.to_free += (allocation,)
                return
        self.allocator.free(allocation)


def _aligned_end(start: int, end: int, length: int, block: int) -> int:
    """Where vLLM ends a hybrid model's chunk, so that a block's recurrent state can be cached."""
    boundary = (start // block + 1) * block
    if start % block or end < boundary:
        return min(end, boundary)
    return end if end == length else end // block * block
