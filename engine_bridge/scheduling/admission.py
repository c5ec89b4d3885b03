"""How much memory a request needs before it starts, and who is preempted when memory runs out."""

from collections.abc import Collection, Mapping

from engine_bridge.memory.allocator import Allocation, AllocationPlan, Allocator
from engine_bridge.step.request import Request

Running = Mapping[Request, Allocation]


class Admission:
    """Admission control. A request is promised blocks either for all of its max_tokens, or only for
    the tokens that it has, with an estimate of the rest. The second kind is preempted when the
    estimates were too low."""

    FIRST_RATIO = 0.7
    LAST_RATIO = 0.098
    DECAY_STEPS = 600
    MOST_EXPECTED = 4096
    STEPS_AFTER_PREEMPTION = 20
    # An open-ended request's max_tokens says nothing of its length, and may be the whole pool.
    OPEN_ENDED_EXPECTED = 1024
    OPEN_ENDED_POOL_PARTS = 8

    def __init__(self, allocator: Allocator, mode: str) -> None:
        self.allocator = allocator
        self.new_token_ratio = self.FIRST_RATIO
        self._estimates_all = mode == "estimate"
        layout = allocator.layout
        pool_tokens = allocator.pool.total // len(layout.groups) * layout.page_tokens
        self._open_ended_expected = max(
            self.STEPS_AFTER_PREEMPTION,
            min(self.OPEN_ENDED_EXPECTED, pool_tokens // self.OPEN_ENDED_POOL_PARTS),
        )

    def horizon(self, request: Request) -> int:
        """The tokens that admission promises pages for."""
        return len(request.tokens) if self._estimates(request) else request.limit

    def margin(self, request: Request) -> int:
        """The blocks that must be free beyond those that a new request is promised."""
        if not self._estimates(request):
            return 0
        length, need = len(request.tokens), self.allocator.blocks_needed
        return need(length + self._most_expected(request)) - need(length)

    def set_aside(self, running: Running) -> int:
        """The blocks that running requests are expected to need beyond their promises."""
        lengths, ratio = [], self.new_token_ratio
        for request in self.estimated(running):
            expected = self._most_expected(request)
            if not request.given.ignore_eos:
                expected = round(expected * ratio)
            lengths.append((running[request], len(request.tokens) + expected))
        return self.allocator.shortfall(lengths)

    def next_to_preempt(self, running: Running) -> Request | None:
        """The request to preempt when a step's decodes do not fit. Called until it gives None."""
        steps, estimated = self.STEPS_AFTER_PREEMPTION, self.estimated(running)
        needed = self.allocator.shortfall(
            (running[request], min(request.limit, len(request.tokens) - 1 + steps))
            for request in estimated
        )
        if len(running) > 1 and needed > self.allocator.available:
            return min(estimated, key=lambda r: (-r.priority, r.generated, -r.prompt_tokens))
        if estimated:
            generated = sum(request.generated + steps for request in estimated)
            asked = sum(
                self._open_ended_expected if request.given.open_ended else request.max_tokens
                for request in estimated
            )
            self.new_token_ratio = min(1, generated / asked)
        return None

    def estimated(self, running: Running) -> Collection[Request]:
        """The requests that were not promised all of their max_tokens."""
        return running if self._estimates_all else [r for r in running if r.given.open_ended]

    def decoded(self, steps: int = 1) -> None:
        """Decay `new_token_ratio` for that many decode steps."""
        if (ratio := self.new_token_ratio) != self.LAST_RATIO:
            decay = (self.FIRST_RATIO - self.LAST_RATIO) / self.DECAY_STEPS
            for _ in range(steps):  # a product would round otherwise
                ratio -= decay
            self.new_token_ratio = max(self.LAST_RATIO, ratio)

    def reset(self) -> None:
        """Restore `new_token_ratio`, once the engine is idle."""
        self.new_token_ratio = self.FIRST_RATIO

    def _estimates(self, request: Request) -> bool:
        return self._estimates_all or request.given.open_ended

    def _most_expected(self, request: Request) -> int:
        most = self._open_ended_expected if request.given.open_ended else self.MOST_EXPECTED
        left = request.limit - len(request.tokens)
        return left if left < most else most  # faster than min(), and this runs for each request


class MemoryBudget:
    """The blocks that one step may still promise to the requests that it admits."""

    def __init__(self, admission: Admission, running: Running) -> None:
        self._admission = admission
        self._running = running
        self._set_aside: int | None = None  # worked out only when a plan needs it
        self._plans: dict[Request, AllocationPlan | None] = {}

    def plan_for(self, request: Request) -> AllocationPlan | None:
        """How to admit a waiting request now, or None if it does not fit."""
        if request not in self._plans:
            self._plans[request] = self.plan_beside(request, 0)
        return self._plans[request]

    def fits(self, request: Request) -> bool:
        return self.plan_for(request) is not None

    def plan_beside(self, request: Request, blocks: int) -> AllocationPlan | None:
        """As `plan_for`, leaving that many more blocks free."""
        admission, allocator = self._admission, self._admission.allocator
        if self._set_aside is None:
            self._set_aside = admission.set_aside(self._running)
        spare = allocator.available - self._set_aside - admission.margin(request) - blocks
        horizon = admission.horizon(request)
        return allocator.plan(request.page_keys, request.hit_length, horizon, spare)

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
