"""The pacer: all of pacing behind one object, which our scheduler or vLLM's drives."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, overload

from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.reasons import Reason
from engine_bridge.protocol.status import Fairness
from engine_bridge.scheduling.pacing.costs import MeasuredCosts
from engine_bridge.scheduling.pacing.registry import pacing_rule
from engine_bridge.scheduling.pacing.rule import Allowance, PacingRule, Prompt, StepLoad
from engine_bridge.scheduling.pacing.share import ComputeShare

R = TypeVar("R")


class Decodes(NamedTuple):
    """The decodes of the step that is being planned."""

    requests: int
    context_tokens: int
    fewest_tokens_left: int
    draft_tokens: int = 0


class LazyPrompts(Sequence[Prompt], Generic[R]):
    """A scheduler's own requests as prompts. Most rules read only the first, so each is
    described only when it is read."""

    def __init__(self, requests: Sequence[R], describe: Callable[[R], Prompt]) -> None:
        self._requests = requests
        self._describe = describe

    def __len__(self) -> int:
        return len(self._requests)

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Prompt]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return LazyPrompts(self._requests[index], self._describe)
        return self._describe(self._requests[index])


class Pacer:
    """Gives each contended step its prompt budget, and learns from step events alone.

    A switch makes a new pacer over the same `costs`. With no pacing key on, `rule` is None, and
    the scheduler need only call `observe`.
    """

    def __init__(self, policy: Policy, costs: MeasuredCosts) -> None:
        self.rule = pacing_rule(policy, costs)
        self.costs = costs
        # The scheduler sets this after each step that allowed prefill: a request that had a slot
        # and memory got no token of it.
        self.left_unstarted = False
        self.unpaced = Allowance(policy.chunk, Reason.UNPACED)
        self._overlap = policy.overlap
        self._in_flight = 0
        self._newest_had_prefill: bool | None = None  # None if that step was not contended

    def allowance(
        self,
        now: float,
        step_counter: int,
        decodes: Decodes,
        prompts: Sequence[Prompt],
        queued: int,
    ) -> Allowance:
        """The prefill budget of a contended step. `prompts` could run, in that order. `queued` also
        counts the prompts that have no batch slot."""
        if self.rule is None:
            return self.unpaced
        load = StepLoad(
            now=now,
            step_counter=step_counter,
            decodes=decodes.requests,
            decode_context_tokens=decodes.context_tokens,
            fewest_tokens_left=decodes.fewest_tokens_left,
            draft_tokens=decodes.draft_tokens,
            front=prompts[0],
            prompts=prompts,
            others_waiting=queued - 1,
            left_unstarted=self.left_unstarted,
            in_flight_prefill=self._newest_had_prefill if self._in_flight else None,
        )
        wanted = self.rule.allowance(load)
        tokens = max(0, min(int(wanted.tokens), self.unpaced.tokens))
        return Allowance(tokens, str(wanted.reason), wanted.target_share)

    def planned(self, *, contended: bool, has_prefill: bool) -> None:
        """Note that a step is now in flight."""
        self._in_flight += 1
        self._newest_had_prefill = has_prefill if contended else None

    def observe(self, step: StepEvent | None, *, fit: bool = True) -> None:
        """The oldest step in flight has ended, or with None has failed.

        Without `fit`, the caller gives `costs` the step later, once its time can be trusted.
        """
        if step and fit:
            self.costs.observe(step, overlapped=self._overlap)
        if self.rule:
            self._in_flight -= 1
            if step:
                self.rule.observe(step)

    def observe_repeats(self, steps: Sequence[StepEvent]) -> None:
        """As `observe` and `planned`, for a series of identical decode-only steps."""
        if self.rule and type(self.rule).observe is not PacingRule.observe:
            for step in steps:
                self.costs.observe(step, overlapped=self._overlap)
                self.rule.observe(step)
        else:
            self.costs.observe_decodes(steps, overlapped=self._overlap)

    def fairness(self, backlog_tokens: int) -> Fairness:
        fairness = self.rule.fairness() if isinstance(self.rule, ComputeShare) else Fairness()
        fairness.local_prefill_backlog_tokens = backlog_tokens
        return fairness
