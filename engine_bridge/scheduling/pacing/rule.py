"""The interface of a pacing rule, built in or plugged in."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.policy import Policy
from engine_bridge.scheduling.pacing.costs import MeasuredCosts


@dataclass(frozen=True, slots=True)
class Allowance:
    tokens: int  # the scheduler keeps it between 0 and chunk
    reason: str  # stored with the step, and shown in the console
    target_share: float | None = None


@dataclass(frozen=True, slots=True)
class Prompt:
    """A prompt that is waiting or partly computed. Cached tokens are no part of its work."""

    request_id: str
    arrived_at: float
    length: int
    uncached: int  # tokens that the prefix cache lacked at admission
    left: int  # tokens still to compute

    @property
    def start(self) -> int:
        """The position of the next token to compute."""
        return self.length - self.left


@dataclass(frozen=True, slots=True, kw_only=True)
class StepLoad:
    """A contended step, before it gets its prompt tokens. Times are in seconds."""

    now: float
    step_counter: int
    decodes: int
    decode_context_tokens: int
    fewest_tokens_left: int  # of any decode, by its max_tokens
    draft_tokens: int = 0  # that the decodes carry
    front: Prompt
    prompts: Sequence[Prompt] = ()  # all that have a batch slot or could get one, `front` first
    others_waiting: int  # prompts behind `front`, started or not
    left_unstarted: bool  # the last step with a budget left a request that could run unstarted
    # Under async scheduling: does the running contended step have a prompt?
    in_flight_prefill: bool | None


class PacingRule(ABC):
    """A rule is made afresh at each switch. `allowance` is called on contended steps only."""

    def __init__(self, policy: Policy, costs: MeasuredCosts) -> None:
        self.policy = policy
        self.costs = costs

    @abstractmethod
    def allowance(self, load: StepLoad) -> Allowance: ...

    def observe(self, step: StepEvent) -> None:  # noqa: B027
        """Called with every finished step, contended or not."""
