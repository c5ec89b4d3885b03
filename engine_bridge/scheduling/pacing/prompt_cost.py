"""The step-cost curve as a pacing rule reads it: prompt tokens beside one step's decodes."""

from dataclasses import dataclass
from math import ceil

from engine_bridge.step.curve import StepCurve
from engine_bridge.step.work import StepWork

# No launch or reading of weights takes this long. So prompt work that does is bound by arithmetic,
# and tells what larger steps cost.
ARITHMETIC_BOUND_MS = 250
# `step_ms` never slows a prompt more than this, against whole chunks beside the same decodes.
MOST_SLOWDOWN = 5
FEWEST_TOKENS = 16

_MOST_TOKENS = 2**20
_FLAT_RISE = 1.1  # a fitted flat part is flat only to its noise
_FLAT_PRICE = 0.5  # of a token's mean cost in a whole chunk
_MOSTLY_FLOOR = 0.4  # of a step


@dataclass(frozen=True, slots=True)
class PromptCost:
    """What prefill tokens cost beside a step's decodes, in milliseconds. Plug-ins read `overhead`,
    `per_token`, `work` and `tokens_within`."""

    curve: StepCurve
    decodes: StepWork
    largest_timed: int  # the most prompt tokens that a step has had

    @property
    def overhead(self) -> float:
        """The fixed time of a step with prompt tokens, without the cost of those tokens."""
        return max(0.0, 2 * self.ms_at_depth(0, 1) - self.ms_at_depth(0, 2))

    @property
    def per_token(self) -> float:
        """The mean cost of a token at a prompt's start, over the largest step timed."""
        tokens = max(2, self.largest_timed)
        return (self.ms_at_depth(0, tokens) - self.overhead) / tokens

    def work(self, start: int, count: int) -> float:
        """What `count` tokens from position `start` add to the overhead."""
        return self.step_ms(start, count) - self.overhead if count else 0.0

    def tokens_within(self, start: int, ms: float) -> int:
        """The inverse of `work`."""
        return self.most_in(self.overhead + ms, start, _MOST_TOKENS)

    @property
    def decodes_ms(self) -> float:
        """The time of the step without prompt tokens."""
        return self.curve.step_ms(self.decodes)

    def knows(self, count: float) -> bool:
        """Whether the steps timed so far tell what one of `count` prompt tokens takes."""
        if count <= (largest := self.largest_timed):
            return True
        return self.ms_at_depth(0, largest) - self.decodes_ms >= ARITHMETIC_BOUND_MS

    def step_ms(self, start: int, count: int) -> float:
        return self.curve.step_ms(self.decodes.with_prompt(start, count))

    def ms_at_depth(self, depth: float, count: int) -> float:
        """The time of a step with `count` prompt tokens whose mean context is `depth`."""
        work = self.decodes.with_prompt(0, count)
        work.prefill_context = depth * count
        return self.curve.step_ms(work)

    def most_in(self, step_ms: float, start: int, most: int) -> int:
        """The most tokens from position `start` in a step of that time."""
        return self.curve.tokens_within(step_ms, self.decodes, start, most)

    def whole_chunk_rate(self, depth: int, chunk: int) -> float:
        """The tokens a millisecond of whole chunks."""
        return chunk / self.ms_at_depth(depth, chunk)

    def fewest_at_rate(
        self, rate: float, owed: float, start: int, chunk: int, tokens: int = FEWEST_TOKENS
    ) -> int:
        """The smallest step of `tokens` or more that computes `rate` tokens a millisecond, and
        what is owed."""
        while tokens < chunk:
            if (needed := ceil(rate * self.step_ms(start, tokens) + owed)) <= tokens:
                break
            tokens = needed
        return min(tokens, chunk)

    def widen_while_flat(self, start: int, count: int, chunk: int) -> int:
        """`count`, raised to the end of the curve's flat part if it lies on one."""
        step_ms = self.step_ms(start, count)
        mean_ms = (self.ms_at_depth(start, chunk) - self.decodes_ms) / chunk

        def is_flat_to(wider: int) -> bool:
            token_ms = (self.step_ms(start, wider) - step_ms) / (wider - count)
            # A launch also hides what context costs, which the fit adds on top of it.
            floor_ms = step_ms - token_ms * count - self.decodes_ms
            return token_ms < _FLAT_PRICE * mean_ms or floor_ms > _MOSTLY_FLOOR * step_ms

        if not is_flat_to(count + 1 + count // 8):
            return count
        wider = self.most_in(_FLAT_RISE * step_ms, start, chunk)
        return wider if wider > count and is_flat_to(wider) else count
