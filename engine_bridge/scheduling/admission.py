"""How much memory a request must find before it starts, and who gives way when that was wrong."""

from collections.abc import Collection

from engine_bridge.memory.allocator import Allocator
from engine_bridge.scheduling.state import Request, Seated


class ReserveAdmission:
    """Hold each request's whole max_tokens, so that no decode ever lacks a page."""

    def __init__(self, allocator: Allocator) -> None:
        self.allocator = allocator

    def horizon(self, request: Request) -> int:
        """The tokens that admission promises pages for."""
        return request.limit

    def margin(self, request: Request) -> int:
        """The blocks that must be spare beyond a newcomer's promise."""
        return 0

    def set_aside(self, running: Collection[Seated]) -> int:
        """The blocks that running requests are expected to need beyond their promises."""
        return 0

    def next_to_retract(self, running: Collection[Seated]) -> Seated | None:
        """Asked again and again once a step's decodes do not fit, until it says None."""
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
        length, need = len(request.tokens), self.allocator.need
        return need(length + min(request.tokens_left, self.MOST_EXPECTED)) - need(length)

    def set_aside(self, running: Collection[Seated]) -> int:
        blocks = 0
        for lane in running:
            request = lane.request
            expected = min(request.tokens_left, self.MOST_EXPECTED)
            if not request.given.ignore_eos:
                expected = round(expected * self.new_token_ratio)
            blocks += self.allocator.shortfall(lane.holding, len(lane.tokens) + expected)
        return blocks

    def next_to_retract(self, running: Collection[Seated]) -> Seated | None:
        steps = self.STEPS_AFTER_RETRACTION
        needed = sum(
            self.allocator.shortfall(
                lane.holding, min(lane.request.limit, len(lane.tokens) - 1 + steps)
            )
            for lane in running
        )
        if len(running) > 1 and needed > self.allocator.available:
            return min(running, key=lambda lane: (lane.request.generated, -lane.prompt_tokens))
        generated = sum(lane.request.generated + steps for lane in running)
        self.new_token_ratio = min(1, generated / sum(lane.request.max_tokens for lane in running))
        return None

    def decoded(self) -> None:
        decay = (self.FIRST_RATIO - self.LAST_RATIO) / self.DECAY_STEPS
        self.new_token_ratio = max(self.LAST_RATIO, self.new_token_ratio - decay)

    def reset(self) -> None:
        self.new_token_ratio = self.FIRST_RATIO


ADMISSIONS = {"reserve": ReserveAdmission, "estimate": EstimateAdmission}
