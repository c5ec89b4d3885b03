"""What the scheduler hands to an executor, and what comes back. Plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from msgspec import Struct

from engine_bridge.step.request import Logprobs, Request, Token

# Stands in a block table for a page that has left its window. No request ever owns it, so a
# backend may also aim the writes of padding rows at it.
NULL_BLOCK = 0

_LEAST_LOGIT_ROWS = 64


def logit_rows(max_seats: int, draft_tokens: int) -> int:
    """The most rows of logits in a step. Prompt logprobs use those that sampling leaves free."""
    return max(max_seats * (1 + draft_tokens), _LEAST_LOGIT_ROWS)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """An order to save the recurrent state after `position` tokens, for the prefix cache."""

    position: int  # start < position <= start + count
    blocks: dict[int, int]  # by the index of each recurrent group


class Span(Struct, gc=False):
    """One request's part in a step: `count` positions from `start`."""

    request: Request
    start: int
    count: int = 1
    samples: bool = True  # false for a chunk that does not end its prompt
    checkpoint: Checkpoint | None = None
    drafts: Sequence[int] = ()  # the draft tokens that a decode verifies
    scored: Sequence[int] = ()  # the positions whose logits give prompt logprobs


def decode_span(request: Request, start: int, drafts: Sequence[int]) -> Span:
    return Span(request, start, 1 + len(drafts), drafts=drafts)


def kept_count(drawn: Sequence[int], drafts: Sequence[int]) -> int:
    """How many sampled tokens a decode keeps: the accepted drafts, and the bonus token."""
    kept = 0
    while kept < len(drafts) and drawn[kept] == drafts[kept]:
        kept += 1
    return kept + 1


@dataclass(eq=False)
class Plan:
    """One step. The first `decodes` spans are decodes, and the rest are prompt chunks.

    A chunk computes `request.tokens[start : start + count]`. A decode begins with its batch slot's
    last sampled token, which under async scheduling only the executor knows, and goes on with its
    drafts. It samples at each position, and keeps the tokens up to the first that differs from its
    draft.
    """

    spans: list[Span]
    decodes: int = 0
    # The source and destination of each block to copy before the forward pass.
    copies: list[tuple[int, int]] = field(default_factory=list)

    @property
    def prefills(self) -> list[Span]:
        return self.spans[self.decodes :]

    @cached_property
    def decode_context_tokens(self) -> int:
        return sum(span.start for span in self.spans[: self.decodes])

    @cached_property
    def draft_tokens(self) -> int:
        return sum(len(span.drafts) for span in self.spans)


class StepResult(Struct, gc=False):
    tokens: list[Sequence[Token]]  # what each span yielded
    execute_ms: float
    memory_bytes: int | None = None
    scores: dict[int, list[Logprobs]] | None = None  # prompt logprobs, by span index
