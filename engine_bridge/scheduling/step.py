"""A step as the scheduler keeps it while it is in flight."""

from engine_bridge.memory.allocator import Allocation, Pin
from engine_bridge.step.plan import Plan, Span
from engine_bridge.step.request import Request


class ScheduledStep(Plan):
    """A plan, with the decisions behind it. Most steps leave these class defaults as they are."""

    contended: bool = False
    budget: int = 0
    reason: str = ""
    target_share: float | None = None
    draft_reqs: int = 0
    draft_tokens: int = 0
    prefill_tokens: int = 0
    scored_tokens: int = 0
    cached_tokens: int = 0
    recomputed_tokens: int = 0
    passed: Request | None = None
    admitted: tuple[Request, ...] = ()
    preempted: tuple[Request, ...] = ()
    to_free: tuple[Allocation, ...] = ()  # of requests that ended while this step was in flight

    def __init__(self, decodes: list[Span], decode_context_tokens: int) -> None:
        self.spans, self.decodes, self.copies = decodes, len(decodes), []
        self.decode_context_tokens = decode_context_tokens
        self.pins: list[Pin] = []
