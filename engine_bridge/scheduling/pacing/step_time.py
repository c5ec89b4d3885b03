"""The pacing rules behind `step_ms`: size prefill chunks so that a step takes a target time."""

from collections import Counter
from collections.abc import Sequence

from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.reasons import Reason
from engine_bridge.scheduling.pacing.costs import MeasuredCosts
from engine_bridge.scheduling.pacing.prompt_cost import (
    ARITHMETIC_BOUND_MS,
    FEWEST_TOKENS,
    MOST_SLOWDOWN,
    PromptCost,
)
from engine_bridge.scheduling.pacing.rule import Allowance, PacingRule, Prompt, StepLoad
from engine_bridge.step.timings import size_class
from engine_bridge.step.work import attended


class StepTime(PacingRule):
    """Give prompts the tokens that fit in `step_ms`, unless that would starve them."""

    USUAL_OVERRUN, MOST_OVERRUN = 1.05, 2.0
    NOISE, TRIAL_MARGIN = 1.1, 1.25  # so that noise calls for no trial, nor for a second
    TRIAL_STEPS = 3  # the host's clock times a step rightly only between two like it

    def __init__(self, policy: Policy, costs: MeasuredCosts) -> None:
        super().__init__(policy, costs)
        self._trials: Counter[int] = Counter()  # by size, since their times come only later
        self._extent_at_trial = 0, 0  # what had been timed before the last larger trial
        self._last_load: tuple[int, float, Prompt] | None = None
        self._owed = 0.0

    def allowance(self, load: StepLoad) -> Allowance:
        chunk = self.policy.chunk
        cost = self.costs.prompt_cost(load.decodes, load.decode_context_tokens, load.draft_tokens)
        if not cost.largest_timed:
            return Allowance(chunk, Reason.NOT_TIMED)
        aim_ms, reason = self._aim_ms(load, cost)
        tokens, all_fit = self._tokens_within(aim_ms, load.prompts, cost)
        if all_fit or tokens >= chunk:
            return Allowance(tokens, reason)
        start = load.front.start
        least_rate = cost.whole_chunk_rate(start, chunk) / MOST_SLOWDOWN
        fewest = min(FEWEST_TOKENS, load.front.left)
        owed = self._tokens_owed(load, least_rate)
        if tokens < max(fewest, least_rate * cost.step_ms(start, tokens) + owed):
            least = cost.fewest_at_rate(least_rate, owed, start, chunk, fewest)
            if least > tokens:
                reason = Reason.NO_TIME_LEFT
            tokens = least
        if reason == Reason.NO_TIME_LEFT or self.policy.step_ms == "auto":
            tokens = cost.widen_while_flat(start, tokens, chunk)
        trial = self._larger_trial(tokens, load.front, cost)
        if not trial and reason == Reason.NO_TIME_LEFT:
            trial = self._nearby_trial(tokens, least_rate, load.front, cost)
        return Allowance(trial, Reason.TRYING_SIZE) if trial else Allowance(tokens, reason)

    def _aim_ms(self, load: StepLoad, cost: PromptCost) -> tuple[float, Reason]:
        step_ms = self.policy.step_ms
        assert isinstance(step_ms, int | float)
        # The fit follows the usual step. Where steps scatter or have slowed, aim by the slow ones.
        overrun = min(self.costs.overrun(least_ms=step_ms / 2), self.MOST_OVERRUN)
        return step_ms / max(1, overrun / self.USUAL_OVERRUN), Reason.STEP_TIME

    def _tokens_within(
        self, step_ms: float, prompts: Sequence[Prompt], cost: PromptCost
    ) -> tuple[int, bool]:
        """The prompt tokens that fit in `step_ms`, and whether they are all that wait. Each prompt
        is priced at its own position."""
        work, curve = cost.decodes, cost.curve
        for prompt in prompts:
            most = min(prompt.left, self.policy.chunk - work.prefill_tokens)
            wider = work.with_prompt(prompt.start, most)
            if most < prompt.left or curve.step_ms(wider) > step_ms:
                fitting = curve.tokens_within(step_ms, work, prompt.start, most)
                if fitting < prompt.left:
                    return work.prefill_tokens + fitting, False
            work = wider
        return work.prefill_tokens, True

    def _tokens_owed(self, load: StepLoad, rate: float) -> float:
        """How far the front prompt is behind `rate`, by the clock. The curve may be wrong, and an
        engine may cut a budget down to whole blocks."""
        before, self._last_load = self._last_load, (load.step_counter, load.now, load.front)
        owed, self._owed = self._owed, 0.0
        if before:
            step, then, front = before
            if (step + 1, front.request_id) == (load.step_counter, load.front.request_id):
                due = rate * (load.now - then) * 1000
                # One pause must not call for a step as long.
                most = rate * self.costs.prefill_step_ms
                self._owed = max(0.0, min(owed + due - (front.left - load.front.left), most))
        return self._owed

    def _larger_trial(self, tokens: int, front: Prompt, cost: PromptCost) -> int:
        """A larger chunk size to try, or 0. If a whole chunk takes no longer than the largest step
        timed so far, steps of `tokens` waste throughput. The trial is large enough to tell."""
        chunk, start = self.policy.chunk, front.start
        largest, deepest = self.costs.largest_timed, self.costs.deepest_timed
        count = min(largest, chunk)
        timed_ms = cost.ms_at_depth(min(start, deepest / count), count)
        harmless_ms = chunk / tokens * cost.step_ms(start, tokens) / MOST_SLOWDOWN
        enough_ms = min(harmless_ms, cost.decodes_ms + ARITHMETIC_BOUND_MS)
        if self.NOISE * timed_ms >= enough_ms:
            return 0
        trial = min(cost.most_in(self.TRIAL_MARGIN * enough_ms, start, chunk), front.left)
        extent = size_class(largest), size_class(int(deepest))
        is_new = trial > self.NOISE * largest or attended(start, trial) > 2 * deepest
        if trial <= tokens or not is_new or extent == self._extent_at_trial:
            return 0
        self._extent_at_trial = extent
        return trial

    def _nearby_trial(self, tokens: int, rate: float, front: Prompt, cost: PromptCost) -> int:
        """An untimed chunk size near `tokens` to try, or 0. Twice the tokens may take no longer,
        and below a jump in the curve a far shorter step may keep the rate."""
        beside = cost.decodes.tokens
        fits = 2 * tokens <= min(front.left, self.policy.chunk)
        if fits and self._may_try(2 * tokens, cost):
            return 2 * tokens
        fewest = max(FEWEST_TOKENS, rate * cost.decodes_ms)
        for size in reversed(range(1, size_class(beside + min(tokens, front.left)))):
            if (trial := (1 << (size - 1)) - beside) < fewest:
                break
            if self._may_try(trial, cost):
                return trial
        return 0

    def _may_try(self, tokens: int, cost: PromptCost) -> bool:
        """Whether to ask for a step of that size now. It counts as asked for."""
        size = size_class(cost.decodes.tokens + tokens)
        if self._trials[size] >= self.TRIAL_STEPS or size in self.costs.timed_sizes:
            return False
        self._trials[size] += 1
        return True


class AutoStepTime(StepTime):
    """`auto`: the time of half a chunk, except where shorter steps would not pay."""

    MOST_DECODES = 16  # beside more than these, a short prompt is cut like any other

    def allowance(self, load: StepLoad) -> Allowance:
        if load.others_waiting >= len(load.prompts):
            return Allowance(self.policy.chunk, Reason.SEATS_SHORT)
        return super().allowance(load)

    def _aim_ms(self, load: StepLoad, cost: PromptCost) -> tuple[float, Reason]:
        chunk, front = self.policy.chunk, load.front
        step_ms = cost.step_ms(0, max(1, chunk // 2))
        if front.uncached <= chunk and load.decodes <= self.MOST_DECODES:
            whole_ms = cost.step_ms(front.start, front.left)
            if whole_ms > step_ms:
                return whole_ms, Reason.SHORT_PROMPT
        return step_ms, Reason.STEP_TIME
