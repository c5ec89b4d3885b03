"""The built-in values of `decode_priority`."""

from dataclasses import dataclass
from math import ceil, floor

from engine_bridge.protocol.reasons import Reason
from engine_bridge.scheduling.pacing.costs import ROUNDING, PromptCost
from engine_bridge.scheduling.pacing.rule import Allowance, PacingRule, StepLoad
from engine_bridge.support.arithmetic import ceil_div


class FinishWindow(PacingRule):
    """`auto`: let decodes that are about to end do so before a prompt slows them."""

    WINDOW = 4

    def allowance(self, load: StepLoad) -> Allowance:
        if load.fewest_tokens_left <= self.WINDOW:
            return Allowance(0, Reason.DECODE_FINISHING)
        return Allowance(min(self.policy.chunk, load.front.left), Reason.FRONT_PROMPT)


@dataclass(frozen=True)
class _Pace:
    prompt: tuple[str, int]  # a retracted request comes back longer, as a new prompt
    cost: PromptCost
    work_per_step: float  # 0 where the fit has nothing to go on


class Paced(PacingRule):
    """`paced`: spread a long prompt over shorter steps, while nobody else pays for it.

    The steps are equal in time rather than in tokens: where tokens grow dearer with context, as on
    a CPU, later chunks are smaller. Where they do not, the two are the same.
    """

    _pace: _Pace | None = None

    def allowance(self, load: StepLoad) -> Allowance:
        chunk, front = self.policy.chunk, load.front
        if front.uncached <= chunk:
            return Allowance(chunk, Reason.SHORT_PROMPT)
        if load.others_waiting:
            return Allowance(chunk, Reason.OTHERS_WAITING)
        # One pace for each prompt: a new one at each step would pile errors into the last chunk.
        if self._pace is None or self._pace.prompt != (front.request_id, front.length):
            self._pace = self._choose(load)
        cost, work, start = self._pace.cost, self._pace.work_per_step, front.length - front.left
        size = max(1, ceil(cost.tokens_within(start, work) - ROUNDING)) if work else chunk
        if size >= chunk:
            return Allowance(chunk, Reason.NO_SLACK)
        steps_left = load.fewest_tokens_left / self.costs.tokens_per_decode
        if steps_left < ceil(cost.work(start, front.left) / work - ROUNDING):
            return Allowance(chunk, Reason.DECODE_ENDS_FIRST)
        return Allowance(size, Reason.PACED)

    def _choose(self, load: StepLoad) -> _Pace:
        front = load.front
        cost = self.costs.prompt_cost(load.decodes, load.decode_context_tokens, load.draft_tokens)
        normal_ms = ceil_div(front.uncached, self.policy.chunk) * cost.overhead + cost.work(
            front.length - front.uncached, front.uncached
        )
        left_ms = cost.work(front.length - front.left, front.left)
        slack_ms = self.policy.stretch * normal_ms - (load.now - front.arrived_at) * 1000 - left_ms
        steps = max(1, floor(slack_ms / cost.overhead + ROUNDING)) if cost.overhead else 1
        return _Pace((front.request_id, front.length), cost, left_ms / steps)
