"""How much memory a request needs before it starts, and who is retracted when memory runs out."""

from collections.abc import Mapping

from engine_bridge.memory.allocator import Allocation, AllocationPlan, Allocator
from engine_bridge.step.request import Request

Running = Mapping[Request, Allocation]


class ReserveAdmission:
    """Hold each request's whole max_tokens, so that no decode ever lacks a page."""

    def __init__(self, allocator: Allocator) -> None:
        self.allocator = allocator

    def horizon(self, request: Request) -> int:
        """The tokens that admission promises pages for."""
        return request.limit

    def margin(self, request: Request) -> int:
        """The blocks that must be free beyond those that a new request is promised."""
        return 0

    def set_aside(self, running: Running) -> int:
        """The blocks that running requests are expected to need beyond their promises."""
        return 0

    def next_to_retract(self, running: Running) -> Request | None:
        """The request to preempt when a step's decodes do not fit. Called until it gives None."""
        return None

    def decoded(self) -> None:
        """A step with decodes was planned."""

    def reset(self) -> None:
        """The engine is idle."""


class EstimateAdmission(ReserveAdmission):
    """Promise only the prompt, expect part of max_tokens, and retract when that was too little."""

    FIRST_RATIO = 0.7
    LAST_RATIO = 0.098
    DECAY_STEPS = 600
    MOST_EXPECTED = 4096
    STEPS_AFTER_RETRACTION = 20

    new_token_ratio = FIRST_RATIO

    def horizon(self, request: Request) -> int:
        return len(request.tokens)

    def margin(self, request: Request) -> int:
        length, need = len(request.tokens), self.allocator.blocks_needed
        return need(length + min(request.tokens_left, self.MOST_EXPECTED)) - need(length)

    def set_aside(self, running: Running) -> int:
        blocks = 0
        for request, allocation in running.items():
            expected = min(request.tokens_left, self.MOST_EXPECTED)
            if not request.given.ignore_eos:
                expected = round(expected * self.new_token_ratio)
            blocks += self.allocator.shortfall(allocation, len(request.tokens) + expected)
        return blocks

    def next_to_retract(self, running: Running) -> Request | None:
        steps = self.STEPS_AFTER_RETRACTION
        needed = sum(
            self.allocator.shortfall(
                allocation, min(request.limit, len(request.tokens) - 1 + steps)
            )
            for request, allocation in running.items()
        )
        if len(running) > 1 and needed > self.allocator.available:
            return min(running, key=lambda request: (request.generated, -request.prompt_tokens))
        generated = sum(request.generated + steps for request in running)
        self.new_token_ratio = min(1, generated / sum(request.max_tokens for request in running))
        return None

    def decoded(self) -> None:
        decay = (self.FIRST_RATIO - self.LAST_RATIO) / self.DECAY_STEPS
        self.new_token_ratio = max(self.LAST_RATIO, self.new_token_ratio - decay)

    def reset(self) -> None:
        self.new_token_ratio = self.FIRST_RATIO


ADMISSIONS = {"reserve": ReserveAdmission, "estimate": EstimateAdmission}


class MemoryBudget:
    """The blocks that one step may still promise to the requests that it admits."""

    def __init__(self, admission: ReserveAdmission, running: Running) -> None:
        self._admission = admission
        self._running = running
        self._set_aside: int | None = None  # worked out only when a plan needs it
        self._plans: dict[Request, AllocationPlan | None] = {}

    def plan_for(self, request: Request) -> AllocationPlan | None:
        """How to admit a waiting request now, or None if it does not fit."""
        if request not in self._plans:
            self._plans[request] = self.plan_beside(request, 0)
        return self._plans[request]

    def plan_beside(self, request: Request, blocks: int) -> AllocationPlan | None:
        """As `plan_for`, leaving that many more blocks free."""
        admission, allocator = self._admission, self._admission.allocator
        if self._set_aside is None:
            self._set_aside = admission.set_aside(self._running)
        spare = allocator.available - self._set_aside - admission.margin(request) - blocks
        horizon = admission.horizon(request)
        return allocator.plan(request.page_keys, len(request.tokens), horizon, spare)

    def admitted(self, request: Request) -> None:
        self._set_aside = (self._set_aside or 0) + self._admission.margin(request)

    def forget_plans(self) -> None:
        """Call once blocks were taken from the pool: that may have evicted a plan's prefix hit."""
        self._plans.clear()

    def blocks_for(self, request: Request) -> int:
        """What admitting a request would take with no prefix hit."""
        admission = self._admission
        return admission.allocator.blocks_needed(admission.horizon(request)) + admission.margin(
            request
        )
