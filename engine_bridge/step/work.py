"""The terms of step time. The pacer's fit, the simulator and `calibrate` all use these."""

from collections.abc import Sequence
from typing import Self

from msgspec import Struct

from engine_bridge.protocol.events import StepEvent
from engine_bridge.step.plan import Plan

# The straight terms of a step's time: each is a cost times the step's amount of that term.
TERMS = (
    "base_ms",
    "decode_ms",
    "decode_context_ms",
    "prefill_base_ms",
    "prefill_token_ms",
    "prefill_context_ms",
    "draft_token_ms",
)


def attended(start: int, count: float) -> float:
    """The summed context of `count` prompt tokens from position `start`."""
    return count * (start + count / 2)


class StepWork(Struct, gc=False):
    """What a step computes, as far as its time depends on that."""

    decodes: int
    decode_context: float
    prompts: int = 0
    prefill_tokens: int = 0
    prefill_context: float = 0.0
    draft_tokens: int = 0

    @classmethod
    def of_plan(cls, plan: Plan) -> Self:
        work = cls(plan.decodes, plan.decode_context_tokens, 0, 0, 0.0, plan.draft_tokens)
        for span in plan.prefills:
            work.prompts += 1
            work.prefill_tokens += span.count
            work.prefill_context += attended(span.start, span.count)
        return work

    @classmethod
    def of_event(cls, step: StepEvent) -> Self:
        work = cls(
            step.decode_reqs, step.decode_context_tokens, step.prefill_reqs, step.prefill_tokens
        )
        work.draft_tokens = step.draft_tokens
        for span in step.prefills:  # an imported log has the totals, and no spans
            work.prefill_context += attended(span.start, span.tokens)
        return work

    @classmethod
    def of_amounts(cls, amounts: Sequence[float]) -> Self:
        """The inverse of `amounts`, which knows of one prompt at most."""
        _, decodes, decode_context, prompts, tokens, context, drafts = amounts
        return cls(int(decodes), decode_context, int(prompts), int(tokens), context, int(drafts))

    @property
    def tokens(self) -> int:
        """All of the step's tokens. Its matrices and CUDA graphs are sized by this."""
        return self.decodes + self.draft_tokens + self.prefill_tokens

    def with_prompt(self, start: int, count: int) -> "StepWork":
        """This work, and `count` tokens of one more prompt from position `start`."""
        return StepWork(
            self.decodes,
            self.decode_context,
            self.prompts + 1,
            self.prefill_tokens + count,
            self.prefill_context + attended(start, count),
            self.draft_tokens,
        )

    def amounts(self) -> tuple[float, ...]:
        """The step's amount of each of TERMS."""
        tokens, context = self.prefill_tokens, self.prefill_context
        return 1, self.decodes, self.decode_context, tokens > 0, tokens, context, self.draft_tokens
