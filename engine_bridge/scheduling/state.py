"""What the scheduler keeps of a request, of its stay on a seat, and of a step in flight."""

from dataclasses import dataclass

from engine_bridge.memory.allocator import Allocation, Pin
from engine_bridge.memory.prefix import PageKeys
from engine_bridge.protocol.events import Outcome
from engine_bridge.step.plan import Lane, Plan
from engine_bridge.step.request import NewRequest


class Request:
    """A request from its arrival to its end."""

    __slots__ = (
        "accounted",
        "arrived_at",
        "cached_tokens",
        "given",
        "keys",
        "lane",
        "limit",
        "max_tokens",
        "prompt_tokens",
        "request_id",
        "retractions",
        "tokens",
        "watch_from",
    )

    def __init__(self, given: NewRequest, arrived_at: float, page_tokens: int) -> None:
        self.given = given
        self.request_id = given.request_id
        self.arrived_at = arrived_at
        self.tokens = list(given.prompt)  # the output is appended
        self.keys = PageKeys(self.tokens, page_tokens)
        self.prompt_tokens = len(self.tokens)
        self.max_tokens = given.max_tokens
        self.limit = self.prompt_tokens + given.max_tokens
        # No shorter length can be its end, which spares most tokens of a benchmark the test.
        self.watch_from = self.prompt_tokens
        if not (given.stop_check or given.sampling.stop_tokens):
            self.watch_from += min(given.max_tokens, given.stop_after or given.max_tokens)
        self.cached_tokens = 0
        self.accounted = 0  # prompt tokens that steps have reported as cached or computed
        self.retractions = 0
        self.lane: Seated | None = None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def tokens_left(self) -> int:
        return self.limit - len(self.tokens)

    def outcome(self) -> Outcome | None:
        """How its newest token ends it, if it does. Ask once for each token."""
        given, token, generated = self.given, self.tokens[-1], self.generated
        if given.stop_check and given.stop_check(token):
            return "stop"
        if token in given.sampling.stop_tokens and generated > given.sampling.min_tokens:
            return "stop"
        if generated == self.max_tokens:
            return "length"
        return "stop" if generated == given.stop_after else None

    def account(self, position: int) -> int:
        """How many prompt tokens before `position` no step has reported yet."""
        fresh = max(0, min(position, self.prompt_tokens) - self.accounted)
        self.accounted += fresh
        return fresh


@dataclass(slots=True, eq=False)
class Seated(Lane):
    request: Request
    holding: Allocation
    computed: int  # counts tokens in flight
    prefill_end: int  # the prompt's length, with the output that a retraction made part of it
    uncached: int  # how much of that was left to compute at admission
    room: int = 0  # a decode at this position needs a page, or is past max_tokens
    live: bool = True  # false once it has left its seat: its tokens in flight are dropped


class Step(Plan):
    """A plan, with the decisions behind it. Most steps leave these as they are."""

    contended: bool = False
    budget: int = 0
    reason: str = ""
    target_share: float | None = None
    prefill_tokens: int = 0
    cached_tokens: int = 0
    recomputed_tokens: int = 0
    admitted: tuple[Request, ...] = ()
    retracted: tuple[Request, ...] = ()
    leaving: tuple[Allocation, ...] = ()  # freed when this step ends

    def __init__(self) -> None:
        self.decodes, self.positions, self.prefills, self.copies = [], [], [], []
        self.pins: list[Pin] = []

    def lanes(self) -> list[Lane]:
        return [*self.decodes, *(prefill.lane for prefill in self.prefills)]
