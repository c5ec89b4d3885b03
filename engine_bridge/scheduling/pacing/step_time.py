"""`step_ms`."""

from collections.abc import Sequence

from engine_bridge.protocol.reasons import Reason
from engine_bridge.scheduling.pacing.costs import ROUNDING, PromptCost
from engine_bridge.scheduling.pacing.rule import Allowance, PacingRule, Prompt, StepLoad


class StepTime(PacingRule):
    """Give prompts the time that the decodes leave of `step_ms`, by the measured costs."""

    FEWEST_TOKENS = 16  # so that a prompt ends even where the decodes alone take too long
    USUAL_OVERRUN, MOST_OVERRUN = 1.05, 2.0

    def allowance(self, load: StepLoad) -> Allowance:
        cost = self.costs.prompt_cost(load.decodes, load.decode_context_tokens, load.draft_tokens)
        if not (cost.per_token or cost.per_context):
            return Allowance(self.policy.chunk, Reason.NOT_TIMED)
        work_ms, reason = self._work_ms(load, cost)
        tokens = self._tokens_within(work_ms, load.prompts, cost)
        if tokens < (fewest := min(self.FEWEST_TOKENS, load.front.left)):
            return Allowance(fewest, Reason.NO_TIME_LEFT)
        return Allowance(tokens, reason)

    def _work_ms(self, load: StepLoad, cost: PromptCost) -> tuple[float, Reason]:
        step_ms = self.policy.step_ms
        assert isinstance(step_ms, int | float)
        # The fit follows the usual step. Where steps scatter or have slowed, aim by the slow ones.
        overrun = min(self.costs.overrun(least_ms=step_ms / 2), self.MOST_OVERRUN)
        return step_ms / max(1, overrun / self.USUAL_OVERRUN) - cost.overhead, Reason.STEP_TIME

    def _tokens_within(self, work_ms: float, prompts: Sequence[Prompt], cost: PromptCost) -> int:
        """Each prompt's tokens are priced at its own position."""
        tokens = 0
        for prompt in prompts:
            if work_ms <= 0 or tokens >= self.policy.chunk:
                break
            start = prompt.length - prompt.left
            if (fitting := int(cost.tokens_within(start, work_ms) + ROUNDING)) < prompt.left:
                return tokens + fitting
            tokens += prompt.left
            work_ms -= cost.work(start, prompt.left)
        return tokens


class AutoStepTime(StepTime):
    """`auto`: the work of half a chunk, except where shorter steps would not pay."""

    MOST_DECODES = 16  # beside more than these, a short prompt is cut like any other

    def allowance(self, load: StepLoad) -> Allowance:
        if load.others_waiting >= len(load.prompts):
            return Allowance(self.policy.chunk, Reason.SEATS_SHORT)
        return super().allowance(load)

    def _work_ms(self, load: StepLoad, cost: PromptCost) -> tuple[float, Reason]:
        chunk, front = self.policy.chunk, load.front
        work_ms = cost.work(0, chunk / 2)
        if front.uncached <= chunk and load.decodes <= self.MOST_DECODES:
            whole_ms = cost.work(front.length - front.left, front.left)
            if whole_ms > work_ms:
                return whole_ms, Reason.SHORT_PROMPT
        return work_ms, Reason.STEP_TIME
